/* Matrix products on AMX, for FP8 and bf16 weights. Only the inputs are rounded, to bf16.
   Even one token is multiplied in tiles: vdpbf16ps adds in another order, so a result would depend on its batch. */
#include "isa.h"

#if BUILDS_AMX
#include <immintrin.h>

#include "prefetch.h"
#include "target.h"
#include "tiles.h"

BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512vbmi,avx512bf16")
#include "bf16_weights.h"

enum { RECORD_BYTES = CHUNK * 2, COLUMN_BYTES = PANEL_ROWS * 2 /* of decoded weights */ };

/* Between them, a chunk's passes fetch the weights that follow it: a share at each step. */
typedef struct {
    const uint8_t *fetched, *due;
    int share;
} lookahead;

/* With `streams`, it also fetches the weights that it will decode soon. */
INLINE void decode_columns(const matmul_chunk *chunk, const table *values, int first, int count, int streams) {
    const uint8_t *source = chunk->weights + first * PANEL_ROWS;
    __m512i *target = (__m512i *)chunk->decoded + first;
    for (int column = 0; column < count; column += 4, source += 4 * PANEL_ROWS) {
        if (streams && column % 8 == 0) fetch_ahead(source, 1);
        UNROLL for (int pair = 0; pair < 2; pair++) {
            row_pairs weights = decode(FORMAT_E4M3, values, source, pair);
            *target++ = weights.part[0];
            *target++ = weights.part[1];
        }
    }
}

/* Adds the scaled sums of a tile's tokens to the totals, but for the first `skipped`. */
INLINE void add_sums(const float *sums, int skipped, int height, const __m512 *scales, float *totals) {
    for (int at = skipped * PANEL_ROWS; at < height * PANEL_ROWS; at += PANEL_ROWS)
        UNROLL for (int part = 0; part < 2; part++) {
            float *total = totals + at + 16 * part;
            __m512 sum = _mm512_loadu_ps(sums + at + 16 * part);
            _mm512_storeu_ps(total, _mm512_fmadd_ps(sum, scales[part], _mm512_loadu_ps(total)));
        }
}

/* One or two tiles of tokens, from `done`, times the chunk. The chunk's first pass also decodes it, a little ahead.
   A last tile that would be short steps back over tokens that are done, since all tiles have one shape. */
INLINE void multiply_pass(const matmul_chunk *chunk, int decodes, int tiles, int done, int height, int step,
                          lookahead *ahead) {
    _Alignas(64) float sums[2][TILE_HEIGHT * PANEL_ROWS];
    const uint8_t *weights = chunk->format == FORMAT_BF16 ? chunk->weights : chunk->decoded;
    const table values = load_table(decodes ? chunk->format : FORMAT_BF16);
    int firsts[2] = {MIN(done, chunk->tokens - height), MIN(done + height, chunk->tokens - height)};
    const uint8_t *inputs = chunk->inputs;
    if (decodes) decode_columns(chunk, &values, 0, step, tiles == 1);

    for (int start = 0, span_index = 0; start < chunk->columns; start += chunk->span, span_index++) {
        ZERO_TILE(0);
        ZERO_TILE(1);
        if (tiles == 2) {
            ZERO_TILE(2);
            ZERO_TILE(3);
        }
        for (int k = start, end = MIN(start + chunk->span, chunk->columns); k < end; k += step) {
            if (decodes && k + step < chunk->columns) decode_columns(chunk, &values, k + step, step, tiles == 1);
            if (!decodes || tiles == 2)
                ahead->fetched = fetch_ahead_until(ahead->fetched, ahead->due += ahead->share, 0);
            LOAD_TILE(4, inputs + firsts[0] * RECORD_BYTES + 2 * k, RECORD_BYTES);
            LOAD_TILE(6, weights + k * COLUMN_BYTES, LINE_BYTES);
            MULTIPLY_TILES(tdpbf16ps, 0, 4, 6);
            LOAD_TILE(7, weights + k * COLUMN_BYTES + TILE_BYTES, LINE_BYTES);
            MULTIPLY_TILES(tdpbf16ps, 1, 4, 7);
            if (tiles == 1) continue;
            LOAD_TILE(5, inputs + firsts[1] * RECORD_BYTES + 2 * k, RECORD_BYTES);
            MULTIPLY_TILES(tdpbf16ps, 2, 5, 6);
            MULTIPLY_TILES(tdpbf16ps, 3, 5, 7);
        }
        STORE_TILE(0, sums[0], LINE_BYTES);
        STORE_TILE(1, sums[0] + 16, LINE_BYTES);
        if (tiles == 2) {
            STORE_TILE(2, sums[1], LINE_BYTES);
            STORE_TILE(3, sums[1] + 16, LINE_BYTES);
        }
        __m512 scales[2];
        UNROLL for (int part = 0; part < 2; part++)
            scales[part] = load_scales(chunk->format, chunk->scales, span_index * PANEL_ROWS + 16 * part);
        UNROLL for (int tile = 0; tile < tiles; tile++)
            add_sums(sums[tile], done + tile * height - firsts[tile], height, scales,
                     chunk->totals + firsts[tile] * PANEL_ROWS);
    }
}

static void multiply(const matmul_chunk *given) {
    const matmul_chunk chunk = *given;
    int height = MIN(chunk.tokens, TILE_HEIGHT), step = MIN(chunk.span, TILE_BYTES / 2);
    int column_bytes = PANEL_ROWS * format_bits(chunk.format) / 8, passes = CEIL_DIV(chunk.tokens, 2 * height);
    lookahead ahead = {chunk.weights, chunk.weights, CEIL_DIV(step * column_bytes, passes)};
    shape_tiles(height, 2 * step);
    for (int done = 0; done < chunk.tokens; done += 2 * height) {
        int decodes = !done && chunk.format != FORMAT_BF16, has_two = chunk.tokens - done > height;
        if (decodes && has_two) multiply_pass(&chunk, 1, 2, done, height, step, &ahead);
        else if (decodes) multiply_pass(&chunk, 1, 1, done, height, step, &ahead);
        else if (has_two) multiply_pass(&chunk, 0, 2, done, height, step, &ahead);
        else multiply_pass(&chunk, 0, 1, done, height, step, &ahead);
    }
}
END_TARGET

const matmul_kernel bf16_amx = {RECORD_BYTES, prepare_bf16, multiply, 0};
#endif
