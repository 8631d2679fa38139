/* Integer matrix products for superblock formats, on x86 and on Arm. Include it after matmul_x86.h or matmul_arm.h.

   A lone token decodes the weights in registers. Several share one decoding, and then one kernel serves every format. */
#include "superblock_sums.h"

INLINE int span_count(int format) { return passes_of(format) * CHUNK / superblock_of(format).group; }

INLINE void read_factors(int format, const uint8_t *block, int v, ivec factors[][VECTORS]) {
    int groups = CHUNK / superblock_of(format).group;
    UNROLL for (int span = 0; span < span_count(format); span++) {
        ivec factor = scale_factor(format, block, v, span % groups);
        factors[span][v] = as_factor(span < groups ? factor : factor * 16, has_short_sums(format));
    }
}

INLINE void multiply_lone_token(int format, const matmul_chunk *chunk) {
    const uint8_t *block = chunk->weights, *ahead = block;
    const superblock_inputs *inputs = chunk->inputs;
    int runs = superblock_of(format).group / 4, size = superblock_bytes(superblock_of(format));
    ivec factors[MOST_SPANS][VECTORS], wholes[VECTORS];
    NO_UNROLL for (int v = 0; v < VECTORS; v++) read_factors(format, block, v, factors);
    UNROLL for (int v = 0; v < VECTORS; v++) wholes[v] = repeat(0);

    UNROLL for (int pass = 0; pass < passes_of(format); pass++)
        NO_UNROLL for (int eight = 0; eight < CHUNK_RUNS / 8; eight++) {
            if (!pass) ahead = fetch_ahead_until(ahead, block + (eight + 1) * (size / 8), 1);
            UNROLL for (int first = 0; first < 8; first += runs) {
                int span = (pass * 8 + eight) * (8 / runs) + first / runs;
                UNROLL for (int v = 0; v < VECTORS; v++) {
                    ivec sums = repeat(superblock_of(format).has_offsets ? 0 : inputs->starts[span]);
                    UNROLL for (int run = first; run < first + runs; run++) {
                        ivec weights = weight_run(format, block, v, eight, run, pass);
                        add_run(&sums, weights, inputs->codes + 32 * eight + run / 4 * 16, run % 4);
                    }
                    wholes[v] = add_scaled(wholes[v], sums, factors[span][v], has_short_sums(format));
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
    int spans, group, offset_pairs, has_short_sums;
    /* Fetching ahead is spread over all the work, since a burst would stall it. */
    const uint8_t *fetched, *due;
    size_t due_per_span;
} decoded_superblock;
_Static_assert(sizeof(decoded_superblock) <= CHUNK * PANEL_ROWS * sizeof(float), "it must fit a chunk's scratch");

INLINE void decode_superblock(int format, const matmul_chunk *chunk, decoded_superblock *decoded) {
    const uint8_t *block = chunk->weights, *ahead = block;
    int size = superblock_bytes(superblock_of(format));
    NO_UNROLL for (int v = 0; v < VECTORS; v++) {
        read_factors(format, block, v, decoded->factors);
        read_row_scales(format, block, v, decoded->rows + v);
    }
    UNROLL for (int pass = 0; pass < passes_of(format); pass++)
        NO_UNROLL for (int eight = 0; eight < CHUNK_RUNS / 8; eight++) {
            if (!pass && eight % 2) ahead = fetch_ahead_until(ahead, ahead + FETCH_BYTES, 0);
            NO_UNROLL for (int v = 0; v < VECTORS; v++) {
                ivec weights[8];
                UNROLL for (int run = 0; run < 8; run++) weights[run] = weight_run(format, block, v, eight, run, pass);
                UNROLL for (int run = 0; run < 8; run++) decoded->weights[(pass * 8 + eight) * 8 + run][v] = weights[run];
            }
        }
    int turns = CEIL_DIV(chunk->tokens, TILE_TOKENS) * VECTORS / 2 * span_count(format);
    decoded->spans = span_count(format);
    decoded->group = superblock_of(format).group;
    decoded->offset_pairs = offset_pairs(format);
    decoded->has_short_sums = has_short_sums(format);
    decoded->fetched = decoded->due = ahead;
    decoded->due_per_span = CEIL_DIV((int)(block + size - ahead), turns);
}

INLINE void add_span_sums(int tokens, int is_short, ivec sums[2][TILE_TOKENS], const ivec *factors, ivec *wholes) {
    UNROLL for (int v = 0; v < 2; v++) {
        ivec factor = factors[v];
        UNROLL for (int t = 0; t < tokens; t++)
            wholes[t * VECTORS + v] = add_scaled(wholes[t * VECTORS + v], sums[v][t], factor, is_short);
    }
}

/* `tokens` tokens by two vectors of rows. It adds to wholes[token][vector], which stay in memory. */
INLINE void multiply_superblock_tile(int tokens, int runs, decoded_superblock *decoded, int first_vector,
                                     const superblock_inputs *inputs, ivec wholes[][VECTORS]) {
    const ivec *weights = decoded->weights[0] + first_vector;
    const uint8_t *fetched = decoded->fetched, *due = decoded->due, *next_inputs = (const uint8_t *)(inputs + tokens);
    NO_UNROLL for (size_t span = 0, spans = decoded->spans; span < spans; span++) {
        size_t column = SUMS_ARE_SPLIT ? 4 * runs * span % CHUNK : 4 * runs * span; /* a second pass starts again */
        ivec sums[2][TILE_TOKENS];
        UNROLL for (int t = 0; t < tokens; t++) sums[0][t] = sums[1][t] = repeat(inputs[t].starts[span]);
        fetched = fetch_ahead_until(fetched, due += decoded->due_per_span, 0);
        /* A long batch has pushed the next tile's inputs out of L1. */
        int lines = tokens < TILE_TOKENS ? 0 : CEIL_DIV(tokens * (int)sizeof *inputs * runs, 64 * CHUNK_RUNS * VECTORS / 2);
        UNROLL for (int line = 0; line < lines; line++)
            __builtin_prefetch(next_inputs + 64 * (lines * (first_vector / 2 * CHUNK_RUNS / runs + span) + line));
        UNROLL for (int run = 0; run < runs; run++, weights += VECTORS) {
            ivec both[2] = {weights[0], weights[1]};
            UNROLL for (int t = 0; t < tokens; t++)
                UNROLL for (int v = 0; v < 2; v++)
                    add_run(&sums[v][t], both[v], inputs[t].codes + column + run / 4 * 16, run % 4);
        }
        UNROLL for (int v = 0; v < 2; v++) UNROLL for (int t = 0; t < tokens; t++) LEAVE_LOOP(sums[v][t]);
        __asm__ volatile("" ::: "memory"); /* or the compiler would hold the wholes in registers too */
        const ivec *factors = decoded->factors[span] + first_vector;
        ivec *own = wholes[0] + first_vector;
        if (SUMS_ARE_SPLIT || decoded->has_short_sums) add_span_sums(tokens, 1, sums, factors, own);
        else add_span_sums(tokens, 0, sums, factors, own);
    }
    decoded->fetched = fetched;
    decoded->due = due;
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
#define CASE(n) \
    case n: \
        if (n == 1 || n > TILE_TOKENS) break; \
        if (decoded->group == 16) multiply_superblock_tile(n, 4, decoded, v, inputs, wholes); \
        else multiply_superblock_tile(n, 8, decoded, v, inputs, wholes); \
        break;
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
