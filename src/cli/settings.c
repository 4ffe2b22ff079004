#include "cli/settings.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/json/writer.h"
#include "base/wrong_file.h"

/* clang-format off */
const char *const SETTINGS_FIELDS[] = {
    "seed", "choice", "temperature", "top_k", "top_p", "min_p",
    "repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias",
    "max_tokens", "max_completion_tokens", "min_tokens", "ignore_eos", "stop_token_ids",
    "schema", "regex", "thinking_budget", NULL};
/* clang-format on */

/* To the library a top_p of 0 is "not set". Here it is the limit of small values: the best token alone. */
static void set_top_p(idem_request *request, float top_p) {
    request->top_p = top_p == 0 ? 1 : top_p;
    if (top_p == 0) request->temperature = 0;
}

static void set_thinking_budget(idem_grammar_options *rules, int32_t budget) {
    rules->limits_reasoning = budget != UNSET;
    rules->max_reasoning_tokens = budget;
}

struct settings settings_of_options(const struct options *options, const idem_model_info *info) {
    idem_request request = {
        .max_tokens = options->max_tokens == UNSET ? INT32_MAX : options->max_tokens,
        .temperature = options->temperature == UNSET ? info->temperature : (float)options->temperature,
        .top_p = info->top_p == 0 ? 1 : info->top_p,
        .top_k = options->top_k == UNSET ? info->top_k : options->top_k,
        .min_p = options->min_p == UNSET ? info->min_p : (float)options->min_p,
        .repetition_penalty = options->repetition_penalty == UNSET ? info->repetition_penalty
                                                                   : (float)options->repetition_penalty,
        .presence_penalty = info->presence_penalty,
        .frequency_penalty = info->frequency_penalty,
        .min_tokens = options->min_tokens,
        .stop_token_ids = options->stop_token_ids.values,
        .n_stop_token_ids = (size_t)options->stop_token_ids.count,
        .seed = options->seed.value,
        .ignore_eos = options->ignore_eos,
    };
    if (options->top_p != UNSET) set_top_p(&request, (float)options->top_p);
    idem_grammar_options rules = {.format = options->regex ? IDEM_FORMAT_REGEX : IDEM_FORMAT_TEXT,
                                  .text = options->regex};
    set_thinking_budget(&rules, options->thinking_budget);
    return (struct settings){.request = request, .rules = rules};
}

void settings_free(struct settings *settings) {
    buffer_free(&settings->stop_ids);
    buffer_free(&settings->biases);
    buffer_free(&settings->format);
    images_free(&settings->images);
}

void settings_set_prompt(struct settings *settings, const int32_t *ids, size_t n_ids) {
    settings->request.prompt = ids;
    settings->request.n_prompt = n_ids;
    settings->request.images = images_of(&settings->images);
    settings->request.n_images = count_images(&settings->images);
}

/* ---- From a record ---- */

/* A double holds 53 bits, so a longer seed is read from its digits. As in the server, a negative one counts
 * modulo 2^64, and -1 is none. */
static idem_status read_seed(const struct record *record, uint64_t *seed, idem_error *err) {
    const json_t *field = record_field(record, "seed");
    double number = json_number_value(field);
    if (!field || number == -1) return IDEM_OK;
    bool is_whole = json_is_number(field) && number == floor(number);
    if (is_whole && fabs(number) < 0x1p53) {
        *seed = (uint64_t)(int64_t)number;
        return IDEM_OK;
    }
    struct buffer digits = {0};
    json_copy_member(&digits, record->text, record->json, "seed");
    if (is_whole && !digits.failed) {
        char *end;
        errno = 0;
        *seed = number < 0 ? (uint64_t)strtoll(digits.data, &end, 10) : strtoull(digits.data, &end, 10);
        is_whole = errno == 0 && !*end;
    }
    bool failed = digits.failed;
    buffer_free(&digits);
    if (failed) return FAIL_NO_MEMORY(err, "the record");
    return is_whole
               ? IDEM_OK
               : FAIL(err, IDEM_ERR_FORMAT, "\"seed\" must be a whole number of 64 bits, in plain digits");
}

