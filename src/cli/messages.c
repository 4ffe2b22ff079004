#include "cli/messages.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/json/exact.h"
#include "base/json/image_part.h"
#include "base/json/python.h"

const char *const MESSAGES_FIELDS[] = {"messages", "tools", "chat_template_kwargs", "continue_final_message",
                                       NULL};

struct conversation {
    const idem_model *model;
    struct image_list *images;
    struct buffer places;      /* idem_image_place */
    json_t *json, *spellings;  /* the record again, with its numbers as they were spelled */
    struct buffer messages;    /* idem_message */
    struct buffer names;       /* const char *, for each message */
    struct buffer calls;       /* idem_tool_call */
    struct buffer definitions; /* const char * */
    struct buffer texts;       /* char *: those that were made here */
    bool failed;               /* memory ran out */
};

static size_t count_messages(const struct conversation *conversation) {
    return conversation->messages.size / sizeof(idem_message);
}

/* Takes over the text. */
static const char *keep(struct conversation *conversation, struct buffer text) {
    buffer_append(&conversation->texts, &text.data, sizeof text.data);
    conversation->failed |= text.failed || conversation->texts.failed;
    if (conversation->texts.failed) buffer_free(&text);
    return text.data;
}

static const char *keep_json(struct conversation *conversation, json_t *value) {
    struct buffer text = {0};
    python_json_append_exact(&text, value, conversation->spellings, KEYS_AS_GIVEN);
    return keep(conversation, text);
}

static idem_status read_string(const json_t *object, const char *key, const char **text, idem_error *err) {
    const json_t *value = member(object, key);
    if (!value) return IDEM_OK;
    *text = json_string_value(value);
    return check_string(value, key, err);
}

static idem_status read_list(const json_t *object, const char *key, const json_t **list, idem_error *err) {
    *list = member(object, key);
    return !*list || json_is_array(*list) ? IDEM_OK
                                          : FAIL(err, IDEM_ERR_FORMAT, "\"%s\" must be a list", key);
}

static idem_status add_image(struct conversation *conversation, const json_t *part, size_t offset,
                             idem_error *err) {
    const idem_image_place place = {count_messages(conversation), offset};
    struct view text;
    TRY(image_part_text(part, &text, err));
    buffer_append(&conversation->places, &place, sizeof place);
    return images_add_base64(conversation->images, conversation->model, text, err);
}

static idem_status join_parts(struct conversation *conversation, const json_t *parts, struct buffer *text,
                              idem_error *err) {
    for (size_t i = 0; i < json_array_size(parts); i++) {
        const char *part = NULL;
        if (is_image_part(json_array_get(parts, i))) {
            TRY(add_image(conversation, json_array_get(parts, i), text->size, err));
            continue;
        }
        TRY(read_string(json_array_get(parts, i), "text", &part, err));
        if (!part)
            return FAIL(err, IDEM_ERR_UNSUPPORTED, "content[%zu] is neither text nor an inline image", i);
        buffer_append_text(text, part);
    }
    return IDEM_OK;
}

static idem_status read_content(struct conversation *conversation, const json_t *message,
                                const char **content, idem_error *err) {
    const json_t *parts = member(message, "content");
    if (!json_is_array(parts)) return read_string(message, "content", content, err);
    struct buffer text = {0};
    idem_status status = join_parts(conversation, parts, &text, err);
    *content = keep(conversation, text);
    return status;
}

/* OpenAI's arguments are JSON in a string, and transformers' an object. */
static idem_status add_call(struct conversation *conversation, const json_t *given, idem_error *err) {
    const json_t *function = member(given, "function") ? member(given, "function") : given;
    json_t *arguments = member(function, "arguments");
    idem_tool_call call = {.message = count_messages(conversation)};
    TRY(read_string(function, "name", &call.name, err));
    if (json_is_object(arguments))
        call.arguments = keep_json(conversation, arguments);
    else
        TRY(read_string(function, "arguments", &call.arguments, err));
    buffer_append(&conversation->calls, &call, sizeof call);
    return IDEM_OK;
}

static void add_message(struct conversation *conversation, idem_message message, const char *name) {
    buffer_append(&conversation->messages, &message, sizeof message);
    buffer_append(&conversation->names, &name, sizeof name);
}

static idem_status read_message(struct conversation *conversation, const json_t *given, const char *system,
                                idem_error *err) {
    idem_message message = {0};
    const char *name = NULL;
    const json_t *calls;
    TRY(read_string(given, "role", &message.role, err));
    if (message.role && strcmp(message.role, "developer") == 0) message.role = "system";
    if (!message.role ||
        !is_among(message.role, (const char *[]){"system", "user", "assistant", "tool", NULL}))
        return FAIL(err, IDEM_ERR_FORMAT, "\"role\" must be system, user, assistant or tool");
    if (!member(given, "content") && strcmp(message.role, "assistant") != 0)
        return FAIL(err, IDEM_ERR_FORMAT, "it has no \"content\"");
    if (system && strcmp(message.role, "system") != 0)
        add_message(conversation, (idem_message){"system", system, NULL}, NULL);
    TRY(read_content(conversation, given, &message.content, err));
    TRY(read_string(given, "reasoning", &message.reasoning, err));
    TRY(read_string(given, "reasoning_content", &message.reasoning, err));
    TRY(read_string(given, "name", &name, err));
    TRY(read_list(given, "tool_calls", &calls, err));
    for (size_t i = 0; i < json_array_size(calls); i++)
        TRY(add_call(conversation, json_array_get(calls, i), err));
    add_message(conversation, message, name);
    return IDEM_OK;
}

