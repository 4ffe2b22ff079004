/* The reply parser: what each reply means, and that no way of cutting it changes that. */
#include <stdlib.h>

#include "text/chat/reply.h"
#include "text/tokenizer/unicode.h"
#include "unit.h"

#define CALL(name, body) "<tool_call>\n<function=" name ">\n" body "</function>\n</tool_call>"
#define ARG(key, value) "<parameter=" key ">\n" value "\n</parameter>\n"
#define OPEN "<tool_call>\n<function=f>\n"
#define CLOSE "</function>\n</tool_call>"
#define LS CALL("f", ARG("s", "ls"))
#define LS_READ "f[{\"s\": \"ls\"}]"
#define LS_ESCAPED                                                                                           \
    "<tool_call>\\n<function=f>\\n<parameter=s>\\nls\\n</parameter>\\n</function>\\n</tool_call>"
#define JSON_CALL(body) "<tool_call>\n" body "\n</tool_call>"

static const char *const DEFINITIONS[] = {
    "{\"type\": \"function\", \"function\": {\"name\": \"f\", \"parameters\": {\"properties\": {"
    "\"s\": {\"type\": \"string\"}, \"i\": {\"type\": \"integer\"}, \"b\": {\"type\": \"boolean\"}, "
    "\"a\": {\"type\": \"array\"}, \"o\": {\"type\": \"object\"}, "
    "\"maybe\": {\"type\": [\"string\", \"null\"]}, \"enum\": {\"enum\": [\"1\", \"2\"]}, "
    "\"either\": {\"anyOf\": [{\"$ref\": \"#/$defs/S\"}, {\"type\": \"integer\"}]}, "
    "\"loop\": {\"$ref\": \"#/$defs/L\"}}, \"$defs\": {\"S\": {\"const\": \"7\"}, "
    "\"L\": {\"oneOf\": [{\"$ref\": \"#/$defs/L\"}, {\"$ref\": \"#/$defs/L\"}]}}}}}",
    "{\"name\": \"g\", \"parameters\": {\"allOf\": [{\"additionalProperties\": {\"type\": \"string\"}}]}}",
    "{\"name\": \"z\", \"parameters\": {\"properties\": {"
    "\"a/b c\": {\"anyOf\": [{\"type\": \"string\"}]}, \"r\": {\"$ref\": "
    "\"#/properties/a~1b%20c/anyOf/0\"}}, "
    "\"patternProperties\": {\"^x\": {\"type\": \"string\"}}}}"};

/* In `parts`, each is NAME[TEXT], with "think" for reasoning; one that is cut off lacks its bracket. */
struct example {
    const char *text, *parts, *must_call;
    bool in_reasoning, in_json, no_tools, plain;
    enum { UNKNOWN, TURN, LIMIT } ended_by;
};

