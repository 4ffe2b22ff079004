/* Reads adapter_config.json and adapter_model.safetensors as PEFT does. */
#include "model/load/lora.h"

#include "base/buffer.h"
#include "formats/diagnose.h"
#include "formats/json_file.h"
#include "formats/safetensors.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

enum { MAX_RANK = 4096, MODULE_BYTES = 96, NAME_BYTES = MODULE_BYTES + 32 };

struct adapter {
    char *config_path, *weights_path;
    json_t *config;
    struct tensor_set stored;
};

/* With one of these set, a weight is no longer W + scale * B * A. */
static const struct {
    const char *key, *feature;
} VARIANTS[] = {
    {"use_dora", "DoRA"},
    {"use_qalora", "QA-LoRA"},
    {"use_bdlora", "block-diagonal LoRA"},
    {"alora_invocation_tokens", "activated LoRA"},
    {"arrow_config", "Arrow routing"},
    {"kasa_config", "KaSA"},
    {"lora_bias", "a bias"},
    {"layer_replication", "repeated layers"},
    {"target_parameters", "LoRA on bare parameters"},
    {"trainable_token_indices", "trained token embeddings"},
};

/* The others (PiSSA, OLoRA, CorDA, LoftQ and more) also change the weights that the adapter is added to. */
static const char *const PLAIN_INITIALIZATIONS[] = {"gaussian", "eva", "orthogonal"};

/* A module's name depends on what was wrapped: the causal model, its multimodal form, or either's backbone.
 */
static const char *const MODULE_PREFIXES[] = {"model.", "model.language_model.", "", "language_model."};

/* ---- The configuration ---- */

static bool is_set(const json_t *value) {
    return json_is_true(value) || json_array_size(value) || json_object_size(value);
}

static idem_status refuse_variants(const struct adapter *adapter, idem_error *err) {
    const char *type = json_string_value(json_object_get(adapter->config, "peft_type"));
    if (!type || strcmp(type, "LORA") != 0)
        return FAIL(err, IDEM_ERR_UNSUPPORTED, "%s: 'peft_type' is %s; only LORA can be merged",
                    adapter->config_path, type ? excerpt_text(type).text : "missing");
    for (size_t i = 0; i < COUNT_OF(VARIANTS); i++)
        if (is_set(json_object_get(adapter->config, VARIANTS[i].key)))
            return FAIL(err, IDEM_ERR_UNSUPPORTED,
                        "%s: '%s' asks for %s, which is not supported; merge the adapter with PEFT",
                        adapter->config_path, VARIANTS[i].key, VARIANTS[i].feature);
    const char *method = json_string_value(json_object_get(adapter->config, "init_lora_weights"));
    bool plain = !method;
    for (size_t i = 0; i < COUNT_OF(PLAIN_INITIALIZATIONS) && !plain; i++)
        plain = strcmp(method, PLAIN_INITIALIZATIONS[i]) == 0;
    if (plain) return IDEM_OK;
    return FAIL(err, IDEM_ERR_UNSUPPORTED,
                "%s: 'init_lora_weights' is '%s', which may have changed the base weights too; merge the "
                "adapter with PEFT, or convert it to plain LoRA",
                adapter->config_path, excerpt_text(method).text);
}

/* A pattern is a regular expression for the end of a module's name, from a dot or from its start. */
static idem_status match_pattern(const struct adapter *adapter, const char *pattern, const char *module,
                                 bool *matches, idem_error *err) {
    struct buffer whole = {0};
    buffer_printf(&whole, "(.*\\.)?(%s)$", pattern);
    int code = 0;
    PCRE2_SIZE offset;
    pcre2_code *compiled = whole.failed ? NULL
                                        : pcre2_compile((PCRE2_SPTR)whole.data, whole.size, PCRE2_ANCHORED,
                                                        &code, &offset, NULL);
    pcre2_match_data *match = compiled ? pcre2_match_data_create(1, NULL) : NULL;
    if (match) code = pcre2_match(compiled, (PCRE2_SPTR)module, strlen(module), 0, 0, match, NULL);
    *matches = code >= 0;
    bool ran = match && (code >= 0 || code == PCRE2_ERROR_NOMATCH);
    pcre2_match_data_free(match);
    pcre2_code_free(compiled);
    buffer_free(&whole);
    if (ran) return IDEM_OK;
    return FAIL(err, IDEM_ERR_FORMAT, "%s: the pattern '%s' is not a regular expression that can be run",
                adapter->config_path, excerpt_text(pattern).text);
}

