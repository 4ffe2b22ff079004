/* The images that requests have sent lately, decoded, since agents send all of theirs again with each turn.
 * Any thread may call these. */
#ifndef IDEM_SERVER_IMAGES_SHELF_H
#define IDEM_SERVER_IMAGES_SHELF_H

#include <pthread.h>
#include <sys/queue.h>

#include "base/error.h"
#include "base/view.h"

/* Stands for a tenant and an image's text. */
struct shelf_key {
    uint8_t bytes[32];
};

struct shelf {
    pthread_mutex_t lock;
    TAILQ_HEAD(shelved_list, shelved) entries; /* the last used first */
    size_t n_bytes;
};

static inline size_t image_bytes(const idem_image_info *info) {
    return (size_t)info->resized_width * (size_t)info->resized_height * 3;
}

struct shelf *shelf_open(void);        /* NULL if memory ran out */
void shelf_close(struct shelf *shelf); /* accepts NULL */
idem_status shelf_make_key(const char *tenant, struct view text, struct shelf_key *key, idem_error *err);
idem_image *shelf_find(struct shelf *shelf, const struct shelf_key *key); /* to be closed; or NULL */
void shelf_keep(struct shelf *shelf, const struct shelf_key *key, idem_image *image);

#endif
