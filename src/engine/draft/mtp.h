/* Drafts from the model's draft layer. All steps are queued at once, and the host waits for the last. */
#ifndef IDEM_ENGINE_DRAFT_MTP_H
#define IDEM_ENGINE_DRAFT_MTP_H

#include "engine/scheduler.h"

struct mtp {
    const idem_model *model;
    struct backend *backend; /* this and the next: of the last rank */
    struct forward *forward;
    double head_share; /* of the cost of a pass */
    int max_jobs;
    /* [max_jobs] */
    idem_job **jobs;
    struct span *spans;
    int32_t *tokens;
    /* Pinned [IDEM_MAX_DRAFTS][max_jobs]. */
    struct sample_row *lists;
    int32_t *drawn;
};

/* Close it after a failure too, and before the pipeline. */
idem_status mtp_open(struct mtp *mtp, const idem_model *model, const struct pipeline *pipeline,
                     const struct draft_rules *rules, idem_error *err);
void mtp_close(struct mtp *mtp);
/* Writes the drafts that the jobs of a pass are to have from the draft layer. Fails only if the device did.
 */
idem_status mtp_draft(struct mtp *mtp, const struct pass *pass, idem_error *err);

#endif
