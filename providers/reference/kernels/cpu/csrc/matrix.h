/* A packed matrix. matrices.py mirrors it, and layout.py packs it.

   It is a series of panels of 32 output rows. Along its columns, a panel's codes are stored as:
     fp16         [column][row]
     bf16         [2 columns][row][2]
     int8         [4 columns][row][4]
     int4, e2m1   [8 columns][row][4 bytes]: columns 0 to 3 in the low nibbles, and 4 to 7 in the high ones.
                  An int4 has 8 added. An e2m1 stands for twice its value, which is a whole number.
     FP8          [2 columns][row][2] for the floating-point products.
                  [4 columns][row][4] for the integer ones, recoded: a signed 5-bit number above a 3-bit power
                  of two. The code stands for 8 * number * 2^power.
   Its scales and zero points are stored as [group][row], and so are its offsets.
   superblocks.h has the layout of the formats from Q2_K on. */
#pragma once
#include <stdint.h>

enum { FORMAT_E2M1 = FORMAT_FP32 + 1, FORMAT_Q2_K, FORMAT_Q3_K, FORMAT_Q4_K, FORMAT_Q5_K, FORMAT_Q6_K, FORMAT_IQ4_XS };

typedef struct {
    int64_t format;
    int64_t group;               /* input columns that share a scale */
    const void *codes;
    const void *scales;          /* float32 for FP8, fp16 for integers, bf16 for e2m1, NULL for 16-bit weights */
    const int8_t *zeros;         /* laid out as the scales, or NULL */
    const float *offsets;        /* likewise */
    const int32_t *column_order; /* the input that each column multiplies, or NULL */
    const float *bias;
} lw_matrix;
