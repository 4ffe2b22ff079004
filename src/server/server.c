#include "server/server.h"

#include <event2/thread.h>
#include <openssl/crypto.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "server/api/routes.h"
#include "server/engine/runner.h"
#include "server/http/connections.h"
#include "server/http/listener.h"

static const int STOP_SIGNALS[] = {SIGTERM, SIGINT};

static const struct route ROUTES[] = {
    {"POST", "/v1/completions", .answer = route_completions},
    {"POST", "/v1/chat/completions", .answer = route_chat_completions},
    {"POST", "/v1/messages", route_messages, .error_form = ERRORS_OF_ANTHROPIC},
    {"POST", "/v1/messages/count_tokens", route_count_tokens, .error_form = ERRORS_OF_ANTHROPIC},
    {"POST", "/v1/responses", .answer = route_responses},
    {"POST", "/v1/completions/render", route_completions, .only_renders = true},
    {"POST", "/v1/chat/completions/render", route_chat_completions, .only_renders = true},
    {"POST", "/v1/messages/render", route_messages, .error_form = ERRORS_OF_ANTHROPIC, .only_renders = true},
    {"POST", "/v1/responses/render", route_responses, .only_renders = true},
    {"POST", "/v1/systemone", route_systemone, .invalid_status = 422},
    {"POST", "/v1/rerank", .answer = route_rerank},
    {"POST", "/tokenize", .answer = route_tokenize},
    {"POST", "/detokenize", .answer = route_detokenize},
    {"GET", "/tokenizer_info", .answer = route_tokenizer_info},
    {"GET", "/v1/models", .answer = route_models},
    {"GET", "/metrics", .answer = route_metrics},
    {"GET", "/health", route_health, .is_public = true},
};

struct server {
    const char *api_key;
    struct event_base *base;
    struct listener listener;
    struct connections *connections;
    struct service service;
    struct event *signals[COUNT_OF(STOP_SIGNALS)], *drain_timer;
    int n_exchanges;
    bool draining;
};

/* ---- Requests ---- */

/* The time depends on the length of what was given, and on nothing in the key's bytes. */
static bool is_key(const char *given, const char *key) {
    if (!given) return false;
    size_t n_bytes = strlen(given);
    bool same_length = n_bytes == strlen(key);
    return (CRYPTO_memcmp(given, same_length ? key : given, n_bytes) == 0) & same_length;
}

static bool is_authorized(const struct server *server, struct evhttp_request *request) {
    static const char SCHEME[] = "Bearer ";
    if (!server->api_key) return true;
    const struct evkeyvalq *headers = evhttp_request_get_input_headers(request);
    const char *header = evhttp_find_header(headers, "Authorization");
    const char *bearer =
        header && strncasecmp(header, SCHEME, strlen(SCHEME)) == 0 ? header + strlen(SCHEME) : NULL;
    return is_key(bearer, server->api_key) ||
           is_key(evhttp_find_header(headers, "X-Api-Key"), server->api_key);
}

static const struct route *find_route(const char *path) {
    for (size_t i = 0; i < COUNT_OF(ROUTES); i++)
        if (strcmp(ROUTES[i].path, path) == 0) return &ROUTES[i];
    return NULL;
}

static void turn_away(struct server *server, struct connection *connection, struct log_entry entry,
                      int status, const char *message) {
    entry.status = status;
    entry.error = message;
    service_record(&server->service, &entry);
    struct buffer body = {0};
    const struct route *route = find_route(entry.path);
    report_error(&body, route ? route->error_form : ERRORS_OF_OPENAI, status,
                 status == 401 ? "invalid_api_key" : NULL, message);
    connection_send(connection, &(struct reply_part){status, "application/json", body.data, body.size, true});
    buffer_free(&body);
}

