#include "emulator/cards.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "emulator/lanes.h"
#include "launch.h"

enum { MAX_CARDS = 8, MAX_SYMBOL = 64 };

static const size_t TOTAL_BYTES = (size_t)2 << 30;

struct allocation {
    struct allocation *next;
    struct emulated_card *card;
    void *memory;
    size_t n_bytes;
};

struct function {
    struct function *next;
    const struct module *module;
    const struct emulated_kernel *kernel;
    char symbol[MAX_SYMBOL];
    uint32_t most_threads, most_shared_bytes;
};

struct module {
    struct emulated_card *card;
    void *library;
    __typeof__(emulate_kernel) *emulate;
    struct function *functions;
};

struct event {
    struct emulated_card *card;
    double seconds; /* when it was recorded */
};

static struct {
    pthread_mutex_t mutex; /* also lets one kernel run at a time */
    struct emulated_card cards[MAX_CARDS];
    int n_cards;
    struct allocation *allocations;
} machine = {.mutex = PTHREAD_MUTEX_INITIALIZER};

static _Thread_local struct emulated_card *current;

EMULATOR_EXPORT const int idem_emulator = 1;

static void find_cards(const char *prefix) {
    const char *list = getenv("IDEM_EMULATE");
    for (const char *at = list ? list : "sm_86"; *at && machine.n_cards < MAX_CARDS; at += *at == ',') {
        int length = (int)strcspn(at, ",");
        if (strncmp(at, prefix, strlen(prefix)) == 0)
            snprintf(machine.cards[machine.n_cards++].architecture, sizeof machine.cards[0].architecture,
                     "%.*s", length, at);
        at += length;
    }
}

int cards_init(const char *prefix, unsigned flags) {
    pthread_mutex_lock(&machine.mutex);
    if (machine.n_cards == 0) find_cards(prefix);
    pthread_mutex_unlock(&machine.mutex);
    return flags ? INVALID_VALUE : machine.n_cards ? 0 : DRIVER_NO_DEVICE;
}

struct emulated_card *cards_at(int device) {
    return device >= 0 && device < machine.n_cards ? &machine.cards[device] : NULL;
}

struct emulated_card *cards_current(void) {
    return current;
}

int cards_use(struct emulated_card *card) {
    current = card;
    return card ? 0 : INVALID_DEVICE;
}

int cards_error_text(int code, const char **text) {
    switch (code) {
    case DRIVER_OUT_OF_MEMORY: *text = "out of memory"; break;
    case DRIVER_NO_DEVICE: *text = "IDEM_EMULATE names no such card"; break;
    case INVALID_DEVICE: *text = "invalid device"; break;
    case INVALID_IMAGE: *text = "the kernels are not for this card, or its emulator was not built"; break;
    case INVALID_HANDLE: *text = "the handle is not of the current card"; break;
    case NOT_FOUND: *text = "no such kernel"; break;
    default: *text = "invalid argument";
    }
    return 0;
}

int cards_device_count(int *count) {
    *count = machine.n_cards;
    return *count ? 0 : DRIVER_NO_DEVICE;
}

int cards_device_get(int *device, int index) {
    *device = index;
    return cards_at(index) ? 0 : INVALID_DEVICE;
}

int cards_device_name(char *name, int capacity, int device) {
    snprintf(name, (size_t)capacity, "emulated card %d", device);
    return cards_at(device) ? 0 : INVALID_DEVICE;
}

static int check_current(const void *card) { return card && card == current ? 0 : INVALID_HANDLE; }

/* ---- Memory ---- */

int cards_memory_info(size_t *free_bytes, size_t *total_bytes) {
    if (!current) return INVALID_DEVICE;
    pthread_mutex_lock(&machine.mutex);
    *free_bytes = TOTAL_BYTES - current->used_bytes;
    pthread_mutex_unlock(&machine.mutex);
    *total_bytes = TOTAL_BYTES;
    return 0;
}

int cards_alloc(void **device, size_t n_bytes) {
    if (!current) return INVALID_DEVICE;
    struct allocation *entry = malloc(sizeof *entry);
    pthread_mutex_lock(&machine.mutex);
    bool fits =
        entry && n_bytes <= TOTAL_BYTES - current->used_bytes && posix_memalign(device, 256, n_bytes) == 0;
    if (fits) {
        *entry = (struct allocation){machine.allocations, current, memset(*device, 0xFF, n_bytes), n_bytes};
        machine.allocations = entry;
        current->used_bytes += n_bytes;
    } else {
        free(entry);
    }
    pthread_mutex_unlock(&machine.mutex);
    return fits ? 0 : DRIVER_OUT_OF_MEMORY;
}

int cards_free(void *device) {
    pthread_mutex_lock(&machine.mutex);
    struct allocation **link = &machine.allocations;
    while (*link && (*link)->memory != device) link = &(*link)->next;
    struct allocation *entry = *link;
    if (!entry || entry->card != current) {
        fputs("emulator: memory that is not the card's is freed\n", stderr);
        abort();
    }
    *link = entry->next;
    current->used_bytes -= entry->n_bytes;
    pthread_mutex_unlock(&machine.mutex);
    free(entry->memory);
    free(entry);
    return 0;
}

