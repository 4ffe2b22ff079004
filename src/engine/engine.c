/* The public calls of engines and jobs.
 *
 * A step finishes one pass. Before it waits for that, it queues the next pass if the scheduler can tell what
 * that will be, so the device works while the host delivers tokens, and while the caller does whatever it
 * does. */
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/float_environment.h"
#include "engine/cache/disk_cache.h"
#include "engine/devices.h"
#include "engine/draft/mtp.h"
#include "engine/fingerprint.h"
#include "engine/images/encoder.h"
#include "engine/plan/plan.h"
#include "engine/sample/mask.h"
#include "engine/sample/readout.h"
#include "engine/scheduler.h"

#define DEFAULT_CACHE_DIR_SIZE (UINT64_C(16) << 30)
enum { SAVE_PAUSE_NANOSECONDS = 500000 }; /* of a step that only waits for the disk */

struct idem_engine {
    /* These outlive a reload. */
    idem_engine_options options; /* its strings are the engine's own */
    idem_statistics earlier;     /* the work of the models before the last reload */
    struct folder *folder;       /* of the cache on disk, or NULL */
    bool has_given_notice;       /* that it cannot be written */

    const idem_model *model;
    struct pipeline pipeline;
    idem_plan plan;
    struct engine_limits limits;
    struct cache cache;
    struct scheduler scheduler;
    struct mtp mtp;
    struct encoder encoder;
    struct readout readouts[N_READOUT_FENCES]; /* of the last pass, and of the one before */
    struct readout *in_flight; /* between steps: that of a pass that was queued ahead, or NULL */
    bool runs_ahead;
    idem_error failure;             /* of the device, which then stays failed */
    idem_stage stages[MAX_TIMINGS]; /* the profiles of all devices, added up */
    int n_stages;
};

/* ---- Loading ---- */

static idem_status load_disk_cache(idem_engine *engine, idem_error *err) {
    char fingerprint[IDEM_FINGERPRINT_SIZE];
    TRY(fingerprint_make(engine->model, &engine->pipeline, fingerprint, err));
    return disk_cache_open(&engine->cache, engine->folder, fingerprint, err);
}

/* Takes the memory that the ranks have been planned for. */
static idem_status load(idem_engine *engine, idem_error *err) {
    struct pipeline *pipeline = &engine->pipeline;
    const struct forward_limits *limits = &engine->limits.forward;
    TRY(pipeline_load(pipeline, err));
    struct forward_memory memories[IDEM_MAX_DEVICES];
    engine->plan.n_clamped_weights = 0;
    for (int i = 0; i < pipeline->n_ranks; i++) {
        memories[i] = forward_memory(pipeline->ranks[i].forward);
        engine->plan.n_clamped_weights += pipeline->ranks[i].backend->n_clamped_weights;
        if (!engine->plan.notice) engine->plan.notice = pipeline->ranks[i].backend->notice;
    }
    TRY(cache_open(&engine->cache, engine->model, memories, pipeline->n_ranks, &engine->limits, err));
    if (engine->folder) TRY(load_disk_cache(engine, err));
    TRY(scheduler_open(&engine->scheduler, &engine->cache, &engine->limits, err));
    TRY(mtp_open(&engine->mtp, engine->model, pipeline, &engine->limits.drafts, err));
    TRY(encoder_open(&engine->encoder, pipeline, &engine->limits, err));
    for (int i = 0; i < N_READOUT_FENCES; i++)
        TRY(readout_open(&engine->readouts[i], engine->model, pipeline, limits, i, err));
    /* N-grams are looked up by the host, and the first of several devices gets its tokens from the host. */
    engine->runs_ahead =
        pipeline->ranks[0].backend->is_gpu && pipeline->n_ranks == 1 && !engine->model->config.ngrams.size;
    return IDEM_OK;
}

