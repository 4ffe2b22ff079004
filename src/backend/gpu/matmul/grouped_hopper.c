/* Fitting Hopper's grouped product (kernels/hopper/hopper_grouped.cu) into shared memory. */
#include "backend/gpu/weights/experts.h"

enum { ALIGNMENT = 1024 };

/* Fills in the parts, whose rings start at `end`, and returns where the last of them ends. */
static int lay_out_parts(struct grouped_args *args, const struct packed_part *first,
                         const struct packed_part *second, int end) {
    for (int i = 0; i < GROUPED_STRIPS; i++) {
        const struct packed_part *from = i == 0 ? first : second;
        end =
            gpu_place_part(args, i, from, hopper_ring_slots(from->type) * hopper_slot_bytes(from->type), end);
        args->parts[i].slot_bytes = hopper_slot_bytes(from->type);
    }
    return end;
}

/* The tallest tile fits beside the rings of any two types. */
int gpu_hopper_grouped_rows(const struct gpu *gpu, const struct packed_part *first,
                            const struct packed_part *second, int n_rows) {
    (void)gpu;
    (void)first;
    (void)second;
    return MIN(ROUND_UP(n_rows, GROUPED_ROW_STEP), HOPPER_GROUPED_ROWS);
}

void gpu_hopper_grouped(struct gpu *gpu, struct grouped_args args, const struct packed_part *first,
                        const struct packed_part *second) {
    int stage_bytes = (GROUPED_COLS + args.routing.tile_rows) * HOPPER_LINE_BYTES;
    int start = (int)sizeof(struct hopper_grouped_shared) + ALIGNMENT;
    int room = gpu->card.shared_bytes - lay_out_parts(&args, first, second, start);
    args.saturated = gpu->saturated;
    args.n_stages = MIN(room / stage_bytes, HOPPER_GROUPED_STAGES);
    struct launch launch = {
        .kernel = KERNEL_hopper_grouped,
        .grid_x = gpu->card.n_processors,
        .threads = HOPPER_GROUPED_THREADS,
        .shared_bytes = lay_out_parts(&args, first, second, start + args.n_stages * stage_bytes),
        .cluster_size = 1,
    };
    card_launch(&gpu->card, launch, &args, sizeof args);
}