static const struct example EXAMPLES[] = {
    {"", .parts = ""},
    {"é <b> \n", .parts = "[é <b> \n]"},
    {"a<\n</think>\n\n b</think>", "think[a<\n][ b</think>]", .in_reasoning = true},
    {"a</thi", "think[a</thi", .in_reasoning = true},
    {"<think>\na</think>\nb<think>", .parts = "think[a][b<think>]"},
    {"<thin", .parts = "[<thin]"},
    {"<think>a</think>" CALL("f", ""), "[<think>a</think>" CALL("f", "") "]", .plain = true},
    {"a\n" CALL("f", ""), "[a\n" CALL("f", "") "]", .no_tools = true},
    {CALL("f", "") "</think>a", "think[" CALL("f", "") "][a]", .in_reasoning = true},
    {"a \n\n" CALL("f", "") "\n" CALL("new", ARG("x", "[1]")) "\n", .parts = "[a]f[{}]new[{\"x\": [1]}]"},
    {"a" CALL("f", "") "\n\nb", .parts = "[a]f[{}][\n\nb]"},
    /* Strings are never trimmed, and may hold tags. */
    {CALL("f", ARG("s", "\n \"é\\\t\x01 \n")), .parts = "f[{\"s\": \"\\n \\\"é\\\\\\t\\u0001 \\n\"}]"},
    {CALL("f", ARG("s", "\n</parameter>\n</tool_") ARG("i", "1")),
     .parts = "f[{\"s\": \"\\n</parameter>\\n</tool_\", \"i\": 1}]"},
    {CALL("f", ARG("s", "") "<parameter=i>\n</parameter>"), .parts = "f[{\"s\": \"\", \"i\": \"\"}]"},
    {"<tool_call><function=f><parameter=s>1</parameter></tool_call>", .parts = "f[{\"s\": \"1\"}]"},
    /* Types. */
    {CALL("f", ARG("i", " 123456789012345678901234 ") ARG("b", "True")),
     .parts = "f[{\"i\": 123456789012345678901234, \"b\": true}]"},
    {CALL("f", ARG("i", "ten") ARG("enum", "1")), .parts = "f[{\"i\": \"ten\", \"enum\": \"1\"}]"},
    {CALL("f", ARG("maybe", "None") ARG("maybe", " 1")), .parts = "f[{\"maybe\": null, \"maybe\": \" 1\"}]"},
    {CALL("f", ARG("either", "1") ARG("either", "1.5")), .parts = "f[{\"either\": 1, \"either\": \"1.5\"}]"},
    {CALL("f", ARG("loop", "{}") ARG("\"", "\"a\"")), .parts = "f[{\"loop\": {}, \"\\\"\": \"\\\"a\\\"\"}]"},
    {CALL("g", ARG("x", "null")), .parts = "g[{\"x\": \"null\"}]"},
    {CALL("z", ARG("r", "12") ARG("x1", "true")), .parts = "z[{\"r\": \"12\", \"x1\": \"true\"}]"},
    /* What is no call is not lost. */
    {"a\n<tool_call> is a tag", .parts = "[a\n<tool_call> is a tag]"},
    {CALL("f", "ls") CALL("g", ""), .parts = "[" CALL("f", "ls") "]g[{}]"},
    {CALL("", ""), .parts = "[" CALL("", "") "]"},
    {"<tool_call>\n<function=f>\n<param", .parts = "[<tool_call>\n<function=f>\n<param]"},
    /* Cut off. */
    {"<tool_call><function=f>" ARG("i", "1") "<parameter=s>\nab\n", .parts = "f[{\"i\": 1, \"s\": \"ab\\n"},
    {"<tool_call><function=f><parameter=i>\n12", .parts = "f[{\"i\": \"12"},
    {"<tool_call><function=f>" ARG("i", "1") "</func", .parts = "f[{\"i\": 1"},
    {"<tool_call><function=f></function>\n</tool_c", .parts = "f[{}]"},
    /* Forced. */
    {ARG("i", "1") "</function>", "f[{\"i\": 1}]", .must_call = "f"},
    {"<function=g>\n</function>", "g[{}]", .must_call = ""},
    {" {}}\n</tool_call>", "g[{}]", .must_call = "g", .in_json = true},
    /* Qwen3. */
    {"a\n<tool_call>\n{\"name\":\"f\",\"arguments\":{\"s\":\"}\\\"</tool_call>\\\\\"}}\n</tool_call>\n",
     "[a]f[{\"s\": \"}\\\"</tool_call>\\\\\"}]", .in_json = true},
    {"a <tool_call>{\"name\": 1} b", "[a <tool_call>{\"name\": 1} b]", .in_json = true},
    {"<tool_call>{\"name\": \"f", "[<tool_call>{\"name\": \"f]", .in_json = true},
};

