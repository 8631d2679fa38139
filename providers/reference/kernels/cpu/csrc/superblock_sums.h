/* What every integer product of superblocks shares: its inputs, and how its sums become floats.

   A token's inputs have one scale for each superblock, so a superblock's whole sum is an exact integer. Kernels may
   therefore add it up in any way, and still agree to the bit. Needs the primitives of matmul_x86.h or matmul_arm.h. */
#include "prefetch.h"
#include "superblocks.h"

enum { MOST_SPANS = CHUNK / SHORTEST_SPAN };

typedef struct {
    _Alignas(64) int8_t codes[CHUNK];
    int32_t starts[MOST_SPANS]; /* what each span's sum starts from, to cancel the zero of the weights' codes */
    int16_t sums[MOST_SPANS];   /* of each group, which its offset multiplies: 0 and 2 of every four, then 1 and 3 */
    float scale;
} superblock_inputs;

/* IQ4_XS's values would overflow split sums. There, each is multiplied as two digits of four bits, in two passes.
   A span is one group in one pass. */
INLINE int passes_of(int format) { return SUMS_ARE_SPLIT && format == FORMAT_IQ4_XS ? 2 : 1; }

/* Whether a span's sum is sure to fit 16 bits, which makes its factor cheaper to apply. */
INLINE int has_short_sums(int format) { return format != FORMAT_IQ4_XS; }

/* Rounds to codes of at most `largest`, and sums each group. Returns the most that any group's products can add up to. */
INLINE uint32_t round_superblock(int format, const float *source, float peak, int largest, superblock_inputs *target) {
    typedef uint32_t four __attribute__((vector_size(16)));
    superblock layout = superblock_of(format);
    int groups = CHUNK / layout.group, is_two_passes = passes_of(format) == 2;
    target->scale = peak / largest + SMALLEST_SCALE;
    float inverse = 1 / target->scale;
    uint32_t codes[CHUNK], worst = 0; /* each below its magnitude, so that one sum adds up both */
    for (int i = 0; i < CHUNK; i += LANES) {
        vec scaled = LOAD(vec, source + i) * inverse;
        STORE(codes + i, (uvec)round_to_integers(scaled) + ((uvec)round_to_integers(magnitude(scaled)) << 16));
    }
    for (int i = 0; i < CHUNK; i++) target->codes[i] = (int8_t)codes[i];

    /* Of two digits, only the high one has a zero. Arm's table has none at all. */
    uint32_t zero = is_two_passes ? 8 : format == FORMAT_IQ4_XS && WEIGHTS_ARE_SIGNED ? 0 : code_zero(format);
    if (is_two_passes) memset(target->starts, 0, sizeof target->starts);
    for (int group = 0; group < groups; group++) {
        four parts = {0}; /* by place in a run */
        UNROLL for (int i = 0; i < layout.group; i += 4) parts += LOAD(four, codes + group * layout.group + i);
        uint32_t first = parts[0] + parts[1], second = parts[2] + parts[3];
        int32_t sum = (int16_t)(first + second);
        uint32_t size = (first + second - sum) >> 16;
        /* Unsigned weights do most when they meet only the inputs of one sign. */
        worst = MAX(worst, layout.has_offsets ? (size + MAX(sum, -sum)) / 2 * ((1 << layout.bits) - 1) : size * zero);
        target->sums[(group & ~3) + group % 2 * 2 + group / 2 % 2] = (int16_t)sum;
        target->starts[is_two_passes * groups + group] =
            (int32_t)(SUMS_ARE_SPLIT ? (-zero * first & 0xFFFF) | -zero * second << 16 : -zero * sum);
    }
    return worst;
}

/* Where a whole group of inputs is close to the peak, which is rare, the codes are made smaller to keep sums short. */
INLINE void prepare_format(int format, const float *source, superblock_inputs *target) {
    enum { ALWAYS_SHORT = INT16_MAX / (32 * 31) };
    float peak = peak_of(source, CHUNK);
    for (uint32_t largest = 127;;) {
        uint32_t worst = round_superblock(format, source, peak, largest, target);
        if (worst <= INT16_MAX || !has_short_sums(format) || largest == ALWAYS_SHORT) return;
        largest = MAX(largest * INT16_MAX / worst, ALWAYS_SHORT);
    }
}

static void prepare_superblock(const float *source, int format, int span, void *prepared) {
    switch (format) {
#define CASE(format) case format: prepare_format(format, source, prepared); break;
        EACH_SUPERBLOCK_FORMAT(CASE)
#undef CASE
    }
}

/* For one vector of rows, what turns a superblock's sums into floats. */
typedef struct {
    vec scales, offsets;
    ivec offset_factors[MOST_SPANS / 2]; /* in pairs of 16 bits, ordered as the inputs' sums are */
} row_scales;

/* How many pairs of groups have offsets. */
INLINE int offset_pairs(int format) {
    return superblock_of(format).has_offsets ? CHUNK / superblock_of(format).group / 2 : 0;
}

INLINE void read_row_scales(int format, const uint8_t *block, int v, row_scales *rows) {
    rows->scales = load_fp16(block + v * LANES * 2);
    if (offset_pairs(format)) rows->offsets = load_fp16(block + (PANEL_ROWS + v * LANES) * 2);
    UNROLL for (int pair = 0; pair < offset_pairs(format); pair++) {
        uvec run = (uvec)offset_factor_run(format, block, v, pair / 2);
        rows->offset_factors[pair] = (ivec)(run >> pair % 2 * 8 & 0x00FF00FF);
    }
}

INLINE void add_superblock(int pairs, const row_scales *rows, ivec whole, const superblock_inputs *inputs, float *total) {
    vec value = to_float(whole) * rows->scales;
    if (pairs) {
        ivec sum = multiply_words(rows->offset_factors[0], repeat(LOAD(int32_t, inputs->sums)));
        UNROLL for (int pair = 1; pair < pairs; pair++)
            add_word_products(&sum, rows->offset_factors[pair], repeat(LOAD(int32_t, inputs->sums + 2 * pair)));
        value = multiply_add(to_float(sum), rows->offsets, value);
    }
    STORE(total, multiply_add(value, splat(inputs->scale), LOAD(vec, total)));
}

/* A run of weights as the instructions multiply them. */
INLINE ivec weight_run(int format, const uint8_t *block, int v, int eight, int run, int pass) {
    ivec codes = code_run(format, block, v, eight, run);
    if (format != FORMAT_IQ4_XS) return codes;
    uint64_t flip = WEIGHTS_ARE_SIGNED ? 0x8080808080808080 : 0;
    uint64_t mask = passes_of(format) == 2 ? 0x0F0F0F0F0F0F0F0F : ~0ull;
    return look_up(((IQ4_FIRST_HALF ^ flip) >> 4 * pass) & mask, ((IQ4_SECOND_HALF ^ flip) >> 4 * pass) & mask, codes);
}
