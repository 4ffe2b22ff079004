/* Fitting the grouped product (kernels/portable/moe/grouped.c) into shared memory. It decides speed only. */
#include "backend/gpu/weights/experts.h"

enum { PAIR_BYTES = GROUPED_MAX_ROWS * sizeof(int32_t) };

int gpu_place_part(struct grouped_args *args, int index, const struct packed_part *from, int ring_bytes,
                   int start) {
    struct grouped_part *part = &args->parts[index];
    int end = start + GROUPED_WAVES * ring_bytes;
    bool shares_codebook = index > 0 && from->type == args->parts[0].type;
    *part = (struct grouped_part){
        .type = from->type,
        .offset = from->offset,
        .strip_bytes = (int)from->strip_bytes,
        .ring_bytes = ring_bytes,
        .ring_offset = start,
        .grid_offset = shares_codebook ? args->parts[0].grid_offset : end,
        .grid_bytes = shares_codebook ? 0 : block_type(from->type).grid_bytes,
    };
    return end + part->grid_bytes;
}

/* Fills in the parts for the arguments' stages and tiles, and returns the bytes of shared memory. */
static int lay_out(struct grouped_args *args, const struct packed_part *first,
                   const struct packed_part *second) {
    int n_rows = args->routing.tile_rows;
    bool is_held = args->n_stages == 1; /* AMD keeps the next stage in registers */
    int end = PAIR_BYTES +
              (is_held ? RDNA_GROUPED_ROWS : args->n_stages * n_rows) * GROUPED_DEPTH * (int)sizeof(h16);
    for (int i = 0; i < GROUPED_STRIPS; i++) {
        const struct packed_part *from = i == 0 ? first : second;
        int block_values = block_type(from->type).values;
        bool is_deep = block_values > GROUPED_DEPTH;
        int slot_bytes = (int)block_strip_bytes(from->type, is_deep ? block_values : GROUPED_DEPTH);
        end = gpu_place_part(args, i, from, slot_bytes * (is_deep && !is_held ? 2 : args->n_stages), end);
        args->parts[i].slot_shift = is_deep ? __builtin_ctz((unsigned)block_values / GROUPED_DEPTH) : 0;
        args->parts[i].slot_bytes = slot_bytes;
    }
    return MAX(end, PAIR_BYTES + n_rows * (GROUPED_COLS + SHARED_PAD) * (int)sizeof(h16));
}

int gpu_grouped_rows(const struct gpu *gpu, const struct packed_part *first, const struct packed_part *second,
                     int n_rows) {
    struct grouped_args args = {.n_stages = gpu->set.grouped_stages.least};
    int32_t *tile_rows = &args.routing.tile_rows;
    *tile_rows = MIN(ROUND_UP(n_rows, GROUPED_ROW_STEP), gpu->set.grouped_rows);
    while (*tile_rows > GROUPED_ROW_STEP && lay_out(&args, first, second) > gpu->card.shared_bytes)
        *tile_rows -= GROUPED_ROW_STEP;
    return *tile_rows;
}

void gpu_portable_grouped(struct gpu *gpu, struct grouped_args args, const struct packed_part *first,
                          const struct packed_part *second) {
    args.saturated = gpu->saturated;
    args.n_stages = gpu->set.grouped_stages.most;
    if (lay_out(&args, first, second) > gpu->card.shared_bytes) args.n_stages = gpu->set.grouped_stages.least;
    int together = args.form == GROUPED_MIX      ? GROUPED_WAVES
                   : args.form == GROUPED_SWIGLU ? GROUPED_STRIPS
                                                 : 1;
    struct launch launch = {KERNEL_grouped, CEIL_DIV(args.n_outputs * together, GROUPED_COLS),
                            args.routing.max_tiles, GROUPED_THREADS,
                            .shared_bytes = lay_out(&args, first, second)};
    card_launch(&gpu->card, launch, &args, sizeof args);
}
