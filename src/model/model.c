/* Opening, describing and closing a model. */
#include "base/buffer.h"
#include "base/float_environment.h"
#include "formats/text_file.h"
#include "hub/hub.h"
#include "model/load/lora.h"
#include "model/load/side_files.h"
#include "model/load/tower.h"
#include "text/chat/template.h"

#include <stdlib.h>
#include <string.h>

static enum tensor_type largest_type(const uint64_t n_bytes[TYPE_ID_LIMIT]) {
    int largest = 0;
    for (int type = 0; type < TYPE_ID_LIMIT; type++)
        if (n_bytes[type] > n_bytes[largest]) largest = type;
    return (enum tensor_type)largest;
}

static const char *describe_types(idem_model *model, const uint64_t n_bytes[TYPE_ID_LIMIT]) {
    uint64_t left[TYPE_ID_LIMIT], total = model->info.weight_bytes;
    memcpy(left, n_bytes, sizeof left);
    struct buffer text = {0};
    for (enum tensor_type type = largest_type(left); left[type]; type = largest_type(left)) {
        int permille = (int)((left[type] * 1000 + total / 2) / total);
        buffer_printf(&text, "%s%s %s%d.%d%%", text.size ? ", " : "", type_info(type)->name,
                      permille ? "" : "<", permille / 10, MAX(permille, 1) % 10);
        left[type] = 0;
    }
    const char *kept = text.failed || !text.data ? NULL : model_keep_text(model, text.data);
    buffer_free(&text);
    return kept;
}

static void describe_table(const struct ngram_table *table, idem_model_info *info) {
    info->n_ngram_layers++;
    info->ngram_type = table->is_fp8 ? FP8_NAME : type_info(table->shards[0].rows.type)->name;
    for (const struct ngram_shard *shard = table->shards; shard < table->shards + table->n_shards; shard++) {
        info->n_parameters += (uint64_t)shard->rows.n_rows * (uint64_t)shard->rows.n_cols;
        info->ngram_bytes += ngram_shard_bytes(table, shard);
    }
}

static idem_status describe(const struct loader *loader, const char *name, idem_error *err) {
    idem_model *model = loader->model;
    const struct model_config *config = &model->config;
    idem_model_info *info = &model->info;
    info->architecture = loader->architecture->name;
    info->has_tokenizer = model->tokenizer;
    info->n_layers = config->n_layers;
    for (int i = 0; i < config->n_layers; i++) {
        info->n_attention_layers += model->layers[i].kind == MIXER_ATTENTION;
        if (model->layers[i].ngrams) describe_table(model->layers[i].ngrams, info);
    }
    info->hidden_size = config->hidden_size;
    info->ffn_size = config->ffn_size;
    info->n_vocab = config->n_vocab;
    info->n_heads = config->attention.n_heads;
    info->n_kv_heads = config->attention.n_kv_heads;
    info->head_size = config->attention.head_size;
    info->n_gdn_key_heads = config->gdn.n_key_heads;
    info->n_gdn_value_heads = config->gdn.n_value_heads;
    info->max_context = config->max_context;
    info->n_experts = config->moe.n_experts;
    info->n_chosen_experts = config->moe.n_chosen;
    info->expert_size = config->moe.ffn_size;
    info->n_streams = residual_width(config) / config->hidden_size;
    info->attention_budget = config->attention.n_kept_blocks * config->index.block_tokens;
    for (int type = 0; type < TYPE_ID_LIMIT; type++) info->weight_bytes += loader->type_bytes[type];
    model->weight_kind.type = largest_type(loader->type_bytes);
    model_mark_fp8_operands(loader);
    info->name = model_keep_text(model, name);
    info->types = describe_types(model, loader->type_bytes);
    return info->name && info->types ? IDEM_OK : FAIL_NO_MEMORY(err, "the model's description");
}

