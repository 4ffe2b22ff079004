#include "backend/gpu/device/card.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "backend/gpu/device/images.h"
#include "backend/gpu/device/radeon.h"
#include "base/host_memory.h"

/* What a card that shares the host's memory leaves to the system: this share of what is free, up to a size.
 */
enum { SYSTEM_SHARE = 8 };
static const size_t MAX_SYSTEM_BYTES = (size_t)4 << 30;

bool card_ok(struct card *card, int code, const char *action) {
    if (code != 0 && card->failure.status == IDEM_OK)
        error_set(&card->failure, code == DRIVER_OUT_OF_MEMORY ? IDEM_ERR_MEMORY : IDEM_ERR_DEVICE,
                  "%s: %s: %s", card->id, action, driver_error(&card->driver, code));
    return code == 0;
}

static int use(struct card *card) {
    const struct driver *d = &card->driver;
    return d->vendor == VENDOR_AMD ? d->device_use(card->device) : d->context_use(card->context);
}

bool card_current(struct card *card) {
    return card->failure.status == IDEM_OK && card_ok(card, use(card), "entering its context");
}

bool card_ready(struct card *card) {
    if (card_current(card)) replay_flush(card);
    return card->failure.status == IDEM_OK;
}

static const char ASKING[] = "asking what it is";

static int attribute(struct card *card, int which) {
    int value = 0;
    card_ok(card, card->driver.device_attribute(&value, which, card->device), ASKING);
    return value;
}

static void identify_nvidia(struct card *card) {
    card->major = attribute(card, DEVICE_MAJOR);
    card->minor = attribute(card, DEVICE_MINOR);
    card->n_processors = attribute(card, DEVICE_PROCESSORS);
    card->shared_bytes = attribute(card, DEVICE_SHARED_BYTES);
    card->shares_host_memory = attribute(card, DEVICE_INTEGRATED);
    card->rations_pinning = !attribute(card, DEVICE_CONCURRENT_MANAGED);
    snprintf(card->architecture, sizeof card->architecture, "sm%d%d", card->major % 100, card->minor % 10);
}

static void identify_amd(struct card *card) {
    struct hip_properties properties = {0};
    card_ok(card, card->driver.device_properties(&properties, card->device), ASKING);
    const char *name = properties.architecture;
    snprintf(card->architecture, sizeof card->architecture, "%.*s", (int)strcspn(name, ":"), name);
    const struct radeon *radeon = radeon_named(card->architecture);
    card->rdna = radeon ? radeon->rdna : 0;
    card->n_processors = attribute(card, HIP_DEVICE_PROCESSORS);
    card->shared_bytes = attribute(card, HIP_DEVICE_SHARED_BYTES);
    card->shares_host_memory = attribute(card, HIP_DEVICE_INTEGRATED);
    card->rations_pinning = access("/dev/dxg", F_OK) == 0; /* WSL2's way to its cards */
}

idem_status card_open(struct card *card, enum vendor vendor, int index, idem_error *err) {
    *card = (struct card){.index = index};
    snprintf(card->id, sizeof card->id, "%s:%d", VENDOR_NAMES[vendor].device, index);
    const struct driver *d = &card->driver;
    TRY(driver_load(&card->driver, vendor, err));
    int count = 0;
    if (card_ok(card, d->device_count(&count), "counting the cards") && index >= count)
        return FAIL(err, IDEM_ERR_DEVICE, "there is no %s: this machine has %d %s card%s", card->id, count,
                    VENDOR_NAMES[vendor].maker, count == 1 ? "" : "s");
    if (card_ok(card, d->device_get(&card->device, index), ASKING)) {
        card_ok(card, d->device_name(card->name, sizeof card->name - 1, card->device), ASKING);
        if (vendor == VENDOR_AMD)
            identify_amd(card);
        else
            identify_nvidia(card);
    }
    return error_pass_on(&card->failure, err);
}

