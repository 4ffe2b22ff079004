/* Laying offloaded layers out on the host and on the card, and loading them. */
#include "backend/gpu/weights/offload.h"

#include <pthread.h>
#include <stdlib.h>

#include "backend/gpu/device/pinned.h"
#include "base/size.h"

enum { ALIGNMENT = 256 };

static const char UNPINNED_NOTICE[] =
    "this system pins too little host memory for all the streamed weights, so some take a slower way";

static size_t aligned(size_t n_bytes) { return ROUND_UP(n_bytes, ALIGNMENT); }

struct layer_bytes {
    size_t matrices, host, buffer, slots;
};

static struct layer_bytes measure_layer(const struct backend *backend, const struct offload_spec *spec) {
    struct layer_bytes bytes = {0};
    for (int i = 0; i < spec->n_matrices; i++)
        if (spec->matrix_specs[i].n_parts)
            bytes.matrices += aligned(matrix_layout(backend, &spec->matrix_specs[i]).n_bytes);
    struct experts experts =
        spec->experts_spec ? experts_layout(backend, spec->experts_spec) : (struct experts){0};
    size_t expert_bytes = (size_t)experts.shape.n_experts * experts.record_bytes;
    size_t cached_bytes = (size_t)spec->n_cached * experts.record_bytes;
    bytes.host = ROUND_UP(bytes.matrices + expert_bytes, HOST_PAGE_BYTES);
    bytes.buffer = aligned(bytes.matrices + expert_bytes - cached_bytes);
    bytes.slots = aligned(cached_bytes);
    return bytes;
}

/* Offsets in the card's allocation, which starts with the traffic. */
struct layout {
    size_t usages, buffers[N_BUFFERS], slots, device_bytes, host_bytes;
};

static struct layout lay_out(const struct backend *backend, const struct offload_spec *specs, int n_layers) {
    struct layout layout = {.usages = aligned(sizeof(struct expert_traffic))};
    size_t buffer_bytes[N_BUFFERS] = {0}, slot_bytes = 0;
    for (int i = 0; i < n_layers; i++) {
        struct layer_bytes bytes = measure_layer(backend, &specs[i]);
        layout.host_bytes += bytes.host;
        buffer_bytes[i % N_BUFFERS] = MAX(buffer_bytes[i % N_BUFFERS], bytes.buffer);
        slot_bytes += bytes.slots;
    }
    layout.slots = layout.usages + aligned((size_t)n_layers * sizeof(struct expert_usage));
    for (int i = 0; i < N_BUFFERS; i++) {
        layout.buffers[i] = layout.slots;
        layout.slots += buffer_bytes[i];
    }
    layout.device_bytes = layout.slots + slot_bytes;
    return layout;
}

struct offload_bytes gpu_offload_bytes(const struct backend *backend, const struct offload_spec *specs,
                                       int n_layers) {
    struct layout layout = lay_out(backend, specs, n_layers);
    return (struct offload_bytes){layout.device_bytes + pinned_table_bytes(layout.host_bytes),
                                  layout.host_bytes};
}

static void place_layers(const struct backend *backend, struct offload *s, const struct offload_spec *specs,
                         const struct layout *layout) {
    s->traffic = (struct expert_traffic *)s->device;
    s->usages = (struct expert_usage *)(s->device + layout->usages);
    uint8_t *host = s->host, *slots = s->device + layout->slots;
    for (int i = 0; i < s->n_layers; i++) {
        struct layer_bytes bytes = measure_layer(backend, &specs[i]);
        s->layers[i] = (struct offloaded_layer){.host = host,
                                                .host_bytes = bytes.host,
                                                .matrix_bytes = bytes.matrices,
                                                .buffer = s->device + layout->buffers[i % N_BUFFERS],
                                                .n_slots = specs[i].n_cached,
                                                .slots = slots};
        host += bytes.host;
        slots += bytes.slots;
    }
}

