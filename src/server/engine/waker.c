#include "server/engine/waker.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { RING_SIZE = 4096 };

/* A ring with one writer and one reader. */
struct waker {
    pthread_t thread;
    sem_t has_news, has_room;
    sem_t *ring[RING_SIZE]; /* NULL ends the thread */
    atomic_size_t n_given;
    size_t n_flushed;
};

static void *run_waker(void *argument) {
    struct waker *waker = argument;
    for (size_t n_posted = 0;;) {
        TEMP_FAILURE_RETRY(sem_wait(&waker->has_news));
        while (n_posted < waker->n_given) {
            sem_t *semaphore = waker->ring[n_posted++ % RING_SIZE];
            if (!semaphore) return NULL;
            sem_post(semaphore);
            sem_post(&waker->has_room);
        }
    }
}

idem_status waker_open(struct waker **out, idem_error *err) {
    struct waker *waker = *out = calloc(1, sizeof *waker);
    if (!waker) return FAIL_NO_MEMORY(err, "the server");
    sem_init(&waker->has_news, 0, 0);
    sem_init(&waker->has_room, 0, RING_SIZE);
    int code = pthread_create(&waker->thread, NULL, run_waker, waker);
    if (code == 0) return IDEM_OK;
    free(waker);
    *out = NULL;
    return FAIL(err, IDEM_ERR_MEMORY, "cannot start a thread: %s", strerror(code));
}

void waker_close(struct waker *waker) {
    if (!waker) return;
    waker_post(waker, NULL);
    waker_flush(waker);
    pthread_join(waker->thread, NULL);
    sem_destroy(&waker->has_news);
    sem_destroy(&waker->has_room);
    free(waker);
}

void waker_post(struct waker *waker, sem_t *semaphore) {
    if (sem_trywait(&waker->has_room) != 0) {
        waker_flush(waker);
        TEMP_FAILURE_RETRY(sem_wait(&waker->has_room));
    }
    waker->ring[waker->n_given % RING_SIZE] = semaphore;
    waker->n_given++;
}

void waker_flush(struct waker *waker) {
    if (waker->n_flushed == waker->n_given) return;
    waker->n_flushed = waker->n_given;
    sem_post(&waker->has_news);
}
