/* A packed matrix. matrices.py mirrors it, and layout.py packs it. */
#pragma once
#include <stdint.h>

typedef struct {
    int64_t format;
    int64_t group;               /* input columns that share a scale */
    const void *codes;
    const void *scales;          /* float32 for FP8, float16 for integers, NULL for 16-bit weights */
    const int8_t *zeros;         /* laid out as the scales, or NULL */
    const int32_t *column_order; /* the input that each column multiplies, or NULL */
    const float *bias;
} lw_matrix;
