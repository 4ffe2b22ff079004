/* The images of one request. Each is checked from its header, and paid for, before it is decoded. */
#ifndef IDEM_SERVER_IMAGES_ALBUM_H
#define IDEM_SERVER_IMAGES_ALBUM_H

#include "server/http/exchange.h"

/* A zeroed one is empty. */
struct album {
    struct buffer images;     /* idem_image * */
    size_t n_tried, n_tokens; /* also of those that failed once they had been measured */
};

static inline size_t album_count(const struct album *album) {
    return album->images.size / sizeof(idem_image *);
}
static inline idem_image *const *album_images(const struct album *album) {
    return (idem_image *const *)album->images.data;
}

/* Adds the image of a part that is_image_part. It fails with ARGUMENT or UNSUPPORTED only if that image is at
 * fault, or the model sees none. */
idem_status album_add(struct album *album, struct exchange *exchange, const json_t *part, idem_error *err);
void album_free(struct album *album);

#endif
