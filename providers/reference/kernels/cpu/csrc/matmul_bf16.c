/* Matrix products on vdpbf16ps, for FP8 and bf16 weights. Only the inputs are rounded. */
#include "isa.h"

#if BUILDS_AVX512_BF16
#include <immintrin.h>
#include <math.h>
#include <string.h>

#include "prefetch.h"
#include "target.h"

enum { TILE_TOKENS = 12 };

_Alignas(64) uint8_t fp8_as_bf16[2][2][128];

static uint16_t bf16_bits(float exact) {
    uint32_t bits;
    memcpy(&bits, &exact, sizeof bits);
    return bits >> 16;
}

static float fp8_value(int code, int mantissa_bits, int bias) {
    int exponent = code >> mantissa_bits, mantissa = code & ((1 << mantissa_bits) - 1);
    return ldexpf(exponent ? mantissa + (1 << mantissa_bits) : mantissa, MAX(exponent, 1) - bias - mantissa_bits);
}

__attribute__((constructor)) static void fill_tables(void) {
    for (int code = 0; code < 128; code++) {
        float values[2] = {fp8_value(code, 3, 7), fp8_value(code, 2, 15)};
        for (int format = 0; format < 2; format++) {
            fp8_as_bf16[format][0][code] = bf16_bits(values[format]) & 0xFF;
            fp8_as_bf16[format][1][code] = bf16_bits(values[format]) >> 8;
        }
    }
}

BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512vbmi,avx512bf16")

#include "bf16_weights.h"

/* Streams the chunk's own weights, or else reads them decoded, from `source`. */
INLINE void multiply_tile(const matmul_chunk *chunk, int streaming, int source_format, const uint8_t *source,
                          const uint8_t *ahead, int first_token, int tokens) {
    int step = 4 * PANEL_ROWS * format_bits(source_format) / 8, format = streaming ? source_format : chunk->format;
    const table values = load_table(source_format);
    const uint16_t *inputs = (const uint16_t *)chunk->inputs + first_token * CHUNK;
    const uint16_t *next_inputs = inputs + tokens * CHUNK;
    for (int start = 0, span_index = 0; start < chunk->columns; start += chunk->span, span_index++) {
        __m512 sums[TILE_TOKENS][2];
        UNROLL for (int t = 0; t < tokens; t++) sums[t][0] = sums[t][1] = _mm512_setzero_ps();
        for (int k = start, end = MIN(start + chunk->span, chunk->columns); k < end; k += 4, source += step) {
            if (streaming) {
                if (!first_token && (step == FETCH_BYTES || k & 4)) fetch_ahead(source, 1);
            } else {
                __builtin_prefetch(ahead + k * 16, 0, 2);
                __builtin_prefetch(next_inputs + k * TILE_TOKENS);
                __builtin_prefetch(next_inputs + k * TILE_TOKENS + 32);
            }
            UNROLL for (int pair = 0; pair < 2; pair++) {
                row_pairs weights = decode(source_format, &values, source, pair);
                UNROLL for (int t = 0; t < tokens; t++) {
                    int32_t both;
                    memcpy(&both, inputs + t * CHUNK + k + 2 * pair, sizeof both);
                    __m512bh input = (__m512bh)_mm512_set1_epi32(both);
                    sums[t][0] = _mm512_dpbf16_ps(sums[t][0], (__m512bh)weights.part[0], input);
                    sums[t][1] = _mm512_dpbf16_ps(sums[t][1], (__m512bh)weights.part[1], input);
                }
            }
        }
        UNROLL for (int part = 0; part < 2; part++) {
            __m512 scales = load_scales(format, chunk->scales, span_index * PANEL_ROWS + part * 16);
            UNROLL for (int t = 0; t < tokens; t++) {
                float *total = chunk->totals + (first_token + t) * PANEL_ROWS + part * 16;
                _mm512_storeu_ps(total, _mm512_fmadd_ps(sums[t][part], scales, _mm512_loadu_ps(total)));
            }
        }
    }
}

static void multiply_decoded(const matmul_chunk *chunk, const uint8_t *decoded) {
    /* Each tile fetches 4 KB of the next chunk's weights while it computes. */
    int chunk_bytes = chunk->columns * PANEL_ROWS * format_bits(chunk->format) / 8, fetched = 0;
    FOR_EACH_TILE(chunk->tokens, TILE_TOKENS) {
        const uint8_t *ahead = chunk->weights + chunk_bytes + fetched % chunk_bytes;
        switch (tokens) {
#define CASE(n) case n: multiply_tile(chunk, 0, FORMAT_BF16, decoded, ahead, done, n); break;
            UP_TO_12(CASE)
#undef CASE
        }
        fetched += CHUNK * 16;
    }
}

INLINE void multiply_format(const matmul_chunk *chunk, int format) {
    /* One or two tiles decode in registers. More share one decoding. */
    if (chunk->tokens <= 2 * TILE_TOKENS) {
        FOR_EACH_TILE(chunk->tokens, TILE_TOKENS) switch (tokens) {
#define CASE(n) case n: multiply_tile(chunk, 1, format, chunk->weights, NULL, done, n); break;
            UP_TO_12(CASE)
#undef CASE
        }
        return;
    }
    if (format != FORMAT_BF16) {
        const table values = load_table(format);
        const uint8_t *source = chunk->weights;
        __m512i *target = chunk->decoded;
        for (int k = 0; k < chunk->columns; k += 4, source += 4 * PANEL_ROWS * format_bits(format) / 8)
            UNROLL for (int pair = 0; pair < 2; pair++) {
                row_pairs weights = decode(format, &values, source, pair);
                *target++ = weights.part[0];
                *target++ = weights.part[1];
            }
    }
    multiply_decoded(chunk, format == FORMAT_BF16 ? chunk->weights : chunk->decoded);
}

static void multiply(const matmul_chunk *chunk) {
    switch (chunk->format) {
    case FORMAT_E4M3: multiply_format(chunk, FORMAT_E4M3); break;
    case FORMAT_E5M2: multiply_format(chunk, FORMAT_E5M2); break;
    case FORMAT_BF16: multiply_format(chunk, FORMAT_BF16); break;
    }
}

END_TARGET

const matmul_kernel matmul_bf16 = {CHUNK * sizeof(uint16_t), prepare_bf16, multiply, 0};
#endif
