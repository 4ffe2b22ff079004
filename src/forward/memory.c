/* Planning and taking the memory of the forward pass. */
#include <stdlib.h>

#include "forward/state.h"

/* Returns where the new part starts. */
static size_t append(size_t *n_bytes, size_t part_bytes) {
    size_t start = *n_bytes;
    *n_bytes += ROUND_UP(part_bytes, 256);
    return start;
}

static struct layer_place place_layer(const struct model_config *config, const struct layer_weights *layer,
                                      const struct backend *backend, struct layout *layout) {
    struct layer_place place = {0};
    if (layer->kind == MIXER_GDN)
        place.mixer = append(&layout->slot_bytes, backend->ops->gdn_state_bytes(backend, &config->gdn));
    else
        place.kv = append(&layout->page_bytes, backend->ops->kv_page_bytes(backend, &config->attention));
    if (layer->matrices[INDEX_IN].n_parts) {
        size_t key_bytes = activation_row_bytes(backend, config->index.head_size);
        place.block_keys = append(&layout->page_bytes, (size_t)index_page_blocks(&config->index) * key_bytes);
        place.mixer = append(&layout->slot_bytes, (size_t)index_kept_keys(&config->index) * key_bytes);
    }
    if (layer->ngrams) {
        size_t row_bytes = activation_row_bytes(backend, residual_width(config));
        place.ple_history = append(&layout->slot_bytes, (size_t)ple_kept_rows(&config->hc) * row_bytes);
    }
    return place;
}

static size_t f32_row_bytes(int width) { return (size_t)row_stride(width) * sizeof(float); }

/* Every row that draws can have a mask, and one of them an adjustment for every token. */
size_t forward_list_bytes(const idem_model *model, const struct forward_limits *limits) {
    size_t n_rows = (size_t)limits->max_logit_rows, n_vocab = (size_t)model->config.n_vocab;
    size_t n_masks = MIN(n_rows, (size_t)limits->max_sequences);
    n_rows = MAX(n_rows, model->draft ? IDEM_MAX_DRAFTS * (size_t)max_drafting(limits) : 0);
    return n_rows * (sizeof(struct sample_row) + sizeof(int32_t)) +
           n_masks * mask_words(model->config.n_vocab) * sizeof(uint32_t) +
           n_vocab * sizeof(struct adjustment);
}

static int tower_block_rows(const struct backend *backend, const struct forward_limits *limits) {
    return MAX(MIN(limits->max_rows, backend->default_chunk) / TOWER_TILE, 1) * TOWER_TILE;
}

/* An image has at most as many tokens as a sequence. */
static void lay_out_tower(const idem_model *model, const struct backend *backend,
                          const struct forward_limits *limits, struct layout *layout) {
    const struct tower *tower = model->tower;
    size_t n_tokens = (size_t)MIN(model->info.max_image_tokens, limits->max_context),
           n_patches = 4 * n_tokens;
    int width = tower_width(&tower->shape);
    layout->tower_rows = tower_block_rows(backend, limits);
    layout->tower_rope_bytes = 2 * n_tokens * (size_t)tower->shape.head_size / 2 * sizeof(float);
    size_t n_rows = MIN((size_t)layout->tower_rows, n_patches), n_bytes = 0;
    size_t head_bytes = backend->ops->tower_heads_bytes(backend, &tower->shape, (int)n_patches);
    size_t end_bytes = MAX(n_patches * PATCH_VALUES, n_tokens * f32_row_bytes(model->config.hidden_size));
    int widest = MAX(MAX(3 * width, tower->ffn_size), PATCH_VALUES);
    layout->offsets[TOWER_HEADS] = append(&n_bytes, MAX(head_bytes, end_bytes));
    layout->offsets[TOWER_ATTENDED] = append(&n_bytes, n_patches * activation_row_bytes(backend, width));
    layout->offsets[TOWER_NARROW] = append(&n_bytes, n_rows * activation_row_bytes(backend, width));
    layout->offsets[TOWER_WIDE] = append(&n_bytes, n_rows * activation_row_bytes(backend, widest));
    layout->array_bytes = MAX(layout->array_bytes, n_bytes);
    layout->offsets[TOWER_RESIDUAL] = append(&layout->array_bytes, n_patches * f32_row_bytes(width));
    layout->offsets[TOWER_ROPE] = append(&layout->array_bytes, layout->tower_rope_bytes);
}