static idem_status plan_and_load(idem_engine *engine, idem_error *err) {
    TRY(plan_pipeline(engine->model, &engine->options, &engine->pipeline, &engine->plan, &engine->limits,
                      err));
    return load(engine, err);
}

/* Leaves an engine that has no model, whether or not loading succeeded. */
static void unload(idem_engine *engine) {
    for (int i = 0; i < N_READOUT_FENCES; i++) readout_close(&engine->readouts[i]);
    encoder_close(&engine->encoder);
    mtp_close(&engine->mtp);
    scheduler_close(&engine->scheduler);
    cache_close(&engine->cache);
    pipeline_close(&engine->pipeline);
    *engine = (idem_engine){.options = engine->options,
                            .earlier = engine->earlier,
                            .folder = engine->folder,
                            .has_given_notice = engine->has_given_notice};
}

static idem_status keep_text(const char **text, idem_error *err) {
    if (!*text) return IDEM_OK;
    *text = strdup(*text);
    return *text ? IDEM_OK : FAIL_NO_MEMORY(err, "the engine's options");
}

static idem_status open_folder(idem_engine *engine, idem_error *err) {
    idem_engine_options *options = &engine->options;
    const char *path = options->cache_dir;
    options->cache_dir = NULL;
    if (!path) return IDEM_OK;
    if (options->no_cache) return FAIL(err, IDEM_ERR_ARGUMENT, "give cache_dir or no_cache, not both");
    engine->folder = malloc(sizeof *engine->folder);
    if (!engine->folder) return FAIL_NO_MEMORY(err, "the cache on disk");
    uint64_t max_bytes = options->cache_dir_size ? options->cache_dir_size : DEFAULT_CACHE_DIR_SIZE;
    return folder_open(engine->folder, path, max_bytes, err);
}

static idem_status start(idem_engine *engine, const idem_engine_options *options, idem_error *err) {
    if (options) engine->options = *options;
    TRY(keep_text(&engine->options.device, err));
    TRY(open_folder(engine, err));
    TRY(devices_open(engine->model, &engine->options, &engine->pipeline, err));
    return plan_and_load(engine, err);
}

idem_status idem_engine_open(const idem_model *model, const idem_engine_options *options, idem_engine **out,
                             idem_error *err) {
    idem_engine *engine = *out = calloc(1, sizeof *engine);
    if (!engine) return FAIL_NO_MEMORY(err, "an engine");
    engine->model = model;
    const fenv_t callers = float_environment_reset();
    idem_status status = start(engine, options, err);
    fesetenv(&callers);
    if (status != IDEM_OK) {
        idem_engine_close(engine);
        *out = NULL;
    }
    return status;
}

static int count_saves(const idem_engine *engine) {
    return engine->cache.disk && engine->failure.status == IDEM_OK ? engine->cache.disk->writer.n_saves : 0;
}

static void advance_saves(idem_engine *engine) {
    if (!count_saves(engine)) return;
    struct writer *writer = &engine->cache.disk->writer;
    writer_step(writer);
    if (writer->failure.status != IDEM_OK && !engine->has_given_notice && engine->options.on_notice) {
        engine->has_given_notice = true;
        engine->options.on_notice(engine->options.user, writer->failure.message);
    }
    if (writer->n_saves && !idem_engine_busy(engine))
        nanosleep(&(struct timespec){.tv_nsec = SAVE_PAUSE_NANOSECONDS}, NULL);
}

void idem_engine_close(idem_engine *engine) {
    if (!engine) return;
    while (count_saves(engine)) advance_saves(engine);
    unload(engine);
    free(engine->folder);
    free((char *)engine->options.device);
    free(engine);
}

const idem_plan *idem_engine_describe(const idem_engine *engine) { return &engine->plan; }

bool idem_engine_busy(const idem_engine *engine) {
    const struct scheduler *scheduler = &engine->scheduler;
    return scheduler->statistics.n_waiting + scheduler->statistics.n_running > scheduler->n_lingering;
}

