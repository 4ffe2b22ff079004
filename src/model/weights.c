/* Which weights a model has, and their shapes. */
#include "model/load/lora.h"

/* The first failure is kept, and later requests do nothing. */
struct filler {
    struct loader *loader;
    idem_model *model; /* the loader's */
    const struct weight_source *source;
    int layer;
    uint64_t n_bytes;
    idem_status status;
    idem_error *err;
};

static bool fills_draft(const struct filler *filler) {
    return filler->layer == filler->model->config.n_layers;
}

static void count(struct filler *filler, enum tensor_type type, struct weight weight) {
    size_t n_values = (size_t)weight.n_rows * (size_t)weight.n_cols;
    filler->n_bytes += type_bytes(type, n_values);
    if (fills_draft(filler)) return;
    filler->model->info.n_parameters += n_values;
    filler->loader->type_bytes[type] += type_bytes(type, n_values);
}

static void take_tensor(struct filler *filler, struct weight weight, struct tensor *out) {
    if (filler->status != IDEM_OK) return;
    filler->status = filler->source->matrix(filler->source->context, weight, out, filler->err);
    if (filler->status == IDEM_OK && filler->loader->adapter && !fills_draft(filler))
        filler->status = adapter_merge(filler->loader, weight, out, filler->err);
    if (filler->status == IDEM_OK) count(filler, out->type, weight);
}

static void add_part(struct filler *filler, struct matrix_spec *spec, enum role role, int n_rows,
                     int n_cols) {
    take_tensor(filler, (struct weight){role, filler->layer, n_rows, n_cols, 0},
                &spec->parts[spec->n_parts++]);
}

static void *take_memory(struct filler *filler, size_t n_bytes) {
    if (filler->status != IDEM_OK) return NULL;
    void *memory = model_alloc(filler->model, n_bytes);
    if (!memory) filler->status = FAIL_NO_MEMORY(filler->err, "the model's weights");
    return memory;
}

static float *take_rows(struct filler *filler, enum role role, int n_rows, int n_cols) {
    struct weight weight = {role, filler->layer, n_rows, n_cols, 0};
    float *values = take_memory(filler, (size_t)n_rows * (size_t)n_cols * sizeof *values);
    if (!values) return NULL;
    filler->status = filler->source->vector(filler->source->context, weight, values, filler->err);
    count(filler, TYPE_F32, weight);
    return values;
}

static struct vector take_vector(struct filler *filler, enum role role, int n_values) {
    return (struct vector){take_rows(filler, role, 1, n_values), n_values};
}

/* Sources give [channel][tap]; back ends take [tap][channel]. */
static struct vector take_conv(struct filler *filler, enum role role, int width, int n_taps) {
    const float *by_channel = take_rows(filler, role, width, n_taps);
    float *by_tap = take_memory(filler, (size_t)width * (size_t)n_taps * sizeof *by_tap);
    for (int tap = 0; by_channel && by_tap && tap < n_taps; tap++)
        for (int i = 0; i < width; i++) by_tap[tap * width + i] = by_channel[i * n_taps + tap];
    return (struct vector){by_tap, width * n_taps};
}

static void fill_gdn(struct filler *filler, struct layer_weights *layer) {
    const struct gdn_shape *shape = &filler->model->config.gdn;
    int hidden = filler->model->config.hidden_size;
    struct matrix_spec *in = &layer->matrices[MIXER_IN];
    add_part(filler, in, ROLE_GDN_QKV, gdn_conv_width(shape), hidden);
    add_part(filler, in, ROLE_GDN_Z, gdn_output_width(shape), hidden);
    add_part(filler, in, ROLE_GDN_B, shape->n_value_heads, hidden);
    add_part(filler, in, ROLE_GDN_A, shape->n_value_heads, hidden);
    add_part(filler, &layer->matrices[MIXER_OUT], ROLE_GDN_OUT, hidden, gdn_output_width(shape));
    layer->vectors[GDN_CONV] = take_conv(filler, ROLE_GDN_CONV, gdn_conv_width(shape), GDN_CONV_TAPS);
    layer->vectors[GDN_DECAY] = take_vector(filler, ROLE_GDN_DECAY, shape->n_value_heads);
    layer->vectors[GDN_DT_BIAS] = take_vector(filler, ROLE_GDN_DT_BIAS, shape->n_value_heads);
    layer->vectors[GDN_NORM] = take_vector(filler, ROLE_GDN_NORM, GDN_HEAD_SIZE);
}

