/* Posts semaphores for the engine's thread. Waking a thread is a system call, and a pass may have news for
 * hundreds of them; this way the device waits for one call. */
#ifndef IDEM_SERVER_ENGINE_WAKER_H
#define IDEM_SERVER_ENGINE_WAKER_H

#include <semaphore.h>

#include "base/error.h"

struct waker;

idem_status waker_open(struct waker **out, idem_error *err);
void waker_close(struct waker *waker); /* accepts NULL */

/* One thread may call these. Semaphores are posted in the order given, at the latest soon after a flush. */
void waker_post(struct waker *waker, sem_t *semaphore);
void waker_flush(struct waker *waker);

#endif
