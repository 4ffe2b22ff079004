/* Two engines with one chunk size read each document in lockstep, so only one pass's logits are ever held. */
#include "cli/compare.h"

#include <string.h>

#include "base/json/writer.h"
#include "base/numerics.h"
#include "cli/cli.h"

enum {
    MAX_HELD_ROWS = 128,
    DEFAULT_CONTEXT = 32768 /* "what fits" would leave nothing for the second engine */
};
enum { REFERENCE, OTHER, N_SIDES };

/* Sums over positions. */
struct tally {
    size_t n_positions, n_agreed, n_saturated[N_SIDES];
    double logprobs[N_SIDES];
};

struct comparison {
    idem_engine *engines[N_SIDES];
    size_t n_vocab;
    float *held; /* the reference's logits: position p is in row p % MAX_HELD_ROWS */
    struct tally tally;
    double *divergences; /* of each position */
    size_t capacity, n_failed;
};

static size_t best_id(const float *logits, size_t n_vocab) {
    size_t best = 0;
    for (size_t id = 1; id < n_vocab; id++)
        if (logits[id] > logits[best]) best = id;
    return best;
}

/* KL(P || Q) in nats. With a and b the logits less their maxima, it is E_P[a - b] + ln(sum e^b / sum e^a). */
static double divergence(const float *p, double p_max, const float *q, double q_max, size_t n_vocab) {
    double p_sum = 0, q_sum = 0, weighted = 0;
    for (size_t id = 0; id < n_vocab; id++) {
        double a = p[id] - p_max, b = q[id] - q_max, weight = fixed_exp(a);
        p_sum += weight;
        q_sum += fixed_exp(b);
        weighted += weight * (a - b);
    }
    return MAX(weighted / p_sum + fixed_log(q_sum / p_sum), 0);
}

static float *held_row(const struct comparison *comparison, size_t position) {
    return comparison->held + position % MAX_HELD_ROWS * comparison->n_vocab;
}

static void on_reference(void *user, size_t position, const float *logits) {
    struct comparison *comparison = user;
    memcpy(held_row(comparison, position), logits, comparison->n_vocab * sizeof *logits);
}

static void on_other(void *user, size_t position, const float *logits) {
    struct comparison *comparison = user;
    const float *reference = held_row(comparison, position);
    size_t n_vocab = comparison->n_vocab, best = best_id(reference, n_vocab),
           other = best_id(logits, n_vocab);
    comparison->tally.n_agreed += best == other;
    comparison->divergences[comparison->tally.n_positions++] =
        divergence(reference, reference[best], logits, logits[other], n_vocab);
}

static idem_status make_room(struct comparison *comparison, size_t n_more, idem_error *err) {
    size_t needed = comparison->tally.n_positions + n_more;
    if (needed <= comparison->capacity) return IDEM_OK;
    double *divergences = realloc(comparison->divergences, 2 * needed * sizeof *divergences);
    if (!divergences) return FAIL_NO_MEMORY(err, "the divergences");
    comparison->divergences = divergences;
    comparison->capacity = 2 * needed;
    return IDEM_OK;
}

/* Opens the jobs, which the caller closes, and runs them until they are done or one fails. */
static idem_status read_both(struct comparison *comparison, const struct document *document, idem_job **jobs,
                             idem_error *err) {
    TRY(make_room(comparison, document->n_ids, err));
    for (int side = 0; side < N_SIDES; side++) {
        const idem_request request = {.prompt = document->ids,
                                      .n_prompt = document->n_ids,
                                      .images = document->images,
                                      .n_images = document->n_images,
                                      .prompt_logprobs = true,
                                      .on_logits = side == REFERENCE ? on_reference : on_other,
                                      .user = comparison};
        TRY(idem_job_open(comparison->engines[side], &request, &jobs[side], err));
    }
    while (!idem_job_result(jobs[OTHER])->finish) {
        for (int side = 0; side < N_SIDES; side++) {
            TRY(idem_engine_step(comparison->engines[side], err));
            if (idem_job_result(jobs[side])->finish) TRY(idem_job_wait(jobs[side], err));
        }
    }
    for (int side = 0; side < N_SIDES; side++) {
        const idem_result *result = idem_job_result(jobs[side]);
        for (size_t i = 1; i < document->n_ids; i++) comparison->tally.logprobs[side] += result->logprobs[i];
        comparison->tally.n_saturated[side] += result->n_saturated;
    }
    return IDEM_OK;
}

/* A document that fails counts for nothing. */
static void add_document(struct comparison *comparison, struct document *document) {
    idem_job *jobs[N_SIDES] = {0};
    struct tally before = comparison->tally;
    if (read_both(comparison, document, jobs, &document->error) != IDEM_OK) comparison->tally = before;
    for (int side = 0; side < N_SIDES; side++) idem_job_close(jobs[side]);
}

