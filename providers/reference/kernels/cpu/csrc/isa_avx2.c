#include "isa.h"

#if defined(__x86_64__)
#include <immintrin.h>
#include <math.h>
#include <string.h>

#include "target.h"
BEGIN_TARGET("avx2,fma,f16c")

#define LANES 8
#define TILE_ROWS 6
#define EACH_TILE_SIZE UP_TO_6
#define EACH_DIRECT_SIZE UP_TO_2
#define HAS_INTEGER_PRODUCTS
#include "vector_math.h"

INLINE __m128i half_of(shorts values, int part) {
    return part ? _mm256_extracti128_si256((__m256i)values, 1) : _mm256_castsi256_si128((__m256i)values);
}
INLINE vec multiply_add(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec_pair from_fp16(shorts bits) {
    /* The upper half goes by way of memory, since extracting it would compete with converting. */
    shorts stored = bits;
    __asm__("" : "+m"(stored));
    vec low = _mm256_cvtph_ps(half_of(bits, 0)), high = _mm256_cvtph_ps(_mm_loadu_si128((__m128i *)&stored + 1));
    return (vec_pair){{low, high}};
}
INLINE halves to_fp16(vec values) { return (halves)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT); }
INLINE ivec widen(shorts values, int part) { return (ivec)_mm256_cvtepi16_epi32(half_of(values, part)); }

#include "attention.h"
#include "matmul_f32.h"
#include "rowwise.h"
END_TARGET

const isa_kernels isa_avx2 = {
    "avx2", TILE_ROWS,
    {.fp16 = &matmul_f32, .bf16 = &matmul_f32,
     .fp8 = &words_avx2, .int8 = &words_avx2, .four_bit = &bytes_avx2,
     .superblocks = &superblocks_avx2},
    VECTOR_KERNELS,
};
#if BUILDS_AVX_VNNI
const isa_kernels isa_avx_vnni = {
    "avx-vnni", TILE_ROWS,
    {.fp16 = &matmul_f32, .bf16 = &matmul_f32,
     .fp8 = &words_avx_vnni, .int8 = &words_avx_vnni, .four_bit = &bytes_avx_vnni,
     .superblocks = &superblocks_avx_vnni},
    VECTOR_KERNELS,
};
#endif
#endif
