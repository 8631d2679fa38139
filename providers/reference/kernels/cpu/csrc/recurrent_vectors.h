/* The inner loops of recurrent layers, for any vector width. */
#include "recurrent.h"

/* `rows` are the inputs from the oldest to the newest, and each tap's weights lie `stride` after the last one's. */
static void convolve(const float *taps, const float *bias, const float *const *rows, int length, int64_t stride,
                     float *output, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) {
        vec sum = bias ? load_some(bias + i, count - i) : splat(0);
        for (int tap = 0; tap < length; tap++)
            sum = multiply_add(load_some(taps + tap * stride + i, count - i), load_some(rows[tap] + i, count - i), sum);
        store_some(output + i, sum, count - i);
    }
}

/* state = decay * state + key x rate * (value - decay * key . state), and the output is query . state.
   The pass that updates the state also finds the next token's key . state, so each token reads it once. */
static void delta_rule(const delta_strip *strip) {
    enum { VECTORS = 2 };
    for (int first = 0; first < strip->columns; first += VECTORS * LANES) {
        const float *source = strip->source + first;
        float *target = strip->target + first;
        vec recalled[VECTORS] = {0};
        for (int row = 0; row < strip->key_dim; row++)
            UNROLL for (int v = 0; v < VECTORS; v++) {
                __builtin_prefetch((const uint8_t *)(source + row * STRIP_COLUMNS + v * LANES) + PREFETCH_BYTES);
                vec state = LOAD(vec, source + row * STRIP_COLUMNS + v * LANES);
                recalled[v] = multiply_add(state, splat(strip->inputs[0].key[row]), recalled[v]);
            }

        for (int t = 0; t < strip->tokens; t++, source = target) {
            const delta_token *token = strip->inputs + t;
            const float *key = token->key, *query = token->query;
            const float *next_key = t + 1 < strip->tokens ? token[1].key : key;
            vec decay = splat(token->decay), change[VECTORS], output[VECTORS] = {0};
            UNROLL for (int v = 0; v < VECTORS; v++) {
                int column = first + v * LANES;
                vec value = load_some(strip->values + t * strip->value_stride + column, MAX(strip->columns - column, 0));
                change[v] = multiply_add(recalled[v], -decay, value) * token->rate;
                recalled[v] = splat(0);
            }
            for (int row = 0, rows = strip->key_dim; row < rows; row++) {
                vec own = splat(key[row]), asked = splat(query[row]), next = splat(next_key[row]);
                UNROLL for (int v = 0; v < VECTORS; v++) {
                    vec state = multiply_add(change[v], own, LOAD(vec, source + row * STRIP_COLUMNS + v * LANES) * decay);
                    STORE(target + row * STRIP_COLUMNS + v * LANES, state);
                    output[v] = multiply_add(state, asked, output[v]);
                    recalled[v] = multiply_add(state, next, recalled[v]);
                }
            }
            UNROLL for (int v = 0; v < VECTORS; v++) {
                int column = first + v * LANES;
                store_some(strip->outputs + t * strip->output_stride + column, output[v], MAX(strip->columns - column, 0));
            }
        }
    }
}
