#include "engine/images/placing.h"

#include <openssl/sha.h>
#include <stdlib.h>

static idem_status make_key(const idem_image *image, const char *salt, struct image_key *key,
                            idem_error *err) {
    uint8_t digests[2][SHA256_DIGEST_LENGTH];
    memcpy(digests[0], image->digest, sizeof digests[0]);
    bool is_made = SHA256((const uint8_t *)salt, strlen(salt), digests[1]) &&
                   SHA256((const uint8_t *)digests, sizeof digests, key->bytes);
    return is_made ? IDEM_OK : FAIL_NO_MEMORY(err, "a job's images");
}

/* Each token has 63 bits of the digest, in turn, and is negative, as no id is. */
static void set_keys(idem_job *job, const struct placed_image *placed) {
    for (int i = 0; i < placed->end - placed->first; i++)
        job->keys[placed->first + i] = -1 - (int64_t)(placed->image->digest[i % IMAGE_DIGEST_WORDS] >> 1);
}

static int skip(const idem_job *job, int position, int end, int32_t pad, bool are_pads) {
    while (position < end && (job->ids[position] == pad) == are_pads) position++;
    return position;
}

idem_status place_images(idem_job *job, const idem_model *model, const idem_request *request,
                         idem_error *err) {
    if (request->n_images == 0) return IDEM_OK;
    TRY(model_check_images(model, request->images, request->n_images, err));
    job->images.list = calloc(request->n_images, sizeof *job->images.list);
    job->image_keys = calloc(request->n_images, sizeof *job->image_keys);
    if (!job->images.list || !job->image_keys) return FAIL_NO_MEMORY(err, "a job's images");
    int32_t pad = model->tower->pad_id;
    int end = 0, n_prompt = (int)request->n_prompt;
    for (size_t i = 0; i < request->n_images; i++) {
        idem_image *image = request->images[i];
        int first = skip(job, end, n_prompt, pad, false);
        end = skip(job, first, MIN(first + image->info.n_tokens, n_prompt), pad, true);
        if (end - first < image->info.n_tokens)
            return FAIL(err, IDEM_ERR_ARGUMENT,
                        "image %zu has %d tokens, but the prompt has %d of " IDEM_IMAGE_PAD " for it", i,
                        image->info.n_tokens, end - first);
        TRY(make_key(image, request->cache_salt ? request->cache_salt : "", &job->image_keys[i], err));
        job->images.list[job->images.count++] =
            (struct placed_image){idem_image_share(image), first, end, NULL};
        set_keys(job, &job->images.list[i]);
    }
    end = skip(job, end, n_prompt, pad, false);
    if (end == n_prompt) return IDEM_OK;
    return FAIL(err, IDEM_ERR_ARGUMENT, "the " IDEM_IMAGE_PAD " at position %d of the prompt has no image",
                end);
}

int images_cut(const idem_job *job, int end) {
    for (int i = 0; i < job->images.count && job->images.list[i].first < end; i++) {
        const struct placed_image *placed = &job->images.list[i];
        if (placed->end > job->position && !placed->rows) return MAX(placed->first, job->position);
    }
    return end;
}
