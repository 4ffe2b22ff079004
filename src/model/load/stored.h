/* What the files that read a model's tensors share: names.c knows where each format keeps a weight, tensors.c
 * takes them, split_weights.c takes those that have scales apart, and ngram_table.c takes the n-gram tables.
 */
#ifndef IDEM_MODEL_LOAD_STORED_H
#define IDEM_MODEL_LOAD_STORED_H

#include "model/load/load.h"

#define GGUF_TABLE_STEM "per_layer_token_embd."

enum format { FORMAT_SAFETENSORS, FORMAT_GGUF };

enum { STEM_BYTES = 64, NAME_BYTES = 192, MAX_LOCATIONS = 3 };

struct weight_reader {
    struct loader *loader;
    struct tensor_set *set;
    const char *source;
    enum format format;
    char prefix[STEM_BYTES];       /* of safetensors names, as "model." */
    char head_prefix[STEM_BYTES];  /* the same for the head, which usually has none */
    char draft_prefix[STEM_BYTES]; /* what stands before "mtp." */
};

/* A tensor that may hold a weight: [n_stacked][n_rows][the weight's n_cols]. */
struct weight_location {
    char stem[STEM_BYTES]; /* its name within the layer */
    int n_stacked, n_rows; /* a stack has an entry for each expert */
    int first_row;         /* of the weight, within its entry */
};

/* Lists where a weight may be, the usual place first, and returns how many there are. */
int list_locations(const struct weight_reader *reader, struct weight weight,
                   struct weight_location locations[MAX_LOCATIONS]);
/* Writes the whole name, whether or not the tensor is there. `layer` is -1 outside the layers. */
struct stored_tensor *find_stored(const struct weight_reader *reader, int layer, const char *stem,
                                  char name[NAME_BYTES]);
idem_status refuse_missing(const struct weight_reader *reader, const char *name, idem_error *err);
idem_status refuse_type(const struct stored_tensor *stored, idem_error *err);
/* Dimensions of 1 may come and go. */
idem_status check_shape(const struct stored_tensor *stored, int n_stacked, int n_rows, int n_cols,
                        idem_error *err);

/* Reads entry `index` of a tensor of n_scales finite factors. */
idem_status read_scale(struct stored_tensor *stored, int n_scales, int index, float *scale, idem_error *err);
/* Takes a weight that has no tensor of a type of idem's at this location. out->data is NULL if it is not
 * there. */
idem_status take_split(const struct weight_reader *reader, struct weight weight,
                       const struct weight_location *at, struct tensor *out, idem_error *err);

/* weight_source.table, with a reader as its context. */
idem_status read_table(void *context, int layer, struct ngram_table *table, idem_error *err);

#endif
