#include "server/http/exchange.h"

#include <event2/buffer.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "server/http/body.h"
#include "server/http/connections.h"
#include "server/http/history_body.h"
#include "server/http/stored_state.h"
#include "server/limits.h"

enum { STACK_BYTES = 1 << 20, SPILL_BYTES = 64 << 10 };

#define JSON_TYPE "application/json"

struct exchange_state {
    struct exchange exchange; /* first, so that one pointer is both */
    char client[64];
    double start_seconds;

    /* The event loop's. */
    struct connection *connection; /* NULL once the client has left */
    struct event *has_output;
    pthread_t thread;
    int *n_running;

    /* The thread's. */
    struct evbuffer *raw_body;
    bool uses_events, in_event, has_sent;

    pthread_mutex_t lock;
    pthread_cond_t has_room;
    struct buffer outbox;
    size_t n_unsent; /* taken from the outbox, and not yet gone out */
    int status;
    const char *content_type;
    bool ended, broken; /* broken: the reply is cut short, and the client must be able to tell */
};

static struct exchange_state *state_of(struct exchange *exchange) {
    return (struct exchange_state *)exchange;
}

static idem_status check_client(const struct exchange_state *state, idem_error *err) {
    return state->exchange.gone
               ? FAIL(err, IDEM_ERR_NETWORK, "the connection closed before the reply was complete")
               : IDEM_OK;
}

/* ---- Budgets ---- */

idem_status exchange_reserve(struct exchange *exchange, enum budget_kind kind, size_t amount,
                             idem_error *err) {
    return account_reserve(&exchange->accounts[kind], amount, err);
}

static void release(struct exchange *exchange, enum budget_kind kind, size_t amount) {
    account_release(&exchange->accounts[kind], amount);
}

idem_status exchange_start_tokenizing(struct exchange *exchange, size_t n_bytes, idem_error *err) {
    TRY(check_client(state_of(exchange), err));
    return exchange_reserve(exchange, BUDGET_BYTES, n_bytes * COST_OF_TOKENIZED_BYTE, err);
}

void exchange_end_tokenizing(struct exchange *exchange, size_t n_bytes, size_t n_ids) {
    release(exchange, BUDGET_BYTES, n_bytes * COST_OF_TOKENIZED_BYTE - MIN(n_ids, n_bytes) * sizeof(int32_t));
}

idem_status exchange_tokenize(struct exchange *exchange, const char *text, size_t n_bytes, int32_t **ids,
                              size_t *n_ids, idem_error *err) {
    *ids = NULL;
    TRY(exchange_start_tokenizing(exchange, n_bytes, err));
    idem_status status = idem_tokenize(exchange->service->model, text, n_bytes, ids, n_ids, err);
    exchange_end_tokenizing(exchange, n_bytes, *n_ids);
    return status;
}

/* ---- Waiting and writing ---- */

idem_status exchange_sleep(struct exchange *exchange, double until, idem_error *err) {
    TRY(check_client(state_of(exchange), err));
    time_t whole = (time_t)until;
    sem_clockwait(&exchange->wake, CLOCK_MONOTONIC,
                  &(struct timespec){whole, (long)((until - (double)whole) * 1e9)});
    while (sem_trywait(&exchange->wake) == 0) continue;
    return check_client(state_of(exchange), err);
}

/* Moves the first n_bytes of `out` to the outbox, framed as part of an event if the reply is a stream. */
static void post(struct exchange_state *state, size_t n_bytes, bool ends_document) {
    struct buffer *out = &state->exchange.out;
    if (state->uses_events && !state->in_event) {
        if (state->exchange.event_name)
            buffer_printf(&state->outbox, "event: %s\n", state->exchange.event_name);
        buffer_append_text(&state->outbox, "data: ");
    }
    buffer_append(&state->outbox, out->data, n_bytes);
    if (state->uses_events && ends_document) buffer_append_text(&state->outbox, "\n\n");
    state->in_event = !ends_document;
    state->broken |= out->failed || state->outbox.failed;
    state->content_type = state->uses_events ? "text/event-stream" : state->exchange.content_type;
    state->has_sent = true;
    if (out->data) memmove(out->data, out->data + n_bytes, out->size - n_bytes + 1);
    out->size -= n_bytes;
}

static void send_part(struct exchange_state *state, size_t n_bytes, bool ends_document) {
    gate_release_engine(&state->exchange.deployment->gate, &state->exchange.visit);
    pthread_mutex_lock(&state->lock);
    post(state, n_bytes, ends_document);
    event_active(state->has_output, 0, 0);
    while (state->outbox.size + state->n_unsent > MAX_UNSENT_BYTES && !state->exchange.gone)
        pthread_cond_wait(&state->has_room, &state->lock);
    if (state->exchange.gone) buffer_clear(&state->outbox);
    pthread_mutex_unlock(&state->lock);
}

