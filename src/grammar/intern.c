#include "grammar/intern.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

enum { MAX_TABLE_BYTES = 48 << 20, ENTRY_OVERHEAD_BYTES = 64 };

/* The key's slot, or the empty one where it belongs. */
static int32_t *find_slot(const struct intern_table *table, const void *key, size_t n_bytes) {
    for (size_t at = XXH3_64bits(key, n_bytes);; at++) {
        int32_t *slot = &table->slots[at & (table->n_slots - 1)];
        if (*slot == 0) return slot;
        const struct intern_entry *entry = &table->entries[*slot - 1];
        if (entry->n_bytes == n_bytes && memcmp(entry->key, key, n_bytes) == 0) return slot;
    }
}

/* At most half of the slots are ever in use. */
static bool grow(struct intern_table *table) {
    size_t n_slots = MAX(2 * table->n_slots, 64);
    struct intern_entry *entries = realloc(table->entries, n_slots / 2 * sizeof *entries);
    if (!entries) return false;
    table->entries = entries;
    int32_t *slots = calloc(n_slots, sizeof *slots);
    if (!slots) return false;
    free(table->slots);
    table->slots = slots;
    table->n_slots = n_slots;
    for (int32_t i = 0; i < table->n_entries; i++)
        *find_slot(table, entries[i].key, entries[i].n_bytes) = i + 1;
    return true;
}

int32_t intern(struct intern_table *table, const void *key, size_t n_bytes) {
    if ((size_t)table->n_entries == table->n_slots / 2 && !grow(table)) return -1;
    int32_t *slot = find_slot(table, key, n_bytes);
    if (*slot) return *slot - 1;
    void *copy = table->n_bytes < MAX_TABLE_BYTES ? malloc(MAX(n_bytes, 1)) : NULL;
    if (!copy) return -1;
    memcpy(copy, key, n_bytes);
    table->entries[table->n_entries++] = (struct intern_entry){copy, n_bytes, -1};
    table->n_bytes += n_bytes + ENTRY_OVERHEAD_BYTES;
    *slot = table->n_entries;
    return *slot - 1;
}

void intern_free(struct intern_table *table) {
    for (int32_t i = 0; i < table->n_entries; i++) free(table->entries[i].key);
    free(table->entries);
    free(table->slots);
    *table = (struct intern_table){0};
}
