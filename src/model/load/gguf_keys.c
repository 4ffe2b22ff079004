/* Keys under the architecture's name describe the computation, so each must be read, have the value that idem
 * assumes, or be known to be idle. Keys under other names are where converters and uploaders leave notes, and
 * only those known to change the weights' meaning are refused. */
#include "model/load/gguf_keys.h"

#include <fnmatch.h>

#include "backend/shapes.h"
#include "formats/diagnose.h"

static const struct {
    const char *key;
    double value;
    const char *feature;
} FIXED_KEYS[] = {
    {"attention.sliding_window", 0, "sliding-window attention"},
    {"attention.causal", 1, "bidirectional attention"},
    {"attention.scale", 0, "a custom attention scale"},
    {"expert_count", 0, "a mixture of experts in this architecture"},
    {"expert_used_count", 0, "a mixture of experts in this architecture"},
    {"expert_shared_count", 1, "other than one shared expert"},
    {"expert_group_count", 1, "routing by groups of experts"},
    {"expert_group_used_count", 1, "routing by groups of experts"},
    {"expert_gating_func", 1, "routing by other than a softmax"},
    {"expert_weights_scale", 1, "a scale on the experts' weights"},
    {"leading_dense_block_count", 0, "a dense layer among those with experts"},
    {"ssm.conv_kernel", GDN_CONV_TAPS, "a convolution of other than 4 taps"},
    {"ssm.state_size", GDN_HEAD_SIZE, "a linear-attention head size other than 128"},
    {"rope.scale_linear", 1, "linear rope scaling"},
    {"rope.scaling.attn_factor", 1, "a custom rope attention factor"},
    {"rope.scaling.yarn_attn_factor", 1, "a custom YaRN attention factor"},
    {"rope.scaling.yarn_ext_factor", 1, "a custom YaRN extrapolation factor"},
    {"rope.scaling.yarn_log_multiplier", 0, "a custom YaRN attention factor"},
    {"rope.scaling.yarn_beta_fast", 32, "a custom YaRN ramp"},
    {"rope.scaling.yarn_beta_slow", 1, "a custom YaRN ramp"},
    {"rope.scaling.yarn_truncate", 1, "a custom YaRN ramp"},
};

/* Patterns, as a shell takes them. */
static const char *const IDLE_KEYS[] = {
    /* The tensors' shapes settle these. */
    "vocab_size", "feed_forward_length", "attention.value_length",
    /* Only images, drafts or a feature that is off depend on these. */
    "vision.*", "*_token_id", "*mrope*", "rope.section_order", "nextn*", "mtp*",
    "rope.scaling.original_context_length", "rope.scaling.finetuned", "ple.ngram_size", "ple.heads_per_ngram",
    "ple.conv_kernel", "embedding_length_per_layer_input",
    /* Ollama moves these notes under the architecture's name. */
    "split.*", "quantize.*"};

/* Weights stored in a rotated basis look like any others, and need the same rotation of their inputs. */
static const char *const ROTATION_KEYS[] = {"*hadamard*", "*rotation*", "*quarot*", "*spinquant*",
                                            "*convrot*"};

static bool matches_any(const char *name, const char *const *patterns, size_t n_patterns) {
    for (size_t i = 0; i < n_patterns; i++)
        if (fnmatch(patterns[i], name, FNM_CASEFOLD) == 0) return true;
    return false;
}

static idem_status check_pooling(const struct gguf *gguf, const char *name, idem_error *err) {
    enum { POOLING_NONE = 0, POOLING_LAST = 3 };
    int64_t pooling = POOLING_NONE;
    TRY(gguf_get_int(gguf, name, &pooling, err));
    if (pooling == POOLING_NONE || pooling == POOLING_LAST) return IDEM_OK;
    return FAIL(err, IDEM_ERR_UNSUPPORTED,
                "%s: key '%s' asks for an embedding from other than the last token, which is not supported",
                gguf_path(gguf), name);
}

/* `key` is the part of `name` after the architecture's. */
static idem_status check_model_key(const struct gguf *gguf, const char *name, const char *key,
                                   idem_error *err) {
    for (size_t i = 0; i < COUNT_OF(FIXED_KEYS); i++) {
        if (strcmp(key, FIXED_KEYS[i].key) != 0) continue;
        double value = FIXED_KEYS[i].value;
        TRY(gguf_get_float(gguf, name, &value, err));
        if (value == FIXED_KEYS[i].value) return IDEM_OK;
        return FAIL(err, IDEM_ERR_UNSUPPORTED, "%s: key '%s' is %g: %s is not supported in this version",
                    gguf_path(gguf), name, value, FIXED_KEYS[i].feature);
    }
    if (!strcmp(key, "pooling_type")) return check_pooling(gguf, name, err);
    if (matches_any(key, IDLE_KEYS, COUNT_OF(IDLE_KEYS))) return IDEM_OK;
    return FAIL(err, IDEM_ERR_UNSUPPORTED,
                "%s: key '%s' may change what the model computes, and is not supported in this version",
                gguf_path(gguf), name);
}

idem_status refuse_unread_keys(const struct gguf *gguf, const char *prefix, idem_error *err) {
    size_t prefix_bytes = strlen(prefix);
    struct gguf_string unread;
    for (size_t place = 0; gguf_next_unread(gguf, &place, &unread);) {
        struct excerpt name = excerpt(unread.data, unread.size);
        if (matches_any(name.text, ROTATION_KEYS, COUNT_OF(ROTATION_KEYS)))
            return FAIL(
                err, IDEM_ERR_UNSUPPORTED,
                "%s: key '%s' shows that the weights are stored after a rotation, which is not supported",
                gguf_path(gguf), name.text);
        if (!strncmp(name.text, prefix, prefix_bytes) && name.text[prefix_bytes] == '.')
            TRY(check_model_key(gguf, name.text, name.text + prefix_bytes + 1, err));
    }
    return IDEM_OK;
}
