#include "server/http/stored_state.h"

/* Asking to store is harmless: only a later request that refers to what was stored has lost something. */
static const struct {
    const char *key, *inner_key; /* the field, or one inside it, names something stored */
    const char *code;
} REFERENCES[] = {
    {"thread", "previous_message_id", "thread_unsupported_request"}, /* Anthropic's */
    {"resumption", "token", NULL},
    {"previous_response_id", NULL, "previous_response_not_found"}, /* OpenAI's */
    {"conversation", "id", NULL},
    {"session_params", "id", NULL}, /* SGLang's */
};

static bool is_given(const json_t *value) {
    return value && !json_is_null(value) && !(json_is_string(value) && json_string_length(value) == 0);
}

idem_status stored_state_refuse(const json_t *body, const char **code, idem_error *err) {
    for (size_t i = 0; i < COUNT_OF(REFERENCES); i++) {
        const json_t *value = json_object_get(body, REFERENCES[i].key);
        if (REFERENCES[i].inner_key) value = json_object_get(value, REFERENCES[i].inner_key);
        if (!is_given(value)) continue;
        *code = REFERENCES[i].code;
        return FAIL(
            err, IDEM_ERR_UNSUPPORTED,
            "'%s' is not supported, since the server stores no conversation; leave it out, and send the "
            "whole history",
            REFERENCES[i].key);
    }
    return IDEM_OK;
}
