/* Which KV pages are on the device, when some must be in mapped host memory. It changes speed only: a pass
 * can use a page wherever it is. */
#ifndef IDEM_ENGINE_CACHE_RESIDENCY_H
#define IDEM_ENGINE_CACHE_RESIDENCY_H

#include "engine/cache/block_pool.h"
#include "engine/job.h"

/* Before a pass of these jobs. Their pages, the newest first, take the places of those that no running job
 * uses, and a page that the pass writes also that of its job's oldest. Then it renews the jobs' page numbers.
 */
void kv_make_resident(struct block_pool *pool, idem_job *const *jobs, int n_jobs);

#endif
