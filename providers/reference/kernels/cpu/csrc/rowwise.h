/* Norms and activations, for any vector width. */
#include <math.h>

static void norm(const lw_op *op, const float *input, float *output) {
    int64_t width = op->in_width, i;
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
        vec result = (load_some(input + i, width - i) - mean) * factor * load_some(weight + i, width - i);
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
    default: return larger(x, splat(0));
    }
}

static void activate(const lw_op *op, const float *input, float *output, int64_t count) {
    int gated = op->in_width != op->out_width, kind = op->activation;
    const float *up = input + op->out_width;
    for (int64_t i = 0; i < count; i += LANES) {
        vec result = activation(kind, load_some(input + i, count - i));
        store_some(output + i, gated ? result * load_some(up + i, count - i) : result, count - i);
    }
}
