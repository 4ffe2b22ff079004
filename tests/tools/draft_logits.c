/* draft_logits MODEL DEVICE ID...: reads all but the last of the ids, in passes of a few rows, and then
 * drafts greedily. Writes each step's logits to standard output, in f32. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/plan/plan.h"

enum { N_STEPS = 3, PASS_ROWS = 11, MAX_IDS = 200, N_PAGES = 4 };

static const int32_t PAGES[N_PAGES] = {2, 0, 3, 1};

static void read_prompt(struct forward *forward, const int32_t *ids, int n_ids) {
    for (int position = 0; position < n_ids; position += PASS_ROWS) {
        const struct span span = {0, MIN(PASS_ROWS, n_ids - position), position, .pages = PAGES};
        forward_pass(forward, &(struct batch){span.n_rows, 1, ids + position, .spans = &span}, &ids,
                     span.n_rows - 1);
    }
}

static idem_status draft(struct forward *forward, struct backend *backend, int n_vocab, const int32_t *ids,
                         int n_ids, idem_error *err) {
    struct sample_row greedy[N_STEPS];
    for (int step = 0; step < N_STEPS; step++)
        greedy[step] = (struct sample_row){.draws = true, .top_p = 1, .min_gap = -INFINITY};
    forward_send_lists(forward, greedy, sizeof greedy);
    float *logits = malloc((size_t)n_vocab * sizeof *logits);
    if (!logits) return FAIL_NO_MEMORY(err, "the logits");
    for (int step = 0; step < N_STEPS; step++) {
        const struct span span = {0, 1, n_ids - 1 + step, .pages = PAGES};
        forward_draft(forward, &(struct batch){1, 1, step ? NULL : ids + n_ids - 1, &span, true}, step,
                      n_vocab);
        forward_fetch_logits(forward, 0, logits);
        fwrite(logits, sizeof *logits, (size_t)n_vocab, stdout);
    }
    free(logits);
    return backend->ops->sync(backend, err);
}

static idem_status run(const idem_model *model, struct backend *backend, const int32_t *ids, int n_ids,
                       idem_error *err) {
    if (!model->draft) return FAIL(err, IDEM_ERR_UNSUPPORTED, "no draft layer");
    const struct forward_limits limits = {PASS_ROWS, 1, N_PAGES * PAGE_TOKENS, 1, N_PAGES, .n_slots = 1};
    struct forward *forward;
    TRY(forward_open(model, backend, &limits, &forward, err));
    read_prompt(forward, ids, n_ids - 1);
    idem_status status = draft(forward, backend, model->config.n_vocab, ids, n_ids, err);
    forward_close(forward);
    return status;
}

int main(int argc, char **argv) {
    int32_t ids[MAX_IDS];
    int n_ids = argc - 3;
    if (n_ids < 2 || n_ids > MAX_IDS) return 2;
    for (int i = 0; i < n_ids; i++) ids[i] = (int32_t)strtol(argv[3 + i], NULL, 10);
    const idem_engine_options options = {.device = argv[2],
                                         .math = strcmp(argv[2], "cpu") ? IDEM_MATH_F16 : IDEM_MATH_F32};
    idem_model *model;
    struct backend *backend = NULL;
    idem_error err;
    idem_status status = idem_model_open(argv[1], NULL, &model, &err);
    if (status == IDEM_OK) status = plan_open_backend(model, &options, &backend, &err);
    if (status == IDEM_OK) status = run(model, backend, ids, n_ids, &err);
    if (status != IDEM_OK) fprintf(stderr, "%s\n", err.message);
    backend_close(backend);
    idem_model_close(model);
    return status != IDEM_OK;
}
