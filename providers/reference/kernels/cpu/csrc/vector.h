/* Vector types and helpers, in the compiler's own vector syntax. The including file defines
   LANES first, and afterwards the four primitives declared here. */
#include <string.h>

typedef float vec __attribute__((vector_size(LANES * 4)));
typedef int32_t ivec __attribute__((vector_size(LANES * 4)));
typedef uint32_t uvec __attribute__((vector_size(LANES * 4)));
typedef int16_t shorts __attribute__((vector_size(LANES * 4))); /* 2 * LANES of them */
typedef uint16_t ushorts __attribute__((vector_size(LANES * 4)));
typedef uint16_t halves __attribute__((vector_size(LANES * 2))); /* LANES of them */
typedef int8_t bytes __attribute__((vector_size(LANES * 2)));    /* 2 * LANES of them */
typedef struct { vec part[2]; } vec_pair;

INLINE vec multiply_add(vec a, vec b, vec c);
INLINE vec_pair from_fp16(shorts bits);
INLINE halves to_fp16(vec values); /* of values within fp16's range */
INLINE ivec widen(shorts values, int part);

#define LOAD(type, address) ({ type loaded_; memcpy(&loaded_, (address), sizeof loaded_); loaded_; })
#define STORE(address, value) ({ __typeof__(value) stored_ = (value); memcpy((address), &stored_, sizeof stored_); })

INLINE vec_pair load_pair(const uint8_t *at) { return (vec_pair){{LOAD(vec, at), LOAD(vec, at + sizeof(vec))}}; }
INLINE vec splat(float value) { return value - (vec){0}; }
INLINE vec to_float(ivec values) { return __builtin_convertvector(values, vec); }
INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
INLINE vec larger(vec a, vec b) { return choose(a < b, b, a); }
INLINE vec clamp(vec x, float limit) { return larger(choose(x > limit, splat(limit), x), splat(-limit)); }
INLINE vec magnitude(vec x) { return (vec)((uvec)x & 0x7FFFFFFF); }

INLINE float sum_lanes(vec values) {
    float total = 0;
    for (int lane = 0; lane < LANES; lane++) total += values[lane];
    return total;
}

INLINE vec load_some(const float *source, int64_t count) {
    if (count >= LANES) return LOAD(vec, source);
    vec values = {0};
    memcpy(&values, source, count * sizeof(float));
    return values;
}

INLINE void store_some(float *target, vec values, int64_t count) {
    if (count >= LANES) STORE(target, values);
    else memcpy(target, &values, count * sizeof(float));
}

/* Takes e4m3 codes in the high byte of each lane. Moving the exponent and mantissa down one bit
   makes an fp16 of exactly 1/256 of the value, subnormals included. */
#define E4M3_FACTOR 256.0f
INLINE vec_pair from_e4m3(shorts codes) { return from_fp16((codes >> 1) & (int16_t)0xBF80); }

/* Relative error under 3e-7. Arguments are clamped to +-87, and NaN stays NaN. */
INLINE vec exponential(vec x) {
    const float round_to_integer = 12582912.0f; /* 1.5 * 2^23 */
    x = clamp(x, 87.0f);
    vec shifted = multiply_add(x, splat(1.44269504f), splat(round_to_integer));
    vec power = shifted - round_to_integer;
    vec rest = multiply_add(power, splat(2.12194440e-4f), multiply_add(power, splat(-0.693359375f), x));
    static const float taylor[] = {1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1, 1};
    vec series = splat(1 / 720.0f);
    UNROLL for (int i = 0; i < 6; i++) series = multiply_add(series, rest, splat(taylor[i]));
    return series * (vec)(((uvec)shifted + 127) << 23);
}
