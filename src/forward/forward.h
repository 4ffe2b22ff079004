/* The forward pass over a packed batch, and all the device memory that it uses. */
#ifndef IDEM_FORWARD_FORWARD_H
#define IDEM_FORWARD_FORWARD_H

#include "forward/placement.h"

struct forward_limits {
    int max_rows;       /* of a batch */
    int max_logit_rows; /* of one forward_logits or forward_hidden */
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

/* Queues every layer for the batch, which must stay valid until the back end is next waited for. `sequences`
 * has the tokens of each span's sequence, from position 0 on. The rows before first_read_row cannot be read
 * afterwards: they stop once they have fed the last layer's mixer. */
void forward_pass(struct forward *forward, const struct batch *batch, const int32_t *const *sequences,
                  int first_read_row);
/* Queues the output head for some rows of the last pass. Returns where their logits will be, until the next
 * call: device f32 [n_rows][row_stride(n_vocab)]. */
const float *forward_logits(struct forward *forward, const int *rows, int n_rows);
/* Waits for the same rows as the head would take them, after the final norm, and writes them to `host` as
 * activations. */
void forward_hidden(struct forward *forward, const int *rows, int n_rows, void *host);

/* For a slice of a model (pipeline.h). Without the embedding, a pass starts from the rows that
 * forward_receive brought. Without the head, it leaves all its rows to forward_send. Both are done with
 * `host` on return. */
size_t forward_carried_bytes(const struct forward *forward, int n_rows);
void forward_send(struct forward *forward, int n_rows, uint8_t *host);
void forward_receive(struct forward *forward, int n_rows, const uint8_t *host);
/* With max_pass_rows: makes the last batch's rows readable, as those of the pass from first_row on. */
void forward_keep(struct forward *forward, int first_row, int n_rows);

#endif