int cards_host_alloc(void **host, size_t n_bytes, unsigned flags) {
    if (flags) return INVALID_VALUE;
    *host = malloc(n_bytes);
    return *host ? 0 : DRIVER_OUT_OF_MEMORY;
}

int cards_host_free(void *host) {
    free(host);
    return 0;
}

int cards_copy(void *to, const void *from, size_t n_bytes, void *stream) {
    memcpy(to, from, n_bytes);
    return check_current(stream);
}

int cards_fill(void *device, unsigned char byte, size_t n_bytes, void *stream) {
    memset(device, byte, n_bytes);
    return check_current(stream);
}

/* ---- Kernels ---- */

int cards_module_load(void **module, const char *kernels) {
    Dl_info self;
    if (!current || !dladdr(&machine, &self)) return INVALID_DEVICE;
    const char *slash = strrchr(self.dli_fname, '/');
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*s%s.so", slash ? (int)(slash + 1 - self.dli_fname) : 0, self.dli_fname,
             kernels);
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL); /* stays loaded, with its fibers */
    void *emulate = library ? dlsym(library, "emulate_kernel") : NULL;
    if (!emulate) return INVALID_IMAGE;
    struct module *loaded = *module = malloc(sizeof *loaded);
    if (!loaded) return DRIVER_OUT_OF_MEMORY;
    *loaded = (struct module){.card = current, .library = library};
    memcpy(&loaded->emulate, &emulate, sizeof emulate);
    return 0;
}

int cards_module_unload(void *module) {
    for (struct function *function = ((struct module *)module)->functions, *next; function; function = next) {
        next = function->next;
        free(function);
    }
    free(module);
    return 0;
}

int cards_module_function(void **function, void *module, const char *name) {
    struct module *owner = module;
    const struct emulated_kernel *kernel = dlsym(owner->library, name);
    if (!kernel) return NOT_FOUND;
    struct function *found = *function = malloc(sizeof *found);
    if (!found) return DRIVER_OUT_OF_MEMORY;
    *found = (struct function){.next = owner->functions, .module = owner, .kernel = kernel};
    snprintf(found->symbol, sizeof found->symbol, "%s", name);
    owner->functions = found;
    return 0;
}

static void log_launch(struct function *function, uint32_t n_threads, uint32_t shared_bytes) {
    if (n_threads <= function->most_threads && shared_bytes <= function->most_shared_bytes) return;
    function->most_threads = MAX(function->most_threads, n_threads);
    function->most_shared_bytes = MAX(function->most_shared_bytes, shared_bytes);
    const char *path = getenv("IDEM_EMULATE_LOG");
    FILE *log = path ? fopen(path, "a") : NULL;
    if (!log) return;
    fprintf(log, "%s %u %u\n", function->symbol, n_threads, shared_bytes);
    fclose(log);
}

int cards_launch(void *function, const uint32_t grid[3], const uint32_t block[3], uint32_t shared_bytes,
                 void *stream, void **arguments) {
    struct function *f = function;
    if (check_current(stream) || check_current(f->module->card)) return INVALID_HANDLE;
    if (!grid[0] || !grid[1] || grid[1] > 65535 || grid[2] != 1 || block[1] != 1 || block[2] != 1 ||
        !block[0] || block[0] % WAVE || block[0] > (uint32_t)f->kernel->max_threads)
        return INVALID_VALUE;
    pthread_mutex_lock(&machine.mutex);
    log_launch(f, block[0], shared_bytes);
    f->module->emulate(f->kernel, arguments[0], (int)grid[0], (int)grid[1], (int)block[0], shared_bytes);
    pthread_mutex_unlock(&machine.mutex);
    return 0;
}

/* ---- Streams, which hold nothing and are their cards, and events ---- */

int cards_stream_create(void **stream, unsigned flags) {
    *stream = current;
    return flags > STREAM_NON_BLOCKING ? INVALID_VALUE : check_current(*stream);
}

int cards_stream_sync(void *stream) { return check_current(stream); }

int cards_event_create(void **event, unsigned flags) {
    int code = cards_host_alloc(event, sizeof(struct event), flags);
    if (code == 0) *(struct event *)*event = (struct event){.card = current};
    return code;
}

int cards_event_record(void *event, void *stream) {
    struct event *recorded = event;
    recorded->seconds = clock_seconds();
    return recorded->card == stream ? check_current(stream) : INVALID_HANDLE;
}

int cards_event_sync(void *event) { return event ? 0 : INVALID_VALUE; }

int cards_event_elapsed(float *milliseconds, void *start, void *end) {
    const struct event *first = start, *last = end;
    *milliseconds = (float)(1e3 * (last->seconds - first->seconds));
    return first->card == last->card ? 0 : INVALID_HANDLE;
}
