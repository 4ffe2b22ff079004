/* One card with its driver, kernels and stream: memory, launches and the first failure. */
#ifndef IDEM_BACKEND_GPU_DEVICE_CARD_H
#define IDEM_BACKEND_GPU_DEVICE_CARD_H

#include "backend/gpu/device/driver.h"
#include "backend/gpu/device/kernels.h"
#include "backend/gpu/device/replay.h"
#include "formats/quant/types.h"

enum { MAX_NAME = 48 };

struct card {
    struct driver driver;
    int index, device;
    char id[16]; /* "cuda:0" */
    char name[96];
    char architecture[24]; /* "sm90", "gfx1100" */
    int major, minor;      /* NVIDIA's compute capability; 0 on AMD */
    int rdna;              /* the generation of a Radeon that idem knows: 2, 3 or 4. Otherwise 0 */
    int n_processors, shared_bytes;
    /* It is integrated, and takes its memory from what the host's programs use. Settled when it is entered.
     */
    bool shares_host_memory;
    bool rations_pinning; /* the system pins only a part of its memory, and does not say how much, as WSL2 */
    bool entered;
    void *context, *stream;
    enum tensor_type activation_type;
    bool uses_pdl;   /* only code compiled for sm_90 waits for the kernel before it */
    bool has_waited; /* the stream, for an event, since the last launch */
    /* Loaded when first launched. */
    struct {
        char name[MAX_NAME];
        void *handle;
        void *object; /* AMD: the code object, which the runtime may read until it is unloaded */
    } modules[N_KERNELS];
    int n_modules;
    void *functions[N_KERNELS]; /* NULL until a kernel is first used */
    struct recorder recorder;
    idem_error failure; /* the first; nothing runs after it */
};

struct launch {
    enum kernel kernel;
    int grid_x, grid_y; /* 0 for grid_y means 1 */
    int threads, shared_bytes;
    int cluster_size; /* blocks along x; 0 means no clusters */
};

/* Fills in what the card is. Call card_close whether or not it succeeds. */
idem_status card_open(struct card *card, enum vendor vendor, int index, idem_error *err);
/* Fails if this build has no kernels that the card and its driver can run. */
idem_status card_check_usable(const struct card *card, idem_error *err);
/* Makes its context, which takes time and some of its memory. */
idem_status card_enter(struct card *card, idem_error *err);
/* Enters the card and makes it ready for work. */
idem_status card_start(struct card *card, enum tensor_type activation_type, idem_error *err);
void card_close(struct card *card);

/* Makes the card this thread's own, and puts recorded launches in its stream. False after a failure. */
bool card_ready(struct card *card);
/* The same for a call that leaves the stream alone, so that recording goes on. */
bool card_current(struct card *card);
/* Records a driver call's failure, and returns whether it succeeded. */
bool card_ok(struct card *card, int code, const char *action);
/* Waits for the stream, and returns the first failure. */
idem_status card_sync(struct card *card, idem_error *err);
/* Before something is given back: makes the card current and waits for the stream, even after a failure. */
void card_settle(struct card *card);
/* Records the event after the work so far. */
void card_record(struct card *card, void *event);
/* Holds the work that follows in the stream until the event, as last recorded, is reached. */
void card_wait(struct card *card, void *event);

/* Of a card that has been entered. Both are 0 after a failure. */
void card_measure(struct card *card, size_t *free_bytes, size_t *total_bytes);
idem_status card_alloc(struct card *card, size_t n_bytes, void **device, idem_error *err);
void card_free(struct card *card, void *device);
/* The driver copies pageable memory before it returns, and pinned memory when the stream gets there. */
void card_upload(struct card *card, void *device, const void *host, size_t n_bytes);
void card_download(struct card *card, void *host, const void *device, size_t n_bytes);
/* Into pinned memory, it does not wait. */
void card_queue_download(struct card *card, void *host, const void *device, size_t n_bytes);
void card_fill(struct card *card, void *device, uint8_t byte, size_t n_bytes);
/* How many clusters of such a launch run at once; at least 1. NVIDIA only. */
int card_count_clusters(struct card *card, struct launch launch);
/* `argument` is the kernel's one struct, which should have no padding (replay.h). An empty grid does nothing.
 */
void card_launch(struct card *card, struct launch launch, const void *argument, size_t argument_bytes);
/* For replay.c: hands a launch to the driver. The card must be current. */
void card_dispatch(struct card *card, const struct dispatch *dispatch, const void *argument);

#endif
