/* Transfers that do not hold up the host, and the fences that tell when they are done. */
#include <stdlib.h>

#include "backend/gpu/weights/offload.h"

/* Where pinning is rationed and has run out, pageable memory serves, and its transfers then wait. This
 * precedes the caller's bytes, and says which they are. */
struct pin_header {
    _Alignas(256) bool is_pageable;
};

idem_status gpu_pin(struct backend *backend, size_t n_bytes, void **host, idem_error *err) {
    struct card *card = &gpu_of(backend)->card;
    *host = NULL;
    if (!card_ready(card)) return error_pass_on(&card->failure, err);
    void *memory;
    n_bytes += sizeof(struct pin_header);
    bool is_pageable = card->driver.host_alloc(&memory, n_bytes, 0) != 0;
    if (is_pageable && posix_memalign(&memory, _Alignof(struct pin_header), n_bytes) != 0)
        return FAIL_NO_MEMORY(err, "transfers to the GPU");
    struct pin_header *header = memory;
    header->is_pageable = is_pageable;
    *host = header + 1;
    return IDEM_OK;
}

void gpu_unpin(struct backend *backend, void *host) {
    struct card *card = &gpu_of(backend)->card;
    if (!host) return;
    struct pin_header *header = (struct pin_header *)host - 1;
    card_settle(card);
    if (header->is_pageable)
        free(header);
    else
        card->driver.host_free(header);
}

void gpu_queue_upload(struct backend *backend, void *device, const void *pinned, size_t n_bytes) {
    card_upload(&gpu_of(backend)->card, device, pinned, n_bytes);
}

void gpu_queue_download(struct backend *backend, void *pinned, const void *device, size_t n_bytes) {
    card_queue_download(&gpu_of(backend)->card, pinned, device, n_bytes);
}

void gpu_set_fence(struct backend *backend, int fence) {
    struct gpu *gpu = gpu_of(backend);
    struct card *card = &gpu->card;
    gpu_queue_totals(gpu, fence);
    if (!card_ready(card)) return;
    void **event = &gpu->fences[fence];
    if (!*event && !card_ok(card, card->driver.event_create(event, EVENT_UNTIMED), "making an event")) return;
    card_record(card, *event);
}

idem_status gpu_await_fence(struct backend *backend, int fence, idem_error *err) {
    struct gpu *gpu = gpu_of(backend);
    struct card *card = &gpu->card;
    if (card_ready(card) && card_ok(card, card->driver.event_sync(gpu->fences[fence]), "running its kernels"))
        gpu_take_totals(gpu, fence);
    return error_pass_on(&card->failure, err);
}

void gpu_release_fences(struct gpu *gpu) {
    for (int i = 0; i < N_FENCES; i++)
        if (gpu->fences[i]) gpu->card.driver.event_destroy(gpu->fences[i]);
}
