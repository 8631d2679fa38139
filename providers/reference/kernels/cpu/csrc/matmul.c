/* Drives a matrix product: prepares the input rows, then multiplies them by a few panels at a time. */
#include "matmul.h"

#include <string.h>

#include "job.h"

static const matmul_kernel *kernel_for_format(const product *work) {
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

static const matmul_kernel *kernel_of(const product *work) {
    const matmul_kernel *kernel = kernel_for_format(work);
    return work->rows <= kernel->few_tokens ? kernel->for_few : kernel;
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

/* Each chunk of the inputs meets all of the panels in turn, so a long batch's inputs come from afar only once. */
void multiply_panels(const product *work, int64_t first, int64_t count, float *totals, void *scratch) {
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
    };
    memset(totals, 0, count * work->rows * PANEL_ROWS * sizeof(float));
    for (int64_t column = 0; column < columns; column += CHUNK)
        for (int64_t panel = first; panel < first + count; panel++) {
            int64_t scale = (panel * groups + (uint32_t)column / (uint32_t)matrix->group) * PANEL_ROWS;
            chunk.columns = MIN(CHUNK, columns - column);
            chunk.weights = (const uint8_t *)matrix->codes + (panel * columns + column) * chunk_bytes / CHUNK;
            if (matrix->scales) chunk.scales = (const uint8_t *)matrix->scales + scale * scale_bytes(matrix->format);
            chunk.zeros = matrix->zeros && kernel->subtracts_zeros ? matrix->zeros + scale : NULL;
            chunk.inputs = work->prepared + column / CHUNK * work->rows * kernel->record_bytes;
            chunk.totals = totals + (panel - first) * work->rows * PANEL_ROWS;
            kernel->multiply(&chunk);
        }
    if (needs_group_sums(work))
        for (int64_t i = 0; i < count; i++) add_offsets(work, first + i, totals + i * work->rows * PANEL_ROWS);
}

typedef struct {
    const lw_op *op;
    product product;
    int64_t panels_per_task;
} matmul_job;

static void prepare_task(const void *context, int64_t row, int thread) {
    const matmul_job *work = context;
    prepare_row(&work->product, row, work->op->input + row * work->op->in_width, scratch_of(thread));
}

/* With constant `count`, this becomes a few vector instructions. */
INLINE void write_outputs(const lw_op *op, float *restrict total, int64_t row, int64_t first, int count) {
    int64_t at = row * op->out_width + first;
    if (op->matrix.bias) for (int i = 0; i < count; i++) total[i] += op->matrix.bias[first + i];
    if (op->residual) for (int i = 0; i < count; i++) total[i] += op->residual[at + i];
    memcpy(op->output + at, total, count * sizeof(float));
}

static void panels_task(const void *context, int64_t index, int thread) {
    enum { ROWS_AHEAD = 4 }; /* rows of the output lie far apart, so the processor can't foresee the next */
    const matmul_job *work = context;
    const lw_op *op = work->op;
    int64_t rows = work->product.rows, first_panel = index * work->panels_per_task;
    int64_t panels = MIN(work->panels_per_task, CEIL_DIV(op->out_width, PANEL_ROWS) - first_panel);
    float *totals = scratch_of(thread);
    multiply_panels(&work->product, first_panel, panels, totals, totals + panels * rows * PANEL_ROWS);

    for (int64_t row = 0; row < rows; row++)
        for (int64_t panel = 0; panel < panels; panel++) {
            int64_t first = (first_panel + panel) * PANEL_ROWS, ahead = (row + ROWS_AHEAD) * op->out_width + first;
            if (row + ROWS_AHEAD < rows)
                for (int i = 0; i < PANEL_ROWS; i += 16) {
                    __builtin_prefetch(op->output + ahead + i, 1);
                    if (op->residual) __builtin_prefetch(op->residual + ahead + i);
                }
            float *total = totals + (panel * rows + row) * PANEL_ROWS;
            if (op->out_width - first >= PANEL_ROWS) write_outputs(op, total, row, first, PANEL_ROWS);
            else write_outputs(op, total, row, first, op->out_width - first);
        }
}

/* Several, if the inputs would not stay in a core's cache, but few enough that the threads can even out their work. */
static int64_t panels_per_task(const product *work, int64_t panels) {
    enum { CACHED_BYTES = 256 * 1024, MOST_PANELS = 4, TASKS_PER_THREAD = 8 };
    if (records_bytes(work) <= CACHED_BYTES) return 1;
    return MAX(MIN(panels / (TASKS_PER_THREAD * pool_threads()), MOST_PANELS), 1);
}

int run_matmul(const job *given) {
    static buffer prepared;
    const lw_op *op = given->op;
    matmul_job work = {op, {.isa = given->isa, .matrix = &op->matrix, .rows = given->rows, .width = op->in_width}};
    int64_t panels = CEIL_DIV(op->out_width, PANEL_ROWS);
    work.panels_per_task = panels_per_task(&work.product, panels);
    size_t totals = work.panels_per_task * given->rows * PANEL_ROWS * sizeof(float);
    if (!reserve(&prepared, prepared_bytes(&work.product)) ||
        !reserve_scratch(totals + product_scratch_bytes(&work.product)))
        return 0;
    work.product.prepared = prepared.data;
    run_light(prepare_task, &work, given->rows, given->rows * op->in_width);
    pool_run(panels_task, &work, CEIL_DIV(panels, work.panels_per_task));
    return 1;
}