static idem_status print_summary(struct comparison *comparison, idem_error *err) {
    const struct tally *tally = &comparison->tally;
    double *divergences = comparison->divergences, count = (double)tally->n_positions, sum = 0;
    for (size_t i = 0; i < tally->n_positions; i++) sum += divergences[i];
    struct buffer out = {0};
    json_begin(&out, NULL, '{');
    json_put_int(&out, "scored_tokens", (int64_t)tally->n_positions);
    json_put_float(&out, "kl_median", (float)quantile(divergences, tally->n_positions, 0.5));
    json_put_float(&out, "kl_p99", (float)quantile(divergences, tally->n_positions, 0.99));
    json_put_float(&out, "kl_mean", (float)(sum / count));
    json_put_float(&out, "top1_agreement", (float)((double)tally->n_agreed / count));
    for (int side = 0; side < N_SIDES; side++) {
        const idem_plan *plan = idem_engine_describe(comparison->engines[side]);
        json_begin(&out, side == REFERENCE ? "reference" : "compared", '{');
        json_put_text(&out, "device", plan->device);
        json_put_text(&out, "math", plan->math);
        json_put_text(&out, "kv", plan->kv);
        json_put_float(&out, "perplexity", (float)fixed_exp(-tally->logprobs[side] / count));
        if (tally->n_saturated[side])
            json_put_int(&out, "saturated_tokens", (int64_t)tally->n_saturated[side]);
        notice_saturation(tally->n_saturated[side]);
        json_end(&out, '}');
    }
    json_end(&out, '}');
    idem_status status = print_line(&out, err);
    buffer_free(&out);
    return status;
}

static idem_status compare_all(struct comparison *comparison, struct documents *documents, idem_error *err) {
    comparison->n_vocab = (size_t)idem_model_describe(documents->model)->n_vocab;
    comparison->held = malloc(MAX_HELD_ROWS * comparison->n_vocab * sizeof *comparison->held);
    if (!comparison->held) return FAIL_NO_MEMORY(err, "the logits");
    for (;;) {
        struct document document;
        TRY(documents_take(documents, true, &document, err));
        if (!document.number) break;
        if (document.error.status == IDEM_OK) add_document(comparison, &document);
        if (document.error.status == IDEM_OK) continue;
        documents_report(documents, document.number, &document.error);
        comparison->n_failed++;
        if (documents->plain) return IDEM_OK;
    }
    if (comparison->tally.n_positions == 0)
        return FAIL(err, IDEM_ERR_ARGUMENT,
                    "%s: nothing to compare: no line has two tokens that could be scored",
                    documents->input->name);
    return print_summary(comparison, err);
}

static idem_status check_vocabularies(const idem_model *a, const idem_model *b, idem_error *err) {
    const idem_model_info *a_info = idem_model_describe(a), *b_info = idem_model_describe(b);
    if (a_info->n_vocab != b_info->n_vocab)
        return FAIL(err, IDEM_ERR_ARGUMENT,
                    "%s has %d tokens and %s has %d: a comparison needs one vocabulary", a_info->name,
                    a_info->n_vocab, b_info->name, b_info->n_vocab);
    /* Files differ in which of the last ids have a text. */
    for (int32_t id = 0; id < a_info->n_vocab; id++) {
        size_t a_size, b_size;
        const char *a_bytes = idem_token_bytes(a, id, &a_size), *b_bytes = idem_token_bytes(b, id, &b_size);
        if (a_size && b_size && (a_size != b_size || memcmp(a_bytes, b_bytes, a_size) != 0))
            return FAIL(err, IDEM_ERR_ARGUMENT,
                        "%s and %s differ in token %d: a comparison needs one vocabulary", a_info->name,
                        b_info->name, id);
    }
    return IDEM_OK;
}

static int open_engines(const struct options *options, bool is_plain, const idem_model *reference,
                        const idem_model *other, idem_engine **engines) {
    idem_engine_options engine = options->engine;
    engine.chunk = engine.chunk ? MIN(engine.chunk, MAX_HELD_ROWS) : MAX_HELD_ROWS;
    engine.max_sequences = 1;
    engine.no_cache = true;
    if (is_plain) engine.vision = IDEM_OFF;
    if (!engine.context) engine.context = options->window;
    if (!engine.context) engine.context = MIN(DEFAULT_CONTEXT, idem_model_describe(reference)->max_context);
    int code = open_engine(reference, &engine, &engines[REFERENCE]);
    if (options->compare != UNSET) engine.math = (idem_math)options->compare;
    if (options->compare_kv != UNSET) engine.kv = (idem_kv)options->compare_kv;
    return code == EXIT_SUCCESS ? open_engine(other, &engine, &engines[OTHER]) : code;
}

int compare(const struct options *options, struct documents *documents) {
    struct comparison comparison = {0};
    const struct options second_options = {.model = options->compare_model,
                                           .yarn = options->yarn,
                                           .engine = {.draft = IDEM_DRAFT_OFF},
                                           .no_vision = options->no_vision,
                                           .image_tokens = options->image_tokens};
    idem_model *second;
    idem_error err;
    int code = open_model(&second_options, &second);
    if (second) code = exit_status(check_vocabularies(documents->model, second, &err), &err);
    if (code == EXIT_SUCCESS)
        code = open_engines(options, documents->plain, documents->model, second ? second : documents->model,
                            comparison.engines);
    if (code == EXIT_SUCCESS) code = exit_status(compare_all(&comparison, documents, &err), &err);
    free(comparison.divergences);
    free(comparison.held);
    for (int side = 0; side < N_SIDES; side++) idem_engine_close(comparison.engines[side]);
    idem_model_close(second);
    return comparison.n_failed ? EXIT_FAILURE : code;
}
