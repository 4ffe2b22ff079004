/* A model from a Hugging Face directory: config.json becomes the configuration, with transformers' defaults.
 */
#include "formats/diagnose.h"
#include "formats/safetensors.h"
#include "model/load/config_fields.h"
#include "model/load/sampling.h"
#include "model/load/side_files.h"
#include "model/load/tower.h"
#include "text/tokenizer/tokenizer.h"

#include <dirent.h>
#include <stdlib.h>

static const struct fixed_field FIXED_FIELDS[] = {
    {"attention_bias", 0, "an attention bias"},
    {"mlp_bias", 0, "a feed-forward bias"},
    {"use_sliding_window", 0, "sliding-window attention"},
    {"is_causal", 1, "bidirectional attention"},
    {"use_bidirectional_attention", 0, "bidirectional attention"},
    {"attn_logit_softcapping", 0, "a cap on attention scores"},
    {"final_logit_softcapping", 0, "a cap on the logits"},
    {"logit_scale", 1, "a scale on the logits"},
    {"rope_interleaved", 0, "rope on neighbouring values"},
    {"decoder_sparse_step", 1, "dense layers among those with experts"},
    {"indexer_kv_heads", 1, "an indexer with several keys"},
    {"linear_conv_kernel_dim", GDN_CONV_TAPS, "a convolution of other than 4 taps"},
    {"linear_key_head_dim", GDN_HEAD_SIZE, "a linear-attention head size other than 128"},
    {"linear_value_head_dim", GDN_HEAD_SIZE, "a linear-attention head size other than 128"},
};

/* The implementations of Qwen3.5 disagree on whether these count, and no release of it sets them. */
static const struct fixed_field FIXED_QWEN35_FIELDS[] = {
    {"attn_output_gate", 1, "attention without its gate"},
    {"norm_topk_prob", 1, "experts' weights that are not renormalized"},
};

/* Fields that change the computation unless they are empty. */
static const struct {
    const char *key, *feature;
} REFUSED_FIELDS[] = {
    {"mlp_only_layers", "dense layers among those with experts"},
    {"per_layer_config", "settings that differ by layer"},
    {"dual_chunk_attention_config", "dual chunk attention"},
    {"compression_config", "compressed weights"},
    {"transform_config", "weights that are stored after a rotation"},
    {"transformers_weights", "a file of weights under another name"},
    {"auto_map", "Python code of the model's own"},
};

static const struct fixed_field FIXED_YARN_FIELDS[] = {
    {"beta_fast", 32, "a custom YaRN ramp"},
    {"beta_slow", 1, "a custom YaRN ramp"},
    {"truncate", 1, "a custom YaRN ramp"},
    {"attention_factor", -1, "a custom YaRN attention factor"}, /* so only null passes */
    {"mscale_all_dim", 0, "a custom YaRN attention factor"},    /* without it, mscale is ignored */
};

static bool is_empty(const json_t *value) {
    return !value || (json_is_array(value) && !json_array_size(value)) ||
           (json_is_object(value) && !json_object_size(value));
}

static idem_status check_features(const struct config_fields *fields,
                                  const struct architecture *architecture) {
    const char *activation = "silu";
    TRY(config_text(fields, "hidden_act", &activation));
    if (strcmp(activation, "silu") != 0 && strcmp(activation, "swish") != 0)
        return config_refuse_feature(fields, "hidden_act", "an activation other than silu");
    for (size_t i = 0; i < COUNT_OF(REFUSED_FIELDS); i++)
        if (!is_empty(config_get(fields, REFUSED_FIELDS[i].key)))
            return config_refuse_feature(fields, REFUSED_FIELDS[i].key, REFUSED_FIELDS[i].feature);
    if (architecture->is_hybrid && !architecture->is_qwen4)
        TRY(config_check_fixed(fields, FIXED_QWEN35_FIELDS, COUNT_OF(FIXED_QWEN35_FIELDS)));
    return config_check_fixed(fields, FIXED_FIELDS, COUNT_OF(FIXED_FIELDS));
}

