/* A model from a GGUF file: its keys become the configuration. */
#include "formats/gguf.h"
#include "formats/diagnose.h"
#include "model/load/gguf_keys.h"
#include "model/load/load.h"
#include "model/load/sampling.h"
#include "text/tokenizer/tokenizer.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { KEY_BYTES = 96, REQUIRED = -1 };

struct model_keys {
    struct loader *loader;
    const struct gguf *gguf;
    const char *path, *prefix;
    idem_error *err;
};

struct key_name {
    char text[KEY_BYTES];
};

static struct key_name full_name(const struct model_keys *keys, const char *key) {
    struct key_name name;
    snprintf(name.text, sizeof name.text, "%s.%s", keys->prefix, key);
    return name;
}

static idem_status check_range(const struct model_keys *keys, const char *key, int64_t value, int low,
                               int high) {
    if (value >= low && value <= high) return IDEM_OK;
    return FAIL(keys->err, IDEM_ERR_UNSUPPORTED, "%s: key '%s.%s' is %" PRId64 "; idem takes %d to %d",
                keys->path, keys->prefix, key, value, low, high);
}

/* A size from 1 to `high`; from 0 if that is the fallback. */
static idem_status get_size(const struct model_keys *keys, const char *key, int fallback, int high,
                            int *out) {
    struct key_name name = full_name(keys, key);
    int64_t value = fallback;
    if (fallback == REQUIRED) TRY(gguf_require(keys->gguf, name.text, keys->err));
    TRY(gguf_get_int(keys->gguf, name.text, &value, keys->err));
    TRY(check_range(keys, key, value, fallback ? 1 : 0, high));
    *out = (int)value;
    return IDEM_OK;
}

static idem_status get_number(const struct model_keys *keys, const char *key, double *value) {
    return gguf_get_float(keys->gguf, full_name(keys, key).text, value, keys->err);
}

static idem_status read_architecture(struct model_keys *keys) {
    struct gguf_string name = {0}, kind = {0};
    TRY(gguf_get_string(keys->gguf, "general.type", &kind, keys->err));
    TRY(gguf_get_string(keys->gguf, "general.architecture", &name, keys->err));
    if (gguf_string_is(kind, "mmproj") || gguf_string_is(name, "clip"))
        return FAIL(keys->err, IDEM_ERR_FORMAT,
                    "%s: a vision projector (mmproj side file), not a model; give the main GGUF file",
                    keys->path);
    if (gguf_string_is(kind, "adapter") || gguf_string_is(kind, "imatrix"))
        return FAIL(keys->err, IDEM_ERR_FORMAT, "%s: an %.*s file, not a model; give the main GGUF file",
                    keys->path, (int)kind.size, kind.data);
    TRY(gguf_require(keys->gguf, "general.architecture", keys->err));
    for (int i = 0; i < N_ARCHITECTURES; i++) {
        keys->loader->architecture = &ARCHITECTURES[i];
        keys->prefix = ARCHITECTURES[i].gguf_name;
        if (keys->prefix && gguf_string_is(name, keys->prefix)) return IDEM_OK;
    }
    return refuse_architecture(keys->path, excerpt(name.data, name.size).text, keys->err);
}

static idem_status read_vocab_size(const struct model_keys *keys, idem_model *model, int n_draft_layers) {
    if (n_draft_layers && !tensor_set_find(keys->loader->stored, "blk.0.attn_norm.weight") &&
        !tensor_set_find(keys->loader->stored, "blk.0.hc_attn_norm.weight"))
        return FAIL(keys->err, IDEM_ERR_FORMAT,
                    "%s: only a draft layer (mtp side file), not a model; give the main GGUF file",
                    keys->path);
    const struct stored_tensor *table = tensor_set_find(keys->loader->stored, "token_embd.weight");
    if (!table)
        return FAIL(keys->err, IDEM_ERR_FORMAT, "%s: tensor 'token_embd.weight' is missing", keys->path);
    uint64_t n_rows = table->n_dims >= 2 ? table->dims[table->n_dims - 2] : 1;
    if (n_rows < 1 || n_rows > MAX_VOCAB)
        return FAIL(keys->err, IDEM_ERR_UNSUPPORTED,
                    "%s: the vocabulary has %" PRIu64 " tokens; idem takes 1 to %d", keys->path, n_rows,
                    MAX_VOCAB);
    model->config.n_vocab = (int)n_rows;
    return IDEM_OK;
}

