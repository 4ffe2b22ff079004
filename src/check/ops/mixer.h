/* Feeding sequences to an operation that remembers earlier rows, cut into passes in several ways. */
#ifndef IDEM_CHECK_OPS_MIXER_H
#define IDEM_CHECK_OPS_MIXER_H

#include "check/harness/expect.h"

enum { MIXER_SEQUENCES = 6 };

struct sequences {
    int count, lengths[MIXER_SEQUENCES];
};

/* Rows before sequence `index`, when they lie end to end; with `count`, all the rows. */
int sequences_start(const struct sequences *sequences, int index);
int sequences_longest(const struct sequences *sequences);
/* A row's position in its sequence. */
int sequences_position(const struct sequences *sequences, int row);

/* The states or the KV pages of a run. */
struct cells {
    uint8_t *device;
    size_t cell_bytes, stride;
    int n_cells, n_used;
    int32_t *order;                /* a shuffle of the cells, of which sequences use the first n_used */
    int first_of[MIXER_SEQUENCES]; /* where each sequence's start in it */
};

/* Cells full of NaN, a page for each PAGE_TOKENS of the sequences or else a state for each. */
struct cells cells_open(struct trial *trial, const struct sequences *sequences, size_t cell_bytes,
                        bool paged);
/* Bytes before the key of a sequence's block, in pages of the indexer's keys. */
size_t cells_key_offset(const struct cells *pages, int sequence, int block);

/* What an operation gets in one pass. It may overwrite the inputs. */
struct mixer_pass {
    struct rows in, extra, out;
    struct cells states, pages;
};

struct mixer {
    struct workload workload; /* just the shape */
    const void *layer;        /* lacks its states and pages, which each run supplies */
    size_t state_bytes, page_bytes;
    void (*call)(struct trial *trial, const struct mixer *mixer, const struct mixer_pass *pass);
    /* Unless NULL, adds to a run's outputs what it has left in the pages. */
    void (*finish)(struct trial *trial, const struct mixer *mixer, const struct cells *pages,
                   const struct rows *out);
    struct sequences sequences;
    struct rows in, extra; /* the sequences end to end; `extra` is a second input, if it has a width */
    enum tensor_type out_type;
    int out_width;
    bool restarts; /* the random cuts run a second time, over what the first left in the states and pages */
};

/* These lack their sequences and inputs. Sparse attention takes the lists of blocks as `extra`. */
struct mixer mixer_of_gdn(const struct backend *backend, struct gdn_shape shape,
                          const struct gdn_layer *layer);
struct mixer mixer_of_attention(const struct backend *backend, struct attention_shape shape,
                                const struct attention_layer *layer);

/* Runs each sequence alone and whole. The outputs lie as the inputs do. */
struct rows mixer_run_whole(struct trial *trial, const struct mixer *mixer);
/* Runs the sequences together and cut at random, and with `every_chunk` also in chunks of 1, 37, 63, 64 and
 * 65 rows. Each run must give the bits of `whole`, which has been fetched. */
void mixer_expect_same(struct trial *trial, const struct mixer *mixer, const struct rows *whole,
                       bool every_chunk);

#endif
