#include "server/api/decisions/decision.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/json/image_part.h"
#include "base/numerics.h"
#include "server/api/decisions/decider.h"

idem_status decision_open(struct decision *decision, struct exchange *exchange, size_t n_prompts,
                          idem_error *err) {
    const struct decider *decider = exchange->service->decider;
    *decision = (struct decision){.request = decider_request(decider)};
    if (decider->unusable.status != IDEM_OK)
        return FAIL(err, decider->unusable.status, "%s", decider->unusable.message);
    TRY(jobs_read_salt(exchange, &decision->request.cache_salt, err));
    TRY(jobs_open(&decision->jobs, exchange, n_prompts, err));
    decision->prompts = calloc(MAX(n_prompts, 1), sizeof *decision->prompts);
    decision->scores = calloc(MAX(n_prompts, 1), sizeof *decision->scores);
    return decision->prompts && decision->scores ? IDEM_OK : FAIL_NO_MEMORY(err, "the scores");
}

void decision_close(struct decision *decision) {
    jobs_close(&decision->jobs);
    for (size_t i = 0; i < decision->n_prompts; i++) free(decision->prompts[i]);
    free(decision->prompts);
    album_free(&decision->album);
    idem_free(decision->head);
    free(decision->scores);
}

/* Of the client's text, which stays text, between parts of the frame. Frees the text. */
static idem_status tokenize(struct decision *decision, const char *before, struct buffer *text,
                            const char *after, int32_t **ids, size_t *n_ids, idem_error *err) {
    struct exchange *exchange = decision->jobs.exchange;
    const idem_text_piece pieces[] = {{before, strlen(before), IDEM_TAGS_ALL},
                                      {text->data, text->size, IDEM_TAGS_NO_CONTROL},
                                      {after, strlen(after), IDEM_TAGS_ALL}};
    size_t n_bytes = strlen(before) + text->size + strlen(after);
    idem_status status =
        text->failed ? FAIL_NO_MEMORY(err, "a prompt") : exchange_start_tokenizing(exchange, n_bytes, err);
    if (status == IDEM_OK) {
        status = idem_tokenize_pieces(exchange->service->model, pieces, COUNT_OF(pieces), ids, n_ids, err);
        exchange_end_tokenizing(exchange, n_bytes, *n_ids);
    }
    buffer_free(text);
    return status;
}

/* Sets *name, unless the value is no image and stays. */
static idem_status take_images(struct decision *decision, json_t *value, json_t **name, idem_error *err) {
    *name = NULL;
    if (is_image_part(value)) {
        idem_error cause;
        size_t number = album_count(&decision->album) + 1;
        if (album_add(&decision->album, decision->jobs.exchange, value, &cause) != IDEM_OK)
            return cause.status == IDEM_ERR_CONTEXT
                       ? error_pass_on(&cause, err)
                       : FAIL(err, cause.status, "image %zu of 'state': %s", number, cause.message);
        *name = json_sprintf("Picture %zu", number);
        return *name ? IDEM_OK : FAIL_NO_MEMORY(err, "the state");
    }
    json_t *inner;
    for (size_t i = 0; i < json_array_size(value); i++) {
        TRY(take_images(decision, json_array_get(value, i), &inner, err));
        if (inner) json_array_set_new(value, i, inner);
    }
    for (void *at = json_object_iter(value); at; at = json_object_iter_next(value, at)) {
        TRY(take_images(decision, json_object_iter_value(at), &inner, err));
        if (inner) json_object_iter_set_new(value, at, inner);
    }
    return IDEM_OK;
}

idem_status decision_take_images(struct decision *decision, json_t *owner, const char *key, idem_error *err) {
    json_t *name;
    TRY(take_images(decision, json_object_get(owner, key), &name, err));
    if (name) json_object_iter_set_new(owner, json_object_iter_at(owner, key), name);
    decision->request.images = album_images(&decision->album);
    decision->request.n_images = album_count(&decision->album);
    return IDEM_OK;
}