static void fill_attention(struct filler *filler, struct layer_weights *layer) {
    const struct attention_shape *shape = &filler->model->config.attention;
    int hidden = filler->model->config.hidden_size;
    struct matrix_spec *in = &layer->matrices[MIXER_IN];
    add_part(filler, in, ROLE_Q, attention_query_width(shape), hidden);
    add_part(filler, in, ROLE_K, shape->n_kv_heads * shape->head_size, hidden);
    add_part(filler, in, ROLE_V, shape->n_kv_heads * shape->head_size, hidden);
    add_part(filler, &layer->matrices[MIXER_OUT], ROLE_ATTENTION_OUT, hidden, attention_output_width(shape));
    if (!filler->loader->architecture->has_head_norms) return;
    layer->vectors[Q_NORM] = take_vector(filler, ROLE_Q_NORM, shape->head_size);
    layer->vectors[K_NORM] = take_vector(filler, ROLE_K_NORM, shape->head_size);
    if (!shape->n_kept_blocks) return;
    const struct index_shape *index = &filler->model->config.index;
    add_part(filler, &layer->matrices[INDEX_IN], ROLE_INDEX_Q, index_query_width(index), hidden);
    add_part(filler, &layer->matrices[INDEX_IN], ROLE_INDEX_K, index->head_size, hidden);
    layer->vectors[INDEX_Q_NORM] = take_vector(filler, ROLE_INDEX_Q_NORM, index->head_size);
    layer->vectors[INDEX_K_NORM] = take_vector(filler, ROLE_INDEX_K_NORM, index->head_size);
}

static void fill_swiglu(struct filler *filler, struct layer_weights *layer, enum role gate, enum role up,
                        enum role down) {
    const struct model_config *config = &filler->model->config;
    layer->matrices[FFN_IN].swiglu = true;
    add_part(filler, &layer->matrices[FFN_IN], gate, config->ffn_size, config->hidden_size);
    add_part(filler, &layer->matrices[FFN_IN], up, config->ffn_size, config->hidden_size);
    add_part(filler, &layer->matrices[FFN_OUT], down, config->hidden_size, config->ffn_size);
}

static const struct tensor *take_experts(struct filler *filler, enum role role, int n_rows, int n_cols) {
    int n_experts = filler->model->config.moe.n_experts;
    struct tensor *tensors = take_memory(filler, (size_t)n_experts * sizeof *tensors);
    for (int i = 0; tensors && i < n_experts && filler->status == IDEM_OK; i++) {
        take_tensor(filler, (struct weight){role, filler->layer, n_rows, n_cols, i}, &tensors[i]);
        if (filler->status == IDEM_OK && tensors[i].type != tensors[0].type)
            filler->status = FAIL(filler->err, IDEM_ERR_UNSUPPORTED,
                                  "%s: in layer %d, expert 0 is %s and expert %d is %s; idem needs one type",
                                  filler->model->info.path, filler->layer, type_info(tensors[0].type)->name,
                                  i, type_info(tensors[i].type)->name);
    }
    return tensors;
}

static void fill_moe(struct filler *filler, struct layer_weights *layer) {
    const struct moe_shape *shape = &filler->model->config.moe;
    add_part(filler, &layer->matrices[ROUTER], ROLE_ROUTER, shape->n_experts, shape->width);
    add_part(filler, &layer->matrices[ROUTER], ROLE_SHARED_SHARE, 1, shape->width);
    fill_swiglu(filler, layer, ROLE_SHARED_GATE, ROLE_SHARED_UP, ROLE_SHARED_DOWN);
    layer->experts.shape = *shape;
    layer->experts.gate = take_experts(filler, ROLE_EXPERT_GATE, shape->ffn_size, shape->width);
    layer->experts.up = take_experts(filler, ROLE_EXPERT_UP, shape->ffn_size, shape->width);
    layer->experts.down = take_experts(filler, ROLE_EXPERT_DOWN, shape->width, shape->ffn_size);
}

/* The weights through which a block reads the residual: a norm, or a hyper-connection. */
struct inlet_roles {
    enum role plain_norm, hc_norm, down, up, inject;
    enum layer_vector norm_at;
    enum layer_matrix down_at, up_at;
};

static const struct inlet_roles MIXER_INLET = {ROLE_MIXER_NORM,  ROLE_MIXER_HC_NORM,   ROLE_MIXER_HC_DOWN,
                                               ROLE_MIXER_HC_UP, ROLE_MIXER_HC_INJECT, MIXER_NORM,
                                               MIXER_HC_DOWN,    MIXER_HC_UP};
static const struct inlet_roles FFN_INLET = {ROLE_FFN_NORM,  ROLE_FFN_HC_NORM,   ROLE_FFN_HC_DOWN,
                                             ROLE_FFN_HC_UP, ROLE_FFN_HC_INJECT, FFN_NORM,
                                             FFN_HC_DOWN,    FFN_HC_UP};
static const struct inlet_roles FINAL_INLET = {
    ROLE_FINAL_NORM, ROLE_FINAL_HC_NORM, ROLE_FINAL_HC_DOWN, ROLE_FINAL_HC_UP,
    N_ROLES,         MIXER_NORM,         MIXER_HC_DOWN,      MIXER_HC_UP};

static const struct inlet_roles DRAFT_INLET = {
    ROLE_DRAFT_NORM, ROLE_DRAFT_HC_NORM, ROLE_DRAFT_HC_DOWN, ROLE_DRAFT_HC_UP,
    N_ROLES,         MIXER_NORM,         MIXER_HC_DOWN,      MIXER_HC_UP};

