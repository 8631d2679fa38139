/* Products of superblock formats on AMX, which agree to the bit with those of matmul_superblocks.h.

   A weight times its group's factor is a whole number of up to 14 bits. Split into two digits of a byte each, it lets
   tiles add up a whole superblock, where factors applied afterwards would stop them at every group. */
#include "isa.h"

#if BUILDS_AMX
#include <immintrin.h>

#include "target.h"
#include "tiles.h"
BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512vnni")

#define LANES 16
#define X86(name) _mm512_##name
#define VNNI_PREFIX ""
#include "integers_x86.h"
#include "integer_inputs.h"
#include "superblock_sums.h"

enum { STEPS = CHUNK / TILE_BYTES, STEP_RUNS = TILE_BYTES / 4, LOW = 0, HIGH = 1 };
enum { FEW_TOKENS = 10 }; /* too few to repay the splitting */

typedef struct {
    ivec digits[STEPS][VECTORS_OF_ROWS][2][STEP_RUNS]; /* a tile for the low digits, and one for the high */
    ivec sums[VECTORS_OF_ROWS][2][TILE_HEIGHT];
    row_scales rows[VECTORS_OF_ROWS];
} workspace;
_Static_assert(sizeof(workspace) <= CHUNK * PANEL_ROWS * sizeof(float), "it must fit a chunk's scratch");

/* Formats with offsets have small unsigned codes, so it is enough to split their factors, at the third bit.
   The others' products are split at the eighth, and have a signed high digit. */
INLINE int low_digit_bits(int pairs) { return pairs ? 3 : 8; }

INLINE void split_digits(int format, ivec codes, ushorts factor, ivec *low, ivec *high) {
    if (offset_pairs(format)) { /* no byte's product carries into the next */
        *low = (ivec)((ushorts)codes * (factor & 7));
        *high = (ivec)((ushorts)codes * (factor >> 3));
        return;
    }
    ushorts zero = factor * (uint16_t)code_zero(format);
    ushorts even = (ushorts)multiply_bytes(codes, (ivec)(factor & 0x00FF)) - zero;
    ushorts odd = (ushorts)multiply_bytes(codes, (ivec)(factor << 8)) - zero;
    *low = (ivec)((even & 0x00FF) | odd << 8);
    *high = (ivec)(even >> 8 | (odd & 0xFF00));
}

INLINE void decode(int format, const uint8_t *block, workspace *work) {
    int group_runs = superblock_of(format).group / 4;
    ivec factors[MOST_SPANS][VECTORS_OF_ROWS];
    UNROLL for (int v = 0; v < VECTORS_OF_ROWS; v++) {
        read_row_scales(format, block, v, work->rows + v);
        UNROLL for (int group = 0; group < CHUNK_RUNS / group_runs; group++)
            factors[group][v] = in_both_halves(scale_factor(format, block, v, group));
    }
    NO_UNROLL for (int eight = 0; eight < CHUNK_RUNS / 8; eight++)
        UNROLL for (int v = 0; v < VECTORS_OF_ROWS; v++) {
            ivec codes[8], (*digits)[STEP_RUNS] = work->digits[eight / 2][v];
            if (!v) fetch_ahead(block + eight * FETCH_BYTES, 0);
            UNROLL for (int run = 0; run < 8; run++) codes[run] = weight_run(format, block, v, eight, run, 0);
            UNROLL for (int run = 0; run < 8; run++) {
                ushorts factor = (ushorts)factors[eight * (8 / group_runs) + run / group_runs][v];
                int at = eight % 2 * 8 + run;
                split_digits(format, codes[run], factor, digits[LOW] + at, digits[HIGH] + at);
            }
        }
}

/* Adds the stored sums of the tokens from `first` to `last`, of a tile that starts at token `start`. */
INLINE void add_tokens(int pairs, const matmul_chunk *chunk, const workspace *work, const row_scales *rows, int start,
                       int first, int last) {
    NO_UNROLL for (int token = first; token < last; token++)
        UNROLL for (int v = 0; v < VECTORS_OF_ROWS; v++) {
            uvec high = (uvec)work->sums[v][HIGH][token - start] << low_digit_bits(pairs);
            add_superblock(pairs, rows + v, (ivec)high + work->sums[v][LOW][token - start],
                           (const superblock_inputs *)chunk->inputs + token, chunk->totals + token * PANEL_ROWS + v * LANES);
        }
}