void model_set_tokenizer(idem_model *model, struct tokenizer *tokenizer) {
    idem_model_info *info = &model->info;
    model->tokenizer = tokenizer;
    if (tokenizer) {
        info->closing_token = tokenizer_note(tokenizer, NOTE_CLOSING);
        info->eos_token = tokenizer_note(tokenizer, NOTE_EOS);
        info->bos_token = tokenizer_note(tokenizer, NOTE_BOS);
        info->pad_token = tokenizer_note(tokenizer, NOTE_PAD);
        if (!info->chat_template) info->chat_template = tokenizer_note(tokenizer, NOTE_TEMPLATE);
        model->chat = chat_template_open(info->chat_template, tokenizer);
    }
    /* Qwen's cards, for the mode in which each template starts: only the small models do not think. */
    info->temperature = 1;
    info->top_p = model->chat && model->chat->thinks_when_asked ? 1 : 0.95f;
    info->top_k = 20;
    info->repetition_penalty = 1;
}

/* Before the model is loaded, which then keeps this template in place of its own. */
static idem_status read_chat_template(const char *path, idem_model *model, idem_error *err) {
    struct buffer text = {0};
    idem_status status = text_file_read(path, &text, err);
    if (status == IDEM_OK && !strchr(text.data, '{'))
        status = FAIL(err, IDEM_ERR_FORMAT, "%s: not a Jinja template, as it has no tag", path);
    if (status == IDEM_OK) model->info.chat_template = model_keep_text(model, text.data);
    if (status == IDEM_OK && !model->info.chat_template) status = FAIL_NO_MEMORY(err, path);
    buffer_free(&text);
    return status;
}

/* A model's own template fails only chat, but one that was asked for must run. */
static idem_status check_chat_template(const char *path, const idem_model *model, idem_error *err) {
    if (model->tokenizer && !model->chat) return FAIL_NO_MEMORY(err, "the chat template");
    if (!path) return IDEM_OK;
    if (!model->chat)
        return FAIL(err, IDEM_ERR_UNSUPPORTED, "%s: the model has no tokenizer, so it cannot chat", path);
    const idem_error *unusable = &model->chat->unusable;
    return unusable->status == IDEM_OK ? IDEM_OK
                                       : FAIL(err, unusable->status, "%s: %s", path, unusable->message);
}

static idem_status load_path(struct loader *loader, const char *path, idem_error *err) {
    idem_model *model = loader->model;
    model->info.path = model_keep_text(model, path);
    if (!model->info.path) return FAIL_NO_MEMORY(err, "the model's description");
    const char *extension = strrchr(path, '.');
    if (path_is_directory(path))
        TRY(load_directory(loader, path, err));
    else if (path_exists(path) && extension &&
             (!strcmp(extension, ".safetensors") || !strcmp(extension, ".json")))
        return FAIL(err, IDEM_ERR_ARGUMENT, "%s: only one file of a model; give the directory that holds it",
                    path);
    else
        TRY(load_gguf(loader, path, err));
    return hash_decision_head(path, &model->decision_head_hash, err);
}

static idem_status load_named(struct loader *loader, const char *name, const idem_model_options *options,
                              idem_error *err) {
    if (!path_exists(name) && strstr(name, "://"))
        return FAIL(err, IDEM_ERR_ARGUMENT,
                    "%s: an address; give the hub name, as owner/repo or owner/repo:Q8_0", name);
    if (path_exists(name) || !hub_is_name(name)) return load_path(loader, name, err);
    loader->hub_name = name;
    char *path;
    idem_error cause;
    idem_status status = hub_fetch(name, options, &path, &cause);
    if (status != IDEM_OK)
        return FAIL(err, status, "%s: no such file or directory, and fetching it as a hub name failed: %s",
                    name, cause.message);
    status = load_path(loader, path, err);
    free(path);
    return status;
}

static idem_status fill_model(struct loader *loader, const char *name, const idem_model_options *options,
                              idem_error *err) {
    if (options->chat_template) TRY(read_chat_template(options->chat_template, loader->model, err));
    if (options->lora) TRY(adapter_open(options->lora, &loader->adapter, err));
    TRY(loader->model->info.random ? load_random(loader, name, err) : load_named(loader, name, options, err));
    if (loader->adapter) TRY(adapter_refuse_leftovers(loader->adapter, err));
    TRY(check_chat_template(options->chat_template, loader->model, err));
    if (!loader->model->draft && !options->no_mtp) TRY(load_draft_file(loader, err));
    if (!loader->model->tower) TRY(load_tower_file(loader, err));
    return describe(loader, name, err);
}

