/* A model as loaded: one description for every file format, and nothing of any device. */
#ifndef IDEM_MODEL_MODEL_H
#define IDEM_MODEL_MODEL_H

#include "backend/backend.h"
#include "image/image.h"
#include "model/ngram.h"

struct rope_config {
    double theta;
    double yarn_factor; /* 1 without YaRN */
    int original_context;
    /* In an image, pair i turns by the row if i % 3 is 1, and by the column if it is 2; but only so many. */
    int side_pairs[2];
};

struct model_config {
    int n_layers, hidden_size, n_vocab;
    int ffn_size;    /* with experts, the shared one's */
    int max_context; /* YaRN included */
    float epsilon;
    struct gdn_shape gdn;
    struct attention_shape attention;
    struct index_shape index;
    struct rope_config rope;
    struct moe_shape moe;
    struct hc_shape hc;
    struct ngram_config ngrams;
};

static inline int residual_width(const struct model_config *config) {
    return config->hidden_size * (config->hc.width ? config->hc.n_streams : 1);
}

enum mixer_kind { MIXER_GDN, MIXER_ATTENTION };

enum layer_vector {
    MIXER_NORM, /* this and the next: [residual_width] */
    FFN_NORM,
    GDN_CONV,
    GDN_DECAY,
    GDN_DT_BIAS,
    GDN_NORM,
    Q_NORM,
    K_NORM,
    INDEX_Q_NORM,
    INDEX_K_NORM,
    PLE_KEY_NORM,
    PLE_QUERY_NORM,
    PLE_CONV_NORM,
    PLE_CONV,
    DRAFT_TOKEN_NORM,
    DRAFT_HIDDEN_NORM, /* [residual_width] */
    MIXER_NORM_BIAS,   /* from here on, only in the vision tower */
    FFN_NORM_BIAS,
    MIXER_IN_BIAS,
    MIXER_OUT_BIAS,
    FFN_IN_BIAS,
    FFN_OUT_BIAS,
    TOWER_PLACES,
    N_LAYER_VECTORS
};

enum layer_matrix {
    MIXER_IN,
    MIXER_OUT,
    FFN_IN, /* a SwiGLU; with experts, the shared one's */
    FFN_OUT,
    ROUTER,        /* then the shared expert's gate */
    MIXER_HC_DOWN, /* a hyper-connection's down-projection, then its write strengths */
    MIXER_HC_UP,
    FFN_HC_DOWN,
    FFN_HC_UP,
    INDEX_IN, /* the queries, then the raw key */
    PLE_IN,   /* the keys, then the value */
    DRAFT_IN, /* from a row of pair_rows to a stream of the residual */
    DRAFT_KV, /* the keys and values of its MIXER_IN again */
    N_LAYER_MATRICES
};

/* Host f32 in the form that backend.h takes. Norm weights multiply as they are: any 1 is added. */
struct vector {
    const float *values;
    int n_values;
};

/* What a layer does not have is zero. */
struct layer_weights {
    enum mixer_kind kind;
    struct vector vectors[N_LAYER_VECTORS];
    struct matrix_spec matrices[N_LAYER_MATRICES];
    struct experts_spec experts;
    struct ngram_table *ngrams;
};

/* The draft (MTP) layer: an attention layer with a KV of its own. Its row at position p pairs token p with
 * the model's hidden row p - 1, and predicts token p + 1. */
struct draft_weights {
    struct layer_weights layer;
    struct layer_weights ends;    /* its way in, and as the model's `final` its way out */
    struct matrix_spec embedding; /* the model's, for a slice that lacks it; no parts if it is the head */
};

/* The vision tower. After its layers comes one more for both its ends: MIXER_IN and TOWER_PLACES embed the
 * patches, as unpack_pixels gives them, and the feed-forward block merges each four into a row of the model.
 */
struct tower {
    struct tower_shape shape;
    int n_layers, ffn_size;
    struct image_limits limits;
    int32_t pad_id; /* the token that stands for each of an image's rows */
    struct layer_weights *layers;
};

enum { MAX_STOP_IDS = 16 };

struct chat_template;
struct tokenizer;
struct model_storage;

/* A plain view, which may be copied: `storage`, `tokenizer` and `chat` belong to the model that was opened.
 */
struct idem_model {
    idem_model_info info;
    struct model_config config;
    struct layer_weights *layers;
    struct matrix_spec embedding, head;
    bool tied;                  /* head equals embedding */
    struct layer_weights final; /* the head reads the residual as a mixer does, and these are the weights */
    struct weight_kind weight_kind;
    bool suits_fp8;                    /* fp8 math would multiply some weights in 8 bits */
    const struct draft_weights *draft; /* NULL without one. It reaches no result, so no hash covers it. */
    const struct tower *tower;         /* NULL without one */

    struct tokenizer *tokenizer;    /* NULL if the files have none */
    struct chat_template *chat;     /* NULL without a tokenizer */
    int32_t stop_ids[MAX_STOP_IDS]; /* those that the files list; the tokenizer knows the others */
    int n_stop_ids;
    uint64_t decision_head_hash; /* of the side file that the server reads; 0 without one */

    struct model_storage *storage;
};

/* Generation chooses among the ids below this: the rest of the head is padding. */
int model_sampled_ids(const idem_model *model);
bool model_is_stop_token(const idem_model *model, int32_t id);

/* Fails, naming the cause, unless the model has a tower. */
idem_status model_need_tower(const idem_model *model, idem_error *err);
/* The same, and unless one prompt may have these images. */
idem_status model_check_images(const idem_model *model, idem_image *const *images, size_t n_images,
                               idem_error *err);

/* Fails, naming the file, if one that holds weights may have changed since the model was opened. Whatever
 * was computed from the weights counts only once this has passed. It takes a system call for each file. */
idem_status model_check_files(const idem_model *model, idem_error *err);

/* Hashes all that decides the logits: the configuration and every weight. Independent of the pool's size. */
idem_status model_hash(const idem_model *model, struct pool *pool, uint64_t *hash, idem_error *err);
/* The same for all that decides an image's rows; 0 without a tower. */
idem_status model_tower_hash(const idem_model *model, struct pool *pool, uint64_t *hash, idem_error *err);
/* Hashes all else in the model that reaches a reply: how text becomes tokens, and the defaults of a request.
 */
uint64_t model_text_hash(const idem_model *model);

#endif
