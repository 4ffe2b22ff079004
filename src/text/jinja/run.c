#include "text/jinja/run.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    CHUNK_BYTES = 32 << 10,
    BASE_STEPS = 32 << 20,
    STEPS_PER_INPUT_BYTE = 4,
    BASE_BYTES = 64 << 20,
    BYTES_PER_INPUT_BYTE = 16,
    BASE_TEXT_BYTES = 1 << 20,
    TEXT_BYTES_PER_INPUT_BYTE = 4
};

struct run_chunk {
    struct run_chunk *next;
    size_t n_used, capacity;
    uint64_t bytes[];
};

idem_status run_protect(struct run *run, void (*body)(struct run *run, void *user), void *user,
                        idem_error *err) {
    if (setjmp(run->escape)) {
        if (err) *err = run->error;
        return run->error.status;
    }
    run->depth = 0;
    run->line = 0;
    body(run, user);
    return IDEM_OK;
}

void run_free(struct run *run) {
    while (run->chunks) {
        struct run_chunk *next = run->chunks->next;
        free(run->chunks);
        run->chunks = next;
    }
    buffer_free(&run->scratch);
    json_decref(run->held);
}

void run_limit(struct run *run) {
    run->max_steps = run->n_steps + BASE_STEPS + STEPS_PER_INPUT_BYTE * run->n_bytes;
    run->max_bytes = BASE_BYTES + BYTES_PER_INPUT_BYTE * run->n_bytes;
    run->max_text_bytes = BASE_TEXT_BYTES + TEXT_BYTES_PER_INPUT_BYTE * run->n_bytes;
}

void run_fail(struct run *run, idem_status status, const char *format, ...) {
    char cause[800];
    va_list args;
    va_start(args, format);
    vsnprintf(cause, sizeof cause, format, args);
    va_end(args);
    if (run->line)
        error_set(&run->error, status, "line %d: %s", run->line, cause);
    else
        error_set(&run->error, status, "%s", cause);
    longjmp(run->escape, 1);
}

/* A large block gets a chunk of its own, behind the one that is being filled. */
static struct run_chunk *add_chunk(struct run *run, size_t n_bytes) {
    bool is_large = n_bytes > CHUNK_BYTES / 4;
    size_t capacity = is_large ? n_bytes : CHUNK_BYTES;
    struct run_chunk *chunk = malloc(sizeof *chunk + capacity);
    if (!chunk) run_fail(run, IDEM_ERR_MEMORY, "out of host memory");
    struct run_chunk **link = is_large && run->chunks ? &run->chunks->next : &run->chunks;
    *chunk = (struct run_chunk){.next = *link, .capacity = capacity};
    *link = chunk;
    return chunk;
}

void *run_alloc(struct run *run, size_t n_bytes) {
    n_bytes = ROUND_UP(n_bytes, sizeof(uint64_t));
    run->n_bytes += n_bytes;
    if (run->max_bytes && run->n_bytes > run->max_bytes)
        RUN_REFUSE(run, "it was stopped at its limit of %zu MiB of memory", run->max_bytes >> 20);
    struct run_chunk *chunk = run->chunks;
    if (!chunk || n_bytes > chunk->capacity - chunk->n_used) chunk = add_chunk(run, n_bytes);
    void *memory = (char *)chunk->bytes + chunk->n_used;
    chunk->n_used += n_bytes;
    return memory;
}

void *run_alloc_zeroed(struct run *run, size_t n_bytes) {
    return memset(run_alloc(run, n_bytes), 0, n_bytes);
}

void run_step(struct run *run, size_t n_steps) {
    run->n_steps += n_steps;
    if (run->max_steps && run->n_steps > run->max_steps)
        RUN_REFUSE(run, "it was stopped at its limit of %" PRIu64 " steps", run->max_steps);
}

void run_enter(struct run *run) {
    run_step(run, 1);
    if (++run->depth > RUN_MAX_DEPTH)
        RUN_REFUSE(run, "it was stopped at its limit of %d levels of nesting", RUN_MAX_DEPTH);
}
