/* retarget STEM FIRST OTHER...
 * From STEM.FIRST.co, writes STEM.OTHER.co: the bytes that idem hands to the driver of that card. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "backend/gpu/device/radeon.h"

enum { MAX_BYTES = 64 << 20 };

static void need(bool ok, const char *subject, const char *problem) {
    if (ok) return;
    fprintf(stderr, "retarget: %s: %s\n", subject, problem);
    exit(1);
}

static FILE *open_object(const char *stem, const char *target, const char *mode) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s.%s.co", stem, target);
    FILE *file = fopen(path, mode);
    need(file, path, "cannot open it");
    return file;
}

int main(int argc, char **argv) {
    static uint8_t object[MAX_BYTES];
    need(argc >= 3, "usage", "retarget STEM FIRST OTHER...");
    FILE *file = open_object(argv[1], argv[2], "rb");
    size_t n_bytes = fread(object, 1, sizeof object, file);
    need(feof(file), argv[1], "cannot read all of it");
    fclose(file);
    for (int i = 3; i < argc; i++) {
        const struct radeon *target = radeon_named(argv[i]);
        need(target && radeon_retarget(object, n_bytes, target), argv[i],
             "unknown, or of another generation");
        file = open_object(argv[1], argv[i], "wb");
        need(fwrite(object, 1, n_bytes, file) == n_bytes && fclose(file) == 0, argv[1], "cannot write");
    }
    return 0;
}