#define MULTIPLY_DIGITS(low_sums, high_sums, inputs, digits) ({ \
    LOAD_TILE(6, (digits)[LOW], TILE_BYTES); \
    MULTIPLY_TILES(tdpbsud, low_sums, inputs, 6); \
    LOAD_TILE(7, (digits)[HIGH], TILE_BYTES); \
    if (pairs) MULTIPLY_TILES(tdpbsud, high_sums, inputs, 7); \
    else MULTIPLY_TILES(tdpbssd, high_sums, inputs, 7); })

/* While the tiles multiply some tokens, the vector units finish the ones before.
   A last tile that would be short steps back over tokens that are done, since all tiles have one shape. */
INLINE void multiply_tokens(int pairs, const matmul_chunk *given, workspace *work) {
    const matmul_chunk chunk = *given;
    const row_scales rows[VECTORS_OF_ROWS] = {work->rows[0], work->rows[1]};
    const superblock_inputs *inputs = chunk.inputs;
    int height = MIN(chunk.tokens, TILE_HEIGHT), added = 0, stored_start = 0;
    /* The fetching that `decode` left is spread over the steps. */
    const uint8_t *fetched = chunk.weights + CHUNK_RUNS / 8 * FETCH_BYTES, *due = fetched;
    int left = superblock_bytes(superblock_of(chunk.format)) - (fetched - chunk.weights);
    int due_per_step = CEIL_DIV(left, CEIL_DIV(chunk.tokens, height) * STEPS);
    for (int done = 0; done < chunk.tokens; done += height) {
        int start = MIN(done, chunk.tokens - height);
        ZERO_TILE(0);
        ZERO_TILE(1);
        ZERO_TILE(2);
        ZERO_TILE(3);
        UNROLL for (int step = 0; step < STEPS; step++) {
            const int8_t *codes = inputs[start].codes + step * TILE_BYTES;
            if (step % 2) {
                LOAD_TILE(5, codes, sizeof *inputs);
                MULTIPLY_DIGITS(0, 1, 5, work->digits[step][0]);
                MULTIPLY_DIGITS(2, 3, 5, work->digits[step][1]);
            } else {
                LOAD_TILE(4, codes, sizeof *inputs);
                MULTIPLY_DIGITS(0, 1, 4, work->digits[step][0]);
                MULTIPLY_DIGITS(2, 3, 4, work->digits[step][1]);
            }
            fetched = fetch_ahead_until(fetched, due += due_per_step, 0);
            int last = MIN(added + TILE_HEIGHT / STEPS, done);
            add_tokens(pairs, &chunk, work, rows, stored_start, added, last);
            added = last;
        }
        STORE_TILE(0, work->sums[0][LOW], TILE_BYTES);
        STORE_TILE(1, work->sums[0][HIGH], TILE_BYTES);
        STORE_TILE(2, work->sums[1][LOW], TILE_BYTES);
        STORE_TILE(3, work->sums[1][HIGH], TILE_BYTES);
        stored_start = start;
    }
    add_tokens(pairs, &chunk, work, rows, stored_start, added, chunk.tokens);
}

static void multiply(const matmul_chunk *chunk) {
    workspace *work = chunk->decoded;
    shape_tiles(MIN(chunk->tokens, TILE_HEIGHT), TILE_BYTES);
    switch (chunk->format) {
#define CASE(format) case format: decode(format, chunk->weights, work); break;
        EACH_SUPERBLOCK_FORMAT(CASE)
#undef CASE
    }
    switch (offset_pairs(chunk->format)) {
#define CASE(pairs) case pairs: multiply_tokens(pairs, chunk, work); break;
        CASE(0) CASE(4) CASE(8)
#undef CASE
    }
}
END_TARGET

const matmul_kernel superblocks_amx = {
    sizeof(superblock_inputs), prepare_superblock, multiply, 0, FEW_TOKENS, &superblocks_avx512_vnni,
};
#endif
