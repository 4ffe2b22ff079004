#include "cli/claim.h"

#include <float.h>
#include <math.h>
#include <stdio.h>

#include "base/wrong_file.h"
#include "cli/outcome.h"

/* ---- Reading ---- */

bool claim_reads_field(const char *key) {
    static const char *const FIELDS[] = {"fingerprint",      "prompt_ids", "ids", "logprobs",
                                         "finish_reason",    "text",       "raw", "in_reasoning",
                                         "saturated_tokens", "images",     NULL};
    return is_among(key, FIELDS) || is_among(key, SETTINGS_FIELDS);
}

static idem_status read_logprobs(struct claim *claim, const json_t *list, idem_error *err) {
    if (!json_is_array(list) || json_array_size(list) != count_ids(&claim->ids))
        return FAIL(err, IDEM_ERR_FORMAT,
                    "\"logprobs\" must be an array with a number for each of the %zu \"ids\"",
                    count_ids(&claim->ids));
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *item = json_array_get(list, i);
        if (!json_is_number(item) || fabs(json_number_value(item)) > FLT_MAX)
            return FAIL(err, IDEM_ERR_FORMAT, "logprobs[%zu] is not a number of 32 bits", i);
        float logprob = (float)json_number_value(item);
        buffer_append(&claim->logprobs, &logprob, sizeof logprob);
    }
    return claim->logprobs.failed ? FAIL_NO_MEMORY(err, "the record") : IDEM_OK;
}

static idem_status read_tokens(struct claim *claim, const struct record *record, const idem_model *model,
                               idem_error *err) {
    const char *key;
    if (record_field(record, "error") && !record_field(record, "ids"))
        return FAIL(err, IDEM_ERR_FORMAT, "it holds an error in place of a reply");
    TRY(record_choose(record, (const char *[]){"prompt_ids", NULL}, &key, err));
    TRY(record_read_ids(record, "prompt_ids", model, &claim->prompt, err));
    TRY(record_read_ids(record, "ids", model, &claim->ids, err));
    return read_logprobs(claim, record_field(record, "logprobs"), err);
}

static idem_status read_labels(struct claim *claim, const struct record *record, idem_error *err) {
    static const char *const REASONS[] = {"", "stop", "length", "context", "stop_string", NULL};
    const char *fingerprint = "", *reason = "";
    TRY(record_read_string(record, "fingerprint", &fingerprint, err));
    if (strlen(fingerprint) >= sizeof claim->fingerprint)
        return FAIL(err, IDEM_ERR_FORMAT, "\"fingerprint\" is too long to be one");
    snprintf(claim->fingerprint, sizeof claim->fingerprint, "%s", fingerprint);
    TRY(record_read_string(record, "finish_reason", &reason, err));
    if (!is_among(reason, REASONS))
        return FAIL(err, IDEM_ERR_FORMAT, "\"finish_reason\" must be stop, length, context or stop_string");
    snprintf(claim->finish_reason, sizeof claim->finish_reason, "%s", reason);
    const json_t *text = record_field(record, "text");
    if (text && !json_is_string(text)) return FAIL(err, IDEM_ERR_FORMAT, "\"text\" must be a string");
    if (text) buffer_append(&claim->text, json_string_value(text), json_string_length(text));
    return claim->text.failed ? FAIL_NO_MEMORY(err, "the record") : IDEM_OK;
}

idem_status claim_read(struct claim *claim, struct settings *settings, const struct record *record,
                       const idem_model *model, idem_error *err) {
    TRY(error_pass_on(&record->error, err));
    TRY(read_tokens(claim, record, model, err));
    TRY(read_labels(claim, record, err));
    TRY(settings_update(settings, record, model, err));
    TRY(images_add_field(&settings->images, model, record, err));
    settings_set_prompt(settings, (const int32_t *)claim->prompt.data, count_ids(&claim->prompt));
    TRY(record_read_bool(record, "raw", &settings->rules.reply.plain, err));
    TRY(record_read_bool(record, "in_reasoning", &settings->rules.reply.in_reasoning, err));
    if (settings->request.temperature > 0 && settings->request.top_k != 1 && !record_field(record, "seed"))
        return FAIL(err, IDEM_ERR_FORMAT, "found no \"seed\", and no \"temperature\" of 0");
    return IDEM_OK;
}

void claim_free(struct claim *claim) {
    buffer_free(&claim->prompt);
    buffer_free(&claim->ids);
    buffer_free(&claim->logprobs);
    buffer_free(&claim->text);
}

idem_request claim_request(const struct claim *claim, const struct settings *settings) {
    idem_request request = settings->request;
    request.replay = (const int32_t *)claim->ids.data;
    request.n_replay = count_ids(&claim->ids);
    if (request.n_replay == 0) request.max_tokens = 0;
    return request;
}

/* ---- Fingerprints ---- */

const char *const FINGERPRINT_PARTS[] = {"weights", "text", "numerics", "device", "math", "kv", NULL};
enum { TEXT_PART = 1U << 1 }; /* the logits of a text do not depend on it */

/* Moves past the part and its separator. The device's part has hyphens of its own. */
static struct view take_part(const char **fingerprint, size_t index) {
    const char *separators = FINGERPRINT_PARTS[index + 1] ? "/" : "";
    struct view part = {*fingerprint, strcspn(*fingerprint, index == 0 ? "-/" : separators)};
    *fingerprint += part.size + (part.data[part.size] != '\0');
    return part;
}

