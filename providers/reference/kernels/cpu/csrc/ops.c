/* Runs a program: the operations that work row by row are here, and the others have drivers of their own. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "job.h"

/* Below this many elements, handing work to another core costs more than doing it. */
enum { PARALLEL_ELEMENTS = 16384, SLICE = 2048 };

/* Guarded by the pool's ownership. A worker that lags from a wider run may still take a task,
   so there is scratch for every thread that has ever run. */
static buffer scratches[MAX_THREADS];
static int most_threads;

int reserve(buffer *target, size_t size) {
    if (size <= target->size) return 1;
    free(target->data);
    size = ROUND_UP(size + size / 4, 4096);
    target->data = aligned_alloc(4096, size);
    target->size = target->data ? size : 0;
    return target->data != NULL;
}

int reserve_scratch(size_t size) {
    for (int thread = 0; thread < most_threads; thread++)
        if (!reserve(&scratches[thread], size)) return 0;
    return 1;
}

void *scratch_of(int thread) { return scratches[thread].data; }

void run_light(pool_task task, const void *context, int64_t count, int64_t elements) {
    if (elements >= PARALLEL_ELEMENTS) pool_run(task, context, count);
    else for (int64_t index = 0; index < count; index++) task(context, index, 0);
}

static void add_residual(const lw_op *op, int64_t at, int64_t count) {
    if (op->residual) for (int64_t i = at; i < at + count; i++) op->output[i] += op->residual[i];
}

static void norm_row(const void *context, int64_t row, int thread) {
    const job *work = context;
    const lw_op *op = work->op;
    for (int64_t at = row * op->in_width; at < (row + 1) * op->in_width; at += op->norm.width)
        work->isa->norm(&op->norm, op->input + at, op->output + at);
    add_residual(op, row * op->out_width, op->out_width);
}

/* Rows can be as wide as the vocabulary, so the elementwise operations take a slice of one at a time. */
typedef struct { int64_t row, first, count; } slice;

static slice slice_at(const lw_op *op, int64_t index) {
    int64_t slices = CEIL_DIV(op->out_width, SLICE), first = index % slices * SLICE;
    return (slice){index / slices, first, MIN(SLICE, op->out_width - first)};
}

/* An input twice as wide as the output holds the gate's half, then the half that it multiplies. */
static void activate_slice(const void *context, int64_t index, int thread) {
    const job *work = context;
    const lw_op *op = work->op;
    slice part = slice_at(op, index);
    const float *input = op->input + part.row * op->in_width + part.first;
    work->isa->activate(&op->activate, input, op->in_width > op->out_width ? input + op->out_width : NULL,
                        op->output + part.row * op->out_width + part.first, part.count);
}

/* A gate of one column serves its whole row. */
static void gate_slice(const void *context, int64_t index, int thread) {
    const job *work = context;
    const lw_op *op = work->op;
    slice part = slice_at(op, index);
    int64_t at = part.row * op->out_width + part.first;
    if (op->other_width == op->in_width) {
        work->isa->activate(&op->activate, op->other + at, op->input + at, op->output + at, part.count);
        return;
    }
    float gate;
    work->isa->activate(&op->activate, op->other + part.row, NULL, &gate, 1);
    for (int64_t i = at; i < at + part.count; i++) op->output[i] = op->input[i] * gate;
}

static void scale_slice(const void *context, int64_t index, int thread) {
    const job *work = context;
    const lw_op *op = work->op;
    slice part = slice_at(op, index);
    int64_t at = part.row * op->out_width + part.first;
    work->isa->scale(&op->scale, op->input + at, op->output + at, part.count);
    add_residual(op, at, part.count);
}

static void select_row(const void *context, int64_t row, int thread) {
    const job *work = context;
    const lw_op *op = work->op;
    memcpy(op->output + row * op->out_width, op->input + work->batch->output_rows[row] * op->in_width,
           op->out_width * sizeof(float));
}

static void join_row(const void *context, int64_t row, int thread) {
    const lw_op *op = ((const job *)context)->op;
    float *output = op->output + row * op->out_width;
    memcpy(output, op->input + row * op->in_width, op->in_width * sizeof(float));
    memcpy(output + op->in_width, op->other + row * op->other_width, op->other_width * sizeof(float));
}

static void columns_row(const void *context, int64_t row, int thread) {
    const lw_op *op = ((const job *)context)->op;
    memcpy(op->output + row * op->out_width, op->input + row * op->in_width + op->first_column,
           op->out_width * sizeof(float));
}

/* Returns 0 when memory ran out. */
static int run_op(const job *work) {
    int64_t rows = work->rows, elements = rows * work->op->in_width;
    int64_t slices = rows * CEIL_DIV(work->op->out_width, SLICE);
    if (!rows) return 1;
    switch (work->op->kind) {
    case OP_MATMUL: return run_matmul(work);
    case OP_ATTEND: return run_attend(work);
    case OP_CONVOLVE: return run_convolve(work);
    case OP_DELTA_RULE: return run_delta_rule(work);
    case OP_EXPERTS: return run_experts(work);
    case OP_NORM: run_light(norm_row, work, rows, elements); break;
    case OP_SELECT: run_light(select_row, work, rows, elements); break;
    case OP_JOIN: run_light(join_row, work, rows, elements); break;
    case OP_COLUMNS: run_light(columns_row, work, rows, elements); break;
    case OP_ACTIVATE: run_light(activate_slice, work, slices, elements); break;
    case OP_GATE: run_light(gate_slice, work, slices, elements); break;
    case OP_SCALE: run_light(scale_slice, work, slices, elements); break;
    }
    return 1;
}

int64_t lw_size_of(const char *name) {
#define MATCH(type) if (!strcmp(name, #type)) return sizeof(type);
    MATCH(lw_op) MATCH(lw_batch) MATCH(lw_matrix) MATCH(lw_norm) MATCH(lw_activate) MATCH(lw_attention) MATCH(lw_scale)
    MATCH(lw_convolution) MATCH(lw_delta_rule) MATCH(lw_experts)
#undef MATCH
    return 0;
}

int lw_run(const char *isa_name, int threads, const lw_op *ops, int64_t count, const lw_batch *batch) {
    const isa_kernels *isa = find_isa(isa_name);
    if (!isa) return STATUS_BAD_ISA;
    threads = pool_acquire(threads);
    most_threads = MAX(most_threads, threads);
    int succeeded = 1;
    for (const lw_op *op = ops; succeeded && op < ops + count; op++)
        succeeded = run_op(&(job){.isa = isa, .op = op, .batch = batch,
                                  .rows = op->selected ? batch->outputs : batch->tokens});
    pool_release();
    return succeeded ? STATUS_OK : STATUS_NO_MEMORY;
}