/* A slice without the tower meets its images too. */
static int count_spare_rope_rows(const idem_model *model, const struct forward_limits *limits) {
    return model->info.max_image_tokens
               ? limits->max_rows + limits->max_sequences * rope_lookback(&model->config)
               : 0;
}

/* `places` may be NULL. */
static struct layout lay_out(const idem_model *model, const struct backend *backend,
                             const struct forward_limits *limits, struct layer_place *places) {
    const struct model_config *config = &model->config;
    struct layout layout = {0};
    int wide = MAX(config->ffn_size, config->hc.width * config->hc.n_streams),
        heads = ngram_width(&config->ngrams);
    for (int i = 0; i < config->n_layers + (model->draft != NULL); i++) {
        const struct layer_weights *layer = i < config->n_layers ? &model->layers[i] : &model->draft->layer;
        if (i == config->n_layers) {
            append(&layout.slot_bytes,
                   DRAFT_KEPT_ROWS * activation_row_bytes(backend, residual_width(config)));
            wide = MAX(wide, 2 * residual_width(config));
            heads = MAX(heads, 2 * config->hidden_size);
        }
        wide = MAX(wide, matrix_spec_outputs(&layer->matrices[MIXER_IN]));
        wide = MAX(wide, matrix_spec_outputs(&layer->matrices[INDEX_IN]));
        wide = MAX(wide, matrix_spec_outputs(&layer->matrices[PLE_IN]));
        heads = MAX(heads, layer->matrices[MIXER_OUT].parts[0].n_cols);
        struct layer_place place = place_layer(config, layer, backend, &layout);
        if (places) places[i] = place;
        if (i < config->n_layers) layout.trunk_bytes = layout.slot_bytes;
    }
    size_t n_rows = (size_t)limits->max_rows, n_logit_rows = (size_t)limits->max_logit_rows;
    size_t hidden_bytes = activation_row_bytes(backend, config->hidden_size);
    size_t *carried = layout.carried_row_bytes, n_pass_rows = (size_t)limits->max_pass_rows;
    carried[RESIDUAL] = f32_row_bytes(residual_width(config));
    carried[DELTA] = hidden_bytes;
    carried[LOW] = config->hc.width ? f32_row_bytes(hc_low_width(&config->hc)) : 0;
    if (!model->head.n_parts) n_logit_rows = n_pass_rows = 0;
    layout.head_input = n_pass_rows ? KEPT : NORMED;
    const size_t sizes[TOWER_HEADS] = {
        [RESIDUAL] = n_rows * carried[RESIDUAL],
        [DELTA] = n_rows * carried[DELTA],
        [LOW] = n_rows * carried[LOW],
        [NORMED] = n_rows * hidden_bytes,
        [WIDE] = n_rows * activation_row_bytes(backend, wide),
        [HEADS] = n_rows * activation_row_bytes(backend, heads),
        [ROUTES] = config->moe.n_experts ? n_rows * f32_row_bytes(config->moe.n_experts + 1) : 0,
        [SELECTED] = n_rows * (size_t)config->attention.n_kept_blocks * sizeof(int32_t),
        [KEPT] = n_pass_rows * hidden_bytes,
        [GATHERED] = n_logit_rows * hidden_bytes,
        [LOGITS] = n_logit_rows * f32_row_bytes(config->n_vocab),
        [LISTS] = n_logit_rows ? forward_list_bytes(model, limits) : 0,
        [SUMMARIES] = n_logit_rows * sizeof(struct logit_summary),
        [DRAWN] = n_logit_rows * (model->draft ? IDEM_MAX_DRAFTS : 1) * sizeof(int32_t),
    };
    for (int i = 0; i < TOWER_HEADS; i++) layout.offsets[i] = append(&layout.array_bytes, sizes[i]);
    if (model->tower) lay_out_tower(model, backend, limits, &layout);
    return layout;
}

