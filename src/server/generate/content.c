#include "server/generate/content.h"

#include "base/json/image_part.h"
#include "base/json/python.h"

/* Claude Code starts its system prompt with this and a value that changes with every request. */
#define BILLING_STAMP "x-anthropic-billing-header:"

static void append_replacing(struct buffer *out, struct view text, char byte, const char *replacement) {
    for (const char *found; (found = memchr(text.data, byte, text.size));) {
        buffer_append(out, text.data, (size_t)(found - text.data));
        buffer_append_text(out, replacement);
        text = view_slice(text, (size_t)(found - text.data) + 1, text.size);
    }
    buffer_append(out, text.data, text.size);
}

void append_without_nul(struct buffer *out, struct view text) {
    append_replacing(out, text, '\0', "\xEF\xBF\xBD");
}

static void append_value(const struct conversation *conversation, struct buffer *out, json_t *value) {
    if (json_is_string(value))
        append_without_nul(out, view_of_string(value));
    else
        python_json_append_exact(out, value, conversation->exchange->spellings, KEYS_AS_GIVEN);
}

/* The last turn's content, ready for more. */
static struct buffer *open_content(struct conversation *conversation) {
    struct buffer *content = &conversation_last_turn(conversation)->content;
    if (conversation->gap && content->size) buffer_append_text(content, conversation->gap);
    conversation->gap = NULL;
    return content;
}

void content_add_text(struct conversation *conversation, struct view text) {
    /* Only the stamp's line goes, since a proxy may have joined the rest of the prompt to it. */
    if (conversation_ends_with(conversation, ROLE_SYSTEM) && view_starts_with(text, view_of(BILLING_STAMP))) {
        text = view_slice(text, view_find(text, "\n"), text.size);
        while (text.size && text.data[0] == '\n') text = view_slice(text, 1, text.size);
    }
    if (text.size) append_without_nul(open_content(conversation), text);
}

void content_add_value(struct conversation *conversation, json_t *value) {
    if (json_is_string(value))
        content_add_text(conversation, view_of_string(value));
    else if (value && !json_is_null(value))
        append_value(conversation, open_content(conversation), value);
}

void content_add_reasoning(struct conversation *conversation, json_t *value) {
    struct buffer *reasoning = &conversation_last_turn(conversation)->reasoning;
    if (!value || json_is_null(value)) return;
    if (reasoning->size) buffer_append_text(reasoning, "\n\n");
    append_value(conversation, reasoning, value);
}

/* ---- Parts ---- */

/* A tool's own JSON may have a "type" of "file" too. */
static bool has_payload(const struct fields *part) {
    static const char *const KEYS[] = {"source",  "data",     "image_url", "file_data",
                                       "file_id", "file_url", "result"};
    for (size_t i = 0; i < COUNT_OF(KEYS); i++)
        if (field_get(part, KEYS[i])) return true;
    return json_object_size(part->object) == 1 || field_get(part, json_string_value(field_get(part, "type")));
}

/* What a part is, if the model cannot read it; or else NULL. */
static const char *medium_of(const struct fields *part) {
    static const char *const MEDIA[][2] = {{"image", "An image"},
                                           {"image_url", "An image"},
                                           {"input_image", "An image"},
                                           {"computer_screenshot", "An image"},
                                           {"image_generation_call", "An image"},
                                           {"audio", "A sound"},
                                           {"audio_url", "A sound"},
                                           {"input_audio", "A sound"},
                                           {"output_audio", "A sound"},
                                           {"video", "A video"},
                                           {"video_url", "A video"},
                                           {"input_video", "A video"},
                                           {"file", "A file"},
                                           {"input_file", "A file"},
                                           {"document", "A file"}};
    const struct fields source = {field_get(part, "source"), "", NULL};
    if (field_is(&source, "type", "text") || field_is(&source, "type", "content")) return NULL;
    for (size_t i = 0; i < COUNT_OF(MEDIA); i++)
        if (field_is(part, "type", MEDIA[i][0])) return has_payload(part) ? MEDIA[i][1] : NULL;
    return NULL;
}

#define NOTE_FORMAT "[%s was left out here: it cannot be shown to this model.]"

/* A new reference to the value without what only its provider can read, and with notes for media. */
static json_t *readable_copy(json_t *value) {
    static const char *const OPAQUE[] = {"cache_control", "signature", "encrypted_content",
                                         "encrypted_index"};
    const char *medium = medium_of(&(struct fields){value, "", NULL});
    if (medium) return json_sprintf(NOTE_FORMAT, medium);
    if (!json_is_object(value) && !json_is_array(value)) return json_incref(value);
    json_t *copy = json_copy(value);
    bool failed = false;
    for (size_t i = 0; i < COUNT_OF(OPAQUE); i++) json_object_del(copy, OPAQUE[i]);
    for (size_t i = 0; i < json_array_size(copy); i++)
        failed |= json_array_set_new(copy, i, readable_copy(json_array_get(copy, i))) != 0;
    for (void *at = json_object_iter(copy); at; at = json_object_iter_next(copy, at))
        failed |= json_object_iter_set_new(copy, at, readable_copy(json_object_iter_value(at))) != 0;
    if (failed) json_decref(copy);
    return failed ? NULL : copy;
}

