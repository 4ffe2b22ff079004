#include "text/chat/template.h"

#include <stdlib.h>

#include "text/chat/prompt.h"
#include "text/chat/tools.h"

const char *const EFFORTS[N_EFFORTS] = {"minimal", "low", "medium", "high", "xhigh", "max"};

/* Words that no template has of its own. */
#define RULE "Probe-rule"
#define QUERY "Probe-query"
#define LATE_RULE "Probe-late"
#define RESULT "Probe-result"
#define OFFERED "probe_offered"
#define CALLED "probe_called"

struct prober {
    struct chat_template *template;
    bool needs_system;
    struct prompt prompt; /* the last one that was rendered */
};

/* Renders a user's query and the messages that follow it. Returns false if the template refuses them. */
static bool probe(struct prober *prober, const idem_message *more, size_t n_more, idem_tools tools,
                  idem_chat_options options) {
    struct chat_template *template = prober->template;
    prompt_free(&prober->prompt);
    if (template->unusable.status != IDEM_OK) return false;
    idem_message messages[5] = {{"system", RULE, NULL}, {"user", " " QUERY " ", NULL}};
    for (size_t i = 0; i < n_more; i++) messages[2 + i] = more[i];
    size_t first = prober->needs_system ? 0 : 1;
    const struct chat chat = {template, messages + first, 2 + n_more - first, &tools, &options};
    idem_error error;
    idem_status status = prompt_render(&chat, &prober->prompt, &error);
    if (status != IDEM_OK && status != IDEM_ERR_ARGUMENT) template->unusable = error;
    return status == IDEM_OK;
}

static bool probe_query(struct prober *prober, idem_chat_options options) {
    return probe(prober, NULL, 0, (idem_tools){0}, options);
}

static struct view probed_text(const struct prober *prober) {
    const struct buffer *text = &prober->prompt.text;
    return text->data ? (struct view){text->data, text->size} : view_of("");
}

static bool shows(const struct prober *prober, const char *word) {
    return view_find(probed_text(prober), word) < probed_text(prober).size;
}

/* ---- What it takes ---- */

/* The first form of conversation whose query it writes, or else the plain one. */
static void find_form(struct prober *prober) {
    for (int form = 0; form < 4; form++) {
        prober->template->wants_parts = form & 1;
        prober->needs_system = form & 2;
        if (probe_query(prober, (idem_chat_options){0}) && shows(prober, QUERY)) return;
    }
    prober->template->wants_parts = false;
    prober->needs_system = false;
}

static void probe_roles(struct prober *prober) {
    struct chat_template *template = prober->template;
    template->trims = probe_query(prober, (idem_chat_options){0}) && !shows(prober, " " QUERY " ");

    bool needs_system = prober->needs_system;
    prober->needs_system = true;
    probe_query(prober, (idem_chat_options){0});
    prober->needs_system = needs_system;
    template->names_system = view_find(probed_text(prober), "system") < view_find(probed_text(prober), RULE);

    const idem_message late[] = {{"assistant", "A", NULL}, {"system", LATE_RULE, NULL}, {"user", "Q", NULL}};
    probe(prober, late, COUNT_OF(late), (idem_tools){0}, (idem_chat_options){0});
    template->loses_late_system = !shows(prober, LATE_RULE);
}

/* By how the call starts: from the last opening tag before its name. */
static idem_call_dialect dialect_of(struct view text) {
    struct view start = view_slice(text, 0, view_find(text, CALLED));
    if (start.size == text.size || view_find(start, CALL_START) == start.size) return IDEM_CALLS_NONE;
    for (size_t at; (at = view_find(start, CALL_START)) < start.size;)
        start = view_slice(start, at + strlen(CALL_START), start.size);
    while (start.size && is_blank(start.data[0])) start = view_slice(start, 1, start.size);
    if (view_equal(start, view_of("<function="))) return IDEM_CALLS_XML;
    return view_starts_with(start, view_of("{")) ? IDEM_CALLS_JSON : IDEM_CALLS_NONE;
}

