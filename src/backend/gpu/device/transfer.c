/* Large transfers. The driver copies pageable memory with one thread, which also takes its page faults, so
 * they go through pinned memory that the whole pool fills or empties. */
#include <string.h>

#include "backend/gpu/internal.h"

enum { MIN_GATHERED_BYTES = 1 << 20 };

uint8_t *gpu_take_transfer_buffer(struct gpu *gpu) {
    struct card *card = &gpu->card;
    struct transfer_buffers *s = &gpu->transfer;
    int half = s->next;
    if (!card_ready(card)) return NULL;
    if (s->copied[half]) {
        card_ok(card, card->driver.event_sync(s->copied[half]), "copying to it");
    } else if (gpu_pin(&gpu->base, TRANSFER_BYTES, &s->host[half], &card->failure) == IDEM_OK) {
        card_ok(card, card->driver.event_create(&s->copied[half], 0), "copying to it");
    }
    return card->failure.status == IDEM_OK ? s->host[half] : NULL;
}

void gpu_release_transfer_buffers(struct gpu *gpu) {
    for (int half = 0; half < N_TRANSFER_BUFFERS; half++) {
        if (gpu->transfer.copied[half]) {
            gpu->card.driver.event_sync(gpu->transfer.copied[half]);
            gpu->card.driver.event_destroy(gpu->transfer.copied[half]);
        }
        gpu_unpin(&gpu->base, gpu->transfer.host[half]);
    }
}

void gpu_send_transfer_buffer(struct gpu *gpu, void *device, size_t n_bytes) {
    struct card *card = &gpu->card;
    struct transfer_buffers *s = &gpu->transfer;
    card_ok(card, card->driver.upload(device, s->host[s->next], n_bytes, card->stream), "copying to it");
    card_ok(card, card->driver.event_record(s->copied[s->next], card->stream), "copying to it");
    s->next = (s->next + 1) % N_TRANSFER_BUFFERS;
}

void gpu_upload_buffered(struct gpu *gpu, void *device, const void *host, size_t n_bytes) {
    uint8_t *transfer;
    for (size_t done = 0; done < n_bytes && (transfer = gpu_take_transfer_buffer(gpu));
         done += TRANSFER_BYTES) {
        size_t count = MIN(n_bytes - done, TRANSFER_BYTES);
        pool_copy(gpu->base.pool, transfer, (const uint8_t *)host + done, count);
        gpu_send_transfer_buffer(gpu, (uint8_t *)device + done, count);
    }
}

void gpu_upload(struct backend *backend, void *device, const void *host, size_t n_bytes) {
    struct gpu *gpu = gpu_of(backend);
    if (n_bytes < MIN_GATHERED_BYTES)
        card_upload(&gpu->card, device, host, n_bytes);
    else
        gpu_upload_buffered(gpu, device, host, n_bytes);
}

void gpu_download(struct backend *backend, void *host, const void *device, size_t n_bytes) {
    struct gpu *gpu = gpu_of(backend);
    if (n_bytes < MIN_GATHERED_BYTES) {
        card_download(&gpu->card, host, device, n_bytes);
        return;
    }
    uint8_t *transfer;
    for (size_t done = 0; done < n_bytes && (transfer = gpu_take_transfer_buffer(gpu));
         done += TRANSFER_BYTES) {
        size_t count = MIN(n_bytes - done, TRANSFER_BYTES);
        card_download(&gpu->card, transfer, (const uint8_t *)device + done, count);
        pool_copy(gpu->base.pool, (uint8_t *)host + done, transfer, count);
    }
}
