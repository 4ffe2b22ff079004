#include "engine/images/encoder.h"

#include <stdlib.h>

/* What no running job is about to read is kept up to these. Rows that wait to be read may pass them. */
static const size_t MAX_KEPT_BYTES = (size_t)1 << 30;
enum { MAX_KEPT_ENTRIES = 1024 };

struct encoded {
    TAILQ_ENTRY(encoded) link;
    struct image_key key;
    uint64_t owner;     /* without a cache, the job's serial */
    uint64_t last_step; /* in which a job wanted it */
    idem_image *image;  /* NULL once it is done */
    bool is_saturated;
    size_t n_bytes;
    float rows[];
};

idem_status encoder_open(struct encoder *encoder, const struct pipeline *pipeline,
                         const struct engine_limits *limits, idem_error *err) {
    const struct rank *rank = pipeline->ranks;
    if (!rank->model.tower) return IDEM_OK;
    *encoder = (struct encoder){rank, limits->tower_work, .caches = limits->caches};
    TAILQ_INIT(&encoder->entries);
    return rank->backend->ops->pin(rank->backend, (size_t)forward_tower_rows(rank->forward),
                                   (void **)&encoder->flags, err);
}

static void drop(struct encoder *encoder, struct encoded *entry) {
    TAILQ_REMOVE(&encoder->entries, entry, link);
    encoder->n_bytes -= entry->n_bytes;
    encoder->n_entries--;
    if (entry == encoder->current) encoder->current = NULL;
    idem_image_close(entry->image);
    free(entry);
}

void encoder_close(struct encoder *encoder) {
    if (!encoder->rank) return;
    for (struct encoded *entry = TAILQ_FIRST(&encoder->entries), *next; entry; entry = next) {
        next = TAILQ_NEXT(entry, link);
        drop(encoder, entry);
    }
    encoder->rank->backend->ops->unpin(encoder->rank->backend, encoder->flags);
}

/* ---- What the jobs want ---- */

struct wants {
    size_t n_ready_bytes;
    idem_job *job; /* the oldest that lacks rows, or NULL */
    int index;     /* of the image that it lacks */
};

static uint64_t owner_of(const struct encoder *encoder, const idem_job *job) {
    return encoder->caches ? 0 : job->serial;
}

static struct encoded *find_wanted(struct encoder *encoder, const idem_job *job, int index) {
    for (struct encoded *entry = TAILQ_FIRST(&encoder->entries); entry; entry = TAILQ_NEXT(entry, link)) {
        if (entry->owner != owner_of(encoder, job) ||
            memcmp(&entry->key, &job->image_keys[index], sizeof entry->key) != 0)
            continue;
        entry->last_step = encoder->n_steps;
        TAILQ_REMOVE(&encoder->entries, entry, link);
        TAILQ_INSERT_HEAD(&encoder->entries, entry, link);
        return entry;
    }
    return NULL;
}

/* The tower cannot tell which of an image's tokens a clamped value has reached. */
static void note_saturated(const struct encoder *encoder, idem_job *job, const struct placed_image *placed) {
    for (int position = placed->first; position < placed->end; position++)
        job_note_saturated(job, position / PAGE_TOKENS, UINT64_C(1) << position % PAGE_TOKENS);
    if (encoder->rank->backend->refuses_clamping) job_fail_saturated(job, placed->first);
}

static void serve_job(struct encoder *encoder, idem_job *job, int max_rows, struct wants *wants) {
    for (int i = 0; i < job->images.count && job->images.list[i].first < job->position + max_rows; i++) {
        struct placed_image *placed = &job->images.list[i];
        if (placed->end <= job->position) continue;
        const struct encoded *entry = find_wanted(encoder, job, i);
        placed->rows = entry && !entry->image ? entry->rows : NULL;
        if (!placed->rows) {
            if (!wants->job) *wants = (struct wants){wants->n_ready_bytes, job, i};
            return;
        }
        wants->n_ready_bytes += entry->n_bytes;
        if (entry->is_saturated) note_saturated(encoder, job, placed);
    }
}