/* A template that refuses definitions or calls will say so itself. */
static void probe_tools(struct prober *prober) {
    struct chat_template *template = prober->template;
    static const char *const DEFINITION =
        "{\"type\": \"function\", \"function\": {\"name\": \"" OFFERED
        "\", \"description\": \"D\", \"parameters\": "
        "{\"type\": \"object\", \"properties\": {\"k\": {\"type\": \"string\", \"description\": \"D\"}}, "
        "\"required\": [\"k\"]}}}";
    idem_tools tools = {.definitions = &DEFINITION, .n_definitions = 1};
    bool loses_definitions = probe(prober, NULL, 0, tools, (idem_chat_options){0}) && !shows(prober, OFFERED);

    const idem_message exchange[] = {{"assistant", "", NULL}, {"tool", RESULT, NULL}};
    const idem_tool_call call = {prober->needs_system ? 2 : 1, CALLED, "{\"k\": \"v\"}"};
    tools.calls = &call;
    tools.n_calls = 1;
    bool loses_calls = probe(prober, exchange, 1, tools, (idem_chat_options){0}) && !shows(prober, CALLED);
    template->dialect = dialect_of(probed_text(prober));
    probe(prober, exchange, 2, tools, (idem_chat_options){0});
    template->loses_results = !shows(prober, RESULT);
    template->loses_definitions = loses_definitions;
    template->loses_calls = loses_calls;
}

static void probe_thinking(struct prober *prober) {
    struct chat_template *template = prober->template;
    bool thinks_by_default = probe_query(prober, (idem_chat_options){0}) && prober->prompt.in_reasoning;
    bool takes_on = probe_query(prober, (idem_chat_options){.thinking = IDEM_ON});
    bool opens_reasoning = prober->prompt.in_reasoning;
    bool takes_off = probe_query(prober, (idem_chat_options){.thinking = IDEM_OFF});
    template->thinks_when_asked = opens_reasoning && !thinks_by_default;
    template->thinks_unprompted = !opens_reasoning && prompt_ends_with(&prober->prompt, IDEM_REASONING_END);
    template->must_think = takes_on && !takes_off;
    for (size_t i = 0; i < N_EFFORTS; i++)
        template->refuses_effort[i] =
            !probe_query(prober, (idem_chat_options){.thinking = IDEM_ON, .reasoning_effort = EFFORTS[i]});
}

/* ---- Where its turns start ---- */

/* Free the result. It is NULL, with no ids, if the query cannot be rendered and encoded. */
static int32_t *encode_query(struct prober *prober, bool opens_reply, size_t *n_ids) {
    int32_t *ids = NULL;
    *n_ids = 0;
    if (probe_query(prober, (idem_chat_options){.no_generation_prompt = !opens_reply}))
        prompt_encode(&prober->prompt, prober->template->tokenizer, &ids, n_ids, NULL);
    return ids;
}

/* The first token that opening a reply adds, if it is a tag. */
static void probe_turns(struct prober *prober) {
    size_t n_closed, n_open, n_equal = 0;
    int32_t *closed = encode_query(prober, false, &n_closed);
    int32_t *open = encode_query(prober, true, &n_open);
    while (n_equal < MIN(n_closed, n_open) && closed[n_equal] == open[n_equal]) n_equal++;
    if (n_equal < n_open && tokenizer_is_tag(prober->template->tokenizer, open[n_equal]))
        prober->template->turn_token = open[n_equal];
    free(closed);
    free(open);
}

struct chat_template *chat_template_open(const char *source, const struct tokenizer *tokenizer) {
    struct chat_template *template = malloc(sizeof *template);
    if (!template) return NULL;
    *template = (struct chat_template){.tokenizer = tokenizer, .turn_token = -1};
    idem_error cause;
    if (!source)
        error_set(&template->unusable, IDEM_ERR_UNSUPPORTED, "the model has no chat template");
    else if (jinja_open(view_of(source), &template->jinja, &cause) != IDEM_OK)
        error_set(&template->unusable, cause.status, TEMPLATE_CANNOT_RUN "%s", cause.message);
    template->writes_images = source &&strstr(source, IDEM_IMAGE_PAD);
    struct prober prober = {.template = template};
    find_form(&prober);
    probe_roles(&prober);
    probe_tools(&prober);
    probe_thinking(&prober);
    probe_turns(&prober);
    prompt_free(&prober.prompt);
    return template;
}

void chat_template_close(struct chat_template *template) {
    if (!template) return;
    jinja_close(template->jinja);
    free(template);
}