static void add_profiles(idem_engine *engine) {
    engine->n_stages = 0;
    for (const struct rank *rank = engine->pipeline.ranks; rank <= pipeline_last(&engine->pipeline); rank++)
        for (int i = 0; i < rank->backend->n_stages; i++)
            timings_add(engine->stages, &engine->n_stages, rank->backend->stages[i]);
}

/* ---- Steps ---- */

/* Queues a pass, and its readout too unless that needs masks or the tokens of the pass before. */
static idem_status submit(idem_engine *engine, struct readout *readout, const struct pass *pass,
                          idem_error *err) {
    int first_read_row = readout_begin(readout, pass);
    if (pass->batch.n_rows)
        TRY(pipeline_pass(&engine->pipeline, &pass->batch, pass->sequences, first_read_row, err));
    if (readout->is_listed) return readout_queue(readout, err);
    readout->backend->ops->set_fence(readout->backend, readout->fence); /* starts the pass */
    return IDEM_OK;
}

static idem_status submit_next(idem_engine *engine, const struct readout *last, idem_error *err) {
    if (!engine->runs_ahead || last->backend->profiling || !readout_draws_every_row(last)) return IDEM_OK;
    const struct pass *pass = scheduler_follow(&engine->scheduler);
    if (!pass) return IDEM_OK;
    engine->in_flight = &engine->readouts[last == engine->readouts];
    return submit(engine, engine->in_flight, pass, err);
}

/* Finishes the pass in flight, or else a new one. */
static idem_status run_pass(idem_engine *engine, idem_error *err) {
    struct readout *readout = engine->in_flight;
    bool has_encoded = false;
    engine->in_flight = NULL;
    if (!readout) {
        readout = engine->readouts;
        scheduler_admit(&engine->scheduler);
        TRY(encoder_step(&engine->encoder, &engine->scheduler, &has_encoded, err));
        const struct pass *packed = scheduler_pack(&engine->scheduler);
        TRY(mtp_draft(&engine->mtp, packed, err));
        scheduler_seal(&engine->scheduler);
        TRY(submit(engine, readout, packed, err));
    }
    if (!readout->is_queued) TRY(readout_queue(readout, err));
    space_settle(&engine->scheduler.cache->space);
    TRY(submit_next(engine, readout, err));
    TRY(readout_collect(readout, err));
    if (readout->backend->profiling) add_profiles(engine);
    const struct pass *pass = readout->pass;
    scheduler_advance(&engine->scheduler, pass);
    for (int i = 0; i < pass->batch.n_spans; i++)
        if (pass->jobs[i]->is_closed) job_destroy(pass->jobs[i]);
    if (pass->batch.n_rows == 0 && readout->tile.n_reads == 0 && !has_encoded)
        nanosleep(&(struct timespec){.tv_nsec = MASK_PAUSE_NANOSECONDS}, NULL);
    return IDEM_OK;
}

static void fail_jobs(idem_engine *engine) {
    engine->in_flight = NULL;
    for (idem_job *job; (job = scheduler_any(&engine->scheduler));) {
        job->uncacheable = true;
        if (!job->lingers && !job->result.finish) job_fail(job, &engine->failure);
        scheduler_remove(&engine->scheduler, job);
        if (job->is_closed) job_destroy(job);
    }
}

/* Finishes a pass in flight that no job waits for. It changes no result, and calls no hook. */
static void drain(idem_engine *engine) {
    const struct scheduler *scheduler = &engine->scheduler;
    if (!engine->in_flight || scheduler->n_lingering < scheduler->statistics.n_running) return;
    if (run_pass(engine, &engine->failure) != IDEM_OK) fail_jobs(engine);
}

idem_status idem_engine_step(idem_engine *engine, idem_error *err) {
    const fenv_t callers = float_environment_reset();
    drain(engine);
    advance_saves(engine);
    if (idem_engine_busy(engine) && run_pass(engine, &engine->failure) != IDEM_OK) fail_jobs(engine);
    fesetenv(&callers);
    return error_pass_on(&engine->failure, err);
}

