/* Drives attention: stores the new keys and values, then attends in tiles of query rows. */
#include "job.h"

typedef struct {
    const isa_kernels *isa;
    const lw_op *op;
    const lw_batch *batch;
    const int32_t *slots, *tables;
    int64_t tiles; /* for one KV head */
} attend_job;

static void store_head(const void *context, int64_t kv_head, int thread) {
    const attend_job *work = context;
    const lw_op *op = work->op;
    for (int64_t row = 0; row < work->batch->tokens; row++)
        work->isa->store(&op->attention, op->input + row * op->in_width, kv_head, work->batch->positions[row],
                         work->slots[row], scratch_of(thread));
}

static int64_t query_rows(const attend_job *work, int64_t sequence) {
    const int32_t *starts = work->batch->starts;
    return (starts[sequence + 1] - starts[sequence]) * (work->op->attention.heads / work->op->attention.kv_heads);
}

static void attend_tile(const void *context, int64_t index, int thread) {
    const attend_job *work = context;
    const lw_op *op = work->op;
    const lw_batch *batch = work->batch;
    int64_t tile_rows = work->isa->tile_rows, group = op->attention.heads / op->attention.kv_heads;
    int64_t sequence = 0, first = index % work->tiles * tile_rows;
    while (first >= query_rows(work, sequence)) first -= ROUND_UP(query_rows(work, sequence), tile_rows), sequence++;

    attention_tile tile = {
        .op = &op->attention,
        .table = work->tables + sequence * batch->table_width,
        .kv_head = index / work->tiles,
        .rows = MIN(tile_rows, query_rows(work, sequence) - first),
        .scratch = scratch_of(thread),
    };
    for (int i = 0; i < tile.rows; i++) {
        int64_t row = batch->starts[sequence] + (first + i) / group;
        tile.heads[i] = tile.kv_head * group + (first + i) % group;
        tile.queries[i] = op->input + row * op->in_width + tile.heads[i] * op->attention.head_dim;
        tile.outputs[i] = op->output + row * op->out_width + tile.heads[i] * op->attention.head_dim;
        tile.positions[i] = batch->positions[row];
    }
    work->isa->attend(&tile);
}

int run_attend(const job *given) {
    const lw_attention *attention = &given->op->attention;
    const lw_batch *batch = given->batch;
    attend_job work = {
        .isa = given->isa,
        .op = given->op,
        .batch = batch,
        .slots = attention->window ? batch->window_slots : batch->slots,
        .tables = attention->window ? batch->window_tables : batch->tables,
    };
    int64_t row_floats = 2 * ROUND_UP(attention->head_dim, 32) + batch->table_width * BLOCK_TOKENS;
    if (!reserve_scratch(MAX_TILE_ROWS * row_floats * sizeof(float))) return 0;
    for (int64_t sequence = 0; sequence < batch->sequences; sequence++)
        work.tiles += CEIL_DIV(query_rows(&work, sequence), work.isa->tile_rows);
    if (!attention->reads_only) pool_run(store_head, &work, attention->kv_heads);
    pool_run(attend_tile, &work, attention->kv_heads * work.tiles);
    return 1;
}
