/* The product of portable/gemm/gemm.c on wgmma and TMA.
 *
 * Blocks are persistent. One producer thread for each operand feeds a ring of stages, and runs ahead into the
 * next tile while the consumer warpgroups multiply and store. The host chooses the tiles, and which operand
 * is left, so that they fill the card with little waste. The blocks of a cluster take adjacent tiles, and
 * those that share an operand take turns at multicasting its panels.
 *
 * Barriers: a stage's `full` completes when both producers have arrived and their bytes have landed. Its
 * `empty` completes when every consumer wave of the cluster has released it, since a multicast overwrites the
 * stage in all blocks. Parities flip once for each turn of the ring. */
#include "hopper/columns.h"
#include "hopper/pipeline.h"
#include "hopper/wgmma.h"

/* A warpgroup takes one or two layers of 64 left rows. */
enum { HOPPER_MAX_TILES = 256 / TILE, MAX_LAYERS = 2 };

struct sums {
    struct acc tiles[MAX_LAYERS][HOPPER_MAX_TILES];
};

DEVICE int cluster_size(const struct hopper_gemm_args *a) {
    return a->left.cluster_tiles * a->right.cluster_tiles;
}

/* n / n_parts, for n_parts of 1, 2 or 4, without a division. */
DEVICE int share(int n, int n_parts) {
    int log2_parts = n_parts / 2;
    return n >> log2_parts;
}

/* Ranks count a cluster's left tiles first. */
DEVICE struct tile_place place_in_cluster(const struct hopper_gemm_args *a) {
    int rank = block_x() & (cluster_size(a) - 1);
    struct tile_place place = {rank & (a->left.cluster_tiles - 1), share(rank, a->left.cluster_tiles)};
    return place;
}

/* Clusters take tiles in turn. */
DEVICE int first_tile(const struct hopper_gemm_args *a) { return share(block_x(), cluster_size(a)); }
DEVICE int tile_step(const struct hopper_gemm_args *a) { return share(gridDim.x, cluster_size(a)); }
DEVICE int end_tile(const struct hopper_gemm_args *a) { return a->left.n_clusters * a->right.n_clusters; }

/* TMA takes 8 cycles for each row that it has to fill with zeros (H100). So a tile that would overhang the
 * end moves back instead, and stores some outputs a second time, with the same bits. */
DEVICE int first_row(const struct hopper_operand *o, int cluster, int within) {
    return max(min((cluster * o->cluster_tiles + within) * o->tile_rows, o->n_rows - o->tile_rows), 0);
}

/* The first left row and the first right row of this block's part of a cluster's tile. The bands that keep
 * operands in L2 are always of input rows. */
DEVICE struct tile_place block_tile(const struct hopper_gemm_args *a, int index) {
    const struct hopper_operand *in = a->weights_are_left ? &a->right : &a->left;
    const struct hopper_operand *weights = a->weights_are_left ? &a->left : &a->right;
    struct tile_place place = place_tile(index, in->n_clusters, weights->n_clusters, a->band);
    struct tile_place within = place_in_cluster(a);
    struct tile_place tile = {first_row(&a->left, a->weights_are_left ? place.col : place.row, within.row),
                              first_row(&a->right, a->weights_are_left ? place.row : place.col, within.col)};
    return tile;
}

DEVICE int right_offset(const struct hopper_gemm_args *a) {
    return a->panel_bytes - a->right.tile_rows * HOPPER_LINE_BYTES;
}

/* Loads one operand's part of every stage. Of the n_sharers blocks that need a panel, one loads it for all of
 * `ranks`; `wait` counts the panels until this block's turn. */
