/* idem verify */
#include "base/json/writer.h"
#include "cli/claim.h"
#include "cli/cli.h"
#include "cli/meter.h"
#include "cli/queue.h"
#include "cli/records.h"

struct verifier {
    const idem_model *model;
    idem_engine *engine;
    idem_grammar_compiler *grammars;
    char fingerprint[IDEM_FINGERPRINT_SIZE];
    struct settings defaults; /* the model's */
    struct records records;
    struct meter meter;
    size_t n_failed, n_tokens, n_of_other_text;
};

static idem_status open_replay(struct verifier *verifier, const struct record *record, struct entry *entry,
                               idem_error *err) {
    entry->settings = verifier->defaults;
    TRY(claim_read(entry->state, &entry->settings, record, verifier->model, err));
    records_note_fields(&verifier->records, record, claim_reads_field, "is not checked");
    return ruled_job_open(&entry->ruled, verifier->engine, verifier->grammars,
                          claim_request(entry->state, &entry->settings), &entry->settings.rules, err);
}

static idem_status start(void *user, bool wait, struct entry *entry, idem_error *err) {
    struct verifier *verifier = user;
    struct record record;
    TRY(records_take(&verifier->records, wait, &record, err));
    if (!record.number) return IDEM_OK;
    entry_begin(entry, record.number, record.id);
    open_replay(verifier, &record, entry, &entry->error);
    return IDEM_OK;
}

static void put_verdict(struct buffer *out, const struct verdict *verdict) {
    json_put_int(out, "tokens", (int64_t)verdict->n_tokens);
    if (verdict->other_parts) {
        json_begin(out, "fingerprint_differs", '[');
        for (size_t i = 0; FINGERPRINT_PARTS[i]; i++)
            if (verdict->other_parts >> i & 1) json_put_text(out, NULL, FINGERPRINT_PARTS[i]);
        json_end(out, ']');
    }
    if (verdict->first_different == verdict->n_tokens) return;
    json_put_int(out, "first_different", (int64_t)verdict->first_different);
    json_put_int(out, "different_draws", (int64_t)verdict->n_other_draws);
    json_put_int(out, "different_logprobs", (int64_t)verdict->n_other_logprobs);
    json_put_float(out, "mean_logprob_distance", (float)verdict->mean_distance);
    json_put_float(out, "max_logprob_distance", (float)verdict->max_distance);
}

static idem_status finish(void *user, struct entry *entry, const idem_result *result, idem_error *err) {
    (void)err;
    struct verifier *verifier = user;
    struct verdict verdict = {0};
    if (result)
        claim_judge(entry->state, &entry->settings, verifier->model, verifier->fingerprint, result, &verdict,
                    &entry->error);
    bool holds = entry->error.status == IDEM_OK;
    json_put_bool(&entry->answer, "verified", holds);
    if (result) put_verdict(&entry->answer, &verdict);
    if (!holds) entry_put_error(entry);
    json_end(&entry->answer, '}');
    verifier->meter.n_done++;
    verifier->n_tokens += verdict.n_tokens;
    verifier->n_of_other_text += holds && verdict.other_parts;
    return IDEM_OK;
}

static idem_status deliver(void *user, struct entry *entry, idem_error *err) {
    struct verifier *verifier = user;
    if (entry->error.status != IDEM_OK) {
        notice("%s, line %zu: %s", verifier->records.input->name, entry->number, entry->error.message);
        verifier->n_failed++;
    }
    return print_line(&entry->answer, err);
}

static void on_step(void *user) {
    struct verifier *verifier = user;
    meter_show(&verifier->meter, verifier->n_tokens);
}

static void free_claim(void *state) { claim_free(state); }

static idem_status verify_all(struct verifier *verifier, const struct options *options, idem_error *err) {
    static const struct queue_handlers HANDLERS = {start,     finish, deliver, on_step, sizeof(struct claim),
                                                   free_claim};
    verifier->defaults = settings_of_options(options, idem_model_describe(verifier->model));
    TRY(idem_grammar_compiler_open(verifier->model, &verifier->grammars, err));
    verifier->meter = meter_start(options->operand ? records_count(options->operand) : 0);
    TRY(queue_run(verifier->engine, &HANDLERS, verifier, err));
    size_t n_lines = verifier->records.n_taken;
    if (n_lines == 0)
        return FAIL(err, IDEM_ERR_ARGUMENT, "%s: nothing to verify: it is empty",
                    verifier->records.input->name);
    meter_end(&verifier->meter, "checked", verifier->n_tokens);
    if (verifier->n_of_other_text)
        notice("%zu lines name another tokenizer, chat template, vision tower or version, on which their "
               "bits do not depend",
               verifier->n_of_other_text);
    if (verifier->n_failed)
        return FAIL(err, IDEM_ERR_CHECK, "%zu of %zu lines failed", verifier->n_failed, n_lines);
    notice("verified %zu of %zu lines", n_lines, n_lines);
    return IDEM_OK;
}

int verify_main(const struct options *options) {
    struct verifier verifier = {0};
    struct input input;
    idem_model *model = NULL;
    idem_error err;
    int code = exit_status(records_open_file(&verifier.records, &input, options->operand, &err), &err);
    if (code == EXIT_SUCCESS) code = open_model(options, &model);
    verifier.model = model;
    if (code == EXIT_SUCCESS) code = open_engine(model, &options->engine, &verifier.engine);
    if (code == EXIT_SUCCESS)
        code = take_fingerprint(model, &options->engine, verifier.engine, verifier.fingerprint);
    if (code == EXIT_SUCCESS) code = exit_status(verify_all(&verifier, options, &err), &err);
    idem_engine_close(verifier.engine);
    idem_grammar_compiler_close(verifier.grammars);
    idem_model_close(model);
    records_close(&verifier.records);
    input_close(&input);
    return code;
}
