/* Integer matrix products for Arm, on sdot, and on smmla too if the including file defines HAS_I8MM.
   matrix.h has the layouts.

   Both instructions multiply signed bytes, so the inputs come as lines of bytes. For 4-bit weights a token is
   one line. For int8 weights it is two: the high and the low bytes of its 16-bit inputs.
   They are written as assembly, since older compilers offer their intrinsics only to a whole build. */
#define LANES 4
#include "vector.h"
#include "integer_inputs.h"

enum { VECTORS = PANEL_ROWS / LANES, STEP_BYTES = 4 * PANEL_ROWS, TILE_LINES = 8 };

/* Four rows' weights in 8 columns: columns 0 to 3, then 4 to 7. */
typedef struct { ivec part[2]; } decoded_step;

INLINE ivec look_up(uint64_t low, uint64_t high, ivec indices) {
    return (ivec)vqtbl1q_u8((uint8x16_t)(uint64x2_t){low, high}, (uint8x16_t)indices);
}

INLINE decoded_step decode_step(int format, const uint8_t *source) {
    ivec codes = LOAD(ivec, source);
    if (format == FORMAT_INT8) return (decoded_step){{codes, LOAD(ivec, source + STEP_BYTES)}};
    decoded_step nibbles = {{codes & 0x0F0F0F0F, (ivec)vshrq_n_u8((uint8x16_t)codes, 4)}};
    if (format == FORMAT_E2M1)
        UNROLL for (int i = 0; i < 2; i++) nibbles.part[i] = look_up(E2M1_POSITIVE, E2M1_NEGATIVE, nibbles.part[i]);
    return nibbles;
}

INLINE ivec add_line(ivec sums, decoded_step weights, const int8_t *line) {
    int8x8_t inputs = vld1_s8(line);
    __asm__("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(weights.part[0]), "w"(inputs));
    __asm__("sdot %0.4s, %1.16b, %2.4b[1]" : "+w"(sums) : "w"(weights.part[1]), "w"(inputs));
    return sums;
}

#ifdef HAS_I8MM
/* smmla multiplies two lines by two rows. Its sums are [line][row], for rows 0 and 1 and then for 2 and 3. */
INLINE void add_two_lines(ivec sums[2], decoded_step weights, const int8_t *first, const int8_t *second) {
    int8x16_t inputs = vcombine_s8(vld1_s8(first), vld1_s8(second));
    int32x4_t left = (int32x4_t)weights.part[0], right = (int32x4_t)weights.part[1];
    __asm__("smmla %0.4s, %1.16b, %2.16b" : "+w"(sums[0]) : "w"(inputs), "w"(vzip1q_s32(left, right)));
    __asm__("smmla %0.4s, %1.16b, %2.16b" : "+w"(sums[1]) : "w"(inputs), "w"(vzip2q_s32(left, right)));
}
INLINE int paired_lines(int lines) { return lines > 2 ? lines / 2 * 2 : 0; } /* one pair would not repay the zips */
#else
INLINE void add_two_lines(ivec sums[2], decoded_step weights, const int8_t *first, const int8_t *second) {}
INLINE int paired_lines(int lines) { return 0; }
#endif

/* The four rows' sums for one line, however they were accumulated. */
INLINE ivec sums_of(const ivec *sums, int line, int lines) {
    if (line >= paired_lines(lines)) return sums[line];
    int64x2_t first = (int64x2_t)sums[line & ~1], second = (int64x2_t)sums[line | 1];
    return (ivec)(line % 2 ? vzip2q_s64(first, second) : vzip1q_s64(first, second));
}

INLINE vec load_scales(int format, const uint8_t *scales) {
    uint16x4_t bits = LOAD(uint16x4_t, scales);
    return format == FORMAT_E2M1 ? (vec)vshll_n_u16(bits, 16) : (vec)vcvt_f32_f16(vreinterpret_f16_u16(bits));
}

INLINE vec load_zeros(const int8_t *zeros) {
    int8x8_t loaded = vreinterpret_s8_s32(vdup_n_s32(LOAD(int32_t, zeros)));
    return to_float((ivec)vmovl_s16(vget_low_s16(vmovl_s8(loaded))));
}

INLINE vec multiply_add(vec a, vec b, vec c) { return (vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }

/* What matmul_superblocks.h needs besides. integers_x86.h describes them. */
enum { SUMS_ARE_SPLIT = 0, WEIGHTS_ARE_SIGNED = 1, TILE_TOKENS = 8 };

INLINE void add_run(ivec *sums, ivec weights, const int8_t *inputs, int run) {
    int8x16_t runs = vld1q_s8(inputs);
    switch (run) {
#define CASE(n) case n: __asm__("sdot %0.4s, %1.16b, %2.4b[" #n "]" : "+w"(*sums) : "w"(weights), "w"(runs)); break;
        CASE(0) CASE(1) CASE(2) CASE(3)
#undef CASE
    }
}

INLINE ivec multiply_words(ivec a, ivec b) {
    int16x8_t left = (int16x8_t)a, right = (int16x8_t)b;
    return (ivec)vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right));
}

INLINE void add_word_products(ivec *sums, ivec a, ivec b) { *sums += multiply_words(a, b); }
INLINE ivec add_scaled(ivec whole, ivec sums, ivec factor, int is_short) { return whole + sums * factor; }
INLINE ivec as_factor(ivec factor, int is_short) { return factor; }
INLINE vec load_fp16(const uint8_t *source) { return load_scales(FORMAT_INT8, source); }

