/* Host memory that kernels address as they do the card's own. */
#include "backend/gpu/device/pinned.h"
#include "backend/gpu/internal.h"
#include "base/size.h"

enum { MOVED_BYTES = GATHER_THREADS * 16 }; /* by one block */

size_t gpu_mappable_bytes(struct backend *backend, size_t n_wanted) {
    struct card *card = &gpu_of(backend)->card;
    return card->rations_pinning ? card_try_pinning(card, n_wanted) : n_wanted;
}

idem_status gpu_map(struct backend *backend, size_t n_bytes, struct mapping *out, idem_error *err) {
    struct card *card = &gpu_of(backend)->card;
    n_bytes = ROUND_UP(n_bytes, HOST_PAGE_BYTES);
    *out = (struct mapping){.host = pinned_reserve(n_bytes), .n_bytes = n_bytes};
    if (!out->host) return FAIL_NO_MEMORY(err, "the KV pages in host memory");
    pinned_touch(out->host, n_bytes, backend->pool);
    out->device = card_pin(card, out->host, n_bytes);
    gpu_of(backend)->has_mapped_pages = true;
    TRY(card_sync(card, err));
    if (out->device) return IDEM_OK;
    return FAIL(
        err, IDEM_ERR_MEMORY,
        "%s: the system will not pin %s of host memory for the KV; lower the context, or use an int8 KV",
        card->id, size_text(n_bytes).text);
}

void gpu_unmap(struct backend *backend, struct mapping *mapping) {
    if (mapping->device) card_unpin(&gpu_of(backend)->card, mapping->host);
    pinned_release(mapping->host, mapping->n_bytes);
}

void gpu_move_mapped(struct backend *backend, void *to, void *from, size_t n_bytes, bool exchanges) {
    struct mapped_args args = {to, from, n_bytes, .exchanges = exchanges};
    struct launch launch = {KERNEL_move_mapped, (int)CEIL_DIV(n_bytes, MOVED_BYTES),
                            .threads = GATHER_THREADS};
    card_launch(&gpu_of(backend)->card, launch, &args, sizeof args);
}
