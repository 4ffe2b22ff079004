/* The scheduler and the cache over a stand-in for the model, which is fast enough for many requests and long
 * prompts. A token's KV, the state after it and its logprob are all a hash of the tokens up to it, and every
 * span is checked for being given the state and the pages of its own prefix. */
#ifndef IDEM_TESTS_CACHE_RIG_H
#define IDEM_TESTS_CACHE_RIG_H

#include "unit.h"

#include "engine/cache/disk_cache.h"
#include "engine/scheduler.h"

enum { TURN_TAG = 257, BAD_TOKEN = 999, COMMON_TOKEN = 3, RARE_TOKEN = 5, N_CLIENTS = 64, LONG = 200000 };

struct rig {
    const idem_model *model;
    struct backend *backend;
    struct engine_limits limits;
    uint64_t (*pages)[PAGE_TOKENS], *slots;
    struct cache cache;
    struct scheduler scheduler;
    bool checks_every_page;
    bool runs_ahead; /* as a GPU's engine does; and draws are then sometimes late, as masks can be */
    const struct pass *in_flight;
    uint64_t n_followed, n_lingered, n_parked;
    int32_t saturating_token;
    struct folder folder;
    int n_disk_waits;       /* steps */
    struct backend_ops ops; /* the CPU's, as if some of the pages were mapped */
};

struct sizes {
    int n_pages, n_sequences, chunk, n_snapshots, n_host;
    bool attention_only;
    int n_mapped;
};

static const struct sizes CARD = {8192, 128, 4096, 128, .n_host = 0};

/* A group's setup and teardown. Its state is the model. */
int open_model(void **state);
int close_model(void **state);

struct rig *rig_open(const idem_model *model, struct sizes sizes);
void rig_close(struct rig *rig);

idem_job *submit(struct rig *rig, idem_request request);
void step(struct rig *rig);

/* Checks the result of a job that has finished. */
void close_job(struct rig *rig, idem_job *job);

/* These wait for a job and close it. They return its cached tokens. */
size_t finish(struct rig *rig, idem_job *job);
size_t run(struct rig *rig, const int32_t *ids, int n_prompt);

/* The caller frees them. Different keys give different first tokens. */
int32_t *make_ids(uint64_t key, int count);

/* A number below the limit. */
int draw(uint64_t *key, int limit);

/* Random requests, from clients that come and go. */
void play(struct rig *rig, uint64_t key, int n_requests);

#endif
