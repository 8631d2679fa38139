/* No intrinsics: the compiler maps these vectors to whatever the baseline processor has. */
#include "isa.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The packed layouts are little-endian."
#endif

#define LANES 4
#define TILE_ROWS 6
#define EACH_TILE_SIZE UP_TO_6
#define EACH_DIRECT_SIZE(X) X(1)
#include "vector_math.h"

INLINE vec multiply_add(vec a, vec b, vec c) { return a * b + c; }

INLINE ivec widen(shorts values, int part) {
    typedef int16_t four_shorts __attribute__((vector_size(8)));
    return __builtin_convertvector(LOAD(four_shorts, (const int16_t *)&values + part * LANES), ivec);
}

/* Finite values only. Subnormals go through an integer, as subnormal floats are slow. */
INLINE vec fp16_lanes(ivec bits) {
    ivec size = bits & 0x7FFF;
    vec value = choose(size < 0x400, to_float(size) * 0x1p-24f, (vec)((size << 13) + (112 << 23)));
    return (vec)((uvec)value | ((uvec)bits & 0x80000000));
}

INLINE vec_pair from_fp16(shorts bits) { return (vec_pair){{fp16_lanes(widen(bits, 0)), fp16_lanes(widen(bits, 1))}}; }

INLINE halves to_fp16(vec values) {
    vec size = magnitude(values);
    uvec bits = (uvec)size, normal = ((bits + 0xFFF + (bits >> 13 & 1)) >> 13) - (112 << 10);
    uvec subnormal = (uvec)(size + 0.5f) & 0x7FF; /* floats near 1/2 are spaced as subnormals are */
    uvec codes = (uvec)choose(size < 0x1p-14f, (vec)subnormal, (vec)normal) | ((uvec)values >> 16 & 0x8000);
    return __builtin_convertvector(codes, halves);
}

#include "attention.h"
#include "matmul_f32.h"
#include "rowwise.h"

const isa_kernels isa_portable = {
    "portable", TILE_ROWS,
    {.fp16 = &matmul_f32, .bf16 = &matmul_f32,
     .fp8 = &matmul_f32, .int8 = &matmul_f32, .four_bit = &matmul_f32,
     .superblocks = &matmul_f32},
    VECTOR_KERNELS,
};
