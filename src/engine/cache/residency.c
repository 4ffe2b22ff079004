#include "engine/cache/residency.h"

/* An iterator over the device pages that no job uses: the free ones, then the idle ones, longest idle
 * first. */
struct vacancies {
    struct block_pool *pool;
    struct block *next;
    bool at_idle;
};

static struct block *next_vacancy(struct vacancies *v) {
    for (;;) {
        if (!v->next && v->at_idle) return NULL;
        if (!v->next) {
            *v = (struct vacancies){v->pool, TAILQ_FIRST(&v->pool->device.idle), true};
            continue;
        }
        struct block *block = v->next;
        v->next = TAILQ_NEXT(block, link);
        if (!block_pool_is_mapped(v->pool, block)) return block;
    }
}

static void make_job_resident(struct vacancies *vacancies, const idem_job *job) {
    struct block_pool *pool = vacancies->pool;
    int first_written = job->position / PAGE_TOKENS, oldest = 0;
    for (int i = job->n_pages - 1; i >= 0; i--) {
        if (!block_pool_is_mapped(pool, job->blocks[i])) continue;
        struct block *other = next_vacancy(vacancies);
        if (!other && i < first_written) return;
        for (; !other && oldest < first_written; oldest++)
            if (!block_pool_is_mapped(pool, job->blocks[oldest])) other = job->blocks[oldest];
        if (!other) return;
        block_pool_exchange(pool, job->blocks[i], other);
    }
}

void kv_make_resident(struct block_pool *pool, idem_job *const *jobs, int n_jobs) {
    if (!pool->n_mapped) return;
    struct vacancies vacancies = {pool, TAILQ_FIRST(&pool->device.free), false};
    for (int i = 0; i < n_jobs; i++) make_job_resident(&vacancies, jobs[i]);
    for (int i = 0; i < n_jobs; i++)
        for (int page = 0; page < jobs[i]->n_pages; page++)
            jobs[i]->pages[page] = jobs[i]->blocks[page]->index;
}
