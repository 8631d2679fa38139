/* The rotary embedding and causal attention over a paged cache, in float32, for any vector width. */
#include <math.h>

/* Writes the rotated head times `factor`. */
INLINE void rotate(const lw_attention *op, const float *restrict head, int position, float factor,
                   float *restrict rotated) {
    int half = op->rotary_dim / 2;
    const float *cos = op->cos + (int64_t)position * half, *sin = op->sin + (int64_t)position * half;
    for (int i = 0; i < half; i++) {
        rotated[i] = (head[i] * cos[i] - head[i + half] * sin[i]) * factor;
        rotated[i + half] = (head[i + half] * cos[i] + head[i] * sin[i]) * factor;
    }
    for (int i = 2 * half; i < op->head_dim; i++) rotated[i] = head[i] * factor;
}

/* The head after its RMS norm, in `normed`, or the head itself if it has none. */
INLINE const float *norm_head(const lw_attention *op, const float *head, const float *weight, float *normed) {
    if (!weight) return head;
    int dim = op->head_dim;
    vec squares = {0};
    for (int i = 0; i < dim; i += LANES) {
        vec part = load_some(head + i, dim - i);
        squares = multiply_add(part, part, squares);
    }
    float factor = 1 / sqrtf(sum_lanes(squares) / dim + (float)op->epsilon);
    for (int i = 0; i < dim; i++) normed[i] = head[i] * factor * weight[i];
    return normed;
}

/* Rounds to nearest even, and saturates. */
INLINE uvec to_e4m3(vec values) {
    vec size = magnitude(clamp(values, 448));
    uvec bits = (uvec)size, normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3);
    uvec subnormal = (uvec)(size + 16384.0f) & 15; /* floats near 2^14 are spaced as subnormals are */
    return (uvec)choose(size < 0.015625f, (vec)subnormal, (vec)normal) | ((uvec)values >> 24 & 0x80);
}

/* Writes `count` values, `stride` elements apart. `source` is readable to a multiple of LANES. */
INLINE void encode(int format, const float *source, int count, uint8_t *target, int stride) {
    int size = format_bits(format) / 8;
    for (int i = 0; i < count; i += LANES) {
        vec values = LOAD(vec, source + i);
        uvec codes = (uvec)values;
        if (format == FORMAT_FP16) codes = __builtin_convertvector(to_fp16(clamp(values, 65504)), uvec);
        if (format == FORMAT_BF16) codes = (codes + 0x7FFF + (codes >> 16 & 1)) >> 16;
        if (format == FORMAT_E4M3) codes = to_e4m3(values);
        for (int lane = 0; lane < MIN(LANES, count - i); lane++) {
            uint8_t *at = target + (i + lane) * stride * size;
            if (size == 1) *at = codes[lane];
            else if (size == 2) STORE(at, (uint16_t)codes[lane]);
            else STORE(at, (uint32_t)codes[lane]);
        }
    }
}

INLINE uint8_t *cache_block(const lw_attention *op, void *cache, int width, int64_t block, int kv_head) {
    return (uint8_t *)cache + (block * op->kv_heads + kv_head) * width * BLOCK_TOKENS * format_bits(op->format) / 8;
}

INLINE void store_format(int format, const lw_attention *op, const float *qkv, int kv_head, int position, int slot,
                         float *scratch) {
    int dim = op->head_dim, padded = ROUND_UP(dim, 32), size = format_bits(format) / 8;
    int block = slot / BLOCK_TOKENS, offset = slot % BLOCK_TOKENS;
    memset(scratch + dim, 0, (padded - dim) * sizeof(float));
    rotate(op, norm_head(op, qkv + (op->heads + kv_head) * dim, op->key_norm, scratch + padded), position, 1, scratch);
    if (op->key_scales) for (int i = 0; i < dim; i++) scratch[i] /= op->key_scales[kv_head];
    encode(format, scratch, dim, cache_block(op, op->keys, dim, block, kv_head) + offset * size, BLOCK_TOKENS);
    const float *value = norm_head(op, qkv + op->value_column + kv_head * dim, op->value_norm, scratch + padded);
    memcpy(scratch, value, dim * sizeof(float));
    if (op->value_scales) for (int i = 0; i < dim; i++) scratch[i] /= op->value_scales[kv_head];
    encode(format, scratch, padded, cache_block(op, op->values, padded, block, kv_head) + offset * padded * size, 1);
}