static int list_matrices(const struct layer_weights *layer, struct matrix_spec *matrices) {
    int n_matrices = 0;
    for (int i = 0; i < N_LAYER_MATRICES; i++)
        if (layer->matrices[i].n_parts) matrices[n_matrices++] = layer->matrices[i];
    return n_matrices;
}

/* Returns the workload's list of matrices, for the caller to free, or NULL if memory ran out. */
static struct matrix_spec *describe_workload(const idem_model *model, const struct backend *backend,
                                             const struct forward_limits *limits, struct workload *workload) {
    const struct model_config *config = &model->config;
    int n_tower_layers = count_tower_layers(model);
    struct matrix_spec *matrices =
        malloc((N_LAYER_MATRICES * (size_t)(config->n_layers + n_tower_layers + 3) + 1) * sizeof *matrices);
    if (!matrices) return NULL;
    int n_matrices = 0;
    for (int i = 0; i < config->n_layers; i++)
        n_matrices += list_matrices(&model->layers[i], matrices + n_matrices);
    n_matrices += list_matrices(&model->final, matrices + n_matrices);
    if (model->draft) {
        n_matrices += list_matrices(&model->draft->layer, matrices + n_matrices);
        n_matrices += list_matrices(&model->draft->ends, matrices + n_matrices);
    }
    for (int i = 0; i < n_tower_layers; i++)
        n_matrices += list_matrices(&model->tower->layers[i], matrices + n_matrices);
    if (model->head.n_parts) matrices[n_matrices++] = model->head;
    *workload = (struct workload){
        .max_rows = limits->max_rows,
        .max_spans = MIN(limits->max_sequences, limits->max_rows),
        .max_context = limits->max_context,
        .max_logit_rows = limits->max_logit_rows,
        .n_vocab = config->n_vocab,
        .gdn = config->gdn,
        .attention = config->attention,
        .index = config->index,
        .matrices = matrices,
        .n_matrices = n_matrices,
        .moe = config->moe,
        .hc = config->hc,
        .paired_width = model->draft ? residual_width(config) : 0,
        .max_tower_rows = model->tower ? tower_block_rows(backend, limits) : 0,
    };
    for (int i = 0; i < config->n_layers; i++) {
        if (model->layers[i].kind != MIXER_ATTENTION && !model->draft) continue; /* a slice may have none */
        workload->n_pages = limits->n_pages;
        workload->n_mapped_pages = limits->n_mapped_pages;
    }
    return matrices;
}

idem_status forward_measure(const idem_model *model, const struct backend *backend,
                            const struct forward_limits *limits, struct forward_bytes *bytes,
                            idem_error *err) {
    struct offload_bytes weights;
    TRY(device_weights_measure(model, backend, limits->placement, &weights, err));
    struct workload workload;
    struct matrix_spec *matrices = describe_workload(model, backend, limits, &workload);
    if (!matrices) return FAIL_NO_MEMORY(err, "the list of matrices");
    struct layout layout = lay_out(model, backend, limits, NULL);
    bytes->weights = weights.device;
    bytes->host = weights.host;
    bytes->page = layout.page_bytes;
    bytes->slot = layout.slot_bytes;
    bytes->scratch = layout.array_bytes +
                     rope_bytes(&model->config, limits->max_context + count_spare_rope_rows(model, limits)) +
                     backend->ops->scratch_bytes(backend, &workload);
    free(matrices);
    return IDEM_OK;
}

/* Takes nothing for 0 bytes. */
static idem_status take_bytes(struct backend *backend, size_t n_bytes, uint8_t **device, idem_error *err) {
    void *memory = NULL;
    if (n_bytes) TRY(backend->ops->alloc(backend, n_bytes, &memory, err));
    *device = memory;
    return IDEM_OK;
}

