/* The families of models that idem runs, and what sets each apart. */
#ifndef IDEM_MODEL_LOAD_ARCHITECTURE_H
#define IDEM_MODEL_LOAD_ARCHITECTURE_H

#include "base/error.h"

enum architecture_id {
    ARCHITECTURE_LLAMA,
    ARCHITECTURE_QWEN3,
    ARCHITECTURE_QWEN35,
    ARCHITECTURE_QWEN35_MOE,
    ARCHITECTURE_FLASH_NEXT,
    ARCHITECTURE_QWEN4,
    ARCHITECTURE_QWEN4_MOE,
    N_ARCHITECTURES
};

/* What transformers takes for a field that config.json lacks. A 0 follows from other sizes, or is required.
 */
struct config_defaults {
    int head_size, n_kv_heads, context;
    double rope_share;
    int n_experts, n_chosen_experts;
    int n_index_heads, index_head_size, attention_budget;
};

struct architecture {
    const char *name;      /* the model_type of config.json; a hybrid's may have "_text" after it */
    const char *gguf_name; /* NULL if llama.cpp has none */
    bool has_head_norms;   /* of q and k */
    bool is_hybrid;        /* it has GDN layers, gated attention, partial rope and zero-centred norms */
    bool has_experts;
    bool is_qwen4; /* it has hyper-connections and sparse attention; with experts, n-gram tables too */
    struct config_defaults defaults;
};

extern const struct architecture ARCHITECTURES[N_ARCHITECTURES];

/* Always fails, listing those that there are. */
idem_status refuse_architecture(const char *source, const char *name, idem_error *err);

#endif
