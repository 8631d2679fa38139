/* Integer matrix products for x86, at either vector width, with or without VNNI. matrix.h has the layouts.

   The including file defines TILE_TOKENS, and what integers_x86.h needs.

   A 32-bit lane of weights belongs to one output row. In a step it decodes to two lanes, and each of
   those meets 4 bytes of a token's inputs. */
#include "integers_x86.h"
#include "integer_inputs.h"
#include "prefetch.h"

enum {
    VECTORS = PANEL_ROWS / LANES,
    STEP_BYTES = 4 * PANEL_ROWS,
    TURN_STEPS = 2, /* in each turn of the inner loop, which then reads FETCH_BYTES */
    /* As many tokens as leave registers to decode in. For more, a chunk is decoded once, for all its tiles. */
    STREAM_TOKENS = LANES == 16 ? 8 : 4,
    /* With up to this many tokens, the first tile decodes for the others, so its arithmetic hides the wait for the
       weights. It is off for AVX-512, where it has not been timed and 8 tokens stream anyway. */
    SHARE_TOKENS = LANES == 16 ? 0 : 16,
};

/* Where a tile's weights come from: the decoded chunk, or the matrix. A sharing tile also writes the decoded chunk. */
enum { DECODED, STREAMING, SHARING };

typedef struct { ivec part[2]; } decoded_step;

INLINE int step_columns(int format) { return 32 / format_bits(format); }
INLINE int record_bytes(int format) { return format_bits(format) == 4 ? sizeof(byte_inputs) : sizeof(word_inputs); }

/* 4-bit weights become unsigned bytes. 8-bit ones become 16-bit: columns 0 and 2, then 1 and 3. */
INLINE decoded_step decode_step(int format, ivec codes) {
    if (format == FORMAT_INT8)
        return (decoded_step){{multiply_bytes(repeat(0x00010001), codes), (ivec)((shorts)codes >> 8)}};
    if (format == FORMAT_E4M3) {
        ivec powers = look_up(0x8040201008040201, 0, codes & 0x07070707);
        ivec even = codes & 0x00F800F8, odd = codes & (int32_t)0xF800F800;
        return (decoded_step){{multiply_bytes(powers, even), multiply_bytes(powers, odd)}};
    }
    decoded_step nibbles = {{codes & 0x0F0F0F0F, (ivec)((uvec)codes >> 4) & 0x0F0F0F0F}};
    if (format == FORMAT_E2M1)
        UNROLL for (int i = 0; i < 2; i++) nibbles.part[i] = look_up(E2M1_POSITIVE, E2M1_NEGATIVE, nibbles.part[i]);
    return nibbles;
}

INLINE vec load_scales(int format, const uint8_t *scales, int at) {
    if (scale_bytes(format) == 4) return LOAD(vec, scales + at * 4);
    __builtin_prefetch(scales + at * 2 + PREFETCH_BYTES / 4);
    if (format == FORMAT_E2M1) return (vec)((uvec)X86(cvtepu16_epi32)(LOAD(half_integers, scales + at * 2)) << 16);
    return load_fp16(scales + at * 2);
}

INLINE vec load_zeros(const int8_t *zeros) {
    __m128i loaded = {0};
    __builtin_prefetch(zeros + PREFETCH_BYTES / 8);
    memcpy(&loaded, zeros, LANES);
    return to_float((ivec)X86(cvtepi8_epi32)(loaded));
}

/* Which part of a chunk a tile computes. */
typedef struct {
    const matmul_chunk *chunk;
    int first_token, first_vector;
    /* Tiles that read decoded weights share the fetching ahead: how far it has got, and how far it should have. */
    const uint8_t *fetched, *due;
    int due_per_turn;
} tile_place;

/* Adds one vector of rows' sums over a span to the totals. `zeros` is NULL or those rows' zero points. */
INLINE void add_span(int four_bit, int tokens, const ivec *sums, vec scales, const vec *zeros, const uint8_t *inputs,
                     int span_index, float *totals) {
    UNROLL for (int t = 0; t < tokens; t++, totals += PANEL_ROWS) {
        vec value = to_float(four_bit && SUMS_ARE_SPLIT ? multiply_words(sums[t], repeat(0x00010001)) : sums[t]);
        const byte_span *span = ((const byte_inputs *)inputs)[t].spans + span_index;
        value *= four_bit ? span->scale : ((const word_inputs *)inputs)[t].scale;
        if (zeros) value = X86(fmadd_ps)(*zeros, splat(span->negated_sum), value);
        STORE(totals, X86(fmadd_ps)(value, scales, LOAD(vec, totals)));
    }
}

