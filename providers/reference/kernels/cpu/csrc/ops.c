/* Runs a program: splits each operation into tasks for the pool and the chosen instruction set. */
#include <stdlib.h>
#include <string.h>

#include "isa.h"
#include "pool.h"

/* Below this many elements, handing work to another core costs more than doing it. */
enum { PARALLEL_ELEMENTS = 16384, ACTIVATE_SLICE = 2048 };

typedef struct { uint8_t *data; size_t size; } buffer;

/* Guarded by the pool's ownership. A worker that lags from a wider run may still take a task,
   so there is scratch for every thread that has ever run. */
static buffer packed_inputs, group_sums, scratches[MAX_THREADS];
static int most_threads;

typedef struct {
    const isa_kernels *isa;
    const lw_op *op;
    const lw_batch *batch;
    int64_t rows;
    const matmul_kernel *matmul;
    int64_t tiles; /* attention tiles for one KV head */
} job;

static int reserve(buffer *target, size_t size) {
    if (size <= target->size) return 1;
    free(target->data);
    size = ROUND_UP(size + size / 4, 4096);
    target->data = aligned_alloc(4096, size);
    target->size = target->data ? size : 0;
    return target->data != NULL;
}

static int reserve_scratch(size_t size) {
    for (int thread = 0; thread < most_threads; thread++)
        if (!reserve(&scratches[thread], size)) return 0;
    return 1;
}

static void run_light(pool_task task, const job *work, int64_t count) {
    if (work->rows * work->op->in_width >= PARALLEL_ELEMENTS) pool_run(task, work, count);
    else for (int64_t index = 0; index < count; index++) task(work, index, 0);
}

static uint8_t *packed_at(const job *work, int64_t column, int64_t row) {
    return packed_inputs.data + (column * work->rows + row * CHUNK) * work->matmul->input_bytes;
}

static int64_t scale_groups(const lw_op *op) {
    return CEIL_DIV(ROUND_UP(op->in_width, COLUMN_MULTIPLE), op->group);
}

static void sum_groups(const lw_op *op, const float *source, float *sums) {
    enum { PARTS = 8 }; /* independent sums, which the compiler may put in a vector */
    for (int64_t group = 0, groups = scale_groups(op); group < groups; group++) {
        int64_t column = group * op->group, end = MIN(column + op->group, op->in_width);
        float parts[PARTS] = {0}, sum = 0;
        for (; column + PARTS <= end; column += PARTS)
            for (int i = 0; i < PARTS; i++) parts[i] += source[column + i];
        for (; column < end; column++) sum += source[column];
        for (int i = 0; i < PARTS; i++) sum += parts[i];
        sums[group] = sum;
    }
}

static void pack_row(const void *context, int64_t row, int thread) {
    const job *work = context;
    const lw_op *op = work->op;
    int64_t width = op->in_width;
    const float *source = op->input + row * width;
    if (op->column_order) {
        float *gathered = (float *)scratches[thread].data;
        for (int64_t column = 0; column < width; column++) gathered[column] = source[op->column_order[column]];
        source = gathered;
    }
    if (op->zeros) sum_groups(op, source, (float *)group_sums.data + row * scale_groups(op));
    for (int64_t column = 0; column < width; column += CHUNK) {
        if (width - column >= CHUNK) {
            work->matmul->pack_inputs(source + column, packed_at(work, column, row), CHUNK);
            continue;
        }
        float tail[CHUNK] = {0};
        memcpy(tail, source + column, (width - column) * sizeof(float));
        work->matmul->pack_inputs(tail, packed_at(work, column, row), CHUNK);
    }
}

/* Of a finite fp16. Its bits, moved into a float's places, are 2^-112 of its value. */
INLINE float widen_fp16(uint16_t half) {
    union { uint32_t bits; float value; } moved = {(uint32_t)(half & 0x8000) << 16 | (uint32_t)(half & 0x7FFF) << 13};
    return moved.value * 0x1p112f;
}

