/* What an instruction set supplies to the drivers, which are the same for all. */
#pragma once
#include "kernels.h"

#ifndef INLINE
#define INLINE static inline __attribute__((always_inline))
#endif
#define NO_INLINE __attribute__((noinline))
#if defined(__clang__)
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("nounroll")
#else
#define UNROLL _Pragma("GCC unroll 16")
#define NO_UNROLL _Pragma("GCC unroll 1")
#endif
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))

/* An older compiler leaves out the instruction sets that it doesn't know. */
#if defined(__x86_64__) && __has_include(<avxvnniintrin.h>)
#define BUILDS_AVX_VNNI 1
#endif
#if defined(__x86_64__) && __has_include(<avx512bf16intrin.h>)
#define BUILDS_AVX512_BF16 1
#endif
#if BUILDS_AVX512_BF16 && defined(__linux__) && __has_include(<amxtileintrin.h>)
#define BUILDS_AMX 1
#endif
#if defined(__aarch64__) && (__GNUC__ >= 10 || __clang_major__ >= 13)
#define BUILDS_I8MM 1
#endif

/* Expand X(1) ... X(n), to specialise a kernel for each count of rows. */
#define UP_TO_2(X) X(1) X(2)
#define UP_TO_6(X) UP_TO_2(X) X(3) X(4) X(5) X(6)
#define UP_TO_8(X) UP_TO_6(X) X(7) X(8)
#define UP_TO_12(X) UP_TO_8(X) X(9) X(10) X(11) X(12)

/* Splits `total` tokens evenly into tiles of at most `most`: `tokens` of them, after `done`. */
#define FOR_EACH_TILE(total, most) \
    for (int done = 0, tiles = CEIL_DIV(total, most), tokens; \
         tiles && (tokens = tiles == 1 ? (total) - done : CEIL_DIV((total) - done, tiles)); done += tokens, tiles--)

enum {
    CHUNK = 256, /* input columns handled at a time, so that their decoded weights stay in L1 */
    COLUMN_MULTIPLE = 32,
    MAX_TILE_ROWS = 12,
    PREFETCH_BYTES = 4096,
};

INLINE int format_bits(int format) {
    if (format == FORMAT_INT4 || format == FORMAT_E2M1) return 4;
    return format == FORMAT_FP32 ? 32 : format == FORMAT_BF16 || format == FORMAT_FP16 ? 16 : 8;
}

INLINE int scale_bytes(int format) {
    return format_bits(format) > 8 ? 0 : format == FORMAT_E4M3 || format == FORMAT_E5M2 ? 4 : 2;
}

/* As schemes.py describes them. A superblock is one chunk wide. */
typedef struct { int bits, group, factor_bits, has_offsets; } superblock;

INLINE int has_superblocks(int format) { return format >= FORMAT_Q2_K; }

INLINE superblock superblock_of(int format) {
    switch (format) {
    case FORMAT_Q2_K: return (superblock){2, 16, 4, 1};
    case FORMAT_Q3_K: return (superblock){3, 16, 6, 0};
    case FORMAT_Q4_K: return (superblock){4, 32, 6, 1};
    case FORMAT_Q5_K: return (superblock){5, 32, 6, 1};
    case FORMAT_Q6_K: return (superblock){6, 16, 8, 0};
    default: return (superblock){4, 32, 8, 0};
    }
}

INLINE int superblock_factors(superblock layout) { return (layout.group == 16 ? 16 : 8) << layout.has_offsets; }

/* These two count all of a panel's rows. */
INLINE int superblock_scale_bytes(superblock layout) { return 2 * PANEL_ROWS << layout.has_offsets; }
INLINE int superblock_bytes(superblock layout) {
    int bits = superblock_factors(layout) * layout.factor_bits + CHUNK * layout.bits;
    return superblock_scale_bytes(layout) + bits / 8 * PANEL_ROWS;
}

/* CHUNK or fewer columns of one panel, times every token. Each token's sum runs in the same
   order whatever the token count, so a result never depends on what it was batched with. */
typedef struct {
    int format, tokens, columns;
    int span; /* columns that share a scale: a power of two */
    const uint8_t *weights, *scales;
    const int8_t *zeros; /* NULL, unless there are some and the kernel subtracts them */
    const void *inputs;  /* a record for each token, as `prepare` wrote it */
    float *totals;       /* [tokens][PANEL_ROWS], added to */
    void *decoded;       /* scratch for CHUNK * PANEL_ROWS floats */
} matmul_chunk;

typedef struct matmul_kernel {
    int record_bytes; /* a multiple of 64 */
    /* Converts CHUNK inputs of one token, for weights of that format and span. */
    void (*prepare)(const float *source, int format, int span, void *record);
    void (*multiply)(const matmul_chunk *chunk);
    int subtracts_zeros;
    /* Up to `few_tokens` go to this kernel instead, which must give the same bits. */
    int few_tokens;
    const struct matmul_kernel *for_few;
} matmul_kernel;

/* By the format of the weights. */
typedef struct {
    const matmul_kernel *fp16, *bf16, *fp8, *int8, *four_bit, *superblocks;
} matmul_kernels;

/* Query rows that read the same keys: consecutive (token, head of the group) pairs. */
typedef struct {
    const lw_attention *op;
    const int32_t *table;
    int kv_head, rows;
    const float *queries[MAX_TILE_ROWS]; /* not yet rotated */
    float *outputs[MAX_TILE_ROWS];
    int positions[MAX_TILE_ROWS], heads[MAX_TILE_ROWS];
    float *scratch;
} attention_tile;

struct delta_strip; /* in recurrent.h */

typedef struct {
    const char *name;
    int tile_rows;
    matmul_kernels matmul;
    void (*norm)(const lw_norm *op, const float *input, float *output);
    /* function(input) * multiplier, or function(input) alone if that is NULL. */
    void (*activate)(const lw_activate *op, const float *input, const float *multiplier, float *output, int64_t count);
    void (*scale)(const lw_scale *op, const float *input, float *output, int64_t count);
    void (*convolve)(const float *taps, const float *bias, const float *const *rows, int length, int64_t stride,
                     float *output, int64_t count);
    void (*delta_rule)(const struct delta_strip *strip);
    void (*store)(const lw_attention *op, const float *qkv, int kv_head, int position, int slot, float *scratch);
    void (*attend)(const attention_tile *tile);
} isa_kernels;

/* The part of an isa_kernels that rowwise.h and attention.h define, for whatever vector width they were given. */
#define VECTOR_KERNELS norm, activate, scale, convolve, delta_rule, store, attend

extern const isa_kernels isa_portable, isa_neon, isa_neon_dotprod, isa_neon_i8mm;
extern const isa_kernels isa_avx2, isa_avx_vnni, isa_avx512, isa_avx512_vnni, isa_avx512_bf16, isa_amx;

/* The integer products take 16-bit inputs ("words") for 8-bit weights, and 8-bit ones for 4-bit weights. */
extern const matmul_kernel words_avx2, words_avx_vnni, words_avx512, words_avx512_vnni, words_dotprod, words_i8mm;
extern const matmul_kernel bytes_avx2, bytes_avx_vnni, bytes_avx512, bytes_avx512_vnni, bytes_dotprod, bytes_i8mm;
extern const matmul_kernel superblocks_avx2, superblocks_avx_vnni, superblocks_avx512, superblocks_avx512_vnni;
extern const matmul_kernel superblocks_amx, superblocks_dotprod;
extern const matmul_kernel matmul_bf16, bf16_amx, words_amx, bytes_amx;

/* NULL unless this processor runs the named instruction set. */
const isa_kernels *find_isa(const char *name);
