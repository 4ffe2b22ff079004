/* How many drafts each job gets, and from where. No choice here can change a result. */
#ifndef IDEM_ENGINE_DRAFT_POLICY_H
#define IDEM_ENGINE_DRAFT_POLICY_H

#include "engine/job.h"
#include "engine/plan/plan.h"

struct draft_policy {
    struct draft_rules rules;
    struct acceptance mtp; /* of all jobs, which is what a new one starts from */
};

/* The most drafts for a job of each source. */
struct depths {
    int lookup, mtp;
};

/* For a pass of these jobs, each of which will have all its tokens but the last in memory, or is reading a
 * prompt. */
struct depths policy_depths(const struct draft_policy *policy, idem_job *const *jobs, int n_jobs);
/* Would any of these jobs, which are generating, get drafts? */
bool policy_wants_drafts(const struct draft_policy *policy, idem_job *const *jobs, int n_jobs);
/* Returns how many drafts the job should have, at most max_drafts, and writes them unless they are_from_mtp.
 */
int policy_draft(const struct draft_policy *policy, struct depths depths, idem_job *job, int max_drafts);
/* After each pass, for each of its jobs and then for the whole. */
void policy_learn(struct draft_policy *policy, idem_job *job);
void policy_end_pass(struct draft_policy *policy);

#endif
