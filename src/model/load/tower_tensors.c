/* Finds a vision tower's weights among the tensors of its files. */
#include <stdio.h>

#include "formats/safetensors.h"
#include "model/load/stored.h"
#include "model/load/tower.h"

#define MODULE "visual."

/* In safetensors, and in GGUF. */
static const char *const NAMES[N_TOWER_PARTS][2] = {
    [PART_MIXER_NORM] = {"norm1", "ln1"},
    [PART_QKV] = {"attn.qkv", "attn_qkv"},
    [PART_MIXER_OUT] = {"attn.proj", "attn_out"},
    [PART_FFN_NORM] = {"norm2", "ln2"},
    [PART_FFN_IN] = {"mlp.linear_fc1", "ffn_up"},
    [PART_FFN_OUT] = {"mlp.linear_fc2", "ffn_down"},
    [PART_PATCHES] = {"patch_embed.proj", "v.patch_embd"},
    [PART_PLACES] = {"pos_embed", "v.position_embd"},
    [PART_MERGER_NORM] = {"merger.norm", "v.post_ln"},
    [PART_MERGER_IN] = {"merger.linear_fc1", "mm.0"},
    [PART_MERGER_OUT] = {"merger.linear_fc2", "mm.2"},
};

static idem_status find(const struct weight_reader *reader, struct tower_weight weight, const char *suffix,
                        struct stored_tensor **out, idem_error *err) {
    bool is_gguf = reader->format == FORMAT_GGUF;
    char layer[32] = "", name[NAME_BYTES];
    if (weight.part < PART_PATCHES)
        snprintf(layer, sizeof layer, "%s.%d.", is_gguf ? "v.blk" : "blocks", weight.layer);
    snprintf(name, sizeof name, "%s%s%s.%s%s", reader->prefix, layer, NAMES[weight.part][is_gguf],
             weight.is_bias ? "bias" : "weight", suffix);
    *out = tensor_set_find(reader->set, name);
    if (!*out) return refuse_missing(reader, name, err);
    (*out)->taken = true;
    return (*out)->data ? IDEM_OK : refuse_type(*out, err);
}

static idem_status take(const struct weight_reader *reader, struct tower_weight weight, struct tensor *out,
                        idem_error *err) {
    struct stored_tensor *stored;
    TRY(find(reader, weight, "", &stored, err));
    TRY(check_shape(stored, 1, weight.n_rows, weight.n_cols, err));
    *out = (struct tensor){stored->type, weight.n_rows, weight.n_cols, .data = stored->data};
    return IDEM_OK;
}

/* A convolution's weights, as rows of one channel of one frame. */
static idem_status take_planes(const struct weight_reader *reader, struct tower_weight weight,
                               const char *suffix, int n_frames, struct tensor *out, idem_error *err) {
    struct stored_tensor *stored;
    uint64_t n_values;
    TRY(find(reader, weight, suffix, &stored, err));
    TRY(stored_tensor_values(stored, &n_values, err));
    if (n_values != (uint64_t)weight.n_rows * PATCH_VALUES * (uint64_t)n_frames ||
        stored->dims[0] != (uint64_t)weight.n_rows || stored->dims[stored->n_dims - 1] != PATCH_SIDE)
        return FAIL(err, IDEM_ERR_FORMAT,
                    "%s: tensor '%s' does not take patches of 16 x 16 pixels to %d values", stored->path,
                    stored->name, weight.n_rows);
    *out = (struct tensor){stored->type, weight.n_rows * 3 * n_frames, PATCH_SIDE * PATCH_SIDE,
                           .data = stored->data};
    return IDEM_OK;
}

/* A still image has two equal frames, so their weights are added. They also take the last of its scale. */
static idem_status fold_frames(const struct weight_reader *reader, struct tower_weight weight,
                               struct tensor *out, idem_error *err) {
    enum { PLANE = PATCH_SIDE * PATCH_SIDE };
    bool is_gguf = reader->format == FORMAT_GGUF;
    struct tensor frames[2];
    for (int i = 0; i < 2; i++)
        TRY(take_planes(reader, weight, is_gguf && i ? ".1" : "", is_gguf ? 1 : 2, &frames[i], err));
    float *folded = model_alloc(reader->loader->model, (size_t)weight.n_rows * PATCH_VALUES * sizeof *folded);
    if (!folded) return FAIL_NO_MEMORY(err, "the vision tower");
    for (int plane = 0; plane < 3 * weight.n_rows; plane++) {
        float values[2][PLANE];
        for (int i = 0; i < 2; i++) tensor_decode_row(&frames[i], is_gguf ? plane : 2 * plane + i, values[i]);
        for (int i = 0; i < PLANE; i++)
            folded[(size_t)plane * PLANE + i] = (values[0][i] + values[1][i]) * (256.0f / 255);
    }
    *out = (struct tensor){TYPE_F32, weight.n_rows, PATCH_VALUES, .data = (const uint8_t *)folded};
    return IDEM_OK;
}

static idem_status read_matrix(void *context, struct tower_weight weight, struct tensor *out,
                               idem_error *err) {
    return (weight.part == PART_PATCHES ? fold_frames : take)(context, weight, out, err);
}

static idem_status read_vector(void *context, struct tower_weight weight, float *values, idem_error *err) {
    struct tensor tensor;
    TRY(take(context, weight, &tensor, err));
    for (int row = 0; row < weight.n_rows; row++)
        tensor_decode_row(&tensor, row, values + (size_t)row * weight.n_cols);
    return IDEM_OK;
}

static bool is_of_tower(const struct stored_tensor *stored, bool is_gguf) {
    return is_gguf || view_starts_with(view_of(safetensors_unwrap(stored->name)), view_of(MODULE));
}

idem_status tower_from_tensors(struct loader *loader, struct tower sizes, struct tensor_set *set,
                               bool is_gguf, const char *name, idem_error *err) {
    struct weight_reader reader = {loader, set, name, .format = is_gguf ? FORMAT_GGUF : FORMAT_SAFETENSORS};
    const struct stored_tensor *end = set->tensors + set->n_tensors;
    for (const struct stored_tensor *stored = set->tensors; stored < end && !is_gguf; stored++)
        if (is_of_tower(stored, is_gguf))
            snprintf(reader.prefix, sizeof reader.prefix, "%.*s" MODULE,
                     (int)(safetensors_unwrap(stored->name) - stored->name), stored->name);
    const idem_model before = *loader->model;
    TRY(model_fill_tower(loader, sizes, name, &(struct tower_source){read_matrix, read_vector, &reader},
                         err));
    for (const struct stored_tensor *stored = set->tensors; stored < end; stored++) {
        if (stored->taken || !is_of_tower(stored, is_gguf)) continue;
        *loader->model = before;
        return FAIL(err, IDEM_ERR_UNSUPPORTED,
                    "%s: cannot use tensor '%s': it has no place in this vision tower", stored->path,
                    stored->name);
    }
    return IDEM_OK;
}
