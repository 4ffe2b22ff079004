#include "engine/draft/mtp.h"

#include <stdlib.h>
#include <string.h>

#include "engine/sample/tile.h"

enum {
    MIN_HEAD_IDS = 32768,
    RECENT_TOKENS = 256 /* of each job, which show how much of the head it needs */
};

idem_status mtp_open(struct mtp *mtp, const idem_model *model, const struct pipeline *pipeline,
                     const struct draft_rules *rules, idem_error *err) {
    if (!rules->max_mtp_jobs) return IDEM_OK;
    const struct rank *last = pipeline_last(pipeline);
    size_t n_jobs = (size_t)rules->max_mtp_jobs, n_draws = IDEM_MAX_DRAFTS * n_jobs;
    *mtp = (struct mtp){
        .model = model,
        .backend = last->backend,
        .forward = last->forward,
        .head_share = rules->costs.head / rules->costs.fixed,
        .max_jobs = rules->max_mtp_jobs,
        .jobs = malloc(n_jobs * sizeof(idem_job *)),
        .spans = malloc(n_jobs * sizeof(struct span)),
        .tokens = malloc(n_jobs * sizeof(int32_t)),
    };
    if (!mtp->jobs || !mtp->spans || !mtp->tokens) return FAIL_NO_MEMORY(err, "the drafts");
    TRY(mtp->backend->ops->pin(mtp->backend, n_draws * sizeof *mtp->lists, (void **)&mtp->lists, err));
    memset(mtp->lists, 0, n_draws * sizeof *mtp->lists);
    return mtp->backend->ops->pin(mtp->backend, n_draws * sizeof *mtp->drawn, (void **)&mtp->drawn, err);
}

void mtp_close(struct mtp *mtp) {
    if (!mtp->backend) return;
    mtp->backend->ops->unpin(mtp->backend, mtp->lists);
    mtp->backend->ops->unpin(mtp->backend, mtp->drawn);
    free(mtp->jobs);
    free(mtp->spans);
    free(mtp->tokens);
}

/* The deepest first, so that each step has the first rows of the one before. */
static int list_jobs(struct mtp *mtp, const struct pass *pass) {
    int n_jobs = 0;
    for (int count = IDEM_MAX_DRAFTS; count > 0; count--)
        for (int i = 0; i < pass->batch.n_spans; i++)
            if (pass->jobs[i]->drafts.are_from_mtp && pass->jobs[i]->drafts.count == count)
                mtp->jobs[n_jobs++] = pass->jobs[i];
    return n_jobs;
}

/* The share of the jobs' recent tokens that are not among the first n_ids. */
static double miss_rate(const struct mtp *mtp, int n_jobs, int n_ids) {
    int n_missed = 0, n_seen = 0;
    for (int i = 0; i < n_jobs; i++) {
        int end = mtp->jobs[i]->drafts.start, n_recent = MIN(end, RECENT_TOKENS);
        for (int position = end - n_recent; position < end; position++)
            n_missed += mtp->jobs[i]->ids[position] >= n_ids;
        n_seen += n_recent;
    }
    return (double)n_missed / MAX(n_seen, 1);
}

/* A BPE vocabulary starts with its commonest tokens, and the head is most of a step's weights. So a step
 * takes only the head's first rows, as many as lose least in wrong drafts and in time together. */
static int choose_head_ids(const struct mtp *mtp, int n_jobs) {
    int n_all = model_sampled_ids(mtp->model), best = n_all;
    double least = mtp->head_share;
    for (int n_ids = MIN_HEAD_IDS; n_ids < n_all; n_ids *= 2) {
        double loss = miss_rate(mtp, n_jobs, n_ids) + mtp->head_share * n_ids / n_all;
        if (loss >= least) continue;
        least = loss;
        best = n_ids;
    }
    return best;
}

/* A draft is drawn with the noise and the filters of the token that it guesses. */
static void send_lists(struct mtp *mtp, int n_jobs, int n_ids) {
    for (int i = 0; i < n_jobs; i++) {
        const idem_job *job = mtp->jobs[i];
        for (int step = 0; step < job->drafts.count; step++) {
            struct sample_row *row = &mtp->lists[step * mtp->max_jobs + i];
            *row = (struct sample_row){0};
            sample_row_set_draw(row, &job->request, (size_t)job->drafts.start + (size_t)step, n_ids);
        }
    }
    size_t n_rows = (size_t)mtp->jobs[0]->drafts.count * (size_t)mtp->max_jobs;
    forward_send_lists(mtp->forward, mtp->lists, n_rows * sizeof *mtp->lists);
}

static void queue_step(struct mtp *mtp, int n_jobs, int step, int n_ids) {
    int n_rows = 0;
    for (; n_rows < n_jobs && mtp->jobs[n_rows]->drafts.count > step; n_rows++) {
        const idem_job *job = mtp->jobs[n_rows];
        mtp->tokens[n_rows] = job->ids[job->drafts.start - 1];
        mtp->spans[n_rows] = (struct span){n_rows,
                                           1,
                                           job->drafts.start - 1 + step,
                                           job->slot,
                                           .pages = job->pages,
                                           .images = job_images(job)};
    }
    const struct batch batch = {n_rows, n_rows, step ? NULL : mtp->tokens, mtp->spans, .is_draft = true};
    forward_draft(mtp->forward, &batch, step, n_ids);
}

idem_status mtp_draft(struct mtp *mtp, const struct pass *pass, idem_error *err) {
    int n_jobs = mtp->backend ? list_jobs(mtp, pass) : 0;
    if (!n_jobs) return IDEM_OK;
    int n_steps = mtp->jobs[0]->drafts.count, n_ids = choose_head_ids(mtp, n_jobs);
    send_lists(mtp, n_jobs, n_ids);
    for (int step = 0; step < n_steps; step++) queue_step(mtp, n_jobs, step, n_ids);
    forward_fetch_drafts(mtp->forward, n_steps, mtp->drawn);
    backend_mark(mtp->backend, NULL);
    TRY(mtp->backend->ops->sync(mtp->backend, err));
    for (int i = 0; i < n_jobs; i++) {
        idem_job *job = mtp->jobs[i];
        for (int step = 0; step < job->drafts.count; step++)
            job->ids[job->drafts.start + step] = mtp->drawn[step * mtp->max_jobs + i];
    }
    return IDEM_OK;
}