static idem_status check_amd(const struct card *card, idem_error *err) {
    if (!card->rdna)
        return FAIL(err, IDEM_ERR_DEVICE, "%s (%s) is %s, and idem has kernels only for " RADEON_NAMES,
                    card->id, card->name, card->architecture);
    if (!card->driver.is_emulator && !image_find(card->rdna, NULL))
        return FAIL(
            err, IDEM_ERR_DEVICE,
            "%s (%s): this build has no kernels for %s; build again with clang-19 and lld-19 on the PATH",
            card->id, card->name, card->architecture);
    return IDEM_OK;
}

idem_status card_check_usable(const struct card *card, idem_error *err) {
    if (card->driver.vendor == VENDOR_AMD) return check_amd(card, err);
    if (card->major < 8)
        return FAIL(err, IDEM_ERR_DEVICE, "%s (%s) is sm_%d%d, and idem needs sm_80 (Ampere) or later",
                    card->id, card->name, card->major, card->minor);
    if (card->driver.is_emulator) return IDEM_OK;
    if (!cuda_image_version())
        return FAIL(err, IDEM_ERR_DEVICE,
                    "%s (%s): this build has no NVIDIA kernels; build again with nvcc on the PATH", card->id,
                    card->name);
    int version = 0, needed = cuda_image_version();
    /* Machine code runs on any driver of its major version, but PTX needs one as new as nvcc. */
    if (cuda_image_is_native(card->major)) needed = needed / 1000 * 1000;
    if (card->driver.version(&version) == 0 && version < needed)
        return FAIL(err, IDEM_ERR_DEVICE,
                    "%s (%s): the driver is for CUDA %d.%d and this build needs %d.%d; update the driver, "
                    "or build with an older nvcc",
                    card->id, card->name, version / 1000, version % 1000 / 10, needed / 1000,
                    needed % 1000 / 10);
    return IDEM_OK;
}

idem_status card_enter(struct card *card, idem_error *err) {
    const struct driver *d = &card->driver;
    card->entered = d->vendor == VENDOR_AMD ||
                    card_ok(card, d->context_retain(&card->context, card->device), "making a context");
    size_t free_bytes, total_bytes;
    card_measure(card, &free_bytes, &total_bytes);
    /* An APU with more memory than the host has had it set aside by the firmware. */
    if (d->vendor == VENDOR_AMD && total_bytes > host_total_bytes()) card->shares_host_memory = false;
    return error_pass_on(&card->failure, err);
}

idem_status card_start(struct card *card, enum tensor_type activation_type, idem_error *err) {
    card->activation_type = activation_type;
    TRY(card_enter(card, err));
    card_ok(card, card->driver.stream_create(&card->stream, STREAM_NON_BLOCKING), "making a stream");
    return error_pass_on(&card->failure, err);
}

void card_close(struct card *card) {
    const struct driver *d = &card->driver;
    if (!card->entered) return;
    use(card);
    if (card->stream) {
        d->stream_sync(card->stream);
        replay_close(card);
        d->stream_destroy(card->stream);
    }
    for (int i = 0; i < card->n_modules; i++) {
        d->module_unload(card->modules[i].handle);
        free(card->modules[i].object);
    }
    if (d->vendor == VENDOR_NVIDIA) d->context_release(card->device);
    card->entered = false;
}

idem_status card_sync(struct card *card, idem_error *err) {
    if (card_ready(card)) card_ok(card, card->driver.stream_sync(card->stream), "running its kernels");
    return error_pass_on(&card->failure, err);
}

void card_record(struct card *card, void *event) {
    if (card_ready(card)) card_ok(card, card->driver.event_record(event, card->stream), "recording an event");
}

void card_wait(struct card *card, void *event) {
    if (card_ready(card)) card_ok(card, card->driver.stream_wait(card->stream, event, 0), "awaiting a copy");
    card->has_waited = true;
}

void card_measure(struct card *card, size_t *free_bytes, size_t *total_bytes) {
    *free_bytes = *total_bytes = 0;
    if (!card_ready(card)) return;
    card_ok(card, card->driver.memory_info(free_bytes, total_bytes), "measuring its memory");
    if (!card->shares_host_memory) return;
    size_t host_bytes = host_available_bytes();
    host_bytes -= MIN(host_bytes / SYSTEM_SHARE, MAX_SYSTEM_BYTES);
    /* CUDA counts the page cache as used, though it gives way. HIP's figure is a limit of its own. */
    *free_bytes = MIN(card->driver.vendor == VENDOR_NVIDIA ? *total_bytes : *free_bytes, host_bytes);
}