/* 2 * LANES consecutive cache entries. e4m3 comes out divided by E4M3_FACTOR. */
INLINE vec_pair load_cached(int format, const uint8_t *source) {
    if (format == FORMAT_FP32) return load_pair(source);
    if (format == FORMAT_FP16) return from_fp16(LOAD(shorts, source));
    if (format == FORMAT_E4M3) return from_e4m3((shorts)((ushorts)__builtin_convertvector(LOAD(bytes, source), shorts) << 8));
    return from_bf16(LOAD(shorts, source));
}

/* Queries and scores are kept in slabs of [row][SLAB], so that the inner loop's offsets are constants. */
enum { SLAB = BLOCK_TOKENS };

/* Part of either product: results[row][0 .. width) += factors[row][0 .. depth) * block. */
typedef struct {
    int rows, depth, width;
    int accumulate; /* otherwise the results start from zero */
    const float *factors; /* one slab */
    float *results;
    const uint8_t *block, *ahead;
} block_product;

INLINE void multiply_block_rows(int format, int rows, const block_product *product) {
    int size = format_bits(format) / 8, width = product->width;
    for (int column = 0; column < width; column += 2 * LANES) {
        vec sums[MAX_TILE_ROWS][2];
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int part = 0; part < 2; part++) {
                const float *result = product->results + r * width + column + part * LANES;
                sums[r][part] = product->accumulate ? LOAD(vec, result) : splat(0);
            }
        const uint8_t *ahead = product->ahead + column * product->depth * size;
        for (int i = 0; i < product->depth; i++) {
            __builtin_prefetch(ahead + i * 2 * LANES * size, 0, 2);
            vec_pair cached = load_cached(format, product->block + (i * width + column) * size);
            UNROLL for (int r = 0; r < rows; r++) {
                vec factor = splat(product->factors[r * SLAB + i]);
                sums[r][0] = multiply_add(cached.part[0], factor, sums[r][0]);
                sums[r][1] = multiply_add(cached.part[1], factor, sums[r][1]);
            }
        }
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int part = 0; part < 2; part++)
                STORE(product->results + r * width + column + part * LANES, sums[r][part]);
    }
}

#define EACH_CACHE_FORMAT(X) X(FORMAT_FP16) X(FORMAT_BF16) X(FORMAT_E4M3) X(FORMAT_FP32)

INLINE void multiply_block_format(int format, const block_product *product) {
    switch (product->rows) {
#define CASE(n) case n: multiply_block_rows(format, n, product); break;
        EACH_TILE_SIZE(CASE)
#undef CASE
    }
}

static void multiply_block(int format, const block_product *product) {
    switch (format) {
#define CASE(constant) case constant: multiply_block_format(constant, product); break;
        EACH_CACHE_FORMAT(CASE)
#undef CASE
    }
}

static void store(const lw_attention *op, const float *qkv, int kv_head, int position, int slot, float *scratch) {
    switch (op->format) {
#define CASE(constant) case constant: store_format(constant, op, qkv, kv_head, position, slot, scratch); break;
        EACH_CACHE_FORMAT(CASE)
#undef CASE
    }
}

/* Turns a row's scores from `first` up to `visible` into unnormalised weights, zeroes the rest, and returns the sum.
   `sink` is one more score, which counts only in the sum. */
static float exponentiate(float *scores, int slab_stride, int first, int visible, int total, float sink) {
#define SCORE(i) (scores + (unsigned)(i) / SLAB * slab_stride + (unsigned)(i) % SLAB)
    int end = ROUND_UP(visible, LANES);
    for (int i = 0; i < first; i++) *SCORE(i) = -INFINITY;
    for (int i = visible; i < end; i++) *SCORE(i) = -INFINITY;
    vec peaks = LOAD(vec, scores), sums = {0};
    for (int i = LANES; i < end; i += LANES) peaks = larger(peaks, LOAD(vec, SCORE(i)));
    float peak = sink;
    for (int lane = 0; lane < LANES; lane++) peak = MAX(peak, peaks[lane]);
    for (int i = 0; i < end; i += LANES) {
        vec gaps = LOAD(vec, SCORE(i)) - peak;
        /* Flushing negligible weights keeps slow subnormal numbers out of the second product. */
        vec weights = choose(gaps < -60, splat(0), exponential(gaps));
        sums += weights;
        STORE(SCORE(i), weights);
    }
    for (int i = end; i < total; i += LANES) STORE(SCORE(i), splat(0));
    return sum_lanes(sums) + expf(sink - peak);
#undef SCORE
}

