#include "cli/images.h"

#include <errno.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/json/image_part.h"
#include "base/json/writer.h"

static void append_base64(struct buffer *out, const uint8_t *bytes, size_t n_bytes) {
    enum { PIECE_BYTES = 3 * 1024 };
    uint8_t text[PIECE_BYTES / 3 * 4 + 1];
    for (size_t done = 0; done < n_bytes; done += PIECE_BYTES)
        buffer_append(out, text,
                      (size_t)EVP_EncodeBlock(text, bytes + done, (int)MIN(n_bytes - done, PIECE_BYTES)));
    buffer_append(out, "", 1);
}

static idem_status add(struct image_list *list, const idem_model *model, const void *file, size_t n_bytes,
                       idem_error *err) {
    if (count_images(list) == IDEM_MAX_IMAGES)
        return FAIL(err, IDEM_ERR_ARGUMENT, "a prompt may have at most %d images", IDEM_MAX_IMAGES);
    idem_image *image;
    TRY(idem_image_open(model, file, n_bytes, &image, err));
    buffer_append(&list->images, (const void *)&image, sizeof(idem_image *));
    if (list->images.failed) idem_image_close(image);
    append_base64(&list->texts, file, n_bytes);
    return list->images.failed || list->texts.failed ? FAIL_NO_MEMORY(err, "the images") : IDEM_OK;
}

/* It may be a pipe. Reading stops soon after the limit. */
static idem_status read_file(const char *path, struct buffer *bytes, idem_error *err) {
    FILE *file = fopen(path, "rbe");
    if (!file)
        return FAIL(err, IDEM_ERR_IO, "%s",
                    strstr(path, "://") ? "a URL; download it first" : strerror(errno));
    char piece[1 << 16];
    while (bytes->size <= IDEM_MAX_IMAGE_BYTES && !bytes->failed && !feof(file) && !ferror(file))
        buffer_append(bytes, piece, fread(piece, 1, sizeof piece, file));
    int code = ferror(file) ? errno : 0;
    fclose(file);
    if (code) return FAIL(err, IDEM_ERR_IO, "%s", strerror(code));
    if (bytes->size > IDEM_MAX_IMAGE_BYTES)
        return FAIL(err, IDEM_ERR_ARGUMENT, "an image may have at most %d bytes", IDEM_MAX_IMAGE_BYTES);
    return bytes->failed ? FAIL_NO_MEMORY(err, "an image") : IDEM_OK;
}

idem_status images_add_file(struct image_list *list, const idem_model *model, const char *path,
                            idem_error *err) {
    struct buffer bytes = {0};
    idem_error cause;
    idem_status status = read_file(path, &bytes, &cause);
    if (status == IDEM_OK) status = add(list, model, bytes.data, bytes.size, &cause);
    buffer_free(&bytes);
    return status == IDEM_OK ? IDEM_OK : FAIL(err, status, "%s: %s", path, cause.message);
}

idem_status images_add_base64(struct image_list *list, const idem_model *model, struct view text,
                              idem_error *err) {
    uint8_t *bytes;
    size_t n_bytes;
    idem_status status = base64_decode(text, &bytes, &n_bytes, err);
    if (status == IDEM_OK) status = add(list, model, bytes, n_bytes, err);
    free(bytes);
    return status;
}

/* Base64 has neither a colon nor a full stop, and a URL or a file's name does. */
static idem_status add_item(struct image_list *list, const idem_model *model, const json_t *item,
                            idem_error *err) {
    TRY(check_string(item, "images", err));
    struct view text = view_of(json_string_value(item));
    if (strpbrk(text.data, ":.")) TRY(image_url_text(text, &text, err));
    return images_add_base64(list, model, text, err);
}

idem_status images_add_field(struct image_list *list, const idem_model *model, const struct record *record,
                             idem_error *err) {
    const json_t *items = record_field(record, "images");
    if (items && !json_is_array(items)) return FAIL(err, IDEM_ERR_FORMAT, "\"images\" must be a list");
    for (size_t i = 0; i < json_array_size(items); i++) {
        idem_error cause;
        if (add_item(list, model, json_array_get(items, i), &cause) != IDEM_OK)
            return FAIL(err, cause.status, "images[%zu]: %s", i, cause.message);
    }
    return IDEM_OK;
}

void images_free(struct image_list *list) {
    for (size_t i = 0; i < count_images(list); i++) idem_image_close(images_of(list)[i]);
    buffer_free(&list->images);
    buffer_free(&list->texts);
}

idem_status images_read_prompt(struct image_list *list, const idem_model *model, const struct record *record,
                               const char *key, struct buffer *ids, idem_error *err) {
    TRY(images_add_field(list, model, record, err));
    if (strcmp(key, "ids") == 0) return record_read_ids(record, key, model, ids, err);
    TRY(record_read_text(record, key, model, IDEM_TAGS_ALL, ids, err));
    if (count_images(list) == 0) return IDEM_OK;
    int32_t *repeated = (int32_t *)ids->data;
    size_t n_ids = count_ids(ids);
    *ids = (struct buffer){0};
    idem_status status = idem_repeat_pads(model, images_of(list), count_images(list), &repeated, &n_ids, err);
    buffer_append(ids, repeated, n_ids * sizeof *repeated);
    idem_free(repeated);
    return ids->failed ? FAIL_NO_MEMORY(err, "the prompt") : status;
}

void images_put(struct buffer *out, const struct image_list *list) {
    if (count_images(list) == 0) return;
    json_begin(out, "images", '[');
    for (size_t at = 0; at < list->texts.size; at += strlen(list->texts.data + at) + 1)
        json_put_text(out, NULL, list->texts.data + at);
    json_end(out, ']');
}
