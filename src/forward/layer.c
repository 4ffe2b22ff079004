/* One layer: the n-gram embedding if it has one, then the mixer and the feed-forward block. Each block reads
 * the residual into NORMED and leaves its output in DELTA, which is added when the residual is next read. */
#include "forward/state.h"

/* The weights through which a block reads the residual. */
struct inlet {
    const float *norm;
    const struct matrix *down, *up; /* hyper-connections only */
    const struct matrix *reader;    /* the block's first matrix; NULL for the head */
};

static struct inlet mixer_inlet(const struct device_layer *layer) {
    return (struct inlet){layer->vectors[MIXER_NORM], layer->matrices[MIXER_HC_DOWN],
                          layer->matrices[MIXER_HC_UP], layer->matrices[MIXER_IN]};
}

static struct inlet ffn_inlet(const struct device_layer *layer) {
    return (struct inlet){layer->vectors[FFN_NORM], layer->matrices[FFN_HC_DOWN], layer->matrices[FFN_HC_UP],
                          layer->matrices[FFN_IN]};
}

static bool is_draft(const struct forward *forward, int index) {
    return index == forward->model->config.n_layers;
}

static const struct device_layer *device_layer(const struct forward *forward, int index) {
    return is_draft(forward, index) ? &forward->weights.draft : &forward->weights.layers[index];
}

static void *activations(const struct forward *forward, enum array name, int width, struct row_range rows) {
    return (uint8_t *)array(forward, name) +
           (size_t)rows.first * activation_row_bytes(forward->backend, width);
}

static void *hidden_rows(const struct forward *forward, enum array name, struct row_range rows) {
    return activations(forward, name, forward->model->config.hidden_size, rows);
}

static float *f32_rows(const struct forward *forward, enum array name, int width, struct row_range rows) {
    return (float *)array(forward, name) + (size_t)rows.first * (size_t)row_stride(width);
}

static void multiply(struct forward *forward, const char *stage, const struct matrix *matrix, const void *in,
                     int n_rows, void *out, bool f32_out) {
    backend_mark(forward->backend, stage);
    forward->backend->ops->matmul(forward->backend, matrix, in, n_rows, out, f32_out);
}

/* Adds the last block's output to the residual, if it has not been added, and makes the next one's input. */
static void read_residual(struct forward *forward, struct inlet inlet, bool has_delta, struct row_range rows,
                          enum array to) {
    struct backend *backend = forward->backend;
    const struct model_config *config = &forward->model->config;
    float *residual = f32_rows(forward, RESIDUAL, residual_width(config), rows);
    const void *delta = has_delta ? hidden_rows(forward, DELTA, rows) : NULL;
    void *out = hidden_rows(forward, to, rows), *wide = array(forward, WIDE);
    backend_mark(backend, "norm");
    backend_announce(backend, out, inlet.reader);
    if (!config->hc.width) {
        backend->ops->add_norm(backend, residual, delta, inlet.norm, config->epsilon, rows.count,
                               config->hidden_size, out);
        return;
    }
    float *low = f32_rows(forward, LOW, hc_low_width(&config->hc), rows);
    backend->ops->hc_add_norm(backend, residual, delta, low, inlet.norm, config->epsilon, rows.count, wide);
    backend_mark(backend, "streams down");
    backend->ops->hc_down(backend, inlet.down, wide, rows.count, low);
    backend_mark(backend, "streams mix");
    backend->ops->hc_mix(backend, inlet.up, low, wide, rows.count, out);
}

/* Is there a layer before this one, here or on another device? */
static bool follows_layer(const struct forward *forward, int index) {
    return !is_draft(forward, index) && (index > 0 || !forward->weights.embedding);
}