static bool is_named(const struct architecture *architecture, const char *model_type) {
    size_t n_bytes = strlen(architecture->name);
    if (strncmp(model_type, architecture->name, n_bytes) != 0) return false;
    return !model_type[n_bytes] || (architecture->is_hybrid && !strcmp(model_type + n_bytes, "_text"));
}

static idem_status read_architecture(const struct config_fields *root, const struct architecture **out) {
    const char *model_type = NULL;
    TRY(config_text(root, "model_type", &model_type));
    if (!model_type) return FAIL(root->err, IDEM_ERR_FORMAT, "%s: 'model_type' is missing", root->path);
    for (int i = 0; i < N_ARCHITECTURES; i++) {
        *out = &ARCHITECTURES[i];
        if (is_named(*out, model_type)) return IDEM_OK;
    }
    return refuse_architecture(root->path, excerpt_text(model_type).text, root->err);
}

static idem_status read_experts(const struct config_fields *text, const struct config_defaults *defaults,
                                struct model_config *config) {
    TRY(config_size(text, "num_experts", defaults->n_experts, MAX_WIDTH, &config->moe.n_experts));
    TRY(config_size(text, "num_experts_per_tok", defaults->n_chosen_experts, MAX_WIDTH,
                    &config->moe.n_chosen));
    TRY(config_size(text, "moe_intermediate_size", 512, MAX_WIDTH, &config->moe.ffn_size));
    TRY(config_size(text, "shared_expert_intermediate_size", 512, MAX_WIDTH, &config->ffn_size));
    bool renormalizes = true;
    TRY(config_flag(text, "norm_topk_prob", &renormalizes));
    config->moe.softmax_over_all = !renormalizes;
    return IDEM_OK;
}

static idem_status read_sizes(const struct config_fields *text, const struct architecture *architecture,
                              struct model_config *config) {
    const struct config_defaults *defaults = &architecture->defaults;
    struct attention_shape *attention = &config->attention;
    TRY(config_size(text, "num_hidden_layers", REQUIRED, MAX_LAYERS, &config->n_layers));
    TRY(config_size(text, "hidden_size", REQUIRED, MAX_WIDTH, &config->hidden_size));
    if (architecture->has_experts)
        TRY(read_experts(text, defaults, config));
    else
        TRY(config_size(text, "intermediate_size", REQUIRED, MAX_WIDTH, &config->ffn_size));
    TRY(config_size(text, "vocab_size", REQUIRED, MAX_VOCAB, &config->n_vocab));
    TRY(config_size(text, "max_position_embeddings", defaults->context, MAX_CONTEXT, &config->max_context));
    TRY(config_size(text, "num_attention_heads", REQUIRED, MAX_HEADS, &attention->n_heads));
    TRY(config_size(text, "num_key_value_heads",
                    defaults->n_kv_heads ? defaults->n_kv_heads : attention->n_heads, MAX_HEADS,
                    &attention->n_kv_heads));
    TRY(config_size(text, "head_dim",
                    defaults->head_size ? defaults->head_size : config->hidden_size / attention->n_heads,
                    MAX_WIDTH, &attention->head_size));
    TRY(config_size(text, "linear_num_key_heads", 16, MAX_HEADS, &config->gdn.n_key_heads));
    TRY(config_size(text, "linear_num_value_heads", 32, MAX_HEADS, &config->gdn.n_value_heads));
    double epsilon = 1e-6;
    TRY(config_number(text, "rms_norm_eps", &epsilon));
    config->epsilon = (float)epsilon;
    return IDEM_OK;
}

