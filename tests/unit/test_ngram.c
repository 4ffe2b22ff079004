/* The n-gram table at its real size, which the tests against transformers cannot reach. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>

#include <cmocka.h>

#include "base/half.h"
#include "model/model.h"

enum { N_VOCAB = 248320, EOS = 248044, ROW_WIDTH = 160, N_HEADS = 16, N_ROWS = 320001536 };

static const struct ngram_config CONFIG = {3, 8, ROW_WIDTH, EOS};
static const int32_t TOKENS[] = {760, 3841, 13477};

static struct ngram_table real_constants(void) {
    struct ngram_table table = {0};
    assert_int_equal(ngram_make_constants(&CONFIG, N_VOCAB, 20000000, 1234, &table), 320001446);
    return table;
}

/* The values are those of Qwen3.8-Flash-Next's files. */
static void constants_and_rows_are_the_real_model_s(void **state) {
    (void)state;
    static const int64_t MULTIPLIERS[] = {23703573157769, 20109073645365, 8052911324071};
    static const int64_t FIRST_AND_LAST[][2] = {
        {19535898, 315261947}, {19989972, 313354875}, {2899466, 317854854}};
    struct ngram_table table = real_constants();
    assert_memory_equal(table.multipliers, MULTIPLIERS, sizeof MULTIPLIERS);
    for (int position = 0; position < 3; position++) {
        int64_t rows[MAX_NGRAM_HEADS];
        ngram_find_rows(&CONFIG, &table, TOKENS, position, rows);
        assert_int_equal(rows[0], FIRST_AND_LAST[position][0]);
        assert_int_equal(rows[N_HEADS - 1], FIRST_AND_LAST[position][1]);
    }
}

/* Zeros that take no memory, with room to change a few. */
static uint8_t *map_zeros(size_t n_bytes) {
    void *bytes =
        mmap(NULL, n_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (bytes == MAP_FAILED) skip();
    madvise(bytes, n_bytes, MADV_NOHUGEPAGE);
    return bytes;
}

static void rows_beyond_four_gibibytes_are_read(void **state) {
    (void)state;
    size_t n_bytes = (size_t)N_ROWS * ROW_WIDTH;
    uint8_t *bytes = map_zeros(n_bytes);
    struct ngram_shard shard = {{TYPE_F32, N_ROWS, ROW_WIDTH, .data = bytes}, 0};
    struct ngram_table table = real_constants();
    table.shards = &shard;
    table.n_shards = 1;
    table.is_fp8 = true;
    table.scale = 0.5f;
    uint8_t *row = bytes + (size_t)317854854 * ROW_WIDTH;
    row[0] = 0x01;             /* 2^-9, the least */
    row[ROW_WIDTH - 1] = 0xFE; /* -448, the greatest */

    struct pool *pool;
    assert_int_equal(pool_open(2, &pool, NULL), IDEM_OK);
    const int32_t *sequence = TOKENS;
    struct batch batch = {1, 1, TOKENS + 2, .spans = &(struct span){.n_rows = 1, .position = 2}};
    uint16_t halves[N_HEADS][ROW_WIDTH];
    ngram_prefetch(&CONFIG, &table, &batch, &sequence, pool);
    ngram_embed(&CONFIG, &table, &batch, &sequence, pool, TYPE_F16, halves);
    assert_true(f16_to_f32(halves[N_HEADS - 1][0]) == 0x1p-10f);
    assert_true(f16_to_f32(halves[N_HEADS - 1][ROW_WIDTH - 1]) == -224);
    ngram_embed(&CONFIG, &table, &batch, &sequence, pool, TYPE_BF16, halves);
    assert_true(bf16_to_f32(halves[N_HEADS - 1][ROW_WIDTH - 1]) == -224);
    assert_int_equal(halves[0][0], 0);
    pool_close(pool);
    munmap(bytes, n_bytes);
}

static uint64_t hash_of(const idem_model *model, struct pool *pool) {
    uint64_t hash;
    assert_int_equal(model_hash(model, pool, &hash, NULL), IDEM_OK);
    return hash;
}

static void every_byte_of_a_large_table_is_hashed(void **state) {
    (void)state;
    enum { N_BYTES = 512 << 20 };
    static const size_t OFFSETS[] = {0, (64 << 10) + 1, N_BYTES / 2 + 100000, N_BYTES - 1};
    uint8_t *bytes = map_zeros(N_BYTES);
    idem_model *model;
    struct pool *pool;
    assert_int_equal(idem_model_open_random("tiny-next:f32", NULL, &model, NULL), IDEM_OK);
    assert_int_equal(pool_open(2, &pool, NULL), IDEM_OK);
    struct tensor *rows = &model->layers[1].ngrams->shards->rows;
    *rows = (struct tensor){TYPE_F32, (int)(N_BYTES / tensor_row_bytes(rows)), rows->n_cols, .data = bytes};
    uint64_t before = hash_of(model, pool);
    for (size_t i = 0; i < COUNT_OF(OFFSETS); i++) {
        bytes[OFFSETS[i]] = 1;
        uint64_t after = hash_of(model, pool);
        assert_int_not_equal(after, before);
        before = after;
    }
    pool_close(pool);
    idem_model_close(model);
    munmap(bytes, N_BYTES);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(constants_and_rows_are_the_real_model_s),
        cmocka_unit_test(rows_beyond_four_gibibytes_are_read),
        cmocka_unit_test(every_byte_of_a_large_table_is_hashed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
