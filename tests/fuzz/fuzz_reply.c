/* A tool's definition and a reply, in each dialect. The parts must not depend on how the text is cut, and
 * the arguments of calls must be JSON. */
#include <jansson.h>
#include <stdlib.h>

#include "base/random.h"
#include "fuzz.h"
#include "text/chat/prompt.h"
#include "text/chat/reply.h"

/* Pushes pieces of up to `most_bytes`. */
static idem_reply *parse(idem_call_dialect dialect, const idem_reply_options *options, struct view text,
                         size_t most_bytes) {
    idem_reply *reply;
    idem_error err;
    if (!fuzz_succeeded(reply_open(dialect, options, &reply, &err), &err)) return NULL;
    for (size_t at = 0, n_bytes; at < text.size; at += n_bytes) {
        n_bytes = MIN(text.size - at, 1 + random_bits(text.size, at) % most_bytes);
        REQUIRE(idem_reply_push(reply, text.data + at, n_bytes, NULL) == IDEM_OK);
    }
    REQUIRE(idem_reply_finish(reply, text.size % 3 == 0, NULL) == IDEM_OK);
    return reply;
}

static void require_equal(const idem_reply *left, const idem_reply *right) {
    for (size_t i = 0;; i++) {
        const idem_part *a = idem_reply_part(left, i), *b = idem_reply_part(right, i);
        REQUIRE(!a == !b);
        if (!a || !b) return;
        REQUIRE(a->kind == b->kind && a->complete == b->complete && a->n_whole_bytes == b->n_whole_bytes);
        REQUIRE(strcmp(a->name, b->name) == 0);
        REQUIRE(view_equal((struct view){a->text, a->n_bytes}, (struct view){b->text, b->n_bytes}));
    }
}

/* That of random models. */
static const struct chat_template *chat_template(void) {
    static struct chat_template *template;
    struct tokenizer *tokenizer;
    if (template) return template;
    REQUIRE(tokenizer_open_bytes(300, &tokenizer, NULL) == IDEM_OK);
    template = chat_template_open(tokenizer_note(tokenizer, NOTE_TEMPLATE), tokenizer);
    return template;
}

static bool is_object(const char *text, size_t n_bytes) {
    json_t *value = json_loadb(text, n_bytes, JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, NULL);
    bool found = json_is_object(value);
    json_decref(value);
    return found;
}

static void check_call(idem_tools tools, const idem_part *call) {
    struct buffer closed = {0};
    REQUIRE(call->n_whole_bytes >= 1 && call->n_whole_bytes <= call->n_bytes);
    buffer_append(&closed, call->text, call->n_whole_bytes);
    buffer_append_text(&closed, "}");
    REQUIRE(is_object(closed.data, closed.size));
    REQUIRE(is_object(call->text, call->n_bytes) == call->complete);

    const idem_message messages[] = {{"user", "Q", NULL}, {"assistant", NULL, NULL}};
    tools.calls = &(idem_tool_call){1, call->name, closed.data};
    tools.n_calls = 1;
    struct prompt prompt;
    const struct chat chat = {chat_template(), messages, 2, &tools, &(idem_chat_options){0}};
    idem_error err;
    if (fuzz_succeeded(prompt_render(&chat, &prompt, &err), &err))
        REQUIRE(!prompt.text.data[utf8_valid_prefix(view_of(prompt.text.data))]);
    else
        REQUIRE(strstr(err.message, "levels of nesting")); /* of the definition */
    prompt_free(&prompt);
    buffer_free(&closed);
}

static bool try_dialect(idem_call_dialect dialect, const idem_reply_options *options, struct view text) {
    idem_reply *whole = parse(dialect, options, text, SIZE_MAX);
    if (!whole) return false;
    idem_reply *cut = parse(dialect, options, text, text.size % 2 ? 1 : 9);
    require_equal(whole, cut);
    bool is_text = utf8_valid_prefix(text) == text.size;
    const idem_part *part;
    for (size_t i = 0; is_text && (part = idem_reply_part(whole, i)); i++) {
        REQUIRE(utf8_valid_prefix((struct view){part->text, part->n_bytes}) == part->n_bytes);
        if (part->kind == IDEM_PART_CALL && i < 8) check_call(*options->tools, part);
    }
    idem_reply_close(cut);
    idem_reply_close(whole);
    return true;
}

bool fuzz_one(struct view input) {
    struct view given = fuzz_part(&input), mode = fuzz_part(&input);
    const char *definition = strndup(given.data, given.size);
    const idem_tools tools = {&definition, 1,
                              .must_call = view_find(mode, "forced") < mode.size ? "f" : NULL};
    const idem_reply_options options = {&tools, .in_reasoning = view_find(mode, "thinking") < mode.size};
    bool accepted =
        try_dialect(IDEM_CALLS_XML, &options, input) && try_dialect(IDEM_CALLS_JSON, &options, input);
    free((char *)definition);
    return accepted;
}

void fuzz_seeds(void) {
    static const char DEFINITION[] =
        "{\"function\":{\"name\":\"f\",\"parameters\":{\"properties\":{\"s\":{\"type\":\"string\"},"
        "\"n\":{\"type\":[\"number\",\"null\"]},\"e\":{\"anyOf\":[{\"$ref\":\"#/$defs/E\"},{\"const\":[]}]}},"
        "\"$defs\":{\"E\":{\"enum\":[\"a\",1]}}}}}";
    static const char *const REPLIES[] = {
        "thinking" FUZZ_SEPARATOR
        "a</think>\n\né \n<tool_call>\n<function=f>\n<parameter=s>\n\"\\\n</parameter>\n"
        "<parameter=n>\nNone\n</parameter>\n<parameter=e>\n[{\"a\": "
        "1e9}]\n</parameter>\n</function>\n</tool_call>\nb",
        "thinking" FUZZ_SEPARATOR
        "```\n`<function=f>\n```\n<tool_call><function=f><parameter=s>a\n<parameter=n>+.5</n>"
        "</function></function>\n<function=f>{'e': [None, (1,)], /* c */ k: \"\\ud83d\"\n</tool_call>",
        "forced" FUZZ_SEPARATOR "<parameter=x>1</parameter></tool_call>",
        FUZZ_SEPARATOR
        "<think>a</think><tool_call>\n{\"name\": \"f\", \"arguments\": {\"s\": \"}\\\"\"}}\n</tool_call>"};
    for (size_t i = 0; i < COUNT_OF(REPLIES); i++) {
        struct buffer seed = {0};
        buffer_printf(&seed, "%s" FUZZ_SEPARATOR "%s", DEFINITION, REPLIES[i]);
        fuzz_seed((struct view){seed.data, seed.size});
        buffer_free(&seed);
    }
}
