/* The library's whole interface. library.py mirrors these structs and numbers. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#define LW_EXPORT __attribute__((visibility("default")))

enum { PANEL_ROWS = 32, BLOCK_TOKENS = 32 };
enum lw_format { FORMAT_E4M3, FORMAT_E5M2, FORMAT_INT8, FORMAT_INT4, FORMAT_BF16, FORMAT_FP16, FORMAT_FP32 };
enum lw_kind { OP_MATMUL, OP_NORM, OP_ACTIVATE, OP_ATTEND, OP_SELECT, OP_JOIN };
enum lw_activation { ACT_SILU, ACT_GELU, ACT_GELU_TANH, ACT_RELU };
enum lw_status { STATUS_OK, STATUS_NO_MEMORY, STATUS_BAD_ISA };

/* One operation on rows of float32. Each kind reads only the fields under its heading. */
typedef struct {
    int64_t kind;
    int64_t selected; /* works on the batch's output rows, not on all of its tokens */
    const float *input;
    float *output;
    int64_t in_width, out_width;

    /* matmul and norm */
    const void *weight;
    const float *bias, *residual;

    /* matmul; `format` is also that of attend's cache */
    int64_t format;
    const void *scales; /* float32 for FP8, float16 for integers, NULL for 16-bit weights */
    int64_t group;      /* input columns that share a scale */
    const int8_t *zeros;         /* laid out as the scales, or NULL */
    const int32_t *column_order; /* the input that each column multiplies, or NULL */

    /* join */
    const float *right; /* rows of out_width - in_width */

    /* norm; `epsilon` is also that of attend's norms */
    double epsilon;
    int64_t centred;

    /* activate: gated when in_width is twice out_width */
    int64_t activation;

    /* attend */
    void *keys;   /* [block][kv head][head_dim][BLOCK_TOKENS] */
    void *values; /* [block][kv head][BLOCK_TOKENS][head_dim, padded to 32] */
    const float *cos, *sin; /* [position][rotary_dim / 2] */
    int64_t heads, kv_heads, head_dim, rotary_dim;
    int64_t window; /* how many tokens each one sees, or 0 for all */
    double score_scale;
    const float *query_norm, *key_norm;     /* [head_dim], or NULL */
    const float *key_scales, *value_scales; /* [kv_heads], or NULL */
} lw_op;

/* What changes from one run of a program to the next. */
typedef struct {
    int64_t tokens, outputs, sequences, table_width;
    const int32_t *positions;   /* [tokens] */
    const int32_t *slots;       /* [tokens]: block * BLOCK_TOKENS + offset */
    const int32_t *starts;      /* [sequences + 1]: each sequence's first row */
    const int32_t *tables;      /* [sequences][table_width]: block numbers */
    const int32_t *output_rows; /* [outputs] */
} lw_batch;

/* The index-th instruction set that this processor runs, best first, or NULL past the last. */
LW_EXPORT const char *lw_isa(int index);
LW_EXPORT int lw_run(const char *isa, int threads, const lw_op *ops, int64_t count, const lw_batch *batch);
/* Detects accidental damage at memory speed. Not a cryptographic hash. */
LW_EXPORT uint64_t lw_checksum(int threads, const void *data, uint64_t size);
