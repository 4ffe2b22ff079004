/* Checks of the draws of `sample`: each against the definition, and many together against their distribution.
 */
#include <math.h>

#include "check/harness/expect.h"
#include "check/ops/sampling.h"
#include "check/suites.h"

enum { REAL_VOCAB = 248320, MAX_ROWS = 256 };

enum mask_kind { NO_MASK, HALF_MASK, FEW_MASK, N_MASKS };

static const struct setting {
    float temperature;
    int top_k;
    float top_p, min_p;
    enum mask_kind mask;
    int adjusted_share; /* one token in this many is adjusted; 0 for none */
} SETTINGS[] = {
    {0, 0, 1, 0, NO_MASK, 0},         {1, 0, 1, 0, NO_MASK, 0},
    {0.7f, 0, 0.95f, 0, NO_MASK, 0},  {0.7f, 20, 0.8f, 0, NO_MASK, 0},
    {1.5f, 0, 0.02f, 0, NO_MASK, 0},  {2, 2, 1, 0, NO_MASK, 0},
    {3, 3000, 0.9f, 0, NO_MASK, 0},   {1, 0, 1, 0.1f, NO_MASK, 0},
    {0, 0, 1, 0, HALF_MASK, 1},       {1, 40, 0.9f, 0.05f, HALF_MASK, 9},
    {1, 20, 0.9f, 0, FEW_MASK, 0},    {1, 0, 0.6f, 0.001f, NO_MASK, 300},
    {1e-20f, 0, 0.5f, 0, NO_MASK, 0}, {1e20f, 100, 1e-20f, 0, NO_MASK, 0},
    {1e20f, 0, 1, 0, FEW_MASK, 2},
};

static uint32_t *make_mask(struct trial *trial, enum mask_kind kind, int n_vocab, int n_ids) {
    if (kind == NO_MASK) return NULL;
    uint32_t *mask = trial_host(trial, mask_words(n_vocab), sizeof *mask);
    for (size_t word = 0; kind == HALF_MASK && word < mask_words(n_vocab); word++)
        mask[word] = (uint32_t)trial_key(trial);
    const int always[] = {n_ids - 1, n_ids / 2, n_ids / 3, n_vocab - 1};
    for (size_t i = 0; i < COUNT_OF(always); i++) mask[always[i] / 32] |= 1U << always[i] % 32;
    return mask;
}

/* The last id that can be drawn is never forbidden, so that some token is allowed. */
static void add_adjustments(struct trial *trial, struct question *question, int share, int n_vocab,
                            int n_ids) {
    struct adjustment *adjustments = trial_host(trial, (size_t)n_vocab, sizeof *adjustments);
    uint64_t key = trial_key(trial);
    for (int id = 0; id < n_vocab; id++) {
        uint64_t bits = random_bits(key, (uint64_t)id);
        if (bits % (uint64_t)share) continue;
        bool is_forbidden = (bits >> 32) % 5 == 0 && id != n_ids - 1;
        adjustments[question->row.n_adjustments++] =
            (struct adjustment){.id = id,
                                .bias = is_forbidden ? -INFINITY : 3 * random_normal(bits, 0),
                                .repetition = bits >> 63 ? 1 : 0.75f + (float)random_unit(bits, 1),
                                .penalty = random_normal(bits, 2)};
    }
    question->adjustments = adjustments;
}

/* As the engine keys a draw: by a seed and a position. */
static void set_key(struct sample_row *row, uint64_t seed, int position) {
    uint64_t key = random_bits(seed, (uint64_t)position);
    row->key[0] = (uint32_t)key;
    row->key[1] = (uint32_t)(key >> 32);
}

static struct question ask(struct trial *trial, const struct setting *setting, int n_vocab, int n_ids) {
    struct question question = {
        .row = {.draws = true,
                .temperature = setting->temperature,
                .top_k = setting->top_k,
                .top_p = setting->top_p,
                .min_gap = setting->min_p > 0 ? setting->temperature * logf(setting->min_p) : -INFINITY},
        .mask = make_mask(trial, setting->mask, n_vocab, n_ids)};
    if (setting->adjusted_share) add_adjustments(trial, &question, setting->adjusted_share, n_vocab, n_ids);
    return question;
}

/* ---- Each draw ---- */

/* Their number shares no factor with that of the settings, so that consecutive rows make every pair. */
enum row_shape { FLAT, PEAKED_EARLY, TIES, ZEROS, RISING, VAST, SPOILT, N_SHAPES };

static void shape_logits(const void *context, int row, int width, float *values) {
    (void)context;
    for (int i = 0; i < width; i++) {
        float noise = values[i];
        switch ((enum row_shape)(row % N_SHAPES)) {
        case PEAKED_EARLY:
            values[i] = 2 * noise - 2 * logf(1 + (float)i / 8);
            break; /* as trained models' are */
        case TIES: values[i] = floorf(noise); break;
        case ZEROS: values[i] = i % 3 == 2 ? -1.0f : i % 3 ? 0.0f : -0.0f; break;
        case RISING: values[i] = (float)i / 1024; break; /* the padding is best */
        case VAST: values[i] = noise * 9e37f; break;
        default: values[i] = 2 * noise;
        }
    }
    if (row % N_SHAPES == SPOILT) values[width / 2] = row % 2 ? NAN : INFINITY;
}