static unsigned compare_fingerprints(const char *theirs, const char *ours, struct buffer *description) {
    unsigned parts = 0;
    for (size_t i = 0; FINGERPRINT_PARTS[i]; i++) {
        struct view their_part = take_part(&theirs, i), our_part = take_part(&ours, i);
        if (view_equal(their_part, our_part)) continue;
        buffer_printf(description, "%s%s (%s there, %.*s here)", parts ? ", " : "", FINGERPRINT_PARTS[i],
                      excerpt(their_part.data, their_part.size).text, (int)our_part.size, our_part.data);
        parts |= 1U << i;
    }
    return parts;
}

/* ---- Judging ---- */

static uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static void compare_tokens(const struct claim *claim, const idem_result *replay, struct verdict *verdict) {
    const float *claimed = (const float *)claim->logprobs.data;
    verdict->first_different = verdict->n_tokens = replay->n_tokens - replay->n_prompt;
    for (size_t i = 0, position = replay->n_prompt; i < verdict->n_tokens; i++, position++) {
        bool has_other_draw = replay->drawn[i] != replay->ids[position];
        bool has_other_logprob = bits_of(claimed[i]) != bits_of(replay->logprobs[position]);
        double distance = fabs((double)claimed[i] - replay->logprobs[position]);
        verdict->n_other_draws += has_other_draw;
        verdict->n_other_logprobs += has_other_logprob;
        verdict->max_distance = MAX(verdict->max_distance, distance);
        verdict->mean_distance += distance / (double)verdict->n_tokens;
        if (has_other_draw || has_other_logprob) verdict->first_different = MIN(verdict->first_different, i);
    }
}

static idem_status judge_tokens(const struct claim *claim, const idem_result *replay, struct verdict *verdict,
                                idem_error *err) {
    compare_tokens(claim, replay, verdict);
    size_t i = verdict->first_different, position = replay->n_prompt + i;
    if (i == verdict->n_tokens) return IDEM_OK;
    if (replay->drawn[i] != replay->ids[position])
        return FAIL(err, IDEM_ERR_CHECK, "ids[%zu] is %d, but its seed and settings draw %d", i,
                    replay->ids[position], replay->drawn[i]);
    return FAIL(err, IDEM_ERR_CHECK, "logprobs[%zu], of token %d, is %.9g, but the model gives %.9g", i,
                replay->ids[position], ((const float *)claim->logprobs.data)[i], replay->logprobs[position]);
}

/* A reply that names no reason, or one that its tokens cannot show, may end anywhere. */
static idem_status judge_ending(const struct claim *claim, const struct settings *settings,
                                const idem_result *replay, idem_error *err) {
    size_t n_tokens = replay->n_tokens - replay->n_prompt;
    if (n_tokens < count_ids(&claim->ids))
        return FAIL(err, IDEM_ERR_CHECK, "ids[%zu] comes after %s", n_tokens,
                    replay->finish == IDEM_FINISH_STOP ? "a stop token" : "max_tokens");
    const char *reason = outcome_finish_reason(replay, settings->request.max_tokens);
    if (is_among(claim->finish_reason, (const char *[]){"", "stop_string", reason, NULL})) return IDEM_OK;
    if (strcmp(reason, "context") == 0)
        return FAIL(err, IDEM_ERR_CHECK,
                    "ids[%zu] is missing: the reply has no stop token, and is short of max_tokens", n_tokens);
    return FAIL(err, IDEM_ERR_CHECK, "its finish_reason is %s, but its tokens give %s", claim->finish_reason,
                reason);
}

static idem_status judge_text(const struct claim *claim, const idem_model *model, const idem_result *replay,
                              idem_error *err) {
    if (!claim->text.data) return IDEM_OK;
    struct buffer text = {0};
    idem_status status = outcome_decode(model, replay, &text, err);
    size_t n_equal = 0;
    while (n_equal < MIN(text.size, claim->text.size) && text.data[n_equal] == claim->text.data[n_equal])
        n_equal++;
    bool is_whole = n_equal == text.size || strcmp(claim->finish_reason, "stop_string") == 0;
    buffer_free(&text);
    if (status != IDEM_OK || (is_whole && n_equal == claim->text.size)) return status;
    return FAIL(err, IDEM_ERR_CHECK, "its text is not that of its ids, from byte %zu on", n_equal);
}

static idem_status judge_reply(const struct claim *claim, const struct settings *settings,
                               const idem_model *model, const idem_result *replay, struct verdict *verdict,
                               idem_error *err) {
    TRY(judge_tokens(claim, replay, verdict, err));
    TRY(judge_ending(claim, settings, replay, err));
    return judge_text(claim, model, replay, err);
}

idem_status claim_judge(const struct claim *claim, const struct settings *settings, const idem_model *model,
                        const char *fingerprint, const idem_result *replay, struct verdict *verdict,
                        idem_error *err) {
    *verdict = (struct verdict){0};
    struct buffer parts = {0};
    if (*claim->fingerprint)
        verdict->other_parts = compare_fingerprints(claim->fingerprint, fingerprint, &parts);
    idem_error cause = {.message = "all its bits are equal"};
    idem_status status = judge_reply(claim, settings, model, replay, verdict, &cause);
    if (verdict->other_parts & ~(unsigned)TEXT_PART || (verdict->other_parts && status != IDEM_OK))
        status =
            FAIL(err, IDEM_ERR_CHECK,
                 "%s; its fingerprint differs in %s; of %zu tokens, %zu would be drawn otherwise, and the "
                 "logprobs are apart by %.3g on average and %.3g at most",
                 cause.message, parts.failed ? "some part" : parts.data, verdict->n_tokens,
                 verdict->n_other_draws, verdict->mean_distance, verdict->max_distance);
    else
        error_pass_on(&cause, err);
    buffer_free(&parts);
    return status;
}
