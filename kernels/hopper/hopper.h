/* Hopper's asynchronous units: transaction barriers, the tensor copy engine (TMA) and clusters.
 * Shared memory is named by 32-bit addresses here. */
#ifndef IDEM_KERNELS_HOPPER_HOPPER_H
#define IDEM_KERNELS_HOPPER_HOPPER_H

#include "args/gemm.h"
#include "wave/wave.h"

enum { GROUP_THREADS = 4 * WAVE, GROUP_ROWS = 4 * TILE }; /* a warpgroup, and the rows of its wgmma */

DEVICE void barrier_init(uint32_t barrier, int n_arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(n_arrivals) : "memory");
}

/* Arrives, and holds the phase open until this many bytes of copies have landed. */
DEVICE void barrier_expect(uint32_t barrier, int n_bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(n_bytes)
                 : "memory");
}

/* Arrives at the barrier with this address in block `rank` of the cluster. */
DEVICE void barrier_arrive(uint32_t barrier, int rank) {
    asm volatile("{ .reg .b32 remote;\n"
                 "mapa.shared::cluster.u32 remote, %0, %1;\n"
                 "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier),
                 "r"(rank)
                 : "memory");
}

/* Arrives once this thread's earlier calls of copy_async have landed. */
DEVICE void barrier_arrive_after_copies(uint32_t barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

/* Waits for the end of the phase of this parity. A new barrier lets parity 1 through. */
DEVICE void barrier_wait(uint32_t barrier, int parity) {
    asm volatile("{ .reg .pred done;\n"
                 "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra again; }" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

/* Makes new barriers ready for the whole cluster. Every thread calls it. */
DEVICE void publish_barriers(int cluster_size) {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    block_sync();
    if (cluster_size > 1) asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

DEVICE void cluster_sync(void) { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

DEVICE void prefetch_map(const struct tensor_map *map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

/* Copies the map's box at (col, row), with zeros outside the tensor. Unless `ranks` is zero, the box and the
 * count of its bytes go to the same addresses in each block of the cluster whose bit is set there. */
DEVICE void load_box(uint32_t to, const struct tensor_map *map, int col, int row, uint32_t barrier,
                     int ranks) {
    if (ranks)
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
                     "l"(map), "r"(col), "r"(row), "r"(barrier), "h"((uint16_t)ranks)
                     : "memory");
    else
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
                     "l"(map), "r"(col), "r"(row), "r"(barrier)
                     : "memory");
}

/* Copies a run of bytes, a multiple of 16, and counts them at the barrier. */
DEVICE void load_bytes(uint32_t to, const void *from, int n_bytes, uint32_t barrier) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
        "l"(from), "r"(n_bytes), "r"(barrier)
        : "memory");
}

/* The same for bytes that will not be read again soon. */
DEVICE void load_bytes_once(uint32_t to, const void *from, int n_bytes, uint32_t barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1], %2, [%3], %4;" ::"r"(to),
                 "l"(from), "r"(n_bytes), "r"(barrier), "l"(evict_first())
                 : "memory");
}

/* The same to the same addresses in both blocks of a cluster. */
DEVICE void load_bytes_for_both(uint32_t to, const void *from, int n_bytes, uint32_t barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1], %2, [%3], %4;" ::"r"(to),
                 "l"(from), "r"(n_bytes), "r"(barrier), "h"((uint16_t)3)
                 : "memory");
}

/* As copy_async, of four bytes. */
DEVICE void copy_word_async(void *shared, const void *global) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(shared)), "l"(global)
                 : "memory");
}

/* As one instruction, which the compiler otherwise splits where the words come from different places. */
DEVICE void store_shared(void *to, struct words4 run) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(to)), "r"(run.w[0]),
                 "r"(run.w[1]), "r"(run.w[2]), "r"(run.w[3])
                 : "memory");
}

/* Stores a value at this address in block `rank` of the cluster, which sees it after cluster_sync. */
DEVICE void store_remote(uint32_t to, h16 value, int rank) {
    asm volatile("{ .reg .b32 to;\n"
                 "mapa.shared::cluster.u32 to, %0, %2;\n"
                 "st.shared::cluster.u16 [to], %1; }" ::"r"(to),
                 "h"(value), "r"(rank)
                 : "memory");
}

/* Stores 16 bytes at this address in block `rank` of the cluster, and counts them at its barrier. */
DEVICE void send_words(uint32_t to, struct words4 words, uint32_t barrier, int rank) {
    asm volatile(
        "{ .reg .b32 to, barrier;\n"
        "mapa.shared::cluster.u32 to, %0, %2;\n"
        "mapa.shared::cluster.u32 barrier, %1, %2;\n"
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {%3, %4, %5, %6}, [barrier]; }" ::
            "r"(to),
        "r"(barrier), "r"(rank), "r"(words.w[0]), "r"(words.w[1]), "r"(words.w[2]), "r"(words.w[3])
        : "memory");
}

/* Lets wgmma and TMA see what this thread has written to shared memory, after the next barrier. */
DEVICE void publish_shared(void) { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/* A barrier of n_threads with a number from 1 to 15, at which some only arrive. */
DEVICE void named_sync(int name, int n_threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(n_threads) : "memory");
}
DEVICE void named_arrive(int name, int n_threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(n_threads) : "memory");
}

/* Stores a tile of 16-bit values transposed. Each lane gives the address of the run at (named_row,
 * named_col). */
DEVICE int named_row(void) { return (lane_index() & 7) + (lane_index() & 16) / 2; }
DEVICE int named_col(void) { return lane_index() & 8; }

DEVICE void store_transposed(h16 *run, struct frag_a tile) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(run)),
        "r"(tile.r[0]), "r"(tile.r[1]), "r"(tile.r[2]), "r"(tile.r[3])
        : "memory");
}

/* The first multiple of 1024 in shared memory. */
DEVICE uint32_t aligned_shared(void) { return (shared_address(shared_memory()) + 1023) / 1024 * 1024; }
DEVICE void *shared_pointer(uint32_t address) {
    return (char *)shared_memory() + (address - shared_address(shared_memory()));
}

#endif
