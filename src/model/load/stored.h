/* What the files that read a model's tensors share: stored_names.c knows where each format keeps a weight,
 * stored_weights.c takes them, and stored_table.c takes the n-gram tables. */
#ifndef IDEM_MODEL_LOAD_STORED_H
#define IDEM_MODEL_LOAD_STORED_H

#include "model/load/load.h"

enum format { FORMAT_SAFETENSORS, FORMAT_GGUF };

enum { STEM_BYTES = 64, NAME_BYTES = 128, MAX_LOCATIONS = 3 };

struct reader {
    idem_model *model;
    const char *source;
    enum format format;
    const char *prefix; /* of safetensors names, but for the head's */
};

/* A tensor that may hold a weight: [n_stacked][n_rows][the weight's n_cols]. */
struct location {
    char stem[STEM_BYTES]; /* its name within the layer */
    int n_stacked, n_rows; /* a stack has an entry for each expert */
    int first_row;         /* of the weight, within its entry */
};

/* Lists where a weight may be, the usual place first, and returns how many there are. */
int list_locations(const struct reader *reader, struct weight weight,
                   struct location locations[MAX_LOCATIONS]);
/* Writes the whole name, whether or not the tensor is there. `layer` is -1 outside the layers. */
struct stored_tensor *find_stored(const struct reader *reader, int layer, const char *stem,
                                  char name[NAME_BYTES]);
idem_status refuse_missing(const struct reader *reader, const char *name, idem_error *err);
idem_status refuse_type(const struct stored_tensor *stored, idem_error *err);
/* Dimensions of 1 may come and go. */
idem_status check_shape(const struct stored_tensor *stored, int n_stacked, int n_rows, int n_cols,
                        idem_error *err);

/* weight_source.table, with a reader as its context. */
idem_status read_table(void *context, int layer, struct ngram_table *table, idem_error *err);

#endif