static idem_status read_sizes(const struct model_keys *keys, struct model_config *config,
                              int *n_draft_layers) {
    struct attention_shape *attention = &config->attention;
    int n_blocks;
    TRY(get_size(keys, "block_count", REQUIRED, MAX_LAYERS, &n_blocks));
    TRY(get_size(keys, "nextn_predict_layers", 0, n_blocks - 1, n_draft_layers));
    config->n_layers = n_blocks - *n_draft_layers;
    TRY(get_size(keys, "embedding_length", REQUIRED, MAX_WIDTH, &config->hidden_size));
    TRY(get_size(keys, "context_length", REQUIRED, MAX_CONTEXT, &config->max_context));
    TRY(get_size(keys, "attention.head_count", REQUIRED, MAX_HEADS, &attention->n_heads));
    TRY(get_size(keys, "attention.key_length", config->hidden_size / attention->n_heads, MAX_WIDTH,
                 &attention->head_size));
    TRY(get_size(keys, "rope.dimension_count", attention->head_size, MAX_WIDTH, &attention->rope_size));
    double epsilon = 0;
    TRY(gguf_require(keys->gguf, full_name(keys, "attention.layer_norm_rms_epsilon").text, keys->err));
    TRY(get_number(keys, "attention.layer_norm_rms_epsilon", &epsilon));
    config->epsilon = (float)epsilon;
    return IDEM_OK;
}

static idem_status read_feed_forward(const struct model_keys *keys, idem_model *model) {
    struct model_config *config = &model->config;
    if (!keys->loader->architecture->has_experts)
        return get_size(keys, "feed_forward_length", REQUIRED, MAX_WIDTH, &config->ffn_size);
    int64_t renormalizes = true;
    TRY(get_size(keys, "expert_count", REQUIRED, MAX_WIDTH, &config->moe.n_experts));
    TRY(get_size(keys, "expert_used_count", REQUIRED, MAX_WIDTH, &config->moe.n_chosen));
    TRY(get_size(keys, "expert_feed_forward_length", REQUIRED, MAX_WIDTH, &config->moe.ffn_size));
    /* The first is Ollama's name. */
    TRY(gguf_get_int(keys->gguf, full_name(keys, "norm_top_k_prob").text, &renormalizes, keys->err));
    TRY(gguf_get_int(keys->gguf, full_name(keys, "expert_weights_norm").text, &renormalizes, keys->err));
    config->moe.softmax_over_all = !renormalizes;
    return get_size(keys, "expert_shared_feed_forward_length", config->moe.ffn_size, MAX_WIDTH,
                    &config->ffn_size);
}

static idem_status read_rope(const struct model_keys *keys, struct rope_config *rope) {
    *rope = (struct rope_config){.theta = 1e4, .yarn_factor = 1};
    struct gguf_string type = {"linear", strlen("linear")}; /* what a factor alone means */
    double factor = 1;
    int64_t *sections;
    size_t n_sections;
    TRY(gguf_get_ints(keys->gguf, full_name(keys, "rope.dimension_sections").text, &sections, &n_sections,
                      keys->err));
    for (size_t i = 1; i < MIN(n_sections, 3); i++)
        rope->side_pairs[i - 1] = (int)MIN(MAX(sections[i], 0), MAX_WIDTH);
    free(sections);
    TRY(get_number(keys, "rope.freq_base", &rope->theta));
    TRY(get_number(keys, "rope.scaling.factor", &factor));
    TRY(gguf_get_string(keys->gguf, full_name(keys, "rope.scaling.type").text, &type, keys->err));
    if (gguf_string_is(type, "none") || (gguf_string_is(type, "linear") && (factor == 0 || factor == 1)))
        return IDEM_OK;
    if (!gguf_string_is(type, "yarn"))
        return FAIL(keys->err, IDEM_ERR_UNSUPPORTED,
                    "%s: the rope scaling is '%s'; the only one supported is YaRN", keys->path,
                    excerpt(type.data, type.size).text);
    rope->yarn_factor = factor;
    return get_size(keys, "rope.scaling.original_context_length", 0, MAX_CONTEXT, &rope->original_context);
}

