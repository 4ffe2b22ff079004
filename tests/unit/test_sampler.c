#include "unit.h"

#include <math.h>
#include <stdlib.h>

#include "base/random.h"
#include "engine/sample/sampler.h"

enum { N_IDS = 6, N_DRAWS = 20000 };

/* Ranked: 4, 1, 3 (tied with 1), 0, 5, 2. */
static const double PROBABILITIES[N_IDS] = {0.1, 0.2, 0.02, 0.2, 0.4, 0.08};

static int draw(const struct sampler *sampler, size_t position, const float *logits, int n_ids) {
    struct candidate candidates[256];
    float weights[ROUND_UP(256, SAMPLER_BLOCK)];
    return sampler_draw_row(sampler, position, logits, n_ids, &(struct sampler_scratch){candidates, weights});
}

/* `kept` has a 1 for each id that may be drawn. Counts must be within 4.5 deviations of their means. */
static void check_distribution(float temperature, float top_p, int top_k, const char *kept) {
    float logits[N_IDS];
    double weights[N_IDS], sum = 0;
    for (int id = 0; id < N_IDS; id++) {
        logits[id] = (float)log(PROBABILITIES[id]) + 7;
        sum += weights[id] = kept[id] == '1' ? pow(PROBABILITIES[id], temperature ? 1 / temperature : 1) : 0;
    }
    int counts[N_IDS] = {0};
    struct sampler sampler = sampler_make(temperature, top_p, top_k, 42, 0, N_IDS);
    for (size_t position = 0; position < N_DRAWS; position++)
        counts[draw(&sampler, position, logits, N_IDS)]++;
    for (int id = 0; id < N_IDS; id++) {
        double p = weights[id] / sum;
        if (!(fabs(counts[id] - N_DRAWS * p) <= 4.5 * sqrt(N_DRAWS * p * (1 - p))))
            fail_msg("T %g, top_p %g, top_k %d: id %d came %d times, not about %.0f", temperature, top_p,
                     top_k, id, counts[id], N_DRAWS * p);
    }
}

static void temperature_shapes_the_distribution(void **state) {
    (void)state;
    check_distribution(1, 0, 0, "111111");
    check_distribution(0.5f, 1, 0, "111111");
    check_distribution(3, 1, 0, "111111");
    check_distribution(0, 0.5f, 3, "000010");
}

static void top_k_cuts_ties_to_the_lower_id(void **state) {
    (void)state;
    check_distribution(1, 1, 1, "000010");
    check_distribution(1, 1, 2, "010010");
    check_distribution(1, 1, 5, "110111");
    check_distribution(1, 1, 6, "111111");
    check_distribution(1, 1, 1000, "111111");
}

static void top_p_keeps_the_fewest_that_reach_it(void **state) {
    (void)state;
    check_distribution(1, 1e-40f, 0, "000010");
    check_distribution(1, 0.39f, 0, "000010");
    check_distribution(1, 0.41f, 0, "010010");
    check_distribution(1, 0.79f, 0, "010110");
    check_distribution(1, 0.99f, 0, "111111");
    check_distribution(1, 0.74f, 3, "010010");   /* of what top_k left: 0.5, 0.25, 0.25 */
    check_distribution(0.5f, 0.6f, 0, "000010"); /* after the temperature: 0.62 for the best */
}

static void extreme_logits_and_temperatures_draw_the_best(void **state) {
    (void)state;
    const float logits[] = {-3e38f, 3e38f, 0, -3e38f}, zeros[] = {-1, -0.0f, 0.0f, -1};
    for (size_t position = 0; position < 100; position++) {
        struct sampler cold = sampler_make(1e-45f, 1, 0, 1, 0, 4), greedy = sampler_make(0, 1, 0, 1, 0, 4);
        assert_int_equal(draw(&cold, position, logits, 4), 1);
        assert_int_equal(draw(&greedy, position, zeros, 4), 1);
    }
}