static idem_status read_draw(idem_request *request, const struct record *record, idem_error *err) {
    int32_t choice = 0;
    float top_p = request->top_p;
    TRY(read_seed(record, &request->seed, err));
    TRY(record_read_int(record, "choice", 0, &choice, err));
    request->choice = (uint32_t)choice;
    TRY(record_read_float(record, "temperature", 0, 1000, &request->temperature, err));
    TRY(record_read_int(record, "top_k", -1, &request->top_k, err));
    request->top_k = MAX(request->top_k, 0);
    TRY(record_read_float(record, "top_p", 0, 1, &top_p, err));
    set_top_p(request, top_p);
    TRY(record_read_float(record, "min_p", 0, 1, &request->min_p, err));
    TRY(record_read_float(record, "repetition_penalty", 0.01, 100, &request->repetition_penalty, err));
    TRY(record_read_float(record, "presence_penalty", -2, 2, &request->presence_penalty, err));
    return record_read_float(record, "frequency_penalty", -2, 2, &request->frequency_penalty, err);
}

static idem_status read_biases(struct settings *settings, const struct record *record, idem_error *err) {
    json_t *given = record_field(record, "logit_bias");
    if (!given) return IDEM_OK;
    if (!json_is_object(given)) return FAIL(err, IDEM_ERR_FORMAT, "\"logit_bias\" must be an object");
    for (void *at = json_object_iter(given); at; at = json_object_iter_next(given, at)) {
        const char *key = json_object_iter_key(at);
        const json_t *value = json_object_iter_value(at);
        if (json_is_null(value)) continue;
        if (!*key || key[strspn(key, "0123456789")] || strlen(key) > 9 || !json_is_number(value) ||
            fabs(json_number_value(value)) > 100)
            return FAIL(err, IDEM_ERR_FORMAT,
                        "\"logit_bias\" must map token ids to numbers from -100 to 100; see \"%s\"",
                        excerpt_text(key).text);
        const idem_bias bias = {(int32_t)strtol(key, NULL, 10), (float)json_number_value(value)};
        buffer_append(&settings->biases, &bias, sizeof bias);
    }
    settings->request.logit_bias = (const idem_bias *)settings->biases.data;
    settings->request.n_logit_bias = settings->biases.size / sizeof(idem_bias);
    return settings->biases.failed ? FAIL_NO_MEMORY(err, "the record") : IDEM_OK;
}

static idem_status read_ending(struct settings *settings, const struct record *record,
                               const idem_model *model, idem_error *err) {
    idem_request *request = &settings->request;
    TRY(record_read_int(record, "max_tokens", -1, &request->max_tokens, err));
    TRY(record_read_int(record, "max_completion_tokens", -1, &request->max_tokens, err));
    if (request->max_tokens < 0) request->max_tokens = INT32_MAX;
    TRY(record_read_int(record, "min_tokens", 0, &request->min_tokens, err));
    TRY(record_read_bool(record, "ignore_eos", &request->ignore_eos, err));
    if (!record_field(record, "stop_token_ids")) return IDEM_OK;
    TRY(record_read_ids(record, "stop_token_ids", model, &settings->stop_ids, err));
    request->stop_token_ids = (const int32_t *)settings->stop_ids.data;
    request->n_stop_token_ids = count_ids(&settings->stop_ids);
    return IDEM_OK;
}

static idem_status read_rules(struct settings *settings, const struct record *record, idem_error *err) {
    idem_grammar_options *rules = &settings->rules;
    int32_t budget = rules->limits_reasoning ? rules->max_reasoning_tokens : UNSET;
    TRY(record_read_int(record, "thinking_budget", UNSET, &budget, err));
    set_thinking_budget(rules, budget);
    const json_t *schema = record_field(record, "schema");
    const char *regex = NULL;
    TRY(record_read_string(record, "regex", &regex, err));
    if (!schema && !regex) return IDEM_OK;
    if (schema && regex)
        return FAIL(err, IDEM_ERR_FORMAT, "found both \"schema\" and \"regex\": give one of them");
    if (schema && !json_is_object(schema) && !json_is_boolean(schema))
        return FAIL(err, IDEM_ERR_FORMAT, "\"schema\" must be a JSON Schema, as an object");
    if (schema)
        json_copy_member(&settings->format, record->text, record->json, "schema");
    else
        buffer_append_text(&settings->format, regex);
    rules->format = schema ? IDEM_FORMAT_JSON : IDEM_FORMAT_REGEX;
    rules->text = settings->format.data;
    return settings->format.failed ? FAIL_NO_MEMORY(err, "the record") : IDEM_OK;
}

