#include "model/load/sampling.h"

#include <math.h>
#include <stdlib.h>

enum setting { TEMPERATURE, TOP_P, TOP_K, MIN_P, REPETITION, PRESENCE, FREQUENCY, N_SETTINGS };

/* The ranges are those of a request. A top-k of -1 is another spelling of "keep all". */
static const struct {
    const char *json_key, *gguf_key;
    double low, high;
} SETTINGS[N_SETTINGS] = {
    [TEMPERATURE] = {"temperature", "general.sampling.temp", 0, 1000},
    [TOP_P] = {"top_p", "general.sampling.top_p", 0, 1},
    [TOP_K] = {"top_k", "general.sampling.top_k", -1, INT32_MAX},
    [MIN_P] = {"min_p", "general.sampling.min_p", 0, 1},
    [REPETITION] = {"repetition_penalty", "general.sampling.penalty_repeat", 0.01, 100},
    [PRESENCE] = {"presence_penalty", NULL, -2, 2},
    [FREQUENCY] = {"frequency_penalty", NULL, -2, 2},
};

/* Ways of choosing tokens that idem lacks, each with the number that turns it off. Null, false and an empty
 * list or object turn any of them off. */
struct absent_sampler {
    const char *key;
    double off;
};

static const struct absent_sampler ABSENT_IN_JSON[] = {
    {"typical_p", 1},
    {"top_h", 0},
    {"epsilon_cutoff", 0},
    {"eta_cutoff", 0},
    {"num_beams", 1},
    {"penalty_alpha", 0},
    {"guidance_scale", 1},
    {"encoder_repetition_penalty", 1},
    {"no_repeat_ngram_size", 0},
    {"encoder_no_repeat_ngram_size", 0},
    {"min_length", 0},
    {"min_new_tokens", 0},
    {"mirostat", 0},
    {"xtc_probability", 0},
    {"token_healing", NAN},
    {"dola_layers", NAN},
    {"bad_words_ids", NAN},
    {"force_words_ids", NAN},
    {"suppress_tokens", NAN},
    {"begin_suppress_tokens", NAN},
    {"sequence_bias", NAN},
    {"forced_bos_token_id", NAN},
    {"forced_eos_token_id", NAN},
    {"exponential_decay_length_penalty", NAN},
    {"watermarking_config", NAN},
    {"stop_strings", NAN},
};

static const struct absent_sampler ABSENT_IN_GGUF[] = {{"general.sampling.mirostat", 0},
                                                       {"general.sampling.xtc_probability", 0}};

static idem_status set_setting(idem_model_info *info, enum setting setting, double value, const char *path,
                               const char *key, idem_error *err) {
    if (!(value >= SETTINGS[setting].low && value <= SETTINGS[setting].high))
        return FAIL(err, IDEM_ERR_FORMAT, "%s: '%s' is %g; it must be from %.10g to %.10g", path, key, value,
                    SETTINGS[setting].low, SETTINGS[setting].high);
    switch (setting) {
    case TEMPERATURE: info->temperature = (float)value; break;
    case TOP_P: info->top_p = (float)value; break;
    case TOP_K: info->top_k = (int32_t)MAX(value, 0); break;
    case MIN_P: info->min_p = (float)value; break;
    case REPETITION: info->repetition_penalty = (float)value; break;
    case PRESENCE: info->presence_penalty = (float)value; break;
    default: info->frequency_penalty = (float)value;
    }
    return IDEM_OK;
}

static idem_status refuse_sampler(const char *path, const char *key, idem_error *err) {
    return FAIL(err, IDEM_ERR_UNSUPPORTED,
                "%s: '%s' asks for a way of choosing tokens that idem lacks; remove it to run without", path,
                key);
}

/* ---- generation_config.json ---- */

static bool is_off(const json_t *value, double off) {
    if (json_is_number(value)) return json_number_value(value) == off;
    if (json_is_array(value)) return json_array_size(value) == 0;
    if (json_is_object(value)) return json_object_size(value) == 0;
    return !value || json_is_null(value) || json_is_false(value);
}

static idem_status read_stop_ids(const json_t *ids, const char *path, idem_model *model, idem_error *err) {
    if (!ids || json_is_null(ids)) return IDEM_OK;
    size_t n_ids = json_is_array(ids) ? json_array_size(ids) : 1;
    model->n_stop_ids = 0;
    for (size_t i = 0; i < n_ids; i++) {
        int64_t id;
        if (n_ids > MAX_STOP_IDS ||
            !json_whole_number(json_is_array(ids) ? json_array_get(ids, i) : ids, INT32_MIN, INT32_MAX, &id))
            return FAIL(err, IDEM_ERR_FORMAT, "%s: 'eos_token_id' must be an id or a list of at most %d",
                        path, MAX_STOP_IDS);
        model->stop_ids[model->n_stop_ids++] = (int32_t)id;
    }
    return IDEM_OK;
}