/* The drawn token must be one that may be kept, and no token that is kept if it is may beat its score. */
static void expect_draw(struct trial *trial, int index, const struct sample_row *row,
                        const struct ranking *ranking, int id) {
    int place = 0;
    while (place < ranking->n_possible && ranking->tokens[place].id != id) place++;
    if (place == ranking->n_possible)
        trial_fail(trial, "row %d drew id %d, which is not among the %d that are kept", index, id,
                   ranking->n_possible);
    double score = sampling_score(row, ranking->tokens[place]);
    /* A score is rounded to f32, and the card's logarithms err by up to 2^-22 of the 1/32 where they start.
     */
    double tolerance = 4 * rounding_error(TYPE_F32, score) + 4e-5 * row->temperature;
    for (int i = 0; i < MAX(ranking->n_sure, place); i++) {
        double other = sampling_score(row, ranking->tokens[i]);
        if (!(other <= score + tolerance))
            trial_fail(trial, "row %d drew id %d with the score %.9g, but id %d has %.9g", index, id, score,
                       ranking->tokens[i].id, other);
    }
    trial->n_measured++;
}

static void expect_alone(struct trial *trial, const struct rows *logits, int row, int n_ids,
                         struct question question, const struct logit_summary *together) {
    const struct holding *mark = trial->holdings;
    struct rows one = rows_clone(trial, logits, row, 1);
    struct logit_summary alone, undrawn;
    sampling_run(trial, &one, n_ids, &question, &alone);
    question.row.draws = false;
    sampling_run(trial, &one, n_ids, &question, &undrawn);
    if (alone.drawn_id != together->drawn_id)
        trial_fail(trial, "row %d drew id %d alone, and %d among other rows", row, alone.drawn_id,
                   together->drawn_id);
    if (undrawn.max != together->max || undrawn.sum != together->sum ||
        undrawn.top_ids[0] != together->top_ids[0] || undrawn.target_logits[0] != together->target_logits[0])
        trial_fail(trial, "row %d: its draw changed what is reported of its logits", row);
    trial->n_identical += 5;
    trial_release(trial, mark);
}

static void draw_vocabulary(struct trial *trial, const void *parameters) {
    int n_vocab = *(const int *)parameters, n_ids = n_vocab - n_vocab / 400 - n_vocab / 7 % 2;
    int n_rows = (int)COUNT_OF(SETTINGS) * (n_vocab > 10000 ? 1 : N_SHAPES);
    if (trial->full) n_rows = MAX_ROWS;
    trial_prepare(trial, (struct workload){.max_logit_rows = n_rows, .n_vocab = n_vocab});
    struct rows logits = rows_input(trial, TYPE_F32, n_rows, n_vocab, shape_logits, NULL);
    struct question *questions = trial_host(trial, (size_t)n_rows, sizeof *questions);
    for (size_t row = 0; row < (size_t)n_rows; row++) {
        questions[row] = row < COUNT_OF(SETTINGS) ? ask(trial, &SETTINGS[row], n_vocab, n_ids)
                                                  : questions[row - COUNT_OF(SETTINGS)];
        questions[row].row.n_top = questions[row].row.n_targets = row % 4 == 0;
        set_key(&questions[row].row, trial->seed, (int)row);
    }
    struct logit_summary *summaries = trial_host(trial, (size_t)n_rows, sizeof *summaries);
    sampling_run(trial, &logits, n_ids, questions, summaries);

    struct ranking ranking = {.tokens = trial_host(trial, (size_t)n_ids, sizeof *ranking.tokens)};
    for (int row = 0; row < n_rows; row++) {
        const struct logit_summary *got = &summaries[row];
        if (isnan(got->sum) != (row % N_SHAPES == SPOILT))
            trial_fail(trial, "row %d has the sum %.9g", row, got->sum);
        if (isnan(got->sum)) continue;
        sampling_rank(host_floats(&logits) + (size_t)row * (size_t)row_stride(n_vocab), n_ids,
                      &questions[row], &ranking);
        expect_draw(trial, row, &questions[row].row, &ranking, got->drawn_id);
        if (got->drawn_logit != rows_at(&logits, row, got->drawn_id))
            trial_fail(trial, "row %d reports %.9g for id %d, not its own logit", row, got->drawn_logit,
                       got->drawn_id);
        if (row % 4 == 0) expect_alone(trial, &logits, row, n_ids, questions[row], got);
    }
}

/* ---- Many draws ---- */

enum { N_BINS = 24 };

/* Pearson's test. The limit is six deviations above the mean, which a sound sampler passes 99,990 times in
 * 100,000 or more; and the draws are seeded. */
