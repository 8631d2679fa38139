/* Drives a mixture of experts. Tokens are sorted by expert, so each chosen expert's weights are read once, by
   (expert, panel) tasks, and no other expert's are read at all. */
#include <math.h>
#include <string.h>

#include "job.h"
#include "matmul.h"

/* One of the experts that a token chose. */
typedef struct {
    int32_t expert;
    int32_t group, place; /* the expert's group, and this choice's row among those of all the groups */
    float weight;
} choice;

/* An expert that some token chose, with the rows of those tokens. */
typedef struct {
    int64_t expert, first_place;
    product up, down;
} group;

typedef struct {
    const isa_kernels *isa;
    const lw_op *op;
    choice *choices; /* [rows][active] */
    group *groups;
    int64_t inner_panels, outer_panels; /* of one expert's gate, and of its down projection */
    float *inner, *results;             /* by place, in whole panels */
} experts_job;

/* Turns scores into weights, in `weights`. */
static void weigh(const lw_op *op, const float *scores, float *weights) {
    int64_t count = op->other_width;
    if (op->experts.sigmoid) {
        for (int64_t i = 0; i < count; i++) weights[i] = 1 / (1 + expf(-scores[i]));
        return;
    }
    float peak = scores[0], total = 0;
    for (int64_t i = 1; i < count; i++) peak = MAX(peak, scores[i]);
    for (int64_t i = 0; i < count; i++) total += weights[i] = expf(scores[i] - peak);
    for (int64_t i = 0; i < count; i++) weights[i] /= total;
}

static void route(const void *context, int64_t row, int thread) {
    const experts_job *work = context;
    const lw_experts *experts = &work->op->experts;
    int64_t count = work->op->other_width;
    const float *scores = work->op->other + row * count;
    float *weights = scratch_of(thread), *merits = weights + count, total = 0;
    weigh(work->op, scores, weights);
    for (int64_t i = 0; i < count; i++) {
        /* Ranks by the raw score, since a softmax can round two experts to a tie. */
        merits[i] = experts->choice_bias ? weights[i] + experts->choice_bias[i] : scores[i];
        if (!(merits[i] > -INFINITY)) merits[i] = -3e38f; /* even NaN must lead to distinct experts */
    }

    choice *chosen = work->choices + row * experts->active;
    for (int64_t k = 0; k < experts->active; k++) {
        int64_t best = 0;
        for (int64_t i = 1; i < count; i++) best = merits[i] > merits[best] ? i : best;
        merits[best] = -INFINITY;
        chosen[k] = (choice){.expert = best, .weight = weights[best]};
        total += weights[best];
    }
    float factor = experts->routed_scale / (experts->normalizes ? total + experts->sum_epsilon : 1);
    for (int64_t k = 0; k < experts->active; k++)
        chosen[k].weight *= experts->scales ? factor * experts->scales[chosen[k].expert] : factor;
}

/* Fills in the groups, and each choice's place. Returns the number of groups. */
static int64_t sort_by_expert(experts_job *work, int64_t choices) {
    const lw_op *op = work->op;
    int32_t *tallies = scratch_of(0), *group_of = tallies + op->other_width;
    memset(tallies, 0, op->other_width * sizeof *tallies);
    for (int64_t i = 0; i < choices; i++) work->choices[i].place = tallies[work->choices[i].expert]++;

    int64_t groups = 0, place = 0;
    for (int64_t expert = 0; expert < op->other_width; place += tallies[expert++]) {
        if (!tallies[expert]) continue;
        group_of[expert] = groups;
        work->groups[groups++] = (group){
            .expert = expert,
            .first_place = place,
            .up = {.isa = work->isa, .matrix = &op->experts.up, .rows = tallies[expert], .width = op->in_width},
            .down = {.isa = work->isa, .matrix = &op->experts.down, .rows = tallies[expert], .width = op->experts.width},
        };
    }
    for (choice *each = work->choices; each < work->choices + choices; each++) {
        each->group = group_of[each->expert];
        each->place += work->groups[each->group].first_place;
    }
    return groups;
}

static void prepare_input(const void *context, int64_t index, int thread) {
    const experts_job *work = context;
    const choice *chosen = work->choices + index;
    const group *own = work->groups + chosen->group;
    const float *input = work->op->input + index / work->op->experts.active * work->op->in_width;
    prepare_row(&own->up, chosen->place - own->first_place, input, scratch_of(thread));
}

static void multiply_with_bias(const product *work, int64_t panel, float *restrict totals, void *scratch) {
    multiply_panels(work, panel, 1, totals, scratch);
    const float *bias = work->matrix->bias;
    if (bias)
        for (int64_t row = 0; row < work->rows; row++)
            for (int i = 0; i < PANEL_ROWS; i++) totals[row * PANEL_ROWS + i] += bias[panel * PANEL_ROWS + i];
}

