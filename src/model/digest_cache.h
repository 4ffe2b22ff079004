/* Remembers the digests of large n-gram tables between runs, in $XDG_CACHE_HOME/idem/digests/, or in
 * ~/.cache/idem/digests/. It is only a cache: whatever cannot be read or written there is computed again. */
#ifndef IDEM_MODEL_DIGEST_CACHE_H
#define IDEM_MODEL_DIGEST_CACHE_H

#include <limits.h>

#include "model/model.h"

struct digest_entry {
    char path[PATH_MAX]; /* empty if this table is not to be remembered */
    bool is_settled;     /* any later write to the table's files will move their times */
};

/* Names the entry for the table as its files are now, and returns whether that holds a digest. Call it before
 * reading the table. */
bool digest_cache_find(const idem_model *model, const struct ngram_table *table, struct digest_entry *entry,
                       uint64_t *digest);
void digest_cache_keep(const struct digest_entry *entry, uint64_t digest);

#endif
