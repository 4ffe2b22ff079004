/* Which weights a vision tower has, and their shapes. */
#include "model/load/tower.h"
#include "text/tokenizer/tokenizer.h"

/* The first failure is kept, and later requests do nothing. */
struct filler {
    idem_model *model;
    const struct tower_source *source;
    struct layer_weights *layer;
    int index; /* of the layer */
    uint64_t n_bytes;
    idem_status status;
    idem_error *err;
};

static void take_vector(struct filler *filler, enum layer_vector name, struct tower_weight weight) {
    if (filler->status != IDEM_OK) return;
    size_t n_bytes = (size_t)weight.n_rows * (size_t)weight.n_cols * sizeof(float);
    float *values = model_alloc(filler->model, n_bytes);
    filler->status = values ? filler->source->vector(filler->source->context, weight, values, filler->err)
                            : FAIL_NO_MEMORY(filler->err, "the vision tower");
    filler->layer->vectors[name] = (struct vector){values, weight.n_rows * weight.n_cols};
    filler->n_bytes += n_bytes;
}

static void take_norm(struct filler *filler, enum tower_part part, enum layer_vector name,
                      enum layer_vector bias, int width) {
    take_vector(filler, name, (struct tower_weight){part, filler->index, false, 1, width});
    take_vector(filler, bias, (struct tower_weight){part, filler->index, true, 1, width});
}

static void take_linear(struct filler *filler, enum tower_part part, enum layer_matrix name,
                        enum layer_vector bias, int n_rows, int n_cols) {
    if (filler->status != IDEM_OK) return;
    struct matrix_spec *spec = &filler->layer->matrices[name];
    const struct tower_weight weight = {part, filler->index, false, n_rows, n_cols};
    spec->n_parts = 1;
    filler->status = filler->source->matrix(filler->source->context, weight, spec->parts, filler->err);
    if (filler->status == IDEM_OK) filler->n_bytes += tensor_bytes(spec->parts);
    take_vector(filler, bias, (struct tower_weight){part, filler->index, true, 1, n_rows});
}

static void fill_layer(struct filler *filler, int width, int ffn_size) {
    take_norm(filler, PART_MIXER_NORM, MIXER_NORM, MIXER_NORM_BIAS, width);
    take_linear(filler, PART_QKV, MIXER_IN, MIXER_IN_BIAS, 3 * width, width);
    take_linear(filler, PART_MIXER_OUT, MIXER_OUT, MIXER_OUT_BIAS, width, width);
    take_norm(filler, PART_FFN_NORM, FFN_NORM, FFN_NORM_BIAS, width);
    take_linear(filler, PART_FFN_IN, FFN_IN, FFN_IN_BIAS, ffn_size, width);
    take_linear(filler, PART_FFN_OUT, FFN_OUT, FFN_OUT_BIAS, width, ffn_size);
}

static void fill_ends(struct filler *filler, int width) {
    take_linear(filler, PART_PATCHES, MIXER_IN, MIXER_IN_BIAS, width, PATCH_VALUES);
    take_vector(filler, TOWER_PLACES,
                (struct tower_weight){PART_PLACES, filler->index, false, PLACES_SIDE * PLACES_SIDE, width});
    take_norm(filler, PART_MERGER_NORM, FFN_NORM, FFN_NORM_BIAS, width);
    take_linear(filler, PART_MERGER_IN, FFN_IN, FFN_IN_BIAS, 4 * width, 4 * width);
    take_linear(filler, PART_MERGER_OUT, FFN_OUT, FFN_OUT_BIAS, filler->model->config.hidden_size, 4 * width);
}

static int32_t find_pad(const idem_model *model, int32_t fallback) {
    int32_t *ids = NULL;
    size_t n_ids = 0;
    idem_tokenize(model, IDEM_IMAGE_PAD, strlen(IDEM_IMAGE_PAD), &ids, &n_ids, NULL);
    int32_t id = n_ids == 1 ? ids[0] : fallback;
    idem_free(ids);
    return id;
}

static idem_status settle_sizes(const struct loader *loader, struct tower *tower, const char *name,
                                idem_error *err) {
    int head_size = tower->shape.head_size;
    if (head_size % WIDTH_MULTIPLE || head_size < WIDTH_MULTIPLE || head_size > MAX_TOWER_HEAD ||
        tower->ffn_size % WIDTH_MULTIPLE)
        return FAIL(
            err, IDEM_ERR_UNSUPPORTED,
            "%s: the vision tower has heads of %d and a feed-forward size of %d; idem needs multiples "
            "of %d, and heads of at most %d",
            name, head_size, tower->ffn_size, WIDTH_MULTIPLE, MAX_TOWER_HEAD);
    tower->pad_id = find_pad(loader->model, tower->pad_id);
    if (tower->pad_id >= loader->model->config.n_vocab)
        return FAIL(err, IDEM_ERR_FORMAT, "%s: the model has no token " IDEM_IMAGE_PAD, name);
    struct image_limits *limits = &tower->limits;
    if (loader->options->max_image_tokens)
        limits->max_pixels = loader->options->max_image_tokens * TOKEN_PIXELS;
    limits->max_pixels = MIN(MAX(limits->max_pixels, TOKEN_PIXELS), MAX_IMAGE_TOKENS * TOKEN_PIXELS);
    limits->min_pixels = MIN(limits->min_pixels, limits->max_pixels);
    return IDEM_OK;
}

idem_status model_fill_tower(struct loader *loader, struct tower sizes, const char *name,
                             const struct tower_source *source, idem_error *err) {
    idem_model *model = loader->model;
    TRY(settle_sizes(loader, &sizes, name, err));
    struct tower *tower = model_alloc(model, sizeof *tower);
    sizes.layers = model_alloc(model, ((size_t)sizes.n_layers + 1) * sizeof *sizes.layers);
    if (!tower || !sizes.layers) return FAIL_NO_MEMORY(err, "the vision tower");
    *tower = sizes;
    struct filler filler = {model, source, tower->layers, .err = err};
    for (; filler.index < tower->n_layers; filler.index++, filler.layer++)
        fill_layer(&filler, tower_width(&tower->shape), tower->ffn_size);
    fill_ends(&filler, tower_width(&tower->shape));
    TRY(filler.status);
    model->tower = tower;
    model->info.vision_bytes = filler.n_bytes;
    model->info.vision_problem = NULL;
    model->info.image_pad_id = tower->pad_id;
    model->info.max_image_tokens = tower->limits.max_pixels / TOKEN_PIXELS;
    return IDEM_OK;
}
