/* idem score. Many documents are in flight, so that the engine packs them; they are answered in order. */
#include "base/json/writer.h"
#include "base/numerics.h"
#include "cli/cli.h"
#include "cli/compare.h"

/* For each running sequence: enough that passes stay full while a long document holds up the answers. */
enum { IN_FLIGHT_PER_SEQUENCE = 4 };

struct entry {
    size_t number, n_prompt; /* as in struct document */
    struct buffer id;        /* empty if the record had none */
    idem_job *job;           /* NULL if the document was bad */
    idem_error error;
};

struct scorer {
    struct documents *documents;
    idem_engine *engine;
    int n_top;
    struct entry *ring;
    size_t capacity, n_submitted, n_answered, n_failed, n_saturated;
    struct buffer out;
    /* Of a plain text. */
    double logprob_sum;
    size_t n_scored;
};

static void entry_close(struct entry *entry) {
    idem_job_close(entry->job);
    buffer_free(&entry->id);
}

/* Waits for input only when no answer is owed, since whoever writes it may be waiting for one. */
static idem_status submit(struct scorer *scorer, idem_error *err) {
    while (scorer->n_submitted - scorer->n_answered < scorer->capacity) {
        struct document document;
        TRY(documents_take(scorer->documents, scorer->n_submitted == scorer->n_answered, &document, err));
        if (!document.number) break;
        struct entry *entry = &scorer->ring[scorer->n_submitted++ % scorer->capacity];
        *entry =
            (struct entry){.number = document.number, .n_prompt = document.n_prompt, .error = document.error};
        if (document.id) buffer_append_text(&entry->id, document.id);
        if (entry->id.failed) return FAIL_NO_MEMORY(err, "a record's id");
        const idem_request request = {.prompt = document.ids,
                                      .n_prompt = document.n_ids,
                                      .prompt_logprobs = true,
                                      .n_top = scorer->n_top};
        if (document.error.status == IDEM_OK)
            idem_job_open(scorer->engine, &request, &entry->job, &entry->error);
    }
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

static void put_completion(struct buffer *out, const idem_result *result, size_t n_prompt) {
    double sum = 0;
    for (size_t i = n_prompt; i < result->n_tokens; i++) sum += result->logprobs[i];
    json_put_int(out, "completion_tokens", (int64_t)(result->n_tokens - n_prompt));
    json_put_float(out, "completion_logprob", (float)sum);
}

static void begin_answer(struct buffer *out, const struct entry *entry) {
    json_begin(out, NULL, '{');
    if (entry->id.size) json_put_json(out, "id", entry->id.data);
}

static idem_status answer(struct scorer *scorer, const struct entry *entry, idem_error *err) {
    const idem_result *result = idem_job_result(entry->job);
    scorer->n_saturated += result->n_saturated;
    if (scorer->documents->plain) {
        for (size_t i = 1; i < result->n_tokens; i++) scorer->logprob_sum += result->logprobs[i];
        scorer->n_scored += result->n_tokens - 1;
        return IDEM_OK;
    }
    struct buffer *out = &scorer->out;
    begin_answer(out, entry);
    json_put_ints(out, "ids", result->ids, result->n_tokens);
    json_put_floats(out, "logprobs", result->logprobs, result->n_tokens);
    if (entry->n_prompt) put_completion(out, result, entry->n_prompt);
    json_put_int(out, "cached_tokens", (int64_t)result->n_cached);
    if (result->n_saturated) json_put_int(out, "saturated_tokens", (int64_t)result->n_saturated);
    if (scorer->n_top) put_top(out, result, (size_t)scorer->n_top);
    json_end(out, '}');
    return print_line(out, err);
}

static idem_status answer_error(struct scorer *scorer, const struct entry *entry, const idem_error *error,
                                idem_error *err) {
    scorer->n_failed++;
    documents_report(scorer->documents, entry->number, error);
    if (scorer->documents->plain) return IDEM_OK;
    begin_answer(&scorer->out, entry);
    json_put_text(&scorer->out, "error", error->message);
    json_put_int(&scorer->out, "line", (int64_t)entry->number);
    json_end(&scorer->out, '}');
    return print_line(&scorer->out, err);
}

/* Answers the oldest document if it is done, and otherwise runs a pass. */
static idem_status advance(struct scorer *scorer, idem_error *err) {
    struct entry *entry = &scorer->ring[scorer->n_answered % scorer->capacity];
    const idem_result *result = entry->job ? idem_job_result(entry->job) : NULL;
    if (result && !result->finish) {
        TRY(submit(scorer, err));
        return idem_engine_step(scorer->engine, err);
    }
    if (result && result->finish != IDEM_FINISH_ERROR)
        TRY(answer(scorer, entry, err));
    else
        TRY(answer_error(scorer, entry, result ? &result->error : &entry->error, err));
    entry_close(entry);
    scorer->n_answered++;
    return IDEM_OK;
}

static idem_status print_perplexity(struct scorer *scorer, idem_error *err) {
    double mean = scorer->logprob_sum / (double)scorer->n_scored;
    json_begin(&scorer->out, NULL, '{');
    json_put_float(&scorer->out, "perplexity", (float)fixed_exp(-mean));
    json_put_float(&scorer->out, "mean_logprob", (float)mean);
    json_put_int(&scorer->out, "scored_tokens", (int64_t)scorer->n_scored);
    if (scorer->n_saturated) json_put_int(&scorer->out, "saturated_tokens", (int64_t)scorer->n_saturated);
    json_end(&scorer->out, '}');
    return print_line(&scorer->out, err);
}

static idem_status score_all(struct scorer *scorer, idem_error *err) {
    bool plain = scorer->documents->plain;
    if (!scorer->ring) return FAIL_NO_MEMORY(err, "the queue of lines");
    for (;;) {
        if (scorer->n_answered == scorer->n_submitted) TRY(submit(scorer, err));
        if (scorer->n_answered == scorer->n_submitted) break;
        TRY(advance(scorer, err));
        if (plain && scorer->n_failed) return IDEM_OK;
    }
    notice_saturation(scorer->n_saturated);
    if (scorer->n_failed) notice("%zu of %zu lines failed", scorer->n_failed, scorer->n_answered);
    return plain ? print_perplexity(scorer, err) : IDEM_OK;
}

static int score(const struct options *options, struct documents *documents) {
    idem_engine *engine;
    int code = open_engine(documents->model, &options->engine, &engine);
    if (code != EXIT_SUCCESS) return code;
    size_t capacity = IN_FLIGHT_PER_SEQUENCE * (size_t)idem_engine_describe(engine)->max_sequences;
    struct entry *ring = calloc(capacity, sizeof *ring);
    struct scorer scorer = {
        .documents = documents, .engine = engine, .n_top = options->top, .ring = ring, .capacity = capacity};
    idem_error err;
    code = exit_status(score_all(&scorer, &err), &err);
    for (size_t i = scorer.n_answered; i < scorer.n_submitted; i++) entry_close(&ring[i % capacity]);
    free(ring);
    buffer_free(&scorer.out);
    idem_engine_close(engine);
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
