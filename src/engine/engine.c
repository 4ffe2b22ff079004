/* The public calls of engines and jobs. */
#include <stdlib.h>

#include "engine/devices.h"
#include "engine/plan/plan.h"
#include "engine/sample/readout.h"
#include "engine/scheduler.h"

struct idem_engine {
    const idem_model *model;
    struct pipeline pipeline;
    idem_plan plan;
    struct engine_limits limits;
    struct cache cache;
    struct scheduler scheduler;
    struct readout readout;
    idem_error failure;             /* of the device, which then stays failed */
    idem_stage stages[MAX_TIMINGS]; /* the profiles of all devices, added up */
    int n_stages;
};

static idem_status load(idem_engine *engine, const idem_engine_options *options, idem_error *err) {
    struct pipeline *pipeline = &engine->pipeline;
    TRY(devices_open(engine->model, options, pipeline, err));
    TRY(plan_pipeline(engine->model, options, pipeline, &engine->plan, &engine->limits, err));
    const struct forward_limits *limits = &engine->limits.forward;
    TRY(pipeline_load(pipeline, err));
    struct forward_memory memories[IDEM_MAX_DEVICES];
    for (int i = 0; i < pipeline->n_ranks; i++) {
        memories[i] = forward_memory(pipeline->ranks[i].forward);
        engine->plan.n_clamped_weights += pipeline->ranks[i].backend->n_clamped_weights;
    }
    TRY(cache_open(&engine->cache, engine->model, memories, pipeline->n_ranks, &engine->limits, err));
    TRY(scheduler_open(&engine->scheduler, &engine->cache, limits, err));
    return readout_open(&engine->readout, engine->model, pipeline, limits, err);
}

idem_status idem_engine_open(const idem_model *model, const idem_engine_options *options, idem_engine **out,
                             idem_error *err) {
    idem_engine *engine = *out = calloc(1, sizeof *engine);
    if (!engine) return FAIL_NO_MEMORY(err, "an engine");
    engine->model = model;
    idem_status status = load(engine, options, err);
    if (status != IDEM_OK) {
        idem_engine_close(engine);
        *out = NULL;
    }
    return status;
}

void idem_engine_close(idem_engine *engine) {
    if (!engine) return;
    readout_close(&engine->readout);
    scheduler_close(&engine->scheduler);
    cache_close(&engine->cache);
    pipeline_close(&engine->pipeline);
    free(engine);
}

const idem_plan *idem_engine_describe(const idem_engine *engine) { return &engine->plan; }

bool idem_engine_busy(const idem_engine *engine) { return scheduler_any(&engine->scheduler) != NULL; }

static void add_profiles(idem_engine *engine) {
    engine->n_stages = 0;
    for (const struct rank *rank = engine->pipeline.ranks; rank <= pipeline_last(&engine->pipeline); rank++)
        for (int i = 0; i < rank->backend->n_stages; i++)
            timings_add(engine->stages, &engine->n_stages, rank->backend->stages[i]);
}

static idem_status run_pass(idem_engine *engine, const struct pass *pass, idem_error *err) {
    int first_read_row = readout_first_row(&engine->readout, pass);
    TRY(pipeline_pass(&engine->pipeline, &pass->batch, pass->sequences, first_read_row, err));
    TRY(readout_run(&engine->readout, pass, err));
    if (engine->readout.backend->profiling) add_profiles(engine);
    return IDEM_OK;
}

idem_status idem_engine_step(idem_engine *engine, idem_error *err) {
    if (!idem_engine_busy(engine)) return error_pass_on(&engine->failure, err);
    const struct pass *pass = scheduler_pack(&engine->scheduler);
    if (run_pass(engine, pass, &engine->failure) == IDEM_OK) {
        scheduler_advance(&engine->scheduler);
        return IDEM_OK;
    }
    for (idem_job *job; (job = scheduler_any(&engine->scheduler));) {
        job_fail(job, &engine->failure);
        scheduler_remove(&engine->scheduler, job);
    }
    return error_pass_on(&engine->failure, err);
}

idem_statistics idem_engine_statistics(const idem_engine *engine) {
    const struct space *space = &engine->cache.space;
    const struct block_pool *pages = &space->pools[KV_BLOCK], *states = &space->pools[STATE_BLOCK];
    idem_statistics statistics = engine->scheduler.statistics;
    statistics.n_generated = engine->readout.n_generated;
    statistics.n_evictions = space->n_evictions;
    statistics.n_spills = space->n_spills;
    statistics.n_pages = pages->device.capacity;
    statistics.n_pages_used = pages->device.capacity - pages->device.n_free;
    statistics.n_snapshots = states->device.capacity;
    statistics.n_snapshots_used = states->device.capacity - states->device.n_free;
    statistics.host_bytes = (size_t)(pages->host.capacity - pages->host.n_free) * pages->block_bytes +
                            (size_t)(states->host.capacity - states->host.n_free) * states->block_bytes;
    for (const struct rank *rank = engine->pipeline.ranks; rank <= pipeline_last(&engine->pipeline); rank++)
        if (rank->backend->ops->count_offload) rank->backend->ops->count_offload(rank->backend, &statistics);
    return statistics;
}

void idem_engine_profile(idem_engine *engine, bool on) {
    for (const struct rank *rank = engine->pipeline.ranks; rank <= pipeline_last(&engine->pipeline); rank++) {
        rank->backend->profiling = on;
        if (on) engine->n_stages = rank->backend->n_stages = 0;
    }
}

const idem_stage *idem_engine_stages(const idem_engine *engine, size_t *n_stages) {
    *n_stages = (size_t)engine->n_stages;
    return engine->stages;
}

idem_status idem_job_open(idem_engine *engine, const idem_request *request, idem_job **out, idem_error *err) {
    *out = NULL;
    TRY(error_pass_on(&engine->failure, err));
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

idem_status idem_job_wait(idem_job *job, idem_error *err) {
    while (!job->result.finish) TRY(idem_engine_step(job->engine, err));
    return error_pass_on(&job->result.error, err);
}

void idem_job_close(idem_job *job) {
    if (!job) return;
    if (!job->result.finish) scheduler_remove(&job->engine->scheduler, job);
    job_destroy(job);
}