/* What models really write. */
static const struct example SLIPS[] = {
    /* Tags that are missing. */
    {OPEN "<parameter=s>\nls\n" CLOSE "\n" LS, .parts = LS_READ LS_READ},
    {OPEN "<parameter=s>\nls\n" LS, .parts = LS_READ LS_READ, .ended_by = TURN},
    {OPEN "<parameter=s>\nls</function></tool_call>" LS, .parts = LS_READ LS_READ},
    {OPEN "<parameter=s>\nls\n</tool_call>\nDone.", .parts = LS_READ "[\nDone.]", .ended_by = TURN},
    {OPEN "<parameter=s>\nls\n" ARG("i", "1") CLOSE, .parts = "f[{\"s\": \"ls\", \"i\": 1}]"},
    {OPEN ARG("s", "ls") LS, .parts = LS_READ LS_READ},
    {OPEN ARG("s", "ls") "</function>\n<function=g>\n" CLOSE, .parts = LS_READ "g[{}]"},
    {OPEN ARG("s", "ls"), .parts = LS_READ, .ended_by = TURN},
    {"a\n<function=f>\n" ARG("s", "ls") CLOSE, .parts = "[a]" LS_READ},
    {"<tool_call>\n<function=f\n<parameter=s\nls\n</parameter\n" CLOSE, .parts = LS_READ},
    {OPEN ARG("s", "ls") "</function>\n" ARG("s", "pwd"), .parts = LS_READ "[\n" ARG("s", "pwd") "]"},
    /* Doubled. */
    {OPEN ARG("s", "ls") "</function>\n" CLOSE "\n</tool_call>", .parts = LS_READ},
    {OPEN ARG("s", "ls") "</parameter>\n" CLOSE, .parts = LS_READ},
    {OPEN "<parameter=s>\n" ARG("s", "ls") CLOSE, .parts = LS_READ},
    {"<tool_call>\n<tool_call>\n<function=f>\n<function=f>\n" ARG("s", "ls") CLOSE, .parts = LS_READ},
    {OPEN "<parameter=s>\nls\n" CLOSE OPEN ARG("s", "ls") "</parameter>\n" CLOSE, .parts = LS_READ LS_READ},
    {"<think>\na</think>\n</think>\n\nb", "think[a][b]", .in_reasoning = true},
    {"</think>\n\nb", .parts = "[b]"},
    /* Wrong. */
    {OPEN "<parameter=s>\nls\n</s>\n" CLOSE, .parts = LS_READ},
    {OPEN "<parameter=s>\nls\n</function>\n" ARG("i", "1") CLOSE, .parts = "f[{\"s\": \"ls\", \"i\": 1}]"},
    {OPEN ARG("s", "ls") "</function>\n<tool_call>", .parts = LS_READ},
    {"<tool_call><function=\"f\"><parameter name=\"s\">ls</param></invoke>", .parts = LS_READ,
     .ended_by = TURN},
    {CALL("f", "{'s': 'ls'}\n"), .parts = LS_READ},
    {JSON_CALL("{\"name\": \"f\", \"arguments\": {\"s\": \"ls\"}}"), .parts = LS_READ},
    {LS, .parts = LS_READ, .in_json = true},
    {OPEN ARG("s", "ls") "x" ARG("i", "1") CLOSE, .parts = "f[{\"s\": \"ls\"[\nx" ARG("i", "1") CLOSE "]"},
    /* What may be half a call is never complete. */
    {OPEN "<parameter=s>\nls\n" CLOSE OPEN "<parameter=s>\np", .parts = LS_READ "f[{\"s\": \"p",
     .ended_by = LIMIT},
    {OPEN "<parameter=s>\nls", .parts = "f[{\"s\": \"ls", .ended_by = TURN},
    {OPEN ARG("s", "ls"), .parts = "f[{\"s\": \"ls\"", .ended_by = LIMIT},
    {OPEN ARG("s", "ls") "<parameter=i", .parts = "f[{\"s\": \"ls\"", .ended_by = TURN},
    {OPEN "<parameter=s>\na\n" LS, .parts = "f[{\"s\": \"a\\n" LS_ESCAPED, .ended_by = LIMIT},
    /* Examples. */
    {"```xml\n" LS "\n```\n", .parts = "[```xml\n" LS "\n```\n]"},
    {"- ~~~~\n~~~\n" LS, .parts = "[- ~~~~\n~~~\n" LS "]", .ended_by = TURN},
    {"Write `" LS "`.", .parts = "[Write `" LS "`.]"},
    {"\n\n    " LS, .parts = "[\n\n    " LS "]"},
    {"> <tool_call>{\"name\": \"f\"}", .parts = "[> <tool_call>{\"name\": \"f\"}]"},
    {"a <function=f></function>\n<function=h></function>",
     .parts = "[a <function=f></function>\n<function=h></function>]"},
    {CALL("example_function_name", ""), .parts = "[" CALL("example_function_name", "") "]"},
    {CALL("f", ARG("s", "a\n" LS "\nb")), .parts = "f[{\"s\": \"a\\n" LS_ESCAPED "\\nb\"}]"},
    {CALL("f", ARG("s", "a\n" LS LS)), .parts = "f[{\"s\": \"a\\n" LS_ESCAPED LS_ESCAPED "\"}]"},
    {CALL("f", ARG("s", "<s>a</s>") ARG("i", "1")), .parts = "f[{\"s\": \"<s>a</s>\", \"i\": 1}]"},
    {"```\na\n```\n```b``` `c\n" LS, .parts = "[```\na\n```\n```b``` `c]" LS_READ},
    /* Reasoning that is never closed. */
    {"a\n" LS "\n" LS, "think[a\n]" LS_READ LS_READ, .in_reasoning = true, .ended_by = TURN},
    {LS " or\n" LS, "think[" LS " or\n]" LS_READ, .in_reasoning = true},
    {"a\n" LS, "think[a\n" LS, .in_reasoning = true, .ended_by = LIMIT},
    {LS "\nNo.", "think[" LS "\nNo.", .in_reasoning = true, .ended_by = TURN},
    {"```\n" LS, "think[```\n" LS, .in_reasoning = true, .ended_by = TURN},
    /* Values that are nearly JSON. */
    {CALL("f", ARG("a", "['a\\'\"', None, (1, +.5,),]")),
     .parts = "f[{\"a\": [\"a'\\\"\", null, [1, 0.5]]}]"},
    {CALL("f", ARG("o", "{a: \"\\d\n\" // c\n b: [007")),
     .parts = "f[{\"o\": {\"a\": \"\\\\d\\n\", \"b\": [7]}}]"},
    {CALL("f", ARG("a", "```json\n[\"\\ud83d\"]]\n```")), .parts = "f[{\"a\": [\"\xEF\xBF\xBD\"]}]"},
    {CALL("f", ARG("a", "\"[1]\"") ARG("b", "TRUE")), .parts = "f[{\"a\": [1], \"b\": true}]"},
    {CALL("f", ARG("a", "[1,") ARG("i", "1e999")), .parts = "f[{\"a\": \"[1,\", \"i\": \"1e999\"}]"},
    {CALL("f", ARG("maybe", "none") ARG("x", "['a']")),
     .parts = "f[{\"maybe\": \"none\", \"x\": \"['a']\"}]"},
    /* Calls that are nearly JSON. */
    {JSON_CALL("{\"name\": \"f\", \"arguments\": {\"s\": \"ls\"}") LS, .parts = LS_READ LS_READ},
    {JSON_CALL("{'name': 'f', 'parameters': '{\"s\": \"ls\"}'}}"), .parts = LS_READ},
    {JSON_CALL("{\"name\": \"f\"}\n{\"name\": \"g\", \"arguments\": {\"i\": 18446744073709551615}}"),
     .parts = "f[{}]g[{\"i\": 18446744073709551615}]"},
    {JSON_CALL("{\"name\": \"f") LS, .parts = "[" JSON_CALL("{\"name\": \"f") "]" LS_READ},
};

