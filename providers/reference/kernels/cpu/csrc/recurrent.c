/* Drives the recurrent layers. A task takes some columns of one sequence through all of its rows, so a token's
   result never depends on how the sequence was cut into steps. */
#include "recurrent.h"

#include <math.h>
#include <string.h>

#include "job.h"

enum { CONVOLUTION_SLICE = 512 };

static int64_t longest_sequence(const lw_batch *batch) {
    int64_t longest = 0;
    for (int64_t i = 0; i < batch->sequences; i++) longest = MAX(longest, batch->starts[i + 1] - batch->starts[i]);
    return longest;
}

static void convolve_slice(const void *context, int64_t index, int thread) {
    const job *work = context;
    const lw_op *op = work->op;
    const lw_convolution *convolution = &op->convolution;
    const lw_batch *batch = work->batch;
    int64_t width = op->in_width, slices = CEIL_DIV(width, CONVOLUTION_SLICE), kept = convolution->length - 1;
    int64_t sequence = index / slices, first = index % slices * CONVOLUTION_SLICE;
    int64_t count = MIN(CONVOLUTION_SLICE, width - first);
    int64_t start = batch->starts[sequence], tokens = batch->starts[sequence + 1] - start;
    int64_t slot = batch->state_slots[sequence];

    /* The earlier inputs are copied, since their slot may be written below. `rows` lists them, then the new ones. */
    float *earlier = scratch_of(thread);
    const float **rows = (const float **)(earlier + kept * CONVOLUTION_SLICE);
    for (int64_t i = 0; i < kept; i++) {
        float *copy = earlier + i * CONVOLUTION_SLICE;
        if (slot < 0) memset(copy, 0, count * sizeof(float));
        else memcpy(copy, convolution->history + (slot * kept + i) * width + first, count * sizeof(float));
        rows[i] = copy;
    }
    for (int64_t t = 0; t < tokens; t++) rows[kept + t] = op->input + (start + t) * width + first;

    const float *bias = convolution->bias ? convolution->bias + first : NULL;
    for (int64_t t = 0; t < tokens; t++) {
        float *output = op->output + (start + t) * width + first;
        work->isa->convolve(convolution->taps + first, bias, rows + t, convolution->length, width, output, count);
        work->isa->activate(&convolution->activate, output, NULL, output, count);
    }
    for (int64_t w = batch->write_starts[sequence]; w < batch->write_starts[sequence + 1]; w++)
        for (int64_t i = 0; i < kept; i++)
            memcpy(convolution->history + (batch->writes[w].slot * kept + i) * width + first,
                   rows[batch->writes[w].after + i], count * sizeof(float));
}

int run_convolve(const job *work) {
    int64_t length = work->op->convolution.length, width = work->op->in_width;
    size_t rows = (length + longest_sequence(work->batch)) * sizeof(float *);
    if (!reserve_scratch(length * CONVOLUTION_SLICE * sizeof(float) + rows)) return 0;
    int64_t tasks = work->batch->sequences * CEIL_DIV(width, CONVOLUTION_SLICE);
    run_light(convolve_slice, work, tasks, work->rows * width * length);
    return 1;
}

/* Writes the vector divided by its length, and by `divisor`. An RMS norm does that, given the right epsilon. */
static void unit_length(const job *work, const float *vector, float divisor, float *result) {
    int64_t dim = work->op->delta_rule.key_dim;
    work->isa->norm(&(lw_norm){.width = dim, .epsilon = 1e-6 / dim}, vector, result);
    work->isa->scale(&(lw_scale){.factor = 1 / (sqrt(dim) * divisor)}, result, result, dim);
}

static delta_token read_token(const job *work, int64_t row, int64_t head, float *vectors) {
    const lw_op *op = work->op;
    const lw_delta_rule *rule = &op->delta_rule;
    const float *query = op->input + row * op->in_width + head / (rule->value_heads / rule->key_heads) * rule->key_dim;
    unit_length(work, query, sqrtf(rule->key_dim), vectors);
    unit_length(work, query + rule->key_heads * rule->key_dim, 1, vectors + rule->key_dim);

    const float *rates = op->other + row * op->other_width;
    float step = rates[rule->value_heads + head] + rule->decay_bias[head];
    float decay = expf(-expf(rule->decay_log[head]) * (step > 20 ? step : log1pf(expf(step))));
    /* A negligible decay would fill the state with slow subnormal numbers. */
    return (delta_token){vectors, vectors + rule->key_dim, decay < 1e-20f ? 0 : decay, 1 / (1 + expf(-rates[head]))};
}

static void delta_head(const void *context, int64_t index, int thread) {
    const job *work = context;
    const lw_op *op = work->op;
    const lw_delta_rule *rule = &op->delta_rule;
    const lw_batch *batch = work->batch;
    int64_t sequence = index / rule->value_heads, head = index % rule->value_heads;
    int64_t start = batch->starts[sequence], tokens = batch->starts[sequence + 1] - start;
    int64_t strip_size = rule->key_dim * STRIP_COLUMNS, strips = CEIL_DIV(rule->value_dim, STRIP_COLUMNS);
    int64_t slot_size = rule->value_heads * strips * strip_size;

    float *spare = scratch_of(thread), *vectors = spare + strip_size;
    delta_token *inputs = (delta_token *)(vectors + tokens * 2 * rule->key_dim);
    for (int64_t t = 0; t < tokens; t++) inputs[t] = read_token(work, start + t, head, vectors + t * 2 * rule->key_dim);

    for (int64_t strip = 0; strip < strips; strip++) {
        float *in_slot_zero = rule->matrices + (head * strips + strip) * strip_size;
        int64_t slot = batch->state_slots[sequence], column = head * rule->value_dim + strip * STRIP_COLUMNS;
        const float *source = slot < 0 ? memset(spare, 0, strip_size * sizeof(float)) : in_slot_zero + slot * slot_size;
        /* From one write to the next. Tokens after the last write advance a spare copy. */
        for (int64_t done = 0, w = batch->write_starts[sequence]; done < tokens; w++) {
            int is_saved = w < batch->write_starts[sequence + 1];
            int64_t end = is_saved ? batch->writes[w].after : tokens;
            float *target = is_saved ? in_slot_zero + batch->writes[w].slot * slot_size : spare;
            work->isa->delta_rule(&(delta_strip){
                .tokens = end - done,
                .key_dim = rule->key_dim,
                .columns = MIN(STRIP_COLUMNS, rule->value_dim - strip * STRIP_COLUMNS),
                .inputs = inputs + done,
                .values = op->input + (start + done) * op->in_width + 2 * rule->key_heads * rule->key_dim + column,
                .outputs = op->output + (start + done) * op->out_width + column,
                .value_stride = op->in_width,
                .output_stride = op->out_width,
                .source = source,
                .target = target,
            });
            source = target;
            done = end;
        }
    }
}

int run_delta_rule(const job *work) {
    const lw_delta_rule *rule = &work->op->delta_rule;
    size_t token_bytes = 2 * rule->key_dim * sizeof(float) + sizeof(delta_token);
    if (!reserve_scratch(rule->key_dim * STRIP_COLUMNS * sizeof(float) + longest_sequence(work->batch) * token_bytes))
        return 0;
    pool_run(delta_head, work, work->batch->sequences * rule->value_heads);
    return 1;
}
