#include "isa.h"

#if defined(__aarch64__)
#include <arm_neon.h>

#define LANES 4
#define TILE_ROWS 8
#define EACH_TILE_SIZE UP_TO_8
#define EACH_DIRECT_SIZE UP_TO_2
#include "vector_math.h"

INLINE vec multiply_add(vec a, vec b, vec c) { return (vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
INLINE vec_pair from_fp16(shorts bits) {
    float16x8_t values = vreinterpretq_f16_s16((int16x8_t)bits);
    return (vec_pair){{(vec)vcvt_f32_f16(vget_low_f16(values)), (vec)vcvt_high_f32_f16(values)}};
}
INLINE halves to_fp16(vec values) { return (halves)vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)values)); }
INLINE ivec widen(shorts values, int part) {
    return (ivec)(part ? vmovl_high_s16((int16x8_t)values) : vmovl_s16(vget_low_s16((int16x8_t)values)));
}

#include "attention.h"
#include "matmul_f32.h"
#include "rowwise.h"

/* FP8 stays on floats: its weights and its inputs would each need two bytes, and four byte products cost as much. */
const isa_kernels isa_neon = {
    "neon", TILE_ROWS,
    {.fp16 = &matmul_f32, .bf16 = &matmul_f32,
     .fp8 = &matmul_f32, .int8 = &matmul_f32, .four_bit = &matmul_f32,
     .superblocks = &matmul_f32},
    VECTOR_KERNELS,
};
const isa_kernels isa_neon_dotprod = {
    "neon-dotprod", TILE_ROWS,
    {.fp16 = &matmul_f32, .bf16 = &matmul_f32,
     .fp8 = &matmul_f32, .int8 = &words_dotprod, .four_bit = &bytes_dotprod,
     .superblocks = &superblocks_dotprod},
    VECTOR_KERNELS,
};
#if BUILDS_I8MM
const isa_kernels isa_neon_i8mm = {
    "neon-i8mm", TILE_ROWS,
    {.fp16 = &matmul_f32, .bf16 = &matmul_f32,
     .fp8 = &matmul_f32, .int8 = &words_i8mm, .four_bit = &bytes_i8mm,
     .superblocks = &superblocks_dotprod},
    VECTOR_KERNELS,
};
#endif
#endif
