/* Which KV pages are on the device, when some must be in mapped host memory. It changes speed only: a pass
 * can use a page wherever it is. */
#ifndef IDEM_ENGINE_CACHE_RESIDENCY_H
#define IDEM_ENGINE_CACHE_RESIDENCY_H

#include "engine/cache/block_pool.h"
#include "engine/job.h"

/* Moves these jobs' KV pages from host memory to the device before a pass, so that attention does not read
 * them over the bus. The newest pages go first, and swap with free or idle device pages. If there are none, a
 * page that the pass will write swaps with its job's oldest device page. Updates job->pages. */
void kv_make_resident(struct block_pool *pool, idem_job *const *jobs, int n_jobs);

#endif