/* The value of the first pattern that matches the module, or else the adapter's own. */
static idem_status find_setting(const struct adapter *adapter, const char *key, const char *patterns_key,
                                const char *module, double *number, idem_error *err) {
    json_t *value = json_object_get(adapter->config, key);
    json_t *patterns = json_object_get(adapter->config, patterns_key);
    if (patterns && !json_is_object(patterns) && !json_is_null(patterns))
        return FAIL(err, IDEM_ERR_FORMAT, "%s: '%s' must be an object", adapter->config_path, patterns_key);
    bool matches = false;
    for (void *at = json_object_iter(patterns); at && !matches; at = json_object_iter_next(patterns, at)) {
        TRY(match_pattern(adapter, json_object_iter_key(at), module, &matches, err));
        if (matches) value = json_object_iter_value(at);
    }
    *number = json_number_value(value);
    if (json_is_number(value)) return IDEM_OK;
    return FAIL(err, IDEM_ERR_FORMAT, "%s: '%s' must give a number for %s", adapter->config_path,
                matches ? patterns_key : key, module);
}

static idem_status find_scale(const struct adapter *adapter, const char *module, int *rank, float *scale,
                              idem_error *err) {
    double r, alpha;
    TRY(find_setting(adapter, "r", "rank_pattern", module, &r, err));
    TRY(find_setting(adapter, "lora_alpha", "alpha_pattern", module, &alpha, err));
    if (!(r >= 1 && r <= MAX_RANK) || r != floor(r))
        return FAIL(err, IDEM_ERR_FORMAT, "%s: the rank of %s is %g; it must be a whole number from 1 to %d",
                    adapter->config_path, module, r, MAX_RANK);
    const json_t *stabilized = json_object_get(adapter->config, "use_rslora");
    if (stabilized && !json_is_boolean(stabilized) && !json_is_null(stabilized))
        return FAIL(err, IDEM_ERR_FORMAT, "%s: 'use_rslora' must be true or false", adapter->config_path);
    *rank = (int)r;
    *scale = (float)(alpha / (json_is_true(stabilized) ? sqrt(r) : r));
    return IDEM_OK;
}

/* ---- The tensors ---- */

static struct stored_tensor *find_factor(const struct adapter *adapter, const char *module, char letter) {
    char name[NAME_BYTES];
    snprintf(name, sizeof name, "base_model.model.%s.lora_%c.weight", module, letter);
    return tensor_set_find(&adapter->stored, name);
}

static idem_status take_factor(struct stored_tensor *stored, int n_rows, int n_cols, struct tensor *out,
                               idem_error *err) {
    if (!stored->data)
        return FAIL(err, IDEM_ERR_UNSUPPORTED, "%s: tensor '%s' has type %s; save it as F32, F16 or BF16",
                    stored->path, stored->name, stored->type_name);
    if (stored->n_dims != 2 || stored->dims[0] != (uint64_t)n_rows || stored->dims[1] != (uint64_t)n_cols)
        return FAIL(err, IDEM_ERR_FORMAT,
                    "%s: tensor '%s' does not have the shape [%d, %d] that the model and the rank call for; "
                    "is the adapter for another model?",
                    stored->path, stored->name, n_rows, n_cols);
    stored->taken = true;
    *out = (struct tensor){.type = stored->type, .n_rows = n_rows, .n_cols = n_cols, .data = stored->data};
    return IDEM_OK;
}

static void name_module(const char *prefix, struct weight weight, char module[MODULE_BYTES]) {
    const char *name = role_name(weight.role);
    int length = (int)(strlen(name) - strlen(".weight"));
    if (weight.layer < 0)
        snprintf(module, MODULE_BYTES, "%s%.*s", weight.role == ROLE_HEAD ? "" : prefix, length, name);
    else
        snprintf(module, MODULE_BYTES, "%slayers.%d.%.*s", prefix, weight.layer, length, name);
}

