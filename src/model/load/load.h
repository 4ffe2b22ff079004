/* The steps of loading, which every source of a model (GGUF, a directory, a random shape) takes in order:
 * set loader->architecture and model->config, model_add_layers, model_add_ngrams, model_settle_config,
 * model_fill_weights, model_set_tokenizer. */
#ifndef IDEM_MODEL_LOAD_LOAD_H
#define IDEM_MODEL_LOAD_LOAD_H

#include "model/load/architecture.h"
#include "model/load/quantization.h"
#include "model/storage.h"

/* Far above any published model, and low enough that no width overflows an int. */
enum { MAX_LAYERS = 1024, MAX_HEADS = 1024, MAX_WIDTH = 1 << 18, MAX_VOCAB = 1 << 22 };

struct adapter;

/* What is needed only while a model is being opened. */
struct loader {
    idem_model *model;
    const idem_model_options *options;
    const char *hub_name; /* NULL unless the model was fetched by one */
    bool is_gguf;
    enum packing packing;
    const struct architecture *architecture;
    struct tensor_set *stored;          /* the model's */
    struct adapter *adapter;            /* may be NULL */
    struct pool *pool;                  /* NULL until loader_pool is called */
    uint64_t type_bytes[TYPE_ID_LIMIT]; /* of the weights so far */
};

/* Each fills the loader's zeroed model, which the caller closes after a failure. */
idem_status load_gguf(struct loader *loader, const char *path, idem_error *err);
idem_status load_directory(struct loader *loader, const char *directory, idem_error *err);
idem_status load_random(struct loader *loader, const char *shape, idem_error *err);

/* Threads for converting weights, started when they are first needed. */
static inline idem_status loader_pool(struct loader *loader, idem_error *err) {
    return loader->pool ? IDEM_OK : pool_open(0, &loader->pool, err);
}

/* Makes config.n_layers layers, of which every interval-th is attention and the others are GDN. */
idem_status model_add_layers(idem_model *model, int interval, idem_error *err);
/* Gives a layer, which counts from 0 and may be out of range, an empty n-gram table. */
idem_status model_add_ngrams(idem_model *model, const char *source, int64_t layer, idem_error *err);
/* Makes attention sparse, with a budget of at least one token. config.index comes first. */
idem_status model_set_budget(idem_model *model, const char *source, int n_tokens, idem_error *err);
/* Applies YaRN to config.max_context, and refuses what the back ends cannot run. rope.original_context is 0
 * if the source states none. `source` starts the messages. */
idem_status model_settle_config(const struct loader *loader, const char *source, idem_error *err);
/* Takes over the tokenizer, which may be NULL, and sets the sampling that goes with its chat template. */
void model_set_tokenizer(idem_model *model, struct tokenizer *tokenizer);