/* The last byte stays, since the JSON writer looks at it to place a comma. */
void exchange_spill(struct exchange *exchange) {
    if (exchange->out.size > SPILL_BYTES) send_part(state_of(exchange), exchange->out.size - 1, false);
}

void exchange_put_ids(struct exchange *exchange, const char *key, const int32_t *ids, size_t n_ids) {
    json_begin(&exchange->out, key, '[');
    for (size_t i = 0; i < n_ids; i++) {
        json_put_int(&exchange->out, NULL, ids[i]);
        exchange_spill(exchange);
    }
    json_end(&exchange->out, ']');
}

void exchange_use_events(struct exchange *exchange) { state_of(exchange)->uses_events = true; }

idem_status exchange_send_event(struct exchange *exchange, idem_error *err) {
    send_part(state_of(exchange), exchange->out.size, true);
    return check_client(state_of(exchange), err);
}

/* ---- The thread ---- */

static idem_status read_body(struct exchange_state *state, idem_error *err) {
    size_t n_bytes = evbuffer_get_length(state->raw_body), cost;
    const char *text = n_bytes ? (const char *)evbuffer_pullup(state->raw_body, -1) : "";
    if (!text) return FAIL_NO_MEMORY(err, "the request");
    TRY(body_measure("the body", text, n_bytes, &cost, err));
    TRY(exchange_reserve(&state->exchange, BUDGET_BYTES, cost, err));
    idem_status status =
        body_parse("the body", text, n_bytes, &state->exchange.body, &state->exchange.spellings, err);
    if (status == IDEM_ERR_ARGUMENT)
        status = history_body_read(&state->exchange, (struct view){text, n_bytes}, err);
    evbuffer_drain(state->raw_body, n_bytes);
    return status;
}

static int http_status(const struct exchange_state *state, idem_status status) {
    switch (status) {
    case IDEM_OK: return HTTP_OK;
    case IDEM_ERR_ARGUMENT:
    case IDEM_ERR_UNSUPPORTED:
    case IDEM_ERR_CONTEXT:
        return state->exchange.body && state->exchange.route->invalid_status
                   ? state->exchange.route->invalid_status
                   : HTTP_BADREQUEST;
    case IDEM_ERR_MEMORY:
    case IDEM_ERR_DEVICE: return HTTP_SERVUNAVAIL;
    case IDEM_ERR_NETWORK: return STATUS_CLIENT_GONE;
    default: return HTTP_INTERNAL;
    }
}

/* Hands over the rest of the reply. In a stream that has begun, an error is one more event. */
static void end_reply(struct exchange_state *state, int status, const idem_error *error) {
    struct exchange *exchange = &state->exchange;
    pthread_mutex_lock(&state->lock);
    if (error && !exchange->has_told_error) {
        state->broken |= state->in_event;
        if (!state->has_sent) {
            state->status = status;
            state->uses_events = false;
            exchange->content_type = JSON_TYPE;
        }
        buffer_clear(&exchange->out);
        exchange->event_name = state->exchange.route->error_form == ERRORS_OF_ANTHROPIC ? "error" : NULL;
        if (error->status == IDEM_ERR_CONTEXT) exchange->error_code = "context_length_exceeded";
        report_error(&exchange->out, exchange->route->error_form, status, exchange->error_code,
                     error->message);
    }
    if (exchange->out.size || !state->uses_events) post(state, exchange->out.size, true);
    state->ended = true;
    pthread_mutex_unlock(&state->lock);
    event_active(state->has_output, 0, 0);
}

static idem_status find_service(struct exchange *exchange, bool may_run_jobs, idem_error *err) {
    struct gate *gate = &exchange->deployment->gate;
    if (!may_run_jobs) gate_look(gate, &exchange->visit);
    while (!gate_enter(gate, &exchange->visit, &exchange->wake))
        TRY(exchange_sleep(exchange, clock_seconds() + 60, err));
    exchange->service = exchange->visit.service;
    return IDEM_OK;
}

