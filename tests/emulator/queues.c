#include "emulator/queues.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"

enum { SPOILT_BYTE = 0xFF };

/* One recording of an event. */
struct moment {
    struct stream *stream; /* NULL once it has been reached */
    double seconds;
    int n_holders;
};

struct event {
    const struct emulated_card *card;
    bool is_timed;
    struct moment *latest;
};

struct work {
    struct work *next;
    enum { RUN, COPY, UPLOAD, FILL, RECORD, WAIT } kind;
    struct kernel_call call;
    void *to;
    const void *from;
    size_t n_bytes;
    unsigned char byte;
    struct moment *moment;
    max_align_t kept[]; /* a copy of the caller's bytes */
};

struct stream {
    struct stream *next;
    const struct emulated_card *card;
    struct work *first, *last;
    struct stream *captured; /* a graph is a stream that never runs */
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER; /* also lets one kernel run at a time */
static struct stream *streams;

static void let_go(struct moment *moment) {
    if (moment && --moment->n_holders == 0) free(moment);
}

static bool is_blocked(const struct work *work) { return work->kind == WAIT && work->moment->stream; }

static void spoil_uploads(const struct stream *running) {
    for (const struct stream *stream = streams; stream; stream = stream->next) {
        if (stream == running || stream->card != running->card) continue;
        for (const struct work *work = stream->first; work && !is_blocked(work); work = work->next) {
            if (work->kind == RUN || work->kind == COPY || work->kind == FILL) break;
            if (work->kind == UPLOAD) memset(work->to, SPOILT_BYTE, work->n_bytes);
        }
    }
}

/* Does the stream's first work, or some that this waits for. */
static void step(struct stream *stream) {
    while (is_blocked(stream->first)) stream = stream->first->moment->stream;
    struct work *work = stream->first;
    const struct kernel_call *call = &work->call;
    switch (work->kind) {
    case RUN:
        spoil_uploads(stream);
        call->emulate(call->kernel, work->from, call->grid_x, call->grid_y, call->n_threads,
                      call->shared_bytes);
        break;
    case COPY:
    case UPLOAD: memcpy(work->to, work->from, work->n_bytes); break;
    case FILL: memset(work->to, work->byte, work->n_bytes); break;
    case RECORD: *work->moment = (struct moment){NULL, clock_seconds(), work->moment->n_holders}; break;
    case WAIT: break;
    }
    stream->first = work->next;
    let_go(work->moment);
    free(work);
}

static bool is_current(const struct stream *stream) { return stream && stream->card == cards_current(); }

/* Takes a copy of the first kept_bytes at description.from. */
static int add(struct stream *stream, struct work description, size_t kept_bytes) {
    if (!is_current(stream)) return INVALID_HANDLE;
    if (stream->captured && description.kind != RUN) return NOT_SUPPORTED;
    if (stream->captured) stream = stream->captured;
    struct work *work = malloc(sizeof *work + kept_bytes);
    if (!work) return DRIVER_OUT_OF_MEMORY;
    *work = description;
    if (kept_bytes) work->from = memcpy(work->kept, description.from, kept_bytes);
    pthread_mutex_lock(&mutex);
    if (work->moment) work->moment->n_holders++;
    *(stream->first ? &stream->last->next : &stream->first) = work;
    stream->last = work;
    pthread_mutex_unlock(&mutex);
    return 0;
}

int queue_kernel(void *stream, struct kernel_call call, const void *arguments) {
    return add(stream, (struct work){.kind = RUN, .call = call, .from = arguments},
               call.kernel->argument_bytes);
}

int queue_copy(void *stream, void *to, const void *from, size_t n_bytes) {
    return add(stream, (struct work){.kind = COPY, .to = to, .from = from, .n_bytes = n_bytes}, 0);
}

int queue_upload(void *stream, void *to, const void *from, size_t n_bytes, bool is_pinned) {
    return add(stream, (struct work){.kind = UPLOAD, .to = to, .from = from, .n_bytes = n_bytes},
               is_pinned ? 0 : n_bytes);
}

int cards_fill(void *device, unsigned char byte, size_t n_bytes, void *stream) {
    return add(stream, (struct work){.kind = FILL, .to = device, .n_bytes = n_bytes, .byte = byte}, 0);
}

void queues_drain(const struct emulated_card *card) {
    pthread_mutex_lock(&mutex);
    for (struct stream *stream = streams; stream; stream = stream->next)
        while (stream->card == card && stream->first) step(stream);
    pthread_mutex_unlock(&mutex);
}

/* ---- Streams ---- */

int cards_stream_create(void **stream, unsigned flags) {
    if (flags > STREAM_NON_BLOCKING) return INVALID_VALUE;
    if (!cards_current()) return INVALID_DEVICE;
    struct stream *made = *stream = malloc(sizeof *made);
    if (!made) return DRIVER_OUT_OF_MEMORY;
    pthread_mutex_lock(&mutex);
    *made = (struct stream){.next = streams, .card = cards_current()};
    streams = made;
    pthread_mutex_unlock(&mutex);
    return 0;
}

/* What a wait returns. The card fails while the file that IDEM_EMULATE_FAULT names exists. */
static int health(void) {
    const char *fault = getenv("IDEM_EMULATE_FAULT");
    return fault && access(fault, F_OK) == 0 ? INVALID_VALUE : 0;
}

int cards_stream_sync(void *stream) {
    struct stream *awaited = stream;
    if (!is_current(awaited) || awaited->captured) return INVALID_HANDLE;
    pthread_mutex_lock(&mutex);
    while (awaited->first) step(awaited);
    pthread_mutex_unlock(&mutex);
    return health();
}

int cards_stream_destroy(void *stream) {
    int code = cards_stream_sync(stream);
    if (code != 0) return code;
    pthread_mutex_lock(&mutex);
    struct stream **link = &streams;
    while (*link != stream) link = &(*link)->next;
    *link = (*link)->next;
    pthread_mutex_unlock(&mutex);
    free(stream);
    return 0;
}

/* The event may be another card's. One that was never recorded holds nothing up. */
int cards_stream_wait(void *stream, void *event, unsigned flags) {
    const struct event *awaited = event;
    if (!awaited || !is_current(stream)) return INVALID_HANDLE;
    if (flags) return INVALID_VALUE;
    return awaited->latest ? add(stream, (struct work){.kind = WAIT, .moment = awaited->latest}, 0) : 0;
}

/* ---- Graphs of kernels ---- */

static int open_graph(struct stream **graph) {
    *graph = calloc(1, sizeof **graph);
    if (!*graph) return DRIVER_OUT_OF_MEMORY;
    (*graph)->card = cards_current();
    return 0;
}

static int queue_graph(struct stream *stream, const struct stream *graph) {
    int code = is_current(graph) ? 0 : INVALID_HANDLE;
    for (const struct work *work = graph->first; work && code == 0; work = work->next)
        code = queue_kernel(stream, work->call, work->from);
    return code;
}

int cards_capture_begin(void *stream, int mode) {
    struct stream *capturing = stream;
    if (!is_current(capturing) || capturing->captured) return INVALID_HANDLE;
    return mode > CAPTURE_RELAXED ? INVALID_VALUE : open_graph(&capturing->captured);
}

int cards_capture_end(void *stream, void **graph) {
    struct stream *capturing = stream;
    if (!is_current(capturing) || !capturing->captured) return INVALID_HANDLE;
    *graph = capturing->captured;
    capturing->captured = NULL;
    return 0;
}

int cards_graph_instantiate(void **instance, void *graph, unsigned long long flags) {
    int code = flags ? INVALID_VALUE : open_graph((struct stream **)instance);
    return code == 0 ? queue_graph(*instance, graph) : code;
}

int cards_graph_destroy(void *graph) {
    for (struct work *work = ((struct stream *)graph)->first, *next; work; work = next) {
        next = work->next;
        free(work);
    }
    free(graph);
    return 0;
}

int cards_graph_launch(void *instance, void *stream) {
    const char *path = getenv("IDEM_EMULATE_GRAPHS");
    FILE *log = path ? fopen(path, "a") : NULL;
    if (log) {
        int n_kernels = 0;
        for (const struct work *work = ((struct stream *)instance)->first; work; work = work->next)
            n_kernels++;
        fprintf(log, "%d\n", n_kernels);
        fclose(log);
    }
    return queue_graph(stream, instance);
}

/* ---- Events ---- */

int cards_event_create(void **event, unsigned flags) {
    if (flags & ~(unsigned)EVENT_UNTIMED) return INVALID_VALUE;
    if (!cards_current()) return INVALID_DEVICE;
    struct event *made = *event = malloc(sizeof *made);
    if (!made) return DRIVER_OUT_OF_MEMORY;
    *made = (struct event){.card = cards_current(), .is_timed = !flags};
    return 0;
}

static void set_latest(struct event *event, struct moment *moment) {
    pthread_mutex_lock(&mutex);
    let_go(event->latest);
    event->latest = moment;
    pthread_mutex_unlock(&mutex);
}

int cards_event_record(void *event, void *stream) {
    struct event *recorded = event;
    if (!recorded || !is_current(stream) || recorded->card != cards_current()) return INVALID_HANDLE;
    struct moment *moment = malloc(sizeof *moment);
    if (!moment) return DRIVER_OUT_OF_MEMORY;
    *moment = (struct moment){.stream = stream, .n_holders = 1};
    int code = add(stream, (struct work){.kind = RECORD, .moment = moment}, 0);
    if (code == 0)
        set_latest(recorded, moment);
    else
        free(moment);
    return code;
}

int cards_event_sync(void *event) {
    const struct event *awaited = event;
    if (!awaited) return INVALID_HANDLE;
    pthread_mutex_lock(&mutex);
    while (awaited->latest && awaited->latest->stream) step(awaited->latest->stream);
    pthread_mutex_unlock(&mutex);
    return health();
}

int cards_event_elapsed(float *milliseconds, void *start, void *end) {
    const struct event *first = start, *last = end;
    if (first->card != last->card || !first->is_timed || !last->is_timed || !first->latest || !last->latest)
        return INVALID_HANDLE;
    if (first->latest->stream || last->latest->stream) return NOT_READY;
    *milliseconds = (float)(1e3 * (last->latest->seconds - first->latest->seconds));
    return 0;
}

int cards_event_destroy(void *event) {
    if (!event) return INVALID_HANDLE;
    set_latest(event, NULL);
    free(event);
    return 0;
}
