/* Fibers and their scheduling (see lanes.h). x86-64 only. */
#include "emulator/lanes.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#endif

enum { LANES = 32, MAX_THREADS = 1024, STACK_BYTES = 128 << 10, MAX_COPIES = 256 };

struct fiber {
    void *stack_pointer;
    const void *stack;
    size_t stack_bytes;
    /* Copies on their way, oldest first, as a ring. */
    struct {
        void *to;
        const void *from;
        unsigned group;
    } copies[MAX_COPIES];
    unsigned n_landed, n_issued, n_groups;
};

struct emulated_place emulated;

static struct {
    struct fiber scheduler, lanes[MAX_THREADS];
    const struct emulated_kernel *kernel;
    const void *arguments;
    size_t shared_bytes;
    enum lane_exchange waiting_at;
} run;

_Noreturn void emulator_fault(const char *what) {
    fprintf(stderr, "emulator: block (%d, %d), thread %d: %s\n", emulated.block_x, emulated.block_y,
            emulated.thread, what);
    abort();
}

/* Saves the registers that a call preserves, and goes on where another stack left off. */
void switch_stack(void **save, void *resume);
__asm__(".pushsection .text\n.hidden switch_stack\n.globl switch_stack\nswitch_stack:\n"
        "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
        "mov %rsp, (%rdi); mov %rsi, %rsp\n"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n.popsection");
enum { SAVED_REGISTERS = 6 };

static void switch_fiber(struct fiber *from, struct fiber *to) {
#ifdef __SANITIZE_ADDRESS__
    void *fake_stack;
    __sanitizer_start_switch_fiber(&fake_stack, to->stack, to->stack_bytes);
    switch_stack(&from->stack_pointer, to->stack_pointer);
    __sanitizer_finish_switch_fiber(fake_stack, NULL, NULL);
#else
    switch_stack(&from->stack_pointer, to->stack_pointer);
#endif
}

static void resume_thread(struct fiber *from, int thread) {
    emulated.thread = thread;
    switch_fiber(from, &run.lanes[thread]);
}

void emulate_exchange(enum lane_exchange kind, void (*combine)(int detail), int detail) {
    int thread = emulated.thread, lane = thread % LANES;
    if (lane > 0 && kind != run.waiting_at) emulator_fault("the lanes of a wave have parted ways");
    run.waiting_at = kind;
    if (lane < LANES - 1) {
        resume_thread(&run.lanes[thread], thread + 1);
    } else if (combine) {
        combine(detail);
        resume_thread(&run.lanes[thread], thread - lane);
    } else {
        switch_fiber(&run.lanes[thread], &run.scheduler);
    }
}

void emulate_block_sync(void) { emulate_exchange(AT_BARRIER, NULL, 0); }

/* A fiber never ends: it runs its lane of one block after another. */
static void run_lane(void) {
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_finish_switch_fiber(NULL, NULL, NULL);
#endif
    for (;;) {
        struct fiber *self = &run.lanes[emulated.thread];
        self->n_landed = self->n_issued = self->n_groups = 0;
        run.kernel->entry(run.arguments);
        if (self->n_landed != self->n_issued) emulator_fault("it ended with a copy on its way");
        emulate_exchange(AT_EXIT, NULL, 0);
    }
}

static void make_fiber(struct fiber *fiber, int thread) {
    void **stack = malloc(STACK_BYTES);
    if (!stack) emulator_fault("no memory for a stack");
    /* Staggered, or the tops of all stacks would share a few sets of the cache. */
    void **top = stack + STACK_BYTES / sizeof *stack - 2 - thread % LANES * 40;
    void (*start)(void) = run_lane;
    memcpy(top, &start, sizeof start);
    top[1] = NULL;
    fiber->stack = stack;
    fiber->stack_bytes = STACK_BYTES;
    fiber->stack_pointer = top - SAVED_REGISTERS;
}

static void run_block(int n_waves, bool backwards) {
    bool ended[MAX_THREADS / LANES] = {false};
    for (int n_running = n_waves; n_running > 0;) {
        for (int i = 0; i < n_waves; i++) {
            int wave = backwards ? n_waves - 1 - i : i;
            if (ended[wave]) continue;
            resume_thread(&run.scheduler, wave * LANES);
            ended[wave] = run.waiting_at == AT_EXIT;
            n_running -= ended[wave];
        }
        if (n_running > 0 && n_running < n_waves)
            emulator_fault("some waves ended while others were at a barrier");
    }
}

void emulate_kernel(const struct emulated_kernel *kernel, const void *arguments, int grid_x, int grid_y,
                    int n_threads, size_t shared_bytes) {
#ifdef __SANITIZE_ADDRESS__
    /* The only way to learn the bounds of the caller's stack is to pretend to leave it. */
    void *fake_stack;
    __sanitizer_start_switch_fiber(&fake_stack, NULL, 0);
    __sanitizer_finish_switch_fiber(fake_stack, &run.scheduler.stack, &run.scheduler.stack_bytes);
    __sanitizer_start_switch_fiber(&fake_stack, run.scheduler.stack, run.scheduler.stack_bytes);
    __sanitizer_finish_switch_fiber(fake_stack, NULL, NULL);
#endif
    for (int thread = 0; thread < n_threads; thread++)
        if (!run.lanes[thread].stack) make_fiber(&run.lanes[thread], thread);
    run.kernel = kernel;
    run.arguments = arguments;
    run.shared_bytes = shared_bytes;
    emulated.shared = malloc(shared_bytes ? shared_bytes : 1);
    if (!emulated.shared) emulator_fault("no memory for a block");
    for (int block = 0; block < grid_x * grid_y; block++) {
        emulated.block_x = block % grid_x;
        emulated.block_y = block / grid_x;
        memset(emulated.shared, 0xFF, shared_bytes);
        run_block(n_threads / LANES, block % 2);
    }
    free(emulated.shared);
}

void emulate_copy(void *shared, const void *global) {
    struct fiber *self = &run.lanes[emulated.thread];
    if (((uintptr_t)shared | (uintptr_t)global) % 16) emulator_fault("a copy is not aligned");
    if ((uintptr_t)shared - (uintptr_t)emulated.shared >= run.shared_bytes)
        emulator_fault("a copy goes outside shared memory");
    if (self->n_issued - self->n_landed == MAX_COPIES) emulator_fault("too many copies are on their way");
    unsigned i = self->n_issued++ % MAX_COPIES;
    self->copies[i].to = memset(shared, 0xFF, 16);
    self->copies[i].from = global;
    self->copies[i].group = self->n_groups;
}

void emulate_commit(void) { run.lanes[emulated.thread].n_groups++; }

void emulate_wait(int n_pending) {
    static const uint8_t ZEROS[16];
    struct fiber *self = &run.lanes[emulated.thread];
    for (; self->n_landed != self->n_issued; self->n_landed++) {
        unsigned i = self->n_landed % MAX_COPIES;
        if (self->copies[i].group + (unsigned)n_pending >= self->n_groups) break;
        memcpy(self->copies[i].to, self->copies[i].from ? self->copies[i].from : ZEROS, 16);
    }
}