/* One panel of a gate, with the panel that it multiplies. */
static void multiply_up(const void *context, int64_t index, int thread) {
    const experts_job *work = context;
    const group *own = work->groups + index / work->inner_panels;
    int64_t panel = index % work->inner_panels, first = own->expert * 2 * work->inner_panels, rows = own->up.rows;
    float *gates = scratch_of(thread), *ups = gates + rows * PANEL_ROWS, *scratch = ups + rows * PANEL_ROWS;
    multiply_with_bias(&own->up, first + panel, gates, scratch);
    multiply_with_bias(&own->up, first + work->inner_panels + panel, ups, scratch);
    work->isa->activate(&work->op->experts.activate, gates, ups, gates, rows * PANEL_ROWS);
    for (int64_t row = 0; row < rows; row++)
        memcpy(work->inner + ((own->first_place + row) * work->inner_panels + panel) * PANEL_ROWS,
               gates + row * PANEL_ROWS, PANEL_ROWS * sizeof(float));
}

static void prepare_inner(const void *context, int64_t index, int thread) {
    const experts_job *work = context;
    const choice *chosen = work->choices + index;
    const group *own = work->groups + chosen->group;
    const float *inner = work->inner + chosen->place * work->inner_panels * PANEL_ROWS;
    prepare_row(&own->down, chosen->place - own->first_place, inner, scratch_of(thread));
}

static void multiply_down(const void *context, int64_t index, int thread) {
    const experts_job *work = context;
    const group *own = work->groups + index / work->outer_panels;
    int64_t panel = index % work->outer_panels, rows = own->down.rows;
    float *totals = scratch_of(thread);
    multiply_with_bias(&own->down, own->expert * work->outer_panels + panel, totals, totals + rows * PANEL_ROWS);
    for (int64_t row = 0; row < rows; row++)
        memcpy(work->results + ((own->first_place + row) * work->outer_panels + panel) * PANEL_ROWS,
               totals + row * PANEL_ROWS, PANEL_ROWS * sizeof(float));
}

/* In the order of the token's own choices, so that its result does not depend on the batch. */
static void add_up(const void *context, int64_t row, int thread) {
    const experts_job *work = context;
    const lw_op *op = work->op;
    float *restrict output = op->output + row * op->out_width;
    if (op->residual) memcpy(output, op->residual + row * op->out_width, op->out_width * sizeof(float));
    else memset(output, 0, op->out_width * sizeof(float));
    for (int64_t k = 0; k < op->experts.active; k++) {
        choice chosen = work->choices[row * op->experts.active + k];
        const float *restrict result = work->results + chosen.place * work->outer_panels * PANEL_ROWS;
        for (int64_t i = 0; i < op->out_width; i++) output[i] += chosen.weight * result[i];
    }
}

/* Gives each group's products their memory. The two kinds share it, since one is done before the other begins. */
static int reserve_products(group *groups, int64_t count) {
    static buffer prepared;
    size_t total = 0, scratch = 0;
    for (group *each = groups; each < groups + count; each++) {
        total += MAX(prepared_bytes(&each->up), prepared_bytes(&each->down));
        size_t needed = MAX(product_scratch_bytes(&each->up), product_scratch_bytes(&each->down));
        scratch = MAX(scratch, needed + 2 * each->up.rows * PANEL_ROWS * sizeof(float));
    }
    if (!reserve(&prepared, total) || !reserve_scratch(scratch)) return 0;
    uint8_t *next = prepared.data;
    for (group *each = groups; each < groups + count; each++) {
        each->up.prepared = each->down.prepared = next;
        next += MAX(prepared_bytes(&each->up), prepared_bytes(&each->down));
    }
    return 1;
}

int run_experts(const job *given) {
    static buffer choice_list, group_list, inner, results;
    const lw_op *op = given->op;
    int64_t choices = given->rows * op->experts.active;
    int64_t inner_panels = CEIL_DIV(op->experts.width, PANEL_ROWS), outer_panels = CEIL_DIV(op->out_width, PANEL_ROWS);
    if (!reserve(&choice_list, choices * sizeof(choice)) || !reserve(&group_list, op->other_width * sizeof(group)) ||
        !reserve(&inner, choices * inner_panels * PANEL_ROWS * sizeof(float)) ||
        !reserve(&results, choices * outer_panels * PANEL_ROWS * sizeof(float)) ||
        !reserve_scratch(2 * op->other_width * sizeof(float)))
        return 0;
    experts_job work = {
        .isa = given->isa,
        .op = op,
        .choices = (choice *)choice_list.data,
        .groups = (group *)group_list.data,
        .inner_panels = inner_panels,
        .outer_panels = outer_panels,
        .inner = (float *)inner.data,
        .results = (float *)results.data,
    };

    run_light(route, &work, given->rows, choices * op->other_width);
    int64_t groups = sort_by_expert(&work, choices);
    if (!reserve_products(work.groups, groups)) return 0;
    run_light(prepare_input, &work, choices, choices * op->in_width);
    pool_run(multiply_up, &work, groups * inner_panels);
    run_light(prepare_inner, &work, choices, choices * op->experts.width);
    pool_run(multiply_down, &work, groups * outer_panels);
    run_light(add_up, &work, given->rows, choices * op->out_width);
    return 1;
}
