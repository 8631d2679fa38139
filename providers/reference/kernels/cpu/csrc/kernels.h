/* The library's whole interface. structs.py mirrors these structs and numbers. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#define LW_EXPORT __attribute__((visibility("default")))

enum { PANEL_ROWS = 32, BLOCK_TOKENS = 32, STRIP_COLUMNS = 32 };
enum lw_format { FORMAT_E4M3, FORMAT_E5M2, FORMAT_INT8, FORMAT_INT4, FORMAT_BF16, FORMAT_FP16, FORMAT_FP32 };
enum lw_kind {
    OP_MATMUL, OP_NORM, OP_ACTIVATE, OP_ATTEND, OP_SELECT, OP_JOIN, OP_COLUMNS, OP_GATE, OP_SCALE,
    OP_CONVOLVE, OP_DELTA_RULE, OP_EXPERTS,
};
enum lw_activation { ACT_SILU, ACT_GELU, ACT_GELU_TANH, ACT_RELU, ACT_SIGMOID, ACT_IDENTITY, ACT_CLAMPED_SWIGLU };
enum lw_status { STATUS_OK, STATUS_NO_MEMORY, STATUS_BAD_ISA };

#include "matrix.h"

typedef struct {
    const float *weight, *bias; /* [width], or NULL */
    int64_t width;              /* a wider row is normed in pieces of this many columns, such as heads */
    int64_t centred;            /* a layer norm; otherwise an RMS norm */
    double epsilon;
} lw_norm;

typedef struct {
    int64_t function;
    double limit; /* of ACT_CLAMPED_SWIGLU */
} lw_activate;

/* An input row holds the queries, then the keys. The values start at `value_column`. */
typedef struct {
    int64_t format;
    void *keys;             /* [block][kv head][head_dim][BLOCK_TOKENS] */
    void *values;           /* [block][kv head][BLOCK_TOKENS][head_dim, padded to 32] */
    const float *cos, *sin; /* [position][rotary_dim / 2] */
    int64_t heads, kv_heads, head_dim, rotary_dim;
    int64_t value_column;
    int64_t reads_only; /* an earlier layer stored the keys and values, and the input is queries alone */
    int64_t window;     /* how many tokens each one sees, or 0 for all. Such a layer uses the window's tables. */
    double score_scale, epsilon;
    const float *query_norm, *key_norm, *value_norm; /* [head_dim], or NULL */
    const float *key_scales, *value_scales;          /* [kv_heads], or NULL */
    const float *query_scales;                       /* [position], or NULL */
    const float *sinks; /* [heads], or NULL: a score that takes part in the softmax and has no value */
} lw_attention;

/* x * factor, then tanh(x / cap) * cap if there is a cap. */
typedef struct {
    double factor, cap;
} lw_scale;

/* A causal convolution of each column alone. */
typedef struct {
    const float *taps; /* [length][columns], with the newest token's last */
    const float *bias; /* or NULL */
    float *history;    /* [slot][length - 1][columns]: the latest inputs */
    int64_t length;
    lw_activate activate;
} lw_convolution;

/* Gated DeltaNet's recurrence. An input row holds q, k and v, and a row of `other` the write rates and decays. */
typedef struct {
    const float *decay_log, *decay_bias; /* [value_heads] */
    float *matrices;                     /* [slot][value head][strip][key_dim][STRIP_COLUMNS] */
    int64_t key_heads, value_heads, key_dim, value_dim;
} lw_delta_rule;

/* A mixture of experts. A row of `other` holds the router's score for each expert. */
typedef struct {
    lw_matrix up, down; /* expert after expert, in whole panels. In `up`, each has its gate and then its projection. */
    lw_activate activate;
    int64_t active, width; /* how many experts a token uses, and the width inside one */
    int64_t sigmoid;       /* scores become weights by a sigmoid; otherwise by a softmax */
    int64_t normalizes;
    double sum_epsilon, routed_scale;
    const float *choice_bias, *scales; /* [experts], or NULL */
} lw_experts;

/* One operation on rows of float32. */
typedef struct {
    int64_t kind;
    int64_t selected; /* works on the batch's output rows, not on all of its tokens */
    const float *input, *other; /* `other` is the second input, of the kinds that have one */
    const float *residual;      /* added to the result of a matmul, norm, scale or experts, or NULL */
    float *output;
    int64_t in_width, other_width, out_width;
    union {
        lw_matrix matrix;
        lw_norm norm;
        lw_activate activate; /* also of OP_GATE, which is function(other) * input */
        lw_attention attention;
        lw_scale scale;
        int64_t first_column; /* of OP_COLUMNS */
        lw_convolution convolution;
        lw_delta_rule delta_rule;
        lw_experts experts;
    };
} lw_op;

/* Says to save a sequence's recurrent state in `slot`, once it has read `after` of its rows. */
typedef struct { int32_t after, slot; } lw_write;

/* What changes from one run of a program to the next. */
typedef struct {
    int64_t tokens, outputs, sequences, table_width;
    const int32_t *positions;   /* [tokens] */
    const int32_t *slots;       /* [tokens]: block * BLOCK_TOKENS + offset */
    const int32_t *starts;      /* [sequences + 1]: each sequence's first row */
    const int32_t *tables;      /* [sequences][table_width]: block numbers */
    const int32_t *output_rows; /* [outputs] */
    const int32_t *window_slots, *window_tables; /* as slots and tables, for sliding-window layers */
    /* For recurrent layers. A sequence's own slot can be written only by the first of its writes. */
    const int32_t *state_slots;  /* [sequences]: the state before the first token, or -1 for zeros */
    const int32_t *write_starts; /* [sequences + 1]: each sequence's first write */
    const lw_write *writes;
} lw_batch;

/* The index-th instruction set that this processor runs, best first, or NULL past the last. */
LW_EXPORT const char *lw_isa(int index);
/* The size of the struct with that name, or 0, so that Python can check its mirrors when it loads the library. */
LW_EXPORT int64_t lw_size_of(const char *name);
LW_EXPORT int lw_run(const char *isa, int threads, const lw_op *ops, int64_t count, const lw_batch *batch);
/* Detects accidental damage at memory speed. Not a cryptographic hash. */
LW_EXPORT uint64_t lw_checksum(int threads, const void *data, uint64_t size);