static void seed_and_choice_give_separate_streams(void **state) {
    (void)state;
    const float flat[256] = {0};
    const struct sampler samplers[] = {sampler_make(1, 1, 0, 0, 0, 256), sampler_make(1, 1, 0, 1, 0, 256),
                                       sampler_make(1, 1, 0, 0, 1, 256)};
    for (int i = 0; i < 3; i++) {
        int n_equal = 0;
        for (size_t position = 0; position < 256; position++)
            n_equal +=
                draw(&samplers[i], position, flat, 256) == draw(&samplers[(i + 1) % 3], position, flat, 256);
        assert_in_range(n_equal, 0, 8);
    }
}

static void any_set_that_holds_the_top_k_draws_the_same(void **state) {
    (void)state;
    for (uint64_t trial = 0; trial < 500; trial++) {
        float logits[256];
        struct candidate some[256];
        int n_some = 0;
        for (int id = 255; id >= 0; id--) {
            logits[id] = roundf(random_normal(trial, (uint64_t)id) * 4) / 4; /* many ties */
            if (logits[id] > 0.5f) some[n_some++] = (struct candidate){id, logits[id], 0};
        }
        int top_k = 1 + (int)(trial % (uint64_t)n_some);
        struct sampler sampler = sampler_make(0.8f, trial % 2 ? 0.9f : 1, top_k, trial, 0, 256);
        assert_int_equal(sampler_draw_best(&sampler, 5, some, n_some), draw(&sampler, 5, logits, 256));
    }
}

static int compare_ranks(const void *a, const void *b) { return candidate_outranks(a, b) ? -1 : 1; }

/* In f64 and with a full sort: sets the weight of each id, 0 for those that top_p leaves out. */
static double weigh_plainly(const float *logits, int n_ids, float temperature, float top_p,
                            struct candidate *ranked, double *weights) {
    for (int id = 0; id < n_ids; id++) ranked[id] = (struct candidate){id, logits[id], 0};
    qsort(ranked, (size_t)n_ids, sizeof *ranked, compare_ranks);
    double all = 0, kept = 0;
    for (int i = 0; i < n_ids; i++)
        all += ranked[i].weight = exp(((double)ranked[i].logit - ranked[0].logit) / temperature);
    for (int i = 0; i < n_ids; i++) kept += weights[ranked[i].id] = kept < all * top_p ? ranked[i].weight : 0;
    return kept;
}

/* A draw must fall in its token's stretch of the cumulative weight, give or take the f32 weights' rounding.
 */
static void long_rows_draw_as_a_plain_reference_does(void **state) {
    (void)state;
    enum { N_LONG = 20001 };
    static float logits[N_LONG], scratch[ROUND_UP(N_LONG, SAMPLER_BLOCK)];
    static struct candidate candidates[N_LONG];
    static double weights[N_LONG];
    const float top_ps[] = {1, 0.95f, 0.5f}, spreads[] = {0.5f, 4, 30};
    for (uint64_t trial = 0; trial < 9; trial++) {
        for (int id = 0; id < N_LONG; id++)
            logits[id] = roundf(random_normal(trial, (uint64_t)id) * spreads[trial / 3] * 64) / 64;
        struct sampler sampler = sampler_make(0.7f, top_ps[trial % 3], 0, trial, 0, N_LONG);
        double sum = weigh_plainly(logits, N_LONG, 0.7f, sampler.top_p, candidates, weights);
        for (size_t position = 0; position < 50; position++) {
            int32_t id = sampler_draw_row(&sampler, position, logits, N_LONG,
                                          &(struct sampler_scratch){candidates, scratch});
            double before = 0, threshold = random_unit(sampler.key, position) * sum, slack = 2e-6 * sum;
            for (int i = 0; i < id; i++) before += weights[i];
            assert_true(weights[id] > 0 && threshold >= before - slack &&
                        threshold <= before + weights[id] + slack);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(temperature_shapes_the_distribution),
        cmocka_unit_test(top_k_cuts_ties_to_the_lower_id),
        cmocka_unit_test(top_p_keeps_the_fewest_that_reach_it),
        cmocka_unit_test(extreme_logits_and_temperatures_draw_the_best),
        cmocka_unit_test(seed_and_choice_give_separate_streams),
        cmocka_unit_test(any_set_that_holds_the_top_k_draws_the_same),
        cmocka_unit_test(long_rows_draw_as_a_plain_reference_does),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