/* The kernels multiply by codes. A group's zero point takes off zero * scale * the sum of its inputs. */
static void subtract_zeros(const job *work, int64_t panel, float *restrict totals) {
    int64_t groups = scale_groups(work->op);
    const uint16_t *scales = (const uint16_t *)work->op->scales + panel * groups * PANEL_ROWS;
    const int8_t *zeros = work->op->zeros + panel * groups * PANEL_ROWS;
    for (int64_t group = 0; group < groups; group++, scales += PANEL_ROWS, zeros += PANEL_ROWS) {
        float offsets[PANEL_ROWS];
        for (int i = 0; i < PANEL_ROWS; i++) offsets[i] = widen_fp16(scales[i]) * zeros[i];
        for (int64_t row = 0; row < work->rows; row++) {
            float sum = ((const float *)group_sums.data)[row * groups + group];
            for (int i = 0; i < PANEL_ROWS; i++) totals[row * PANEL_ROWS + i] -= offsets[i] * sum;
        }
    }
}

static void multiply_panel(const void *context, int64_t panel, int thread) {
    const job *work = context;
    const lw_op *op = work->op;
    int64_t columns = ROUND_UP(op->in_width, COLUMN_MULTIPLE), groups = scale_groups(op);
    int64_t column_bytes = PANEL_ROWS * format_bits(op->format) / 8;
    matmul_chunk chunk = {
        .format = op->format,
        .tokens = work->rows,
        .span = MIN(op->group, CHUNK),
        .decoded = scratches[thread].data,
        .totals = (float *)scratches[thread].data + CHUNK * PANEL_ROWS,
    };
    memset(chunk.totals, 0, work->rows * PANEL_ROWS * sizeof(float));
    for (int64_t column = 0; column < columns; column += CHUNK) {
        int64_t scale = (panel * groups + column / op->group) * PANEL_ROWS;
        chunk.columns = MIN(CHUNK, columns - column);
        chunk.weights = (const uint8_t *)op->weight + (panel * columns + column) * column_bytes;
        chunk.scales = op->scales ? (const uint8_t *)op->scales + scale * scale_bytes(op->format) : NULL;
        chunk.inputs = packed_at(work, column, 0);
        work->matmul->multiply(&chunk);
    }
    if (op->zeros) subtract_zeros(work, panel, chunk.totals);

    int64_t first = panel * PANEL_ROWS, count = MIN(PANEL_ROWS, op->out_width - first);
    for (int64_t row = 0; row < work->rows; row++) {
        float *restrict total = chunk.totals + row * PANEL_ROWS;
        int64_t at = row * op->out_width + first;
        if (op->bias) for (int i = 0; i < count; i++) total[i] += op->bias[first + i];
        if (op->residual) for (int i = 0; i < count; i++) total[i] += op->residual[at + i];
        memcpy(op->output + at, total, count * sizeof(float));
    }
}

static int run_matmul(job *work) {
    const lw_op *op = work->op;
    work->matmul = op->format == FORMAT_FP16 ? work->isa->matmul_fp16 : work->isa->matmul;
    if (!reserve(&packed_inputs, work->rows * ROUND_UP(op->in_width, CHUNK) * work->matmul->input_bytes) ||
        !reserve(&group_sums, op->zeros ? work->rows * scale_groups(op) * sizeof(float) : 0) ||
        !reserve_scratch(MAX((CHUNK + work->rows) * PANEL_ROWS, op->in_width) * sizeof(float)))
        return 0;
    run_light(pack_row, work, work->rows);
    pool_run(multiply_panel, work, CEIL_DIV(op->out_width, PANEL_ROWS));
    return 1;
}

static void norm_row(const void *context, int64_t row, int thread) {
    const job *work = context;
    const lw_op *op = work->op;
    float *restrict output = op->output + row * op->out_width;
    work->isa->norm(op, op->input + row * op->in_width, output);
    if (op->residual) for (int64_t i = 0; i < op->out_width; i++) output[i] += op->residual[row * op->out_width + i];
}