static idem_status read_gdn(const struct model_keys *keys, struct gdn_shape *gdn) {
    int inner_size;
    int64_t tiled = true;
    TRY(get_size(keys, "ssm.group_count", REQUIRED, MAX_HEADS, &gdn->n_key_heads));
    TRY(get_size(keys, "ssm.time_step_rank", REQUIRED, MAX_HEADS, &gdn->n_value_heads));
    TRY(get_size(keys, "ssm.inner_size", REQUIRED, MAX_WIDTH, &inner_size));
    TRY(gguf_get_int(keys->gguf, full_name(keys, "ssm.v_head_reordered").text, &tiled, keys->err));
    gdn->tiled = tiled;
    if (inner_size == gdn_output_width(gdn)) return IDEM_OK;
    return FAIL(keys->err, IDEM_ERR_UNSUPPORTED,
                "%s: key '%s.ssm.inner_size' is %d for %d value heads; idem runs only heads of %d",
                keys->path, keys->prefix, inner_size, gdn->n_value_heads, GDN_HEAD_SIZE);
}

/* A list with a value for each layer, and perhaps for the draft layers too. If the key is absent, or holds
 * one value for all the layers, *is_list is false; that one value is then in values[0]. */
static idem_status get_per_layer(const struct model_keys *keys, const char *key, int n_layers,
                                 int64_t values[MAX_LAYERS], bool *is_list) {
    int64_t *list;
    size_t n_values;
    TRY(gguf_get_ints(keys->gguf, full_name(keys, key).text, &list, &n_values, keys->err));
    if (n_values) memcpy(values, list, MIN(n_values, MAX_LAYERS) * sizeof *list);
    free(list);
    *is_list = n_values > 1;
    if (!*is_list || n_values >= (size_t)n_layers) return IDEM_OK;
    return FAIL(keys->err, IDEM_ERR_FORMAT, "%s: key '%s.%s' has %zu values for %d layers", keys->path,
                keys->prefix, key, n_values, n_layers);
}

/* Ollama's converter lists the count for each layer, with 0 for the GDN ones. */
static idem_status read_kv_heads(const struct model_keys *keys, idem_model *model) {
    static const char KEY[] = "attention.head_count_kv";
    int64_t counts[MAX_LAYERS] = {model->config.attention.n_heads}, n_heads = 0;
    bool is_list;
    TRY(get_per_layer(keys, KEY, model->config.n_layers, counts, &is_list));
    for (int i = 0; i < (is_list ? model->config.n_layers : 1); i++) {
        if (!n_heads) n_heads = counts[i];
        if (!counts[i] && keys->loader->architecture->is_hybrid) continue;
        if (counts[i] != n_heads || !n_heads)
            return FAIL(keys->err, IDEM_ERR_UNSUPPORTED,
                        "%s: key '%s.%s' must give every attention layer the same count, above 0", keys->path,
                        keys->prefix, KEY);
    }
    TRY(check_range(keys, KEY, n_heads, 1, MAX_HEADS));
    model->config.attention.n_kv_heads = (int)n_heads;
    bool marks_kinds = false;
    for (int i = 0; is_list && i < model->config.n_layers; i++) marks_kinds |= !counts[i];
    for (int i = 0; marks_kinds && i < model->config.n_layers; i++)
        model->layers[i].kind = counts[i] ? MIXER_ATTENTION : MIXER_GDN;
    return IDEM_OK;
}

