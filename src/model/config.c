/* Checks a configuration, wherever it came from, against what idem can run. */
#include "model/load/load.h"

enum { STREAM_WIDTH_MULTIPLE = 32 };

idem_status model_add_layers(idem_model *model, int interval, idem_error *err) {
    model->layers = model_alloc(model, (size_t)model->config.n_layers * sizeof *model->layers);
    if (!model->layers) return FAIL_NO_MEMORY(err, "the model's layers");
    for (int i = 0; i < model->config.n_layers; i++)
        model->layers[i].kind = (i + 1) % interval ? MIXER_GDN : MIXER_ATTENTION;
    return IDEM_OK;
}

idem_status model_add_ngrams(idem_model *model, const char *source, int64_t layer, idem_error *err) {
    if (layer < 0 || layer >= model->config.n_layers)
        return FAIL(err, IDEM_ERR_FORMAT,
                    "%s: an n-gram embedding (PLE) is given to a layer beyond the %d that there are", source,
                    model->config.n_layers);
    if (!model->layers[layer].ngrams)
        model->layers[layer].ngrams = model_alloc(model, sizeof(struct ngram_table));
    return model->layers[layer].ngrams ? IDEM_OK : FAIL_NO_MEMORY(err, "the model's layers");
}

static idem_status check_width(const char *source, const char *what, int width, int multiple,
                               idem_error *err) {
    if (width % multiple == 0) return IDEM_OK;
    return FAIL(err, IDEM_ERR_UNSUPPORTED, "%s: the %s is %d; idem needs a multiple of %d", source, what,
                width, multiple);
}

static idem_status check_attention(const struct attention_shape *shape, bool may_be_partial,
                                   const char *source, idem_error *err) {
    if (shape->head_size != 64 && shape->head_size != 128 && shape->head_size != 256)
        return FAIL(err, IDEM_ERR_UNSUPPORTED, "%s: the attention head size is %d; idem runs 64, 128 and 256",
                    source, shape->head_size);
    if (shape->n_kv_heads < 1 || shape->n_heads % shape->n_kv_heads)
        return FAIL(err, IDEM_ERR_FORMAT, "%s: %d attention heads cannot share %d key-value heads evenly",
                    source, shape->n_heads, shape->n_kv_heads);
    if (shape->rope_size == shape->head_size ||
        (may_be_partial && shape->rope_size > 0 && shape->rope_size < shape->head_size &&
         shape->rope_size % 16 == 0))
        return IDEM_OK;
    return FAIL(err, IDEM_ERR_UNSUPPORTED, "%s: rope turns %d of a head's %d values; idem needs %s", source,
                shape->rope_size, shape->head_size,
                may_be_partial ? "a multiple of 16 within the head" : "all of them in this architecture");
}

static idem_status settle_gdn(idem_model *model, const char *source, idem_error *err) {
    struct gdn_shape *shape = &model->config.gdn;
    bool has_gdn = false;
    for (int i = 0; i < model->config.n_layers; i++) has_gdn |= model->layers[i].kind == MIXER_GDN;
    if (!has_gdn)
        *shape = (struct gdn_shape){0};
    else if (shape->n_value_heads % shape->n_key_heads)
        return FAIL(err, IDEM_ERR_FORMAT,
                    "%s: %d linear-attention value heads cannot share %d key heads evenly", source,
                    shape->n_value_heads, shape->n_key_heads);
    return IDEM_OK;
}

static idem_status settle_experts(struct model_config *config, const char *source, idem_error *err) {
    struct moe_shape *shape = &config->moe;
    shape->width = config->hidden_size;
    if (shape->n_chosen > shape->n_experts)
        return FAIL(err, IDEM_ERR_FORMAT, "%s: a token cannot choose %d of %d experts", source,
                    shape->n_chosen, shape->n_experts);
    if (shape->n_experts > MAX_EXPERTS || shape->n_chosen > MAX_CHOSEN_EXPERTS)
        return FAIL(err, IDEM_ERR_UNSUPPORTED,
                    "%s: a token chooses %d of %d experts; idem runs at most %d of %d", source,
                    shape->n_chosen, shape->n_experts, MAX_CHOSEN_EXPERTS, MAX_EXPERTS);
    TRY(check_width(source, "hidden size of a mixture of experts", shape->width, EXPERT_WIDTH_MULTIPLE, err));
    return check_width(source, "size of an expert", shape->ffn_size, EXPERT_WIDTH_MULTIPLE, err);
}

static idem_status settle_hc(struct model_config *config, const char *source, idem_error *err) {
    config->hc.width = config->hidden_size;
    if (config->hc.n_streams < 2)
        return FAIL(err, IDEM_ERR_FORMAT, "%s: hyper-connections need at least 2 residual streams", source);
    TRY(check_width(source, "hidden size with hyper-connections", config->hc.width, STREAM_WIDTH_MULTIPLE,
                    err));
    return check_width(source, "rank of the hyper-connections", config->hc.rank, WIDTH_MULTIPLE, err);
}

idem_status model_set_budget(idem_model *model, const char *source, int n_tokens, idem_error *err) {
    int block_tokens = model->config.index.block_tokens;
    if (block_tokens < QSA_BLOCK || PAGE_TOKENS % block_tokens)
        return FAIL(err, IDEM_ERR_UNSUPPORTED,
                    "%s: the indexer's compression ratio is %d; idem runs powers of two from %d to %d",
                    source, block_tokens, QSA_BLOCK, PAGE_TOKENS);
    model->config.attention.n_kept_blocks = n_tokens / block_tokens;
    if (n_tokens % block_tokens == 0) return IDEM_OK;
    return FAIL(err, IDEM_ERR_FORMAT,
                "%s: the indexer's budget is %d tokens, which is no multiple of its blocks of %d", source,
                n_tokens, block_tokens);
}

