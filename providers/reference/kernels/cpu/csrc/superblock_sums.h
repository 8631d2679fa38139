/* What every integer product of superblocks shares: its inputs, and how its sums become floats.

   A token's inputs have one scale for each superblock, so a superblock's whole sum is an exact integer. Kernels may
   therefore add it up in any way, and still agree to the bit. Needs the primitives of matmul_x86.h or matmul_arm.h. */
#include "superblocks.h"

enum { MOST_SPANS = CHUNK / SHORTEST_SPAN };

typedef struct {
    _Alignas(64) int8_t codes[CHUNK];
    int32_t starts[MOST_SPANS]; /* what each span's sum starts from, to cancel the zero of the weights' codes */
    int16_t sums[MOST_SPANS];   /* of each group, which its offset multiplies: 0 and 2 of every four, then 1 and 3 */
    float scale;
} superblock_inputs;

/* The columns that are summed before a factor is applied. Sums in 16 bits can't hold a whole group of Q5_K. */
INLINE int span_columns(int format) { return SUMS_ARE_SPLIT && format == FORMAT_Q5_K ? 16 : superblock_of(format).group; }

/* IQ4_XS's values would overflow such sums too. Each is multiplied as two digits of four bits, in two passes. */
INLINE int passes_of(int format) { return SUMS_ARE_SPLIT && format == FORMAT_IQ4_XS ? 2 : 1; }

static void prepare_superblock(const float *source, int format, int span, void *prepared) {
    superblock_inputs *target = prepared;
    int32_t codes[CHUNK];
    target->scale = peak_of(source, CHUNK) / 127 + SMALLEST_SCALE;
    float inverse = 1 / target->scale;
    for (int i = 0; i < CHUNK; i += LANES) STORE(codes + i, round_to_integers(LOAD(vec, source + i) * inverse));
    for (int i = 0; i < CHUNK; i++) target->codes[i] = (int8_t)codes[i];

    /* The sums of each 16 columns, by their place in a run. Unsigned, since a NaN leaves any code. */
    typedef uint32_t four __attribute__((vector_size(16)));
    four sums[MOST_SPANS];
    for (int i = 0; i < MOST_SPANS; i++) {
        const int32_t *own = codes + 16 * i;
        sums[i] = LOAD(four, own) + LOAD(four, own + 4) + LOAD(four, own + 8) + LOAD(four, own + 12);
    }
    superblock layout = superblock_of(format);
    int groups = CHUNK / layout.group, is_two_passes = passes_of(format) == 2;
    /* Of two digits, only the high one has a zero. Arm's table has none at all. */
    uint32_t zero = is_two_passes ? 8 : format == FORMAT_IQ4_XS && WEIGHTS_ARE_SIGNED ? 0 : code_zero(format);
    memset(target->starts, 0, sizeof target->starts);
    for (int group = 0; group < groups; group++) {
        four parts = layout.group == 16 ? sums[group] : sums[2 * group] + sums[2 * group + 1];
        uint32_t first = parts[0] + parts[1], second = parts[2] + parts[3];
        target->sums[(group & ~3) + group % 2 * 2 + group / 2 % 2] = (int16_t)(first + second);
        target->starts[is_two_passes * groups + group] =
            (int32_t)(SUMS_ARE_SPLIT ? (-zero * first & 0xFFFF) | -zero * second << 16 : -zero * (first + second));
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

/* Asks for the weights of later superblocks a few lines at a time, since a burst would stall the arithmetic. */
enum { SUPERBLOCKS_AHEAD = 8192 }; /* bytes */
INLINE const uint8_t *fetch_lines(const uint8_t *ahead, int lines) {
    for (int line = 0; line < lines; line++) __builtin_prefetch(ahead + 64 * line, 0, 2);
    return ahead + 64 * lines;
}
