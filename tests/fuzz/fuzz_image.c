/* Any bytes as an image file. What opens must have been measured alike. */
#include <stdlib.h>

#include "base/json/image_part.h"
#include "fuzz.h"
#include "image/image.h"

enum { MAX_DECODED_PIXELS = 1 << 18 }; /* larger ones only take longer */

bool fuzz_one(struct view input) {
    const struct image_limits limits = {2 * TOKEN_PIXELS, 9 * TOKEN_PIXELS};
    idem_image_info measured;
    idem_image *image;
    idem_error err;
    if (!fuzz_succeeded(image_measure(input, limits, &measured, &err), &err)) return false;
    REQUIRE(measured.n_tokens >= 1 && measured.n_tokens * TOKEN_PIXELS <= limits.max_pixels);
    if (measured.width * measured.height > MAX_DECODED_PIXELS) return false;
    if (!fuzz_succeeded(image_open(input, limits, &image, &err), &err)) return false;
    REQUIRE(image->info.width * image->info.height == measured.width * measured.height);
    REQUIRE(image_patches(image).count == 4 * image->info.n_tokens);
    idem_image_close(image);
    return true;
}

void fuzz_seeds(void) {
    static const char *const FILES[] = {
        /* PNG, turned */
        "iVBORw0KGgoAAAANSUhEUgAAAAUAAAADCAIAAADUVFKvAAAAGmVYSWZNTQAqAAAACAABARIAAwAAAAEABgAAAAAAANZnS2kA"
        "AAAaSURBVHicYzwhF8WABJgYGBgsHi2F8xnR5AF7RAREromgmQAAAABJRU5ErkJggg==",
        /* GIF with a transparent colour */
        "R0lGODlhBQADAIEAAMgeWgAA/wAAAAAAACH5BAEAAAAALAAAAAAFAAMAAAgLAAEIHBhgoEEAAQEAOw==",
        /* WebP, lossless and turned */
        "UklGRlYAAABXRUJQVlA4WAoAAAAIAAAABAAAAgAAVlA4TBUAAAAvBIAAAA8wHoP8rf/5Dx684yOi/1EARVhJRhoAAABNTQAq"
        "AAAACAABARIAAwAAAAEABgAAAAAAAA==",
        /* WebP */
        "UklGRkIAAABXRUJQVlA4IDYAAACwAQCdASoFAAMAAUAmJbA2wBL96o4AAP7wm/oQ2/yGXymSKiiKf/uHojekT/+zgf/7OB/E"
        "gAA=",
        /* JPEG, progressive and turned */
        "/9j/4AAQSkZJRgABAQAAAQABAAD/4QAiRXhpZgAATU0AKgAAAAgAAQESAAMAAAABAAYAAAAAAAD/2wBDAP//////////////"
        "////////////////////////////////////////////////////////////////////////2wBDAf//////////////////"
        "////////////////////////////////////////////////////////////////////wgARCAADAAUDASIAAhEBAxEB/8QA"
        "FQABAQAAAAAAAAAAAAAAAAAAAAH/xAAVAQEBAAAAAAAAAAAAAAAAAAAAAf/aAAwDAQACEAMQAAABgX//xAAUEAEAAAAAAAAA"
        "AAAAAAAAAAAA/9oACAEBAAEFAn//xAAUEQEAAAAAAAAAAAAAAAAAAAAA/9oACAEDAQE/AX//xAAUEQEAAAAAAAAAAAAAAAAA"
        "AAAA/9oACAECAQE/AX//xAAUEAEAAAAAAAAAAAAAAAAAAAAA/9oACAEBAAY/An//xAAUEAEAAAAAAAAAAAAAAAAAAAAA/9oA"
        "CAEBAAE/IX//2gAMAwEAAgADAAAAEPP/xAAUEQEAAAAAAAAAAAAAAAAAAAAA/9oACAEDAQE/EH//xAAUEQEAAAAAAAAAAAAA"
        "AAAAAAAA/9oACAECAQE/EH//xAAUEAEAAAAAAAAAAAAAAAAAAAAA/9oACAEBAAE/EH//2Q==",
    };
    for (size_t i = 0; i < COUNT_OF(FILES); i++) {
        uint8_t *bytes;
        size_t n_bytes;
        REQUIRE(base64_decode(view_of(FILES[i]), &bytes, &n_bytes, NULL) == IDEM_OK);
        fuzz_seed((struct view){(const char *)bytes, n_bytes});
        free(bytes);
    }
}
