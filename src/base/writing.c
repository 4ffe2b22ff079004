#include "base/writing.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

bool make_parent_folders(char *path) {
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(path, 0777) != 0 && errno != EEXIST) return false;
        *slash = '/';
    }
    return true;
}

bool write_whole(int fd, const void *bytes, size_t n_bytes) {
    for (size_t n_done = 0; n_done < n_bytes;) {
        ssize_t n_written = write(fd, (const uint8_t *)bytes + n_done, n_bytes - n_done);
        if (n_written < 0 && errno != EINTR) return false;
        if (n_written > 0) n_done += (size_t)n_written;
    }
    return true;
}
