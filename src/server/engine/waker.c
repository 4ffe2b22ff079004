#include "server/engine/waker.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Pointers go through a pipe. A write of up to PIPE_BUF bytes is never split, so neither is a pointer. */
enum { BATCH = PIPE_BUF / sizeof(sem_t *) };

struct waker {
    int ends[2]; /* of the pipe */
    pthread_t thread;
    sem_t *pending[BATCH];
    size_t n_pending;
};

static void *run_waker(void *argument) {
    const struct waker *waker = argument;
    sem_t *batch[BATCH];
    for (ssize_t n_bytes;
         (n_bytes = TEMP_FAILURE_RETRY(read(waker->ends[0], (void *)batch, sizeof batch))) > 0;)
        for (size_t i = 0; i < (size_t)n_bytes / sizeof(sem_t *); i++) sem_post(batch[i]);
    return NULL;
}

static idem_status start(struct waker *waker, idem_error *err) {
    if (pipe2(waker->ends, O_CLOEXEC) != 0)
        return FAIL(err, IDEM_ERR_IO, "cannot open a pipe: %s", strerror(errno));
    int code = pthread_create(&waker->thread, NULL, run_waker, waker);
    if (code == 0) return IDEM_OK;
    close(waker->ends[0]);
    close(waker->ends[1]);
    return FAIL(err, IDEM_ERR_MEMORY, "cannot start a thread: %s", strerror(code));
}

idem_status waker_open(struct waker **out, idem_error *err) {
    *out = calloc(1, sizeof **out);
    if (!*out) return FAIL_NO_MEMORY(err, "the server");
    idem_status status = start(*out, err);
    if (status != IDEM_OK) {
        free(*out);
        *out = NULL;
    }
    return status;
}

void waker_close(struct waker *waker) {
    if (!waker) return;
    close(waker->ends[1]);
    pthread_join(waker->thread, NULL);
    close(waker->ends[0]);
    free(waker);
}

void waker_post(struct waker *waker, sem_t *semaphore) {
    if (waker->n_pending == BATCH) waker_flush(waker);
    waker->pending[waker->n_pending++] = semaphore;
}

/* With its reader alive, only a signal or a lack of memory in the kernel makes a write to a pipe fail. */
void waker_flush(struct waker *waker) {
    if (waker->n_pending == 0) return;
    while (write(waker->ends[1], (const void *)waker->pending, waker->n_pending * sizeof(sem_t *)) < 0)
        continue;
    waker->n_pending = 0;
}