static idem_status take_memory(struct gpu *gpu, const struct offload_spec *specs, int n_layers,
                               idem_error *err) {
    struct offload *s = gpu->offload = calloc(1, sizeof *s);
    if (!s) return FAIL_NO_MEMORY(err, "the streamed layers");
    s->layers = calloc((size_t)n_layers, sizeof *s->layers);
    s->known_usages = calloc((size_t)n_layers, sizeof *s->known_usages);
    if (!s->layers || !s->known_usages) return FAIL_NO_MEMORY(err, "the streamed layers");
    s->n_layers = n_layers;
    struct layout layout = lay_out(&gpu->base, specs, n_layers);
    TRY(card_alloc(&gpu->card, layout.device_bytes, (void **)&s->device, err));
    s->host = pinned_reserve(s->host_bytes = layout.host_bytes);
    if (!s->host)
        return FAIL(err, IDEM_ERR_MEMORY, "out of host memory: cannot take %s for streamed weights",
                    size_text(s->host_bytes).text);
    place_layers(&gpu->base, s, specs, &layout);
    return IDEM_OK;
}

static void make_stream(struct card *card, struct offload *s) {
    static const char ACTION[] = "making a stream";
    const struct driver *d = &card->driver;
    card_ok(card, d->stream_create(&s->stream, STREAM_NON_BLOCKING), ACTION);
    card_ok(card, d->event_create(&s->vacated, EVENT_UNTIMED), ACTION);
    for (int i = 0; i < N_BUFFERS; i++) card_ok(card, d->event_create(&s->filled[i], EVENT_UNTIMED), ACTION);
}

/* Uses the pool, and not the card. */
static idem_status pack_layer(struct gpu *gpu, const struct offload_spec *spec, struct offloaded_layer *layer,
                              struct narrowing *narrowing, idem_error *err) {
    pinned_touch(layer->host, layer->host_bytes, gpu->base.pool);
    layer->matrices = calloc(MAX((size_t)spec->n_matrices, 1), sizeof *layer->matrices);
    if (!layer->matrices) return FAIL_NO_MEMORY(err, "the streamed layers");
    size_t offset = 0;
    for (int i = 0; i < spec->n_matrices; i++) {
        if (!spec->matrix_specs[i].n_parts) continue;
        struct matrix *matrix = spec->matrices[i] = &layer->matrices[i];
        *matrix = matrix_layout(&gpu->base, &spec->matrix_specs[i]);
        matrix->data = layer->buffer + offset;
        gpu_pack_matrix(gpu, &spec->matrix_specs[i], narrowing, layer->host + offset);
        offset += aligned(matrix->n_bytes);
    }
    if (!spec->experts_spec) return IDEM_OK;
    layer->experts = experts_layout(&gpu->base, spec->experts_spec);
    layer->experts.table = gpu->offload->traffic->table;
    *spec->experts = &layer->experts;
    gpu->offload->moe = layer->experts.shape;
    gpu_pack_experts(gpu, spec->experts_spec, narrowing, layer->host + offset);
    return IDEM_OK;
}

/* Pinning is the work of one thread in the driver, so it goes on while the next layer is packed. */
struct pinning {
    struct card *card;
    struct offloaded_layer *layer;
    pthread_t thread;
    bool has_thread;
};

static void *pin(void *context) {
    struct pinning *p = context;
    p->layer->mapped = card_pin(p->card, p->layer->host, p->layer->host_bytes);
    return NULL;
}

static void start_pinning(struct pinning *p, struct offloaded_layer *layer) {
    p->layer = layer;
    p->has_thread = pthread_create(&p->thread, NULL, pin, p) == 0;
    if (!p->has_thread) pin(p);
}