DEVICE void produce(const struct hopper_gemm_args *a, struct pipeline p, bool is_right) {
    const struct hopper_operand *operand = is_right ? &a->right : &a->left;
    struct tile_place within = place_in_cluster(a);
    int n_sharers = (is_right ? a->left : a->right).cluster_tiles;
    int wait = is_right ? within.row : within.col;
    int ranks = 0, n_down = a->left.cluster_tiles;
    for (int i = 0; n_sharers > 1 && i < n_sharers; i++)
        ranks |= 1 << (is_right ? within.col * n_down + i : i * n_down + within.row);
    int n_panels = a->n_panels, panel_bytes = a->panel_bytes;
    int n_bytes = n_panels * operand->box_rows * HOPPER_LINE_BYTES;
    uint32_t first_panel = p.stages + (is_right ? right_offset(a) : 0);
    prefetch_map(&operand->map);
    /* The ring fills with weights while the kernel that makes the input is still running. */
    if (!operand->is_constant) await_earlier_kernels();
    for (int index = first_tile(a); index < end_tile(a); index += tile_step(a)) {
        struct tile_place tile = block_tile(a, index);
        int row = is_right ? tile.col : tile.row, col = 0;
        NO_UNROLL for (int step = 0; step < a->n_steps; step++, next_stage(&p, a->n_stages)) {
            uint32_t to = first_panel + p.stage * n_panels * panel_bytes, full = p.full + 8 * p.stage;
            barrier_wait(p.empty + 8 * p.stage, p.parity ^ 1);
            barrier_expect(full, n_bytes);
            NO_UNROLL for (int i = 0; i < n_panels; i++, to += panel_bytes, col += HOPPER_DEPTH) {
                if (wait-- > 0) continue;
                load_box(to, &operand->map, col, row, full, ranks);
                wait = n_sharers - 1;
            }
        }
    }
}

/* Tells the producers of the cluster that this wave has finished reading a stage. */
DEVICE void release_stage(const struct hopper_gemm_args *a, struct pipeline p, int stage) {
    if (lane_index() < cluster_size(a)) barrier_arrive(p.empty + 8 * stage, lane_index());
}

/* Where a box is shorter than its tile, other lines are read in its place, which reach only sums that are
 * never stored. */
DEVICE void multiply_tile(const struct hopper_gemm_args *a, struct pipeline *p, int group, struct sums *sums,
                          int n_layers, int cols) {
    enum { LAYER_BYTES = GROUP_ROWS * HOPPER_LINE_BYTES };
    int previous = -1, panel = 0;
    UNROLL for (int layer = 0; layer < n_layers; layer++) { pin_sums(sums->tiles[layer], cols / TILE); }
    NO_UNROLL for (int to_go = a->n_steps * a->n_panels; to_go > 0; to_go--) {
        uint32_t address = p->stages + (p->stage * a->n_panels + panel) * a->panel_bytes;
        uint64_t left = tile_descriptor(address + group * n_layers * LAYER_BYTES);
        uint64_t right = tile_descriptor(address + right_offset(a));
        if (panel == 0) barrier_wait(p->full + 8 * p->stage, p->parity);
        wgmma_begin();
        UNROLL for (int k = 0; k < HOPPER_DEPTH / TILE; k++) {
            UNROLL for (int layer = 0; layer < n_layers; layer++) {
                wgmma_step(sums->tiles[layer], cols, left + layer * (LAYER_BYTES >> 4) + 2 * k,
                           right + 2 * k);
            }
        }
        wgmma_commit();
        WGMMA_WAIT(1);
        if (panel == 0 && previous >= 0) release_stage(a, *p, previous);
        if (++panel < a->n_panels) continue;
        panel = 0;
        previous = p->stage;
        next_stage(p, a->n_stages);
    }
    WGMMA_WAIT(0);
    UNROLL for (int layer = 0; layer < n_layers; layer++) { pin_sums(sums->tiles[layer], cols / TILE); }
    release_stage(a, *p, previous);
}

/* Consumers need not await earlier kernels: their stores depend on loads that the input's producer made after
 * its own wait. */
