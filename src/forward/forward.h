/* The forward pass over a packed batch, and all the device memory that it uses. */
#ifndef IDEM_FORWARD_FORWARD_H
#define IDEM_FORWARD_FORWARD_H

#include "forward/images.h"
#include "forward/placement.h"

struct forward_limits {
    int max_rows;       /* of a batch */
    int max_logit_rows; /* of one forward_logits */
    int max_context;    /* positions of one sequence */
    int max_sequences;  /* of a batch */
    int n_pages, n_slots;
    struct placement placement;
    int n_mapped_pages; /* the last of n_pages, which are in host memory */
    int max_pass_rows;  /* if a pass comes as several batches (pipeline.h); otherwise 0 */
};

struct forward_bytes {
    size_t weights, scratch;
    size_t page, slot; /* each */
    size_t host;       /* pinned */
};

/* Where the pages and slots lie on the device. Each is one range, and a copy of it serves as well. A size is
 * 0 if the model has no layer of that kind. */
struct forward_memory {
    void *pages, *slots;
    size_t page_bytes, slot_bytes;
    void *mapped_pages;
    struct backend *backend;
    void *mapped_on_host; /* the host's address of the mapped pages */
    size_t trunk_bytes;   /* of a slot: all but the draft layer's parts, which come last */
};

struct forward;

/* The device memory that forward_open would take. */
idem_status forward_measure(const idem_model *model, const struct backend *backend,
                            const struct forward_limits *limits, struct forward_bytes *bytes,
                            idem_error *err);
idem_status forward_open(const idem_model *model, struct backend *backend,
                         const struct forward_limits *limits, struct forward **out, idem_error *err);
void forward_close(struct forward *forward); /* accepts NULL */
struct forward_memory forward_memory(const struct forward *forward);

/* Queues every layer for the batch. `sequences` has the tokens of each span's sequence, from position 0 on.
 * The rows before first_read_row cannot be read afterwards: they stop once they have fed the last layer's
 * mixer. A batch without tokens reads those that the last forward_sample drew; a model with n-grams cannot.
 */
void forward_pass(struct forward *forward, const struct batch *batch, const int32_t *const *sequences,
                  int first_read_row);

/* Reading the rows of the last pass. Transfers to and from `pinned` memory are queued, as in backend.h. */
/* The room for lists: a sample_row for each row of the head, and then whatever those refer to. */
size_t forward_list_bytes(const idem_model *model, const struct forward_limits *limits);
/* For the next forward_logits and forward_sample. It may precede their pass. */
void forward_send_lists(struct forward *forward, const void *pinned, size_t n_bytes);
/* Puts what forward_hidden once gave in a place of the next forward_logits, whose `rows` must be negative
 * there. */
void forward_place_row(struct forward *forward, int index, const void *host);
/* Queues the output head. The lists have a copy of `rows`, at rows_offset bytes. */
void forward_logits(struct forward *forward, const int32_t *rows, size_t rows_offset, int n_rows);
/* Queues sampling from those logits, among the first n_ids tokens. */
void forward_sample(struct forward *forward, int n_rows, int n_ids, bool has_top,
                    struct logit_summary *pinned);
/* Waits for the n_vocab logits of one of the head's rows. */
void forward_fetch_logits(struct forward *forward, int index, float *host);
/* Queues the download of a row as the head would take it, after the final norm, as activations. */
void forward_hidden(struct forward *forward, int row, void *pinned);

/* Drafting, between passes, for a model with a draft layer. Its lists and its tokens are
 * [step][max_drafting]. */
static inline int max_drafting(const struct forward_limits *limits) {
    return MIN(MIN(limits->max_logit_rows, limits->max_sequences), MAX_TOP_ROWS);
}
/* Queues one step, which draws among the first n_ids tokens. Each span is one row. In step 0 that is a
 * sequence's first unread token. A later step has no tokens: it goes on with the first spans of the one
 * before. */
void forward_draft(struct forward *forward, const struct batch *batch, int step, int n_ids);
void forward_fetch_drafts(struct forward *forward, int n_steps, int32_t *pinned);

/* Encoding an image, between passes, for a model with a tower: the embedding, each layer, and the merger. One
 * image's steps come in order, and passes may come between them. The last waits, and fills host `rows`:
 * [its tokens][hidden_size]. */
static inline int count_tower_steps(const struct tower *tower) { return tower->n_layers + 2; }
void forward_tower_step(struct forward *forward, const idem_image *image, int number, float *rows);
int forward_tower_rows(const struct forward *forward); /* whose flags a step may set for saturation */

/* For a slice of a model (pipeline.h). Without the embedding, a pass starts from the rows that
 * forward_receive brought. Without the head, it leaves all its rows to forward_send. Both are done with
 * `host` on return. */
size_t forward_carried_bytes(const struct forward *forward, int n_rows);
void forward_send(struct forward *forward, int n_rows, uint8_t *host);
void forward_receive(struct forward *forward, int n_rows, const uint8_t *host);
/* With max_pass_rows: makes the last batch's rows readable, as those of the pass from first_row on. */
void forward_keep(struct forward *forward, int first_row, int n_rows);

#endif
