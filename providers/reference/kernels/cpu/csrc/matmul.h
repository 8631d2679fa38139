/* A matrix times some rows, in pieces that a driver can hand to any thread. */
#pragma once
#include "isa.h"

typedef struct {
    const isa_kernels *isa;
    const lw_matrix *matrix;
    int64_t rows, width; /* of the input */
    uint8_t *prepared;   /* prepared_bytes() of it, aligned to 64 */
} product;

size_t prepared_bytes(const product *work); /* a multiple of 64 */
size_t product_scratch_bytes(const product *work);

/* Converts one row of the input to the form that the kernel multiplies. */
void prepare_row(const product *work, int64_t row, const float *source, void *scratch);
/* After every row is prepared: fills totals[count][rows][PANEL_ROWS], which is aligned to 64. The bias is not added. */
void multiply_panels(const product *work, int64_t first, int64_t count, float *totals, void *scratch);