static idem_status take_memory(struct forward *forward, const struct forward_limits *limits,
                               idem_error *err) {
    struct backend *backend = forward->backend;
    const struct model_config *config = &forward->model->config;
    const struct layout *layout = &forward->layout;
    forward->places = malloc(((size_t)config->n_layers + 1) * sizeof *forward->places);
    forward->spans = malloc((size_t)limits->max_sequences * sizeof *forward->spans);
    if (!forward->places || !forward->spans) return FAIL_NO_MEMORY(err, "the layers");
    forward->layout = lay_out(forward->model, backend, limits, forward->places);
    if (layout->tower_rope_bytes) {
        forward->tower_angles = malloc(layout->tower_rope_bytes);
        if (!forward->tower_angles) return FAIL_NO_MEMORY(err, "the vision tower");
    }
    if (config->ngrams.size) {
        forward->ngram_embeddings =
            malloc((size_t)limits->max_rows * activation_row_bytes(backend, ngram_width(&config->ngrams)));
        if (!forward->ngram_embeddings) return FAIL_NO_MEMORY(err, "the n-gram embeddings");
    }
    struct workload workload;
    struct matrix_spec *matrices = describe_workload(forward->model, backend, limits, &workload);
    if (!matrices) return FAIL_NO_MEMORY(err, "the list of matrices");
    idem_status status = backend->ops->prepare(backend, &workload, err);
    free(matrices);
    TRY(status);
    TRY(take_bytes(backend, layout->array_bytes, &forward->arrays, err));
    size_t mapped_bytes = (size_t)limits->n_mapped_pages * layout->page_bytes;
    TRY(take_bytes(backend, (size_t)limits->n_pages * layout->page_bytes - mapped_bytes, &forward->pages,
                   err));
    if (mapped_bytes) TRY(backend->ops->map(backend, mapped_bytes, &forward->mapped_pages, err));
    TRY(take_bytes(backend, (size_t)limits->n_slots * layout->slot_bytes, &forward->slots, err));
    TRY(rope_open(&forward->rope, config, limits->max_context, count_spare_rope_rows(forward->model, limits),
                  backend, err));
    TRY(device_weights_open(&forward->weights, forward->model, backend, limits->placement, err));
    return backend->ops->sync(backend, err);
}

idem_status forward_open(const idem_model *model, struct backend *backend,
                         const struct forward_limits *limits, struct forward **out, idem_error *err) {
    struct forward *forward = *out = malloc(sizeof *forward);
    if (!forward) return FAIL_NO_MEMORY(err, "the forward pass");
    *forward = (struct forward){.model = model, .backend = backend, .limits = *limits};
    idem_status status = take_memory(forward, limits, err);
    if (status != IDEM_OK) {
        forward_close(forward);
        *out = NULL;
    }
    return status;
}

void forward_close(struct forward *forward) {
    if (!forward) return;
    struct backend *backend = forward->backend;
    device_weights_close(&forward->weights, backend);
    rope_close(&forward->rope, backend);
    backend->ops->release(backend, forward->slots);
    backend->ops->release(backend, forward->pages);
    if (forward->mapped_pages.host) backend->ops->unmap(backend, &forward->mapped_pages);
    backend->ops->release(backend, forward->arrays);
    free(forward->ngram_embeddings);
    free(forward->tower_angles);
    free(forward->spans);
    free(forward->places);
    free(forward);
}

struct forward_memory forward_memory(const struct forward *forward) {
    return (struct forward_memory){forward->pages,
                                   forward->slots,
                                   forward->layout.page_bytes,
                                   forward->layout.slot_bytes,
                                   forward->mapped_pages.device,
                                   forward->backend,
                                   forward->mapped_pages.host,
                                   forward->layout.trunk_bytes};
}

int forward_tower_rows(const struct forward *forward) { return forward->layout.tower_rows; }