static struct wants serve_jobs(struct encoder *encoder, struct scheduler *scheduler) {
    struct wants wants = {0};
    for (idem_job *job = TAILQ_FIRST(&scheduler->running), *next; job; job = next) {
        next = TAILQ_NEXT(job, link);
        if (!job->place.fetch && !job->result.finish) serve_job(encoder, job, scheduler->max_rows, &wants);
        if (!job->result.finish) continue;
        if (wants.job == job) wants.job = NULL;
        scheduler_remove(scheduler, job);
    }
    return wants;
}

static void drop_unwanted(struct encoder *encoder) {
    if (encoder->current && encoder->current->last_step != encoder->n_steps) drop(encoder, encoder->current);
    for (struct encoded *last = TAILQ_LAST(&encoder->entries, encoded_list), *newer; last; last = newer) {
        newer = TAILQ_PREV(last, encoded_list, link);
        bool fits =
            encoder->caches && encoder->n_bytes <= MAX_KEPT_BYTES && encoder->n_entries <= MAX_KEPT_ENTRIES;
        if (fits || last->last_step == encoder->n_steps) return;
        drop(encoder, last);
    }
}

/* ---- The tower ---- */

static void begin_image(struct encoder *encoder, idem_job *job, int index) {
    idem_image *image = job->images.list[index].image;
    size_t n_bytes =
        (size_t)image->info.n_tokens * (size_t)encoder->rank->model.config.hidden_size * sizeof(float);
    struct encoded *entry = malloc(sizeof *entry + n_bytes);
    if (!entry) {
        idem_error cause;
        error_set(&cause, IDEM_ERR_MEMORY, "out of host memory for the rows of an image");
        job_fail(job, &cause);
        return;
    }
    *entry = (struct encoded){.key = job->image_keys[index],
                              .owner = owner_of(encoder, job),
                              .last_step = encoder->n_steps,
                              .image = idem_image_share(image),
                              .n_bytes = n_bytes};
    TAILQ_INSERT_HEAD(&encoder->entries, entry, link);
    encoder->n_bytes += n_bytes;
    encoder->n_entries++;
    encoder->current = entry;
    encoder->next_step = 0;
}

/* Of a layer. */
static double count_work(const struct tower *tower, const idem_image *image) {
    double n_patches = image_patches(image).count, width = tower_width(&tower->shape);
    return n_patches * width * (4 * width + 2 * tower->ffn_size + 2 * n_patches);
}

/* Takes steps while there is work left for them, and waits for the device. */
static idem_status advance(struct encoder *encoder, double *work_left, idem_error *err) {
    const struct tower *tower = encoder->rank->model.tower;
    struct forward *forward = encoder->rank->forward;
    struct backend *backend = encoder->rank->backend;
    struct encoded *entry = encoder->current;
    for (; *work_left > 0 && encoder->next_step < count_tower_steps(tower); encoder->next_step++) {
        forward_tower_step(forward, entry->image, encoder->next_step, entry->rows);
        *work_left -= count_work(tower, entry->image);
    }
    size_t n_flags = backend_saturates(backend) ? (size_t)forward_tower_rows(forward) : 0;
    if (n_flags) backend->ops->take_saturation(backend, (int)n_flags, encoder->flags);
    backend_mark(backend, NULL);
    TRY(backend->ops->sync(backend, err));
    entry->is_saturated |= memchr(encoder->flags, 1, n_flags) != NULL;
    if (encoder->next_step < count_tower_steps(tower)) return IDEM_OK;
    idem_image_close(entry->image);
    entry->image = NULL;
    encoder->current = NULL;
    encoder->n_encoded++;
    return IDEM_OK;
}

/* The tower stops running ahead of the passes once many rows wait for them, but never for the oldest job. */
idem_status encoder_step(struct encoder *encoder, struct scheduler *scheduler, bool *has_worked,
                         idem_error *err) {
    *has_worked = false;
    if (!encoder->rank) return IDEM_OK;
    encoder->n_steps++;
    for (double work_left = encoder->step_work;;) {
        struct wants wants = serve_jobs(encoder, scheduler);
        drop_unwanted(encoder);
        bool is_ahead =
            wants.n_ready_bytes >= MAX_KEPT_BYTES && wants.job != TAILQ_FIRST(&scheduler->running);
        if (!wants.job || work_left <= 0 || is_ahead) return IDEM_OK;
        if (!encoder->current) begin_image(encoder, wants.job, wants.index);
        if (encoder->current) TRY(advance(encoder, &work_left, err));
        *has_worked = true;
    }
}