static void expect_counts(struct trial *trial, const char *binning, const int *counts,
                          const double *expected) {
    double statistic = 0;
    int n_free = -1;
    for (int bin = 0; bin < N_BINS; bin++) {
        if (expected[bin] == 0) continue;
        statistic += (counts[bin] - expected[bin]) * (counts[bin] - expected[bin]) / expected[bin];
        n_free++;
    }
    double limit = n_free + 6 * sqrt(2.0 * n_free);
    if (!(statistic <= limit))
        trial_fail(trial, "by %s, chi-square is %.1f for %d degrees of freedom, and %.1f is allowed", binning,
                   statistic, n_free, limit);
    trial->worst_error = fmax(trial->worst_error, statistic);
    trial->worst_share = fmax(trial->worst_share, statistic / limit);
}

/* Bins the draws twice: by rank, in bins of about equal weight, and by id, where flaws of the noise would
 * show. */
static void expect_distribution(struct trial *trial, const struct ranking *ranking, const int *n_drawn,
                                int n_draws) {
    double total = 0, before = 0, by_rank[N_BINS] = {0}, by_id[N_BINS] = {0};
    int rank_counts[N_BINS] = {0}, id_counts[N_BINS] = {0}, n_kept = 0;
    for (int i = 0; i < ranking->n_possible; i++) total += ranking->tokens[i].weight;
    for (int i = 0; i < ranking->n_possible; i++) {
        struct ranked_token token = ranking->tokens[i];
        int bin = MIN((int)(before / total * N_BINS), N_BINS - 1);
        by_rank[bin] += token.weight / total * n_draws;
        rank_counts[bin] += n_drawn[token.id];
        by_id[token.id % N_BINS] += token.weight / total * n_draws;
        id_counts[token.id % N_BINS] += n_drawn[token.id];
        n_kept += n_drawn[token.id];
        before += token.weight;
    }
    if (n_kept != n_draws)
        trial_fail(trial, "%d of %d draws are of tokens that are not kept", n_draws - n_kept, n_draws);
    expect_counts(trial, "rank", rank_counts, by_rank);
    expect_counts(trial, "id", id_counts, by_id);
    trial->n_measured += (size_t)n_draws;
}

static void draw_many(struct trial *trial, const void *parameters) {
    int n_vocab = trial->full ? REAL_VOCAB : 600;
    int n_draws = trial->full && trial->backend->is_gpu ? 1 << 16 : 1 << 13;
    if (trial->backend->is_emulated) n_draws = 1 << 9;
    trial_prepare(trial, (struct workload){.max_logit_rows = MAX_ROWS, .n_vocab = n_vocab});
    struct rows one = rows_input(trial, TYPE_F32, 1, n_vocab, shape_logits, NULL);
    struct rows logits = rows_open(trial, TYPE_F32, MAX_ROWS, n_vocab, NAN_BYTE);
    struct question *questions = trial_host(trial, MAX_ROWS, sizeof *questions),
                    question = ask(trial, parameters, n_vocab, n_vocab);
    for (int row = 0; row < MAX_ROWS; row++) {
        struct rows place = rows_slice(&logits, row, 1);
        rows_copy(trial, &place, &one);
        questions[row] = question;
    }
    struct logit_summary *summaries = trial_host(trial, MAX_ROWS, sizeof *summaries);
    int *n_drawn = trial_host(trial, (size_t)n_vocab, sizeof *n_drawn);
    for (int first = 0; first < n_draws; first += MAX_ROWS) {
        for (int row = 0; row < MAX_ROWS; row++) set_key(&questions[row].row, trial->seed, first + row);
        sampling_run(trial, &logits, n_vocab, questions, summaries);
        for (int row = 0; row < MAX_ROWS; row++) n_drawn[summaries[row].drawn_id]++;
    }
    struct ranking ranking = {.tokens = trial_host(trial, (size_t)n_vocab, sizeof *ranking.tokens)};
    sampling_rank(host_floats(&one), n_vocab, &question, &ranking);
    expect_distribution(trial, &ranking, n_drawn, n_draws);
}

void check_sample(struct harness *harness) {
    static const int SIZES[] = {1, 7, 259, 4099, 33001, REAL_VOCAB};
    static const struct {
        const char *name;
        struct setting setting;
    } MANY[] = {{"plain", {1, 0, 1, 0, NO_MASK, 0}},
                {"top-p", {1.3f, 0, 0.7f, 0, NO_MASK, 0}},
                {"top-k", {2, 50, 0.9f, 0, NO_MASK, 0}},
                {"min-p-mask-bias", {3, 0, 1, 0.02f, HALF_MASK, 100}}};
    for (size_t i = 0; i < COUNT_OF(SIZES) - !harness->full; i++)
        trial_run(harness, draw_vocabulary, &SIZES[i], "sample/vocabulary-%d", SIZES[i]);
    for (size_t i = 0; i < COUNT_OF(MANY); i++)
        trial_run(harness, draw_many, &MANY[i].setting, "sample/distribution/%s", MANY[i].name);
}