DEVICE void consume(const struct hopper_gemm_args *a, struct pipeline p, h16 *staging, int n_layers,
                    int max_cols) {
    int wave = uniform(wave_index());
    for (int index = first_tile(a); index < end_tile(a); index += tile_step(a)) {
        struct tile_place tile = block_tile(a, index);
        /* Forces block_tile's divisions to happen here, while the first stage loads. */
        asm volatile("" : "+r"(tile.row), "+r"(tile.col));
        struct sums sums;
        UNROLL for (int layer = 0; layer < n_layers; layer++) {
            UNROLL for (int t = 0; t < max_cols / TILE; t++) { sums.tiles[layer][t] = acc_zero(); }
        }
        switch (a->right.tile_rows) {
#define WIDTH(cols)                                                                                          \
    case cols:                                                                                               \
        if ((cols) <= max_cols) multiply_tile(a, &p, wave / 4, &sums, n_layers, cols);                       \
        break;
            EACH_WIDTH(WIDTH)
        }
        UNROLL for (int layer = 0; layer < n_layers; layer++) {
            int left_row = tile.row + (wave / 4 * n_layers + layer) * GROUP_ROWS;
            struct columns columns = {
                staging + wave / 4 * (2 * STORE_BYTES), left_row, a->right.box_rows, tile.col, NULL, 1};
            if (a->weights_are_left)
                store_columns_as_rows(&a->out, columns, sums.tiles[layer], max_cols / TILE);
            else
                store_sums(&a->out, sums.tiles[layer], a->right.tile_rows / TILE, max_cols / TILE,
                           left_row + wave % 4 * TILE, tile.col, staging + wave * (STORE_BYTES / 2));
        }
    }
}

/* The consumers are the first waves, and the two producers' waves come after them. */
DEVICE void hopper_gemm(const struct hopper_gemm_args *a, int rows, int max_cols) {
    int n_layers = rows > 3 * GROUP_ROWS ? 2 : 1, n_consumer_waves = rows / n_layers / TILE;
    struct pipeline p = {aligned_shared(), 0, 0, 0, 0};
    uint32_t staging = p.stages + a->n_stages * a->n_panels * a->panel_bytes;
    p.full = staging + n_consumer_waves * STORE_BYTES;
    p.empty = p.full + 8 * HOPPER_MAX_STAGES;
    if (thread_index() < a->n_stages) {
        barrier_init(p.full + 8 * thread_index(), 2);
        barrier_init(p.empty + 8 * thread_index(), n_consumer_waves * cluster_size(a));
    }
    publish_barriers(cluster_size(a));
    int wave = uniform(wave_index());
    /* Two layers of sums need the registers that the producers' warpgroup gives up. */
    if (wave < n_consumer_waves) {
        if (n_layers == 2) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        consume(a, p, (h16 *)shared_pointer(staging), n_layers, max_cols);
    } else {
        if (n_layers == 2) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (wave < n_consumer_waves + 2 && lane_index() == 0) produce(a, p, wave == n_consumer_waves);
    }
    /* A block's shared memory must outlive its partners' last arrivals there. */
    if (cluster_size(a) > 1) cluster_sync();
}

/* hopper_gemm_ROWS: out[i][j] = sum over k of in[i][k] * weights[j][k], in tiles of ROWS left rows.
 * Grid:   x = as many whole clusters as run at once. Clusters take tiles in turn.
 * Reads:  both operands through their tensor maps. Constant weights are read before earlier kernels end.
 * Writes: out.values and out.saturated, as portable/gemm/gemm.c does.
 * Order:  one f32 accumulator for each output, K ascending in steps of 16, as in the portable product. */
EARLY_KERNEL(hopper_gemm_64, 192, 1, hopper_gemm_args) { hopper_gemm(a, HOPPER_64); }
EARLY_KERNEL(hopper_gemm_128, 320, 1, hopper_gemm_args) { hopper_gemm(a, HOPPER_128); }
EARLY_KERNEL(hopper_gemm_192, 448, 1, hopper_gemm_args) { hopper_gemm(a, HOPPER_192); }
EARLY_KERNEL(hopper_gemm_256, 384, 1, hopper_gemm_args) { hopper_gemm(a, HOPPER_256); }
