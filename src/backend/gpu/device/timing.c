/* The profile: an event in the stream at each mark. */
#include "backend/gpu/internal.h"

void gpu_collect_marks(struct gpu *gpu) {
    struct marks *marks = &gpu->marks;
    struct card *card = &gpu->card;
    if (marks->count < 2 || card_sync(card, NULL) != IDEM_OK) return;
    int last = marks->count - 1;
    for (int i = 0; i < last; i++) {
        float milliseconds = 0;
        card_ok(card, card->driver.event_elapsed(&milliseconds, marks->events[i], marks->events[i + 1]),
                "timing");
        if (marks->stages[i]) backend_charge(&gpu->base, marks->stages[i], milliseconds * 1e-3);
    }
    /* The last mark's stage is still open. */
    void *open = marks->events[last];
    marks->events[last] = marks->events[0];
    marks->events[0] = open;
    marks->stages[0] = marks->stages[last];
    marks->count = 1;
}

void gpu_mark(struct backend *backend, const char *stage) {
    struct gpu *gpu = gpu_of(backend);
    struct marks *marks = &gpu->marks;
    struct card *card = &gpu->card;
    if (marks->count == N_MARKS) gpu_collect_marks(gpu);
    if (!card_ready(card)) return;
    void **event = &marks->events[marks->count];
    if (!*event && !card_ok(card, card->driver.event_create(event, 0), "timing")) return;
    card_ok(card, card->driver.event_record(*event, card->stream), "timing");
    marks->stages[marks->count++] = stage;
}

void gpu_release_marks(struct gpu *gpu) {
    for (int i = 0; i < N_MARKS; i++)
        if (gpu->marks.events[i]) gpu->card.driver.event_destroy(gpu->marks.events[i]);
}
