/* The archives of libevent and libstdc++ call arc4random, which glibc has only from 2.36 on. With these two
 * in its place, what is built on Debian 12 also starts on Ubuntu 22.04, whose glibc is 2.35. */
#include <errno.h>
#include <stdint.h>
#include <sys/random.h>

/* Weak, since libbsd's archive has them too. */
__attribute__((weak)) void arc4random_buf(void *bytes, size_t n_bytes) {
    for (size_t n_done = 0; n_done < n_bytes;) {
        ssize_t n_new = getrandom((char *)bytes + n_done, n_bytes - n_done, 0);
        if (n_new < 0 && errno != EINTR) __builtin_abort(); /* as glibc's does: it has no way to fail */
        if (n_new > 0) n_done += (size_t)n_new;
    }
}

__attribute__((weak)) uint32_t arc4random(void) {
    uint32_t bits;
    arc4random_buf(&bits, sizeof bits);
    return bits;
}
