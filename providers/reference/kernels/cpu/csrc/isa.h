/* What an instruction set supplies to the drivers, which are the same for all. */
#pragma once
#include "kernels.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))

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
    return format == FORMAT_INT4 ? 4 : format == FORMAT_FP32 ? 32 : format >= FORMAT_BF16 ? 16 : 8;
}

INLINE int scale_bytes(int format) {
    return format >= FORMAT_BF16 ? 0 : format >= FORMAT_INT8 ? 2 : 4;
}

/* CHUNK or fewer columns of one panel, times every token. Each token's sum runs in the same
   order whatever the token count, so a result never depends on what it was batched with. */
typedef struct {
    int format, tokens, columns;
    int span; /* columns that share a scale */
    const uint8_t *weights, *scales;
    const void *inputs; /* [tokens][CHUNK], as pack_inputs wrote them */
    float *totals;      /* [tokens][PANEL_ROWS], added to */
    void *decoded;      /* scratch for CHUNK * PANEL_ROWS floats */
} matmul_chunk;

typedef struct {
    int input_bytes;
    void (*pack_inputs)(const float *source, void *packed, int count);
    void (*multiply)(const matmul_chunk *chunk);
} matmul_kernel;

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

typedef struct {
    const char *name;
    int tile_rows;
    const matmul_kernel *matmul, *matmul_fp16;
    void (*norm)(const lw_norm *op, const float *input, float *output);
    /* function(input) * multiplier, or function(input) alone if that is NULL. */
    void (*activate)(const lw_activate *op, const float *input, const float *multiplier, float *output, int64_t count);
    void (*scale)(const lw_scale *op, const float *input, float *output, int64_t count);
    void (*store)(const lw_attention *op, const float *qkv, int kv_head, int position, int slot, float *scratch);
    void (*attend)(const attention_tile *tile);
} isa_kernels;

/* The part of an isa_kernels that rowwise.h and attention.h define, for whatever vector width they were given. */
#define VECTOR_KERNELS norm, activate, scale, store, attend

extern const isa_kernels isa_portable, isa_neon, isa_avx2, isa_avx512, isa_avx512_bf16;
extern const matmul_kernel matmul_bf16;

/* NULL unless this processor runs the named instruction set. */
const isa_kernels *find_isa(const char *name);