idem_status adapter_find(struct adapter *adapter, struct weight weight, struct lora_update *update,
                         idem_error *err) {
    *update = (struct lora_update){0};
    if (weight.role == ROLE_EMBEDDING || !role_name(weight.role)) return IDEM_OK;
    char module[MODULE_BYTES];
    struct stored_tensor *a = NULL, *b = NULL;
    for (size_t i = 0; i < COUNT_OF(MODULE_PREFIXES) && !a && !b; i++) {
        name_module(MODULE_PREFIXES[i], weight, module);
        a = find_factor(adapter, module, 'A');
        b = find_factor(adapter, module, 'B');
    }
    if (!a && !b) return IDEM_OK;
    if (!a || !b)
        return FAIL(err, IDEM_ERR_FORMAT, "%s: tensor '%s' has no lora_%c to go with it",
                    adapter->weights_path, (a ? a : b)->name, a ? 'B' : 'A');
    int rank;
    TRY(find_scale(adapter, module, &rank, &update->scale, err));
    TRY(take_factor(a, rank, weight.n_cols, &update->a, err));
    TRY(take_factor(b, weight.n_rows, rank, &update->b, err));
    update->stored = a;
    return IDEM_OK;
}

static const char *explain_leftover(const char *name) {
    if (strstr(name, "embed_tokens")) return "the embedding cannot be adapted; merge the adapter with PEFT";
    if (strstr(name, ".experts.")) return "routed experts cannot be adapted; merge the adapter with PEFT";
    if (strstr(name, "index_qk_proj") || strstr(name, "ngram_embedding"))
        return "the indexer and the n-gram table cannot be adapted; merge the adapter with PEFT";
    if (!strstr(name, ".lora_"))
        return "it replaces a whole weight (modules_to_save, or saved embeddings); merge the adapter with "
               "PEFT";
    if (strstr(name, "lm_head"))
        return "the output head is tied to the embedding; merge the adapter with PEFT";
    return "the model has no such matrix; is the adapter for another model?";
}

idem_status adapter_refuse_leftovers(const struct adapter *adapter, idem_error *err) {
    for (size_t i = 0; i < adapter->stored.n_tensors; i++) {
        const struct stored_tensor *stored = &adapter->stored.tensors[i];
        if (!stored->taken)
            return FAIL(err, IDEM_ERR_UNSUPPORTED, "%s: tensor '%s' matches nothing: %s", stored->path,
                        stored->name, explain_leftover(stored->name));
    }
    return IDEM_OK;
}

/* ---- Opening ---- */

static idem_status read_files(struct adapter *adapter, const char *directory, idem_error *err) {
    adapter->config_path = path_join(directory, "adapter_config.json");
    adapter->weights_path = path_join(directory, "adapter_model.safetensors");
    if (!adapter->config_path || !adapter->weights_path) return FAIL_NO_MEMORY(err, "a path");
    if (!*directory || !path_exists(adapter->config_path))
        return FAIL(err, IDEM_ERR_IO, "'%s' is not a directory that holds an adapter_config.json", directory);
    TRY(json_file_read(adapter->config_path, &adapter->config, err));
    TRY(refuse_variants(adapter, err));
    if (!path_exists(adapter->weights_path))
        return FAIL(err, IDEM_ERR_IO, "%s: no such file (PyTorch .bin files are not read)",
                    adapter->weights_path);
    TRY(safetensors_open_file(adapter->weights_path, &adapter->stored, err));
    if (adapter->stored.n_tensors) return IDEM_OK;
    return FAIL(err, IDEM_ERR_FORMAT, "%s: it holds no tensors; save the adapter again",
                adapter->weights_path);
}

idem_status adapter_open(const char *directory, struct adapter **out, idem_error *err) {
    *out = calloc(1, sizeof **out);
    if (!*out) return FAIL_NO_MEMORY(err, "the adapter");
    idem_status status = read_files(*out, directory, err);
    if (status != IDEM_OK) {
        if (adapter_check_file(*out, err) != IDEM_OK) status = IDEM_ERR_IO;
        adapter_close(*out);
        *out = NULL;
    }
    return status;
}

idem_status adapter_check_file(const struct adapter *adapter, idem_error *err) {
    return tensor_set_check_files(&adapter->stored, err);
}

void adapter_close(struct adapter *adapter) {
    if (!adapter) return;
    tensor_set_free(&adapter->stored);
    json_decref(adapter->config);
    free(adapter->config_path);
    free(adapter->weights_path);
    free(adapter);
}