INLINE int first_visible(const lw_attention *op, int position) {
    return op->window ? MAX(position + 1 - op->window, 0) : 0;
}

/* The blocks in the order that they are read: all of the keys, then all of the values. */
INLINE const uint8_t *nth_block(const attention_tile *tile, const int32_t *table, int blocks, int index) {
    const lw_attention *op = tile->op;
    if (index < blocks) return cache_block(op, op->keys, op->head_dim, table[index], tile->kv_head);
    int block = table[MIN(index - blocks, blocks - 1)];
    return cache_block(op, op->values, ROUND_UP(op->head_dim, 32), block, tile->kv_head);
}

static void attend(const attention_tile *tile) {
    enum { BLOCKS_AHEAD = 2 }; /* blocks lie far apart, so the processor can't foresee the next */
    const lw_attention *op = tile->op;
    int dim = op->head_dim, padded = ROUND_UP(dim, 32), rows = tile->rows;
    /* Blocks that lie before every row's window are never read. */
    int skipped = first_visible(op, tile->positions[0]) / BLOCK_TOKENS * BLOCK_TOKENS;
    const int32_t *table = tile->table + skipped / BLOCK_TOKENS;
    int length = tile->positions[rows - 1] + 1 - skipped, blocks = CEIL_DIV(length, BLOCK_TOKENS);
    float *queries = tile->scratch, *mixed = queries + rows * padded, *scores = mixed + rows * padded;
    float factor = op->format == FORMAT_E4M3 ? E4M3_FACTOR : 1, sums[MAX_TILE_ROWS];
    float key_factor = op->key_scales ? factor * op->key_scales[tile->kv_head] : factor;
    float value_factor = op->value_scales ? factor * op->value_scales[tile->kv_head] : factor;

    for (int r = 0; r < rows; r++) {
        const float *query = norm_head(op, tile->queries[r], op->query_norm, mixed + padded);
        float growth = op->query_scales ? op->query_scales[tile->positions[r]] : 1;
        rotate(op, query, tile->positions[r], key_factor * (float)op->score_scale * growth, mixed);
        for (int d = 0; d < dim; d += SLAB) memcpy(queries + d * rows + r * SLAB, mixed + d, SLAB * sizeof(float));
    }
    for (int b = 0; b < blocks; b++) {
        const uint8_t *keys = nth_block(tile, table, blocks, b);
        const uint8_t *ahead = nth_block(tile, table, blocks, b + BLOCKS_AHEAD);
        for (int d = 0; d < dim; d += SLAB) {
            int offset = d * BLOCK_TOKENS * format_bits(op->format) / 8;
            multiply_block(op->format, &(block_product){
                .rows = rows, .depth = MIN(SLAB, dim - d), .width = BLOCK_TOKENS, .accumulate = d > 0,
                .factors = queries + d * rows, .results = scores + b * rows * SLAB,
                .block = keys + offset, .ahead = ahead + offset});
        }
    }

    for (int r = 0; r < rows; r++)
        sums[r] = exponentiate(scores + r * SLAB, rows * SLAB, first_visible(op, tile->positions[r]) - skipped,
                               tile->positions[r] + 1 - skipped, blocks * BLOCK_TOKENS,
                               op->sinks ? op->sinks[tile->heads[r]] : -INFINITY);
    for (int b = 0; b < blocks; b++)
        multiply_block(op->format, &(block_product){
            .rows = rows, .depth = MIN(BLOCK_TOKENS, length - b * BLOCK_TOKENS), .width = padded, .accumulate = b > 0,
            .factors = scores + b * rows * SLAB, .results = mixed,
            .block = nth_block(tile, table, blocks, blocks + b),
            .ahead = nth_block(tile, table, blocks, blocks + b + BLOCKS_AHEAD)});

    for (int r = 0; r < rows; r++)
        for (int i = 0; i < dim; i++) tile->outputs[r][i] = mixed[r * padded + i] * (value_factor / sums[r]);
}
