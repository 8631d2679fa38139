/* Drives a matrix product: prepares the input rows, then multiplies them by one panel at a time. */
#include "matmul.h"

#include <string.h>

#include "job.h"

static const matmul_kernel *kernel_of(const product *work) {
    const matmul_kernels *kernels = &work->isa->matmul;
    if (has_superblocks(work->matrix->format)) return kernels->superblocks;
    switch (work->matrix->format) {
    case FORMAT_FP16: return kernels->fp16;
    case FORMAT_BF16: return kernels->bf16;
    case FORMAT_INT8: return kernels->int8;
    case FORMAT_INT4: case FORMAT_E2M1: return kernels->four_bit;
    default: return kernels->fp8;
    }
}

/* The prepared inputs are [chunk][row] records. */
static uint8_t *record_at(const product *work, int64_t column, int64_t row) {
    return work->prepared + (column / CHUNK * work->rows + row) * kernel_of(work)->record_bytes;
}

/* The columns of a chunk that share a scale. */
static int span_of(const product *work) {
    return work->matrix->group >= work->width ? CHUNK : MIN(work->matrix->group, CHUNK);
}

static int needs_group_sums(const product *work) {
    return work->matrix->offsets || (work->matrix->zeros && !kernel_of(work)->subtracts_zeros);
}

static int64_t scale_groups(const product *work) {
    return CEIL_DIV(ROUND_UP(work->width, COLUMN_MULTIPLE), work->matrix->group);
}

static size_t records_bytes(const product *work) {
    return work->rows * CEIL_DIV(work->width, CHUNK) * kernel_of(work)->record_bytes;
}

/* [rows][groups], after the records. */
static float *group_sums(const product *work) { return (float *)(work->prepared + records_bytes(work)); }

size_t prepared_bytes(const product *work) {
    size_t sums = needs_group_sums(work) ? work->rows * scale_groups(work) * sizeof(float) : 0;
    return ROUND_UP(records_bytes(work) + sums, 64);
}

size_t product_scratch_bytes(const product *work) { return MAX(CHUNK * PANEL_ROWS, work->width) * sizeof(float); }

static void sum_groups(const product *work, const float *source, float *sums) {
    enum { PARTS = 8 }; /* independent sums, which the compiler may put in a vector */
    for (int64_t group = 0, groups = scale_groups(work); group < groups; group++) {
        int64_t column = group * work->matrix->group, end = MIN(column + work->matrix->group, work->width);
        float parts[PARTS] = {0}, sum = 0;
        for (; column + PARTS <= end; column += PARTS)
            for (int i = 0; i < PARTS; i++) parts[i] += source[column + i];
        for (; column < end; column++) sum += source[column];
        for (int i = 0; i < PARTS; i++) sum += parts[i];
        sums[group] = sum;
    }
}

void prepare_row(const product *work, int64_t row, const float *source, void *scratch) {
    const lw_matrix *matrix = work->matrix;
    int64_t width = work->width;
    if (matrix->column_order) {
        float *gathered = scratch;
        for (int64_t column = 0; column < width; column++) gathered[column] = source[matrix->column_order[column]];
        source = gathered;
    }
    if (needs_group_sums(work)) sum_groups(work, source, group_sums(work) + row * scale_groups(work));
    const matmul_kernel *kernel = kernel_of(work);
    for (int64_t column = 0; column < width; column += CHUNK) {
        if (width - column >= CHUNK) {
            kernel->prepare(source + column, matrix->format, span_of(work), record_at(work, column, row));
            continue;
        }
        float tail[CHUNK] = {0};
        memcpy(tail, source + column, (width - column) * sizeof(float));
        kernel->prepare(tail, matrix->format, span_of(work), record_at(work, column, row));
    }
}

/* Of a finite fp16. Its bits, moved into a float's places, are 2^-112 of its value. */
INLINE float widen_fp16(uint16_t half) {
    union { uint32_t bits; float value; } moved = {(uint32_t)(half & 0x8000) << 16 | (uint32_t)(half & 0x7FFF) << 13};
    return moved.value * 0x1p112f;
}

/* For kernels that multiply by codes alone. A group adds its offset times the sum of its inputs.
   A zero point is an offset of -zero * scale. */
