/* POST /v1/systemone: typed questions about one state, answered with probabilities. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/json/python.h"
#include "base/numerics.h"
#include "server/api/decisions/decision.h"
#include "server/api/routes.h"
#include "server/http/body.h"

enum { MAX_OPTIONS = 255, MIN_LEVELS = 2, MAX_LEVELS = 10 };
enum question_type { CHOICE, SCORE, NOUL, N_TYPES };

static const char *const TYPE_NAMES[N_TYPES] = {"choice", "score", "noul"};

struct question {
    const char *id;
    enum question_type type;
    json_t *instructions, *criteria; /* a noul's criteria may be NULL */
    size_t n_prompts;
};

/* ---- Reading ---- */

static idem_status check_criteria(const struct fields *fields, struct question *question) {
    json_t *criteria = question->criteria;
    const struct fields meanings = {criteria, "", NULL};
    switch (question->type) {
    case CHOICE:
        question->n_prompts = json_object_size(criteria);
        if (question->n_prompts >= 1 && question->n_prompts <= MAX_OPTIONS) return IDEM_OK;
        return field_refuse(fields, "criteria",
                            "an object of 1 to 255 options, each with a description or null");
    case SCORE:
        question->n_prompts = json_array_size(criteria);
        if (question->n_prompts >= MIN_LEVELS && question->n_prompts <= MAX_LEVELS) return IDEM_OK;
        return field_refuse(fields, "criteria", "a list of 2 to 10 levels");
    default:
        question->n_prompts = 1;
        if (!criteria || (json_object_size(criteria) == 2 && field_get(&meanings, "true") &&
                          field_get(&meanings, "false")))
            return IDEM_OK;
        return field_refuse(fields, "criteria", "null, or an object that describes \"true\" and \"false\"");
    }
}

static idem_status read_question(const char *id, json_t *given, struct question *question, idem_error *err) {
    char prefix[128];
    snprintf(prefix, sizeof prefix, "questions.%.100s.", id);
    const struct fields fields = {given, prefix, err};
    const char *type = "";
    *question = (struct question){.id = id,
                                  .instructions = field_get(&fields, "instructions"),
                                  .criteria = field_get(&fields, "criteria")};
    TRY(field_text(&fields, "type", &type));
    while (question->type < N_TYPES && strcmp(type, TYPE_NAMES[question->type]) != 0) question->type++;
    if (question->type == N_TYPES) return field_refuse(&fields, "type", "choice, score or noul");
    if (!question->instructions) return field_refuse(&fields, "instructions", "given");
    return check_criteria(&fields, question);
}

/* ---- Asking ---- */

static void append_value(const struct decision *decision, struct buffer *out, json_t *value) {
    if (json_is_string(value))
        python_json_append_text(out, value, KEYS_SORTED);
    else
        python_json_append_exact(out, value, decision->jobs.exchange->spellings, KEYS_SORTED);
}

static idem_status ask_options(struct decision *decision, const struct question *question,
                               const struct buffer *text, idem_error *err) {
    struct buffer option = {0};
    idem_status status = IDEM_OK;
    void *at = json_object_iter(question->criteria);
    for (size_t i = 0; i < question->n_prompts && status == IDEM_OK; i++) {
        buffer_clear(&option);
        if (question->type == SCORE) {
            append_value(decision, &option, json_array_get(question->criteria, i));
        } else {
            json_t *description = json_object_iter_value(at);
            buffer_printf(&option, "%s%s", json_object_iter_key(at), json_is_null(description) ? "" : ": ");
            if (!json_is_null(description)) append_value(decision, &option, description);
            at = json_object_iter_next(question->criteria, at);
        }
        status = decision_ask(decision, text, &option, err);
    }
    buffer_free(&option);
    return status;
}

static idem_status ask(struct decision *decision, const struct question *question, idem_error *err) {
    struct buffer text = {0};
    append_value(decision, &text, question->instructions);
    if (question->type == NOUL && question->criteria) {
        buffer_append_text(&text, "\nYes means: ");
        append_value(decision, &text, json_object_get(question->criteria, "true"));
        buffer_append_text(&text, "\nNo means: ");
        append_value(decision, &text, json_object_get(question->criteria, "false"));
    }
    idem_status status = question->type == NOUL ? decision_ask(decision, &text, NULL, err)
                                                : ask_options(decision, question, &text, err);
    buffer_free(&text);
    return status;
}

static idem_status set_state(struct decision *decision, json_t *state, idem_error *err) {
    struct buffer text = {0};
    append_value(decision, &text, state);
    idem_status status = decision_set_state(decision, &text, err);
    buffer_free(&text);
    return status;
}

/* ---- Answering ---- */

