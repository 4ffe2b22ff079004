/* Which tokens a job may draw next: what its on_mask allows, and no stop token before min_tokens. */
#ifndef IDEM_ENGINE_SAMPLE_MASK_H
#define IDEM_ENGINE_SAMPLE_MASK_H

#include "engine/job.h"

enum { MASK_PAUSE_NANOSECONDS = 200000 }; /* before a mask that was not ready is asked for again */

/* Calls the job's on_mask_due. */
void mask_announce(const idem_job *job, size_t position);
/* Asks the job's on_mask about the token at `position`. On IDEM_OK, *kind is NONE, NOT_READY or BITS, and
 * with BITS `bits`, which is [mask_words(n_vocab)], allows at least one token that can be drawn. */
idem_status mask_ask(const idem_job *job, size_t position, const idem_model *model, uint32_t *bits,
                     idem_mask_kind *kind, idem_error *err);
/* The same in a replay, whose rows cannot be put off: *kind is never NOT_READY. */
idem_status mask_await(idem_job *job, size_t position, const idem_model *model, uint32_t *bits,
                       idem_mask_kind *kind, idem_error *err);

/* Must the token at `position` not be a stop token? `bits` is the job's mask, or NULL. */
bool mask_bans_stops(const idem_job *job, size_t position, const idem_model *model, const uint32_t *bits);

#endif
