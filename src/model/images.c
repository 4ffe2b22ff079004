/* The public calls for images, which find a model's vision tower or say that it has none. */
#include <stdlib.h>

#include "base/float_environment.h"
#include "model/model.h"

idem_status model_need_tower(const idem_model *model, idem_error *err) {
    if (model->tower) return IDEM_OK;
    const char *problem = model->info.vision_problem;
    return FAIL(err, IDEM_ERR_UNSUPPORTED, "%s cannot see images: %s", model->info.name,
                problem ? problem : "it was opened with no vision tower");
}

static struct view view_of_file(const void *file, size_t n_bytes) {
    return file ? (struct view){file, n_bytes} : view_of("");
}

idem_status idem_image_measure(const idem_model *model, const void *file, size_t n_bytes,
                               idem_image_info *info, idem_error *err) {
    *info = (idem_image_info){0};
    TRY(model_need_tower(model, err));
    const fenv_t callers = float_environment_reset();
    idem_status status = image_measure(view_of_file(file, n_bytes), model->tower->limits, info, err);
    fesetenv(&callers);
    return status;
}

idem_status idem_image_open(const idem_model *model, const void *file, size_t n_bytes, idem_image **out,
                            idem_error *err) {
    *out = NULL;
    TRY(model_need_tower(model, err));
    const fenv_t callers = float_environment_reset();
    idem_status status = image_open(view_of_file(file, n_bytes), model->tower->limits, out, err);
    fesetenv(&callers);
    return status;
}

idem_status model_check_images(const idem_model *model, idem_image *const *images, size_t n_images,
                               idem_error *err) {
    TRY(model_need_tower(model, err));
    if (n_images > IDEM_MAX_IMAGES)
        return FAIL(err, IDEM_ERR_ARGUMENT, "the prompt has %zu images, and may have at most %d", n_images,
                    IDEM_MAX_IMAGES);
    for (size_t i = 0; i < n_images; i++)
        if (!images || !images[i] || images[i]->info.n_tokens > model->info.max_image_tokens)
            return FAIL(err, IDEM_ERR_ARGUMENT,
                        "image %zu is NULL, or was opened for a model that takes larger ones", i);
    return IDEM_OK;
}

idem_status idem_repeat_pads(const idem_model *model, idem_image *const *images, size_t n_images,
                             int32_t **ids, size_t *n_ids, idem_error *err) {
    if (n_images == 0) return IDEM_OK;
    TRY(model_check_images(model, images, n_images, err));
    int32_t pad = model->tower->pad_id;
    size_t n_pads = 0, n_all = *n_ids;
    for (size_t i = 0; i < *n_ids; i++) n_pads += (*ids)[i] == pad;
    if (n_pads != n_images)
        return FAIL(err, IDEM_ERR_ARGUMENT,
                    "the prompt needs " IDEM_IMAGE_TAGS " once for each of its %zu images, and has %zu",
                    n_images, n_pads);
    for (size_t i = 0; i < n_images; i++) n_all += (size_t)images[i]->info.n_tokens - 1;
    int32_t *all = malloc(n_all * sizeof *all), *next = all;
    if (!all) return FAIL_NO_MEMORY(err, "the prompt");
    for (size_t i = 0; i < *n_ids; i++)
        for (int n_left = (*ids)[i] == pad ? (*images++)->info.n_tokens : 1; n_left > 0; n_left--)
            *next++ = (*ids)[i];
    free(*ids);
    *ids = all;
    *n_ids = n_all;
    return IDEM_OK;
}
