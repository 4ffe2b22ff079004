#include "server/http/history_body.h"

#include "base/encoding.h"
#include "base/json/exact.h"
#include "server/http/body.h"
#include "server/limits.h"

static bool is_result(json_t *item) {
    const struct fields fields = {item, "", NULL};
    const json_t *blocks = field_get(&fields, "content");
    for (size_t i = 0; i < json_array_size(blocks); i++)
        if (json_object_get(json_array_get(blocks, i), "tool_use_id")) return true;
    return field_is(&fields, "role", "tool") ||
           (field_get(&fields, "call_id") && field_get(&fields, "output"));
}

static bool has_result(const json_t *items) {
    for (size_t i = 0; i < json_array_size(items); i++)
        if (is_result(json_array_get(items, i))) return true;
    return false;
}

/* One U+FFFD stands for a whole run of bad bytes, so the text about doubles at most. */
static void mend_characters(struct view text, struct buffer *out) {
    for (size_t at = 0; at < text.size;) {
        size_t n_valid = encoding_valid_utf8(text.data + at, text.size - at);
        buffer_append(out, text.data + at, n_valid);
        if ((n_valid || at == 0) && at + n_valid < text.size) buffer_append_text(out, "\xEF\xBF\xBD");
        at += n_valid + 1;
    }
}

idem_status history_body_read(struct exchange *exchange, struct view text, idem_error *err) {
    TRY(exchange_reserve(exchange, BUDGET_BYTES, text.size * COST_OF_BODY_BYTE, err));
    if (view_starts_with(text, view_of(UTF8_MARK))) text = view_slice(text, strlen(UTF8_MARK), text.size);
    struct buffer mended = {0};
    mend_characters(text, &mended);
    bool failed = mended.failed;
    json_t *body = json_read_exact((struct view){mended.data, mended.size}, 0, &exchange->spellings, NULL);
    buffer_free(&mended);
    if (!failed &&
        (has_result(json_object_get(body, "messages")) || has_result(json_object_get(body, "input")))) {
        exchange->body = body;
        return IDEM_OK;
    }
    json_decref(body);
    return failed ? FAIL_NO_MEMORY(err, "the request") : IDEM_ERR_ARGUMENT;
}
