/* Gives each distinct byte string a number, from 0 up in the order in which they were first seen. */
#ifndef IDEM_GRAMMAR_INTERN_H
#define IDEM_GRAMMAR_INTERN_H

#include "base/common.h"

struct intern_entry {
    void *key; /* a copy, which never moves */
    size_t n_bytes;
    int32_t value; /* the user's; -1 at first */
};

/* A zeroed one is empty. */
struct intern_table {
    struct intern_entry *entries;
    int32_t n_entries;
    int32_t *slots; /* [n_slots], each an entry's number plus one */
    size_t n_slots, n_bytes;
};

/* Returns -1 if memory has run out, or if the table has reached 48 MiB. That bounds the work on any schema.
 */
int32_t intern(struct intern_table *table, const void *key, size_t n_bytes);
void intern_free(struct intern_table *table);

#endif
