/* idem score */
#include "base/json/writer.h"
#include "base/numerics.h"
#include "cli/cli.h"
#include "cli/compare.h"
#include "cli/queue.h"

/* The state of an entry. */
struct tally {
    size_t n_prompt; /* as in struct document */
    size_t n_scored;
    double logprob_sum; /* of the completion, if there is one */
};

struct scorer {
    struct documents *documents;
    idem_engine *engine;
    char fingerprint[IDEM_FINGERPRINT_SIZE];
    int n_top;
    size_t n_failed, n_saturated;
    struct tally total; /* of a plain text */
};

static idem_status start(void *user, bool wait, struct entry *entry, idem_error *err) {
    struct scorer *scorer = user;
    struct document document;
    if (scorer->documents->plain && scorer->n_failed) return IDEM_OK;
    TRY(documents_take(scorer->documents, wait, &document, err));
    if (!document.number) return IDEM_OK;
    entry_begin(entry, document.number, document.id);
    entry->error = document.error;
    ((struct tally *)entry->state)->n_prompt = document.n_prompt;
    const idem_request request = {.prompt = document.ids,
                                  .n_prompt = document.n_ids,
                                  .images = document.images,
                                  .n_images = document.n_images,
                                  .prompt_logprobs = true,
                                  .n_top = scorer->n_top};
    if (document.error.status == IDEM_OK)
        idem_job_open(scorer->engine, &request, &entry->ruled.job, &entry->error);
    return IDEM_OK;
}

static void put_top(struct buffer *out, const idem_result *result, size_t n_top) {
    json_begin(out, "top", '[');
    json_put_null(out, NULL);
    for (size_t position = 1; position < result->n_tokens; position++) {
        json_begin(out, NULL, '[');
        for (size_t i = position * n_top; i < (position + 1) * n_top; i++) {
            json_begin(out, NULL, '{');
            json_put_int(out, "id", result->top[i].id);
            json_put_float(out, "logprob", result->top[i].logprob);
            json_end(out, '}');
        }
        json_end(out, ']');
    }
    json_end(out, ']');
}

static void put_result(const struct scorer *scorer, const struct tally *tally, const idem_result *result,
                       struct buffer *out) {
    json_put_ints(out, "ids", result->ids, result->n_tokens);
    json_put_floats(out, "logprobs", result->logprobs, result->n_tokens);
    if (tally->n_prompt) {
        json_put_int(out, "completion_tokens", (int64_t)tally->n_scored);
        json_put_float(out, "completion_logprob", (float)tally->logprob_sum);
    }
    json_put_int(out, "cached_tokens", (int64_t)result->n_cached);
    if (result->n_saturated) json_put_int(out, "saturated_tokens", (int64_t)result->n_saturated);
    if (scorer->n_top) put_top(out, result, (size_t)scorer->n_top);
    json_put_text(out, "fingerprint", scorer->fingerprint);
}

static idem_status finish(void *user, struct entry *entry, const idem_result *result, idem_error *err) {
    (void)err;
    struct scorer *scorer = user;
    struct tally *tally = entry->state;
    if (result) {
        size_t first = MAX(tally->n_prompt, 1);
        for (size_t i = first; i < result->n_tokens; i++) tally->logprob_sum += result->logprobs[i];
        tally->n_scored = result->n_tokens - first;
        scorer->n_saturated += result->n_saturated;
        if (!scorer->documents->plain) put_result(scorer, tally, result, &entry->answer);
    } else {
        entry_put_error(entry);
    }
    json_end(&entry->answer, '}');
    return IDEM_OK;
}

/* A plain text fails as a whole, so only its first error is told. */
static idem_status deliver(void *user, struct entry *entry, idem_error *err) {
    struct scorer *scorer = user;
    const struct tally *tally = entry->state;
    bool plain = scorer->documents->plain;
    if (entry->error.status != IDEM_OK && !(plain && scorer->n_failed)) {
        documents_report(scorer->documents, entry->number, &entry->error);
        scorer->n_failed++;
    }
    scorer->total.logprob_sum += tally->logprob_sum;
    scorer->total.n_scored += tally->n_scored;
    return plain ? IDEM_OK : print_line(&entry->answer, err);
}

static idem_status print_perplexity(const struct scorer *scorer, idem_error *err) {
    double mean = scorer->total.logprob_sum / (double)scorer->total.n_scored;
    struct buffer out = {0};
    json_begin(&out, NULL, '{');
    json_put_float(&out, "perplexity", (float)fixed_exp(-mean));
    json_put_float(&out, "mean_logprob", (float)mean);
    json_put_int(&out, "scored_tokens", (int64_t)scorer->total.n_scored);
    if (scorer->n_saturated) json_put_int(&out, "saturated_tokens", (int64_t)scorer->n_saturated);
    json_put_text(&out, "fingerprint", scorer->fingerprint);
    json_end(&out, '}');
    idem_status status = print_line(&out, err);
    buffer_free(&out);
    return status;
}

static idem_status score_all(struct scorer *scorer, idem_error *err) {
    static const struct queue_handlers HANDLERS = {
        .start = start, .finish = finish, .deliver = deliver, .state_bytes = sizeof(struct tally)};
    bool plain = scorer->documents->plain;
    TRY(queue_run(scorer->engine, &HANDLERS, scorer, err));
    if (plain && scorer->n_failed) return IDEM_OK;
    notice_saturation(scorer->n_saturated);
    if (scorer->n_failed) notice("%zu of %zu lines failed", scorer->n_failed, scorer->documents->n_taken);
    return plain ? print_perplexity(scorer, err) : IDEM_OK;
}

static int score(const struct options *options, struct documents *documents) {
    struct scorer scorer = {.documents = documents, .n_top = options->top};
    idem_error err;
    idem_engine_options engine = options->engine;
    if (documents->plain) engine.vision = IDEM_OFF;
    int code = open_engine(documents->model, &engine, &scorer.engine);
    if (code == EXIT_SUCCESS)
        code = take_fingerprint(documents->model, &options->engine, scorer.engine, scorer.fingerprint);
    if (code == EXIT_SUCCESS) code = exit_status(score_all(&scorer, &err), &err);
    idem_engine_close(scorer.engine);
    return scorer.n_failed ? EXIT_FAILURE : code;
}

int score_main(const struct options *options) {
    struct input input;
    struct documents documents = {0};
    idem_model *model = NULL;
    idem_error err;
    int code = exit_status(input_open(&input, options->operand, &err), &err);
    if (code == EXIT_SUCCESS) code = open_model(options, &model);
    if (code == EXIT_SUCCESS)
        code = exit_status(documents_open(&documents, &input, model, options, &err), &err);
    if (code == EXIT_SUCCESS)
        code = options_compare(options) ? compare(options, &documents) : score(options, &documents);
    documents_close(&documents);
    idem_model_close(model);
    input_close(&input);
    return code;
}