static idem_status load(const char *name, const idem_model_options *options, idem_model *model,
                        idem_error *err) {
    model->storage = calloc(1, sizeof *model->storage);
    if (!model->storage) return FAIL_NO_MEMORY(err, "the model");
    struct loader loader = {model, options, .stored = &model->storage->stored};
    idem_status status = fill_model(&loader, name, options, err);
    /* A file that changed meanwhile is the cause of whatever else went wrong. */
    if (loader.adapter && adapter_check_file(loader.adapter, err) != IDEM_OK) status = IDEM_ERR_IO;
    if (model_check_files(model, err) != IDEM_OK) status = IDEM_ERR_IO;
    tensor_set_forget_tensors(loader.stored);
    for (int i = 0; i < N_SIDE_FILES; i++) tensor_set_forget_tensors(&model->storage->sides[i]);
    adapter_close(loader.adapter);
    pool_close(loader.pool);
    return status;
}

static idem_status open_model(const char *name, bool random, const idem_model_options *options,
                              idem_model **out, idem_error *err) {
    if (!out) return FAIL(err, IDEM_ERR_ARGUMENT, "the model's output pointer is NULL");
    *out = NULL;
    if (!name || !*name) return FAIL(err, IDEM_ERR_ARGUMENT, "the model's name is empty");
    idem_model_options chosen = options ? *options : (idem_model_options){0};
    if (chosen.yarn_factor != 0 && !(chosen.yarn_factor >= 1))
        return FAIL(err, IDEM_ERR_ARGUMENT, "the YaRN factor is %g; it must be at least 1",
                    chosen.yarn_factor);
    if (chosen.mtp && chosen.no_mtp) return FAIL(err, IDEM_ERR_ARGUMENT, "give mtp or no_mtp, not both");
    if (chosen.mmproj && chosen.no_vision)
        return FAIL(err, IDEM_ERR_ARGUMENT, "give mmproj or no_vision, not both");
    if (chosen.max_image_tokens < 0 || chosen.max_image_tokens > MAX_IMAGE_TOKENS)
        return FAIL(err, IDEM_ERR_ARGUMENT,
                    "max_image_tokens is %d, but must be between 1 and %d (or 0 for the default)",
                    chosen.max_image_tokens, MAX_IMAGE_TOKENS);
    idem_model *model = calloc(1, sizeof *model);
    if (!model) return FAIL_NO_MEMORY(err, "the model");
    model->info.random = random;
    const fenv_t callers = float_environment_reset();
    idem_status status = load(name, &chosen, model, err);
    fesetenv(&callers);
    if (status == IDEM_OK)
        *out = model;
    else
        idem_model_close(model);
    return status;
}

idem_status idem_model_open(const char *name, const idem_model_options *options, idem_model **out,
                            idem_error *err) {
    return open_model(name, false, options, out, err);
}

idem_status idem_model_open_random(const char *shape, const idem_model_options *options, idem_model **out,
                                   idem_error *err) {
    return open_model(shape, true, options, out, err);
}

void idem_model_close(idem_model *model) {
    if (!model) return;
    chat_template_close(model->chat);
    tokenizer_close(model->tokenizer);
    model_storage_close(model->storage);
    free(model);
}

const idem_model_info *idem_model_describe(const idem_model *model) { return &model->info; }

int model_sampled_ids(const idem_model *model) {
    return model->tokenizer ? tokenizer_sampled_ids(model->tokenizer) : model->config.n_vocab;
}

bool model_is_stop_token(const idem_model *model, int32_t id) {
    for (int i = 0; i < model->n_stop_ids; i++)
        if (model->stop_ids[i] == id) return true;
    return model->tokenizer && tokenizer_is_stop_token(model->tokenizer, id);
}
