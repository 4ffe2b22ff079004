/* Choosing each row's experts, grouping the rows by expert, and adding up the experts' results. Where a pair
 * lands in its expert's list depends on timing, but no result depends on that place. */
#include "args/grouped.h"
#include "portable/counting.h"
#include "portable/values.h"

enum { LANE_EXPERTS = MAX_EXPERTS / WAVE };

/* Larger for a larger logit, and the same for -0 and +0. Never 0, which marks an expert as taken. */
DEVICE uint32_t order_key(float logit) {
    uint32_t bits = float_to_bits(logit + 0.0f);
    return bits >> 31 ? ~bits : bits | 0x80000000;
}

DEVICE float key_logit(uint32_t key) {
    return key == 0 ? -INFINITY : bits_to_float(key >> 31 ? key ^ 0x80000000 : ~key);
}

struct choice {
    uint32_t key;
    int expert;
};

/* Finds the largest logit, the lower expert's if several are equal, and takes it out. */
DEVICE struct choice take_best(uint32_t keys[LANE_EXPERTS]) {
    uint32_t own = 0, lowest = 0;
    UNROLL for (int i = 0; i < LANE_EXPERTS; i++) { own = keys[i] > own ? keys[i] : own; }
    struct choice best = {wave_max(own), 0};
    UNROLL for (int i = LANE_EXPERTS - 1; i >= 0; i--) {
        if (keys[i] == own) lowest = (uint32_t)(MAX_EXPERTS - i * WAVE - lane_index());
    }
    best.expert = MAX_EXPERTS - (int)wave_max(own == best.key ? lowest : 0);
    UNROLL for (int i = 0; i < LANE_EXPERTS; i++) {
        if (i * WAVE + lane_index() == best.expert) keys[i] = 0;
    }
    return best;
}

/* route: each row's best experts and their weights.
 * Grid:   a wave for each row. Lane r ends up with the choice of rank r.
 * Reads:  logits: f32 [row][logit_stride].
 * Writes: weights; the pair in its expert's list, whose count rises; or the pair's tile if is_unlisted.
 * Order:  a lane adds its choice's exponential and then, over all experts, those that it has left; lanes_sum.
 */
KERNEL(route, ROUTE_THREADS, 8, route_args) {
    const struct routing *r = &a->routing;
    int row = block_x() * (ROUTE_THREADS / WAVE) + wave_index();
    if (row >= r->n_rows) return;
    uint32_t keys[LANE_EXPERTS];
    float poison = 0; /* NaN if a logit is not finite */
    UNROLL for (int i = 0; i < LANE_EXPERTS; i++) {
        int expert = i * WAVE + lane_index();
        float logit = a->logits[(size_t)row * a->logit_stride + min_int(expert, r->n_experts - 1)];
        poison += logit * 0;
        keys[i] = expert >= r->n_experts ? 0 : order_key(logit * 0 == 0 ? logit : 0);
    }
    struct choice own = {0, 0};
    NO_UNROLL for (int rank = 0; rank < r->n_chosen; rank++) {
        struct choice best = take_best(keys);
        if (lane_index() == rank) own = best;
    }
    float logit = key_logit(own.key), max = lane_read_float(logit, 0);
    float weight = fast_exp2((logit - max) * LOG2_E), sum = weight;
    if (a->softmax_over_all) {
        UNROLL for (int i = 0; i < LANE_EXPERTS; i++) {
            sum += fast_exp2((key_logit(keys[i]) - max) * LOG2_E);
        }
    }
    sum = lanes_sum(sum + poison, WAVE);
    if (lane_index() >= r->n_chosen) return;
    int pair = row * r->n_chosen + lane_index();
    r->weights[pair] = weight * fast_rcp(sum);
    struct group_tile tile = {own.expert, r->is_unlisted ? row : count_up(r->counts + own.expert), 1};
    r->lists[(size_t)own.expert * r->n_rows + tile.first] = pair;
    if (r->is_unlisted) r->tiles[pair] = tile;
}

/* list_tiles: cuts each expert's list into tiles of about one height.
 * Grid:   one block, with a thread for each expert.
 * Writes: tiles, with empty ones after the last; zeros in the counts. */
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

/* combine: adds up a row's experts.
 * Grid:   x = row; y = part of its width.
 * Reads:  results: h16 [pair][width]; the weights; the shared expert's result in `out`, and its gate's logit.
 * Writes: out.
 * Order:  from zero, one fmaf for each rank, ascending, and one for the shared expert. */
KERNEL(combine, COMBINE_THREADS, 6, route_args) {
    int row = block_x(), col = (block_y() * COMBINE_THREADS + thread_index()) * RUN;
    int n_chosen = a->routing.n_chosen;
    if (col >= a->width) return;
    h16 *out = a->out + (size_t)row * a->width + col;
    float logit = a->logits[(size_t)row * a->logit_stride + a->routing.n_experts];
    struct run sum = {{0}}, shared = load_run(out);
    /* Several results are loaded together, so that one row does not wait for each in turn. */
    enum { TOGETHER = 10 };
    NO_UNROLL for (int first = 0; first < n_chosen; first += TOGETHER) {
        struct words4 results[TOGETHER];
        float weights[TOGETHER];
        UNROLL for (int i = 0; i < TOGETHER; i++) {
            int pair = row * n_chosen + min_int(first + i, n_chosen - 1);
            results[i] = run_at(a->results + (size_t)pair * a->width + col);
            weights[i] = a->routing.weights[pair];
        }
        UNROLL for (int i = 0; i < TOGETHER; i++) {
            struct run result = unpack_run(results[i]);
            UNROLL for (int e = 0; e < RUN; e++) {
                sum.v[e] = first + i < n_chosen ? fmaf(weights[i], result.v[e], sum.v[e]) : sum.v[e];
            }
        }
    }
    float gate = sigmoid(logit) + logit * 0;
    UNROLL for (int e = 0; e < RUN; e++) sum.v[e] = fmaf(gate, shared.v[e], sum.v[e]);
    store_run(out, sum, a->saturated + row);
}
