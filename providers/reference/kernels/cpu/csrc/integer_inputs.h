/* Rounds a chunk of one token's inputs to integers, for the integer products. Every scale comes from
   that token alone, so its result never depends on the batch. Needs vector.h. */

/* 16-bit inputs, for 8-bit weights. 8-bit inputs would add more error than such weights have. */
typedef struct {
    _Alignas(64) uint8_t codes[2 * CHUNK]; /* in the order that the instruction set reads them */
    float scale;
} word_inputs;

/* 8-bit inputs, for 4-bit weights. They have a scale for each span, which confines an outlier's harm. */
enum { LONGEST_BYTE_SPAN = 64, SHORTEST_SPAN = 16 };
typedef struct {
    int32_t start; /* what an integer sum starts from, to cancel the offset that makes weights unsigned */
    float scale;
    float negated_sum; /* of the rounded inputs, which a zero point multiplies */
} byte_span;
typedef struct {
    _Alignas(64) int8_t codes[CHUNK];
    byte_span spans[CHUNK / SHORTEST_SPAN];
} byte_inputs;

/* Twice each e2m1 value, plus the offset, a byte each: 0 1 2 3 4 6 8 12, and then their opposites. */
#define E2M1_POSITIVE 0x181412100F0E0D0C
#define E2M1_NEGATIVE 0x00040608090A0B0C
enum { INT4_OFFSET = 8, E2M1_OFFSET = 12 };

/* Defines an instruction set's two kernels from the functions that matmul_x86.h or matmul_arm.h made. */
#define INTEGER_KERNELS(isa) \
    const matmul_kernel words_##isa = {sizeof(word_inputs), prepare_words, multiply_integers, 0}; \
    const matmul_kernel bytes_##isa = {sizeof(byte_inputs), prepare_bytes, multiply_integers, 1}

#define SMALLEST_SCALE 1e-30f

INLINE ivec round_to_integers(vec values) {
    const float offset = 12582912.0f; /* floats near 1.5 * 2^23 are one apart */
    return (ivec)((uvec)(values + offset) - (uvec)splat(offset));
}

/* The largest magnitude. Floats order as their bits do, with NaN above all, so it is never lost. */
INLINE float peak_of(const float *source, int count) {
    int32_t peak = 0;
    for (int i = 0; i < count; i++) peak = MAX(peak, LOAD(int32_t, source + i) & 0x7FFFFFFF);
    return LOAD(float, &peak);
}

/* Returns the scale. The codes' magnitudes add up to little enough that their products with the largest
   weight (an FP8 one, 15,360) fit an int32. A lone outlier thus costs the other inputs little precision. */
INLINE float round_to_words(const float *source, int32_t *codes) {
    const float largest_code = 32600, largest_sum = 139000;
    vec sizes = {0};
    for (int i = 0; i < CHUNK; i += LANES) sizes += magnitude(LOAD(vec, source + i)) * (1 / largest_sum);
    float by_sum = sum_lanes(sizes), by_peak = peak_of(source, CHUNK) / largest_code;
    float scale = MAX(by_sum, by_peak) + SMALLEST_SCALE, inverse = 1 / scale;
    for (int i = 0; i < CHUNK; i += LANES) STORE(codes + i, round_to_integers(LOAD(vec, source + i) * inverse));
    return scale;
}

/* With `split_sums`, `start` is two 16-bit numbers: for columns 0 and 1 of every four, then for 2 and 3. */
INLINE void round_to_bytes(const float *source, int format, int span, int split_sums, byte_inputs *target) {
    int32_t codes[CHUNK];
    byte_span *next = target->spans;
    uint32_t offset = format == FORMAT_E2M1 ? E2M1_OFFSET : INT4_OFFSET;
    span = MIN(span, LONGEST_BYTE_SPAN);
    for (int first = 0; first < CHUNK; first += span) {
        float scale = peak_of(source + first, span) / 127 + SMALLEST_SCALE, inverse = 1 / scale;
        uvec sums = {0};
        for (int i = first; i < first + span; i += LANES) {
            ivec rounded = round_to_integers(LOAD(vec, source + i) * inverse);
            STORE(codes + i, rounded);
            sums += (uvec)rounded;
        }
        uint32_t parts[2] = {0, 0};
        UNROLL for (int lane = 0; lane < LANES; lane++) parts[lane / 2 % 2] += sums[lane];
        uint32_t sum = parts[0] + parts[1];
        uint32_t start = split_sums ? (-offset * parts[0] & 0xFFFF) | -offset * parts[1] << 16 : -offset * sum;
        *next++ = (byte_span){(int32_t)start, scale, (int32_t)sum * -scale};
    }
    for (int i = 0; i < CHUNK; i++) target->codes[i] = (int8_t)codes[i];
}
