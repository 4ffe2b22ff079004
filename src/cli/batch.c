/* idem run --batch. An answer starts with all that decides it, so a run that resumes can tell from the start
 * of an old line that the rest is what it would write. */
#include "cli/batch.h"

#include "base/json/writer.h"
#include "base/random.h"
#include "cli/messages.h"
#include "cli/meter.h"
#include "cli/outcome.h"
#include "cli/output_file.h"
#include "cli/queue.h"

struct batch {
    const struct speaker *speaker;
    struct records *records;
    struct output_file output; /* without a path, answers go to standard output */
    struct meter meter;
    struct buffer ids; /* of the last record */
    size_t n_failed, n_saturated;
};

/* ---- A record ---- */

static const char *const PROMPTS[] = {"messages", "prompt", "ids", NULL};

static bool is_read(const char *key) {
    return is_among(key, PROMPTS) || is_among(key, MESSAGES_FIELDS) || is_among(key, SETTINGS_FIELDS) ||
           strcmp(key, "images") == 0;
}

/* Fields of the server's requests. To pass over one would give another reply than was asked for. */
static idem_status refuse_unsupported(const struct record *record, idem_error *err) {
    static const char *const FIELDS[][2] = {{"stop", "give \"stop_token_ids\""},
                                            {"response_format", "give \"schema\""},
                                            {"reasoning_effort", "put it in \"chat_template_kwargs\""},
                                            {"tool_choice", "the model decides"}};
    for (size_t i = 0; i < COUNT_OF(FIELDS); i++)
        if (record_field(record, FIELDS[i][0]))
            return FAIL(err, IDEM_ERR_UNSUPPORTED, "a batch does not take \"%s\": %s", FIELDS[i][0],
                        FIELDS[i][1]);
    int32_t n_replies = 1;
    TRY(record_read_int(record, "n", 1, &n_replies, err));
    if (n_replies > 1)
        return FAIL(err, IDEM_ERR_UNSUPPORTED, "a line has one reply: in place of \"n\", repeat the line");
    return IDEM_OK;
}

idem_status batch_read(const struct speaker *speaker, const struct record *record, struct settings *settings,
                       struct buffer *ids, idem_error *err) {
    const char *key;
    TRY(error_pass_on(&record->error, err));
    TRY(record_choose(record, PROMPTS, &key, err));
    TRY(refuse_unsupported(record, err));
    TRY(settings_update(settings, record, speaker->model, err));
    idem_reply_options *reply = &settings->rules.reply;
    reply->plain = strcmp(key, "messages") != 0;
    if (reply->plain) return images_read_prompt(&settings->images, speaker->model, record, key, ids, err);
    if (speaker->options->raw)
        return FAIL(err, IDEM_ERR_ARGUMENT, "--raw skips the chat template, which \"messages\" need");
    const struct chat_defaults defaults = {.system = speaker->options->system,
                                           .thinking = speaker->options->think};
    return messages_encode(record, speaker->model, &defaults, ids, &settings->images, &reply->in_reasoning,
                           err);
}

/* Writes as much of the answer as is known before the job runs, which for a bad record is all of it. */
static idem_status write_head(struct batch *batch, const struct record *record, struct entry *entry,
                              idem_error *err) {
    const struct speaker *speaker = batch->speaker;
    struct settings *settings = &entry->settings;
    *settings = speaker->settings;
    /* Equal lines draw different replies. 53 bits pass through programs whose numbers are doubles. */
    settings->request.seed = random_bits(settings->request.seed, batch->records->n_taken - 1) >> 11;
    entry_begin(entry, record->number, record->id);
    buffer_clear(&batch->ids);
    if (batch_read(speaker, record, settings, &batch->ids, &entry->error) == IDEM_OK) {
        records_note_fields(batch->records, record, is_read, "is not used");
        settings_set_prompt(settings, (const int32_t *)batch->ids.data, count_ids(&batch->ids));
        settings_put(&entry->answer, settings, speaker->fingerprint);
    } else {
        entry_put_error(entry);
    }
    return entry->answer.failed ? FAIL_NO_MEMORY(err, "the output") : IDEM_OK;
}

/* ---- The queue ---- */

