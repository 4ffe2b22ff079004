/* The GGUF container: typed keys, and tensors. */
#ifndef IDEM_FORMATS_GGUF_H
#define IDEM_FORMATS_GGUF_H

#include "formats/tensor_set.h"

/* The keys of one file, for one thread. They must not outlive the tensor set. */
struct gguf;

struct gguf_string {
    const char *data; /* until gguf_close: no NUL follows, and it may not be UTF-8 */
    size_t size;
};

/* Maps one file into `set` and adds its tensors. The caller finishes and frees the set, after a failure too.
 */
idem_status gguf_open_part(const char *path, struct tensor_set *set, struct gguf **out, idem_error *err);
/* The same for a whole model, given any part of a split one. The set is finished; *out has the first part's
 * keys. */
idem_status gguf_open(const char *path, struct tensor_set *set, struct gguf **out, idem_error *err);
void gguf_close(struct gguf *gguf); /* accepts NULL */

const char *gguf_path(const struct gguf *gguf);
bool gguf_has(const struct gguf *gguf, const char *key);
idem_status gguf_require(const struct gguf *gguf, const char *key, idem_error *err); /* fails if absent */

/* An absent key leaves *value as it was, so put the default there first. A key of another kind is an error.
 * Integers are of any width, or booleans; gguf_get_float takes integers too. */
idem_status gguf_get_int(const struct gguf *gguf, const char *key, int64_t *value, idem_error *err);
idem_status gguf_get_float(const struct gguf *gguf, const char *key, double *value, idem_error *err);
idem_status gguf_get_string(const struct gguf *gguf, const char *key, struct gguf_string *value,
                            idem_error *err);

/* Arrays; a lone value counts as an array of one. An absent key gives NULL and 0. Free *values. */
idem_status gguf_get_ints(const struct gguf *gguf, const char *key, int64_t **values, size_t *n_values,
                          idem_error *err);
idem_status gguf_get_strings(const struct gguf *gguf, const char *key, struct gguf_string **values,
                             size_t *n_values, idem_error *err);

/* Visits the keys that no call above has looked up. *place starts at 0. */
bool gguf_next_unread(const struct gguf *gguf, size_t *place, struct gguf_string *name);

bool gguf_string_is(struct gguf_string string, const char *text);

#endif