INLINE const int8_t *line_at(int four_bit, const void *inputs, int line) {
    if (four_bit) return ((const byte_inputs *)inputs)[line].codes;
    return (const int8_t *)((const word_inputs *)inputs)[line / 2].codes + line % 2 * CHUNK;
}

/* `tokens` tokens by the whole panel, in passes of as many rows as leave their sums in registers. */
INLINE void multiply_tile(int format, const matmul_chunk *chunk, int first_token, int tokens) {
    int four_bit = format_bits(format) == 4, lines = four_bit ? tokens : 2 * tokens;
    int vectors = lines <= 2 ? VECTORS : lines <= 4 ? 4 : 2, step = four_bit ? STEP_BYTES : 2 * STEP_BYTES;
    int span = four_bit ? MIN(chunk->span, LONGEST_BYTE_SPAN) : chunk->span, span_shift = __builtin_ctz(chunk->span);
    int token_bytes = four_bit ? sizeof(byte_inputs) : sizeof(word_inputs);
    const void *inputs = (const uint8_t *)chunk->inputs + first_token * token_bytes;

    NO_UNROLL for (int first_row = 0; first_row < PANEL_ROWS; first_row += vectors * LANES) {
        const uint8_t *source = chunk->weights + first_row * 4;
        for (int first = 0, span_index = 0; first < chunk->columns; first += span, span_index++) {
            ivec sums[VECTORS][TILE_LINES];
            UNROLL for (int v = 0; v < vectors; v++)
                UNROLL for (int line = 0; line < lines; line++) sums[v][line] = repeat(0);
            NO_UNROLL for (int k = first, end = MIN(first + span, chunk->columns); k < end; k += 8, source += step)
                UNROLL for (int v = 0; v < vectors; v++) {
                    const uint8_t *codes = source + v * sizeof(ivec);
                    if (v % 4 == 0) __builtin_prefetch(codes + PREFETCH_BYTES);
                    if (v % 4 == 0 && !four_bit) __builtin_prefetch(codes + PREFETCH_BYTES + STEP_BYTES);
                    decoded_step weights = decode_step(format, codes);
                    UNROLL for (int line = 0; line < lines; line++) {
                        const int8_t *input = line_at(four_bit, inputs, line) + k;
                        if (line >= paired_lines(lines)) sums[v][line] = add_line(sums[v][line], weights, input);
                        else if (line % 2 == 0)
                            add_two_lines(sums[v] + line, weights, input, line_at(four_bit, inputs, line + 1) + k);
                    }
                }

            UNROLL for (int v = 0; v < vectors; v++) {
                int row = first_row + v * LANES, at = (first >> span_shift) * PANEL_ROWS + row;
                vec scales = load_scales(format, chunk->scales + at * 2);
                vec zeros = format == FORMAT_INT4 && chunk->zeros ? load_zeros(chunk->zeros + at) : splat(0);
                UNROLL for (int t = 0; t < tokens; t++) {
                    vec value;
                    if (four_bit) {
                        const byte_span *own = ((const byte_inputs *)inputs)[t].spans + span_index;
                        value = to_float(sums_of(sums[v], t, lines) + own->start) * own->scale;
                        if (format == FORMAT_INT4) value = multiply_add(zeros, splat(own->negated_sum), value);
                    } else {
                        ivec whole = sums_of(sums[v], 2 * t, lines) * 256 + sums_of(sums[v], 2 * t + 1, lines);
                        value = to_float(whole) * ((const word_inputs *)inputs)[t].scale;
                    }
                    float *total = chunk->totals + (first_token + t) * PANEL_ROWS + row;
                    STORE(total, multiply_add(value, scales, LOAD(vec, total)));
                }
            }
        }
    }
}

/* In tiles of 8, 4, 2 and 1 tokens. */
INLINE void multiply_format(int format, const matmul_chunk *chunk) {
    int done = 0, tokens = chunk->tokens;
    if (format_bits(format) == 4) for (; tokens - done >= 8; done += 8) multiply_tile(format, chunk, done, 8);
    for (; tokens - done >= 4; done += 4) multiply_tile(format, chunk, done, 4);
    if (tokens & 2) multiply_tile(format, chunk, done, 2);
    if (tokens & 1) multiply_tile(format, chunk, tokens - 1, 1);
}

static void multiply_integers(const matmul_chunk *chunk) {
    switch (chunk->format) {
    case FORMAT_INT8: multiply_format(FORMAT_INT8, chunk); break;
    case FORMAT_INT4: multiply_format(FORMAT_INT4, chunk); break;
    case FORMAT_E2M1: multiply_format(FORMAT_E2M1, chunk); break;
    }
}

/* Each input is 256 * its high byte + its low byte, with both of them signed. */
static void prepare_words(const float *source, int format, int span, void *prepared) {
    int32_t codes[CHUNK];
    word_inputs *target = prepared;
    target->scale = round_to_words(source, codes);
    for (int i = 0; i < CHUNK; i++) {
        target->codes[i] = (uint8_t)(((uint32_t)codes[i] + 128) >> 8);
        target->codes[CHUNK + i] = (uint8_t)codes[i];
    }
}

static void prepare_bytes(const float *source, int format, int span, void *prepared) {
    round_to_bytes(source, format, span, 0, prepared);
}
