/* Integer matrix products for superblock formats, on x86 and on Arm. Include it after matmul_x86.h or matmul_arm.h.

   A lone token decodes the weights in registers. Several share one decoding, and then one kernel serves every format. */
#include "superblock_sums.h"

INLINE int span_count(int format) { return passes_of(format) * CHUNK / span_columns(format); }

/* Each span's factor, as `apply_factor` takes it. */
INLINE void read_factors(int format, const uint8_t *block, int v, ivec factors[][VECTORS]) {
    int spans = CHUNK / span_columns(format);
    UNROLL for (int span = 0; span < span_count(format); span++) {
        ivec factor = scale_factor(format, block, v, span % spans * span_columns(format) / superblock_of(format).group);
        if (span >= spans) factor *= 16;
        factors[span][v] = SUMS_ARE_SPLIT ? (ivec)(((uvec)factor & 0xFFFF) | (uvec)factor << 16) : factor;
    }
}

INLINE void multiply_lone_token(int format, const matmul_chunk *chunk) {
    const uint8_t *block = chunk->weights, *ahead = block + SUPERBLOCKS_AHEAD;
    const superblock_inputs *inputs = chunk->inputs;
    int runs = span_columns(format) / 4, lines = CEIL_DIV(superblock_bytes(superblock_of(format)), 64 * 8);
    ivec factors[MOST_SPANS][VECTORS], wholes[VECTORS];
    NO_UNROLL for (int v = 0; v < VECTORS; v++) read_factors(format, block, v, factors);
    UNROLL for (int v = 0; v < VECTORS; v++) wholes[v] = repeat(0);

    UNROLL for (int pass = 0; pass < passes_of(format); pass++)
        NO_UNROLL for (int eight = 0; eight < CHUNK_RUNS / 8; eight++) {
            if (!pass) ahead = fetch_lines(ahead, lines);
            UNROLL for (int first = 0; first < 8; first += runs) {
                int span = (pass * 8 + eight) * (8 / runs) + first / runs;
                UNROLL for (int v = 0; v < VECTORS; v++) {
                    ivec sums = repeat(superblock_of(format).has_offsets ? 0 : inputs->starts[span]);
                    UNROLL for (int run = first; run < first + runs; run++) {
                        ivec weights = weight_run(format, block, v, eight, run, pass);
                        add_run(&sums, weights, inputs->codes + 32 * eight + run / 4 * 16, run % 4);
                    }
                    wholes[v] += apply_factor(sums, factors[span][v]);
                }
            }
        }
    UNROLL for (int v = 0; v < VECTORS; v++) {
        row_scales rows;
        read_row_scales(format, block, v, &rows);
        add_superblock(offset_pairs(format), &rows, wholes[v], inputs, chunk->totals + v * LANES);
    }
}

typedef struct {
    ivec weights[2 * CHUNK_RUNS][VECTORS];
    ivec factors[MOST_SPANS][VECTORS];
    row_scales rows[VECTORS];
    int spans, span_columns, offset_pairs;
    const uint8_t *ahead;
    int lines_per_span; /* to fetch from there */
} decoded_superblock;
_Static_assert(sizeof(decoded_superblock) <= CHUNK * PANEL_ROWS * sizeof(float), "it must fit a chunk's scratch");

INLINE void decode_superblock(int format, const matmul_chunk *chunk, decoded_superblock *decoded) {
    const uint8_t *block = chunk->weights, *ahead = block + SUPERBLOCKS_AHEAD;
    NO_UNROLL for (int v = 0; v < VECTORS; v++) {
        read_factors(format, block, v, decoded->factors);
        read_row_scales(format, block, v, decoded->rows + v);
    }
    UNROLL for (int pass = 0; pass < passes_of(format); pass++)
        NO_UNROLL for (int eight = 0; eight < CHUNK_RUNS / 8; eight++) {
            if (!pass) ahead = fetch_lines(ahead, 2);
            NO_UNROLL for (int v = 0; v < VECTORS; v++) {
                ivec weights[8];
                UNROLL for (int run = 0; run < 8; run++) weights[run] = weight_run(format, block, v, eight, run, pass);
                UNROLL for (int run = 0; run < 8; run++) decoded->weights[(pass * 8 + eight) * 8 + run][v] = weights[run];
            }
        }
    int bytes_left = block + SUPERBLOCKS_AHEAD + superblock_bytes(superblock_of(format)) - ahead;
    int turns = CEIL_DIV(chunk->tokens, TILE_TOKENS) * VECTORS / 2 * span_count(format);
    decoded->spans = span_count(format);
    decoded->span_columns = span_columns(format);
    decoded->offset_pairs = offset_pairs(format);
    decoded->ahead = ahead;
    decoded->lines_per_span = CEIL_DIV(bytes_left, 64 * turns);
}

