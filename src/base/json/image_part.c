#include "base/json/image_part.h"

#include <openssl/evp.h>
#include <stdlib.h>
#include <strings.h>

#define INLINE_ONLY "idem fetches nothing, so send the image itself, in base64"

static struct view text_at(const json_t *object, const char *key) {
    const json_t *value = json_object_get(object, key);
    return json_is_string(value) ? (struct view){json_string_value(value), json_string_length(value)}
                                 : view_of("");
}

static bool has_type(const json_t *object, const char *type) {
    return view_equal(text_at(object, "type"), view_of(type));
}

static struct view url_of(const json_t *part) {
    const json_t *inner = json_object_get(part, "image_url");
    return json_is_object(inner) ? text_at(inner, "url") : text_at(part, "image_url");
}

/* A tool's own JSON may have a "type" of "image" too. */
bool is_image_part(const json_t *part) {
    const json_t *source = json_object_get(part, "source");
    if (has_type(part, "image"))
        return has_type(source, "base64") || has_type(source, "url") || has_type(source, "file") ||
               (text_at(part, "data").size && text_at(part, "mimeType").size);
    return has_type(part, "image_url") || has_type(part, "input_image") ||
           has_type(part, "computer_screenshot");
}

static bool starts_like(struct view text, const char *start) {
    return text.size >= strlen(start) && strncasecmp(text.data, start, strlen(start)) == 0;
}

idem_status image_url_text(struct view url, struct view *base64, idem_error *err) {
    if (url.size == 0) return FAIL(err, IDEM_ERR_ARGUMENT, "the image has no data URL");
    if (!starts_like(url, "data:")) {
        bool is_remote = view_find(url, "://") < url.size && !starts_like(url, "file:");
        return FAIL(err, IDEM_ERR_UNSUPPORTED, "the image is given by %s, not by a data URL; " INLINE_ONLY,
                    is_remote ? "a URL" : "a path");
    }
    size_t comma = view_find(url, ","), n_mark_bytes = strlen(";base64");
    if (comma == url.size || comma < n_mark_bytes ||
        !starts_like(view_slice(url, comma - n_mark_bytes, comma), ";base64"))
        return FAIL(err, IDEM_ERR_ARGUMENT, "the image's data URL must start as data:image/png;base64, does");
    *base64 = view_slice(url, comma + 1, url.size);
    return IDEM_OK;
}

idem_status image_part_text(const json_t *part, struct view *base64, idem_error *err) {
    const json_t *source = json_object_get(part, "source");
    if (has_type(source, "file") || (text_at(part, "file_id").size && !url_of(part).size))
        return FAIL(err, IDEM_ERR_UNSUPPORTED, "the image is given by a file id; " INLINE_ONLY);
    if (has_type(source, "url")) return image_url_text(text_at(source, "url"), base64, err);
    if (!has_type(part, "image")) return image_url_text(url_of(part), base64, err);
    *base64 = text_at(has_type(source, "base64") ? source : part, "data");
    return starts_like(*base64, "data:") ? image_url_text(*base64, base64, err) : IDEM_OK;
}

idem_status base64_decode(struct view text, uint8_t **bytes, size_t *n_bytes, idem_error *err) {
    EVP_ENCODE_CTX *context = EVP_ENCODE_CTX_new();
    *bytes = context && text.size <= INT32_MAX ? malloc(text.size + 1) : NULL;
    int n_first = 0, n_last = 0;
    if (*bytes) EVP_DecodeInit(context);
    /* To OpenSSL a hyphen is the end, as in a PEM file. */
    bool is_valid =
        *bytes && !memchr(text.data, '-', text.size) &&
        EVP_DecodeUpdate(context, *bytes, &n_first, (const uint8_t *)text.data, (int)text.size) >= 0 &&
        EVP_DecodeFinal(context, *bytes + n_first, &n_last) >= 0;
    EVP_ENCODE_CTX_free(context);
    *n_bytes = (size_t)n_first + (size_t)n_last;
    if (!*bytes) return FAIL_NO_MEMORY(err, "an image");
    return is_valid
               ? IDEM_OK
               : FAIL(err, IDEM_ERR_ARGUMENT, "the image's data is not base64 with + and /, padded with =");
}
