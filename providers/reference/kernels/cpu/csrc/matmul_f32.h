/* Matrix products on float32 multiply-adds, for any vector width. matrix.h has the layouts. */
#include "prefetch.h"

/* Where integer products serve the quantized formats, only the 16-bit ones are compiled here. */
#ifdef HAS_INTEGER_PRODUCTS
#define HAS_SCALED_FORMATS 0
#else
#define HAS_SCALED_FORMATS 1
#endif

enum { STRIP = 2 * LANES, STRIPS = PANEL_ROWS / STRIP };

INLINE int step_columns(int format) { return format_bits(format) == 4 ? 8 : 4; }

/* Twice the value: 0 1 2 3 4 6 8 12, with a sign. A true comparison is -1. */
INLINE vec from_e2m1(uvec codes) {
    ivec size = (ivec)(codes & 7);
    size += ((size - 4) & (size > 4)) - 2 * (size == 7);
    return (vec)((uvec)to_float(size) | (codes & 8) << 28);
}

/* The weights of one strip of rows, in one column of the step at `source`. */
INLINE vec_pair decode(int format, const uint8_t *source, int strip, int column) {
    int odd = column % 2, pair = column / 2 * PANEL_ROWS + strip * STRIP;
    vec_pair result;
    if (format == FORMAT_FP32) return load_pair(source + (column * PANEL_ROWS + strip * STRIP) * 4);
    if (format == FORMAT_FP16) return from_fp16(LOAD(shorts, source + (column * PANEL_ROWS + strip * STRIP) * 2));
    if (format == FORMAT_E4M3 || format == FORMAT_E5M2) {
        ushorts both = LOAD(ushorts, source + pair * 2);
        if (format == FORMAT_E4M3) return from_e4m3((shorts)(odd ? both : both << 8));
        return from_fp16((shorts)(odd ? both & 0xFF00 : both << 8));
    }
    UNROLL for (int part = 0; part < 2; part++) {
        if (format == FORMAT_BF16) {
            uvec both = LOAD(uvec, source + (pair + part * LANES) * 4);
            result.part[part] = (vec)(odd ? both & 0xFFFF0000 : both << 16);
            continue;
        }
        uvec codes = LOAD(uvec, source + (strip * STRIP + part * LANES) * 4);
        uvec nibbles = codes >> (column % 4 * 8 + column / 4 * 4) & 15;
        if (format == FORMAT_INT8) result.part[part] = to_float((ivec)(codes << (24 - column % 4 * 8)) >> 24);
        else if (format == FORMAT_INT4) result.part[part] = to_float((ivec)nibbles - 8);
        else result.part[part] = from_e2m1(nibbles);
    }
    return result;
}

INLINE vec_pair load_scales(int format, const uint8_t *scales, int span_index, int strip) {
    int at = span_index * PANEL_ROWS + strip * STRIP;
    if (scale_bytes(format) == 0) return (vec_pair){{splat(1), splat(1)}};
    if (format == FORMAT_E2M1) return from_bf16(LOAD(shorts, scales + at * 2));
    if (scale_bytes(format) == 2) return from_fp16(LOAD(shorts, scales + at * 2));
    vec_pair stored = load_pair(scales + at * 4);
    float factor = format == FORMAT_E4M3 ? E4M3_FACTOR : 1;
    return (vec_pair){{stored.part[0] * factor, stored.part[1] * factor}};
}

/* `tokens` tokens by `strips` strips. `source_format` is FP32 when the chunk was decoded ahead. */
INLINE void multiply_tile(const matmul_chunk *chunk, int source_format, int first_token, int tokens,
                          int first_strip, int strips) {
    /* Unrolling the decoded loop would only make the compiler spill its sums. */
    int streaming = source_format != FORMAT_FP32, unrolled = streaming ? step_columns(source_format) : 1;
    int step = unrolled * PANEL_ROWS * format_bits(source_format) / 8;
    const uint8_t *source = streaming ? chunk->weights : chunk->decoded;
    const float *inputs = (const float *)chunk->inputs + first_token * CHUNK;
    for (int start = 0, span_index = 0; start < chunk->columns; start += chunk->span, span_index++) {
        vec sums[MAX_TILE_ROWS][STRIPS][2];
        UNROLL for (int t = 0; t < tokens; t++)
            UNROLL for (int s = 0; s < strips; s++) sums[t][s][0] = sums[t][s][1] = splat(0);
        for (int k = start, end = MIN(start + chunk->span, chunk->columns); k < end; k += unrolled, source += step) {
            if (streaming && !first_strip && (step == FETCH_BYTES || k & unrolled)) fetch_ahead(source, 1);
            UNROLL for (int column = 0; column < unrolled; column++)
                UNROLL for (int s = 0; s < strips; s++) {
                    vec_pair weights = decode(source_format, source, first_strip + s, column);
                    UNROLL for (int t = 0; t < tokens; t++) {
                        vec input = splat(inputs[t * CHUNK + k + column]);
                        sums[t][s][0] = multiply_add(weights.part[0], input, sums[t][s][0]);
                        sums[t][s][1] = multiply_add(weights.part[1], input, sums[t][s][1]);
                    }
                }
        }
        UNROLL for (int t = 0; t < tokens; t++)
            UNROLL for (int s = 0; s < strips; s++)
                UNROLL for (int part = 0; part < 2; part++) LEAVE_LOOP(sums[t][s][part]);
        UNROLL for (int s = 0; s < strips; s++) {
            int format = streaming || !HAS_SCALED_FORMATS ? source_format : chunk->format;
            vec_pair scales = load_scales(format, chunk->scales, span_index, first_strip + s);
            UNROLL for (int t = 0; t < tokens; t++)
                UNROLL for (int part = 0; part < 2; part++) {
                    float *total = chunk->totals + (first_token + t) * PANEL_ROWS + (first_strip + s) * STRIP + part * LANES;
                    STORE(total, multiply_add(sums[t][s][part], scales.part[part], LOAD(vec, total)));
                }
        }
    }
}

