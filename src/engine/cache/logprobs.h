/* What a job learns about its tokens besides their KV, on its way into the prefix tree and out of it. */
#ifndef IDEM_ENGINE_CACHE_LOGPROBS_H
#define IDEM_ENGINE_CACHE_LOGPROBS_H

#include "engine/cache/tree.h"
#include "engine/job.h"

/* Could the job's prompt logprobs come from the cache? One that wants the logits themselves must read. */
static inline bool logprobs_are_reusable(const idem_job *job) {
    return job->request.prompt_logprobs && !job->request.on_logits;
}

/* Gives a node on the job's path the logprobs that the job has for it, unless it has as many. */
void logprobs_keep(struct node *node, const idem_job *job);
/* Gives the job those of its next prompt logprobs that a node on its path has. */
void logprobs_reuse(const struct node *node, idem_job *job);

#endif