/* Pins the layers in turn until the system refuses one. */
static idem_status pack_and_pin(struct gpu *gpu, const struct offload_spec *specs, bool may_pin,
                                idem_error *err) {
    struct offload *s = gpu->offload;
    struct narrowing narrowing = gpu_narrowing(gpu);
    TRY(pack_layer(gpu, &specs[0], &s->layers[0], &narrowing, err));
    for (int i = 0; i < s->n_layers; i++) {
        struct pinning pinning = {.card = &gpu->card};
        if (may_pin) start_pinning(&pinning, &s->layers[i]);
        idem_status status = i + 1 < s->n_layers
                                 ? pack_layer(gpu, &specs[i + 1], &s->layers[i + 1], &narrowing, err)
                                 : IDEM_OK;
        if (pinning.has_thread) pthread_join(pinning.thread, NULL);
        TRY(status);
        may_pin = s->layers[i].mapped != NULL;
    }
    if (!may_pin && !gpu->base.notice) gpu->base.notice = UNPINNED_NOTICE;
    return gpu_end_packing(gpu, &narrowing, err);
}

/* Weights can do without pinning. So where it is rationed, they leave the spare bytes, and they leave all of
 * it if there are mapped KV pages, which later cards have yet to pin. */
static idem_status load_layers(struct gpu *gpu, const struct offload_spec *specs, idem_error *err) {
    struct card *card = &gpu->card;
    if (!card->rations_pinning) return pack_and_pin(gpu, specs, true, err);
    void *spare = NULL;
    bool may_pin = !gpu->has_mapped_pages && card->driver.host_alloc(&spare, PINNING_SPARE_BYTES, 0) == 0;
    idem_status status = pack_and_pin(gpu, specs, may_pin, err);
    if (may_pin) card->driver.host_free(spare);
    return status;
}

/* Until anything is known, the first experts are as good as any. */
static void fill_slots(struct card *card, struct offload *s) {
    for (int i = 0; i < s->n_layers; i++) {
        const struct offloaded_layer *layer = &s->layers[i];
        for (int expert = 0; expert < MAX_EXPERTS; expert++)
            s->known_usages[i].slots[expert] = expert < layer->n_slots ? expert : NO_SLOT;
        card_upload(card, layer->slots, layer->host + layer->matrix_bytes,
                    (size_t)layer->n_slots * layer->experts.record_bytes);
    }
    card_upload(card, s->usages, s->known_usages, (size_t)s->n_layers * sizeof *s->usages);
    card_fill(card, s->traffic, 0, sizeof *s->traffic);
}

idem_status gpu_offload_open(struct backend *backend, const struct offload_spec *specs, int n_layers,
                             idem_error *err) {
    struct gpu *gpu = gpu_of(backend);
    TRY(take_memory(gpu, specs, n_layers, err));
    make_stream(&gpu->card, gpu->offload);
    TRY(card_sync(&gpu->card, err));
    TRY(load_layers(gpu, specs, err));
    struct offload *s = gpu->offload;
    fill_slots(&gpu->card, s);
    if (s->moe.n_experts)
        TRY(gpu_pin(backend, (AT_SYNC + 1) * sizeof *s->sent_totals, (void **)&s->sent_totals, err));
    return card_sync(&gpu->card, err);
}

void gpu_offload_close(struct backend *backend) {
    struct gpu *gpu = gpu_of(backend);
    struct offload *s = gpu->offload;
    if (!s) return;
    const struct driver *d = &gpu->card.driver;
    card_settle(&gpu->card);
    if (s->stream) {
        d->stream_sync(s->stream);
        d->stream_destroy(s->stream);
    }
    if (s->vacated) d->event_destroy(s->vacated);
    for (int i = 0; i < N_BUFFERS; i++)
        if (s->filled[i]) d->event_destroy(s->filled[i]);
    for (int i = 0; i < s->n_layers; i++) {
        if (s->layers[i].mapped) card_unpin(&gpu->card, s->layers[i].host);
        free(s->layers[i].matrices);
    }
    pinned_release(s->host, s->host_bytes);
    card_free(&gpu->card, s->device);
    gpu_unpin(backend, s->sent_totals);
    free(s->known_usages);
    free(s->layers);
    free(s);
    gpu->offload = NULL;
}
