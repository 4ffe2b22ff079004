/* Transfers that do not hold up the host, and the fences that tell when they are done. */
#include "backend/gpu/weights/offload.h"

idem_status gpu_pin(struct backend *backend, size_t n_bytes, void **host, idem_error *err) {
    struct card *card = &gpu_of(backend)->card;
    if (!card_ready(card) ||
        !card_ok(card, card->driver.host_alloc(host, MAX(n_bytes, 1), 0), "pinning host memory"))
        *host = NULL;
    return error_pass_on(&card->failure, err);
}

void gpu_unpin(struct backend *backend, void *host) {
    struct card *card = &gpu_of(backend)->card;
    if (!host) return;
    card_settle(card);
    card->driver.host_free(host);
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
