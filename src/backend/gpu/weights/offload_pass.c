/* Bringing offloaded weights to the card during a pass, which the host only queues. */
#include <math.h>

#include "backend/gpu/weights/offload.h"

enum {
    /* From this many rows an expert on average, hardly any goes unused, and copying ahead beats fetching. */
    COPY_MIN_EXPERT_ROWS = 16,
    HALF_LIFE_ROWS = 32, /* of an expert's share */
    MOVE_BLOCKS_A_PROCESSOR = 2
};

static const char COPYING[] = "copying weights to it";

static bool copies_experts(const struct offload *s, int index) {
    return s->copies_experts && s->layers[index].experts.record_bytes;
}

static bool is_copied(const struct offload *s, int index) {
    return index < s->n_layers && (s->layers[index].matrix_bytes || copies_experts(s, index));
}

/* Returns the end of what it wrote. */
static uint8_t *copy(struct gpu *gpu, uint8_t *to, const uint8_t *from, size_t n_bytes) {
    struct card *card = &gpu->card;
    if (n_bytes) card_ok(card, card->driver.upload(to, from, n_bytes, gpu->offload->stream), COPYING);
    gpu->offload->n_copied_bytes += n_bytes;
    return to + n_bytes;
}

/* Only a layer's own turn changes its slots, so what the pass found at its start still holds. */
static void copy_uncached(struct gpu *gpu, int index, uint8_t *to) {
    const struct offloaded_layer *layer = &gpu->offload->layers[index];
    const int32_t *slots = gpu->offload->known_usages[index].slots;
    size_t record_bytes = layer->experts.record_bytes;
    for (int first = 0, end = 0; first < layer->experts.shape.n_experts; first = ++end) {
        while (end < layer->experts.shape.n_experts && slots[end] == NO_SLOT) end++;
        to = copy(gpu, to, layer->host + layer->matrix_bytes + (size_t)first * record_bytes,
                  (size_t)(end - first) * record_bytes);
    }
}

/* Fills the layer's buffer once all the work queued so far is done. */
static void start_copy(struct gpu *gpu, int index) {
    struct offload *s = gpu->offload;
    struct card *card = &gpu->card;
    if (!is_copied(s, index) || !card_ready(card)) return;
    const struct offloaded_layer *layer = &s->layers[index];
    card_ok(card, card->driver.event_record(s->vacated, card->stream), COPYING);
    card_ok(card, card->driver.stream_wait(s->stream, s->vacated, 0), COPYING);
    uint8_t *end = copy(gpu, layer->buffer, layer->host, layer->matrix_bytes);
    if (copies_experts(s, index)) copy_uncached(gpu, index, end);
    card_ok(card, card->driver.event_record(s->filled[index % N_BUFFERS], s->stream), COPYING);
}

void gpu_begin_offload(struct gpu *gpu, int n_rows) {
    struct offload *s = gpu->offload;
    s->current = 0;
    s->copies_experts =
        s->moe.n_experts && n_rows * s->moe.n_chosen >= COPY_MIN_EXPERT_ROWS * s->moe.n_experts;
    if (s->copies_experts)
        card_download(&gpu->card, s->known_usages, s->usages, (size_t)s->n_layers * sizeof *s->usages);
    for (int i = 0; i < N_BUFFERS; i++) start_copy(gpu, i);
}

void gpu_enter_layer(struct backend *backend) {
    struct gpu *gpu = gpu_of(backend);
    const struct offload *s = gpu->offload;
    if (!is_copied(s, s->current)) return;
    backend_mark(backend, "await weights");
    card_wait(&gpu->card, s->filled[s->current % N_BUFFERS]);
}

void gpu_leave_layer(struct backend *backend) {
    struct gpu *gpu = gpu_of(backend);
    start_copy(gpu, gpu->offload->current + N_BUFFERS);
    gpu->offload->current++;
}

static void move_records(struct gpu *gpu, const char *stage, const struct record_moves *moves) {
    const struct offload *s = gpu->offload;
    struct move_args args = {moves, s->layers[s->current].experts.record_bytes,
                             .n_blocks = MOVE_BLOCKS_A_PROCESSOR * gpu->card.n_processors};
    backend_mark(&gpu->base, stage);
    card_launch(&gpu->card, (struct launch){KERNEL_move_records, args.n_blocks, .threads = MOVE_THREADS},
                &args, sizeof args);
}

static void fetch_unpinned(struct gpu *gpu) {
    const struct offload *s = gpu->offload;
    struct record_moves fetches = {0};
    backend_mark(&gpu->base, "experts fetch");
    card_download(&gpu->card, &fetches, &s->traffic->fetches, sizeof fetches);
    for (int i = 0; i < fetches.count; i++)
        card_upload(&gpu->card, fetches.list[i].to, fetches.list[i].from,
                    s->layers[s->current].experts.record_bytes);
}

void gpu_fetch_experts(struct gpu *gpu, int n_rows) {
    const struct offload *s = gpu->offload;
    const struct offloaded_layer *layer = &s->layers[s->current];
    float fade = exp2f(-(float)n_rows / HALF_LIFE_ROWS);
    struct locate_args args = {
        .counts = gpu->expert_counts,
        .usage = s->usages + s->current,
        .traffic = s->traffic,
        .host = (layer->mapped ? layer->mapped : layer->host) + layer->matrix_bytes,
        .slots = layer->slots,
        .buffer = layer->buffer + layer->matrix_bytes,
        .record_bytes = layer->experts.record_bytes,
        .n_experts = layer->experts.shape.n_experts,
        .n_slots = layer->n_slots,
        .buffer_is_full = s->copies_experts,
        .fade = fade,
        .gain = (1 - fade) / (float)n_rows,
    };
    struct launch launch = {KERNEL_locate_experts, 1, .threads = MAX_EXPERTS,
                            .shared_bytes = sizeof(struct locate_shared)};
    card_launch(&gpu->card, launch, &args, sizeof args);
    if (s->copies_experts) return;
    if (layer->mapped)
        move_records(gpu, "experts fetch", &s->traffic->fetches);
    else
        fetch_unpinned(gpu);
}

void gpu_admit_experts(struct gpu *gpu) {
    const struct offload *s = gpu->offload;
    if (s->layers[s->current].n_slots) move_records(gpu, "experts cache", &s->traffic->admissions);
}

void gpu_queue_totals(struct gpu *gpu, int when) {
    const struct offload *s = gpu->offload;
    if (s && s->sent_totals)
        card_queue_download(&gpu->card, &s->sent_totals[when], &s->traffic->totals, sizeof s->known_totals);
}

/* A fence may be awaited after a later sync. */
void gpu_take_totals(struct gpu *gpu, int when) {
    struct offload *s = gpu->offload;
    if (s && s->sent_totals && s->sent_totals[when].n_uses > s->known_totals.n_uses)
        s->known_totals = s->sent_totals[when];
}

struct offload_counts gpu_count_offload(struct backend *backend) {
    const struct offload *s = gpu_of(backend)->offload;
    if (!s) return (struct offload_counts){0};
    return (struct offload_counts){s->known_totals.n_uses, s->known_totals.n_hits,
                                   s->known_totals.n_fetched_bytes + s->n_copied_bytes};
}
