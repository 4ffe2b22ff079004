/* Finds a model's weights among the tensors of its files, and undoes what each format did to them. */
#include "base/numerics.h"
#include "formats/safetensors.h"
#include "model/load/stored.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SHAPE_BYTES = 24 * STORED_MAX_DIMS };

/* Vision towers and draft layers, which the text's logits do not depend on. */
static const char *const SKIPPED_MODULES[] = {"visual.", "mtp.", "v.", "mm."};
/* Fixed factors for rounding activations and the KV to 8 bits or fewer. Where idem does that, it finds its
 * own. */
static const char *const SKIPPED_SCALES[] = {
    ".input_scale", ".input_global_scale", ".activation_scale", ".q_scale", ".k_scale", ".v_scale"};

idem_status refuse_missing(const struct weight_reader *reader, const char *name, idem_error *err) {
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

idem_status read_scale(struct stored_tensor *stored, int n_scales, int index, float *scale, idem_error *err) {
    if (!stored->data || !type_is_float(stored->type))
        return FAIL(err, IDEM_ERR_FORMAT, "%s: tensor '%s' must be F32, F16 or BF16", stored->path,
                    stored->name);
    TRY(check_shape(stored, 1, 1, n_scales, err));
    type_decode(stored->type, stored->data + type_bytes(stored->type, (size_t)index), 1, scale);
    stored->taken = true;
    if (isfinite(*scale)) return IDEM_OK;
    return FAIL(err, IDEM_ERR_FORMAT, "%s: tensor '%s' is not finite; the file is damaged", stored->path,
                stored->name);
}

static idem_status take(const struct weight_reader *reader, struct weight weight, struct tensor *out,
                        idem_error *err) {
    struct weight_location locations[MAX_LOCATIONS];
    int n_locations = list_locations(reader, weight, locations);
    char name[NAME_BYTES];
    for (const struct weight_location *at = locations; at < locations + n_locations; at++) {
        struct stored_tensor *stored = find_stored(reader, weight.layer, at->stem, name);
        if (!stored || !stored->data) {
            TRY(take_split(reader, weight, at, out, err));
            if (out->data) return IDEM_OK;
            continue;
        }
        TRY(check_shape(stored, at->n_stacked, at->n_rows, weight.n_cols, err));
        stored->taken = true;
        size_t entry = at->n_stacked > 1 ? (size_t)weight.expert : 0;
        size_t first_row = entry * (size_t)at->n_rows + (size_t)at->first_row;
        *out = (struct tensor){.type = stored->type, .n_rows = weight.n_rows, .n_cols = weight.n_cols};
        out->data = stored->data + first_row * tensor_row_bytes(out);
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
        tensor_copy_row(tensor, row, copy + (size_t)to * row_bytes);
    }
    *tensor = (struct tensor){tensor->type, tensor->n_rows, tensor->n_cols, .data = copy};
    return IDEM_OK;
}

static idem_status join_draft_halves(const struct weight_reader *reader, struct weight weight,
                                     struct tensor *out, idem_error *err) {
    struct tensor halves[2];
    for (int i = 0; i < 2; i++) {
        struct weight half = {ROLE_DRAFT_TOKEN_IN + i, weight.layer, weight.n_rows, weight.n_cols / 2, 0};
        TRY(take(reader, half, &halves[i], err));
    }
    if (halves[0].type != halves[1].type)
        return FAIL(err, IDEM_ERR_UNSUPPORTED, "%s: mtp.fc_embedding and mtp.fc_hidden differ in type",
                    reader->source);
    uint8_t *joined = model_alloc(reader->loader->model, 2 * tensor_bytes(halves));
    if (!joined) return FAIL_NO_MEMORY(err, "the draft layer");
    size_t half_bytes = tensor_row_bytes(halves);
    for (int i = 0; i < 2 * weight.n_rows; i++)
        tensor_copy_row(&halves[i % 2], i / 2, joined + (size_t)i * half_bytes);
    *out = (struct tensor){halves[0].type, weight.n_rows, weight.n_cols, .data = joined};
    return IDEM_OK;
}

static idem_status read_matrix(void *context, struct weight weight, struct tensor *out, idem_error *err) {
    const struct weight_reader *reader = context;
    if (weight.role == ROLE_DRAFT_IN && reader->format == FORMAT_SAFETENSORS &&
        reader->loader->architecture->is_qwen4)
        return join_draft_halves(reader, weight, out, err);
    TRY(take(reader, weight, out, err));
    bool permuted = reader->format == FORMAT_GGUF &&
                    reader->loader->architecture == &ARCHITECTURES[ARCHITECTURE_LLAMA] &&
                    (weight.role == ROLE_Q || weight.role == ROLE_K);
    return permuted ? unpermute_heads(reader->loader->model, out, err) : IDEM_OK;
}

/* Of the vectors: every norm but GDN's own. */
static bool is_zero_centred(enum role role) {
    return role != ROLE_GDN_NORM && role != ROLE_GDN_DECAY && role != ROLE_GDN_DT_BIAS &&
           role != ROLE_GDN_CONV && role != ROLE_PLE_CONV;
}

static idem_status read_vector(void *context, struct weight weight, float *values, idem_error *err) {
    const struct weight_reader *reader = context;
    struct tensor tensor;
    idem_status status = take(reader, weight, &tensor, err);
    if (status != IDEM_OK && weight.role == ROLE_DRAFT_NORM && reader->format == FORMAT_GGUF) {
        struct vector shared = reader->loader->model->final.vectors[MIXER_NORM];
        memcpy(values, shared.values, (size_t)shared.n_values * sizeof *values);
        return IDEM_OK;
    }
    TRY(status);
    for (int row = 0; row < weight.n_rows; row++)
        tensor_decode_row(&tensor, row, values + row * weight.n_cols);
    /* Conversion to GGUF has done the rest. */
    if (reader->format == FORMAT_GGUF || !reader->loader->architecture->is_hybrid) return IDEM_OK;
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

static bool is_skipped(const struct weight_reader *reader, const char *name, int n_draft_layers) {
    const idem_model *model = reader->loader->model;
    for (size_t i = 0; i < COUNT_OF(SKIPPED_MODULES); i++)
        if (starts_with(safetensors_unwrap(name), SKIPPED_MODULES[i])) return true;
    for (size_t i = 0; i < COUNT_OF(SKIPPED_SCALES); i++)
        if (ends_with(name, SKIPPED_SCALES[i])) return true;
    if (reader->format == FORMAT_GGUF && starts_with(name, "blk.")) {
        long layer = strtol(name + strlen("blk."), NULL, 10);
        return layer >= model->config.n_layers && layer < model->config.n_layers + n_draft_layers;
    }
    return ends_with(name, ".rotary_emb.inv_freq"); /* old Llama files; the reference recomputes it too */
}

static const char *leftover_reason(const char *name) {
    if (ends_with(name, ".bias")) return "biases are not supported";
    if (ends_with(name, ".scale"))
        return "a scale for a whole tensor, as NVFP4 files may have, is supported only with " FP8_NAME
               "; use another quantization";
    if (ends_with(name, ".pre_quant_scale"))
        return "ModelOpt's AWQ, which scales the inputs, is not supported";
    if (strstr(name, ".weight_scale")) return "it is a scale, but its weight is not quantized";
    if (starts_with(name, "rope_")) return "the only rope scaling supported is YaRN";
    return "it has no place in this configuration";
}

/* Running without a tensor that the model's makers put there would give wrong answers in silence. */
static idem_status refuse_leftovers(const struct weight_reader *reader, int n_draft_layers, idem_error *err) {
    const struct tensor_set *set = reader->set;
    for (size_t i = 0; i < set->n_tensors; i++) {
        const struct stored_tensor *stored = &set->tensors[i];
        if (stored->taken || is_skipped(reader, stored->name, n_draft_layers)) continue;
        return FAIL(err, IDEM_ERR_UNSUPPORTED, "%s: cannot use tensor '%s': %s", stored->path, stored->name,
                    leftover_reason(stored->name));
    }
    return IDEM_OK;
}

static idem_status read_weights(struct weight_reader *reader, int n_draft_layers, idem_error *err) {
    const struct weight_source source = {read_matrix, read_vector, read_table, reader};
    TRY(model_fill_weights(reader->loader, &source, err));
    TRY(refuse_leftovers(reader, n_draft_layers, err));
    if (!n_draft_layers || !loader_wants_own_draft(reader->loader)) return IDEM_OK;
    idem_error cause;
    if (model_fill_draft(reader->loader, &source, &cause) == IDEM_OK) return IDEM_OK;
    return model_excuse_draft(reader->loader->model, &cause, err);
}

idem_status draft_from_gguf(struct loader *loader, struct tensor_set *set, const char *path,
                            idem_error *err) {
    struct weight_reader reader = {loader, set, path, .format = FORMAT_GGUF};
    return model_fill_draft(loader, &(struct weight_source){read_matrix, read_vector, NULL, &reader}, err);
}

idem_status weights_from_gguf(struct loader *loader, const char *path, int n_draft_layers, idem_error *err) {
    struct weight_reader reader = {loader, loader->stored, path, .format = FORMAT_GGUF};
    loader->is_gguf = true;
    loader->model->tied = !tensor_set_find(loader->stored, "output.weight");
    return read_weights(&reader, n_draft_layers, err);
}

/* Finds what stands before a role's name, and returns whether the role is stored at all. */
static bool find_prefix(const struct tensor_set *set, enum role role, char prefix[STEM_BYTES]) {
    size_t n_bytes = strlen(role_name(role)) - strlen("weight"); /* a quantized one's tensors end otherwise */
    for (size_t i = 0; i < set->n_tensors; i++) {
        const char *name = set->tensors[i].name, *stem = safetensors_unwrap(name);
        if (strncmp(stem, role_name(role), n_bytes) != 0) continue;
        snprintf(prefix, STEM_BYTES, "%.*s", (int)(stem - name), name);
        return true;
    }
    return false;
}

idem_status weights_from_safetensors(struct loader *loader, const char *directory, bool may_tie,
                                     idem_error *err) {
    struct weight_reader reader = {loader, loader->stored, directory, FORMAT_SAFETENSORS, .prefix = "model."};
    find_prefix(loader->stored, ROLE_EMBEDDING, reader.prefix);
    /* MLX's converter has changed the norms and the convolutions too. */
    if (!strcmp(reader.prefix, "language_model.model."))
        return FAIL(err, IDEM_ERR_UNSUPPORTED,
                    "%s: the tensors are in MLX's layout; use the original checkpoint or a GGUF file",
                    directory);
    bool has_head = find_prefix(loader->stored, ROLE_HEAD, reader.head_prefix);
    loader->model->tied = may_tie && !has_head;
    bool has_draft = find_prefix(loader->stored, ROLE_DRAFT_HIDDEN_NORM, reader.draft_prefix);
    return read_weights(&reader, has_draft, err);
}