enum role {
    ROLE_EMBEDDING,
    ROLE_HEAD,
    ROLE_FINAL_NORM,
    ROLE_MIXER_NORM,
    ROLE_FFN_NORM,
    ROLE_GDN_QKV,
    ROLE_GDN_Z,
    ROLE_GDN_B,
    ROLE_GDN_A,
    ROLE_GDN_CONV,
    ROLE_GDN_DECAY,
    ROLE_GDN_DT_BIAS,
    ROLE_GDN_NORM,
    ROLE_GDN_OUT,
    ROLE_Q,
    ROLE_K,
    ROLE_V,
    ROLE_Q_NORM,
    ROLE_K_NORM,
    ROLE_ATTENTION_OUT,
    ROLE_FFN_GATE,
    ROLE_FFN_UP,
    ROLE_FFN_DOWN,
    ROLE_ROUTER,
    ROLE_EXPERT_GATE,
    ROLE_EXPERT_UP,
    ROLE_EXPERT_DOWN,
    ROLE_SHARED_GATE,
    ROLE_SHARED_UP,
    ROLE_SHARED_DOWN,
    ROLE_SHARED_SHARE,
    ROLE_MIXER_HC_NORM,
    ROLE_MIXER_HC_DOWN,
    ROLE_MIXER_HC_UP,
    ROLE_MIXER_HC_INJECT,
    ROLE_FFN_HC_NORM,
    ROLE_FFN_HC_DOWN,
    ROLE_FFN_HC_UP,
    ROLE_FFN_HC_INJECT,
    ROLE_FINAL_HC_NORM,
    ROLE_FINAL_HC_DOWN,
    ROLE_FINAL_HC_UP,
    ROLE_INDEX_Q,
    ROLE_INDEX_K,
    ROLE_INDEX_Q_NORM,
    ROLE_INDEX_K_NORM,
    ROLE_PLE_KEY,
    ROLE_PLE_VALUE,
    ROLE_PLE_KEY_NORM,
    ROLE_PLE_QUERY_NORM,
    ROLE_PLE_CONV_NORM,
    ROLE_PLE_CONV,
    ROLE_NGRAM_TABLE,
    ROLE_DRAFT_IN,
    ROLE_DRAFT_TOKEN_IN, /* this and the next are the halves of that, where they are stored apart */
    ROLE_DRAFT_HIDDEN_IN,
    ROLE_DRAFT_TOKEN_NORM,
    ROLE_DRAFT_HIDDEN_NORM,
    ROLE_DRAFT_NORM,
    ROLE_DRAFT_HC_NORM,
    ROLE_DRAFT_HC_DOWN,
    ROLE_DRAFT_HC_UP,
    ROLE_TOWER, /* any of its weights; see tower.h */
    N_ROLES
};

static inline bool is_routed(enum role role) { return role >= ROLE_EXPERT_GATE && role <= ROLE_EXPERT_DOWN; }

/* The end of a role's name in safetensors, as "mlp.up_proj.weight"; NULL if it is only a part of a tensor. */
const char *role_name(enum role role);

/* One weight that the model needs. A vector is one row, except a convolution: [channel][tap]. */
struct weight {
    enum role role;
    int layer; /* -1 outside the layers, and n_layers in the draft layer */
    int n_rows, n_cols;
    int expert;
};

struct weight_source {
    idem_status (*matrix)(void *context, struct weight weight, struct tensor *out, idem_error *err);
    /* Norms come with any 1 added, and the decay as -exp(A_log). */
    idem_status (*vector)(void *context, struct weight weight, float *values, idem_error *err);
    /* Sets the shards of a layer's n-gram table, and its constants unless the configuration had them. */
    idem_status (*table)(void *context, int layer, struct ngram_table *table, idem_error *err);
    void *context;
};

/* Asks the source for every weight that the configuration and model->tied call for. */
idem_status model_fill_weights(struct loader *loader, const struct weight_source *source, idem_error *err);

/* The same for the draft layer, which the model gets only on success. */
idem_status model_fill_draft(struct loader *loader, const struct weight_source *source, idem_error *err);
static inline bool loader_wants_own_draft(const struct loader *loader) {
    return loader->architecture->is_hybrid && !loader->options->mtp && !loader->options->no_mtp;
}
/* Once all the weights are there. */
void model_mark_fp8_operands(const struct loader *loader);
/* A draft layer that nobody named must not keep its model from opening. This keeps the cause. */
idem_status model_excuse_draft(idem_model *model, const idem_error *cause, idem_error *err);

/* As model_fill_weights, from loader->stored, which must hold nothing else that bears on the logits. These
 * set model->tied. `may_tie` lets the embedding stand for a head that is not stored. */
idem_status weights_from_gguf(struct loader *loader, const char *path, int n_draft_layers, idem_error *err);
idem_status weights_from_safetensors(struct loader *loader, const char *directory, bool may_tie,
                                     idem_error *err);
/* The draft layer, from a GGUF side file's tensors. */
idem_status draft_from_gguf(struct loader *loader, struct tensor_set *set, const char *path, idem_error *err);
/* From the file that the options name, or one that goes with a GGUF model, if there is one. */
idem_status load_draft_file(struct loader *loader, idem_error *err);

#endif
