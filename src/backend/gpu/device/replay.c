#include "backend/gpu/device/replay.h"

#include <string.h>
#include <xxhash.h>

#include "backend/gpu/device/card.h"

enum {
    MIN_GRAPH_LAUNCHES = 8,
    /* Making a graph costs about as much as launching its kernels three times. */
    USES_BEFORE_GRAPH = 3,
    /* The host records a launch in about a third of the time that the card takes to run one. */
    FIRST_PIECE_LAUNCHES = 24,
    PIECE_GROWTH = 3,
    MAX_ARGUMENT_BYTES = 4096 /* both vendors' limit */
};

static const char REPLAYING[] = "replaying its kernels";

void replay_record(struct card *card, const struct dispatch *dispatch, const void *argument) {
    struct recorder *recorder = &card->recorder;
    buffer_append(&recorder->log, dispatch, sizeof *dispatch);
    buffer_append(&recorder->log, argument, dispatch->argument_bytes);
    recorder->n_launches++;
    if (recorder->log.failed)
        error_set(&card->failure, IDEM_ERR_MEMORY, "out of memory for a pass's launches");
    if (recorder->n_launches != recorder->flush_at) return;
    replay_flush(card);
    recorder->flush_at *= PIECE_GROWTH;
}

void replay_hurry(struct card *card) { card->recorder.flush_at = FIRST_PIECE_LAUNCHES; }

static void dispatch_log(struct card *card) {
    const struct recorder *recorder = &card->recorder;
    const char *next = recorder->log.data;
    for (int i = 0; i < recorder->n_launches && card->failure.status == IDEM_OK; i++) {
        struct dispatch dispatch;
        _Alignas(64) char argument[MAX_ARGUMENT_BYTES];
        memcpy(&dispatch, next, sizeof dispatch);
        memcpy(argument, next + sizeof dispatch, dispatch.argument_bytes);
        card_dispatch(card, &dispatch, argument);
        next += sizeof dispatch + dispatch.argument_bytes;
    }
}

static void make_graph(struct card *card, struct replay *replay) {
    const struct driver *d = &card->driver;
    void *captured = NULL;
    if (!card_ok(card, d->capture_begin(card->stream, CAPTURE_RELAXED), REPLAYING)) return;
    dispatch_log(card);
    if (!card_ok(card, d->capture_end(card->stream, &captured), REPLAYING)) return;
    card_ok(card, d->graph_instantiate(&replay->graph, captured, 0), REPLAYING);
    d->graph_destroy(captured);
}

/* The entry of the log, which may take the place of the one that has gone unused the longest. */
static struct replay *find_replay(struct card *card) {
    struct recorder *recorder = &card->recorder;
    XXH128_hash_t hash = XXH3_128bits(recorder->log.data, recorder->log.size);
    struct replay *oldest = recorder->replays;
    for (struct replay *replay = oldest; replay < recorder->replays + MAX_REPLAYS; replay++) {
        if (replay->digest[0] == hash.low64 && replay->digest[1] == hash.high64) return replay;
        if (replay->last_use < oldest->last_use) oldest = replay;
    }
    if (oldest->graph) {
        card_ok(card, card->driver.stream_sync(card->stream), REPLAYING); /* it may still be running */
        card->driver.instance_destroy(oldest->graph);
    }
    *oldest = (struct replay){.digest = {hash.low64, hash.high64}};
    return oldest;
}

/* The graph of the log, or NULL if it has not yet earned one. */
static void *find_graph(struct card *card) {
    if (card->recorder.n_launches < MIN_GRAPH_LAUNCHES) return NULL;
    struct replay *replay = find_replay(card);
    replay->last_use = ++card->recorder.n_flushes;
    if (!replay->graph && ++replay->n_uses == USES_BEFORE_GRAPH) make_graph(card, replay);
    return replay->graph;
}

void replay_flush(struct card *card) {
    struct recorder *recorder = &card->recorder;
    if (recorder->n_launches == 0 || card->failure.status != IDEM_OK) return;
    void *graph = find_graph(card);
    if (graph)
        card_ok(card, card->driver.graph_launch(graph, card->stream), REPLAYING);
    else
        dispatch_log(card);
    buffer_clear(&recorder->log);
    recorder->n_launches = 0;
}

void replay_close(struct card *card) {
    struct recorder *recorder = &card->recorder;
    for (int i = 0; i < MAX_REPLAYS; i++)
        if (recorder->replays[i].graph) card->driver.instance_destroy(recorder->replays[i].graph);
    buffer_free(&recorder->log);
    *recorder = (struct recorder){0};
}