INLINE void multiply_step(int format, int source_kind, int tokens, int vectors, const uint8_t *source,
                          const uint8_t *input, ivec sums[][TILE_TOKENS], decoded_step *shared) {
    decoded_step weights[VECTORS];
    if (source_kind != DECODED)
        UNROLL for (int v = 0; v < vectors; v++) weights[v] = decode_step(format, LOAD(ivec, source + v * sizeof(ivec)));
    if (source_kind == SHARING) UNROLL for (int v = 0; v < vectors; v++) shared[v] = weights[v];
    UNROLL for (int part = 0; part < 2; part++) {
        if (source_kind == DECODED) UNROLL for (int v = 0; v < vectors; v++)
            weights[v].part[part] = LOAD(ivec, source + (2 * v + part) * sizeof(ivec));
        UNROLL for (int t = 0; t < tokens; t++) {
            ivec repeated = repeat(LOAD(int32_t, input + t * record_bytes(format) + 4 * part));
            UNROLL for (int v = 0; v < vectors; v++)
                accumulate(format_bits(format) == 4, &sums[v][t], weights[v].part[part], repeated);
        }
    }
}

/* `tokens` tokens by `vectors` vectors of rows. A streaming or sharing tile decodes the weights in registers.
   Any other reads them decoded, and takes from `format` only how many bits they had. */
INLINE void multiply_tile(int format, int source_kind, int tokens, int vectors, tile_place *place) {
    const matmul_chunk chunk = *place->chunk;
    int streaming = source_kind != DECODED, four_bit = format_bits(format) == 4, token_bytes = record_bytes(format);
    int span = four_bit ? MIN(chunk.span, LONGEST_BYTE_SPAN) : chunk.span, span_shift = __builtin_ctz(chunk.span);
    int spread = streaming ? 1 : 2; /* decoded weights take twice the room */
    const uint8_t *source = streaming ? chunk.weights : chunk.decoded, *fetched = place->fetched, *due = place->due;
    source += place->first_vector * sizeof(ivec) * spread;
    const uint8_t *inputs = (const uint8_t *)chunk.inputs + place->first_token * token_bytes, *input = inputs;
    /* The passes over these tokens fetch the next tile's inputs, which a long batch has pushed out of L2. */
    int turns = CHUNK / step_columns(format) / TURN_STEPS, inputs_step = tokens * token_bytes / (VECTORS / 2 * turns);
    const uint8_t *next_inputs = inputs + tokens * token_bytes + place->first_vector / 2 * turns * inputs_step;
    decoded_step *shared = (decoded_step *)chunk.decoded + place->first_vector;
    float *totals = chunk.totals + place->first_token * PANEL_ROWS + place->first_vector * LANES;

    for (int first = 0, span_index = 0; first < chunk.columns; first += span, span_index++) {
        ivec sums[VECTORS][TILE_TOKENS];
        UNROLL for (int t = 0; t < tokens; t++)
            UNROLL for (int v = 0; v < vectors; v++)
                sums[v][t] = repeat(four_bit ? ((const byte_inputs *)inputs)[t].spans[span_index].start : 0);
        const uint8_t *end = input + (unsigned)MIN(span, chunk.columns - first) / step_columns(format) * 8;
        if (!streaming && four_bit) /* whose spans are short enough to fetch for at once */
            fetched = fetch_ahead_until(fetched, due += place->due_per_turn * (span / (8 * TURN_STEPS)), 0);
        NO_UNROLL do {
            if (streaming) {
                if (!place->first_vector) fetch_ahead(source, 1);
            } else {
                if (!four_bit) fetched = fetch_ahead_until(fetched, due += place->due_per_turn, 0);
                UNROLL for (int line = 0; line < inputs_step; line += 64) __builtin_prefetch(next_inputs + line);
                next_inputs += inputs_step;
            }
            UNROLL for (int i = 0; i < TURN_STEPS; i++, input += 8, source += STEP_BYTES * spread, shared += VECTORS)
                multiply_step(format, source_kind, tokens, vectors, source, input, sums, shared);
        } while (input < end);
        UNROLL for (int v = 0; v < vectors; v++) UNROLL for (int t = 0; t < tokens; t++) LEAVE_LOOP(sums[v][t]);
        __asm__ volatile("" ::: "memory"); /* or the compiler would hold the totals in registers too */

        UNROLL for (int v = 0; v < vectors; v++) {
            int at = (first >> span_shift) * PANEL_ROWS + (place->first_vector + v) * LANES;
            vec scales = load_scales(streaming ? format : chunk.format, chunk.scales, at);
            if (format == FORMAT_INT4 && chunk.zeros) {
                vec zeros = load_zeros(chunk.zeros + at);
                add_span(four_bit, tokens, sums[v], scales, &zeros, inputs, span_index, totals + v * LANES);
            } else {
                add_span(four_bit, tokens, sums[v], scales, NULL, inputs, span_index, totals + v * LANES);
            }
        }
    }
    place->fetched = fetched;
    place->due = due;
}

