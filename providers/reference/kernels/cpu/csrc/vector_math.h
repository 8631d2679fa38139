/* Floating-point helpers. The including file defines LANES first, and afterwards the four primitives declared here. */
#include "vector.h"

INLINE vec multiply_add(vec a, vec b, vec c);
INLINE vec_pair from_fp16(shorts bits);
INLINE halves to_fp16(vec values); /* of values within fp16's range */
INLINE ivec widen(shorts values, int part);

INLINE vec_pair from_bf16(shorts bits) {
    return (vec_pair){{(vec)((uvec)widen(bits, 0) << 16), (vec)((uvec)widen(bits, 1) << 16)}};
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
