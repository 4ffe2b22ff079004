/* What the files of the forward pass share: memory.c takes the memory, layer.c queues a
 * layer, forward.c a pass and the head, draft.c the draft layer, tower.c the vision tower, and images.c
 * brings its rows into a pass. */
#ifndef IDEM_FORWARD_STATE_H
#define IDEM_FORWARD_STATE_H

#include "forward/device_weights.h"
#include "forward/forward.h"
#include "forward/rope.h"

/* The arrays that a pass works in, which share one allocation. The first three are all that one layer leaves
 * to the next. */
enum array {
    RESIDUAL,  /* f32 [rows][residual_width] */
    DELTA,     /* [rows][hidden]: a block's output, which the next norm adds to the residual */
    LOW,       /* f32 [rows][hc_low_width]: the down-projection that goes with DELTA */
    NORMED,    /* [rows][hidden]: a block's input; after a pass, the head's */
    WIDE,      /* projections, a SwiGLU's outputs, or the normed streams */
    HEADS,     /* a mixer's heads, the n-gram embeddings, or the draft layer's embeddings in f32 */
    ROUTES,    /* f32 [rows][n_experts + 1] */
    SELECTED,  /* int32 [rows][n_kept_blocks] */
    KEPT,      /* [pass rows][hidden]: the head's input, if a pass comes as several batches */
    GATHERED,  /* [logit rows][hidden] */
    LOGITS,    /* f32 [logit rows][vocab] */
    LISTS,     /* what sampling is asked; see forward_send_lists */
    SUMMARIES, /* struct logit_summary [logit rows] */
    DRAWN,     /* int32 [logit rows]: tokens; or [draft step][logit rows] */
    /* A step of the tower works between passes, and so over the arrays above. */
    TOWER_HEADS, /* as the back end lays them out; in the first step the pixels, and in the last the result */
    TOWER_ATTENDED, /* [patches][width] */
    TOWER_NARROW,   /* [tower rows][width] */
    TOWER_WIDE,     /* [tower rows][the widest product] */
    /* These last from step to step. */
    TOWER_RESIDUAL, /* f32 [patches][width] */
    TOWER_ROPE,     /* as in struct tower_layer */
    N_ARRAYS
};

/* Where one layer's parts start, in bytes. */
struct layer_place {
    size_t kv, block_keys;     /* in a page */
    size_t mixer, ple_history; /* in a slot; an attention mixer keeps its indexer's raw keys there */
};

/* A page holds what its tokens leave in every attention layer, and a slot all the rest of one sequence's
 * state, each in one contiguous range, so that it can be copied whole. */
struct layout {
    size_t page_bytes, slot_bytes;
    size_t trunk_bytes; /* of a slot, before the draft layer's parts. The first of those is for pair_rows. */
    size_t offsets[N_ARRAYS], array_bytes;
    size_t carried_row_bytes[LOW + 1];
    enum array head_input;
    int tower_rows; /* of a block */
    size_t tower_rope_bytes;
};

struct forward {
    const idem_model *model;
    struct backend *backend;
    struct layout layout;
    struct forward_limits limits;
    struct layer_place *places; /* [n_layers], and then the draft layer's */
    struct device_weights weights;
    struct rope rope;
    uint8_t *pages, *slots, *arrays; /* device */
    struct mapping mapped_pages;
    void *ngram_embeddings; /* host [rows][ngram_width], on their way to HEADS */
    float *tower_angles;    /* host, on their way to TOWER_ROPE */
    struct batch batch;     /* see forward_turn */
    struct span *spans;
};

static inline void *array(const struct forward *forward, enum array name) {
    return forward->arrays + forward->layout.offsets[name];
}

static inline void *mapped_part(const struct forward *forward, size_t offset) {
    return forward->mapped_pages.device ? forward->mapped_pages.device + offset : NULL;
}

/* The rows from `first` to the end of a batch. */
struct row_range {
    int first, count;
};

/* Fills the rope's table for a batch, and returns a copy of that whose spans have their offsets into it. */
const struct batch *forward_turn(struct forward *forward, const struct batch *batch);
/* Overwrites the embeddings of the batch's images, in f32 x [n_rows][hidden_size]. */
void forward_place_images(struct forward *forward, const struct batch *batch, float *x);
/* Queues one layer; the draft layer is number n_layers. The rows before `kept` stop once they have fed its
 * mixer. */
void forward_layer(struct forward *forward, int index, const struct batch *batch,
                   const int32_t *const *sequences, struct row_range kept);
/* Queues what follows the last layer, up to the head's input. */
void forward_finish(struct forward *forward, const struct device_layer *ends, struct row_range rows);
/* Queues as much of the draft layer as later rows need: its keys and values. It leaves NORMED alone. */
void forward_draft_keys(struct forward *forward, int n_rows);
/* After a whole pass: gives the draft layer its rows. */
void forward_feed_draft(struct forward *forward, const struct batch *batch);

#endif
