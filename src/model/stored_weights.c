/* Finds a model's weights among the tensors of its files, and undoes what each format did to them. */
#include "base/numerics.h"
#include "model/load.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum format { FORMAT_SAFETENSORS, FORMAT_GGUF };

enum { NAME_BYTES = 128, SHAPE_BYTES = 24 * STORED_MAX_DIMS };

/* Each role's name in safetensors, its name in GGUF, and another that GGUF files use. */
static const struct {
    const char *safetensors, *gguf, *gguf_alias;
} NAMES[N_ROLES] = {
    [ROLE_EMBEDDING] = {"embed_tokens.weight", "token_embd.weight", NULL},
    [ROLE_HEAD] = {"lm_head.weight", "output.weight", NULL},
    [ROLE_FINAL_NORM] = {"norm.weight", "output_norm.weight", NULL},
    [ROLE_MIXER_NORM] = {"input_layernorm.weight", "attn_norm.weight", NULL},
    [ROLE_FFN_NORM] = {"post_attention_layernorm.weight", "post_attention_norm.weight", "ffn_norm.weight"},
    [ROLE_GDN_QKV] = {"linear_attn.in_proj_qkv.weight", "attn_qkv.weight", NULL},
    [ROLE_GDN_Z] = {"linear_attn.in_proj_z.weight", "attn_gate.weight", NULL},
    [ROLE_GDN_B] = {"linear_attn.in_proj_b.weight", "ssm_beta.weight", NULL},
    [ROLE_GDN_A] = {"linear_attn.in_proj_a.weight", "ssm_alpha.weight", NULL},
    [ROLE_GDN_CONV] = {"linear_attn.conv1d.weight", "ssm_conv1d.weight", NULL},
    [ROLE_GDN_DECAY] = {"linear_attn.A_log", "ssm_a", NULL},
    [ROLE_GDN_DT_BIAS] = {"linear_attn.dt_bias", "ssm_dt.bias", "ssm_dt"},
    [ROLE_GDN_NORM] = {"linear_attn.norm.weight", "ssm_norm.weight", NULL},
    [ROLE_GDN_OUT] = {"linear_attn.out_proj.weight", "ssm_out.weight", NULL},
    [ROLE_Q] = {"self_attn.q_proj.weight", "attn_q.weight", NULL},
    [ROLE_K] = {"self_attn.k_proj.weight", "attn_k.weight", NULL},
    [ROLE_V] = {"self_attn.v_proj.weight", "attn_v.weight", NULL},
    [ROLE_Q_NORM] = {"self_attn.q_norm.weight", "attn_q_norm.weight", NULL},
    [ROLE_K_NORM] = {"self_attn.k_norm.weight", "attn_k_norm.weight", NULL},
    [ROLE_ATTENTION_OUT] = {"self_attn.o_proj.weight", "attn_output.weight", NULL},
    [ROLE_FFN_GATE] = {"mlp.gate_proj.weight", "ffn_gate.weight", NULL},
    [ROLE_FFN_UP] = {"mlp.up_proj.weight", "ffn_up.weight", NULL},
    [ROLE_FFN_DOWN] = {"mlp.down_proj.weight", "ffn_down.weight", NULL},
};

const char *role_name(enum role role) { return NAMES[role].safetensors; }

/* Vision towers and draft layers, which the text's logits do not depend on. */
static const char *const SKIPPED_PREFIXES[] = {"model.visual.", "visual.", "mtp.", "v.", "mm."};

struct reader {
    idem_model *model;
    const char *source;
    enum format format;
    const char *prefix; /* of safetensors names, but for the head's */
};

/* Where a weight's rows lie in a GGUF tensor that holds two weights end to end. */
struct fusion {
    const char *name; /* NULL if the weight is never fused */
    int first_row, n_rows_in_all;
};

static struct fusion find_fusion(const struct gdn_shape *shape, enum role role) {
    int n_conv = gdn_conv_width(shape), n_heads = shape->n_value_heads;
    if (role == ROLE_GDN_QKV || role == ROLE_GDN_Z)
        return (struct fusion){"attn_qkv_gate.weight", role == ROLE_GDN_Z ? n_conv : 0,
                               n_conv + gdn_output_width(shape)};
    if (role == ROLE_GDN_B || role == ROLE_GDN_A)
        return (struct fusion){"ssm_beta_alpha.weight", role == ROLE_GDN_A ? n_heads : 0, 2 * n_heads};
    return (struct fusion){0};
}