static idem_status read_lists(struct conversation *conversation, const char *system, idem_error *err) {
    const json_t *messages, *tools;
    TRY(read_list(conversation->json, "messages", &messages, err));
    for (size_t i = 0; i < json_array_size(messages); i++) {
        idem_error cause;
        if (read_message(conversation, json_array_get(messages, i), i == 0 ? system : NULL, &cause) !=
            IDEM_OK)
            return FAIL(err, cause.status, "messages[%zu]: %s", i, cause.message);
    }
    TRY(read_list(conversation->json, "tools", &tools, err));
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const char *definition = keep_json(conversation, json_array_get(tools, i));
        buffer_append(&conversation->definitions, &definition, sizeof definition);
    }
    return IDEM_OK;
}

static idem_status read_options(struct conversation *conversation, const struct record *record,
                                idem_chat_options *options, idem_error *err) {
    TRY(record_read_bool(record, "continue_final_message", &options->continue_final_message, err));
    json_t *kwargs = member(conversation->json, "chat_template_kwargs");
    if (!kwargs) return IDEM_OK;
    if (!json_is_object(kwargs))
        return FAIL(err, IDEM_ERR_FORMAT, "\"chat_template_kwargs\" must be an object");
    const json_t *thinking = member(kwargs, "enable_thinking");
    if (thinking && !json_is_boolean(thinking))
        return FAIL(err, IDEM_ERR_FORMAT, "\"enable_thinking\" must be true or false");
    if (thinking) options->thinking = json_is_true(thinking) ? IDEM_ON : IDEM_OFF;
    json_object_del(kwargs, "enable_thinking");
    options->template_kwargs = keep_json(conversation, kwargs);
    return IDEM_OK;
}

static idem_status encode(struct conversation *conversation, const struct record *record,
                          const idem_model *model, const struct chat_defaults *defaults, struct buffer *ids,
                          bool *in_reasoning, idem_error *err) {
    idem_chat_options options = {
        .thinking = defaults->thinking, .no_generation_prompt = defaults->no_reply, .lenient = true};
    TRY(read_lists(conversation, defaults->system, err));
    TRY(read_options(conversation, record, &options, err));
    if (conversation->failed || conversation->messages.failed || conversation->names.failed ||
        conversation->calls.failed || conversation->definitions.failed || conversation->places.failed)
        return FAIL_NO_MEMORY(err, "the messages");
    options.names = (const char *const *)conversation->names.data;
    options.images = images_of(conversation->images);
    options.image_places = (const idem_image_place *)conversation->places.data;
    options.n_images = count_images(conversation->images);
    const idem_tools tools = {.definitions = (const char *const *)conversation->definitions.data,
                              .n_definitions = conversation->definitions.size / sizeof(char *),
                              .calls = (const idem_tool_call *)conversation->calls.data,
                              .n_calls = conversation->calls.size / sizeof(idem_tool_call)};
    int32_t *tokens;
    size_t n_tokens;
    TRY(idem_chat_encode(model, (const idem_message *)conversation->messages.data,
                         count_messages(conversation), &tools, &options, &tokens, &n_tokens, in_reasoning,
                         err));
    buffer_append(ids, tokens, n_tokens * sizeof *tokens);
    idem_free(tokens);
    return ids->failed ? FAIL_NO_MEMORY(err, "the prompt") : IDEM_OK;
}

static void conversation_close(struct conversation *conversation) {
    char **texts = (char **)conversation->texts.data;
    for (size_t i = 0; i < conversation->texts.size / sizeof *texts; i++) free(texts[i]);
    buffer_free(&conversation->texts);
    buffer_free(&conversation->definitions);
    buffer_free(&conversation->calls);
    buffer_free(&conversation->places);
    buffer_free(&conversation->names);
    buffer_free(&conversation->messages);
    json_decref(conversation->spellings);
    json_decref(conversation->json);
}

idem_status messages_encode(const struct record *record, const idem_model *model,
                            const struct chat_defaults *defaults, struct buffer *ids,
                            struct image_list *images, bool *in_reasoning, idem_error *err) {
    if (record_field(record, "images"))
        return FAIL(err, IDEM_ERR_FORMAT,
                    "with \"messages\", an image is a part of a message's content, not in \"images\"");
    struct conversation conversation = {.model = model, .images = images};
    json_error_t error;
    conversation.json = json_read_exact(record->text, 0, &conversation.spellings, &error);
    /* What the first reading took for null, such as NaN, is absent here too. */
    for (const char *const *key = MESSAGES_FIELDS; *key; key++)
        if (!record_field(record, *key)) json_object_del(conversation.json, *key);
    idem_status status = conversation.json
                             ? encode(&conversation, record, model, defaults, ids, in_reasoning, err)
                             : FAIL(err, IDEM_ERR_FORMAT, "not JSON: %s", error.text);
    conversation_close(&conversation);
    return status;
}
