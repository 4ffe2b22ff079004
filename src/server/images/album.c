#include "server/images/album.h"

#include <stdlib.h>

#include "base/json/image_part.h"
#include "server/images/shelf.h"

/* Agents look for the first words of these messages, and then shorten their conversation. */
static idem_status admit(struct album *album, struct exchange *exchange, const idem_image_info *info,
                         idem_error *err) {
    size_t context = exchange->service->context;
    album->n_tried++;
    album->n_tokens += (size_t)info->n_tokens;
    if (album->n_tried > IDEM_MAX_IMAGES)
        return FAIL(err, IDEM_ERR_CONTEXT, "prompt is too long: it has more than %d images", IDEM_MAX_IMAGES);
    if (album->n_tokens > context)
        return FAIL(err, IDEM_ERR_CONTEXT,
                    "prompt is too long: %zu tokens > %zu maximum, in its first %zu images alone. This "
                    "model's maximum "
                    "context length is %zu tokens",
                    album->n_tokens, context, album->n_tried, context);
    return IDEM_OK;
}

static idem_status reserve(struct exchange *exchange, size_t n_bytes, idem_error *err) {
    idem_error cause;
    idem_status status = exchange_reserve(exchange, BUDGET_BYTES, n_bytes, &cause);
    if (status == IDEM_OK) return IDEM_OK;
    return FAIL(err, status == IDEM_ERR_ARGUMENT ? IDEM_ERR_CONTEXT : status, "%s", cause.message);
}

static idem_status decode(struct album *album, struct exchange *exchange, const uint8_t *file, size_t n_bytes,
                          idem_image **image, idem_error *err) {
    const idem_model *model = exchange->service->model;
    idem_image_info info;
    TRY(idem_image_measure(model, file, n_bytes, &info, err));
    TRY(admit(album, exchange, &info, err));
    if (exchange->gone) return FAIL(err, IDEM_ERR_NETWORK, "the client has left");
    size_t cost = (size_t)info.width * (size_t)info.height * COST_OF_DECODED_PIXEL + 2 * image_bytes(&info);
    TRY(reserve(exchange, cost, err));
    idem_status status = idem_image_open(model, file, n_bytes, image, err);
    account_release(&exchange->accounts[BUDGET_BYTES], cost);
    return status;
}

static idem_status find_or_decode(struct album *album, struct exchange *exchange, struct view text,
                                  idem_image **image, idem_error *err) {
    struct shelf *shelf = exchange->service->shelf;
    struct shelf_key key;
    TRY(shelf_make_key(exchange->tenant->name, text, &key, err));
    *image = shelf_find(shelf, &key);
    if (*image) return admit(album, exchange, idem_image_describe(*image), err);
    uint8_t *file;
    size_t n_bytes;
    idem_status status = base64_decode(text, &file, &n_bytes, err);
    if (status == IDEM_OK) status = decode(album, exchange, file, n_bytes, image, err);
    free(file);
    if (status == IDEM_OK) shelf_keep(shelf, &key, *image);
    if (status == IDEM_ERR_FORMAT) status = err->status = IDEM_ERR_ARGUMENT;
    return status;
}

idem_status album_add(struct album *album, struct exchange *exchange, const json_t *part, idem_error *err) {
    const struct service *service = exchange->service;
    if (!service->has_vision)
        return FAIL(err, IDEM_ERR_UNSUPPORTED, "only text is read: %s",
                    service->info->max_image_tokens || service->info->vision_problem
                        ? "the vision tower is not loaded"
                        : "this model has no vision tower");
    struct view text;
    idem_image *image = NULL;
    TRY(image_part_text(part, &text, err));
    idem_status status = find_or_decode(album, exchange, text, &image, err);
    if (status == IDEM_OK) status = reserve(exchange, image_bytes(idem_image_describe(image)), err);
    if (status == IDEM_OK) buffer_append(&album->images, (const void *)&image, sizeof(idem_image *));
    if (status == IDEM_OK && album->images.failed) status = FAIL_NO_MEMORY(err, "the images");
    if (status != IDEM_OK) idem_image_close(image);
    return status;
}

void album_free(struct album *album) {
    for (size_t i = 0; i < album_count(album); i++) idem_image_close(album_images(album)[i]);
    buffer_free(&album->images);
}
