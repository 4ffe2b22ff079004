/* Copying prompt logprobs from a job into the prefix tree, and from the tree into later jobs. */
#ifndef IDEM_ENGINE_CACHE_LOGPROBS_H
#define IDEM_ENGINE_CACHE_LOGPROBS_H

#include "engine/cache/tree.h"
#include "engine/job.h"

/* Could the job's prompt logprobs come from the cache? Not if it wants whole rows of logits. */
static inline bool logprobs_are_reusable(const idem_job *job) {
    return job->request.prompt_logprobs && !job->request.on_logits;
}

/* Copies the job's logprobs into a node on its path, unless the node has as many tokens and alternatives. */
void logprobs_keep(struct node *node, const idem_job *job);
/* Copies the job's next missing prompt logprobs from a node on its path, and advances job->next_read. */
void logprobs_reuse(const struct node *node, idem_job *job);

#endif
