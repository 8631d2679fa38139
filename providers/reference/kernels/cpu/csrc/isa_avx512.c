#include "isa.h"

#if defined(__x86_64__)
#include <immintrin.h>
#include <math.h>
#include <string.h>

#include "target.h"
BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw")

#define LANES 16
#define TILE_ROWS 12
#define EACH_TILE_SIZE UP_TO_12
#define EACH_DIRECT_SIZE UP_TO_6
#define HAS_INTEGER_PRODUCTS
#include "vector_math.h"

INLINE __m256i half_of(shorts values, int part) {
    return part ? _mm512_extracti64x4_epi64((__m512i)values, 1) : _mm512_castsi512_si256((__m512i)values);
}
INLINE vec multiply_add(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec_pair from_fp16(shorts bits) {
    vec low = _mm512_cvtph_ps(half_of(bits, 0)), high = _mm512_cvtph_ps(half_of(bits, 1));
    return (vec_pair){{low, high}};
}
INLINE halves to_fp16(vec values) { return (halves)_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT); }
INLINE ivec widen(shorts values, int part) { return (ivec)_mm512_cvtepi16_epi32(half_of(values, part)); }

#include "attention.h"
#include "matmul_f32.h"
#include "rowwise.h"
END_TARGET

const isa_kernels isa_avx512 = {
    "avx512", TILE_ROWS,
    {.fp16 = &matmul_f32, .bf16 = &matmul_f32,
     .fp8 = &words_avx512, .int8 = &words_avx512, .four_bit = &bytes_avx512,
     .superblocks = &superblocks_avx512},
    VECTOR_KERNELS,
};
const isa_kernels isa_avx512_vnni = {
    "avx512-vnni", TILE_ROWS,
    {.fp16 = &matmul_f32, .bf16 = &matmul_f32,
     .fp8 = &words_avx512_vnni, .int8 = &words_avx512_vnni, .four_bit = &bytes_avx512_vnni,
     .superblocks = &superblocks_avx512_vnni},
    VECTOR_KERNELS,
};
#if BUILDS_AVX512_BF16
const isa_kernels isa_avx512_bf16 = {
    "avx512-bf16", TILE_ROWS,
    {.fp16 = &matmul_f32, .bf16 = &matmul_bf16,
     .fp8 = &matmul_bf16, .int8 = &words_avx512_vnni, .four_bit = &bytes_avx512_vnni,
     .superblocks = &superblocks_avx512_vnni},
    VECTOR_KERNELS,
};
#endif
#if BUILDS_AMX
const isa_kernels isa_amx = {
    "amx", TILE_ROWS,
    {.fp16 = &matmul_f32, .bf16 = &bf16_amx, .fp8 = &bf16_amx, .int8 = &words_amx, .four_bit = &bytes_amx,
     .superblocks = &superblocks_amx},
    VECTOR_KERNELS,
};
#endif
#endif