/* A long state is tokenized once, not once for each option. No pre-tokenizer that idem runs lets a piece span
 * a letter and the colon after it, so cutting there gives the tokens of the whole string. */
idem_status decision_set_state(struct decision *decision, const struct buffer *state, idem_error *err) {
    const struct service *service = decision->jobs.exchange->service;
    const idem_request *request = &decision->request;
    struct buffer frame = {0}, text = {.failed = state->failed};
    buffer_printf(&frame, "%sContext:\n", service->decider->prefix);
    for (size_t i = 0; i < request->n_images; i++)
        buffer_printf(&frame, "Picture %zu: " IDEM_IMAGE_TAGS "\n", i + 1);
    buffer_append(&text, state->data, state->size);
    buffer_append_text(&text, "\n\nQuestion");
    text.failed |= frame.failed;
    idem_free(decision->head);
    decision->head = NULL;
    idem_status status = tokenize(decision, frame.failed ? "" : frame.data, &text, "", &decision->head,
                                  &decision->n_head, err);
    buffer_free(&frame);
    TRY(status);
    return idem_repeat_pads(service->model, request->images, request->n_images, &decision->head,
                            &decision->n_head, err);
}

static idem_status add_prompt(struct decision *decision, const int32_t *tail, size_t n_tail,
                              idem_error *err) {
    size_t max_length = decision->jobs.exchange->service->decider->max_length;
    decision->request.n_prompt = decision->n_head + n_tail;
    if (decision->request.n_prompt > max_length)
        return FAIL(err, IDEM_ERR_CONTEXT,
                    "prompt is too long: %zu tokens > %zu maximum, which is the max_length of the model's "
                    "decision head",
                    decision->request.n_prompt, max_length);
    int32_t *prompt = malloc(decision->request.n_prompt * sizeof *prompt);
    if (!prompt) return FAIL_NO_MEMORY(err, "a prompt");
    memcpy(prompt, decision->head, decision->n_head * sizeof *prompt);
    memcpy(prompt + decision->n_head, tail, n_tail * sizeof *prompt);
    decision->request.prompt = decision->prompts[decision->n_prompts++] = prompt;
    decision->n_input_tokens += decision->request.n_prompt;
    return jobs_add(&decision->jobs, &decision->request, err);
}

idem_status decision_ask(struct decision *decision, const struct buffer *question,
                         const struct buffer *option, idem_error *err) {
    struct buffer text = {.failed = question->failed || (option && option->failed)};
    buffer_append_text(&text, ": ");
    buffer_append(&text, question->data, question->size);
    if (option) {
        buffer_append_text(&text, "\nProposed answer: ");
        buffer_append(&text, option->data, option->size);
    }
    buffer_printf(&text, "\n%s Answer Yes or No.",
                  option ? "Is this proposed answer correct?" : "Is the answer to this question yes?");
    int32_t *tail;
    size_t n_tail;
    TRY(tokenize(decision, "", &text, decision->jobs.exchange->service->decider->suffix, &tail, &n_tail,
                 err));
    idem_status status = add_prompt(decision, tail, n_tail, err);
    idem_free(tail);
    return status;
}

idem_status decision_run(struct decision *decision, idem_error *err) {
    const struct task_list *list = &decision->jobs.list;
    jobs_start(&decision->jobs, false);
    for (size_t i = 0; i < list->n_tasks; i++) {
        while (!list->tasks[i].seen.finish) TRY(jobs_wait(&decision->jobs, clock_seconds() + 60, err));
        decision->scores[i] = decider_score(decision->jobs.exchange->service->decider, list->tasks[i].last);
        if (!isfinite(decision->scores[i]))
            return FAIL(err, IDEM_ERR_NOT_FINITE, "the score of prompt %zu is not finite (NaN or infinity)",
                        i);
    }
    return IDEM_OK;
}

double decision_probability(double score) { return 1 / (1 + fixed_exp(-score)); }