static idem_status read_yarn(const struct config_fields *text, const struct config_fields *rope,
                             struct model_config *config) {
    static const char ORIGINAL[] = "original_max_position_embeddings";
    int *original = &config->rope.original_context;
    TRY(config_check_fixed(rope, FIXED_YARN_FIELDS, COUNT_OF(FIXED_YARN_FIELDS)));
    TRY(config_size(rope, ORIGINAL, config->max_context, MAX_CONTEXT, original));
    TRY(config_size(text, ORIGINAL, *original, MAX_CONTEXT, original));
    config->rope.yarn_factor = (double)config->max_context / *original;
    return config_number(rope, "factor", &config->rope.yarn_factor);
}

/* Older files keep theta beside a `rope_scaling` object, which replaces `rope_parameters` if both are there.
 */
static idem_status read_rope(const struct config_fields *text, const struct config_defaults *defaults,
                             struct model_config *config) {
    struct config_fields rope = {.path = text->path, .err = text->err};
    TRY(config_object(text, "rope_parameters", &rope));
    TRY(config_object(text, "rope_scaling", &rope));
    if (config_get(&rope, "full_attention"))
        return config_refuse_feature(&rope, "rope_parameters", "rope by kind of layer");
    config->rope = (struct rope_config){.theta = 1e4, .yarn_factor = 1};
    TRY(config_number(text, "rope_theta", &config->rope.theta));
    TRY(config_number(&rope, "rope_theta", &config->rope.theta));

    double share = defaults->rope_share;
    TRY(config_number(text, "partial_rotary_factor", &share));
    TRY(config_number(&rope, "partial_rotary_factor", &share));
    if (!(share > 0 && share <= 1))
        return config_refuse_kind(text, "partial_rotary_factor", "above 0 and at most 1");
    config->attention.rope_size = (int)(config->attention.head_size * share);

    const json_t *sections = config_get(&rope, "mrope_section");
    for (size_t i = 0; i < 2; i++) {
        int64_t n_pairs;
        if (json_whole_number(json_array_get(sections, i + 1), 1, MAX_WIDTH, &n_pairs))
            config->rope.side_pairs[i] = (int)n_pairs;
    }

    const char *type = "default";
    TRY(config_text(&rope, "type", &type));
    TRY(config_text(&rope, "rope_type", &type));
    if (!strcmp(type, "default")) return IDEM_OK;
    if (!strcmp(type, "yarn")) return read_yarn(text, &rope, config);
    return FAIL(text->err, IDEM_ERR_UNSUPPORTED,
                "%s: the rope scaling is '%s'; the only one supported is YaRN", text->path,
                excerpt_text(type).text);
}

static idem_status read_layers(const struct config_fields *text, const struct architecture *architecture,
                               idem_model *model) {
    bool hybrid = architecture->is_hybrid;
    int interval = 1;
    if (hybrid) TRY(config_size(text, "full_attention_interval", 4, MAX_LAYERS, &interval));
    TRY(model_add_layers(model, interval, text->err));
    const json_t *kinds = config_get(text, "layer_types");
    if (!kinds) return IDEM_OK;
    if (json_array_size(kinds) != (size_t)model->config.n_layers)
        return config_refuse_kind(text, "layer_types", "a list with one entry for each layer");
    for (int i = 0; i < model->config.n_layers; i++) {
        const char *kind = json_string_value(json_array_get(kinds, (size_t)i));
        if (!kind) return config_refuse_kind(text, "layer_types", "a list of strings");
        bool is_gdn = hybrid && !strcmp(kind, "linear_attention");
        bool is_sparse = architecture->is_qwen4 &&
                         (!strcmp(kind, "indexed_attention") || !strcmp(kind, "qwen_sparse_attention"));
        if (!is_gdn && !is_sparse && strcmp(kind, "full_attention") != 0)
            return config_refuse_feature(text, "layer_types", excerpt_text(kind).text);
        model->layers[i].kind = is_gdn ? MIXER_GDN : MIXER_ATTENTION;
    }
    return IDEM_OK;
}