static idem_reply *open_for(const struct example *example) {
    const idem_tools tools = {DEFINITIONS, example->no_tools ? 0 : COUNT_OF(DEFINITIONS),
                              .must_call = example->must_call};
    const idem_reply_options options = {&tools, example->in_reasoning, example->plain};
    idem_reply *reply;
    assert_int_equal(reply_open(example->in_json ? IDEM_CALLS_JSON : IDEM_CALLS_XML, &options, &reply, NULL),
                     IDEM_OK);
    return reply;
}

static void describe(const idem_reply *reply, struct buffer *out) {
    buffer_clear(out);
    buffer_append_text(out, "");
    const idem_part *part;
    for (size_t i = 0; (part = idem_reply_part(reply, i)); i++) {
        assert_int_equal(strlen(part->text), part->n_bytes);
        buffer_printf(out, "%s[%s%s", part->kind == IDEM_PART_REASONING ? "think" : part->name, part->text,
                      part->complete ? "]" : "");
    }
}

/* After each push, what has been told must be the start of the right whole. */
static void check_cuts(const struct example *example, const size_t *cuts, size_t n_cuts) {
    idem_reply *reply = open_for(example);
    struct buffer told = {0};
    for (size_t i = 0, start = 0; i <= n_cuts; i++) {
        size_t end = i < n_cuts ? cuts[i] : strlen(example->text);
        assert_int_equal(idem_reply_push(reply, example->text + start, end - start, NULL), IDEM_OK);
        describe(reply, &told);
        if (strncmp(told.data, example->parts, told.size) != 0)
            assert_string_equal(told.data, example->parts);
        start = end;
    }
    assert_int_equal(example->ended_by == UNKNOWN
                         ? idem_reply_end(reply, NULL)
                         : idem_reply_finish(reply, example->ended_by == LIMIT, NULL),
                     IDEM_OK);
    describe(reply, &told);
    assert_string_equal(told.data, example->parts);
    buffer_free(&told);
    idem_reply_close(reply);
}

