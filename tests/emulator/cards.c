#include "emulator/cards.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "args/batch.h"
#include "emulator/queues.h"

enum { MAX_CARDS = 8, MAX_SYMBOL = 64, DEFAULT_MIB = 2048 };

struct allocation {
    struct allocation *next;
    struct emulated_card *card;
    void *memory;
    size_t n_bytes;
    enum place { ON_CARD, PINNED, REGISTERED, MAPPED } place;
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

static struct {
    pthread_mutex_t mutex;
    struct emulated_card cards[MAX_CARDS];
    int n_cards;
    size_t card_bytes, cached_bytes, pinned_bytes, max_pinned_bytes;
    struct allocation *allocations;
} machine = {.mutex = PTHREAD_MUTEX_INITIALIZER};

static _Thread_local struct emulated_card *current;

EMULATOR_EXPORT const int idem_emulator = 1;

static size_t bytes_from(const char *variable, size_t fallback) {
    const char *mib = getenv(variable);
    return mib ? (size_t)strtoul(mib, NULL, 10) << 20 : fallback;
}

bool cards_are_integrated(void) { return getenv("IDEM_EMULATE_CACHED_MIB"); }
bool cards_ration_pinning(void) { return getenv("IDEM_EMULATE_PIN_MIB"); }

static void find_cards(const char *prefix) {
    const char *list = getenv("IDEM_EMULATE");
    machine.card_bytes = bytes_from("IDEM_EMULATE_MIB", (size_t)DEFAULT_MIB << 20);
    machine.cached_bytes = bytes_from("IDEM_EMULATE_CACHED_MIB", 0);
    machine.max_pinned_bytes = bytes_from("IDEM_EMULATE_PIN_MIB", SIZE_MAX);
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
    case NOT_READY: *text = "the event has not been reached"; break;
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

/* ---- Memory ---- */

int cards_memory_info(size_t *free_bytes, size_t *total_bytes) {
    if (!current) return INVALID_DEVICE;
    pthread_mutex_lock(&machine.mutex);
    *free_bytes = machine.card_bytes - current->used_bytes;
    pthread_mutex_unlock(&machine.mutex);
    *free_bytes -= MIN(*free_bytes, machine.cached_bytes);
    *total_bytes = machine.card_bytes;
    return 0;
}

static _Noreturn void misuse(const char *what) {
    fprintf(stderr, "emulator: %s\n", what);
    abort();
}

static int remember(void *memory, size_t n_bytes, enum place place) {
    struct allocation *entry = malloc(sizeof *entry);
    pthread_mutex_lock(&machine.mutex);
    size_t *used = place == ON_CARD ? &current->used_bytes : &machine.pinned_bytes;
    bool fits =
        entry && n_bytes <= (place == ON_CARD ? machine.card_bytes : machine.max_pinned_bytes) - *used;
    if (fits) {
        *entry = (struct allocation){machine.allocations, current, memory, n_bytes, place};
        machine.allocations = entry;
        *used += n_bytes;
    } else {
        free(entry);
    }
    pthread_mutex_unlock(&machine.mutex);
    return fits ? 0 : DRIVER_OUT_OF_MEMORY;
}

static struct allocation forget(const void *memory) {
    pthread_mutex_lock(&machine.mutex);
    struct allocation **link = &machine.allocations;
    while (*link && (*link)->memory != memory) link = &(*link)->next;
    struct allocation *entry = *link;
    if (!entry) misuse("memory that the driver does not know is given back");
    struct allocation found = *entry;
    *link = entry->next;
    size_t *used = entry->place == ON_CARD ? &entry->card->used_bytes : &machine.pinned_bytes;
    *used -= entry->n_bytes;
    pthread_mutex_unlock(&machine.mutex);
    free(entry);
    return found;
}

/* An allocation that the range touches, or one without memory. */
static struct allocation find(const void *memory, size_t n_bytes) {
    struct allocation found = {0};
    uintptr_t start = (uintptr_t)memory;
    pthread_mutex_lock(&machine.mutex);
    for (const struct allocation *entry = machine.allocations; entry; entry = entry->next)
        if (start < (uintptr_t)entry->memory + entry->n_bytes && (uintptr_t)entry->memory < start + n_bytes)
            found = *entry;
    pthread_mutex_unlock(&machine.mutex);
    return found;
}

static bool covers(struct allocation entry, const void *memory, size_t n_bytes) {
    uintptr_t offset = (uintptr_t)memory - (uintptr_t)entry.memory;
    return entry.memory && offset <= entry.n_bytes && n_bytes <= entry.n_bytes - offset;
}

static int take(void **memory, size_t n_bytes, enum place place) {
    if (!current) return INVALID_DEVICE;
    if (posix_memalign(memory, 256, n_bytes) != 0) return DRIVER_OUT_OF_MEMORY;
    int code = remember(*memory, n_bytes, place);
    if (code != 0)
        free(*memory);
    else if (place == ON_CARD)
        memset(*memory, 0xFF, n_bytes);
    return code;
}

int cards_alloc(void **device, size_t n_bytes) { return take(device, n_bytes, ON_CARD); }

int cards_free(void *device) {
    struct allocation entry = forget(device);
    if (entry.place != ON_CARD || entry.card != current) misuse("memory that is not the card's is freed");
    queues_drain(current);
    free(device);
    return 0;
}

int cards_host_alloc(void **host, size_t n_bytes, unsigned flags) {
    return flags > (HOST_PORTABLE | HOST_MAPPED) ? INVALID_VALUE : take(host, n_bytes, PINNED);
}

int cards_host_free(void *host) {
    struct allocation entry = forget(host);
    if (entry.place != PINNED) misuse("memory that the driver did not pin is freed");
    queues_drain(entry.card);
    free(host);
    return 0;
}

int cards_host_register(void *host, size_t n_bytes, unsigned flags) {
    if (!current) return INVALID_DEVICE;
    if (!host || !n_bytes || flags > (HOST_PORTABLE | HOST_MAPPED) || find(host, n_bytes).memory)
        return INVALID_VALUE;
    return remember(host, n_bytes, flags & HOST_MAPPED ? MAPPED : REGISTERED);
}

int cards_host_unregister(void *host) {
    struct allocation entry = forget(host);
    if (entry.place < REGISTERED) misuse("memory that was not registered is unregistered");
    queues_drain(entry.card);
    return 0;
}

int cards_host_address(void **device, void *host, unsigned flags) {
    *device = host;
    return flags == 0 && find(host, 1).place == MAPPED ? 0 : INVALID_VALUE;
}

/* The host's side of a transfer lies within one pinned range, or outside all of them. */
static bool is_transfer(const void *device, const void *host, size_t n_bytes, bool *is_pinned) {
    struct allocation on_card = find(device, n_bytes), on_host = find(host, n_bytes);
    *is_pinned = on_host.memory != NULL;
    return covers(on_card, device, n_bytes) &&
           (!*is_pinned || (on_host.place != ON_CARD && covers(on_host, host, n_bytes)));
}

int cards_upload(void *device, const void *host, size_t n_bytes, void *stream) {
    bool is_pinned;
    if (!is_transfer(device, host, n_bytes, &is_pinned)) return INVALID_VALUE;
    return queue_upload(stream, device, host, n_bytes, is_pinned);
}

/* Into pageable memory it returns only when it is done. */
int cards_download(void *host, const void *device, size_t n_bytes, void *stream) {
    bool is_pinned;
    if (!is_transfer(device, host, n_bytes, &is_pinned)) return INVALID_VALUE;
    int code = queue_copy(stream, host, device, n_bytes);
    return code != 0 || is_pinned ? code : cards_stream_sync(stream);
}

int cards_copy(void *to, const void *from, size_t n_bytes, void *stream) {
    return queue_copy(stream, to, from, n_bytes);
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
    queues_drain(((struct module *)module)->card);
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
    if (f->module->card != current) return INVALID_HANDLE;
    if (!grid[0] || !grid[1] || grid[1] > 65535 || grid[2] != 1 || block[1] != 1 || block[2] != 1 ||
        !block[0] || block[0] % WAVE || block[0] > (uint32_t)f->kernel->max_threads)
        return INVALID_VALUE;
    pthread_mutex_lock(&machine.mutex);
    log_launch(f, block[0], shared_bytes);
    pthread_mutex_unlock(&machine.mutex);
    struct kernel_call call = {f->module->emulate, f->kernel,     (int)grid[0],
                               (int)grid[1],       (int)block[0], shared_bytes};
    return queue_kernel(stream, call, arguments[0]);
}