idem_status card_alloc(struct card *card, size_t n_bytes, void **device, idem_error *err) {
    *device = NULL;
    if (!card_ready(card)) return error_pass_on(&card->failure, err);
    int code = card->driver.alloc(device, MAX(n_bytes, 1));
    if (code == 0) return IDEM_OK;
    *device = NULL;
    if (code == DRIVER_OUT_OF_MEMORY) {
        size_t free_bytes = 0, total_bytes = 0;
        card->driver.memory_info(&free_bytes, &total_bytes);
        return FAIL(err, IDEM_ERR_MEMORY, "%s is out of memory: %zu MiB more are needed, %zu of %zu are free",
                    card->id, CEIL_DIV(n_bytes, 1 << 20), free_bytes >> 20, total_bytes >> 20);
    }
    card_ok(card, code, "taking memory");
    return error_pass_on(&card->failure, err);
}

void card_settle(struct card *card) {
    use(card);
    replay_flush(card);
    card->driver.stream_sync(card->stream);
}

void card_free(struct card *card, void *device) {
    if (!device) return;
    card_settle(card);
    card->driver.free(device);
}

void card_upload(struct card *card, void *device, const void *host, size_t n_bytes) {
    if (n_bytes && card_ready(card))
        card_ok(card, card->driver.upload(device, host, n_bytes, card->stream), "copying to it");
}

void card_queue_download(struct card *card, void *host, const void *device, size_t n_bytes) {
    if (n_bytes && card_ready(card))
        card_ok(card, card->driver.download(host, device, n_bytes, card->stream), "copying from it");
}

void card_download(struct card *card, void *host, const void *device, size_t n_bytes) {
    card_queue_download(card, host, device, n_bytes);
    card_sync(card, NULL);
}

void card_fill(struct card *card, void *device, uint8_t byte, size_t n_bytes) {
    if (n_bytes && card_ready(card))
        card_ok(card, card->driver.fill(device, byte, n_bytes, card->stream), "filling memory");
}

/* A copy of the generation's code object that names this card, or NULL after a failure. */
static void *make_object(struct card *card, const struct image *image) {
    size_t n_bytes = (size_t)(image->end - image->start);
    void *object = malloc(n_bytes);
    if (!object) {
        error_set(&card->failure, IDEM_ERR_MEMORY, "out of memory for the kernels %s", image->module);
        return NULL;
    }
    if (radeon_retarget(memcpy(object, image->start, n_bytes), n_bytes, radeon_named(card->architecture)))
        return object;
    error_set(&card->failure, IDEM_ERR_DEVICE, "the kernels %s are not for %s", image->module,
              card->architecture);
    free(object);
    return NULL;
}

static void *find_module(struct card *card, const char *name) {
    for (int i = 0; i < card->n_modules; i++)
        if (strcmp(card->modules[i].name, name) == 0) return card->modules[i].handle;
    assert(card->n_modules < N_KERNELS);
    void **handle = &card->modules[card->n_modules].handle;
    const struct image *image = image_find(card->rdna, name); /* the emulator needs none */
    const void *code = image ? image->start : NULL;
    void *object = NULL;
    if (image && card->rdna) {
        code = object = make_object(card, image);
        if (!object) return NULL;
    }
    if (!card_ok(card, card->driver.module_load(handle, code), "loading the kernels")) {
        free(object);
        return NULL;
    }
    card->modules[card->n_modules].object = object;
    memcpy(card->modules[card->n_modules++].name, name, MAX_NAME);
    return *handle;
}

