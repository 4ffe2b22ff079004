/* POST /v1/rerank: one yes-or-no question for each document. */
#include <stdlib.h>

#include "base/json/python.h"
#include "server/api/decisions/decision.h"
#include "server/api/routes.h"
#include "server/http/body.h"

static const struct unsupported_field UNSUPPORTED[] = {{"max_tokens_per_doc", NULL},
                                                       {"max_chunks_per_doc", NULL},
                                                       {"truncate_prompt_tokens", NULL},
                                                       {"rank_fields", NULL}};

struct ranking {
    json_t *query, *documents;
    int64_t top_n;
    bool return_documents;
};

/* A string, or an object with one as its "text"; otherwise NULL. */
static json_t *document_text(const struct ranking *ranking, size_t index) {
    json_t *document = json_array_get(ranking->documents, index);
    json_t *text = json_is_object(document) ? json_object_get(document, "text") : document;
    return json_is_string(text) ? text : NULL;
}

static idem_status read_ranking(const struct fields *body, struct ranking *ranking) {
    *ranking = (struct ranking){.query = field_get(body, "query"), .documents = field_get(body, "documents")};
    TRY(fields_refuse_unsupported(body, UNSUPPORTED, COUNT_OF(UNSUPPORTED)));
    if (!json_is_string(ranking->query)) return field_refuse(body, "query", "a string");
    if (!json_is_array(ranking->documents)) return field_refuse(body, "documents", "a list");
    for (size_t i = 0; i < json_array_size(ranking->documents); i++)
        if (!document_text(ranking, i))
            return FAIL(body->err, IDEM_ERR_ARGUMENT,
                        "'documents[%zu]' must be a string, or an object with a \"text\"", i);
    TRY(field_bool(body, "return_documents", &ranking->return_documents));
    return field_int(body, "top_n", 0, INT32_MAX, &ranking->top_n);
}

/* The query comes first, so that the prompts share it. */
static idem_status ask_about(struct decision *decision, const struct ranking *ranking, size_t index,
                             idem_error *err) {
    struct buffer state = {0}, question = {0};
    buffer_append_text(&state, "Query: ");
    python_json_append_text(&state, ranking->query, KEYS_SORTED);
    buffer_append_text(&state, "\n\nDocument: ");
    python_json_append_text(&state, document_text(ranking, index), KEYS_SORTED);
    buffer_append_text(&question, "Is the document relevant to the query?");
    idem_status status = decision_set_state(decision, &state, err);
    if (status == IDEM_OK) status = decision_ask(decision, &question, NULL, err);
    buffer_free(&state);
    buffer_free(&question);
    return status;
}

/* Pointers into one array of scores: the highest first, ties to the earlier. */
static int compare_places(const void *a, const void *b) {
    const double *left = *(const double *const *)a, *right = *(const double *const *)b;
    if (*left != *right) return *left > *right ? -1 : 1;
    return (left > right) - (left < right);
}

static void write_result(const struct ranking *ranking, size_t index, double score, struct buffer *out) {
    json_begin(out, NULL, '{');
    json_put_int(out, "index", (int64_t)index);
    json_put_double(out, "relevance_score", decision_probability(score));
    if (ranking->return_documents) {
        const json_t *text = document_text(ranking, index);
        json_begin(out, "document", '{');
        json_put_bytes(out, "text", json_string_value(text), json_string_length(text));
        json_end(out, '}');
    }
    json_end(out, '}');
}

static idem_status write_ranking(struct exchange *exchange, const struct ranking *ranking,
                                 const struct decision *decision, idem_error *err) {
    size_t n_results = decision->n_prompts;
    const double **places = malloc((n_results + 1) * sizeof *places);
    if (!places) return FAIL_NO_MEMORY(err, "the ranking");
    for (size_t i = 0; i < n_results; i++) places[i] = &decision->scores[i];
    qsort(places, n_results, sizeof *places, compare_places);
    if (ranking->top_n) n_results = MIN(n_results, (size_t)ranking->top_n);
    struct buffer *out = &exchange->out;
    json_begin(out, NULL, '{');
    json_put_text(out, "model", exchange->service->info->name);
    json_begin(out, "results", '[');
    for (size_t i = 0; i < n_results; i++) {
        write_result(ranking, (size_t)(places[i] - decision->scores), *places[i], out);
        exchange_spill(exchange);
    }
    json_end(out, ']');
    jobs_put_saturation(&decision->jobs);
    json_begin(out, "usage", '{');
    json_put_int(out, "total_tokens", (int64_t)decision->n_input_tokens);
    json_end(out, '}');
    json_end(out, '}');
    free(places);
    return IDEM_OK;
}

idem_status route_rerank(struct exchange *exchange, idem_error *err) {
    struct ranking ranking;
    TRY(read_ranking(&(struct fields){exchange->body, "", err}, &ranking));
    size_t n_documents = json_array_size(ranking.documents);
    struct decision decision;
    idem_status status = decision_open(&decision, exchange, n_documents, err);
    for (size_t i = 0; i < n_documents && status == IDEM_OK; i++)
        status = ask_about(&decision, &ranking, i, err);
    if (status == IDEM_OK) status = decision_run(&decision, err);
    if (status == IDEM_OK) status = write_ranking(exchange, &ranking, &decision, err);
    decision_close(&decision);
    return status;
}
