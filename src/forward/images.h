/* The images of a sequence, as a pass meets them. */
#ifndef IDEM_FORWARD_IMAGES_H
#define IDEM_FORWARD_IMAGES_H

#include "image/image.h"

struct placed_image {
    idem_image *image;
    int first, end;    /* the positions of its tokens */
    const float *rows; /* host [its tokens][hidden_size]; needed only for a pass that reads some */
};

struct placed_images {
    struct placed_image *list; /* in order */
    int count;
};

#endif
