#include "base/bus_guard.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>

/* A signal's action belongs to the process, so this state does too. The handler may take the spin lock: it
 * does so only for a fault, and no thread faults while it holds the lock. */
static atomic_flag is_locked = ATOMIC_FLAG_INIT;
static struct bus_guard *guards;
static struct sigaction earlier_action;
static bool is_installed; /* though the program may since have put its own handler in front */

static void lock(void) {
    while (atomic_flag_test_and_set(&is_locked)) sched_yield();
}

static void unlock(void) { atomic_flag_clear(&is_locked); }

/* Returns whether the address was guarded, and can now be read. */
static bool replace_with_zeros(const void *address) {
    lock();
    struct bus_guard *guard = guards;
    while (guard && (uintptr_t)address - (uintptr_t)guard->start >= guard->n_bytes) guard = guard->next;
    bool is_readable = false;
    if (guard) {
        guard->has_faulted = true;
        int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        is_readable = mmap(guard->start, guard->n_bytes, PROT_READ, flags, -1, 0) != MAP_FAILED;
    }
    unlock();
    return is_readable;
}

static bool is_handler(const struct sigaction *action) {
    return action->sa_handler != SIG_DFL && action->sa_handler != SIG_IGN;
}

/* Does what the system would have done with earlier_action. It never ignores a fault. */
static void pass_on(int number, siginfo_t *info, void *context, bool is_fault) {
    if (is_handler(&earlier_action)) {
        struct sigaction action = earlier_action;
        if (action.sa_flags & SA_RESETHAND) earlier_action.sa_handler = SIG_DFL;
        if (action.sa_flags & SA_SIGINFO)
            action.sa_sigaction(number, info, context);
        else
            action.sa_handler(number);
    } else if (is_fault || earlier_action.sa_handler == SIG_DFL) {
        sigaction(number, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
        raise(number);
    }
}

static void on_bus_error(int number, siginfo_t *info, void *context) {
    int saved_errno = errno;
    bool is_fault = info->si_code > 0; /* not sent by a process */
    if (info->si_code != BUS_ADRERR || !replace_with_zeros(info->si_addr))
        pass_on(number, info, context, is_fault);
    errno = saved_errno;
}

/* A handler that was put in front of ours may pass signals on to it, so ours never goes in front again. */
static void install(void) {
    struct sigaction current;
    sigaction(SIGBUS, NULL, &current);
    if (current.sa_sigaction == on_bus_error || (is_installed && is_handler(&current))) return;
    earlier_action = current;
    struct sigaction ours = {.sa_sigaction = on_bus_error,
                             .sa_mask = current.sa_mask,
                             .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART};
    is_installed = sigaction(SIGBUS, &ours, NULL) == 0;
}

static void uninstall(void) {
    struct sigaction current;
    sigaction(SIGBUS, NULL, &current);
    if (current.sa_sigaction != on_bus_error) return;
    sigaction(SIGBUS, &earlier_action, NULL);
    is_installed = false;
}

void bus_guard_begin(struct bus_guard *guard, void *start, size_t n_bytes) {
    lock();
    *guard = (struct bus_guard){.start = start, .n_bytes = n_bytes, .next = guards};
    guards = guard;
    install();
    unlock();
}

void bus_guard_end(struct bus_guard *guard) {
    lock();
    struct bus_guard **link = &guards;
    while (*link != guard) link = &(*link)->next;
    *link = guard->next;
    if (!guards) uninstall();
    unlock();
}