static idem_status check_indexer(const struct model_config *config, const char *source, idem_error *err) {
    if (config->attention.rope_size > config->index.head_size)
        return FAIL(err, IDEM_ERR_FORMAT, "%s: rope turns %d values, but a head of the indexer has only %d",
                    source, config->attention.rope_size, config->index.head_size);
    return check_width(source, "head size of the indexer", config->index.head_size, WIDTH_MULTIPLE, err);
}

static idem_status settle_ngrams(idem_model *model, const char *source, idem_error *err) {
    struct model_config *config = &model->config;
    struct ngram_config *ngrams = &config->ngrams;
    bool has_table = false;
    for (int i = 0; i < config->n_layers; i++) {
        has_table |= model->layers[i].ngrams != NULL;
        if (model->layers[i].ngrams && model->layers[i].kind != MIXER_GDN)
            return FAIL(err, IDEM_ERR_FORMAT, "%s: an n-gram embedding (PLE) is given to an attention layer",
                        source);
    }
    if (!has_table) {
        *ngrams = (struct ngram_config){0};
        config->hc.ple_taps = 0;
        return IDEM_OK;
    }
    config->hc.ple_dilation = ngrams->size;
    if (ngrams->size < 2 || ngrams->size > MAX_NGRAM_SIZE || ngram_heads(ngrams) > MAX_NGRAM_HEADS)
        return FAIL(err, IDEM_ERR_UNSUPPORTED,
                    "%s: the n-grams are up to %d long, with %d heads a length; idem runs 2 to %d, with at "
                    "most %d heads in all",
                    source, ngrams->size, ngrams->heads_per_size, MAX_NGRAM_SIZE, MAX_NGRAM_HEADS);
    if (ngrams->row_width > MAX_NGRAM_WIDTH)
        return FAIL(err, IDEM_ERR_UNSUPPORTED,
                    "%s: the n-gram table has rows of %d values; idem takes at most %d", source,
                    ngrams->row_width, MAX_NGRAM_WIDTH);
    if (config->hc.ple_taps < 2 || config->hc.ple_taps > MAX_PLE_TAPS)
        return FAIL(err, IDEM_ERR_UNSUPPORTED,
                    "%s: the n-gram embedding's convolution is %d long; idem runs 2 to %d", source,
                    config->hc.ple_taps, MAX_PLE_TAPS);
    if (ngrams->eos < 0 || ngrams->eos >= config->n_vocab)
        return FAIL(err, IDEM_ERR_FORMAT, "%s: the n-grams' EOS token is %d, outside the vocabulary of %d",
                    source, ngrams->eos, config->n_vocab);
    return check_width(source, "size of the n-gram embedding", ngram_width(ngrams), WIDTH_MULTIPLE, err);
}

static idem_status settle_context(struct model_config *config, const char *source, double yarn_factor,
                                  idem_error *err) {
    struct rope_config *rope = &config->rope;
    if (!(rope->theta > 1 && rope->theta <= 1e30))
        return FAIL(err, IDEM_ERR_FORMAT,
                    "%s: the rope base (theta) is %g; it must be above 1 and at most 1e30", source,
                    rope->theta);
    if (!(rope->yarn_factor >= 1))
        return FAIL(err, IDEM_ERR_FORMAT, "%s: the YaRN factor is %g; it must be at least 1", source,
                    rope->yarn_factor);
    if (!rope->side_pairs[0]) rope->side_pairs[0] = 11;
    if (!rope->side_pairs[1]) rope->side_pairs[1] = 10;
    if (!rope->original_context) rope->original_context = config->max_context;
    if (yarn_factor != 0) rope->yarn_factor = yarn_factor;
    double context = rope->original_context * rope->yarn_factor;
    if (!(context <= MAX_CONTEXT))
        return FAIL(err, yarn_factor != 0 ? IDEM_ERR_ARGUMENT : IDEM_ERR_UNSUPPORTED,
                    "%s: a YaRN factor of %g stretches %d tokens beyond idem's limit of %d", source,
                    rope->yarn_factor, rope->original_context, MAX_CONTEXT);
    /* A file with YaRN states either the stretched context or the original one. */
    config->max_context = yarn_factor != 0 ? (int)context : MAX((int)context, config->max_context);
    return IDEM_OK;
}

idem_status model_settle_config(const struct loader *loader, const char *source, idem_error *err) {
    const struct architecture *architecture = loader->architecture;
    idem_model *model = loader->model;
    struct model_config *config = &model->config;
    config->attention.gated = architecture->is_hybrid;
    if (!(config->epsilon > 0 && config->epsilon < 1))
        return FAIL(err, IDEM_ERR_FORMAT, "%s: the norms' epsilon is %g; it must be between 0 and 1", source,
                    config->epsilon);
    TRY(check_width(source, "hidden size", config->hidden_size, WIDTH_MULTIPLE, err));
    TRY(check_width(source, "feed-forward size", config->ffn_size, WIDTH_MULTIPLE, err));
    TRY(check_attention(&config->attention, architecture->is_hybrid, source, err));
    TRY(settle_gdn(model, source, err));
    if (architecture->has_experts) TRY(settle_experts(config, source, err));
    if (architecture->is_qwen4) {
        TRY(settle_hc(config, source, err));
        TRY(check_indexer(config, source, err));
        TRY(settle_ngrams(model, source, err));
    }
    return settle_context(config, source, loader->options->yarn_factor, err);
}