static idem_status read_layers(const struct model_keys *keys, idem_model *model) {
    if (!keys->loader->architecture->is_hybrid) return model_add_layers(model, 1, keys->err);
    int interval;
    int64_t recurrent[MAX_LAYERS];
    bool is_list;
    TRY(get_size(keys, "full_attention_interval", 4, MAX_LAYERS, &interval));
    TRY(model_add_layers(model, interval, keys->err));
    TRY(get_per_layer(keys, "attention.recurrent_layers", model->config.n_layers, recurrent, &is_list));
    for (int i = 0; is_list && i < model->config.n_layers; i++)
        model->layers[i].kind = recurrent[i] ? MIXER_GDN : MIXER_ATTENTION;
    return read_gdn(keys, &model->config.gdn);
}

/* With some versions of transformers, llama.cpp's converter writes 0 for every layer, though each attention
 * layer has its indexer. The ratio is then Flash-Next's. */
static idem_status read_compress_ratio(const struct model_keys *keys, idem_model *model) {
    static const char KEY[] = "attention.compress_ratios";
    int64_t ratios[MAX_LAYERS] = {0}, ratio = 0;
    bool is_list, is_first = true;
    TRY(get_per_layer(keys, KEY, model->config.n_layers, ratios, &is_list));
    for (int i = 0; i < model->config.n_layers; i++) {
        if (model->layers[i].kind != MIXER_ATTENTION) continue;
        if (!is_first && ratios[is_list ? i : 0] != ratio)
            return FAIL(keys->err, IDEM_ERR_UNSUPPORTED,
                        "%s: key '%s.%s' must give every attention layer the same ratio", keys->path,
                        keys->prefix, KEY);
        ratio = ratios[is_list ? i : 0];
        is_first = false;
    }
    TRY(check_range(keys, KEY, ratio, 0, PAGE_TOKENS));
    model->config.index.block_tokens = ratio ? (int)ratio : 4;
    return IDEM_OK;
}

static idem_status read_indexer(const struct model_keys *keys, idem_model *model) {
    const struct config_defaults *defaults = &keys->loader->architecture->defaults;
    struct index_shape *index = &model->config.index;
    int budget;
    TRY(get_size(keys, "attention.indexer.head_count", defaults->n_index_heads, MAX_INDEX_HEADS,
                 &index->n_heads));
    TRY(get_size(keys, "attention.indexer.key_length", defaults->index_head_size, MAX_INDEX_HEAD_SIZE,
                 &index->head_size));
    TRY(read_compress_ratio(keys, model));
    TRY(get_size(keys, "attention.indexer.top_k", REQUIRED, MAX_CONTEXT, &budget));
    return model_set_budget(model, keys->path, budget, keys->err);
}

/* Counts the integers of a list, and copies as many as there is room for. */
static idem_status get_list(const struct model_keys *keys, const char *key, int64_t *values, size_t capacity,
                            size_t *n_values) {
    int64_t *list;
    TRY(gguf_get_ints(keys->gguf, full_name(keys, key).text, &list, n_values, keys->err));
    if (*n_values) memcpy(values, list, MIN(*n_values, capacity) * sizeof *list);
    free(list);
    return IDEM_OK;
}

static idem_status get_constants(const struct model_keys *keys, const char *key, int n_wanted,
                                 int64_t *values, size_t capacity) {
    size_t n_values;
    TRY(get_list(keys, key, values, capacity, &n_values));
    if (n_values == (size_t)n_wanted) return IDEM_OK;
    return FAIL(keys->err, IDEM_ERR_FORMAT,
                "%s: key '%s.%s' has %zu values, but the configuration calls for %d", keys->path,
                keys->prefix, key, n_values, n_wanted);
}