static void every_one_or_two_cuts_and_all_at_once(void **state) {
    (void)state;
    for (const struct example *example = EXAMPLES; example < EXAMPLES + COUNT_OF(EXAMPLES); example++) {
        size_t n_bytes = strlen(example->text), all[256];
        assert_true(n_bytes <= COUNT_OF(all));
        for (size_t first = 0; first < n_bytes; first++) {
            all[first] = first;
            for (size_t second = first; second < n_bytes; second++)
                check_cuts(example, (size_t[]){first, second}, 2);
        }
        check_cuts(example, all, n_bytes);
    }
}

/* A reply of n bytes has 2^(n-1) splits, so the long ones get all those of one window after another. */
static void every_split_of_every_window(void **state) {
    (void)state;
    enum { WINDOW = 7 };
    for (const struct example *example = EXAMPLES; example < EXAMPLES + COUNT_OF(EXAMPLES); example++) {
        for (size_t start = 0; start + WINDOW <= strlen(example->text); start += WINDOW - 1) {
            for (unsigned bits = 0; bits < 1U << WINDOW; bits++) {
                size_t cuts[WINDOW], n_cuts = 0;
                for (size_t i = 0; i < WINDOW; i++)
                    if (bits >> i & 1) cuts[n_cuts++] = start + i;
                check_cuts(example, cuts, n_cuts);
            }
        }
    }
}

static void slips_with_any_one_cut_and_all_at_once(void **state) {
    (void)state;
    for (const struct example *example = SLIPS; example < SLIPS + COUNT_OF(SLIPS); example++) {
        size_t n_bytes = strlen(example->text), all[256];
        assert_true(n_bytes <= COUNT_OF(all));
        for (size_t at = 0; at < n_bytes; at++) {
            all[at] = at;
            check_cuts(example, &at, 1);
        }
        check_cuts(example, all, n_bytes);
    }
}

static const char *const TWO_CALLS[] = {"<tool_call>",
                                        "<function=f>",
                                        "<parameter=s>",
                                        "ls",
                                        "</parameter>",
                                        "<parameter=i>",
                                        "1",
                                        "</parameter>",
                                        "</function>",
                                        "</tool_call>",
                                        "<tool_call>",
                                        "<function=f>",
                                        "<parameter=s>",
                                        "pwd",
                                        "</parameter>",
                                        "<parameter=i>",
                                        "2",
                                        "</parameter>",
                                        "</function>",
                                        "</tool_call>"};

static bool holds(const idem_part *part, const char *one, const char *other) {
    return strstr(part->text, one) || strstr(part->text, other);
}

/* Each line comes as many times as is given. Only a name or a key that is missing leaves a doubt. */
static void check_two_calls(const int *n_times) {
    idem_reply *reply = open_for(&EXAMPLES[0]);
    bool lacks_name = false;
    for (size_t i = 0; i < COUNT_OF(TWO_CALLS); i++) {
        lacks_name |= n_times[i] == 0 && strchr(TWO_CALLS[i], '=');
        for (int j = 0; j < n_times[i]; j++) {
            assert_int_equal(idem_reply_push(reply, TWO_CALLS[i], strlen(TWO_CALLS[i]), NULL), IDEM_OK);
            assert_int_equal(idem_reply_push(reply, "\n", 1, NULL), IDEM_OK);
        }
    }
    assert_int_equal(idem_reply_finish(reply, false, NULL), IDEM_OK);
    const idem_part *part;
    for (size_t i = 0; (part = idem_reply_part(reply, i)); i++)
        assert_false(part->kind == IDEM_PART_CALL && holds(part, "ls", "1") && holds(part, "pwd", "2"));
    struct buffer told = {0};
    describe(reply, &told);
    if (!lacks_name)
        assert_string_equal(told.data, "f[{\"s\": \"ls\", \"i\": 1}]f[{\"s\": \"pwd\", \"i\": 2}]");
    buffer_free(&told);
    idem_reply_close(reply);
}