static void *find_kernel(struct card *card, enum kernel kernel) {
    if (card->functions[kernel]) return card->functions[kernel];
    const char *type = card->activation_type == TYPE_F16 ? "f16" : "bf16", *name = KERNEL_INFO[kernel].name;
    char file[MAX_NAME] = "", symbol[MAX_NAME];
    snprintf(file, sizeof file, "%s_%s", KERNEL_INFO[kernel].file, type);
    snprintf(symbol, sizeof symbol, "%s_%s", name, type);
    void *module = find_module(card, file), *function = NULL;
    if (!module || !card_ok(card, card->driver.module_function(&function, module, symbol), name)) return NULL;
    if (card->driver.vendor == VENDOR_NVIDIA &&
        !card_ok(card, card->driver.function_set(function, FUNCTION_SHARED_BYTES, card->shared_bytes), name))
        return NULL;
    card->functions[kernel] = function;
    return function;
}

static int launch_nvidia(struct card *card, const struct dispatch *dispatch, void **arguments) {
    struct launch_attribute attributes[2];
    struct launch_config config = {
        .grid = {(uint32_t)dispatch->grid_x, (uint32_t)dispatch->grid_y, 1},
        .block = {(uint32_t)dispatch->threads, 1, 1},
        .shared_bytes = (uint32_t)dispatch->shared_bytes,
        .stream = card->stream,
        .attributes = attributes,
    };
    if (dispatch->uses_pdl)
        attributes[config.n_attributes++] = (struct launch_attribute){.id = LAUNCH_PDL, .value = {1}};
    if (dispatch->cluster_size)
        attributes[config.n_attributes++] = (struct launch_attribute){
            .id = LAUNCH_CLUSTER_SIZE, .value = {(uint32_t)dispatch->cluster_size, 1, 1}};
    return card->driver.launch(&config, dispatch->function, arguments, NULL);
}

int card_count_clusters(struct card *card, struct launch launch) {
    struct launch_attribute cluster = {.id = LAUNCH_CLUSTER_SIZE,
                                       .value = {(uint32_t)launch.cluster_size, 1, 1}};
    struct launch_config config = {.grid = {(uint32_t)launch.cluster_size, 1, 1},
                                   .block = {(uint32_t)launch.threads, 1, 1},
                                   .shared_bytes = (uint32_t)launch.shared_bytes,
                                   .attributes = &cluster,
                                   .n_attributes = 1};
    void *function = card_current(card) ? find_kernel(card, launch.kernel) : NULL;
    int count = 0;
    if (function)
        card_ok(card, card->driver.count_clusters(&count, function, &config),
                KERNEL_INFO[launch.kernel].name);
    return MAX(count, 1);
}

static int launch_amd(struct card *card, const struct dispatch *dispatch, void **arguments) {
    return card->driver.launch_plain(dispatch->function, (unsigned)dispatch->grid_x,
                                     (unsigned)dispatch->grid_y, 1, (unsigned)dispatch->threads, 1, 1,
                                     (unsigned)dispatch->shared_bytes, card->stream, arguments, NULL);
}

void card_dispatch(struct card *card, const struct dispatch *dispatch, const void *argument) {
    void *arguments[] = {(void *)argument};
    int code = card->driver.vendor == VENDOR_AMD ? launch_amd(card, dispatch, arguments)
                                                 : launch_nvidia(card, dispatch, arguments);
    card_ok(card, code, dispatch->name);
}

void card_launch(struct card *card, struct launch launch, const void *argument, size_t argument_bytes) {
    assert(argument_bytes == KERNEL_INFO[launch.kernel].argument_bytes);
    if (launch.grid_x == 0 || !(card->recorder.is_on ? card_current(card) : card_ready(card))) return;
    struct dispatch dispatch = {
        .function = find_kernel(card, launch.kernel),
        .name = KERNEL_INFO[launch.kernel].name,
        .grid_x = launch.grid_x,
        .grid_y = MAX(launch.grid_y, 1),
        .threads = launch.threads,
        .shared_bytes = launch.shared_bytes,
        .cluster_size = launch.cluster_size,
        /* A kernel that starts early may read weights at once, so none may overtake a wait for their copy. */
        .uses_pdl = card->uses_pdl && !card->has_waited,
        .argument_bytes = argument_bytes,
    };
    card->has_waited = false;
    if (!dispatch.function) return;
    if (card->recorder.is_on)
        replay_record(card, &dispatch, argument);
    else
        card_dispatch(card, &dispatch, argument);
}