static idem_status read_ngram_table(const struct model_keys *keys, struct model_config *config,
                                    struct ngram_table *table) {
    struct ngram_config *ngrams = &config->ngrams;
    TRY(get_size(keys, "ple.ngram_size", REQUIRED, MAX_HEADS, &ngrams->size));
    TRY(get_size(keys, "ple.heads_per_ngram", REQUIRED, MAX_HEADS, &ngrams->heads_per_size));
    TRY(get_size(keys, "embedding_length_per_layer_input", REQUIRED, MAX_WIDTH, &ngrams->row_width));
    TRY(get_size(keys, "ple.conv_kernel", REQUIRED, MAX_WIDTH, &config->hc.ple_taps));
    TRY(gguf_require(keys->gguf, full_name(keys, "ple.eos_token_id").text, keys->err));
    TRY(get_size(keys, "ple.eos_token_id", 0, MAX_VOCAB, &ngrams->eos));
    TRY(get_constants(keys, "ple.layer_multipliers", ngrams->size, table->multipliers, MAX_NGRAM_SIZE));
    TRY(get_constants(keys, "ple.head_vocab_sizes", ngram_heads(ngrams), table->head_rows, MAX_NGRAM_HEADS));
    return get_constants(keys, "ple.head_offsets", ngram_heads(ngrams), table->head_starts, MAX_NGRAM_HEADS);
}

static idem_status read_ngrams(const struct model_keys *keys, idem_model *model) {
    for (size_t i = 0; i < keys->loader->stored->n_tensors; i++)
        if (strstr(keys->loader->stored->tensors[i].name, "ple_ngram_embd"))
            return FAIL(keys->err, IDEM_ERR_UNSUPPORTED,
                        "%s: tensor '%s' shows that a fork of llama.cpp made this file, with an n-gram table "
                        "for each head; use one from llama.cpp's own converter",
                        keys->path, keys->loader->stored->tensors[i].name);
    int64_t layer = 0;
    size_t n_layers;
    TRY(get_list(keys, "ple.layers", &layer, 1, &n_layers));
    if (!n_layers) return IDEM_OK;
    if (n_layers > 1)
        return FAIL(keys->err, IDEM_ERR_FORMAT,
                    "%s: key '%s.ple.layers' lists %zu layers, but GGUF has room for one n-gram table",
                    keys->path, keys->prefix, n_layers);
    TRY(model_add_ngrams(model, keys->path, layer, keys->err));
    return read_ngram_table(keys, &model->config, model->layers[layer].ngrams);
}

static idem_status read_flash_next(const struct model_keys *keys, idem_model *model) {
    model->config.gdn.sigmoid_gate = true;
    TRY(get_size(keys, "hyper_connection.count", 4, MAX_STREAMS, &model->config.hc.n_streams));
    TRY(get_size(keys, "hyper_connection.low_rank", REQUIRED, MAX_WIDTH, &model->config.hc.rank));
    TRY(read_indexer(keys, model));
    return read_ngrams(keys, model);
}

static idem_status read_model(struct loader *loader, const struct gguf *gguf, idem_error *err) {
    idem_model *model = loader->model;
    struct model_keys keys = {loader, gguf, gguf_path(gguf), .err = err};
    int n_draft_layers;
    TRY(read_architecture(&keys));
    TRY(read_sizes(&keys, &model->config, &n_draft_layers));
    TRY(read_feed_forward(&keys, model));
    TRY(read_vocab_size(&keys, model, n_draft_layers));
    TRY(read_rope(&keys, &model->config.rope));
    TRY(read_layers(&keys, model));
    TRY(read_kv_heads(&keys, model));
    if (loader->architecture->is_qwen4) TRY(read_flash_next(&keys, model));
    TRY(refuse_unread_keys(gguf, keys.prefix, err));
    TRY(model_settle_config(loader, keys.path, err));
    TRY(weights_from_gguf(loader, keys.path, n_draft_layers, err));
    struct tokenizer *tokenizer;
    TRY(tokenizer_open_gguf(gguf, model->config.n_vocab, &tokenizer, err));
    model_set_tokenizer(model, tokenizer);
    return sampling_from_gguf(gguf, model, err);
}

idem_status load_gguf(struct loader *loader, const char *path, idem_error *err) {
    struct gguf *gguf;
    TRY(gguf_open(path, loader->stored, &gguf, err));
    idem_status status = read_model(loader, gguf, err);
    gguf_close(gguf);
    return status;
}
