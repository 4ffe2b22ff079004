/* What a directory or an mmproj file says of its vision tower. What would change an image's rows is honoured
 * or refused. */
#include <math.h>
#include <stdlib.h>

#include "formats/gguf.h"
#include "model/load/config_fields.h"
#include "model/load/tower.h"

enum { MAX_TOWER_WIDTH = 16384 };

static idem_status excuse(idem_model *model, const idem_error *cause, idem_error *err) {
    model->info.vision_problem = model_keep_text(model, cause->message);
    return model->info.vision_problem ? IDEM_OK : FAIL_NO_MEMORY(err, "the model's description");
}

static void set_width(struct tower *sizes, int width) {
    sizes->shape.head_size = width % sizes->shape.n_heads ? 0 : width / sizes->shape.n_heads;
}

/* ---- A directory ---- */

static const struct fixed_field FIXED_TOWER_FIELDS[] = {
    {"patch_size", PATCH_SIDE, "patches of other than 16 pixels"},
    {"temporal_patch_size", 2, "patches of other than 2 frames"},
    {"spatial_merge_size", 2, "merging other than 2 x 2 patches"},
    {"num_position_embeddings", PLACES_SIDE *PLACES_SIDE, "a table of other than 48 x 48 places"},
    {"in_channels", 3, "other than 3 channels"},
};

static const struct fixed_field FIXED_PROCESSOR_FIELDS[] = {
    {"patch_size", PATCH_SIDE, "patches of other than 16 pixels"},
    {"merge_size", 2, "merging other than 2 x 2 patches"},
    {"resample", 3, "a filter other than the bicubic"},
    {"rescale_factor", 1.0 / 255, "another scale of pixels"},
    {"do_resize", 1, "images that are not resized"},
    {"do_rescale", 1, "another scale of pixels"},
    {"do_normalize", 1, "another scale of pixels"},
};

static idem_status check_halves(const struct config_fields *processor, const char *key) {
    const json_t *list = config_get(processor, key);
    for (size_t i = 0; list && i < MAX(json_array_size(list), 1); i++)
        if (json_number_value(json_is_array(list) ? json_array_get(list, i) : list) != 0.5)
            return config_refuse_feature(processor, key, "a value other than 0.5");
    return IDEM_OK;
}

static idem_status read_limits(const struct config_fields *processor, struct image_limits *limits) {
    struct config_fields size = {NULL, processor->path, processor->err};
    TRY(config_check_fixed(processor, FIXED_PROCESSOR_FIELDS, COUNT_OF(FIXED_PROCESSOR_FIELDS)));
    TRY(check_halves(processor, "image_mean"));
    TRY(check_halves(processor, "image_std"));
    TRY(config_object(processor, "size", &size));
    TRY(config_size(&size, "shortest_edge", limits->min_pixels, INT32_MAX, &limits->min_pixels));
    TRY(config_size(&size, "longest_edge", limits->max_pixels, INT32_MAX, &limits->max_pixels));
    TRY(config_size(processor, "min_pixels", limits->min_pixels, INT32_MAX, &limits->min_pixels));
    return config_size(processor, "max_pixels", limits->max_pixels, INT32_MAX, &limits->max_pixels);
}

/* The settings are under `key`, or all of the file if that is NULL. The file may be absent. */
static idem_status read_processor(const char *directory, const char *file, const char *key,
                                  struct image_limits *limits, idem_error *err) {
    char *path = path_join(directory, file);
    if (!path) return FAIL_NO_MEMORY(err, "a path");
    json_t *root = NULL;
    idem_status status = path_exists(path) ? json_file_read(path, &root, err) : IDEM_OK;
    if (status == IDEM_OK)
        status =
            read_limits(&(struct config_fields){key ? json_object_get(root, key) : root, path, err}, limits);
    json_decref(root);
    free(path);
    return status;
}

static idem_status read_directory(struct loader *loader, const struct config_fields *root,
                                  const char *directory) {
    struct config_fields vision = {NULL, root->path, root->err};
    struct tower sizes = {.limits = QWEN_IMAGE_LIMITS};
    const char *activation = "gelu_pytorch_tanh";
    int width;
    TRY(config_object(root, "vision_config", &vision));
    TRY(config_check_fixed(&vision, FIXED_TOWER_FIELDS, COUNT_OF(FIXED_TOWER_FIELDS)));
    TRY(config_text(&vision, "hidden_act", &activation));
    if (strcmp(activation, "gelu_pytorch_tanh") != 0)
        return config_refuse_feature(&vision, "hidden_act", "an activation other than gelu_pytorch_tanh");
    if (json_array_size(config_get(&vision, "deepstack_visual_indexes")))
        return config_refuse_feature(&vision, "deepstack_visual_indexes",
                                     "an image's rows in several layers");
    TRY(config_size(&vision, "depth", 27, MAX_LAYERS, &sizes.n_layers));
    TRY(config_size(&vision, "hidden_size", 1152, MAX_TOWER_WIDTH, &width));
    TRY(config_size(&vision, "intermediate_size", 4304, MAX_WIDTH, &sizes.ffn_size));
    TRY(config_size(&vision, "num_heads", 16, MAX_HEADS, &sizes.shape.n_heads));
    TRY(config_size(root, "image_token_id", QWEN_PAD_ID, MAX_VOCAB, &sizes.pad_id));
    set_width(&sizes, width);
    TRY(read_processor(directory, "preprocessor_config.json", NULL, &sizes.limits, root->err));
    TRY(read_processor(directory, "processor_config.json", "image_processor", &sizes.limits, root->err));
    return tower_from_tensors(loader, sizes, loader->stored, false, directory, root->err);
}