/* The host decodes the table's rows while a GPU is still at work on the earlier layers. */
static void add_ngrams(struct forward *forward, int index, const struct batch *batch,
                       const int32_t *const *sequences) {
    struct backend *backend = forward->backend;
    const struct model_config *config = &forward->model->config;
    const struct device_layer *layer = device_layer(forward, index);
    const struct ple_layer ple = {
        .key_norm = layer->vectors[PLE_KEY_NORM],
        .query_norm = layer->vectors[PLE_QUERY_NORM],
        .conv_norm = layer->vectors[PLE_CONV_NORM],
        .conv = layer->vectors[PLE_CONV],
        .epsilon = config->epsilon,
        .states = forward->slots + forward->places[index].ple_history,
        .slot_bytes = forward->layout.slot_bytes,
    };
    if (follows_layer(forward, index)) {
        backend_mark(backend, "norm");
        backend->ops->hc_add_norm(backend, array(forward, RESIDUAL), array(forward, DELTA),
                                  array(forward, LOW), NULL, config->epsilon, batch->n_rows, NULL);
    }
    backend_mark(backend, "ngram rows");
    ngram_embed(&config->ngrams, forward->model->layers[index].ngrams, batch, sequences, backend->pool,
                backend->activation_type, forward->ngram_embeddings);
    backend->ops->upload(backend, array(forward, HEADS), forward->ngram_embeddings,
                         (size_t)batch->n_rows * activation_row_bytes(backend, ngram_width(&config->ngrams)));
    multiply(forward, "ple in", layer->matrices[PLE_IN], array(forward, HEADS), batch->n_rows,
             array(forward, WIDE), false);
    backend_mark(backend, "ple");
    backend->ops->ple(backend, &ple, array(forward, WIDE), array(forward, RESIDUAL));
}

static void mix_gdn(struct forward *forward, int index, int n_rows) {
    const struct device_layer *layer = device_layer(forward, index);
    const struct gdn_layer gdn = {
        .conv = layer->vectors[GDN_CONV],
        .decay = layer->vectors[GDN_DECAY],
        .dt_bias = layer->vectors[GDN_DT_BIAS],
        .norm = layer->vectors[GDN_NORM],
        .epsilon = forward->model->config.epsilon,
        .states = forward->slots + forward->places[index].mixer,
        .slot_bytes = forward->layout.slot_bytes,
    };
    multiply(forward, "gdn in", layer->matrices[MIXER_IN], array(forward, NORMED), n_rows,
             array(forward, WIDE), false);
    backend_mark(forward->backend, "gdn");
    forward->backend->ops->gdn(forward->backend, &gdn, array(forward, WIDE), array(forward, HEADS));
}

static struct index_layer index_rows(struct forward *forward, int index, const void *in, int n_rows) {
    struct backend *backend = forward->backend;
    const struct device_layer *layer = device_layer(forward, index);
    const struct index_layer indexer = {
        .q_norm = layer->vectors[INDEX_Q_NORM],
        .k_norm = layer->vectors[INDEX_K_NORM],
        .epsilon = forward->model->config.epsilon,
        .rope = forward->rope.table,
        .keys = forward->pages + forward->places[index].block_keys,
        .mapped_keys = mapped_part(forward, forward->places[index].block_keys),
        .page_bytes = forward->layout.page_bytes,
        .states = forward->slots + forward->places[index].mixer,
        .slot_bytes = forward->layout.slot_bytes,
    };
    multiply(forward, "index in", layer->matrices[INDEX_IN], in, n_rows, array(forward, WIDE), false);
    backend_mark(backend, "index");
    backend->ops->index(backend, &indexer, array(forward, WIDE));
    return indexer;
}

/* The draft layer's row at position 0 has no hidden row to pair with, and was never trained. */
static struct attention_layer describe_attention(const struct forward *forward, int index) {
    const struct device_layer *layer = device_layer(forward, index);
    return (struct attention_layer){
        .q_norm = layer->vectors[Q_NORM],
        .k_norm = layer->vectors[K_NORM],
        .epsilon = forward->model->config.epsilon,
        .rope = forward->rope.table,
        .pages = forward->pages + forward->places[index].kv,
        .mapped_pages = mapped_part(forward, forward->places[index].kv),
        .page_bytes = forward->layout.page_bytes,
        .hides_first_key = is_draft(forward, index),
    };
}