static void activate_slice(const void *context, int64_t index, int thread) {
    const job *work = context;
    const lw_op *op = work->op;
    int64_t slices = CEIL_DIV(op->out_width, ACTIVATE_SLICE);
    int64_t row = index / slices, first = index % slices * ACTIVATE_SLICE;
    work->isa->activate(op, op->input + row * op->in_width + first, op->output + row * op->out_width + first,
                        MIN(ACTIVATE_SLICE, op->out_width - first));
}

static void select_row(const void *context, int64_t row, int thread) {
    const job *work = context;
    const lw_op *op = work->op;
    memcpy(op->output + row * op->out_width, op->input + work->batch->output_rows[row] * op->in_width,
           op->out_width * sizeof(float));
}

static void join_row(const void *context, int64_t row, int thread) {
    const lw_op *op = ((const job *)context)->op;
    int64_t right_width = op->out_width - op->in_width;
    float *output = op->output + row * op->out_width;
    memcpy(output, op->input + row * op->in_width, op->in_width * sizeof(float));
    memcpy(output + op->in_width, op->right + row * right_width, right_width * sizeof(float));
}

static void store_head(const void *context, int64_t kv_head, int thread) {
    const job *work = context;
    for (int64_t row = 0; row < work->rows; row++)
        work->isa->store(work->op, work->op->input + row * work->op->in_width, kv_head, work->batch->positions[row],
                         work->batch->slots[row], (float *)scratches[thread].data);
}

static int64_t query_rows(const job *work, int64_t sequence) {
    const int32_t *starts = work->batch->starts;
    return (starts[sequence + 1] - starts[sequence]) * (work->op->heads / work->op->kv_heads);
}

static void attend_tile(const void *context, int64_t index, int thread) {
    const job *work = context;
    const lw_op *op = work->op;
    const lw_batch *batch = work->batch;
    int64_t tile_rows = work->isa->tile_rows, group = op->heads / op->kv_heads;
    int64_t sequence = 0, first = index % work->tiles * tile_rows;
    while (first >= query_rows(work, sequence)) first -= ROUND_UP(query_rows(work, sequence), tile_rows), sequence++;

    attention_tile tile = {
        .op = op,
        .table = batch->tables + sequence * batch->table_width,
        .kv_head = index / work->tiles,
        .rows = MIN(tile_rows, query_rows(work, sequence) - first),
        .scratch = (float *)scratches[thread].data,
    };
    for (int i = 0; i < tile.rows; i++) {
        int64_t row = batch->starts[sequence] + (first + i) / group;
        int64_t offset = (tile.kv_head * group + (first + i) % group) * op->head_dim;
        tile.queries[i] = op->input + row * op->in_width + offset;
        tile.outputs[i] = op->output + row * op->out_width + offset;
        tile.positions[i] = batch->positions[row];
    }
    work->isa->attend(&tile);
}

static int run_attend(job *work) {
    const lw_op *op = work->op;
    int64_t row_floats = 2 * ROUND_UP(op->head_dim, 32) + work->batch->table_width * BLOCK_TOKENS;
    if (!reserve_scratch(MAX_TILE_ROWS * row_floats * sizeof(float))) return 0;
    for (int64_t sequence = 0; sequence < work->batch->sequences; sequence++)
        work->tiles += CEIL_DIV(query_rows(work, sequence), work->isa->tile_rows);
    pool_run(store_head, work, op->kv_heads);
    pool_run(attend_tile, work, op->kv_heads * work->tiles);
    return 1;
}

/* Returns 0 when memory ran out. */
static int run_op(job *work) {
    if (!work->rows) return 1;
    switch (work->op->kind) {
    case OP_MATMUL: return run_matmul(work);
    case OP_ATTEND: return run_attend(work);
    case OP_NORM: run_light(norm_row, work, work->rows); break;
    case OP_SELECT: run_light(select_row, work, work->rows); break;
    case OP_JOIN: run_light(join_row, work, work->rows); break;
    case OP_ACTIVATE: run_light(activate_slice, work, work->rows * CEIL_DIV(work->op->out_width, ACTIVATE_SLICE));
    }
    return 1;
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