static void fill_inlet(struct filler *filler, struct layer_weights *layer, const struct inlet_roles *roles) {
    const struct hc_shape *shape = &filler->model->config.hc;
    int width = residual_width(&filler->model->config);
    layer->vectors[roles->norm_at] =
        take_vector(filler, shape->width ? roles->hc_norm : roles->plain_norm, width);
    if (!shape->width) return;
    struct matrix_spec *down = &layer->matrices[roles->down_at], *up = &layer->matrices[roles->up_at];
    add_part(filler, down, roles->down, shape->rank, width);
    if (roles->inject != N_ROLES) {
        add_part(filler, down, roles->inject, shape->n_streams, width);
    } else {
        /* The head writes nothing back. Any rows will do to give its down-projection the usual width. */
        down->parts[down->n_parts] = down->parts[0];
        down->parts[down->n_parts++].n_rows = shape->n_streams;
    }
    up->is_hc_gate = true;
    add_part(filler, up, roles->up, width, shape->rank);
}

static void fill_ple(struct filler *filler, struct layer_weights *layer) {
    const struct model_config *config = &filler->model->config;
    int width = residual_width(config), n_inputs = ngram_width(&config->ngrams);
    add_part(filler, &layer->matrices[PLE_IN], ROLE_PLE_KEY, width, n_inputs);
    add_part(filler, &layer->matrices[PLE_IN], ROLE_PLE_VALUE, config->hidden_size, n_inputs);
    layer->vectors[PLE_KEY_NORM] = take_vector(filler, ROLE_PLE_KEY_NORM, width);
    layer->vectors[PLE_QUERY_NORM] = take_vector(filler, ROLE_PLE_QUERY_NORM, width);
    layer->vectors[PLE_CONV_NORM] = take_vector(filler, ROLE_PLE_CONV_NORM, width);
    layer->vectors[PLE_CONV] = take_conv(filler, ROLE_PLE_CONV, width, config->hc.ple_taps);
    if (filler->status == IDEM_OK)
        filler->status =
            filler->source->table(filler->source->context, filler->layer, layer->ngrams, filler->err);
}

static void fill_layer(struct filler *filler, struct layer_weights *layer) {
    if (layer->ngrams) fill_ple(filler, layer);
    fill_inlet(filler, layer, &MIXER_INLET);
    if (layer->kind == MIXER_GDN)
        fill_gdn(filler, layer);
    else
        fill_attention(filler, layer);
    fill_inlet(filler, layer, &FFN_INLET);
    if (filler->model->config.moe.n_experts)
        fill_moe(filler, layer);
    else
        fill_swiglu(filler, layer, ROLE_FFN_GATE, ROLE_FFN_UP, ROLE_FFN_DOWN);
}

idem_status model_fill_weights(struct loader *loader, const struct weight_source *source, idem_error *err) {
    idem_model *model = loader->model;
    const struct model_config *config = &model->config;
    struct filler filler = {loader, model, .source = source, .layer = -1, .err = err};
    add_part(&filler, &model->embedding, ROLE_EMBEDDING, config->n_vocab, config->hidden_size);
    if (model->tied)
        model->head = model->embedding;
    else
        add_part(&filler, &model->head, ROLE_HEAD, config->n_vocab, config->hidden_size);
    fill_inlet(&filler, &model->final, &FINAL_INLET);
    for (filler.layer = 0; filler.layer < config->n_layers; filler.layer++)
        fill_layer(&filler, &model->layers[filler.layer]);
    return filler.status;
}

idem_status model_fill_draft(struct loader *loader, const struct weight_source *source, idem_error *err) {
    idem_model *model = loader->model;
    const struct model_config *config = &model->config;
    struct filler filler = {loader, model, .source = source, .layer = config->n_layers, .err = err};
    struct draft_weights *draft = take_memory(&filler, sizeof *draft);
    if (!draft) return filler.status;
    struct layer_weights *ends = &draft->ends;
    ends->vectors[DRAFT_TOKEN_NORM] = take_vector(&filler, ROLE_DRAFT_TOKEN_NORM, config->hidden_size);
    ends->vectors[DRAFT_HIDDEN_NORM] = take_vector(&filler, ROLE_DRAFT_HIDDEN_NORM, residual_width(config));
    add_part(&filler, &ends->matrices[DRAFT_IN], ROLE_DRAFT_IN, config->hidden_size, 2 * config->hidden_size);
    draft->layer.kind = MIXER_ATTENTION;
    fill_layer(&filler, &draft->layer);
    fill_inlet(&filler, ends, &DRAFT_INLET);
    TRY(filler.status);
    const struct tensor *qkv = draft->layer.matrices[MIXER_IN].parts;
    ends->matrices[DRAFT_KV] = (struct matrix_spec){.parts = {qkv[1], qkv[2]}, .n_parts = 2};
    if (!model->tied) draft->embedding = model->embedding;
    model->draft = draft;
    model->info.mtp_bytes = filler.n_bytes;
    model->info.mtp_problem = NULL;
    return IDEM_OK;
}

idem_status model_excuse_draft(idem_model *model, const idem_error *cause, idem_error *err) {
    model->info.mtp_problem = model_keep_text(model, cause->message);
    return model->info.mtp_problem ? IDEM_OK : FAIL_NO_MEMORY(err, "the model's description");
}
