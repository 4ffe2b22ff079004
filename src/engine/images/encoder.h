/* Gives the running jobs the rows of their images, which it keeps in host memory for a while. The tower
 * works between passes, one image at a time, and about as long as a prompt may hold up a reply. */
#ifndef IDEM_ENGINE_IMAGES_ENCODER_H
#define IDEM_ENGINE_IMAGES_ENCODER_H

#include "engine/scheduler.h"

struct encoded;
TAILQ_HEAD(encoded_list, encoded);

struct encoder {
    const struct rank *rank; /* that has the tower; NULL without one */
    double step_work;        /* multiplications */
    bool caches;
    struct encoded_list entries; /* the last used first */
    size_t n_bytes, n_entries;
    uint64_t n_steps, n_encoded;
    uint8_t *flags; /* pinned: of saturation */

    /* The image in the tower, if there is one. */
    struct encoded *current;
    int next_step;
};

/* Close it after a failure too. It must not move once open. */
idem_status encoder_open(struct encoder *encoder, const struct pipeline *pipeline,
                         const struct engine_limits *limits, idem_error *err);
void encoder_close(struct encoder *encoder);

/* Between scheduler_admit and scheduler_pack. Sets the rows of the images that the next pass could reach, to
 * NULL if they are not ready, and says whether the tower has worked. A job may fail, and is then removed. It
 * fails only if the device does. */
idem_status encoder_step(struct encoder *encoder, struct scheduler *scheduler, bool *has_worked,
                         idem_error *err);

#endif
