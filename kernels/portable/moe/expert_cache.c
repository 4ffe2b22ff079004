/* Finding, fetching and caching the offloaded experts that a pass has routed to, without the host. These
 * kernels only decide where an expert's bytes lie, so they cannot change a result. */
#include "args/expert_cache.h"
#include "portable/counting.h"

/* Up to three counts of experts are summed in one word. */
enum { FIELD_BITS = 10, N_WAVES = MAX_EXPERTS / WAVE };
enum { OUTSIDE, MISSED, USED };
enum { ENTERING, LEAVING };

DEVICE int as_field(bool value, int which) { return (int)value << which * FIELD_BITS; }
DEVICE int field(int word, int which) { return word >> which * FIELD_BITS & ((1 << FIELD_BITS) - 1); }

/* Gives the slots to the experts with the largest shares among those that are cached or were just fetched,
 * ties to the lower expert. As many enter as leave, since all slots are always taken. */
DEVICE void admit(const struct locate_args *a, int slot, bool missed, const uint8_t *record) {
    struct locate_shared *shared = (struct locate_shared *)shared_memory();
    int expert = thread_index(), rank = 0;
    float share = shared->shares[expert];
    if (missed || slot != NO_SLOT) {
        for (int other = 0; other < a->n_experts; other++)
            rank += shared->shares[other] > share || (shared->shares[other] == share && other < expert);
    }
    bool enters = missed && rank < a->n_slots, leaves = slot != NO_SLOT && rank >= a->n_slots;
    int before = threads_before(as_field(enters, ENTERING) + as_field(leaves, LEAVING), shared->totals[1]);
    if (leaves) {
        shared->free_slots[field(before, LEAVING)] = slot;
        a->usage->slots[expert] = NO_SLOT;
    }
    block_sync();
    struct record_moves *admissions = &a->traffic->admissions;
    if (enters) {
        slot = shared->free_slots[field(before, ENTERING)];
        a->usage->slots[expert] = slot;
        struct record_move move = {record, a->slots + (uint64_t)slot * a->record_bytes};
        admissions->list[field(before, ENTERING)] = move;
    }
    if (expert == 0) admissions->count = field(sum_first(shared->totals[1], N_WAVES), ENTERING);
}

/* locate_experts: plans one layer's traffic for this pass.
 * Grid:   one block, with a thread for each expert.
 * Reads:  `counts`, the rows that chose each expert; the layer's usage.
 * Writes: traffic->table, each chosen expert's address on the card; the lists of fetches and admissions, for
 *         move_records; the totals; the usage's new shares and slots. */
KERNEL(locate_experts, MAX_EXPERTS, 1, locate_args) {
    struct locate_shared *shared = (struct locate_shared *)shared_memory();
    struct expert_traffic *traffic = a->traffic;
    int expert = thread_index(), count = expert < a->n_experts ? a->counts[expert] : 0;
    int slot = a->usage->slots[expert];
    bool outside = slot == NO_SLOT, missed = outside && count > 0;
    float share = fmaf(a->fade, a->usage->shares[expert], a->gain * (float)count);
    a->usage->shares[expert] = share;
    shared->shares[expert] = outside && !missed ? -1 : share;
    int before = threads_before(
        as_field(outside, OUTSIDE) + as_field(missed, MISSED) + as_field(count > 0, USED), shared->totals[0]);
    int all = sum_first(shared->totals[0], N_WAVES), n_missed = field(all, MISSED);

    uint8_t *record = NULL;
    if (count > 0)
        record = outside ? a->buffer + (uint64_t)field(before, OUTSIDE) * a->record_bytes
                         : a->slots + (uint64_t)slot * a->record_bytes;
    traffic->table[expert] = record;
    if (missed) {
        struct record_move move = {a->host + (uint64_t)expert * a->record_bytes, record};
        traffic->fetches.list[field(before, MISSED)] = move;
    }
    if (expert == 0) {
        traffic->fetches.count = n_missed;
        traffic->totals.n_uses += (uint64_t)field(all, USED);
        traffic->totals.n_hits += (uint64_t)(field(all, USED) - n_missed);
        if (!a->buffer_is_full) traffic->totals.n_fetched_bytes += (uint64_t)n_missed * a->record_bytes;
    }
    admit(a, slot, missed, record);
}

/* move_records: carries out a list of moves.
 * Grid:   n_blocks. All of them share each record, so that even a single move keeps the bus busy.
 * Reads:  the list, and record_bytes at each `from`.
 * Writes: record_bytes at each `to`. */
KERNEL(move_records, MOVE_THREADS, 4, move_args) {
    uint64_t n_pieces = a->record_bytes / sizeof(struct words4), step = (uint64_t)a->n_blocks * MOVE_THREADS;
    int count = a->moves->count;
    for (int i = 0; i < count; i++) {
        struct record_move move = a->moves->list[i];
        for (uint64_t piece = (uint64_t)block_x() * MOVE_THREADS + thread_index(); piece < n_pieces;
             piece += step)
            ((struct words4 *)move.to)[piece] = ((const struct words4 *)move.from)[piece];
    }
}