/* The tokens from `first` on, whose tiles share one decoding. If there was a tile before them, it has fetched ahead. */
INLINE void multiply_decoded(int format, const matmul_chunk *chunk, int first) {
    int count = chunk->tokens - first, passes = CEIL_DIV(count, TILE_TOKENS) * VECTORS / 2;
    tile_place place = {chunk, .fetched = chunk->weights, .due = chunk->weights};
    place.due_per_turn = first ? 0 : CEIL_DIV(TURN_STEPS * STEP_BYTES, passes);
    FOR_EACH_TILE(count, TILE_TOKENS) {
        place.first_token = first + done;
        for (place.first_vector = 0; place.first_vector < VECTORS; place.first_vector += 2) {
            switch (tokens) { /* an even split leaves no tile under half full, but a sharing tile may leave few tokens */
#define CASE(n) \
    case n: \
        if (n <= TILE_TOKENS && (SHARE_TOKENS || 2 * n >= TILE_TOKENS)) multiply_tile(format, DECODED, n, 2, &place); \
        break;
                UP_TO_8(CASE)
#undef CASE
            }
        }
    }
}

static NO_INLINE void multiply_decoded_words(const matmul_chunk *chunk, int first) {
    multiply_decoded(FORMAT_INT8, chunk, first);
}

static NO_INLINE void multiply_decoded_bytes(const matmul_chunk *chunk, int first) {
    multiply_decoded(FORMAT_INT4, chunk, first);
}

INLINE void multiply_format(int format, const matmul_chunk *chunk) {
    void (*multiply_from)(const matmul_chunk *, int) =
        format_bits(format) == 4 ? multiply_decoded_bytes : multiply_decoded_words;
    tile_place place = {chunk};
    if (chunk->tokens == 1) {
        multiply_tile(format, STREAMING, 1, VECTORS, &place);
    } else if (chunk->tokens <= STREAM_TOKENS) {
        NO_UNROLL for (; place.first_vector < VECTORS; place.first_vector += 2) switch (chunk->tokens) {
#define CASE(n) case n: if (n > 1 && n <= STREAM_TOKENS) multiply_tile(format, STREAMING, n, 2, &place); break;
            UP_TO_8(CASE)
#undef CASE
        }
    } else if (chunk->tokens <= SHARE_TOKENS) {
        NO_UNROLL for (; place.first_vector < VECTORS; place.first_vector += 2)
            multiply_tile(format, SHARING, STREAM_TOKENS, 2, &place);
        multiply_from(chunk, STREAM_TOKENS);
    } else {
        const uint8_t *weights = chunk->weights;
        ivec *decoded = chunk->decoded;
        for (int i = 0, count = chunk->columns / step_columns(format) * VECTORS; i < count; i++) {
            decoded_step step = decode_step(format, LOAD(ivec, weights + i * sizeof(ivec)));
            decoded[2 * i] = step.part[0];
            decoded[2 * i + 1] = step.part[1];
        }
        multiply_from(chunk, 0);
    }
}

static void multiply_integers(const matmul_chunk *chunk) {
    switch (chunk->format) {
    case FORMAT_INT8: multiply_format(FORMAT_INT8, chunk); break;
    case FORMAT_INT4: multiply_format(FORMAT_INT4, chunk); break;
    case FORMAT_E2M1: multiply_format(FORMAT_E2M1, chunk); break;
    default: multiply_format(FORMAT_E4M3, chunk); /* both kinds of FP8 are packed alike */
    }
}

/* In the order that the weights decode in: columns 0 and 2 of every four, then 1 and 3. */
static void prepare_words(const float *source, int format, int span, void *prepared) {
    int32_t codes[CHUNK];
    uint32_t pairs[CHUNK / 2];
    word_inputs *target = prepared;
    target->scale = round_to_words(source, codes);
    for (int i = 0; i < CHUNK / 4; i++)
        for (int part = 0; part < 2; part++)
            pairs[2 * i + part] = (codes[4 * i + part] & 0xFFFF) | (uint32_t)codes[4 * i + part + 2] << 16;
    memcpy(target->codes, pairs, sizeof pairs);
}

static void prepare_bytes(const float *source, int format, int span, void *prepared) {
    round_to_bytes(source, format, span, SUMS_ARE_SPLIT, prepared);
}