/* `tokens` tokens by two vectors of rows. It adds to wholes[token][vector], which stay in memory. */
INLINE void multiply_superblock_tile(int tokens, decoded_superblock *decoded, int first_vector,
                                     const superblock_inputs *inputs, ivec wholes[][VECTORS]) {
    const ivec *weights = decoded->weights[0] + first_vector;
    const uint8_t *next_inputs = (const uint8_t *)(inputs + tokens);
    for (int span = 0, column = 0; span < decoded->spans; span++, column %= CHUNK) {
        ivec sums[2][TILE_TOKENS];
        UNROLL for (int t = 0; t < tokens; t++) sums[0][t] = sums[1][t] = repeat(inputs[t].starts[span]);
        decoded->ahead = fetch_lines(decoded->ahead, decoded->lines_per_span);
        int end = column + decoded->span_columns;
        NO_UNROLL do {
            /* A long batch has pushed the next tile's inputs out of L1. */
            UNROLL for (int line = 0; line < CEIL_DIV(tokens * (int)sizeof *inputs, 16 * 64); line++, next_inputs += 64)
                __builtin_prefetch(next_inputs);
            UNROLL for (int run = 0; run < 4; run++, weights += VECTORS) {
                ivec both[2] = {weights[0], weights[1]};
                UNROLL for (int t = 0; t < tokens; t++)
                    UNROLL for (int v = 0; v < 2; v++) add_run(&sums[v][t], both[v], inputs[t].codes + column, run);
            }
        } while ((column += 16) < end);
        UNROLL for (int v = 0; v < 2; v++) UNROLL for (int t = 0; t < tokens; t++) LEAVE_LOOP(sums[v][t]);
        __asm__ volatile("" ::: "memory"); /* or the compiler would hold the wholes in registers too */
        UNROLL for (int v = 0; v < 2; v++) {
            ivec factor = decoded->factors[span][first_vector + v];
            UNROLL for (int t = 0; t < tokens; t++) wholes[t][first_vector + v] += apply_factor(sums[v][t], factor);
        }
    }
}

/* Adds the wholes to the totals, and clears them for the next tile. */
INLINE void add_wholes(int pairs, int tokens, const row_scales *rows, ivec wholes[][VECTORS],
                       const superblock_inputs *inputs, float *totals) {
    NO_UNROLL for (int t = 0; t < tokens; t++)
        UNROLL for (int v = 0; v < VECTORS; v++) {
            add_superblock(pairs, rows + v, wholes[t][v], inputs + t, totals + t * PANEL_ROWS + v * LANES);
            wholes[t][v] = repeat(0);
        }
}

static NO_INLINE void multiply_decoded_superblock(const matmul_chunk *chunk, decoded_superblock *decoded) {
    ivec wholes[TILE_TOKENS][VECTORS] = {0};
    FOR_EACH_TILE(chunk->tokens, TILE_TOKENS) {
        const superblock_inputs *inputs = (const superblock_inputs *)chunk->inputs + done;
        float *totals = chunk->totals + done * PANEL_ROWS;
        NO_UNROLL for (int v = 0; v < VECTORS; v += 2) switch (tokens) {
#define CASE(n) case n: if (n > 1 && n <= TILE_TOKENS) multiply_superblock_tile(n, decoded, v, inputs, wholes); break;
            UP_TO_8(CASE)
#undef CASE
        }
        switch (decoded->offset_pairs) {
#define CASE(pairs) case pairs: add_wholes(pairs, tokens, decoded->rows, wholes, inputs, totals); break;
            CASE(0) CASE(4) CASE(8)
#undef CASE
        }
    }
}

static void multiply_superblocks(const matmul_chunk *chunk) {
    switch (chunk->format) {
#define CASE(format) \
    case format: \
        if (chunk->tokens == 1) multiply_lone_token(format, chunk); \
        else decode_superblock(format, chunk, chunk->decoded); \
        break;
        EACH_SUPERBLOCK_FORMAT(CASE)
#undef CASE
    }
    if (chunk->tokens > 1) multiply_decoded_superblock(chunk, chunk->decoded);
}

#define SUPERBLOCK_KERNEL(isa) \
    const matmul_kernel superblocks_##isa = {sizeof(superblock_inputs), prepare_superblock, multiply_superblocks, 0}