static idem_status read_ngram_sizes(const struct config_fields *text, struct model_config *config) {
    struct ngram_config *ngrams = &config->ngrams;
    int width;
    TRY(config_size(text, "ngram_size", 3, MAX_HEADS, &ngrams->size));
    TRY(config_size(text, "heads_per_ngram", 8, MAX_HEADS, &ngrams->heads_per_size));
    TRY(config_size(text, "ple_conv_kernel_size", 4, MAX_WIDTH, &config->hc.ple_taps));
    TRY(config_size(text, "ple_embed_dim", config->hidden_size, MAX_WIDTH, &width));
    int n_heads = MAX(ngram_heads(ngrams), 1);
    if (width % n_heads)
        return config_refuse_kind(text, "ple_embed_dim", "a multiple of the number of n-gram heads");
    ngrams->row_width = width / n_heads;
    const json_t *eos = config_get(text, "eos_token_id");
    int64_t id;
    if (!json_whole_number(json_is_array(eos) ? json_array_get(eos, 0) : eos, 0, INT32_MAX, &id))
        return config_refuse_kind(text, "eos_token_id",
                                  "an id, or a list that starts with one: the n-grams need it");
    ngrams->eos = (int32_t)id;
    return IDEM_OK;
}

static idem_status read_ngrams(const struct config_fields *text, idem_model *model) {
    const json_t *layers = config_get(text, "ple_layer_ids");
    if (layers && !json_is_array(layers)) return config_refuse_kind(text, "ple_layer_ids", "a list");
    for (size_t i = 0; i < json_array_size(layers); i++) {
        int64_t number;
        if (!json_whole_number(json_array_get(layers, i), 1, INT32_MAX, &number))
            return config_refuse_kind(text, "ple_layer_ids", "a list of layers, which count from 1");
        TRY(model_add_ngrams(model, text->path, number - 1, text->err));
    }
    return json_array_size(layers) ? read_ngram_sizes(text, &model->config) : IDEM_OK;
}

/* Only some implementations of Qwen3.5 read this field, so there it must be the usual gate. */
static idem_status read_gdn_gate(const struct config_fields *text, const struct architecture *architecture,
                                 struct gdn_shape *gdn) {
    const char *gate = "silu";
    TRY(config_text(text, "output_gate_type", &gate));
    gdn->sigmoid_gate = architecture->is_qwen4 && !strcmp(gate, "sigmoid");
    if (gdn->sigmoid_gate || !strcmp(gate, "silu") || !strcmp(gate, "swish")) return IDEM_OK;
    return config_refuse_feature(text, "output_gate_type",
                                 architecture->is_qwen4 ? "a gate other than sigmoid or silu"
                                                        : "a gate other than silu");
}

static idem_status read_qwen4(const struct config_fields *text, const struct architecture *architecture,
                              idem_model *model) {
    const struct config_defaults *defaults = &architecture->defaults;
    struct index_shape *index = &model->config.index;
    int budget;
    TRY(config_size(text, "indexer_n_heads", defaults->n_index_heads, MAX_INDEX_HEADS, &index->n_heads));
    TRY(config_size(text, "indexer_head_dim", defaults->index_head_size, MAX_INDEX_HEAD_SIZE,
                    &index->head_size));
    TRY(config_size(text, "indexer_compress_ratio", 4, MAX_WIDTH, &index->block_tokens));
    TRY(config_size(text, "hc_count", 4, MAX_STREAMS, &model->config.hc.n_streams));
    TRY(config_size(text, "hc_lowrank", 320, MAX_WIDTH, &model->config.hc.rank));
    TRY(config_size(text, "indexer_budget",
                    defaults->attention_budget ? defaults->attention_budget : REQUIRED, MAX_CONTEXT,
                    &budget));
    TRY(model_set_budget(model, text->path, budget, text->err));
    return architecture->has_experts ? read_ngrams(text, model) : IDEM_OK;
}

