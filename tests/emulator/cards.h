/* The emulated cards behind the two stand-in drivers, cuda.c and hip.c, which only give these calls a
 * vendor's names. Work is queued (queues.h), and runs in the thread that waits for it. New device memory is
 * NaN and has its exact size, so that AddressSanitizer sees a kernel overstep it. As on real cards, a stream,
 * module or event belongs to the card that was current when it was made, and using it with another is an
 * error.
 *
 * IDEM_EMULATE lists the cards, as "sm_86,gfx1100,gfx1100"; the default is "sm_86". IDEM_EMULATE_MIB is the
 * memory of each, by default 2048.
 * With IDEM_EMULATE_CACHED_MIB the cards are integrated, and report that much less as free, as CUDA does for
 * the page cache. With IDEM_EMULATE_PIN_MIB they pin no more than that together, as under WSL2.
 * IDEM_EMULATE_LOG names a file that gets a line "SYMBOL THREADS SHARED_BYTES" whenever a kernel is launched
 * with more of either than before. IDEM_EMULATE_GRAPHS names one that gets the number of kernels of each
 * graph that is launched. */
#ifndef IDEM_TESTS_EMULATOR_CARDS_H
#define IDEM_TESTS_EMULATOR_CARDS_H

#include "backend/gpu/device/driver.h"

/* Both vendors give these the same numbers. */
enum {
    INVALID_VALUE = 1,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    NOT_READY = 600,
    NOT_SUPPORTED = 801
};

enum { N_PROCESSORS = 4 };

/* Exports `function`, which is declared below, under a driver's name for it. */
#define EXPORT_AS(name, function)                                                                            \
    __asm__(".pushsection .text\n.globl " #name "\n.type " #name ", @function\n" #name ": jmp " #function    \
            "\n.popsection")

struct emulated_card {
    char architecture[24]; /* as IDEM_EMULATE has it */
    size_t used_bytes;
};

/* Finds the cards whose names start with `prefix`. */
int cards_init(const char *prefix, unsigned flags);
struct emulated_card *cards_at(int device); /* NULL if there is none */
struct emulated_card *cards_current(void);  /* of this thread */
bool cards_are_integrated(void);
bool cards_ration_pinning(void);
int cards_use(struct emulated_card *card);
/* Its kernels are those of KERNELS.so, beside this library. */
int cards_module_load(void **module, const char *kernels);
int cards_launch(void *function, const uint32_t grid[3], const uint32_t block[3], uint32_t shared_bytes,
                 void *stream, void **arguments);

/* These have the signatures of struct driver's fields. */
int cards_error_text(int code, const char **text);
int cards_device_count(int *count);
int cards_device_get(int *device, int index);
int cards_device_name(char *name, int capacity, int device);
int cards_memory_info(size_t *free_bytes, size_t *total_bytes);
int cards_alloc(void **device, size_t n_bytes);
int cards_free(void *device);
int cards_host_alloc(void **host, size_t n_bytes, unsigned flags);
int cards_host_free(void *host);
int cards_host_register(void *host, size_t n_bytes, unsigned flags);
int cards_host_unregister(void *host);
int cards_host_address(void **device, void *host, unsigned flags);
int cards_upload(void *device, const void *host, size_t n_bytes, void *stream);
int cards_download(void *host, const void *device, size_t n_bytes, void *stream);
int cards_copy(void *to, const void *from, size_t n_bytes, void *stream);
int cards_fill(void *device, unsigned char byte, size_t n_bytes, void *stream);
int cards_module_unload(void *module);
int cards_module_function(void **function, void *module, const char *name);
int cards_stream_create(void **stream, unsigned flags);
int cards_stream_sync(void *stream);
int cards_stream_wait(void *stream, void *event, unsigned flags);
int cards_stream_destroy(void *stream);
int cards_capture_begin(void *stream, int mode);
int cards_capture_end(void *stream, void **graph);
int cards_graph_instantiate(void **instance, void *graph, unsigned long long flags);
int cards_graph_destroy(void *graph); /* or an instance */
int cards_graph_launch(void *instance, void *stream);
int cards_event_create(void **event, unsigned flags);
int cards_event_record(void *event, void *stream);
int cards_event_sync(void *event);
int cards_event_elapsed(float *milliseconds, void *start, void *end);
int cards_event_destroy(void *event);

#endif
