#include "cli/documents.h"

#include <string.h>

#include "cli/cli.h"
#include "cli/messages.h"

static idem_status read_plain(struct documents *documents, idem_error *err) {
    struct input *input = documents->input;
    if (input_unify_line_ends(input)) notice("%s has CRLF line ends, which are scored as LF", input->name);
    idem_error cause;
    if (idem_tokenize(documents->model, input->text.data, input->text.size, &documents->ids,
                      &documents->n_ids, &cause) != IDEM_OK)
        return FAIL(err, cause.status, "%s: %s", input->name, cause.message);
    if (documents->n_ids < 2)
        return FAIL(err, IDEM_ERR_ARGUMENT, "%s: nothing to score: that takes two tokens, and it has %zu",
                    input->name, documents->n_ids);
    if (memchr(input->text.data, '\r', input->text.size))
        notice("%s has carriage returns, which are scored like any other character", input->name);
    if (!documents->window) documents->window = documents->n_ids;
    return IDEM_OK;
}

idem_status documents_open(struct documents *documents, struct input *input, const idem_model *model,
                           const struct options *options, idem_error *err) {
    *documents = (struct documents){.model = model, .input = input, .window = (size_t)options->window};
    enum layout layout;
    TRY(format_detect(input, options->format, &layout, err));
    documents->plain = layout == LAYOUT_TEXT;
    if (documents->plain ? options->top : options->window)
        return FAIL(err, IDEM_ERR_ARGUMENT, "%s: %s; --format says how to read it", input->name,
                    documents->plain ? "--top is for JSON Lines, and this reads as plain text"
                                     : "--window is for plain text, and this reads as JSON Lines");
    TRY(records_open(&documents->records, input, layout, err));
    documents->records.may_be_text = true;
    return documents->plain ? read_plain(documents, err) : IDEM_OK;
}

void documents_close(struct documents *documents) {
    idem_free(documents->ids);
    buffer_free(&documents->record_ids);
    images_free(&documents->images);
    records_close(&documents->records);
}

/* ---- Records ---- */

/* A record has exactly one of these. */
static const char *const FIRST_PARTS[] = {"text", "prompt", "ids", "messages", NULL};

static bool is_scored(const char *key) {
    return is_among(key, FIRST_PARTS) || is_among(key, MESSAGES_FIELDS) ||
           is_among(key, (const char *[]){"completion", "images", NULL});
}

static idem_status read_first_part(const struct record *record, const idem_model *model, struct buffer *ids,
                                   struct image_list *images, idem_error *err) {
    const char *key;
    TRY(record_choose(record, FIRST_PARTS, &key, err));
    if (strcmp(key, "messages") != 0) return images_read_prompt(images, model, record, key, ids, err);
    const struct chat_defaults defaults = {.no_reply = !record_field(record, "completion")};
    return messages_encode(record, model, &defaults, ids, images, NULL, err);
}

/* The completion is tokenized apart, so that the prompt keeps the tokens from which a reply would go on. */
static idem_status read_record(const struct record *record, const idem_model *model, struct buffer *ids,
                               struct image_list *images, size_t *n_prompt, idem_error *err) {
    if (json_is_array(record->json) && !json_is_object(json_array_get(record->json, 0)))
        return append_ids(record->json, "ids", model, ids, err);
    TRY(read_first_part(record, model, ids, images, err));
    const json_t *completion = record_field(record, "completion");
    if (!completion) return IDEM_OK;
    *n_prompt = count_ids(ids);
    if (*n_prompt == 0)
        return FAIL(err, IDEM_ERR_FORMAT,
                    "the prompt is empty, so the completion's first token has no logprob");
    if (json_is_array(completion)) return record_read_ids(record, "completion", model, ids, err);
    idem_tags tags = record_field(record, "messages") ? IDEM_TAGS_NO_CONTROL : IDEM_TAGS_ALL;
    return record_read_text(record, "completion", model, tags, ids, err);
}

static idem_status take_record(struct documents *documents, bool wait, struct document *document,
                               idem_error *err) {
    struct record record;
    TRY(records_take(&documents->records, wait, &record, err));
    documents->ended = documents->records.ended;
    *document = (struct document){.number = record.number, .id = record.id, .error = record.error};
    if (!record.json) return IDEM_OK;
    struct buffer *ids = &documents->record_ids;
    buffer_clear(ids);
    images_free(&documents->images);
    if (read_record(&record, documents->model, ids, &documents->images, &document->n_prompt,
                    &document->error) == IDEM_OK)
        records_note_fields(&documents->records, &record, is_scored,
                            "is not scored; only \"completion\" follows the prompt");
    document->ids = (const int32_t *)ids->data;
    document->n_ids = count_ids(ids);
    document->images = images_of(&documents->images);
    document->n_images = count_images(&documents->images);
    return IDEM_OK;
}

static void take_piece(struct documents *documents, struct document *document) {
    size_t first = documents->n_taken * documents->window;
    documents->ended = first >= documents->n_ids;
    if (documents->ended) return;
    document->number = documents->n_taken + 1;
    document->ids = documents->ids + first;
    document->n_ids = MIN(documents->window, documents->n_ids - first);
}

idem_status documents_take(struct documents *documents, bool wait, struct document *document,
                           idem_error *err) {
    *document = (struct document){0};
    if (documents->plain)
        take_piece(documents, document);
    else
        TRY(take_record(documents, wait, document, err));
    documents->n_taken += document->number != 0;
    if (documents->ended && documents->n_taken == 0)
        return FAIL(err, IDEM_ERR_ARGUMENT, "%s: nothing to score: it is empty", documents->input->name);
    return IDEM_OK;
}

void documents_report(const struct documents *documents, size_t number, const idem_error *error) {
    const char *name = documents->input->name;
    if (!documents->plain)
        notice("%s, line %zu: %s", name, number, error->message);
    else if (documents->window < documents->n_ids)
        notice("%s, window %zu: %s", name, number, error->message);
    else
        notice("%s: %s%s", name, error->message,
               error->status == IDEM_ERR_CONTEXT ? "; --window N scores it in pieces" : "");
}
