#include "text/tokenizer/bpe.h"

#include <stdlib.h>
#include <string.h>

#define NO_RANK UINT32_MAX

struct merge_slot {
    int32_t left, right;
    uint32_t rank; /* NO_RANK in an empty slot */
};

idem_status merge_table_init(struct merge_table *table, size_t capacity, idem_error *err) {
    size_t n_slots = 2;
    while (n_slots < 2 * capacity) n_slots *= 2;
    *table = (struct merge_table){.slots = malloc(n_slots * sizeof *table->slots),
                                  .slot_mask = n_slots - 1,
                                  .results = malloc((capacity + 1) * sizeof *table->results)};
    if (!table->slots || !table->results) return FAIL_NO_MEMORY(err, "the tokenizer's merges");
    memset(table->slots, 0xFF, n_slots * sizeof *table->slots);
    return IDEM_OK;
}

void merge_table_free(struct merge_table *table) {
    free(table->slots);
    free(table->results);
}

/* The pair's slot, or the empty one where it would go. */
static struct merge_slot *find_slot(const struct merge_table *table, int32_t left, int32_t right) {
    uint64_t hash = (uint64_t)left * 0x9E3779B97F4A7C15u + (uint64_t)right * 0xC2B2AE3D27D4EB4Fu;
    for (size_t i = hash >> 32;; i++) {
        struct merge_slot *slot = &table->slots[i & table->slot_mask];
        if (slot->rank == NO_RANK || (slot->left == left && slot->right == right)) return slot;
    }
}

void merge_table_add(struct merge_table *table, int32_t left, int32_t right, int32_t result) {
    *find_slot(table, left, right) = (struct merge_slot){left, right, table->n_merges};
    table->results[table->n_merges++] = result;
}

/* The symbols of a piece, linked by the positions where they start, under a tournament tree of ranks. Unlike
 * a heap, the tree holds nothing stale, and a long run is merged left to right within the cache. */
struct piece {
    uint32_t *next, *previous; /* [n + 1] */
    /* [2 * n_leaves]. Leaf n_leaves + i ranks the pair that starts at i; node k is the lower of 2k, 2k + 1.
     */
    uint32_t *ranks;
    size_t n_leaves;
};

static bool piece_init(struct piece *piece, struct merge_scratch *scratch, size_t n_ids) {
    size_t n_leaves = 1;
    while (n_leaves < n_ids) n_leaves *= 2;
    size_t n_words = 2 * (n_ids + 1) + 2 * n_leaves;
    if (n_words > scratch->n_words) {
        free(scratch->words);
        scratch->words = malloc(n_words * sizeof *scratch->words);
        scratch->n_words = scratch->words ? n_words : 0;
        if (!scratch->words) return false;
    }
    uint32_t *words = scratch->words;
    *piece = (struct piece){words, words + n_ids + 1, words + 2 * (n_ids + 1), n_leaves};
    for (uint32_t i = 0; i < n_ids; i++) {
        piece->next[i] = i + 1;
        piece->previous[i + 1] = i;
    }
    return true;
}

static void rank_pairs(struct piece *piece, const struct merge_table *table, const int32_t *ids,
                       size_t n_ids) {
    uint32_t *ranks = piece->ranks;
    for (size_t i = 0; i < piece->n_leaves; i++)
        ranks[piece->n_leaves + i] = i + 1 < n_ids ? find_slot(table, ids[i], ids[i + 1])->rank : NO_RANK;
    for (size_t node = piece->n_leaves - 1; node > 0; node--)
        ranks[node] = MIN(ranks[2 * node], ranks[2 * node + 1]);
}

static void set_rank(struct piece *piece, uint32_t position, uint32_t rank) {
    for (size_t node = piece->n_leaves + position; piece->ranks[node] != rank; node /= 2) {
        piece->ranks[node] = rank;
        if (node == 1) break;
        rank = MIN(rank, piece->ranks[node ^ 1]);
    }
}

static uint32_t best_position(const struct piece *piece) {
    size_t node = 1;
    while (node < piece->n_leaves) node = 2 * node + (piece->ranks[2 * node] != piece->ranks[1]);
    return (uint32_t)(node - piece->n_leaves);
}

idem_status merge_ids(const struct merge_table *table, struct merge_scratch *scratch, int32_t *ids,
                      size_t *n_ids, idem_error *err) {
    size_t end = *n_ids;
    if (end < 2) return IDEM_OK;
    struct piece piece;
    if (!piece_init(&piece, scratch, end)) return FAIL_NO_MEMORY(err, "tokenizing");
    rank_pairs(&piece, table, ids, end);
    while (piece.ranks[1] != NO_RANK) {
        uint32_t left = best_position(&piece), right = piece.next[left], after = piece.next[right];
        ids[left] = table->results[piece.ranks[1]];
        piece.next[left] = after;
        piece.previous[after] = left;
        set_rank(&piece, right, NO_RANK);
        set_rank(&piece, left, after < end ? find_slot(table, ids[left], ids[after])->rank : NO_RANK);
        if (left > 0) {
            uint32_t before = piece.previous[left];
            set_rank(&piece, before, find_slot(table, ids[before], ids[left])->rank);
        }
    }
    *n_ids = 0;
    for (uint32_t i = 0; i < end; i = piece.next[i]) ids[(*n_ids)++] = ids[i];
    return IDEM_OK;
}