static void add_work(idem_statistics *sum, const idem_statistics *more) {
    sum->n_passes += more->n_passes;
    sum->n_read += more->n_read;
    sum->n_generated += more->n_generated;
    sum->n_preemptions += more->n_preemptions;
    sum->n_drafted += more->n_drafted;
    sum->n_accepted += more->n_accepted;
    sum->n_encoded_images += more->n_encoded_images;
    sum->n_reused += more->n_reused;
    sum->n_evictions += more->n_evictions;
    sum->n_spills += more->n_spills;
    sum->n_fetched += more->n_fetched;
    sum->n_saved_bytes += more->n_saved_bytes;
    sum->n_bad_entries += more->n_bad_entries;
    sum->n_expert_uses += more->n_expert_uses;
    sum->n_expert_hits += more->n_expert_hits;
    sum->n_streamed_bytes += more->n_streamed_bytes;
}

idem_statistics idem_engine_statistics(const idem_engine *engine) {
    const struct space *space = &engine->cache.space;
    const struct block_pool *pages = &space->pools[KV_BLOCK], *states = &space->pools[STATE_BLOCK];
    idem_statistics statistics = engine->scheduler.statistics;
    statistics.n_running -= engine->scheduler.n_lingering;
    statistics.n_waiting += engine->scheduler.n_paused;
    for (int i = 0; i < N_READOUT_FENCES; i++) statistics.n_generated += engine->readouts[i].n_generated;
    statistics.n_encoded_images = engine->encoder.n_encoded;
    statistics.n_evictions = space->n_evictions;
    statistics.n_spills = space->n_spills;
    statistics.n_pages = pages->device.capacity;
    statistics.n_pages_used = pages->device.capacity - pages->device.n_free;
    statistics.n_snapshots = states->device.capacity;
    statistics.n_snapshots_used = states->device.capacity - states->device.n_free;
    statistics.host_bytes = (size_t)(pages->host.capacity - pages->host.n_free) * pages->block_bytes +
                            (size_t)(states->host.capacity - states->host.n_free) * states->block_bytes;
    for (const struct rank *rank = engine->pipeline.ranks; rank <= pipeline_last(&engine->pipeline); rank++) {
        if (!rank->backend->ops->count_offload) continue;
        struct offload_counts counts = rank->backend->ops->count_offload(rank->backend);
        statistics.n_expert_uses += counts.n_expert_uses;
        statistics.n_expert_hits += counts.n_expert_hits;
        statistics.n_streamed_bytes += counts.n_streamed_bytes;
    }
    const struct disk_cache *disk = engine->cache.disk;
    if (disk) {
        statistics.n_fetched = disk->n_fetched;
        statistics.n_saved_bytes = disk->writer.n_written_bytes;
        statistics.n_bad_entries = disk->reader.n_bad_entries;
        statistics.n_unsaved = count_saves(engine);
    }
    add_work(&statistics, &engine->earlier);
    return statistics;
}

void idem_engine_profile(idem_engine *engine, bool on) {
    for (int i = 0; i < engine->pipeline.n_ranks; i++) {
        struct backend *backend = engine->pipeline.ranks[i].backend;
        backend->profiling = on;
        if (on) engine->n_stages = backend->n_stages = 0;
    }
}

const idem_stage *idem_engine_stages(const idem_engine *engine, size_t *n_stages) {
    *n_stages = (size_t)engine->n_stages;
    return engine->stages;
}

/* ---- Reloading ---- */

/* Loads a model again as it was planned before. A new plan could differ, since it follows the free memory. */
static idem_status restore(idem_engine *engine, const idem_engine *old, idem_error *err) {
    engine->model = old->model;
    engine->plan = old->plan;
    engine->limits = old->limits;
    TRY(devices_open(old->model, &engine->options, &engine->pipeline, err));
    for (int i = 0; i < engine->pipeline.n_ranks; i++) {
        engine->pipeline.ranks[i].model = old->pipeline.ranks[i].model;
        engine->pipeline.ranks[i].limits = old->pipeline.ranks[i].limits;
    }
    return load(engine, err);
}

