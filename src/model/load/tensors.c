/* Finds a model's weights among the tensors of its files, and undoes what each format did to them. */
#include "base/numerics.h"
#include "model/load/stored.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SHAPE_BYTES = 24 * STORED_MAX_DIMS };

/* Vision towers and draft layers, which the text's logits do not depend on. */
static const char *const SKIPPED_PREFIXES[] = {"model.visual.", "visual.", "mtp.", "v.", "mm."};

idem_status refuse_missing(const struct reader *reader, const char *name, idem_error *err) {
    return FAIL(err, IDEM_ERR_FORMAT, "%s: tensor '%s' is missing", reader->source, name);
}

idem_status refuse_type(const struct stored_tensor *stored, idem_error *err) {
    return FAIL(err, IDEM_ERR_UNSUPPORTED,
                "%s: tensor '%s' has type %s, which idem cannot run; use another quantization", stored->path,
                stored->name, stored->type_name);
}

static bool has_shape(const struct stored_tensor *stored, const uint64_t *wanted, int n_wanted) {
    int n_matched = 0;
    for (int i = 0; i < stored->n_dims; i++)
        if (stored->dims[i] != 1 && (n_matched == n_wanted || stored->dims[i] != wanted[n_matched++]))
            return false;
    return n_matched == n_wanted;
}

static void write_shape(const uint64_t *dims, int n_dims, char text[SHAPE_BYTES]) {
    text[0] = '\0';
    for (int i = 0; i < n_dims; i++)
        snprintf(text + strlen(text), SHAPE_BYTES - strlen(text), "%s%" PRIu64, i ? ", " : "", dims[i]);
}

idem_status check_shape(const struct stored_tensor *stored, int n_stacked, int n_rows, int n_cols,
                        idem_error *err) {
    uint64_t dims[3] = {1};
    int n_dims = 0;
    if (n_stacked != 1) dims[n_dims++] = (uint64_t)n_stacked;
    if (n_rows != 1) dims[n_dims++] = (uint64_t)n_rows;
    if (n_cols != 1) dims[n_dims++] = (uint64_t)n_cols;
    if (has_shape(stored, dims, n_dims)) return IDEM_OK;
    char found[SHAPE_BYTES], wanted[SHAPE_BYTES];
    write_shape(stored->dims, stored->n_dims, found);
    write_shape(dims, MAX(n_dims, 1), wanted);
    return FAIL(err, IDEM_ERR_FORMAT, "%s: tensor '%s' has shape [%s], but the configuration calls for [%s]",
                stored->path, stored->name, found, wanted);
}

static idem_status take(const struct reader *reader, struct weight weight, struct tensor *out,
                        idem_error *err) {
    struct location locations[MAX_LOCATIONS];
    int n_locations = list_locations(reader, weight, locations);
    char name[NAME_BYTES];
    for (const struct location *at = locations; at < locations + n_locations; at++) {
        struct stored_tensor *stored = find_stored(reader, weight.layer, at->stem, name);
        if (!stored) continue;
        if (!stored->data) return refuse_type(stored, err);
        TRY(check_shape(stored, at->n_stacked, at->n_rows, weight.n_cols, err));
        stored->taken = true;
        size_t entry = at->n_stacked > 1 ? (size_t)weight.expert : 0;
        *out = (struct tensor){.type = stored->type, .n_rows = weight.n_rows, .n_cols = weight.n_cols};
        out->data =
            stored->data + (entry * (size_t)at->n_rows + (size_t)at->first_row) * tensor_row_bytes(out);
        return IDEM_OK;
    }
    find_stored(reader, weight.layer, locations[0].stem, name);
    return refuse_missing(reader, name, err);
}

/* Llama's GGUF files reorder each head's rows so that rope pairs neighbours; ours pairs the two halves. */
static idem_status unpermute_heads(idem_model *model, struct tensor *tensor, idem_error *err) {
    size_t row_bytes = tensor_row_bytes(tensor);
    uint8_t *copy = model_alloc(model, tensor_bytes(tensor));
    if (!copy) return FAIL_NO_MEMORY(err, "reordering the q and k weights");
    int size = model->config.attention.head_size;
    for (int row = 0; row < tensor->n_rows; row++) {
        int i = row % size, to = row - i + i % 2 * (size / 2) + i / 2;
        memcpy(copy + (size_t)to * row_bytes, tensor_row(tensor, row), row_bytes);
    }
    tensor->data = copy;
    return IDEM_OK;
}

