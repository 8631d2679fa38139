/* Norms, activations and scaling, for any vector width. */
#include <math.h>

#include "recurrent_vectors.h"

static void norm(const lw_norm *op, const float *input, float *output) {
    int64_t width = op->width, i;
    const float *weight = op->weight;
    float mean = 0;
    vec sums = {0};
    if (op->centred) {
        for (i = 0; i < width; i += LANES) sums += load_some(input + i, width - i);
        mean = sum_lanes(sums) / width;
    }
    for (i = 0, sums = splat(0); i + LANES <= width; i += LANES) {
        vec centred = LOAD(vec, input + i) - mean;
        sums = multiply_add(centred, centred, sums);
    }
    float squares = sum_lanes(sums);
    for (; i < width; i++) squares += (input[i] - mean) * (input[i] - mean);
    float factor = 1 / sqrtf(squares / width + (float)op->epsilon);
    for (i = 0; i < width; i += LANES) {
        vec result = (load_some(input + i, width - i) - mean) * factor;
        if (weight) result *= load_some(weight + i, width - i);
        if (op->bias) result += load_some(op->bias + i, width - i);
        store_some(output + i, result, width - i);
    }
}

/* erfc by formula 7.1.26 of Abramowitz and Stegun, whose error is under 1.5e-7. */
INLINE vec gelu(vec x) {
    vec z = magnitude(x) * 0.707106781f, t = 1 / (1 + 0.3275911f * z);
    vec series = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    vec tail = 0.5f * series * exponential(larger(-z * z, splat(-60)));
    return x * choose(x < 0, tail, 1 - tail);
}

INLINE vec activation(int kind, vec x) {
    switch (kind) {
    case ACT_SILU: return x / (1 + exponential(-x));
    case ACT_GELU: return gelu(x);
    case ACT_GELU_TANH: return x / (1 + exponential(-1.59576912f * (x + 0.044715f * x * x * x)));
    case ACT_RELU: return larger(x, splat(0));
    case ACT_SIGMOID: return 1 / (1 + exponential(-x));
    default: return x;
    }
}

/* gpt-oss's: both halves are clamped, and the multiplier is centred on one. */
INLINE vec clamped_swiglu(vec gate, vec multiplier, float limit) {
    gate = choose(gate > limit, splat(limit), gate);
    return gate / (1 + exponential(-1.702f * gate)) * (clamp(multiplier, limit) + 1);
}

static void activate(const lw_activate *op, const float *input, const float *multiplier, float *output, int64_t count) {
    int kind = op->function;
    for (int64_t i = 0; i < count; i += LANES) {
        vec x = load_some(input + i, count - i), factor = multiplier ? load_some(multiplier + i, count - i) : splat(1);
        vec result = kind == ACT_CLAMPED_SWIGLU ? clamped_swiglu(x, factor, op->limit) : activation(kind, x) * factor;
        store_some(output + i, result, count - i);
    }
}

static void scale(const lw_scale *op, const float *input, float *output, int64_t count) {
    float factor = op->factor, cap = op->cap;
    for (int64_t i = 0; i < count; i += LANES) {
        vec x = load_some(input + i, count - i) * factor;
        if (cap) x = cap * (1 - 2 / (1 + exponential(x * (2 / cap))));
        store_some(output + i, x, count - i);
    }
}