static void add_offsets(const product *work, int64_t panel, float *restrict totals) {
    const lw_matrix *matrix = work->matrix;
    const uint16_t *scales = matrix->scales;
    for (int64_t group = 0, groups = scale_groups(work); group < groups; group++) {
        int64_t at = (panel * groups + group) * PANEL_ROWS;
        float offsets[PANEL_ROWS];
        if (matrix->offsets) memcpy(offsets, matrix->offsets + at, sizeof offsets);
        else for (int i = 0; i < PANEL_ROWS; i++) offsets[i] = widen_fp16(scales[at + i]) * -matrix->zeros[at + i];
        for (int64_t row = 0; row < work->rows; row++) {
            float sum = group_sums(work)[row * groups + group];
            for (int i = 0; i < PANEL_ROWS; i++) totals[row * PANEL_ROWS + i] += offsets[i] * sum;
        }
    }
}

void multiply_panel(const product *work, int64_t panel, float *totals, void *scratch) {
    const lw_matrix *matrix = work->matrix;
    int64_t columns = ROUND_UP(work->width, COLUMN_MULTIPLE), groups = scale_groups(work);
    const matmul_kernel *kernel = kernel_of(work);
    int64_t chunk_bytes = has_superblocks(matrix->format) ? superblock_bytes(superblock_of(matrix->format))
                                                          : CHUNK * PANEL_ROWS * format_bits(matrix->format) / 8;
    matmul_chunk chunk = {
        .format = matrix->format,
        .tokens = work->rows,
        .span = span_of(work),
        .decoded = scratch,
        .totals = totals,
    };
    memset(totals, 0, work->rows * PANEL_ROWS * sizeof(float));
    for (int64_t column = 0; column < columns; column += CHUNK) {
        int64_t scale = (panel * groups + (uint32_t)column / (uint32_t)matrix->group) * PANEL_ROWS;
        chunk.columns = MIN(CHUNK, columns - column);
        chunk.weights = (const uint8_t *)matrix->codes + (panel * columns + column) * chunk_bytes / CHUNK;
        chunk.scales = matrix->scales ? (const uint8_t *)matrix->scales + scale * scale_bytes(matrix->format) : NULL;
        chunk.zeros = matrix->zeros && kernel->subtracts_zeros ? matrix->zeros + scale : NULL;
        chunk.inputs = work->prepared + column / CHUNK * work->rows * kernel->record_bytes;
        kernel->multiply(&chunk);
    }
    if (needs_group_sums(work)) add_offsets(work, panel, totals);
}

typedef struct {
    const lw_op *op;
    product product;
} matmul_job;

static void prepare_task(const void *context, int64_t row, int thread) {
    const matmul_job *work = context;
    prepare_row(&work->product, row, work->op->input + row * work->op->in_width, scratch_of(thread));
}

static void panel_task(const void *context, int64_t panel, int thread) {
    const matmul_job *work = context;
    const lw_op *op = work->op;
    float *totals = scratch_of(thread);
    multiply_panel(&work->product, panel, totals, totals + work->product.rows * PANEL_ROWS);

    int64_t first = panel * PANEL_ROWS, count = MIN(PANEL_ROWS, op->out_width - first);
    for (int64_t row = 0; row < work->product.rows; row++) {
        float *restrict total = totals + row * PANEL_ROWS;
        int64_t at = row * op->out_width + first;
        if (op->matrix.bias) for (int i = 0; i < count; i++) total[i] += op->matrix.bias[first + i];
        if (op->residual) for (int i = 0; i < count; i++) total[i] += op->residual[at + i];
        memcpy(op->output + at, total, count * sizeof(float));
    }
}

int run_matmul(const job *given) {
    static buffer prepared;
    const lw_op *op = given->op;
    matmul_job work = {op, {.isa = given->isa, .matrix = &op->matrix, .rows = given->rows, .width = op->in_width}};
    size_t totals = given->rows * PANEL_ROWS * sizeof(float);
    if (!reserve(&prepared, prepared_bytes(&work.product)) ||
        !reserve_scratch(totals + product_scratch_bytes(&work.product)))
        return 0;
    work.product.prepared = prepared.data;
    run_light(prepare_task, &work, given->rows, given->rows * op->in_width);
    pool_run(panel_task, &work, CEIL_DIV(op->out_width, PANEL_ROWS));
    return 1;
}