/* A reply may hold tags, but what a hosted tool put in it must not. JSON has another spelling for them. */
static void append_without_tags(const struct conversation *conversation, struct buffer *out, json_t *value) {
    struct buffer json = {0};
    append_value(conversation, &json, value);
    if (json.size) append_replacing(out, (struct view){json.data, json.size}, '<', "\\u003c");
    out->failed |= json.failed;
    buffer_free(&json);
}

/* On a line of its own. */
static void add_other_part(struct conversation *conversation, const struct fields *part) {
    if (medium_of(part) && conversation->unreadable.status == IDEM_OK)
        field_refuse_type(&(struct fields){part->object, part->prefix, &conversation->unreadable},
                          conversation->exchange->service->has_vision
                              ? "only text is, and inline images from the user or a tool"
                              : "only text is");
    if (!conversation->gap) conversation->gap = "\n";
    struct buffer *content = open_content(conversation);
    json_t *readable = readable_copy(part->object);
    if (readable && conversation_ends_with(conversation, ROLE_ASSISTANT))
        append_without_tags(conversation, content, readable);
    else if (readable)
        append_value(conversation, content, readable);
    content->failed |= !readable;
    json_decref(readable);
    conversation->gap = "\n";
}

/* The note for a bad image tells an agent what went wrong. */
static void add_image(struct conversation *conversation, const struct fields *part) {
    if (conversation->failure.status != IDEM_OK) return;
    struct turn *turn = conversation_last_turn(conversation);
    idem_error cause;
    idem_status status = album_add(&conversation->album, conversation->exchange, part->object, &cause);
    if (status == IDEM_OK) {
        size_t offset = open_content(conversation)->size;
        buffer_append(&turn->image_offsets, &offset, sizeof offset);
    } else if (status == IDEM_ERR_ARGUMENT || status == IDEM_ERR_UNSUPPORTED) {
        if (turn->role == ROLE_USER && conversation->bad_image.status == IDEM_OK)
            error_set(&conversation->bad_image, status, "'%.*s': %s", (int)MAX(strlen(part->prefix), 1) - 1,
                      part->prefix, cause.message);
        if (!conversation->gap) conversation->gap = "\n";
        buffer_printf(open_content(conversation), "[An image was left out here: %s.]", cause.message);
        conversation->gap = "\n";
    } else {
        conversation->failure = cause;
    }
}

static bool takes_images(const struct conversation *conversation) {
    return conversation->exchange->service->has_vision && (conversation_ends_with(conversation, ROLE_USER) ||
                                                           conversation_ends_with(conversation, ROLE_TOOL));
}

void content_add_part(struct conversation *conversation, const struct fields *part) {
    bool is_text = field_is(part, "type", "text") || field_is(part, "type", "input_text") ||
                   field_is(part, "type", "output_text");
    if (json_object_get(part->object, "text") && (is_text || json_object_size(part->object) == 1))
        content_add_value(conversation, field_get(part, "text"));
    else if (field_is(part, "type", "refusal"))
        content_add_value(conversation, field_get(part, "refusal"));
    else if (field_is(part, "type", "thinking") && conversation_ends_with(conversation, ROLE_ASSISTANT))
        content_add_reasoning(conversation, field_get(part, "thinking"));
    else if (takes_images(conversation) && is_image_part(part->object))
        add_image(conversation, part);
    else if (!field_is(part, "type", "redacted_thinking")) /* that is encrypted */
        add_other_part(conversation, part);
}

void content_add_item(struct conversation *conversation, const struct fields *fields, const char *key,
                      size_t index) {
    json_t *item = json_array_get(field_get(fields, key), index);
    struct inner_fields part;
    if (json_is_object(item) && field_item(fields, key, index, &part) == IDEM_OK) {
        content_add_part(conversation, &part.fields);
        return;
    }
    if (!conversation->gap) conversation->gap = "\n";
    content_add_value(conversation, item);
}

void content_add_field(struct conversation *conversation, const struct fields *fields, const char *key) {
    json_t *content = field_get(fields, key);
    struct inner_fields part;
    if (json_is_object(content) && field_inner(fields, key, &part) == IDEM_OK)
        content_add_part(conversation, &part.fields);
    else if (!json_is_array(content))
        content_add_value(conversation, content);
    for (size_t i = 0; i < json_array_size(content); i++) content_add_item(conversation, fields, key, i);
}
