/* The AVX-512, VNNI and AMX instructions that the kernels use, in plain C, after Intel's descriptions of them.
   Included ahead of every source file, it lets an AVX2 processor run those kernels: qemu can't. */
#include <cpuid.h>
#include <immintrin.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* The compiler may use none of those instructions itself, and the processor claims them all. */
#define BEGIN_TARGET(features)
#define END_TARGET
#define __builtin_cpu_supports(feature) 1
#define __get_cpuid_count(leaf, subleaf, a, b, c, d) (*(a) = *(b) = *(c) = *(d) = ~0u)

typedef union {
    __m512i whole;
    __m512 floats;
    __m256i half[2];
    __m256 half_floats[2];
    __m128i quarter[4];
    int8_t i8[64];
    uint8_t u8[64];
    int16_t i16[32];
    uint16_t u16[32];
    int32_t i32[16];
    uint32_t u32[16];
    float f32[16];
} soft;

/* An instruction with up to three operands, a, b and c, that sets `count` elements of its result, r. */
#define SOFT(name, count, element) \
    static inline soft soft_##name(soft a, soft b, soft c) { \
        soft r = {0}; \
        for (int i = 0; i < count; i++) element; \
        return r; \
    }
#define OPERAND(value) ({ soft operand_ = {0}; __auto_type given_ = (value); memcpy(&operand_, &given_, sizeof given_); operand_; })
#define CALL(name, a, b, c) soft_##name(OPERAND(a), OPERAND(b), OPERAND(c))

static inline float soft_bf16(uint16_t bits) { return (soft){.u32 = {(uint32_t)bits << 16}}.f32[0]; }
static inline uint16_t rounded_bf16(uint32_t bits) { return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16; }

SOFT(vpmaddubsw, 2, r.half[i] = _mm256_maddubs_epi16(a.half[i], b.half[i]))
SOFT(vpmaddwd, 2, r.half[i] = _mm256_madd_epi16(a.half[i], b.half[i]))
SOFT(vpaddw, 2, r.half[i] = _mm256_add_epi16(a.half[i], b.half[i]))
SOFT(vpaddd, 2, r.half[i] = _mm256_add_epi32(a.half[i], b.half[i]))
SOFT(shuffle, 2, r.half[i] = _mm256_shuffle_epi8(a.half[i], b.half[i]))
SOFT(unpacklo, 2, r.half[i] = _mm256_unpacklo_epi8(a.half[i], b.half[i]))
SOFT(unpackhi, 2, r.half[i] = _mm256_unpackhi_epi8(a.half[i], b.half[i]))
SOFT(fmadd, 2, r.half_floats[i] = _mm256_fmadd_ps(a.half_floats[i], b.half_floats[i], c.half_floats[i]))
SOFT(from_fp16, 2, r.half_floats[i] = _mm256_cvtph_ps(a.quarter[i]))
SOFT(to_fp16, 2, r.quarter[i] = _mm256_cvtps_ph(a.half_floats[i], _MM_FROUND_TO_NEAREST_INT))
SOFT(from_i8, 16, r.i32[i] = a.i8[i])
SOFT(from_i16, 16, r.i32[i] = a.i16[i])
SOFT(from_u16, 16, r.i32[i] = a.u16[i])
SOFT(repeat, 16, r.u32[i] = a.u32[0])
SOFT(repeat_quarter, 4, r.quarter[i] = a.quarter[0])
SOFT(repeat_byte, 64, r.u8[i] = a.u8[0])
SOFT(vpdpbusd, 64, r.u32[i / 4] += b.u8[i] * c.i8[i] + (i % 4 ? 0 : a.u32[i / 4]))
SOFT(vpdpwssd, 16, r.u32[i] = a.u32[i] + b.i16[2 * i] * c.i16[2 * i] + b.i16[2 * i + 1] * c.i16[2 * i + 1])
SOFT(dpbf16, 16, r.f32[i] = a.f32[i] + soft_bf16(b.u16[2 * i + 1]) * soft_bf16(c.u16[2 * i + 1]) +
                            soft_bf16(b.u16[2 * i]) * soft_bf16(c.u16[2 * i]))
SOFT(to_bf16, 32, r.u16[i] = rounded_bf16((i < 16 ? b : a).u32[i % 16]))
SOFT(permute_two, 64, r.u8[i] = (b.u8[i] & 64 ? c : a).u8[b.u8[i] & 63])

/* Bit 4a + 2b + c of the table is the result for the bits a, b and c. */
static inline __m512i soft_ternary(__m512i a, __m512i b, __m512i c, int table) {
    __m512i result = {0};
    for (int i = 0; i < 8; i++)
        if (table >> i & 1) result |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
    return result;
}

static inline soft soft_load(const void *source) {
    soft loaded;
    memcpy(&loaded, source, sizeof loaded);
    return loaded;
}

static inline void soft_store(void *target, soft value) { memcpy(target, &value, sizeof value); }

/* In place of matmul_x86.h's assembly. */
#define SET(target, value) ({ soft value_ = (value); memcpy(&(target), &value_, sizeof(target)); })
#define ADD_PRODUCTS(multiply, add, sums, weights, inputs) SET(sums, CALL(add, sums, CALL(multiply, weights, inputs, 0), 0))
#define LEAVE_LOOP(sums) (void)0
#define ADD_DOT_PRODUCTS(name, sums, weights, inputs) SET(sums, CALL(name, sums, weights, inputs))

