/* Integer matrix products on AMX. Integer sums are exact, and they are scaled here just as matmul_x86.h scales them.
   So a few tokens can go to the VNNI kernels, which are faster for them, and still get the same bits. */
#include "isa.h"

#if BUILDS_AMX
#include <immintrin.h>

#include "prefetch.h"
#include "target.h"
#include "tiles.h"

BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw")
#define LANES 16
#include "vector.h"
#include "integer_inputs.h"

enum { SPANS_AT_ONCE = 4, FEW_TOKENS = 23 };

/* AMX has no 16-bit integers. So a token's words are split into two rows of a tile: 256 * high + low. */
typedef struct {
    _Alignas(64) int8_t codes[CHUNK];
    float scale;
} byte_plane;
typedef struct { byte_plane high, low; } split_words;

/* A tile of tokens, times a few spans of a chunk. */
typedef struct {
    int first_token, tokens, skipped; /* the first `skipped` tokens are already done */
    int first_column, spans, span;
    int step; /* the columns that one instruction multiplies */
} tile_work;

typedef int32_t tile_sums[TILE_HEIGHT][PANEL_ROWS];

/* To signed bytes, laid out as int8 weights are. */
static void decode_four_bit(const matmul_chunk *chunk) {
    const __m128i int4 = {0xFFFEFDFCFBFAF9F8, 0x0706050403020100}, e2m1 = {0x0C08060403020100, 0xF4F8FAFCFDFEFF00};
    __m512i values = _mm512_broadcast_i32x4(chunk->format == FORMAT_INT4 ? int4 : e2m1), *target = chunk->decoded;
    const uint8_t *source = chunk->weights;
    for (int column = 0; column < chunk->columns; column += 8, source += LINE_BYTES, target += 4)
        UNROLL for (int part = 0; part < 2; part++) {
            uvec codes = LOAD(uvec, source + TILE_BYTES * part);
            target[part] = _mm512_shuffle_epi8(values, (__m512i)(codes & 0x0F0F0F0F));
            target[2 + part] = _mm512_shuffle_epi8(values, (__m512i)(codes >> 4 & 0x0F0F0F0F));
        }
}

/* Spans take turns with two sets of tiles, so that one set is multiplied while the other is stored. */
INLINE void sum_spans(int four_bit, const matmul_chunk *chunk, const tile_work *work, tile_sums *sums) {
    int stride = four_bit ? sizeof(byte_inputs) : sizeof(byte_plane);
    const uint8_t *weights = four_bit ? chunk->decoded : chunk->weights;
    const uint8_t *inputs = (const uint8_t *)chunk->inputs + work->first_token * stride * (four_bit ? 1 : 2);
#define SUM_SPAN(index, left, right, tokens) \
    ZERO_TILE(left); \
    ZERO_TILE(right); \
    for (int k = work->first_column + (index) * work->span, end = MIN(k + work->span, chunk->columns); k < end; \
         k += work->step) { \
        LOAD_TILE(tokens, inputs + k, stride); \
        LOAD_TILE(6, weights + k * PANEL_ROWS, LINE_BYTES); \
        MULTIPLY_TILES(tdpbssd, left, tokens, 6); \
        LOAD_TILE(7, weights + k * PANEL_ROWS + TILE_BYTES, LINE_BYTES); \
        MULTIPLY_TILES(tdpbssd, right, tokens, 7); \
    }
#define STORE_SPAN(index, left, right) \
    STORE_TILE(left, sums[index][0], LINE_BYTES); \
    STORE_TILE(right, sums[index][0] + LANES, LINE_BYTES);
    SUM_SPAN(0, 0, 1, 4)
    for (int index = 0; index < work->spans; index += 2) {
        if (index + 1 < work->spans) { SUM_SPAN(index + 1, 2, 3, 5) }
        STORE_SPAN(index, 0, 1)
        if (index + 2 < work->spans) { SUM_SPAN(index + 2, 0, 1, 4) }
        if (index + 1 < work->spans) { STORE_SPAN(index + 1, 2, 3) }
    }
#undef SUM_SPAN
#undef STORE_SPAN
}

INLINE vec load_scales(const matmul_chunk *chunk, int at) {
    __builtin_prefetch(chunk->scales + 2 * at + PREFETCH_BYTES / 4);
    __m256i scales = LOAD(__m256i, chunk->scales + 2 * at);
    if (chunk->format == FORMAT_E2M1) return (vec)((uvec)_mm512_cvtepu16_epi32(scales) << 16);
    return _mm512_cvtph_ps(scales);
}

