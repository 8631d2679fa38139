/* The piece of the delta rule that an instruction set supplies. */
#pragma once
#include "kernels.h"

/* What one head needs of one token. */
typedef struct {
    const float *query, *key; /* [key_dim], of unit length; the query is also divided by the root of key_dim */
    float decay, rate;
} delta_token;

/* STRIP_COLUMNS columns of one head's state, through some tokens. Columns never mix, so a strip can stay in L1. */
typedef struct delta_strip {
    int tokens, key_dim;
    int columns; /* how many of them are not padding */
    const delta_token *inputs;
    const float *values;
    float *outputs;
    int64_t value_stride, output_stride;
    const float *source; /* [key_dim][STRIP_COLUMNS]: the state before the first token */
    float *target;       /* the state after the last; it may be `source` */
} delta_strip;