static idem_status read_config(struct loader *loader, const struct config_fields *root, bool *may_tie) {
    idem_model *model = loader->model;
    struct config_fields text = *root;
    TRY(read_architecture(root, &loader->architecture));
    const struct architecture *architecture = loader->architecture;
    TRY(config_object(root, "text_config", &text));
    TRY(read_quantization(root, &loader->packing));
    TRY(read_quantization(&text, &loader->packing));
    TRY(check_features(root, architecture));
    TRY(check_features(&text, architecture));
    TRY(read_sizes(&text, architecture, &model->config));
    TRY(read_rope(&text, &architecture->defaults, &model->config));
    TRY(read_layers(&text, architecture, model));
    if (architecture->is_hybrid) TRY(read_gdn_gate(&text, architecture, &model->config.gdn));
    if (architecture->is_qwen4) TRY(read_qwen4(&text, architecture, model));
    bool is_root_tied = false, is_text_tied = false;
    TRY(config_flag(root, "tie_word_embeddings", &is_root_tied));
    TRY(config_flag(&text, "tie_word_embeddings", &is_text_tied));
    *may_tie = is_root_tied || is_text_tied;
    return model_settle_config(loader, root->path, root->err);
}

static idem_status read_model(struct loader *loader, const struct config_fields *root,
                              const char *directory) {
    idem_model *model = loader->model;
    bool may_tie;
    TRY(read_config(loader, root, &may_tie));
    TRY(refuse_side_files(directory, loader->adapter != NULL, root->err));
    TRY(safetensors_open(directory, loader->stored, root->err));
    TRY(weights_from_safetensors(loader, directory, may_tie, root->err));
    struct tokenizer *tokenizer;
    TRY(tokenizer_open_directory(directory, model->config.n_vocab, &tokenizer, root->err));
    model_set_tokenizer(model, tokenizer);
    return load_own_tower(loader, root, directory);
}

/* Without a generation_config.json, transformers takes its fields from config.json. */
static idem_status read_generation(const char *path, const struct config_fields *config, idem_model *model) {
    if (!path_exists(path)) {
        TRY(sampling_from_json(config_get(config, "text_config"), config->path, model, config->err));
        return sampling_from_json(config->object, config->path, model, config->err);
    }
    json_t *generation;
    TRY(json_file_read(path, &generation, config->err));
    idem_status status = sampling_from_json(generation, path, model, config->err);
    json_decref(generation);
    return status;
}

static idem_status explain_missing_config(const char *directory, idem_error *err) {
    DIR *listing = opendir(directory);
    if (!listing)
        return FAIL(err, IDEM_ERR_IO, "%s: cannot read the directory; check its permissions", directory);
    const char *advice = "give a GGUF file, or a model's directory";
    for (const struct dirent *entry; (entry = readdir(listing));) {
        if (strstr(entry->d_name, ".gguf")) advice = "it holds GGUF files, so give the path of one";
        if (!strcmp(entry->d_name, "adapter_config.json")) advice = "it holds an adapter, not a whole model";
        if (!strcmp(entry->d_name, "snapshots"))
            advice = "give the hub name, or a directory under snapshots/";
    }
    closedir(listing);
    return FAIL(err, IDEM_ERR_IO, "%s: the directory has no config.json; %s", directory, advice);
}

idem_status load_directory(struct loader *loader, const char *directory, idem_error *err) {
    char *config_path = path_join(directory, "config.json");
    char *generation_path = path_join(directory, "generation_config.json");
    json_t *config = NULL;
    idem_status status = config_path && generation_path ? IDEM_OK : FAIL_NO_MEMORY(err, "a path");
    if (status == IDEM_OK)
        status = path_exists(config_path) ? json_file_read(config_path, &config, err)
                                          : explain_missing_config(directory, err);
    if (status == IDEM_OK)
        status = read_model(loader, &(struct config_fields){config, config_path, err}, directory);
    if (status == IDEM_OK)
        status = read_generation(generation_path, &(struct config_fields){config, config_path, err},
                                 loader->model);
    json_decref(config);
    free(config_path);
    free(generation_path);
    return status;
}