static void mix_attention(struct forward *forward, int index, int n_rows) {
    struct backend *backend = forward->backend;
    const struct device_layer *layer = device_layer(forward, index);
    struct attention_layer attention = describe_attention(forward, index);
    if (layer->matrices[INDEX_IN]) {
        const struct index_layer indexer = index_rows(forward, index, array(forward, NORMED), n_rows);
        backend_mark(backend, "select");
        backend->ops->select_blocks(backend, &indexer, array(forward, WIDE), array(forward, SELECTED), NULL,
                                    0);
        attention.selected = array(forward, SELECTED);
    }
    multiply(forward, "attention in", layer->matrices[MIXER_IN], array(forward, NORMED), n_rows,
             array(forward, WIDE), false);
    backend_mark(backend, "attention");
    backend->ops->attention(backend, &attention, array(forward, WIDE), array(forward, HEADS));
}

void forward_draft_keys(struct forward *forward, int n_rows) {
    const struct device_weights *weights = &forward->weights;
    int index = forward->model->config.n_layers;
    const struct attention_layer attention = describe_attention(forward, index);
    read_residual(forward, mixer_inlet(&weights->draft), false, (struct row_range){0, n_rows}, DELTA);
    if (weights->draft.matrices[INDEX_IN]) index_rows(forward, index, array(forward, DELTA), n_rows);
    multiply(forward, "draft keys", weights->draft_ends.matrices[DRAFT_KV], array(forward, DELTA), n_rows,
             array(forward, WIDE), false);
    forward->backend->ops->append_kv(forward->backend, &attention, array(forward, WIDE));
}

static void feed_forward(struct forward *forward, const struct device_layer *layer, struct row_range rows) {
    struct backend *backend = forward->backend;
    void *in = hidden_rows(forward, NORMED, rows), *out = hidden_rows(forward, DELTA, rows);
    const struct product_call inner = {layer->matrices[FFN_IN], in, array(forward, WIDE), false};
    const struct product_call outer = {layer->matrices[FFN_OUT], inner.out, out, false};
    backend_mark(backend, "ffn in");
    backend_announce(backend, inner.out, outer.matrix);
    if (!layer->experts) {
        backend_multiply(backend, &inner, rows.count);
        backend_mark(backend, "ffn out");
        backend_multiply(backend, &outer, rows.count);
        return;
    }
    const struct product_call pair[] = {{layer->matrices[ROUTER], in, array(forward, ROUTES), true}, inner};
    backend->ops->matmul_pair(backend, pair, rows.count);
    backend_mark(backend, "experts");
    backend->ops->moe(backend, layer->experts, array(forward, ROUTES), in, rows.count, out, &outer);
}

void forward_layer(struct forward *forward, int index, const struct batch *batch,
                   const int32_t *const *sequences, struct row_range kept) {
    const idem_model *model = forward->model;
    const struct layer_weights *host =
        is_draft(forward, index) ? &model->draft->layer : &model->layers[index];
    const struct device_layer *layer = device_layer(forward, index);
    struct backend *backend = forward->backend;
    if (layer_is_offloaded(layer)) backend->ops->enter_layer(backend);
    if (host->ngrams) add_ngrams(forward, index, batch, sequences);
    read_residual(forward, mixer_inlet(layer), follows_layer(forward, index) && !host->ngrams,
                  (struct row_range){0, batch->n_rows}, NORMED);
    backend_announce(backend, array(forward, HEADS), layer->matrices[MIXER_OUT]);
    if (host->kind == MIXER_GDN)
        mix_gdn(forward, index, batch->n_rows);
    else
        mix_attention(forward, index, batch->n_rows);
    const void *heads = activations(forward, HEADS, host->matrices[MIXER_OUT].parts[0].n_cols, kept);
    multiply(forward, "mixer out", layer->matrices[MIXER_OUT], heads, kept.count,
             hidden_rows(forward, DELTA, kept), false);
    read_residual(forward, ffn_inlet(layer), true, kept, NORMED);
    feed_forward(forward, layer, kept);
    if (layer_is_offloaded(layer)) backend->ops->leave_layer(backend);
}

void forward_finish(struct forward *forward, const struct device_layer *ends, struct row_range rows) {
    read_residual(forward, mixer_inlet(ends), true, rows, NORMED);
}