/* Turns scores into probabilities, and returns the place of the first of the largest. */
static size_t softmax(double *values, size_t n_values) {
    size_t best = 0;
    for (size_t i = 0; i < n_values; i++)
        if (values[i] > values[best]) best = i;
    double top = values[best], sum = 0;
    for (size_t i = 0; i < n_values; i++) sum += values[i] = fixed_exp(values[i] - top);
    for (size_t i = 0; i < n_values; i++) values[i] /= sum;
    return best;
}

static void write_choice(const struct question *question, double *p, struct buffer *out) {
    size_t n = question->n_prompts, best = softmax(p, n), i = 0;
    const char *winner = "";
    json_begin(out, "probabilities", '{');
    for (void *at = json_object_iter(question->criteria); at;
         at = json_object_iter_next(question->criteria, at), i++) {
        json_put_double(out, json_object_iter_key(at), p[i]);
        if (i == best) winner = json_object_iter_key(at);
    }
    json_end(out, '}');
    json_put_text(out, "choice", winner);
    double chance = 1 / (double)n;
    json_put_double(out, "confidence", n == 1 ? 1 : (p[best] - chance) / (1 - chance));
}

static void write_score(const struct question *question, double *p, struct buffer *out) {
    size_t n = question->n_prompts, best = softmax(p, n);
    double mean = 0, spread = 0, even_spread = 0;
    json_begin(out, "probabilities", '{');
    for (size_t i = 0; i < n; i++) {
        json_put_double(out, (char[]){(char)('0' + i), '\0'}, p[i]);
        mean += (double)i * p[i];
        spread += fabs((double)i - (double)best) * p[i];
        even_spread += fabs((double)i - (double)(n - 1) / 2);
    }
    json_end(out, '}');
    json_put_double(out, "score", mean);
    json_put_double(out, "confidence", fmax(0, 1 - spread / (even_spread / (double)n)));
    json_begin(out, "legend", '{');
    for (size_t i = 0; i < n; i++) {
        buffer_printf(out, "%s\"%zu\":", i ? "," : "", i);
        python_json_append(out, json_array_get(question->criteria, i), KEYS_SORTED);
    }
    json_end(out, '}');
}

static void write_answers(struct exchange *exchange, const struct question *questions, size_t n_questions,
                          struct decision *decision) {
    struct buffer *out = &exchange->out;
    double *scores = decision->scores;
    json_begin(out, NULL, '{');
    json_put_text(out, "model", exchange->service->info->name);
    json_begin(out, "answers", '{');
    for (const struct question *question = questions; question < questions + n_questions; question++) {
        json_begin(out, question->id, '{');
        json_put_text(out, "type", TYPE_NAMES[question->type]);
        if (question->type == CHOICE) write_choice(question, scores, out);
        if (question->type == SCORE) write_score(question, scores, out);
        if (question->type == NOUL) json_put_double(out, "noul", decision_probability(*scores));
        json_end(out, '}');
        scores += question->n_prompts;
        exchange_spill(exchange);
    }
    json_end(out, '}');
    jobs_put_saturation(&decision->jobs);
    json_begin(out, "usage", '{');
    json_put_int(out, "input_tokens", (int64_t)decision->n_input_tokens);
    json_put_int(out, "output_tokens", 0);
    json_end(out, '}');
    json_end(out, '}');
}

static idem_status answer(struct exchange *exchange, json_t *given, struct question *questions,
                          struct decision *decision, idem_error *err) {
    size_t n_questions = 0, n_prompts = 0;
    for (void *at = json_object_iter(given); at; at = json_object_iter_next(given, at)) {
        TRY(read_question(json_object_iter_key(at), json_object_iter_value(at), &questions[n_questions],
                          err));
        n_prompts += questions[n_questions++].n_prompts;
    }
    TRY(decision_open(decision, exchange, n_prompts, err));
    TRY(decision_take_images(decision, exchange->body, "state", err));
    TRY(set_state(decision, json_object_get(exchange->body, "state"), err));
    for (size_t i = 0; i < n_questions; i++) TRY(ask(decision, &questions[i], err));
    TRY(decision_run(decision, err));
    write_answers(exchange, questions, n_questions, decision);
    return IDEM_OK;
}

idem_status route_systemone(struct exchange *exchange, idem_error *err) {
    const struct fields body = {exchange->body, "", err};
    json_t *given = field_get(&body, "questions");
    if (!field_get(&body, "state")) return field_refuse(&body, "state", "given");
    if (json_object_size(given) == 0)
        return field_refuse(&body, "questions", "an object of at least one question");
    struct question *questions = calloc(json_object_size(given), sizeof *questions);
    if (!questions) return FAIL_NO_MEMORY(err, "the questions");
    struct decision decision = {0};
    idem_status status = answer(exchange, given, questions, &decision, err);
    decision_close(&decision);
    free(questions);
    return status;
}
