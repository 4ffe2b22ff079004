/* The images of one prompt. A zeroed list is empty. */
#ifndef IDEM_CLI_IMAGES_H
#define IDEM_CLI_IMAGES_H

#include "cli/record.h"

struct image_list {
    struct buffer images; /* idem_image * */
    struct buffer texts;  /* their files in base64, each followed by a NUL */
};

static inline size_t count_images(const struct image_list *list) {
    return list->images.size / sizeof(idem_image *);
}
static inline idem_image *const *images_of(const struct image_list *list) {
    return (idem_image *const *)list->images.data;
}

idem_status images_add_file(struct image_list *list, const idem_model *model, const char *path,
                            idem_error *err);
idem_status images_add_base64(struct image_list *list, const idem_model *model, struct view text,
                              idem_error *err);
/* Those of the record's "images", if it has that field: data URLs, or plain base64. */
idem_status images_add_field(struct image_list *list, const idem_model *model, const struct record *record,
                             idem_error *err);
void images_free(struct image_list *list);

/* Reads a record's "images", and into an empty buffer of int32_t its prompt: the ids in "ids", or the text in
 * another field, which has one pad for each image. */
idem_status images_read_prompt(struct image_list *list, const idem_model *model, const struct record *record,
                               const char *key, struct buffer *ids, idem_error *err);
/* Adds "images" to an open object, unless there are none. */
void images_put(struct buffer *out, const struct image_list *list);

#endif
