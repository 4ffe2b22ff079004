/* Usage: image_patches MIN_PIXELS MAX_PIXELS <FILE
 * Writes an image's grid of patches as two int32, and then their bytes. */
#include <stdio.h>
#include <stdlib.h>

#include "base/buffer.h"
#include "image/image.h"

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    const struct image_limits limits = {(int)strtol(argv[1], NULL, 10), (int)strtol(argv[2], NULL, 10)};
    struct buffer file = {0};
    char piece[4096];
    while (!feof(stdin) && !ferror(stdin)) buffer_append(&file, piece, fread(piece, 1, sizeof piece, stdin));
    idem_image *image;
    idem_error err;
    idem_status status = image_open((struct view){file.data, file.size}, limits, &image, &err);
    buffer_free(&file);
    if (status != IDEM_OK) {
        fprintf(stderr, "%s\n", err.message);
        return 1;
    }
    fwrite(image->size, sizeof image->size, 1, stdout);
    fwrite(image->patches, PATCH_VALUES, (size_t)image_patches(image).count, stdout);
    idem_image_close(image);
    return 0;
}
