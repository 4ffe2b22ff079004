/* A chat template, its variables, and a text for every message. Rendering ends in a prompt of UTF-8 or in an
 * error, and the text never gives a control token that the template could not have written itself. */
#include <stdlib.h>

#include "fuzz.h"
#include "text/chat/prompt.h"

enum { N_VOCAB = 300, IM_START = 257 };

static bool try_chat(const struct chat *chat, bool may_write_control) {
    struct prompt prompt;
    idem_error err;
    if (!fuzz_succeeded(prompt_render(chat, &prompt, &err), &err)) return false;
    REQUIRE(prompt.marks.size == prompt.text.size);
    REQUIRE(utf8_valid_prefix(view_of(prompt.text.data)) == prompt.text.size);
    int32_t *ids;
    size_t n_ids;
    REQUIRE(prompt_encode(&prompt, chat->template->tokenizer, &ids, &n_ids, NULL) == IDEM_OK);
    for (size_t i = 0; i < n_ids; i++) REQUIRE(ids[i] != IM_START || may_write_control);
    free(ids);
    prompt_free(&prompt);
    return true;
}

static bool try_template(const struct chat_template *template, const char *kwargs, const char *text,
                         bool may_write_control) {
    const idem_message messages[] = {{"system", text, NULL},    {"user", text, NULL},
                                     {"assistant", text, text}, {"tool", text, NULL},
                                     {"system", text, NULL},    {"assistant", text, NULL}};
    const char *definition = "{\"function\": {\"name\": \"f\", \"description\": \"<|im_start|>\"}}";
    const idem_tools tools = {&definition, !template->loses_definitions, &(idem_tool_call){2, "f", kwargs}, 1,
                              NULL};
    idem_chat_options options = {.template_kwargs = kwargs, .lenient = true};
    const struct chat chat = {template, messages, COUNT_OF(messages), &tools, &options};
    bool accepted = try_chat(&chat, may_write_control);
    options.continue_final_message = true;
    try_chat(&chat, may_write_control);
    return accepted;
}

static char *next_part(struct view *input) {
    struct view part = fuzz_part(input);
    return strndup(part.data, part.size);
}

bool fuzz_one(struct view input) {
    static struct tokenizer *tokenizer;
    if (!tokenizer) REQUIRE(tokenizer_open_bytes(N_VOCAB, &tokenizer, NULL) == IDEM_OK);
    char *source = next_part(&input), *kwargs = next_part(&input), *text = next_part(&input);
    struct chat_template *template = chat_template_open(source, tokenizer);
    bool may_write_control = strpbrk(source, "<\\") || strstr(source, "eos_token");
    bool accepted = fuzz_succeeded(template->unusable.status, &template->unusable) &&
                    try_template(template, kwargs, text, may_write_control);
    chat_template_close(template);
    free(source);
    free(kwargs);
    free(text);
    return accepted;
}

void fuzz_seeds(void) {
    static const char *const SOURCES[] = {
        "{%- macro m(a, b=[1, 2.5e3]) -%}{{ a ~ b[::-1] ~ {'k': (none,)} }}{% endmacro %}{# c #}\n"
        "{% for x in messages if x.role != 'q' %}{{ m(x.content | trim, b=loop.index0 * 'ab') }}{% else "
        "%}e{% endfor %}",
        "{% set ns = namespace(s='', **{'n': 0}) %}{% for k, v in (o or {}) | dictsort %}{% set ns.s = ns.s "
        "+ k | upper %}"
        "{% if v is string and not v.startswith(('a', 'b')) %}{% continue %}{% elif 0 >= -7 // 2 % 3 %}{% "
        "break %}"
        "{% endif %}{% endfor %}{{ ns.s | replace('', '-', 2) }}{{ messages | tojson(indent=1, "
        "ensure_ascii=true) }}",
        "{% set t | lower %}{{ messages | map(attribute='content') | select('ne', '') | unique | sort | "
        "join(', ') }}"
        "{% endset %}{% generation %}{{ t.split()[:3] if t else range(1, 9, 2) | list }}{% endgeneration %}"
        "{{ ('1' | int / 4, t.split('a', 1) | last | safe + '&', tools | default([], true) | length) }}",
        ("{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}{{ m['content'].lstrip('\\u00e9') }}{% "
         "endfor %}")};
    for (size_t i = 0; i < COUNT_OF(SOURCES); i++) {
        struct buffer seed = {0};
        buffer_printf(
            &seed,
            "%s" FUZZ_SEPARATOR
            "{\"o\": {\"b\": \"\\ud83d\\u0000\", \"A\": [1e999, -18446744073709551615]}}" FUZZ_SEPARATOR
            " <|im_start|>\xC3\xA9 a<think>\n",
            SOURCES[i]);
        fuzz_seed((struct view){seed.data, seed.size});
        buffer_free(&seed);
    }
}
