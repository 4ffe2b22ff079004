/* Choosing each row's experts, grouping the rows by expert, and adding up the experts' results. Where a pair
 * lands in its expert's list depends on timing, but no result depends on that place. */
#include "args/grouped.h"
#include "portable/counting.h"
#include "portable/values.h"

enum { LANE_EXPERTS = MAX_EXPERTS / WAVE };

struct choice {
    float logit;
    int expert;
};

/* Finds the largest logit, the lower expert's if several are equal, and takes it out. */
DEVICE struct choice take_best(float logits[LANE_EXPERTS]) {
    struct choice best = {logits[0], lane_index()};
    UNROLL for (int i = 1; i < LANE_EXPERTS; i++) {
        struct choice own = {logits[i], i * WAVE + lane_index()};
        if (own.logit > best.logit) best = own;
    }
    UNROLL for (int step = WAVE / 2; step > 0; step /= 2) {
        struct choice other = {lane_read_float(best.logit, lane_index() ^ step),
                               (int)lane_read((uint32_t)best.expert, lane_index() ^ step)};
        if (other.logit > best.logit || (other.logit == best.logit && other.expert < best.expert))
            best = other;
    }
    UNROLL for (int i = 0; i < LANE_EXPERTS; i++) {
        if (i * WAVE + lane_index() == best.expert) logits[i] = -INFINITY;
    }
    return best;
}

/* A wave for each row; lane r ends up with the choice of rank r.
 * Order: a lane adds its choice's exponential and then, over all experts, those that it has left; lanes_sum.
 */
KERNEL(route, ROUTE_THREADS, 8, route_args) {
    const struct routing *r = &a->routing;
    int row = block_x() * (ROUTE_THREADS / WAVE) + wave_index();
    if (row >= r->n_rows) return;
    float logits[LANE_EXPERTS], poison = 0; /* NaN if a logit is not finite */
    UNROLL for (int i = 0; i < LANE_EXPERTS; i++) {
        int expert = i * WAVE + lane_index();
        float logit = a->logits[(size_t)row * a->logit_stride + min_int(expert, r->n_experts - 1)];
        poison += logit * 0;
        logits[i] = expert >= r->n_experts ? -INFINITY : logit * 0 == 0 ? logit : 0;
    }
    struct choice own = {-INFINITY, 0};
    NO_UNROLL for (int rank = 0; rank < r->n_chosen; rank++) {
        struct choice best = take_best(logits);
        if (lane_index() == rank) own = best;
    }
    float max = lane_read_float(own.logit, 0), weight = fast_exp2((own.logit - max) * LOG2_E), sum = weight;
    if (a->softmax_over_all) {
        UNROLL for (int i = 0; i < LANE_EXPERTS; i++) sum += fast_exp2((logits[i] - max) * LOG2_E);
    }
    sum = lanes_sum(sum + poison, WAVE);
    if (lane_index() >= r->n_chosen) return;
    int pair = row * r->n_chosen + lane_index();
    r->weights[pair] = weight * fast_rcp(sum);
    r->lists[(size_t)own.expert * r->n_rows + count_up(r->counts + own.expert)] = pair;
}

/* Cuts each list into tiles of about one height, and zeroes the counts. One block, with a thread for each
 * expert. */
KERNEL(list_tiles, MAX_EXPERTS, 1, route_args) {
    const struct routing *r = &a->routing;
    int32_t *totals = (int32_t *)shared_memory();
    int expert = thread_index(), count = expert < r->n_experts ? r->counts[expert] : 0;
    int n_tiles = (count + r->tile_rows - 1) / r->tile_rows, place = threads_before(n_tiles, totals);
    if (count) r->counts[expert] = 0;
    for (int first = 0; first < count; n_tiles--) {
        int n_steps = (count - first + n_tiles * a->row_step - 1) / (n_tiles * a->row_step);
        struct group_tile tile = {expert, first, min_int(count - first, n_steps * a->row_step)};
        r->tiles[place++] = tile;
        first += tile.n_rows;
    }
    struct group_tile none = {0, 0, 0};
    for (int i = sum_first(totals, MAX_EXPERTS / WAVE) + expert; i < r->max_tiles; i += MAX_EXPERTS)
        r->tiles[i] = none;
}

/* Block (row, part of it).
 * Order: from zero, one fmaf for each rank, ascending, and one for the shared expert. */
KERNEL(combine, COMBINE_THREADS, 8, route_args) {
    int row = block_x(), col = (block_y() * COMBINE_THREADS + thread_index()) * RUN;
    int n_chosen = a->routing.n_chosen;
    if (col >= a->width) return;
    h16 *out = a->out + (size_t)row * a->width + col;
    float logit = a->logits[(size_t)row * a->logit_stride + a->routing.n_experts];
    struct run sum = {{0}}, shared = load_run(out);
    for (int pair = row * n_chosen; pair < (row + 1) * n_chosen; pair++) {
        struct run result = load_run(a->results + (size_t)pair * a->width + col);
        float weight = a->routing.weights[pair];
        UNROLL for (int e = 0; e < RUN; e++) sum.v[e] = fmaf(weight, result.v[e], sum.v[e]);
    }
    float gate = sigmoid(logit) + logit * 0;
    UNROLL for (int e = 0; e < RUN; e++) sum.v[e] = fmaf(gate, shared.v[e], sum.v[e]);
    store_run(out, sum, a->saturated + row);
}