/* Writes the whole name, whether or not the tensor is there. */
static struct stored_tensor *find(const struct reader *reader, struct weight weight, const char *stem,
                                  char name[NAME_BYTES]) {
    const char *prefix = weight.role == ROLE_HEAD ? "" : reader->prefix;
    if (weight.layer < 0)
        snprintf(name, NAME_BYTES, "%s%s", prefix, stem);
    else
        snprintf(name, NAME_BYTES, "%s%s.%d.%s", prefix, reader->format == FORMAT_GGUF ? "blk" : "layers",
                 weight.layer, stem);
    return tensor_set_find(&reader->model->stored, name);
}

/* Dimensions of 1 may come and go. */
static bool has_shape(const struct stored_tensor *stored, int n_rows, int n_cols) {
    uint64_t wanted[2];
    int n_wanted = 0, n_matched = 0;
    if (n_rows != 1) wanted[n_wanted++] = (uint64_t)n_rows;
    if (n_cols != 1) wanted[n_wanted++] = (uint64_t)n_cols;
    for (int i = 0; i < stored->n_dims; i++)
        if (stored->dims[i] != 1 && (n_matched == n_wanted || stored->dims[i] != wanted[n_matched++]))
            return false;
    return n_matched == n_wanted;
}

static idem_status check_tensor(const struct stored_tensor *stored, int n_rows, int n_cols, idem_error *err) {
    if (!stored->data)
        return FAIL(err, IDEM_ERR_UNSUPPORTED,
                    "%s: tensor '%s' has type %s, which idem cannot run; use another quantization",
                    stored->path, stored->name, stored->type_name);
    if (has_shape(stored, n_rows, n_cols)) return IDEM_OK;
    char found[SHAPE_BYTES] = "", wanted[SHAPE_BYTES];
    for (int i = 0; i < stored->n_dims; i++)
        snprintf(found + strlen(found), sizeof found - strlen(found), "%s%" PRIu64, i ? ", " : "",
                 stored->dims[i]);
    if (n_rows == 1)
        snprintf(wanted, sizeof wanted, "%d", n_cols);
    else
        snprintf(wanted, sizeof wanted, "%d, %d", n_rows, n_cols);
    return FAIL(err, IDEM_ERR_FORMAT, "%s: tensor '%s' has shape [%s], but the configuration calls for [%s]",
                stored->path, stored->name, found, wanted);
}

static idem_status take(const struct reader *reader, struct weight weight, struct tensor *out,
                        idem_error *err) {
    bool gguf = reader->format == FORMAT_GGUF;
    char name[NAME_BYTES], other_name[NAME_BYTES];
    struct stored_tensor *stored =
        find(reader, weight, gguf ? NAMES[weight.role].gguf : NAMES[weight.role].safetensors, name);
    if (!stored && gguf && NAMES[weight.role].gguf_alias)
        stored = find(reader, weight, NAMES[weight.role].gguf_alias, other_name);
    struct fusion place = {.n_rows_in_all = weight.n_rows};
    if (!stored && gguf) {
        place = find_fusion(&reader->model->config.gdn, weight.role);
        if (place.name) stored = find(reader, weight, place.name, other_name);
    }
    if (!stored) return FAIL(err, IDEM_ERR_FORMAT, "%s: tensor '%s' is missing", reader->source, name);
    TRY(check_tensor(stored, place.n_rows_in_all, weight.n_cols, err));
    stored->taken = true;
    *out = (struct tensor){.type = stored->type, .n_rows = weight.n_rows, .n_cols = weight.n_cols};
    out->data = stored->data + (size_t)place.first_row * tensor_row_bytes(out);
    return IDEM_OK;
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

static bool is_zero_centred(enum role role) {
    return role == ROLE_FINAL_NORM || role == ROLE_MIXER_NORM || role == ROLE_FFN_NORM ||
           role == ROLE_Q_NORM || role == ROLE_K_NORM;
}

static idem_status read_vector(void *context, struct weight weight, float *values, idem_error *err) {
    const struct reader *reader = context;
    struct tensor tensor;
    TRY(take(reader, weight, &tensor, err));
    for (int row = 0; row < weight.n_rows; row++)
        tensor_decode_row(&tensor, row, values + row * weight.n_cols);
    /* Conversion to GGUF has done the rest. */
    if (reader->format == FORMAT_GGUF || reader->model->architecture != ARCHITECTURE_QWEN35) return IDEM_OK;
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
    model->tied = !tensor_set_find(&model->stored, NAMES[ROLE_HEAD].gguf);
    TRY(model_fill_weights(model, &(struct weight_source){read_matrix, read_vector, NULL, &reader}, err));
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
    model->tied = may_tie && !tensor_set_find(&model->stored, NAMES[ROLE_HEAD].safetensors);
    TRY(model_fill_weights(model, &(struct weight_source){read_matrix, read_vector, NULL, &reader}, err));
    return refuse_leftovers(model, 0, err);
}
