/* What the public calls do not show: stop tokens, padding, threads, and very long runs. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file_map.h"
#include "text/tokenizer/decoder.h"
#include "text/tokenizer/unicode.h"
#include "unit.h"

enum { N_VOCAB = 1000, END_OF_TEXT = 256, IM_START, IM_END, THINK, END_THINK };

static int open_bytes(void **state) {
    return tokenizer_open_bytes(N_VOCAB, (struct tokenizer **)state, NULL);
}

static int close_bytes(void **state) {
    tokenizer_close(*state);
    return 0;
}

static void byte_tokenizer_has_text_for_every_id(void **state) {
    enum { N_IMAGE_TAGS = 3 };
    assert_int_equal(tokenizer_sampled_ids(*state), N_VOCAB);
    for (int32_t id = 0; id < N_VOCAB; id++) {
        size_t n_bytes;
        const char *bytes = tokenizer_token_bytes(*state, id, &n_bytes);
        if (id < 256) assert_true(n_bytes == 1 && (uint8_t)bytes[0] == id);
        if (id > END_THINK && id < N_VOCAB - N_IMAGE_TAGS)
            assert_true(n_bytes == 1 && bytes[0] >= ' ' && bytes[0] <= '~');
        assert_int_equal(tokenizer_is_stop_token(*state, id), id == END_OF_TEXT || id == IM_END);
    }
    assert_false(tokenizer_is_stop_token(*state, -1));
}

static void *encode_often(void *tokenizer) {
    static const char text[] = "<|im_start|>a\0 \xC3\xA9</think>";
    static const int32_t expected[] = {IM_START, 'a', 0, ' ', 0xC3, 0xA9, END_THINK};
    bool same = true;
    for (int i = 0; i < 2000 && same; i++) {
        int32_t *ids;
        size_t n_ids;
        same = tokenizer_encode(tokenizer, text, sizeof text - 1, &ids, &n_ids, NULL) == IDEM_OK &&
               n_ids == COUNT_OF(expected) && memcmp(ids, expected, sizeof expected) == 0;
        free(ids);
    }
    return same ? tokenizer : NULL;
}

static void threads_share_a_tokenizer(void **state) {
    pthread_t threads[4];
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, encode_often, *state), 0);
    for (size_t i = 0; i < COUNT_OF(threads); i++) {
        void *result;
        assert_int_equal(pthread_join(threads[i], &result), 0);
        assert_non_null(result);
    }
}

/* Longer than PCRE2's default limit of ten million steps. */
static void a_long_run_of_spaces_is_split(void **state) {
    size_t n_bytes = 11000000, n_ids;
    char *text = test_malloc(n_bytes);
    memset(text, ' ', n_bytes - 1);
    text[n_bytes - 1] = 'x';
    int32_t *ids;
    assert_int_equal(tokenizer_encode(*state, text, n_bytes, &ids, &n_ids, NULL), IDEM_OK);
    assert_int_equal(n_ids, n_bytes);
    free(ids);
    test_free(text);
}

static void a_text_past_the_limit_is_refused_unread(void **state) {
    int32_t *ids;
    size_t n_ids;
    assert_int_equal(tokenizer_encode(*state, "", ((size_t)512 << 20) + 1, &ids, &n_ids, NULL),
                     IDEM_ERR_ARGUMENT);
    assert_null(ids);
}

static void a_flushed_decoder_starts_afresh(void **state) {
    idem_decoder *decoder;
    size_t n_bytes;
    assert_int_equal(decoder_open(*state, &decoder, NULL), IDEM_OK);
    assert_string_equal(idem_decoder_push(decoder, 0xC3, &n_bytes), "");
    assert_string_equal(idem_decoder_flush(decoder, &n_bytes), "\xEF\xBF\xBD");
    assert_string_equal(idem_decoder_push(decoder, 0xA9, &n_bytes), "\xEF\xBF\xBD");
    assert_string_equal(idem_decoder_flush(decoder, &n_bytes), "");
    idem_decoder_close(decoder);
}

static char *write_file(const char *directory, const char *name, const char *text) {
    char *path = path_join(directory, name);
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    fputs(text, file);
    assert_int_equal(fclose(file), 0);
    return path;
}

static void files_give_the_stop_tokens_and_the_padding(void **state) {
    (void)state;
    char directory[] = P_tmpdir "/idem-text-XXXXXX";
    assert_non_null(mkdtemp(directory));
    char *paths[] = {
        write_file(directory, "tokenizer.json",
                   "{\"model\": {\"type\": \"BPE\", \"vocab\": {\"a\": 0, \"</s>\": 1}, \"merges\": []},"
                   " \"added_tokens\": [{\"id\": 2, \"content\": \"<|endoftext|>\"}],"
                   " \"pre_tokenizer\": {\"type\": \"Sequence\", \"pretokenizers\": ["
                   "  {\"type\": \"Digits\", \"individual_digits\": true},"
                   "  {\"type\": \"ByteLevel\", \"add_prefix_space\": false}]}}"),
        write_file(directory, "tokenizer_config.json",
                   "{\"eos_token\": {\"content\": \"</s>\"},"
                   " \"added_tokens_decoder\": {\"4\": {\"content\": \"<|im_end|>\"}}}")};
    struct tokenizer *tokenizer;
    idem_status status = tokenizer_open_directory(directory, N_VOCAB, &tokenizer, NULL);
    for (size_t i = 0; i < COUNT_OF(paths); i++) {
        unlink(paths[i]);
        free(paths[i]);
    }
    rmdir(directory);
    assert_int_equal(status, IDEM_OK);
    assert_int_equal(tokenizer_sampled_ids(tokenizer), 5);
    for (int32_t id = 0; id < 6; id++)
        assert_int_equal(tokenizer_is_stop_token(tokenizer, id), id == 1 || id == 2 || id == 4);
    tokenizer_close(tokenizer);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(byte_tokenizer_has_text_for_every_id),
        cmocka_unit_test(threads_share_a_tokenizer),
        cmocka_unit_test(a_long_run_of_spaces_is_split),
        cmocka_unit_test(a_text_past_the_limit_is_refused_unread),
        cmocka_unit_test(a_flushed_decoder_starts_afresh),
        cmocka_unit_test(files_give_the_stop_tokens_and_the_padding),
    };
    return cmocka_run_group_tests(tests, open_bytes, close_bytes);
}
