#include "server/generate/sampling.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "server/generate/prompt_logprobs.h"

/* The settings of a sampler, such as `mirostat_tau`, do nothing without the field that turns it on. */
/* clang-format off */
static const struct unsupported_field UNSUPPORTED[] = {
    {"best_of", "[1]"}, {"moderation", NULL},
    /* vLLM's */
    {"allowed_token_ids", NULL}, {"bad_words", NULL}, {"include_stop_str_in_output", NULL},
    {"truncate_prompt_tokens", NULL}, {"use_beam_search", NULL}, {"prompt_embeds", NULL},
    {"return_tokens_as_token_ids", NULL}, {"logprob_token_ids", NULL}, {"logits_processors", NULL},
    {"repetition_detection", NULL}, {"watermarking", NULL}, {"vllm_xargs", NULL}, {"structural_tag", NULL},
    {"guided_whitespace_pattern", NULL}, {"return_prompt_text", NULL},
    /* llama.cpp's */
    {"typical_p", "[1]"}, {"tfs_z", "[1]"}, {"top_n_sigma", "[-1]"}, {"adaptive_target", "[-1]"},
    {"min_keep", "[1]"}, {"mirostat", NULL}, {"mirostat_mode", NULL}, {"dry_multiplier", NULL},
    {"xtc_probability", NULL}, {"dynatemp_range", NULL}, {"lora", NULL}, {"n_indent", NULL},
    {"t_max_predict_ms", "[-1]"}, {"n_probs", NULL}, {"post_sampling_probs", NULL}, {"response_fields", NULL},
    {"grammar_lazy", NULL}, {"grammar_triggers", NULL}, {"generation_prompt", NULL},
    {"reasoning_format", "[\"auto\", \"deepseek\"]"}, {"reasoning_budget_message", NULL},
    {"reasoning_budget_start_tag", "[\"<think>\"]"}, {"reasoning_budget_end_tag", "[\"</think>\"]"},
    {"reasoning_budget_end_tags", "[[\"</think>\"]]"},
    /* Its default order asks for no more than leaving the field out. */
    {"samplers", "[\"edskypmxt\", [\"penalties\", \"dry\", \"top_n_sigma\", \"top_k\", \"typ_p\", \"top_p\", "
                 "\"min_p\", \"xtc\", \"temperature\"]]"},
    /* Those of other servers */
    {"top_a", NULL}, {"regex", NULL}, {"ebnf", NULL}, {"lora_path", NULL},
};
/* clang-format on */

/* ---- Length and sampling ---- */

