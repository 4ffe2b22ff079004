#include "engine/sample/mask.h"

#include <string.h>
#include <time.h>

static bool allows(const uint32_t *bits, int id) { return bits[id / 32] >> id % 32 & 1; }

/* How many of the first n_ids are allowed. It may stop counting at `enough`. */
static int count_allowed(const uint32_t *bits, int n_ids, int enough) {
    int count = 0;
    for (int word = 0; word < n_ids / 32 && count < enough; word++) count += __builtin_popcount(bits[word]);
    for (int id = n_ids / 32 * 32; id < n_ids; id++) count += allows(bits, id);
    return count;
}

void mask_announce(const idem_job *job, size_t position) {
    size_t n_prompt = job->result.n_prompt;
    if (job->request.on_mask_due)
        job->request.on_mask_due(job->request.mask_user, job->ids + n_prompt, position - n_prompt);
}

static idem_status call_hook(const idem_job *job, size_t position, idem_mask *mask, idem_error *err) {
    size_t n_prompt = job->result.n_prompt;
    idem_error cause = {0};
    idem_status status =
        job->request.on_mask(job->request.mask_user, job->ids + n_prompt, position - n_prompt, mask, &cause);
    if (status == IDEM_OK) return IDEM_OK;
    if (!cause.message[0]) return FAIL(err, status, "on_mask failed");
    *err = cause;
    err->status = status;
    return status;
}

idem_status mask_ask(const idem_job *job, size_t position, const idem_model *model, uint32_t *bits,
                     idem_mask_kind *kind, idem_error *err) {
    int n_ids = model_sampled_ids(model);
    size_t n_words = mask_words(model->config.n_vocab);
    idem_mask mask = {.kind = IDEM_MASK_NONE, .bits = bits, .n_words = n_words};
    if (job->request.on_mask) TRY(call_hook(job, position, &mask, err));
    *kind = mask.kind;
    switch (mask.kind) {
    case IDEM_MASK_NONE:
    case IDEM_MASK_NOT_READY: return IDEM_OK;
    case IDEM_MASK_BITS:
        if (count_allowed(bits, n_ids, 1)) return IDEM_OK;
        return FAIL(err, IDEM_ERR_ARGUMENT, "the mask allows no token at position %zu", position);
    case IDEM_MASK_TOKEN:
        if (mask.token < 0 || mask.token >= n_ids)
            return FAIL(err, IDEM_ERR_ARGUMENT, "the forced token id %d is outside the vocabulary (0 to %d)",
                        mask.token, n_ids - 1);
        memset(bits, 0, n_words * sizeof *bits);
        bits[mask.token / 32] = 1U << mask.token % 32;
        *kind = IDEM_MASK_BITS;
        return IDEM_OK;
    }
    return FAIL(err, IDEM_ERR_ARGUMENT, "on_mask left the unknown kind %d", (int)mask.kind);
}

idem_status mask_await(idem_job *job, size_t position, const idem_model *model, uint32_t *bits,
                       idem_mask_kind *kind, idem_error *err) {
    *kind = IDEM_MASK_NONE;
    if (job->has_left_masks) return IDEM_OK;
    mask_announce(job, position);
    TRY(mask_ask(job, position, model, bits, kind, err));
    while (*kind == IDEM_MASK_NOT_READY) {
        nanosleep(&(struct timespec){.tv_nsec = MASK_PAUSE_NANOSECONDS}, NULL);
        TRY(mask_ask(job, position, model, bits, kind, err));
    }
    job->has_left_masks = *kind == IDEM_MASK_BITS && !allows(bits, job->ids[position]);
    return IDEM_OK;
}

bool mask_bans_stops(const idem_job *job, size_t position, const idem_model *model, const uint32_t *bits) {
    if (position - job->result.n_prompt >= (size_t)job->request.min_tokens) return false;
    int n_ids = model_sampled_ids(model), n_stops = 0;
    for (int i = 0; i < job->biases.count; i++) {
        const struct bias *entry = &job->biases.entries[i];
        n_stops += entry->is_stop && entry->id < n_ids && (!bits || allows(bits, entry->id));
    }
    return n_stops < (bits ? count_allowed(bits, n_ids, n_stops + 1) : n_ids);
}
