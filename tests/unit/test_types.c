/* What the table of types promises. tests/e2e/models/test_types.py compares the values themselves with
 * ggml's. */
#include <math.h>

#include "base/random.h"
#include "formats/quant/types.h"
#include "unit.h"

enum { N_VALUES = 1 << 16, N_BLOCKS = 300 };

static void random_weights_have_the_mean_and_deviation_asked_for(void **state) {
    (void)state;
    static uint8_t blocks[N_VALUES * sizeof(float)];
    static float values[N_VALUES];
    static const float SCALES[] = {0.01f, 0.07f, 1};
    for (uint32_t id = 0; id < TYPE_ID_LIMIT; id++) {
        const struct type_info *info = type_info(id);
        for (size_t s = 0; info && s < COUNT_OF(SCALES); s++) {
            type_randomize(id, s, SCALES[s], N_VALUES / info->block_values, blocks);
            type_decode(id, blocks, N_VALUES / info->block_values, values);
            double sum = 0, squares = 0;
            for (int i = 0; i < N_VALUES; i++) {
                sum += values[i];
                squares += (double)values[i] * values[i];
            }
            double mean = sum / N_VALUES / SCALES[s], deviation = sqrt(squares / N_VALUES) / SCALES[s];
            if (!(fabs(mean) <= 0.05 && fabs(deviation - 1) <= 0.15))
                fail_msg("%s at %g: relative mean %g, deviation %g", info->name, SCALES[s], mean, deviation);
        }
    }
}

/* The integer kernels rely on the range, and the GPU's freedom to fuse relies on the exact products. */
static void integers_fill_their_stated_range_and_products_are_exact(void **state) {
    (void)state;
    for (uint32_t id = 0; id < TYPE_ID_LIMIT; id++) {
        const struct type_info *info = type_info(id);
        if (!info || !type_has_integers(id)) continue;
        int least = 0, greatest = 0;
        for (int b = 0; b < N_BLOCKS; b++) {
            uint8_t block[MAX_BLOCK_VALUES];
            int8_t q[MAX_BLOCK_VALUES];
            float scales[MAX_BLOCK_VALUES / MIN_GROUP_VALUES], offsets[COUNT_OF(scales)];
            type_randomize(id, (uint64_t)b, 0.5f, 1, block);
            info->unpack(block, (struct block_parts){q, scales, offsets});
            for (int i = 0; i < info->block_values; i++) {
                float scale = scales[i / info->group_values];
                assert_true((double)(scale * (float)q[i]) == (double)scale * q[i]);
                least = MIN(least, q[i]);
                greatest = MAX(greatest, q[i]);
            }
        }
        if (least != info->min_q || greatest != info->max_q)
            fail_msg("%s: %d to %d", info->name, least, greatest);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_weights_have_the_mean_and_deviation_asked_for),
        cmocka_unit_test(integers_fill_their_stated_range_and_products_are_exact),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