idem_status sampling_from_json(const json_t *fields, const char *path, idem_model *model, idem_error *err) {
    for (size_t i = 0; i < COUNT_OF(ABSENT_IN_JSON); i++)
        if (!is_off(json_object_get(fields, ABSENT_IN_JSON[i].key), ABSENT_IN_JSON[i].off))
            return refuse_sampler(path, ABSENT_IN_JSON[i].key, err);
    for (enum setting setting = 0; setting < N_SETTINGS; setting++) {
        const char *key = SETTINGS[setting].json_key;
        const json_t *value = json_object_get(fields, key);
        if (!value || json_is_null(value)) continue;
        if (!json_is_number(value)) return FAIL(err, IDEM_ERR_FORMAT, "%s: '%s' must be a number", path, key);
        TRY(set_setting(&model->info, setting, json_number_value(value), path, key, err));
    }
    const json_t *samples = json_object_get(fields, "do_sample");
    if (samples && !json_is_null(samples) && !json_is_boolean(samples))
        return FAIL(err, IDEM_ERR_FORMAT, "%s: 'do_sample' must be true or false", path);
    if (json_is_false(samples)) model->info.temperature = 0;
    return read_stop_ids(json_object_get(fields, "eos_token_id"), path, model, err);
}

/* ---- GGUF ---- */

static idem_status refuse_gguf_samplers(const struct gguf *gguf, idem_error *err) {
    static const char SUPPRESSED[] = "tokenizer.ggml.suppress_tokens";
    for (size_t i = 0; i < COUNT_OF(ABSENT_IN_GGUF); i++) {
        double value = ABSENT_IN_GGUF[i].off;
        TRY(gguf_get_float(gguf, ABSENT_IN_GGUF[i].key, &value, err));
        if (value != ABSENT_IN_GGUF[i].off)
            return refuse_sampler(gguf_path(gguf), ABSENT_IN_GGUF[i].key, err);
    }
    int64_t *ids;
    size_t n_ids;
    TRY(gguf_get_ints(gguf, SUPPRESSED, &ids, &n_ids, err));
    free(ids);
    return n_ids ? refuse_sampler(gguf_path(gguf), SUPPRESSED, err) : IDEM_OK;
}

/* The repetition penalty of idem counts the whole sequence, which is a window of -1. One of 0 turns it off.
 */
static idem_status read_penalty_window(const struct gguf *gguf, idem_model_info *info, idem_error *err) {
    static const char KEY[] = "general.sampling.penalty_last_n";
    int64_t n_tokens = -1;
    TRY(gguf_get_int(gguf, KEY, &n_tokens, err));
    if (n_tokens == 0) info->repetition_penalty = 1;
    return n_tokens > 0 && info->repetition_penalty != 1 ? refuse_sampler(gguf_path(gguf), KEY, err)
                                                         : IDEM_OK;
}

static idem_status read_turn_ends(const struct gguf *gguf, idem_model *model, idem_error *err) {
    static const char *const KEYS[] = {"tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id",
                                       "tokenizer.ggml.eom_token_id"};
    for (size_t i = 0; i < COUNT_OF(KEYS); i++) {
        int64_t id = -1;
        TRY(gguf_get_int(gguf, KEYS[i], &id, err));
        if (id >= 0 && id < model->config.n_vocab) model->stop_ids[model->n_stop_ids++] = (int32_t)id;
    }
    return IDEM_OK;
}

idem_status sampling_from_gguf(const struct gguf *gguf, idem_model *model, idem_error *err) {
    TRY(refuse_gguf_samplers(gguf, err));
    for (enum setting setting = 0; setting < N_SETTINGS; setting++) {
        const char *key = SETTINGS[setting].gguf_key;
        if (!key || !gguf_has(gguf, key)) continue;
        double value = 0;
        TRY(gguf_get_float(gguf, key, &value, err));
        TRY(set_setting(&model->info, setting, value, gguf_path(gguf), key, err));
    }
    TRY(read_penalty_window(gguf, &model->info, err));
    return read_turn_ends(gguf, model, err);
}