/* In place of tiles.h's assembly. Shapes that the processor would refuse stop the program. */
static __thread __attribute__((unused)) struct {
    struct { uint8_t head[16]; uint16_t row_bytes[16]; uint8_t rows[16]; } shapes;
    soft rows[8][16];
} soft_tiles;

#define may_use_tiles() 1
#define SHAPE_TILES(wanted) memcpy(&soft_tiles.shapes, &(wanted), 64)
#define READ_SHAPES(present) memcpy(&(present), &soft_tiles.shapes, 64)
#define ZERO_TILE(tile) memset(soft_tiles.rows[tile], 0, sizeof soft_tiles.rows[tile])
#define EACH_ROW(tile) for (int row_ = 0; row_ < soft_tiles.shapes.rows[tile]; row_++)
#define LOAD_TILE(tile, source, stride) \
    EACH_ROW(tile) memcpy(&soft_tiles.rows[tile][row_], (const char *)(source) + row_ * (stride), soft_tiles.shapes.row_bytes[tile])
#define STORE_TILE(tile, target, stride) \
    EACH_ROW(tile) memcpy((char *)(target) + row_ * (stride), &soft_tiles.rows[tile][row_], soft_tiles.shapes.row_bytes[tile])
#define MULTIPLY_TILES(name, sums, inputs, weights) multiply_soft_tiles(soft_##name, sums, inputs, weights)

SOFT(tdpbssd, 64, r.u32[i / 4] += b.i8[i] * c.i8[i] + (i % 4 ? 0 : a.u32[i / 4]))
SOFT(tdpbsud, 64, r.u32[i / 4] += b.i8[i] * c.u8[i] + (i % 4 ? 0 : a.u32[i / 4]))
#define soft_tdpbf16ps soft_dpbf16

static inline void multiply_soft_tiles(soft (*add_products)(soft, soft, soft), int sums, int inputs, int weights) {
    const uint8_t *rows = soft_tiles.shapes.rows;
    const uint16_t *row_bytes = soft_tiles.shapes.row_bytes;
    if (!rows[sums] || rows[sums] != rows[inputs] || row_bytes[inputs] != 4 * rows[weights] ||
        row_bytes[sums] != row_bytes[weights])
        abort();
    EACH_ROW(sums) for (int k = 0; k < rows[weights]; k++) {
        soft *sum = &soft_tiles.rows[sums][row_];
        *sum = add_products(*sum, CALL(repeat, soft_tiles.rows[inputs][row_].u32[k], 0, 0), soft_tiles.rows[weights][k]);
    }
}

/* The compiler's header may have made these macros. */
#undef _mm512_cvtps_ph
#undef _mm512_extracti64x4_epi64
#undef _mm512_ternarylogic_epi32

#define _mm512_broadcast_i32x4(a) CALL(repeat_quarter, a, 0, 0).whole
#define _mm512_castsi512_si256(a) OPERAND(a).half[0]
#define _mm512_cvtepi16_epi32(a) CALL(from_i16, a, 0, 0).whole
#define _mm512_cvtepi8_epi32(a) CALL(from_i8, a, 0, 0).whole
#define _mm512_cvtepu16_epi32(a) CALL(from_u16, a, 0, 0).whole
#define _mm512_cvtne2ps_pbh(a, b) CALL(to_bf16, a, b, 0).whole
#define _mm512_cvtph_ps(a) CALL(from_fp16, a, 0, 0).floats
#define _mm512_cvtps_ph(a, rounding) CALL(to_fp16, a, 0, 0).half[0]
#define _mm512_dpbf16_ps(a, b, c) CALL(dpbf16, a, b, c).floats
#define _mm512_extracti64x4_epi64(a, part) OPERAND(a).half[part]
#define _mm512_fmadd_ps(a, b, c) CALL(fmadd, a, b, c).floats
#define _mm512_load_si512(source) soft_load(source).whole
#define _mm512_loadu_ps(source) soft_load(source).floats
#define _mm512_loadu_si512(source) soft_load(source).whole
#define _mm512_madd_epi16(a, b) CALL(vpmaddwd, a, b, 0).whole
#define _mm512_maddubs_epi16(a, b) CALL(vpmaddubsw, a, b, 0).whole
#define _mm512_permutex2var_epi8(a, b, c) CALL(permute_two, a, b, c).whole
#define _mm512_set1_epi32(a) CALL(repeat, a, 0, 0).whole
#define _mm512_set1_epi8(a) CALL(repeat_byte, a, 0, 0).whole
#define _mm512_set1_ps(a) CALL(repeat, (float)(a), 0, 0).floats
#define _mm512_setzero_ps() ((__m512){0})
#define _mm512_shuffle_epi8(a, b) CALL(shuffle, a, b, 0).whole
#define _mm512_storeu_ps(target, a) soft_store(target, OPERAND(a))
#define _mm512_storeu_si512(target, a) soft_store(target, OPERAND(a))
#define _mm512_ternarylogic_epi32(a, b, c, table) soft_ternary(a, b, c, table)
#define _mm512_unpackhi_epi8(a, b) CALL(unpackhi, a, b, 0).whole
#define _mm512_unpacklo_epi8(a, b) CALL(unpacklo, a, b, 0).whole
