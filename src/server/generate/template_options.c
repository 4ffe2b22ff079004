#include "server/generate/template_options.h"

#include "base/json/python.h"

/* Returns false if the field is no effort that a protocol has. */
static bool take_effort(const struct fields *fields, const char *key, idem_chat_options *options) {
    static const char *const EFFORTS[] = {"none", "minimal", "low", "medium", "high", "xhigh", "max"};
    for (size_t i = 0; i < COUNT_OF(EFFORTS); i++) {
        if (!field_is(fields, key, EFFORTS[i])) continue;
        options->reasoning_effort = i ? EFFORTS[i] : NULL;
        options->thinking = i ? IDEM_ON : IDEM_OFF;
        return true;
    }
    return false;
}

idem_status conversation_read_effort(struct conversation *conversation, const struct fields *fields,
                                     const char *key) {
    if (!field_get(fields, key) || take_effort(fields, key, &conversation->options)) return IDEM_OK;
    return field_refuse(fields, key, "none, minimal, low, medium, high, xhigh or max");
}

static idem_status read_switch(const struct fields *fields, const char *key, idem_switch *setting) {
    bool on = false;
    TRY(field_bool(fields, key, &on));
    if (field_get(fields, key)) *setting = on ? IDEM_ON : IDEM_OFF;
    return IDEM_OK;
}

/* The others go to the template as they are, and so does an effort with a name of the template's own. */
static idem_status keep_others(struct conversation *conversation, const struct fields *kwargs,
                               bool has_own_effort) {
    json_t *others = json_copy(kwargs->object);
    if (!others) return FAIL_NO_MEMORY(kwargs->err, "the template's variables");
    json_object_del(others, "enable_thinking");
    json_object_del(others, "preserve_thinking");
    if (!has_own_effort) json_object_del(others, "reasoning_effort");
    python_json_append_exact(&conversation->kwargs, others, conversation->exchange->spellings, KEYS_AS_GIVEN);
    json_decref(others);
    conversation->options.template_kwargs = conversation->kwargs.data;
    return conversation->kwargs.failed ? FAIL_NO_MEMORY(kwargs->err, "the template's variables") : IDEM_OK;
}

idem_status conversation_read_kwargs(struct conversation *conversation, const struct fields *body) {
    idem_chat_options *options = &conversation->options;
    struct inner_fields inner;
    const struct fields *kwargs = &inner.fields;
    TRY(field_inner(body, "chat_template_kwargs", &inner));
    bool has_own_effort =
        field_get(kwargs, "reasoning_effort") && !take_effort(kwargs, "reasoning_effort", options);
    if (has_own_effort) options->reasoning_effort = NULL;
    TRY(read_switch(body, "enable_thinking", &options->thinking));
    TRY(read_switch(kwargs, "enable_thinking", &options->thinking));
    TRY(read_switch(kwargs, "preserve_thinking", &options->preserve_thinking));
    return kwargs->object ? keep_others(conversation, kwargs, has_own_effort) : IDEM_OK;
}