/* Scales `spans` spans' sums, from the `first`, and adds them to the totals. */
INLINE void add_spans(int four_bit, int has_zeros, int first, int spans, const matmul_chunk *chunk,
                      const tile_work *work, const tile_sums *sums) {
    vec scales[SPANS_AT_ONCE][2], zeros[SPANS_AT_ONCE][2];
    int first_span = (work->first_column >> __builtin_ctz(work->span)) + first;
    UNROLL for (int s = 0; s < spans; s++) UNROLL for (int part = 0; part < 2; part++) {
        int at = ((first_span + s) * work->span >> __builtin_ctz(chunk->span)) * PANEL_ROWS + part * LANES;
        scales[s][part] = load_scales(chunk, at);
        if (!has_zeros) continue;
        __builtin_prefetch(chunk->zeros + at + PREFETCH_BYTES / 8);
        zeros[s][part] = to_float((ivec)_mm512_cvtepi8_epi32(LOAD(__m128i, chunk->zeros + at)));
    }
    for (int t = work->skipped; t < work->tokens; t++) {
        int token = work->first_token + t;
        float *totals = chunk->totals + token * PANEL_ROWS;
        vec total[2] = {LOAD(vec, totals), LOAD(vec, totals + LANES)};
        UNROLL for (int s = 0; s < spans; s++) UNROLL for (int part = 0; part < 2; part++) {
            vec value;
            if (four_bit) {
                const byte_span *span = ((const byte_inputs *)chunk->inputs)[token].spans + first_span + s;
                value = to_float(LOAD(ivec, sums[first + s][t] + part * LANES)) * span->scale;
                if (has_zeros) value = _mm512_fmadd_ps(zeros[s][part], splat(span->negated_sum), value);
            } else {
                const int32_t *high = sums[first + s][2 * t] + part * LANES, *low = high + PANEL_ROWS;
                value = to_float((ivec)((LOAD(uvec, high) << 8) + LOAD(uvec, low)));
                value *= ((const split_words *)chunk->inputs)[token].high.scale;
            }
            total[part] = _mm512_fmadd_ps(value, scales[s][part], total[part]);
        }
        STORE(totals, total[0]);
        STORE(totals + LANES, total[1]);
    }
}

INLINE void multiply_tiles(int four_bit, int has_zeros, const matmul_chunk *given) {
    const matmul_chunk chunk = *given;
    _Alignas(64) tile_sums sums[SPANS_AT_ONCE];
    int planes = four_bit ? 1 : 2, span = four_bit ? MIN(chunk.span, LONGEST_BYTE_SPAN) : chunk.span;
    int widest_step = chunk.columns % TILE_BYTES ? COLUMN_MULTIPLE : TILE_BYTES;
    tile_work work = {.tokens = MIN(chunk.tokens, TILE_HEIGHT / planes), .span = span, .step = MIN(span, widest_step)};
    shape_tiles(work.tokens * planes, work.step);
    if (four_bit) decode_four_bit(&chunk);

    /* Between them, the tiles fetch the weights that follow this chunk. */
    const uint8_t *fetched = chunk.weights, *due = fetched;
    int share = CEIL_DIV(chunk.columns * PANEL_ROWS / (four_bit ? 2 : 1), CEIL_DIV(chunk.tokens, work.tokens));
    for (int done = 0; done < chunk.tokens; done += work.tokens) {
        /* A last tile that would be short steps back, since all tiles have one shape. */
        work.first_token = MIN(done, chunk.tokens - work.tokens);
        work.skipped = done - work.first_token;
        fetched = fetch_ahead_until(fetched, due += share, 0);
        for (work.first_column = 0; work.first_column < chunk.columns; work.first_column += SPANS_AT_ONCE * span) {
            work.spans = MIN(SPANS_AT_ONCE, (chunk.columns - work.first_column + span - 1) >> __builtin_ctz(span));
            sum_spans(four_bit, &chunk, &work, sums);
            if (work.spans == SPANS_AT_ONCE) add_spans(four_bit, has_zeros, 0, SPANS_AT_ONCE, &chunk, &work, sums);
            else for (int s = 0; s < work.spans; s++) add_spans(four_bit, has_zeros, s, 1, &chunk, &work, sums);
        }
    }
}

static void multiply_words(const matmul_chunk *chunk) { multiply_tiles(0, 0, chunk); }

static void multiply_bytes(const matmul_chunk *chunk) {
    if (chunk->zeros) multiply_tiles(1, 1, chunk);
    else multiply_tiles(1, 0, chunk);
}

static void prepare_words(const float *source, int format, int span, void *prepared) {
    int32_t codes[CHUNK];
    split_words *target = prepared;
    target->high.scale = round_to_words(source, codes);
    for (int i = 0; i < CHUNK; i++) {
        target->high.codes[i] = (int8_t)((codes[i] + 128) >> 8);
        target->low.codes[i] = (int8_t)codes[i];
    }
}

static void prepare_bytes(const float *source, int format, int span, void *prepared) {
    round_to_bytes(source, format, span, 0, prepared);
}
END_TARGET

const matmul_kernel words_amx = {sizeof(split_words), prepare_words, multiply_words, 0, FEW_TOKENS, &words_avx512_vnni};
const matmul_kernel bytes_amx = {sizeof(byte_inputs), prepare_bytes, multiply_bytes, 1, FEW_TOKENS, &bytes_avx512_vnni};
#endif