static void any_two_tags_missing_or_doubled(void **state) {
    (void)state;
    enum { N_LINES = COUNT_OF(TWO_CALLS) };
    for (int first = 0; first < 2 * N_LINES; first++) {
        for (int second = first; second < 2 * N_LINES; second++) {
            if (TWO_CALLS[first / 2][0] != '<' || TWO_CALLS[second / 2][0] != '<') continue;
            int n_times[N_LINES];
            for (int i = 0; i < N_LINES; i++) n_times[i] = 1;
            n_times[first / 2] = first % 2 * 2;
            n_times[second / 2] = second % 2 * 2;
            check_two_calls(n_times);
        }
    }
}

static void a_string_is_told_while_it_is_written(void **state) {
    (void)state;
    static const char TEXT[] = "<tool_call><function=f>" ARG("i", "1") "<parameter=s>\nab\n";
    idem_reply *reply = open_for(&EXAMPLES[0]);
    assert_int_equal(idem_reply_push(reply, TEXT, strlen(TEXT), NULL), IDEM_OK);
    assert_string_equal(idem_reply_part(reply, 0)->text, "{\"i\": 1, \"s\": \"ab");
    assert_int_equal(idem_reply_part(reply, 0)->n_whole_bytes, strlen("{\"i\": 1"));
    assert_int_equal(idem_reply_end(reply, NULL), IDEM_OK);
    assert_int_equal(idem_reply_push(reply, "a", 1, NULL), IDEM_ERR_ARGUMENT);
    idem_reply_close(reply);
}

static void names_end_at_their_limit(void **state) {
    (void)state;
    for (int n_bytes = IDEM_MAX_NAME; n_bytes <= IDEM_MAX_NAME + 1; n_bytes++) {
        struct buffer text = {0};
        buffer_printf(&text, CALL("%0*d", ARG("%0*d", "1")), n_bytes, 0, IDEM_MAX_NAME, 0);
        idem_reply *reply = open_for(&EXAMPLES[0]);
        assert_int_equal(idem_reply_push(reply, text.data, text.size, NULL), IDEM_OK);
        assert_int_equal(idem_reply_part(reply, 0)->kind,
                         n_bytes == IDEM_MAX_NAME ? IDEM_PART_CALL : IDEM_PART_ANSWER);
        idem_reply_close(reply);
        buffer_free(&text);
    }
}

/* If what is held back were read again at each push, these would take minutes. */
static void long_runs_of_what_is_held_back(void **state) {
    (void)state;
    enum { N_BYTES = 1 << 19 };
    static const struct example STARTS[] = {
        {"a", .in_json = false},
        {"<tool_call><function=f><parameter=i>", .in_json = false},
        {"<tool_call><function=f><parameter=s></parameter>", .in_json = false},
        {"<tool_call><function=f><parameter=s></tool_call><tool_call>{", .in_json = false},
        {"<tool_call><function=f><parameter=s>", .in_reasoning = true},
        {"<tool_call>{", .in_json = true}};
    for (const struct example *start = STARTS; start < STARTS + COUNT_OF(STARTS); start++) {
        idem_reply *reply = open_for(start);
        idem_status status = idem_reply_push(reply, start->text, strlen(start->text), NULL);
        for (size_t i = 0; i < N_BYTES && status == IDEM_OK; i++)
            status = idem_reply_push(reply, " ", 1, NULL);
        assert_int_equal(idem_reply_end(reply, NULL), IDEM_OK);
        assert_in_range(idem_reply_part(reply, 0)->n_bytes, N_BYTES, N_BYTES + 40);
        idem_reply_close(reply);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_one_or_two_cuts_and_all_at_once),
                                       cmocka_unit_test(every_split_of_every_window),
                                       cmocka_unit_test(a_string_is_told_while_it_is_written),
                                       cmocka_unit_test(slips_with_any_one_cut_and_all_at_once),
                                       cmocka_unit_test(any_two_tags_missing_or_doubled),
                                       cmocka_unit_test(names_end_at_their_limit),
                                       cmocka_unit_test(long_runs_of_what_is_held_back)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
