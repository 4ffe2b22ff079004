#include "engine/settle.h"

/* Walks the free pages, and then the idle ones from the longest idle on. */
struct vacancies {
    struct store *store;
    struct block *next;
    bool at_idle;
};

static struct block *next_vacancy(struct vacancies *v) {
    for (;;) {
        if (!v->next && v->at_idle) return NULL;
        if (!v->next) {
            *v = (struct vacancies){v->store, TAILQ_FIRST(&v->store->device.idle), true};
            continue;
        }
        struct block *block = v->next;
        v->next = TAILQ_NEXT(block, link);
        if (!store_is_mapped(v->store, block)) return block;
    }
}

static void settle_job(struct vacancies *vacancies, const idem_job *job) {
    struct store *store = vacancies->store;
    int first_written = job->position / PAGE_TOKENS, oldest = 0;
    for (int i = job->n_pages - 1; i >= 0; i--) {
        if (!store_is_mapped(store, job->blocks[i])) continue;
        struct block *other = next_vacancy(vacancies);
        if (!other && i < first_written) return;
        for (; !other && oldest < first_written; oldest++)
            if (!store_is_mapped(store, job->blocks[oldest])) other = job->blocks[oldest];
        if (!other) return;
        store_exchange(store, job->blocks[i], other);
    }
}

void settle_pages(struct store *store, idem_job *const *jobs, int n_jobs) {
    if (!store->n_mapped) return;
    struct vacancies vacancies = {store, TAILQ_FIRST(&store->device.free), false};
    for (int i = 0; i < n_jobs; i++) settle_job(&vacancies, jobs[i]);
    for (int i = 0; i < n_jobs; i++)
        for (int page = 0; page < jobs[i]->n_pages; page++)
            jobs[i]->pages[page] = jobs[i]->blocks[page]->index;
}
