/* The bounds of a chat template, and what is learned by rendering it. */
#include <stdlib.h>

#include "text/chat/prompt.h"
#include "unit.h"

enum { N_VOCAB = 300, IM_START = 257, THINK = 259 };

static int open_tokenizer(void **state) {
    return tokenizer_open_bytes(N_VOCAB, (struct tokenizer **)state, NULL) != IDEM_OK;
}

static int close_tokenizer(void **state) {
    tokenizer_close(*state);
    return 0;
}

static void assert_unusable(const struct tokenizer *tokenizer, const char *source, const char *phrase) {
    struct chat_template *template = chat_template_open(source, tokenizer);
    assert_int_equal(template->unusable.status, IDEM_ERR_UNSUPPORTED);
    if (!strstr(template->unusable.message, phrase)) assert_string_equal(template->unusable.message, phrase);
    chat_template_close(template);
}

#define OFTEN(body) "{% set s = namespace(x='a', l=[]) %}{% for i in range(99999) %}" body "{% endfor %}"

static void a_template_without_end_is_stopped(void **state) {
    static const char *const RUNAWAYS[][2] = {
        {"{% set r = range(99999) %}{% for i in r %}{% for j in r %}{% endfor %}{% endfor %}", "steps"},
        {"{% macro m(n) %}{{ m(n - 1) ~ m(n - 1) if n }}{% endmacro %}{{ m(40) }}", "steps"},
        {"{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "400 levels of nesting"},
        {"{{ '' * 9000000000000000000 }}", "steps"},
        {"{{ range(10000000000) }}", "100000 numbers in a range"},
        {OFTEN("{% set s.x = s.x ~ s.x %}"), "bytes in a text"},
        {OFTEN("{{ 'a' * 99 }}"), "bytes in a text"},
        {OFTEN("{% set s.l = s.l + s.l + [0] %}"), "MiB of memory"},
        {OFTEN("{% set s.l = [s.l] %}") "{{ s.l | tojson }}", "400 levels of nesting"},
        {OFTEN("{% set s.l = [s.l, s.l] if i < 60 else s.l %}") "{{ s.l == s.l }}", "steps"}};
    for (size_t i = 0; i < COUNT_OF(RUNAWAYS); i++) assert_unusable(*state, RUNAWAYS[i][0], RUNAWAYS[i][1]);
}

static void deep_or_long_sources_are_refused(void **state) {
    static const char *const REPEATS[][3] = {{"{{ ", "(", "nesting"},
                                             {"{{ ", "not ", "nesting"},
                                             {"{{ ", "-", "nesting"},
                                             {"", "{% if 1 %}", "nesting"},
                                             {"{% set ", "(", "nesting"},
                                             {"{{ 1", "|string", "nesting"},
                                             {"", "Twenty bytes of text", "the limit is 1048576"}};
    for (size_t i = 0; i < COUNT_OF(REPEATS); i++) {
        struct buffer source = {0};
        buffer_append_text(&source, REPEATS[i][0]);
        for (int j = 0; j < 60000; j++) buffer_append_text(&source, REPEATS[i][1]);
        buffer_append_text(&source, " }}");
        assert_unusable(*state, source.data, REPEATS[i][2]);
        buffer_free(&source);
    }
}

static uint64_t count_steps(const struct chat_template *template, size_t n_turns) {
    static const char *const ROLES[] = {"user", "assistant", "tool", "system"};
    idem_message *messages = calloc(n_turns, sizeof *messages);
    for (size_t i = 0; i < n_turns; i++)
        messages[i] =
            (idem_message){ROLES[i % 4], " A turn that is neither very short nor very long. ", NULL};
    struct prompt prompt;
    const struct chat chat = {template, messages, n_turns, &(idem_tools){0},
                              &(idem_chat_options){.lenient = true}};
    assert_int_equal(prompt_render(&chat, &prompt, NULL), IDEM_OK);
    assert_true(prompt.text.size > 40 * n_turns);
    uint64_t n_steps = prompt.n_steps;
    prompt_free(&prompt);
    free(messages);
    return n_steps;
}

/* Steps count every node, item and 16 bytes that are touched. The second template builds its text and a list
 * by adding to them, which would be quadratic if that copied. */
static void steps_are_in_step_with_the_turns(void **state) {
    const char *const sources[] = {
        tokenizer_note(*state, NOTE_TEMPLATE),
        "{% set s = namespace(text='', seen=[]) %}{% for m in messages[::-1] %}"
        "{% set s.text = s.text + m.content %}{% set s.seen = s.seen + [m] %}{{ messages[loop.index0].role }}"
        "{% endfor %}{{ s.text }}"};
    for (size_t i = 0; i < COUNT_OF(sources); i++) {
        struct chat_template *template = chat_template_open(sources[i], *state);
        uint64_t per_turn = count_steps(template, 100) / 100;
        assert_in_range(count_steps(template, 1000) / 1000, 0.9 * (double)per_turn, 1.1 * (double)per_turn);
        assert_in_range(count_steps(template, 10000) / 10000, 0.9 * (double)per_turn, 1.1 * (double)per_turn);
        chat_template_close(template);
    }
}

#define TURNS(tag)                                                                                           \
    "{% for m in messages %}" tag "{{ m.content }}{% endfor %}{{ '" tag "' if add_generation_prompt }}"

static void the_turn_token_comes_from_rendering(void **state) {
    static const struct {
        const char *source;
        int32_t token;
    } CASES[] = {{TURNS("<|im_start|>"), IM_START},
                 {"{# <|im_start|> #}" TURNS("<think>"), THINK},
                 {"<|im_start|>" TURNS("User: "), -1}};
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        struct chat_template *template = chat_template_open(CASES[i].source, *state);
        assert_int_equal(template->turn_token, CASES[i].token);
        chat_template_close(template);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_template_without_end_is_stopped),
                                       cmocka_unit_test(deep_or_long_sources_are_refused),
                                       cmocka_unit_test(steps_are_in_step_with_the_turns),
                                       cmocka_unit_test(the_turn_token_comes_from_rendering)};
    return cmocka_run_group_tests(tests, open_tokenizer, close_tokenizer);
}
