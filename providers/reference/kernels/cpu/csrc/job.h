/* What the drivers of all operations share. */
#pragma once
#include "isa.h"
#include "pool.h"

/* One operation of a run. */
typedef struct {
    const isa_kernels *isa;
    const lw_op *op;
    const lw_batch *batch;
    int64_t rows;
} job;

/* Working memory that is kept from run to run. Only the pool's owner may reserve it. */
typedef struct { uint8_t *data; size_t size; } buffer;

/* These return 0 when memory ran out. Contents are not kept. */
int reserve(buffer *target, size_t size);
int reserve_scratch(size_t size); /* for every thread */
void *scratch_of(int thread);

/* As pool_run, but on the calling thread alone if there are few `elements` in all. */
void run_light(pool_task task, const void *context, int64_t count, int64_t elements);

/* The drivers that have files of their own. They too return 0 when memory ran out. */
int run_matmul(const job *work);
int run_attend(const job *work);
int run_convolve(const job *work);
int run_delta_rule(const job *work);
int run_experts(const job *work);