/* A device may have no room for two models, so the old one leaves first. */
static idem_status replace(idem_engine *engine, const idem_model *model, const struct pipeline *devices,
                           idem_error *err) {
    engine->earlier = idem_engine_statistics(engine);
    const idem_engine old = *engine;
    unload(engine);
    engine->model = model;
    engine->pipeline = *devices;
    idem_status status = plan_and_load(engine, err);
    if (status == IDEM_OK) return IDEM_OK;
    unload(engine);
    engine->failure = old.failure;
    if (old.failure.status == IDEM_OK && restore(engine, &old, &engine->failure) != IDEM_OK) {
        const idem_error cause = engine->failure;
        unload(engine);
        engine->failure = cause;
    }
    return status;
}

idem_status idem_engine_reload(idem_engine *engine, const idem_model *model, idem_error *err) {
    drain(engine);
    if (scheduler_any(&engine->scheduler) || engine->scheduler.n_paused)
        return FAIL(err, IDEM_ERR_ARGUMENT,
                    "the engine has jobs that are not done; finish or close them first");
    const fenv_t callers = float_environment_reset();
    struct pipeline devices = {0};
    idem_status status = devices_open(model, &engine->options, &devices, err);
    if (status == IDEM_OK)
        status = replace(engine, model, &devices, err);
    else
        pipeline_close(&devices);
    fesetenv(&callers);
    return status;
}

/* ---- Jobs ---- */

static idem_status check_vision(const idem_engine *engine, const idem_request *request, idem_error *err) {
    if (!request || !request->n_images || !engine->model->tower || engine->plan.vision) return IDEM_OK;
    return FAIL(err, IDEM_ERR_UNSUPPORTED, "the vision tower is not loaded, as %s",
                engine->options.vision == IDEM_OFF
                    ? "vision is off"
                    : "it would take the place of weights or KV; turn vision on to load it");
}

idem_status idem_job_open(idem_engine *engine, const idem_request *request, idem_job **out, idem_error *err) {
    *out = NULL;
    TRY(error_pass_on(&engine->failure, err));
    TRY(check_vision(engine, request, err));
    idem_job *job;
    TRY(job_create(engine->model, engine->limits.forward.max_context, request, &job, err));
    job->engine = engine;
    idem_status status = scheduler_add(&engine->scheduler, job, request->cache_salt, err);
    if (status == IDEM_OK)
        *out = job;
    else
        job_destroy(job);
    return status;
}

void idem_job_pause(idem_job *job) {
    if (job->result.finish || job->is_paused) return;
    scheduler_pause(&job->engine->scheduler, job, job->running && job->engine->in_flight);
}

void idem_job_resume(idem_job *job) {
    if (!job->is_paused) return;
    idem_engine *engine = job->engine;
    scheduler_resume(&engine->scheduler, job);
    if (engine->failure.status != IDEM_OK) fail_jobs(engine);
}

bool idem_job_is_queued(const idem_job *job) {
    return !job->result.finish && !job->running && !job->is_paused && !cache_waits(job);
}

idem_status idem_job_wait(idem_job *job, idem_error *err) {
    idem_job_resume(job);
    while (!job->result.finish) TRY(idem_engine_step(job->engine, err));
    return error_pass_on(&job->result.error, err);
}

void idem_job_close(idem_job *job) {
    if (!job) return;
    idem_engine *engine = job->engine;
    if (job->running && engine->in_flight) {
        job->is_closed = true;
        scheduler_linger(&engine->scheduler, job);
        drain(engine);
        return;
    }
    if (!job->result.finish) scheduler_remove(&engine->scheduler, job);
    job_destroy(job);
}
