/* The tokenizer of random models. */
#include "text/tokenizer/vocabulary.h"

static const char *const tags[] = {"<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"};
static const char *const last_tags[] = {"<|vision_start|>", "<|vision_end|>", IDEM_IMAGE_PAD};

/* The turns, the reasoning and the calls of Qwen3.5's small models, which think only when asked. */
static const char TEMPLATE[] =
    "{% set past = namespace(last_query=-1) %}\n"
    "{% for message in messages %}\n"
    "  {% if message.role == 'user' %}{% set past.last_query = loop.index0 %}{% endif %}\n"
    "{% endfor %}\n"
    "{% if tools %}\n"
    "<|im_start|>system\nThese tools can be called:\n"
    "  {%- for tool in tools %}{{ '\\n' }}{{ tool | tojson }}{% endfor %}<|im_end|>\n"
    "{% endif %}\n"
    "{% for message in messages %}\n"
    "<|im_start|>{{ 'user' if message.role == 'tool' else message.role }}\n"
    "  {% if message.role == 'assistant' and loop.index0 > past.last_query %}\n"
    "<think>\n{{ message.reasoning_content | trim }}\n</think>\n\n"
    "  {% endif %}\n"
    "  {% if message.role == 'tool' %}\n"
    "<tool_response>\n{{ message.content | trim }}\n</tool_response>\n"
    "  {%- else %}{{ message.content | trim }}{% endif %}\n"
    "  {% for call in message.tool_calls %}\n"
    "{{ '\\n' }}<tool_call>\n<function={{ call.function.name }}>\n"
    "    {% for key, value in call.function.arguments | items %}\n"
    "<parameter={{ key }}>\n{{ value if value is string else value | tojson }}\n</parameter>\n"
    "    {% endfor %}\n"
    "</function>\n</tool_call>\n"
    "  {%- endfor %}<|im_end|>\n"
    "{% endfor %}\n"
    "{% if add_generation_prompt %}\n"
    "<|im_start|>assistant\n<think>\n{{ '' if enable_thinking else '\\n</think>\\n\\n' }}\n"
    "{%- endif %}";

static void list_tokens(struct tokenizer_source *source, char spellings[256][2]) {
    for (size_t id = 0; id < source->n_tokens; id++) {
        struct source_token *token = &source->tokens[id];
        if (id < 256)
            *token =
                (struct source_token){alphabet_spell((uint8_t)id, spellings[id]), .kind = TOKEN_ORDINARY};
        else if (id < 256 + COUNT_OF(tags))
            *token = (struct source_token){view_of(tags[id - 256]), .kind = TOKEN_TAG};
        else if (source->n_tokens - id <= COUNT_OF(last_tags))
            *token = (struct source_token){view_of(last_tags[source->n_tokens - id - 1]), .kind = TOKEN_TAG};
        else
            *token = (struct source_token){source->tokens['a' + id % 26].text, .kind = TOKEN_OUTPUT_ONLY};
    }
}

idem_status tokenizer_open_bytes(int n_vocab, struct tokenizer **out, idem_error *err) {
    *out = NULL;
    struct tokenizer_source source = {.path = "random model", .split = SPLIT_QWEN35};
    source.notes[NOTE_EOS] = view_of("<|im_end|>");
    source.notes[NOTE_TEMPLATE] = view_of(TEMPLATE);
    char spellings[256][2];
    idem_status status = source_allocate(&source, MAX((size_t)n_vocab, 256 + COUNT_OF(tags)), 0, err);
    if (status == IDEM_OK) {
        list_tokens(&source, spellings);
        status = tokenizer_build(&source, n_vocab, out, err);
    }
    source_free(&source);
    return status;
}
