#include "server/generate/sampling.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* clang-format off */
static const struct unsupported_field UNSUPPORTED[] = {
    {"response_format", "[{\"type\": \"text\"}]"}, {"best_of", "[1]"},
    /* vLLM's and llama.cpp's */
    {"repetition_penalty", "[1]"}, {"repeat_penalty", "[1]"}, {"typical_p", "[1]"}, {"min_p", NULL},
    {"min_tokens", NULL}, {"stop_token_ids", NULL}, {"allowed_token_ids", NULL}, {"bad_words", NULL},
    {"include_stop_str_in_output", NULL}, {"truncate_prompt_tokens", NULL},
    {"use_beam_search", NULL}, {"prompt_logprobs", NULL}, {"prompt_embeds", NULL},
    {"return_tokens_as_token_ids", NULL}, {"structured_outputs", NULL}, {"guided_json", NULL},
    {"guided_regex", NULL}, {"guided_choice", NULL}, {"guided_grammar", NULL}, {"grammar", NULL},
    {"json_schema", NULL},
};
/* clang-format on */

/* ---- Length and sampling ---- */

idem_status settings_read_max_tokens(struct generation *generation, const struct fields *body,
                                     const char *key) {
    int64_t max_tokens = generation->request.max_tokens;
    TRY(field_int(body, key, 0, INT64_MAX, &max_tokens));
    generation->request.max_tokens = (int32_t)MIN(max_tokens, INT32_MAX);
    return IDEM_OK;
}

idem_status settings_read_stops(struct generation *generation, const struct fields *body, const char *key) {
    struct transcript_rules *rules = &generation->rules;
    const json_t *stop = field_get(body, key);
    size_t n_stops = json_is_array(stop) ? json_array_size(stop) : stop != NULL;
    for (size_t i = 0; i < n_stops; i++) {
        const json_t *text = json_is_array(stop) ? json_array_get(stop, i) : stop;
        if (n_stops > MAX_STOPS || json_string_length(text) == 0 || json_string_length(text) > MAX_STOP_BYTES)
            return FAIL(body->err, IDEM_ERR_ARGUMENT,
                        "'%s' must be a string of 1 to %d bytes, or a list of at most %d", key,
                        MAX_STOP_BYTES, MAX_STOPS);
        rules->stops[rules->n_stops++] = (struct view){json_string_value(text), json_string_length(text)};
    }
    return IDEM_OK;
}

static idem_status read_biases(const struct fields *body, int32_t n_vocab, idem_request *request) {
    struct fields given = {NULL, "logit_bias.", body->err};
    TRY(field_object(body, "logit_bias", &given.object));
    size_t n_biases = json_object_size(given.object);
    if (n_biases == 0) return IDEM_OK;
    if (n_biases > MAX_BIASES)
        return FAIL(body->err, IDEM_ERR_ARGUMENT, "'logit_bias' must have at most %d entries", MAX_BIASES);
    idem_bias *biases = calloc(n_biases, sizeof *biases);
    request->logit_bias = biases;
    if (!biases) return FAIL_NO_MEMORY(body->err, "'logit_bias'");
    for (void *at = json_object_iter(given.object); at; at = json_object_iter_next(given.object, at)) {
        const char *key = json_object_iter_key(at);
        long long id = strtoll(key, NULL, 10);
        char spelled[24];
        snprintf(spelled, sizeof spelled, "%lld", id);
        if (strcmp(spelled, key) != 0 || id < 0 || id >= n_vocab)
            return FAIL(body->err, IDEM_ERR_ARGUMENT,
                        "the keys of 'logit_bias' must be token ids from 0 to %d, not '%.40s'", n_vocab - 1,
                        key);
        idem_bias *bias = &biases[request->n_logit_bias++];
        bias->id = (int32_t)id;
        TRY(field_float(&given, key, -100, 100, &bias->bias));
    }
    return IDEM_OK;
}

idem_status settings_read(struct generation *generation, const struct fields *body,
                          bool uses_model_sampling) {
    TRY(fields_refuse_unsupported(body, UNSUPPORTED, COUNT_OF(UNSUPPORTED)));
    const idem_model_info *info = generation->exchange->service->info;
    idem_request *request = &generation->request;
    int64_t top_k = uses_model_sampling ? info->top_k : 0;
    request->temperature = uses_model_sampling ? info->temperature : 1;
    request->top_p = uses_model_sampling ? info->top_p : 1;
    TRY(field_float(body, "temperature", 0, 1000, &request->temperature));
    TRY(field_float(body, "top_p", 0, 1, &request->top_p));
    /* To the library a top_p of 0 is "not set". Here it is the limit of small values: the best token. */
    if (field_get(body, "top_p") && request->top_p == 0) request->temperature = 0;
    TRY(field_int(body, "top_k", -1, INT32_MAX, &top_k));
    request->top_k = (int32_t)MAX(top_k, 0);
    TRY(field_float(body, "presence_penalty", -2, 2, &request->presence_penalty));
    TRY(field_float(body, "frequency_penalty", -2, 2, &request->frequency_penalty));
    int64_t seed = (int64_t)request->seed;
    TRY(field_int(body, "seed", INT64_MIN, INT64_MAX, &seed));
    request->seed = (uint64_t)seed;
    TRY(jobs_read_salt(generation->exchange, &request->cache_salt, body->err));
    TRY(field_bool(body, "ignore_eos", &request->ignore_eos));
    return read_biases(body, info->n_vocab, request);
}

/* ---- Thinking ---- */

/* The protocols' names for an effort, and the nearest of Qwen3.8's; NULL is no thinking. */
static const struct {
    const char *name, *effort;
} EFFORTS[] = {{"none", NULL},    {"minimal", "low"}, {"low", "low"},  {"medium", "medium"},
               {"high", "xhigh"}, {"xhigh", "xhigh"}, {"max", "xhigh"}};

idem_status settings_read_effort(const struct fields *fields, const char *key, idem_chat_options *options) {
    const char *name = NULL;
    TRY(field_text(fields, key, &name));
    if (!name) return IDEM_OK;
    for (size_t i = 0; i < COUNT_OF(EFFORTS); i++) {
        if (strcmp(name, EFFORTS[i].name) != 0) continue;
        options->reasoning_effort = EFFORTS[i].effort;
        options->thinking = EFFORTS[i].effort ? IDEM_ON : IDEM_OFF;
        return IDEM_OK;
    }
    return field_refuse(fields, key, "none, minimal, low, medium, high, xhigh or max");
}

static idem_status read_switch(const struct fields *fields, const char *key, idem_switch *setting) {
    bool on = false;
    TRY(field_bool(fields, key, &on));
    if (field_get(fields, key)) *setting = on ? IDEM_ON : IDEM_OFF;
    return IDEM_OK;
}

idem_status settings_read_template(const struct fields *body, idem_chat_options *options) {
    struct inner_fields template;
    TRY(field_inner(body, "chat_template_kwargs", &template));
    TRY(settings_read_effort(&template.fields, "reasoning_effort", options));
    TRY(read_switch(body, "enable_thinking", &options->thinking));
    TRY(read_switch(&template.fields, "enable_thinking", &options->thinking));
    return read_switch(&template.fields, "preserve_thinking", &options->preserve_thinking);
}