idem_status load_own_tower(struct loader *loader, const struct config_fields *root, const char *directory) {
    if (!loader_wants_own_tower(loader) || !config_get(root, "vision_config")) return IDEM_OK;
    idem_error cause;
    idem_status status =
        read_directory(loader, &(struct config_fields){root->object, root->path, &cause}, directory);
    return status == IDEM_OK ? IDEM_OK : excuse(loader->model, &cause, root->err);
}

/* ---- An mmproj file ---- */

/* *out is the fallback, or 0 if the key is required. */
static idem_status get_size(const struct gguf *gguf, const char *key, int low, int high, int *out,
                            idem_error *err) {
    int64_t value = *out;
    if (!value) TRY(gguf_require(gguf, key, err));
    TRY(gguf_get_int(gguf, key, &value, err));
    if (value < low || value > high)
        return FAIL(err, IDEM_ERR_UNSUPPORTED, "%s: key '%s' is %lld; this model takes %d to %d",
                    gguf_path(gguf), key, (long long)value, low, high);
    *out = (int)value;
    return IDEM_OK;
}

static idem_status check_kind(const struct gguf *gguf, int hidden_size, idem_error *err) {
    struct gguf_string type = {"", 0};
    double epsilon = TOWER_EPSILON;
    TRY(gguf_get_string(gguf, "clip.projector_type", &type, err));
    TRY(gguf_get_float(gguf, "clip.vision.attention.layer_norm_epsilon", &epsilon, err));
    if (!gguf_string_is(type, "qwen3vl_merger") || fabs(epsilon / TOWER_EPSILON - 1) > 1e-3)
        return FAIL(err, IDEM_ERR_UNSUPPORTED, "%s: not the mmproj file of a Qwen3.5 or later model",
                    gguf_path(gguf));
    TRY(get_size(gguf, "clip.vision.projection_dim", hidden_size, hidden_size, &(int){hidden_size}, err));
    TRY(get_size(gguf, "clip.vision.patch_size", PATCH_SIDE, PATCH_SIDE, &(int){PATCH_SIDE}, err));
    return get_size(gguf, "clip.vision.spatial_merge_size", 2, 2, &(int){2}, err);
}

/* Deepstack layers are refused by their tensors. */
static idem_status read_keys(const struct gguf *gguf, int hidden_size, struct tower *sizes, idem_error *err) {
    int width = 0;
    *sizes = (struct tower){.limits = QWEN_IMAGE_LIMITS, .pad_id = QWEN_PAD_ID};
    TRY(check_kind(gguf, hidden_size, err));
    TRY(get_size(gguf, "clip.vision.block_count", 1, MAX_LAYERS, &sizes->n_layers, err));
    TRY(get_size(gguf, "clip.vision.embedding_length", 1, MAX_TOWER_WIDTH, &width, err));
    TRY(get_size(gguf, "clip.vision.feed_forward_length", 1, MAX_WIDTH, &sizes->ffn_size, err));
    TRY(get_size(gguf, "clip.vision.attention.head_count", 1, MAX_HEADS, &sizes->shape.n_heads, err));
    set_width(sizes, width);
    TRY(get_size(gguf, "clip.vision.image_min_pixels", 1, INT32_MAX, &sizes->limits.min_pixels, err));
    return get_size(gguf, "clip.vision.image_max_pixels", 1, INT32_MAX, &sizes->limits.max_pixels, err);
}

static idem_status read_file(struct loader *loader, const char *path, idem_error *err) {
    if (!loader->architecture->is_hybrid)
        return FAIL(err, IDEM_ERR_UNSUPPORTED, "%s: a %s model has no vision tower", path,
                    loader->architecture->name);
    struct tensor_set *set = &loader->model->storage->sides[SIDE_VISION];
    struct gguf *gguf = NULL;
    struct tower sizes;
    idem_status status = gguf_open(path, set, &gguf, err);
    if (status == IDEM_OK) status = read_keys(gguf, loader->model->config.hidden_size, &sizes, err);
    gguf_close(gguf);
    if (status == IDEM_OK) status = tower_from_tensors(loader, sizes, set, true, path, err);
    if (status != IDEM_OK) tensor_set_free(set);
    return status;
}

idem_status load_tower_file(struct loader *loader, idem_error *err) {
    if (loader->options->mmproj) return read_file(loader, loader->options->mmproj, err);
    if (!loader->is_gguf || !loader_wants_own_tower(loader)) return IDEM_OK;
    char *path;
    idem_error cause;
    idem_status status = hub_find_side(loader->hub_name, loader->model->info.path, SIDE_VISION,
                                       loader->options, &path, &cause);
    if (path) status = read_file(loader, path, &cause);
    free(path);
    return status == IDEM_OK ? IDEM_OK : excuse(loader->model, &cause, err);
}