INLINE void multiply_strips(const matmul_chunk *chunk, int source_format) {
    FOR_EACH_TILE(chunk->tokens, TILE_ROWS)
        NO_UNROLL for (int strip = 0; strip < STRIPS; strip++) switch (tokens) {
#define CASE(n) case n: multiply_tile(chunk, source_format, done, n, strip, 1); break;
            EACH_TILE_SIZE(CASE)
#undef CASE
        }
}

static void multiply_decoded(const matmul_chunk *chunk) { multiply_strips(chunk, FORMAT_FP32); }

INLINE void multiply_format(const matmul_chunk *chunk, int format) {
    /* A few tokens decode in registers, the fewest across the whole panel. More share one decoding. */
    switch (chunk->tokens) {
#define CASE(n) case n: multiply_tile(chunk, format, 0, n, 0, STRIPS); return;
        EACH_DIRECT_SIZE(CASE)
#undef CASE
    }
    /* 4-bit steps are twice as long, and compiling one for every size of tile would slow the install. */
    if (format_bits(format) > 4 && chunk->tokens <= TILE_ROWS * 4 / 3) {
        multiply_strips(chunk, format);
        return;
    }
    int columns = step_columns(format), step = columns * PANEL_ROWS * format_bits(format) / 8;
    const uint8_t *source = chunk->weights;
    for (int k = 0; k < chunk->columns; k += columns, source += step) {
        if (step == FETCH_BYTES || k & columns) fetch_ahead(source, 0);
        UNROLL for (int column = 0; column < columns; column++)
            UNROLL for (int strip = 0; strip < STRIPS; strip++) {
                vec_pair weights = decode(format, source, strip, column);
                float *target = (float *)chunk->decoded + (k + column) * PANEL_ROWS + strip * STRIP;
                STORE(target, weights.part[0]);
                STORE(target + LANES, weights.part[1]);
            }
    }
    multiply_decoded(chunk);
}

#if HAS_SCALED_FORMATS
#include "superblocks.h"

/* Into [column][row], scaled. */
INLINE void decode_superblock(int format, const uint8_t *block, float *decoded) {
    static const uint64_t iq4_values[2] = {IQ4_FIRST_HALF, IQ4_SECOND_HALF};
    superblock layout = superblock_of(format);
    fetch_ahead_until(block, block + superblock_bytes(layout), 0);
    NO_UNROLL for (int v = 0; v < VECTORS_OF_ROWS; v++) {
        const uint8_t *strip = block + v / 2 * STRIP * 2;
        vec scales = from_fp16(LOAD(shorts, strip)).part[v % 2], offsets = {0};
        if (layout.has_offsets) offsets = from_fp16(LOAD(shorts, strip + PANEL_ROWS * 2)).part[v % 2];
        NO_UNROLL for (int group = 0; group < CHUNK / layout.group; group++) {
            vec scale = scales * to_float(scale_factor(format, block, v, group)), offset = {0};
            if (layout.has_offsets)
                offset = offsets * to_float(byte_of(offset_factor_run(format, block, v, group / 4), group % 4));
            NO_UNROLL for (int run = group * layout.group / 4; run < (group + 1) * layout.group / 4; run++) {
                ivec four = code_run(format, block, v, 0, run);
                UNROLL for (int i = 0; i < 4; i++) {
                    ivec codes = byte_of(four, i);
                    if (format == FORMAT_IQ4_XS)
                        for (int lane = 0; lane < LANES; lane++) codes[lane] = ((const uint8_t *)iq4_values)[codes[lane]];
                    vec weights = multiply_add(to_float(codes - code_zero(format)), scale, offset);
                    STORE(decoded + (4 * run + i) * PANEL_ROWS + v * LANES, weights);
                }
            }
        }
    }
}

INLINE void multiply_superblock(const matmul_chunk *chunk, int format) {
    matmul_chunk scaled = *chunk;
    scaled.format = FORMAT_FP32;
    decode_superblock(format, chunk->weights, chunk->decoded);
    multiply_decoded(&scaled);
}
#endif

static void multiply_f32(const matmul_chunk *chunk) {
    switch (chunk->format) {
#if HAS_SCALED_FORMATS
#define CASE(format) case format: multiply_superblock(chunk, format); break;
    EACH_SUPERBLOCK_FORMAT(CASE)
#undef CASE
    case FORMAT_E4M3: multiply_format(chunk, FORMAT_E4M3); break;
    case FORMAT_E5M2: multiply_format(chunk, FORMAT_E5M2); break;
    case FORMAT_INT8: multiply_format(chunk, FORMAT_INT8); break;
    case FORMAT_INT4: multiply_format(chunk, FORMAT_INT4); break;
    case FORMAT_E2M1: multiply_format(chunk, FORMAT_E2M1); break;
#endif
    case FORMAT_BF16: multiply_format(chunk, FORMAT_BF16); break;
    case FORMAT_FP16: multiply_format(chunk, FORMAT_FP16); break;
    }
}

static void prepare_f32(const float *source, int format, int span, void *record) {
    memcpy(record, source, CHUNK * sizeof(float));
}

static const matmul_kernel matmul_f32 = {CHUNK * sizeof(float), prepare_f32, multiply_f32, 0};