static void *run_exchange(void *argument) {
    struct exchange_state *state = argument;
    struct exchange *exchange = &state->exchange;
    idem_error error;
    bool is_post = strcmp(exchange->route->method, "POST") == 0, is_command = exchange->route->is_command;
    bool has_body = is_post && (!is_command || evbuffer_get_length(state->raw_body));
    idem_status status = has_body ? read_body(state, &error) : IDEM_OK;
    if (status == IDEM_OK && !is_command) status = find_service(exchange, is_post, &error);
    if (status == IDEM_OK) status = stored_state_refuse(exchange->body, &exchange->error_code, &error);
    if (status == IDEM_OK) status = state->exchange.route->answer(exchange, &error);
    if (status == IDEM_OK && exchange->out.failed) status = FAIL_NO_MEMORY(&error, "the reply");
    if (status == IDEM_OK) exchange_spill(exchange); /* a long reply keeps its reservation until it is read */
    if (status == IDEM_OK) status = check_client(state, &error);
    const struct log_entry entry = {.client = state->client,
                                    .method = state->exchange.route->method,
                                    .path = state->exchange.route->path,
                                    .error = status == IDEM_OK ? NULL : error.message,
                                    .status = http_status(state, status),
                                    .seconds = clock_seconds() - state->start_seconds,
                                    .tally = exchange->tally};
    json_decref(exchange->body);
    json_decref(exchange->spellings);
    /* First, so that a client that has its reply finds the room free and the request counted. */
    for (int kind = 0; kind < N_BUDGETS; kind++) release(exchange, kind, exchange->accounts[kind].n_held);
    gate_leave(&exchange->deployment->gate, &exchange->visit);
    deployment_record(exchange->deployment, &entry);
    end_reply(state, entry.status, status == IDEM_OK ? NULL : &error);
    return NULL;
}

/* ---- On the event loop's thread ---- */

static void free_state(struct exchange_state *state) {
    if (state->has_output) event_free(state->has_output);
    if (state->raw_body) evbuffer_free(state->raw_body);
    buffer_free(&state->exchange.out);
    buffer_free(&state->outbox);
    sem_destroy(&state->exchange.wake);
    free(state);
}

static void on_sent(void *user) {
    struct exchange_state *state = user;
    pthread_mutex_lock(&state->lock);
    state->n_unsent = 0;
    pthread_cond_signal(&state->has_room);
    pthread_mutex_unlock(&state->lock);
}

static void on_gone(void *user) {
    struct exchange_state *state = user;
    state->connection = NULL;
    state->exchange.gone = true;
    on_sent(state);
    sem_post(&state->exchange.wake);
}

static void on_output(evutil_socket_t fd, short what, void *user) {
    (void)fd, (void)what;
    struct exchange_state *state = user;
    pthread_mutex_lock(&state->lock);
    struct buffer taken = state->outbox;
    const struct reply_part part = {state->status, state->content_type, taken.data, taken.size, state->ended};
    bool broken = state->broken;
    state->outbox = (struct buffer){0};
    state->n_unsent += taken.size;
    pthread_mutex_unlock(&state->lock);

    if (state->connection && broken)
        connection_drop(state->connection);
    else if (state->connection && (part.n_bytes || part.is_last))
        connection_send(state->connection, &part);
    buffer_free(&taken);
    if (!part.is_last) return;
    pthread_join(state->thread, NULL);
    --*state->n_running;
    free_state(state);
}

static bool start_thread(struct exchange_state *state) {
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes) != 0) return false;
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    bool started = pthread_create(&state->thread, &attributes, run_exchange, state) == 0;
    pthread_attr_destroy(&attributes);
    return started;
}

idem_status exchange_start(struct deployment *deployment, const struct route *route,
                           const struct tenant *tenant, struct event_base *base,
                           struct connection *connection, struct evhttp_request *request, int *n_running,
                           idem_error *err) {
    struct exchange_state *state = malloc(sizeof *state);
    if (!state) return FAIL_NO_MEMORY(err, "the request");
    *state = (struct exchange_state){
        .exchange = {.deployment = deployment, .route = route, .tenant = tenant, .content_type = JSON_TYPE},
        .start_seconds = clock_seconds(),
        .connection = connection,
        .has_output = event_new(base, -1, 0, on_output, state),
        .n_running = n_running,
        .raw_body = evbuffer_new(),
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .has_room = PTHREAD_COND_INITIALIZER,
        .status = HTTP_OK};
    snprintf(state->client, sizeof state->client, "%s", connection_client(connection));
    for (int kind = 0; kind < N_BUDGETS; kind++)
        state->exchange.accounts[kind].budget = &deployment->budgets[kind];
    sem_init(&state->exchange.wake, 0, 0);
    if (!state->has_output || !state->raw_body ||
        evbuffer_add_buffer(state->raw_body, evhttp_request_get_input_buffer(request)) != 0 ||
        !start_thread(state)) {
        free_state(state);
        return FAIL(err, IDEM_ERR_MEMORY, "the server has no memory or thread for the request; try again");
    }
    connection_watch(connection, (struct connection_watcher){on_sent, on_gone, state});
    ++*n_running;
    return IDEM_OK;
}
