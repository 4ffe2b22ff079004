/* A tokenizer's files, and a text for it. Parts: tokenizer.json, tokenizer_config.json, the text, and
 * chat_template.jinja. */
#include <jansson.h>
#include <stdlib.h>

#include "use.h"

enum { N_VOCAB = 12 };

bool fuzz_one(struct view input) {
    fuzz_write("tokenizer.json", fuzz_part(&input), 0);
    fuzz_write("tokenizer_config.json", fuzz_part(&input), 0);
    struct view text = fuzz_part(&input);
    fuzz_write("chat_template.jinja", fuzz_part(&input), 0);
    const struct fuzz_path folder = fuzz_path("");
    struct tokenizer *tokenizer;
    idem_error err;
    if (!fuzz_succeeded(tokenizer_open_directory(folder.text, N_VOCAB, &tokenizer, &err), &err))
        REQUIRE(!tokenizer && strstr(err.message, folder.text));
    if (!tokenizer) return false;
    REQUIRE(tokenizer_sampled_ids(tokenizer) > 0 && tokenizer_sampled_ids(tokenizer) <= N_VOCAB);
    int32_t every_id[N_VOCAB + 2];
    for (int i = 0; i < N_VOCAB + 2; i++) every_id[i] = i - 1;
    struct buffer decoded = {0};
    use_decoder(tokenizer, every_id, COUNT_OF(every_id), &decoded);
    bool encoded = use_tokenizer(tokenizer, N_VOCAB, text, &decoded);
    buffer_free(&decoded);
    tokenizer_close(tokenizer);
    return encoded;
}

static void seed(const char *first_step, bool use_regex, const char *merges, const char *template_text) {
    struct buffer input = {0};
    buffer_printf(
        &input,
        "{\"normalizer\":{\"type\":\"NFC\"},\"decoder\":{\"type\":\"ByteLevel\"},\"pre_tokenizer\":{\"type\":"
        "\"Sequence\",\"pretokenizers\":[%s,{\"type\":\"ByteLevel\",\"add_prefix_space\":false,\"use_regex\":"
        "%s}]},\"added_tokens\":[{\"id\":8,\"content\":\"<|im_end|>\"},{\"id\":9,\"content\":\"be\\u0301\","
        "\"normalized\":true}],\"model\":{\"type\":\"BPE\",\"vocab\":{\"a\":0,\"b\":1,\"\\u0120\":2,\"ab\":3,"
        "\"\\u0120ab\":4,\"\\u00c3\":5,\"\\u00a9\":6,\"aa\":7},\"merges\":%s}}" FUZZ_SEPARATOR
        "{\"eos_token\":{\"content\":\"<|im_end|>\"},\"pad_token\":\"a\",\"added_tokens_decoder\":{\"10\":"
        "{\"content\":\"<|im\"}},\"chat_template\":[{\"name\":\"default\",\"template\":\"<|im_start|>\"}]"
        "}" FUZZ_SEPARATOR "aaa ab<|im_end|>e\xCC\x81 b\xC3\xA9<|im" FUZZ_SEPARATOR "%s",
        first_step, use_regex ? "true" : "false", merges, template_text);
    fuzz_seed((struct view){input.data, input.size});
    buffer_free(&input);
}

void fuzz_seeds(void) {
    json_t *split =
        json_pack("{s:s, s:s, s:{s:s}}", "type", "Split", "behavior", "Isolated", "pattern", "Regex",
                  "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}"
                  "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+");
    char *step = json_dumps(split, JSON_COMPACT);
    seed(step, false, "[[\"a\",\"b\"],[\"\\u0120\",\"ab\"],[\"a\",\"a\"]]", "<|im_start|> <function=");
    seed("{\"type\":\"Digits\",\"individual_digits\":true}", true, "[\"a b\",\"\\u0120 ab\",\"a a\"]", "");
    free(step);
    json_decref(split);
}