idem_status settings_update(struct settings *settings, const struct record *record, const idem_model *model,
                            idem_error *err) {
    TRY(read_draw(&settings->request, record, err));
    TRY(read_biases(settings, record, err));
    TRY(read_ending(settings, record, model, err));
    return read_rules(settings, record, err);
}

/* ---- As fields ---- */

/* All of these, since a field that is absent means the model's default. */
static void put_draw(struct buffer *out, const idem_request *request) {
    char seed[24];
    snprintf(seed, sizeof seed, "%" PRIu64, request->seed);
    json_put_json(out, "seed", seed);
    json_put_float(out, "temperature", request->temperature);
    json_put_int(out, "top_k", request->top_k);
    json_put_float(out, "top_p", request->top_p);
    json_put_float(out, "min_p", request->min_p);
    json_put_float(out, "repetition_penalty", request->repetition_penalty);
    json_put_float(out, "presence_penalty", request->presence_penalty);
    json_put_float(out, "frequency_penalty", request->frequency_penalty);
}

static void put_biases(struct buffer *out, const idem_request *request) {
    json_begin(out, "logit_bias", '{');
    for (size_t i = 0; i < request->n_logit_bias; i++) {
        char id[16];
        snprintf(id, sizeof id, "%d", request->logit_bias[i].id);
        json_put_float(out, id, request->logit_bias[i].bias);
    }
    json_end(out, '}');
}

static void put_rules(struct buffer *out, const idem_grammar_options *rules) {
    if (rules->format == IDEM_FORMAT_TEXT && !rules->limits_reasoning) return;
    if (rules->format == IDEM_FORMAT_JSON) {
        json_put_json(out, "schema", "");
        json_copy_compact(out, view_of(rules->text));
    }
    if (rules->format == IDEM_FORMAT_REGEX) json_put_text(out, "regex", rules->text);
    if (rules->limits_reasoning) json_put_int(out, "thinking_budget", rules->max_reasoning_tokens);
    /* Rules follow the reasoning, so they depend on how the reply starts. */
    if (rules->reply.plain) json_put_bool(out, "raw", true);
    if (rules->reply.in_reasoning) json_put_bool(out, "in_reasoning", true);
}

void settings_put(struct buffer *out, const struct settings *settings, const char *fingerprint) {
    const idem_request *request = &settings->request;
    json_put_text(out, "fingerprint", fingerprint);
    put_draw(out, request);
    if (request->choice) json_put_int(out, "choice", request->choice);
    if (request->n_logit_bias) put_biases(out, request);
    if (request->max_tokens < INT32_MAX) json_put_int(out, "max_tokens", request->max_tokens);
    if (request->min_tokens) json_put_int(out, "min_tokens", request->min_tokens);
    if (request->ignore_eos) json_put_bool(out, "ignore_eos", true);
    if (request->n_stop_token_ids)
        json_put_ints(out, "stop_token_ids", request->stop_token_ids, request->n_stop_token_ids);
    put_rules(out, &settings->rules);
    images_put(out, &settings->images);
    json_put_ints(out, "prompt_ids", request->prompt, request->n_prompt);
}

/* ---- Jobs ---- */

idem_status ruled_job_open(struct ruled_job *ruled, idem_engine *engine, idem_grammar_compiler *grammars,
                           idem_request request, const idem_grammar_options *rules, idem_error *err) {
    *ruled = (struct ruled_job){0};
    TRY(idem_grammar_open(grammars, rules, &ruled->grammar, err));
    TRY(idem_matcher_open(ruled->grammar, &request, &ruled->matcher, err));
    return idem_job_open(engine, &request, &ruled->job, err);
}

void ruled_job_close(struct ruled_job *ruled) {
    idem_job_close(ruled->job);
    idem_matcher_close(ruled->matcher);
    idem_grammar_close(ruled->grammar);
    *ruled = (struct ruled_job){0};
}
