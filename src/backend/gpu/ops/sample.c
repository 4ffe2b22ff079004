/* Sampling: one kernel over all the logits, then one or two with a block for each row. */
#include "backend/gpu/internal.h"

size_t gpu_plan_sample(const struct workload *workload) {
    size_t n_groups = (size_t)CEIL_DIV(workload->n_vocab, GROUP_IDS);
    return (size_t)workload->max_logit_rows * n_groups * sizeof(struct group_summary);
}

void gpu_sample(struct backend *backend, const struct sample_batch *batch, bool has_top) {
    struct gpu *gpu = gpu_of(backend);
    int n_groups = CEIL_DIV(batch->n_vocab, GROUP_IDS);
    struct sample_args args = {*batch, (struct group_summary *)gpu->scratch, n_groups,
                               MIN(n_groups, MAX_ROW_WAVES)};
    struct launch scan = {KERNEL_scan_logits, CEIL_DIV(args.n_groups, SCAN_WAVES), batch->n_rows,
                          .threads = SCAN_WAVES * WAVE};
    card_launch(&gpu->card, scan, &args, sizeof args);
    struct launch finish = {KERNEL_draw_tokens, batch->n_rows, .threads = args.n_row_waves * WAVE,
                            .shared_bytes = sizeof(struct row_shared)};
    card_launch(&gpu->card, finish, &args, sizeof args);
    finish.kernel = KERNEL_list_top;
    if (has_top) card_launch(&gpu->card, finish, &args, sizeof args);
}
