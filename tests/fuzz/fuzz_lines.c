/* What `idem run --batch` and `idem verify` read: any bytes as their input file. */
#include "base/json/writer.h"
#include "cli/batch.h"
#include "cli/claim.h"
#include "fuzz.h"

static idem_model *model;

static struct buffer write_line(struct settings *settings, const struct buffer *prompt) {
    struct buffer line = {0};
    settings_set_prompt(settings, (const int32_t *)prompt->data, count_ids(prompt));
    json_begin(&line, NULL, '{');
    settings_put(&line, settings, "a-b/c");
    buffer_append_text(&line, ",\"ids\":[],\"logprobs\":[]}");
    return line;
}

/* What a batch writes, verify reads back to the same settings. */
static void require_round_trip(const struct speaker *speaker, struct settings *settings,
                               const struct buffer *prompt) {
    struct buffer line = write_line(settings, prompt);
    struct json_problem problem;
    const struct record record = {.text = {line.data, line.size},
                                  .json = json_read(line.data, line.size, 0, JSON_NAN_AS_NULL, &problem)};
    struct settings again = speaker->settings;
    struct claim claim = {0};
    if (record.json) {
        REQUIRE(claim_read(&claim, &again, &record, model, NULL) == IDEM_OK);
        struct buffer second = write_line(&again, &claim.prompt);
        REQUIRE(strcmp(line.data, second.data) == 0);
        buffer_free(&second);
    }
    claim_free(&claim);
    settings_free(&again);
    json_decref(record.json);
    buffer_free(&line);
}

static bool read_both_ways(const struct speaker *speaker, const struct record *record) {
    struct settings asked = speaker->settings, claimed = speaker->settings;
    struct buffer ids = {0};
    struct claim claim = {0};
    idem_error err;
    bool is_request = fuzz_succeeded(batch_read(speaker, record, &asked, &ids, &err), &err);
    if (is_request) require_round_trip(speaker, &asked, &ids);
    bool is_claim = fuzz_succeeded(claim_read(&claim, &claimed, record, model, &err), &err);
    REQUIRE(!is_claim || claim.logprobs.size / sizeof(float) == count_ids(&claim.ids));
    claim_free(&claim);
    buffer_free(&ids);
    settings_free(&claimed);
    settings_free(&asked);
    return is_request || is_claim;
}

bool fuzz_one(struct view bytes) {
    if (!model) REQUIRE(idem_model_open_random("tiny-plain", NULL, &model, NULL) == IDEM_OK);
    struct options options;
    REQUIRE(options_parse(RUN, &(struct command){0}, (char *[]){"--system=Hi"}, 1, &options, NULL) ==
            IDEM_OK);
    const struct speaker speaker = {.options = &options,
                                    .model = model,
                                    .settings = settings_of_options(&options, idem_model_describe(model))};
    fuzz_write("input", bytes, 0);
    const struct fuzz_path path = fuzz_path("input");
    struct input input;
    struct records records;
    struct record record;
    idem_error err;
    bool is_readable = fuzz_succeeded(records_open_file(&records, &input, path.text, &err), &err),
         sound = true;
    while (is_readable && !records.ended) {
        is_readable = fuzz_succeeded(records_take(&records, true, &record, &err), &err);
        if (is_readable && record.number) sound &= read_both_ways(&speaker, &record);
    }
    records_close(&records);
    input_close(&input);
    return is_readable && sound;
}

void fuzz_seeds(void) {
    static const char *const TEXTS[] = {
        "{\"id\": 1, \"prompt\": \"a\", \"seed\": 18446744073709551615, \"top_p\": 0, \"regex\": \"a+\"}\n"
        "{\"ids\": [1], \"logit_bias\": {\"5\": -1.5}, \"stop_token_ids\": [2], \"schema\": {\"enum\": [1]}}",
        "{\"messages\": [{\"role\": \"user\", \"content\": [{\"text\": \"a\"}], \"name\": \"b\"},"
        " {\"role\": \"assistant\", \"tool_calls\": [{\"function\": {\"name\": \"f\", \"arguments\": {\"x\": "
        "1}}}]},"
        " {\"role\": \"tool\", \"content\": \"2\"}], \"tools\": [{\"name\": \"f\"}], \"thinking_budget\": 2,"
        " \"chat_template_kwargs\": {\"enable_thinking\": true}}",
        "{\"fingerprint\": \"a-b/n2/cpu/f32/kv-f32\", \"seed\": 1, \"prompt_ids\": [1], \"ids\": [2],"
        " \"logprobs\": [-0.5], \"finish_reason\": \"length\", \"text\": \"a\"}"};
    for (size_t i = 0; i < COUNT_OF(TEXTS); i++) fuzz_seed(view_of(TEXTS[i]));
}