static idem_status read_matrix(void *context, struct weight weight, struct tensor *out, idem_error *err) {
    const struct reader *reader = context;
    TRY(take(reader, weight, out, err));
    bool permuted = reader->format == FORMAT_GGUF && reader->model->architecture == ARCHITECTURE_LLAMA &&
                    (weight.role == ROLE_Q || weight.role == ROLE_K);
    return permuted ? unpermute_heads(reader->model, out, err) : IDEM_OK;
}

/* Of the vectors: every norm but GDN's own. */
static bool is_zero_centred(enum role role) {
    return role != ROLE_GDN_NORM && role != ROLE_GDN_DECAY && role != ROLE_GDN_DT_BIAS &&
           role != ROLE_GDN_CONV && role != ROLE_PLE_CONV;
}

static idem_status read_vector(void *context, struct weight weight, float *values, idem_error *err) {
    const struct reader *reader = context;
    struct tensor tensor;
    TRY(take(reader, weight, &tensor, err));
    for (int row = 0; row < weight.n_rows; row++)
        tensor_decode_row(&tensor, row, values + row * weight.n_cols);
    /* Conversion to GGUF has done the rest. */
    if (reader->format == FORMAT_GGUF || !is_hybrid(reader->model->architecture)) return IDEM_OK;
    for (int i = 0; i < weight.n_cols; i++) {
        if (is_zero_centred(weight.role)) values[i] += 1;
        if (weight.role == ROLE_GDN_DECAY) values[i] = (float)-fixed_exp(values[i]);
    }
    return IDEM_OK;
}

static bool starts_with(const char *text, const char *start) { return !strncmp(text, start, strlen(start)); }

static bool ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && !strcmp(text + strlen(text) - strlen(end), end);
}

static bool is_skipped(const idem_model *model, const char *name, int n_draft_layers) {
    for (size_t i = 0; i < COUNT_OF(SKIPPED_PREFIXES); i++)
        if (starts_with(name, SKIPPED_PREFIXES[i])) return true;
    if (starts_with(name, "blk.")) {
        long layer = strtol(name + strlen("blk."), NULL, 10);
        return layer >= model->config.n_layers && layer < model->config.n_layers + n_draft_layers;
    }
    return ends_with(name, ".rotary_emb.inv_freq"); /* old Llama files; the reference recomputes it too */
}

static const char *leftover_reason(const char *name) {
    if (ends_with(name, ".bias")) return "biases are not supported";
    if (ends_with(name, ".scale") || ends_with(name, ".input_scale"))
        return "a scale for a whole tensor, as NVFP4 files may have, is not supported; use another "
               "quantization";
    if (starts_with(name, "rope_")) return "the only rope scaling supported is YaRN";
    return "it has no place in this configuration";
}

/* Running without a tensor that the model's makers put there would give wrong answers in silence. */
static idem_status refuse_leftovers(const idem_model *model, int n_draft_layers, idem_error *err) {
    for (size_t i = 0; i < model->stored.n_tensors; i++) {
        const struct stored_tensor *stored = &model->stored.tensors[i];
        if (stored->taken || is_skipped(model, stored->name, n_draft_layers)) continue;
        return FAIL(err, IDEM_ERR_UNSUPPORTED, "%s: cannot use tensor '%s': %s", stored->path, stored->name,
                    leftover_reason(stored->name));
    }
    return IDEM_OK;
}

idem_status weights_from_gguf(idem_model *model, const char *path, int n_draft_layers, idem_error *err) {
    struct reader reader = {model, path, FORMAT_GGUF, ""};
    model->tied = !tensor_set_find(&model->stored, "output.weight");
    TRY(model_fill_weights(model, &(struct weight_source){read_matrix, read_vector, read_table, &reader},
                           err));
    return refuse_leftovers(model, n_draft_layers, err);
}

idem_status weights_from_safetensors(idem_model *model, const char *directory, bool may_tie,
                                     idem_error *err) {
    if (tensor_set_find(&model->stored, "language_model.model.embed_tokens.weight"))
        return FAIL(err, IDEM_ERR_UNSUPPORTED,
                    "%s: the tensors are in MLX's layout; use the original checkpoint or a GGUF file",
                    directory);
    bool multimodal = tensor_set_find(&model->stored, "model.language_model.embed_tokens.weight");
    struct reader reader = {model, directory, FORMAT_SAFETENSORS,
                            multimodal ? "model.language_model." : "model."};
    model->tied = may_tie && !tensor_set_find(&model->stored, role_name(ROLE_HEAD));
    TRY(model_fill_weights(model, &(struct weight_source){read_matrix, read_vector, read_table, &reader},
                           err));
    return refuse_leftovers(model, 0, err);
}