/* Empties the entry if the output has its answer already. */
static idem_status skip_if_kept(struct batch *batch, struct entry *entry, idem_error *err) {
    bool is_kept, has_failed;
    const struct view head = {entry->answer.data, entry->answer.size};
    TRY(output_file_keep(&batch->output, head, &is_kept, &has_failed, err));
    if (!is_kept) return IDEM_OK;
    if (has_failed)
        notice("%s, line %zu: it failed before; see line %zu of %s", batch->records->input->name,
               entry->number, batch->output.n_kept, batch->output.path);
    batch->n_failed += has_failed;
    meter_skip(&batch->meter);
    settings_free(&entry->settings);
    buffer_free(&entry->answer);
    *entry = (struct entry){0};
    return IDEM_OK;
}

static idem_status start(void *user, bool wait, struct entry *entry, idem_error *err) {
    struct batch *batch = user;
    while (!entry->number) {
        struct record record;
        TRY(records_take(batch->records, wait, &record, err));
        if (!record.number) return IDEM_OK;
        TRY(write_head(batch, &record, entry, err));
        TRY(skip_if_kept(batch, entry, err));
    }
    const struct settings *settings = &entry->settings;
    if (entry->error.status == IDEM_OK &&
        ruled_job_open(&entry->ruled, batch->speaker->engine, batch->speaker->grammars, settings->request,
                       &settings->rules, &entry->error) != IDEM_OK)
        entry_put_error(entry);
    return IDEM_OK;
}

static idem_status finish(void *user, struct entry *entry, const idem_result *result, idem_error *err) {
    struct batch *batch = user;
    batch->meter.n_done++;
    if (result) {
        batch->n_saturated += result->n_saturated;
        TRY(outcome_put(&entry->answer, batch->speaker->model, result, entry->settings.request.max_tokens,
                        err));
    } else if (entry->ruled.job) {
        entry_put_error(entry);
    }
    json_end(&entry->answer, '}');
    return IDEM_OK;
}

static idem_status deliver(void *user, struct entry *entry, idem_error *err) {
    struct batch *batch = user;
    const char *name = batch->records->input->name;
    /* This is no fault of the line, and a run that resumed would keep it. */
    if (entry->error.status == IDEM_ERR_MEMORY)
        return FAIL(err, IDEM_ERR_MEMORY, "%s, line %zu: %s", name, entry->number, entry->error.message);
    if (entry->error.status != IDEM_OK) {
        notice("%s, line %zu: %s", name, entry->number, entry->error.message);
        batch->n_failed++;
    }
    if (batch->output.path) return output_file_append(&batch->output, &entry->answer, err);
    return print_line(&entry->answer, err);
}

static void on_step(void *user) {
    struct batch *batch = user;
    meter_show(&batch->meter, idem_engine_statistics(batch->speaker->engine).n_generated);
}

static idem_status answer_all(struct batch *batch, idem_error *err) {
    static const struct queue_handlers HANDLERS = {
        .start = start, .finish = finish, .deliver = deliver, .on_step = on_step};
    const struct options *options = batch->speaker->options;
    if (options->output) TRY(output_file_open(&batch->output, options->output, err));
    batch->meter = meter_start(records_count(options->batch));
    TRY(queue_run(batch->speaker->engine, &HANDLERS, batch, err));
    size_t n_lines = batch->records->n_taken;
    if (n_lines == 0)
        return FAIL(err, IDEM_ERR_ARGUMENT, "%s: nothing to answer: it is empty",
                    batch->records->input->name);
    if (options->output) TRY(output_file_end(&batch->output, err));
    if (batch->output.n_kept) notice("kept %zu lines of %s", batch->output.n_kept, options->output);
    meter_end(&batch->meter, "generated", idem_engine_statistics(batch->speaker->engine).n_generated);
    notice_saturation(batch->n_saturated);
    return batch->n_failed ? FAIL(err, IDEM_ERR_FORMAT, "%zu of %zu lines failed", batch->n_failed, n_lines)
                           : IDEM_OK;
}

int batch_run(const struct speaker *speaker, struct records *records) {
    struct batch batch = {.speaker = speaker, .records = records};
    idem_error err;
    int code = exit_status(answer_all(&batch, &err), &err);
    output_file_close(&batch.output);
    buffer_free(&batch.ids);
    return code;
}