static void on_request(void *user, struct connection *connection, struct evhttp_request *request) {
    struct server *server = user;
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));
    const struct log_entry entry = {.client = connection_client(connection),
                                    .method = evhttp_request_get_command(request) == EVHTTP_REQ_GET ? "GET"
                                                                                                    : "POST",
                                    .path = path ? path : ""};
    const struct route *route = find_route(entry.path);
    server->service.n_connections = connections_count(server->connections);
    idem_error error;
    if (!(route && route->is_public) && !is_authorized(server, request)) {
        turn_away(server, connection, entry, 401,
                  "the API key is missing or wrong; send Authorization: Bearer KEY");
    } else if (!route) {
        turn_away(
            server, connection, entry, HTTP_NOTFOUND,
            "no such route; the base URL for OpenAI clients ends in /v1, and that for Anthropic's does not");
    } else if (strcmp(route->method, entry.method) != 0) {
        evhttp_add_header(evhttp_request_get_output_headers(request), "Allow", route->method);
        error_set(&error, IDEM_ERR_ARGUMENT, "%s takes %s", route->path, route->method);
        turn_away(server, connection, entry, HTTP_BADMETHOD, error.message);
    } else if (server->draining) {
        turn_away(server, connection, entry, HTTP_SERVUNAVAIL, "the server is shutting down");
    } else if (exchange_start(&server->service, route, server->base, connection, request,
                              &server->n_exchanges, &error) != IDEM_OK) {
        turn_away(server, connection, entry, HTTP_SERVUNAVAIL, error.message);
    }
}

static void on_refusal(void *user, const char *client, int status, const char *message) {
    struct server *server = user;
    service_record(&server->service,
                   &(struct log_entry){.client = client, .status = status, .error = message});
}

/* ---- Starting and stopping ---- */

static void on_drain_timer(evutil_socket_t fd, short what, void *user) {
    (void)fd, (void)what;
    struct server *server = user;
    if (server->n_exchanges == 0 && !connections_answering(server->connections))
        event_base_loopexit(server->base, NULL);
}

static void on_signal(evutil_socket_t signal_number, short what, void *user) {
    (void)signal_number, (void)what;
    struct server *server = user;
    if (server->draining) {
        connections_cut_off(server->connections);
        return;
    }
    server->draining = true;
    connections_stop_accepting(server->connections);
    if (server->n_exchanges)
        fputs("idem: finishing the requests in progress; a second signal cuts them off\n", stderr);
    evtimer_add(server->drain_timer, &(struct timeval){.tv_usec = 20000});
}

static idem_status open_socket(struct server *server, const struct server_options *options, idem_error *err) {
    json_object_seed(0); /* before there are threads to race for it */
    if (evthread_use_pthreads() == 0) server->base = event_base_new();
    if (!server->base) return FAIL(err, IDEM_ERR_IO, "cannot start libevent");
    TRY(listener_open(options->host, options->port, &server->listener, err));
    const struct connections_options settings = {options->timeout_seconds, on_request, on_refusal, server};
    return connections_open(server->base, server->listener.socket, &settings, &server->connections, err);
}

idem_status server_open(const struct server_options *options, struct server **out, idem_error *err) {
    struct server *server = *out = calloc(1, sizeof *server);
    if (!server) return FAIL_NO_MEMORY(err, "the server");
    server->api_key = options->api_key;
    idem_status status = open_socket(server, options, err);
    if (status != IDEM_OK) {
        server_close(server);
        *out = NULL;
    }
    return status;
}

/* Signals are caught only from here on, so that until now one ends the program at once. */
idem_status server_load(struct server *server, const idem_model *model, const idem_engine_options *options,
                        idem_error *err) {
    TRY(service_open(&server->service, model, options, err));
    signal(SIGPIPE, SIG_IGN);
    server->drain_timer = event_new(server->base, -1, EV_PERSIST, on_drain_timer, server);
    bool ready = server->drain_timer;
    for (size_t i = 0; i < COUNT_OF(STOP_SIGNALS) && ready; i++) {
        server->signals[i] = evsignal_new(server->base, STOP_SIGNALS[i], on_signal, server);
        ready = server->signals[i] && evsignal_add(server->signals[i], NULL) == 0;
    }
    return ready ? IDEM_OK : FAIL(err, IDEM_ERR_IO, "cannot catch signals");
}

const idem_plan *server_plan(const struct server *server) { return runner_plan(server->service.runner); }

const char *server_url(const struct server *server) { return server->listener.url; }

bool server_is_local(const struct server *server) { return server->listener.is_local; }

idem_status server_run(struct server *server, idem_error *err) {
    return event_base_dispatch(server->base) == 0 ? IDEM_OK
                                                  : FAIL(err, IDEM_ERR_IO, "libevent's loop failed");
}

void server_close(struct server *server) {
    if (!server) return;
    connections_close(server->connections);
    service_close(&server->service);
    for (size_t i = 0; i < COUNT_OF(STOP_SIGNALS); i++)
        if (server->signals[i]) event_free(server->signals[i]);
    if (server->drain_timer) event_free(server->drain_timer);
    if (server->base) event_base_free(server->base);
    free(server);
}