idem_status settings_read_max_tokens(struct generation *generation, const struct fields *body,
                                     const char *key) {
    int64_t max_tokens = generation->request.max_tokens;
    TRY(field_int(body, key, -1, INT64_MAX, &max_tokens));
    TRY(field_int(body, "n_predict", -1, INT64_MAX, &max_tokens));
    generation->request.max_tokens = max_tokens < 0 ? INT32_MAX : (int32_t)MIN(max_tokens, INT32_MAX);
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

static idem_status read_stop_tokens(const struct fields *body, int32_t n_vocab, idem_request *request) {
    int64_t min_tokens = 0;
    TRY(field_int(body, "min_tokens", 0, INT32_MAX, &min_tokens));
    request->min_tokens = (int32_t)min_tokens;
    size_t n_ids;
    TRY(field_list(body, "stop_token_ids", &n_ids));
    if (n_ids == 0) return IDEM_OK;
    if (n_ids > MAX_STOPS)
        return FAIL(body->err, IDEM_ERR_ARGUMENT, "'stop_token_ids' must have at most %d ids", MAX_STOPS);
    int32_t *ids = NULL;
    idem_status status =
        read_token_ids(field_get(body, "stop_token_ids"), "stop_token_ids", n_vocab, &ids, body->err);
    request->stop_token_ids = ids;
    request->n_stop_token_ids = n_ids;
    return status;
}

/* llama.cpp's false bans the token. */
static idem_status add_bias(const char *key, const json_t *value, int32_t n_vocab, idem_request *request,
                            idem_error *err) {
    long long id = strtoll(key, NULL, 10);
    char spelled[24];
    snprintf(spelled, sizeof spelled, "%lld", id);
    if (strcmp(spelled, key) != 0 || id < 0 || id >= n_vocab)
        return FAIL(err, IDEM_ERR_ARGUMENT,
                    "the keys of 'logit_bias' must be token ids from 0 to %d, not '%.40s'", n_vocab - 1, key);
    double bias = json_is_false(value) ? -100 : json_number_value(value);
    if ((!json_is_false(value) && !json_is_number(value)) || bias < -100 || bias > 100)
        return FAIL(err, IDEM_ERR_ARGUMENT, "'logit_bias.%s' must be a number from -100 to 100", key);
    ((idem_bias *)request->logit_bias)[request->n_logit_bias++] = (idem_bias){(int32_t)id, (float)bias};
    return IDEM_OK;
}

/* An object, or as llama.cpp has it too, a list of pairs. */
static idem_status read_biases(const struct fields *body, int32_t n_vocab, idem_request *request) {
    json_t *given = field_get(body, "logit_bias"), *value;
    if (given && !json_is_object(given) && !json_is_array(given))
        return field_refuse(body, "logit_bias", "an object");
    size_t n_biases = json_object_size(given) + json_array_size(given);
    if (n_biases == 0) return IDEM_OK;
    if (n_biases > MAX_BIASES)
        return FAIL(body->err, IDEM_ERR_ARGUMENT, "'logit_bias' must have at most %d entries", MAX_BIASES);
    request->logit_bias = calloc(n_biases, sizeof *request->logit_bias);
    if (!request->logit_bias) return FAIL_NO_MEMORY(body->err, "'logit_bias'");
    const char *key;
    json_object_foreach(given, key, value) TRY(add_bias(key, value, n_vocab, request, body->err));
    for (size_t i = 0; i < json_array_size(given); i++) {
        const json_t *pair = json_array_get(given, i);
        if (json_array_size(pair) != 2 || !json_is_integer(json_array_get(pair, 0)))
            return field_refuse(body, "logit_bias",
                                "an object, or a list of pairs of a token id and its bias");
        char id[24];
        snprintf(id, sizeof id, "%lld", (long long)json_integer_value(json_array_get(pair, 0)));
        TRY(add_bias(id, json_array_get(pair, 1), n_vocab, request, body->err));
    }
    return IDEM_OK;
}

/* llama.cpp's penalties look back over `repeat_last_n` tokens. Here they look over all, or over none. */
static idem_status read_penalties(const struct fields *body, idem_request *request) {
    int64_t window = -1;
    TRY(field_float(body, "repeat_penalty", 0.01, 100, &request->repetition_penalty));
    TRY(field_float(body, "repetition_penalty", 0.01, 100, &request->repetition_penalty));
    TRY(field_float(body, "presence_penalty", -2, 2, &request->presence_penalty));
    TRY(field_float(body, "frequency_penalty", -2, 2, &request->frequency_penalty));
    TRY(field_int(body, "repeat_last_n", -1, INT32_MAX, &window));
    if (window == 0) {
        request->repetition_penalty = 1;
        request->presence_penalty = request->frequency_penalty = 0;
    }
    bool penalizes =
        request->repetition_penalty != 1 || request->presence_penalty != 0 || request->frequency_penalty != 0;
    if (window > 0 && penalizes)
        return field_refuse(body, "repeat_last_n", "-1 or left out: a penalty looks at every token");
    return IDEM_OK;
}

static idem_status read_sampling(const struct fields *body, idem_request *request) {
    int64_t top_k = request->top_k, seed = -1;
    TRY(field_float(body, "temperature", 0, 1000, &request->temperature));
    TRY(field_float(body, "top_p", 0, 1, &request->top_p));
    /* To the library a top_p of 0 is "not set". Here it is the limit of small values: the best token. */
    if (field_get(body, "top_p") && request->top_p == 0) request->temperature = 0;
    TRY(field_int(body, "top_k", -1, INT32_MAX, &top_k));
    request->top_k = (int32_t)MAX(top_k, 0);
    TRY(field_float(body, "min_p", 0, 1, &request->min_p));
    TRY(field_int(body, "seed", INT64_MIN, INT64_MAX, &seed));
    if (seed != -1) request->seed = (uint64_t)seed;
    return read_penalties(body, request);
}

idem_status settings_read(struct generation *generation, const struct fields *body,
                          bool uses_model_sampling) {
    static const idem_model_info UNCHANGED = {.temperature = 1, .top_p = 1, .repetition_penalty = 1};
    const idem_model_info *info = generation->exchange->service->info;
    const idem_model_info *defaults = uses_model_sampling ? info : &UNCHANGED;
    idem_request *request = &generation->request;
    request->temperature = defaults->temperature;
    request->top_p = defaults->top_p;
    request->top_k = defaults->top_k;
    request->min_p = defaults->min_p;
    request->repetition_penalty = defaults->repetition_penalty;
    request->presence_penalty = defaults->presence_penalty;
    request->frequency_penalty = defaults->frequency_penalty;
    TRY(fields_refuse_unsupported(body, UNSUPPORTED, COUNT_OF(UNSUPPORTED)));
    if (json_is_false(field_get(body, "parse_tool_calls")))
        return field_refuse(body, "parse_tool_calls", "true or left out");
    TRY(read_sampling(body, request));
    TRY(read_biases(body, info->n_vocab, request));
    TRY(field_bool(body, "ignore_eos", &request->ignore_eos));
    TRY(read_stop_tokens(body, info->n_vocab, request));
    TRY(jobs_read_salt(generation->exchange, &request->cache_salt, body->err));
    TRY(prompt_logprobs_read(generation, body));
    return constraints_read(&generation->constraints, body);
}

/* ---- Thinking ---- */
