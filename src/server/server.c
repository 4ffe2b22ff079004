#include "server/server.h"

#include <event2/buffer.h>
#include <event2/thread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "server/api/routes.h"
#include "server/http/connections.h"
#include "server/http/keys.h"
#include "server/http/listener.h"
#include "server/http/origins.h"
#include "server/limits.h"
#include "server/page/page.h"
#include "server/reloader.h"

enum { STATUS_NO_KEY = 401, STATUS_FORBIDDEN = 403 };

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
    {"POST", "/v1/embeddings", .answer = route_embeddings},
    {"POST", "/v1/systemone", route_systemone, .invalid_status = 422},
    {"POST", "/v1/rerank", .answer = route_rerank},
    {"POST", "/tokenize", .answer = route_tokenize},
    {"POST", "/detokenize", .answer = route_detokenize},
    {"POST", "/reload", route_reload, .is_command = true},
    {"GET", "/tokenizer_info", .answer = route_tokenizer_info},
    {"GET", "/v1/models", .answer = route_models},
    {"GET", "/v1/models/*", .answer = route_model},
    {"GET", "/metrics", .answer = route_metrics},
    {"GET", "/health", route_health, .is_public = true},
};

struct server {
    struct keys keys;
    struct origins origins;
    int timeout_seconds;
    struct event_base *base;
    struct listener listener;
    struct connections *connections;
    struct deployment deployment;
    struct event *signals[COUNT_OF(STOP_SIGNALS)], *hangup, *failure, *drain_timer;
    int n_exchanges;
    bool draining;
    double last_work_seconds; /* while draining: when the engine last had a job */
};

/* ---- Requests ---- */

static bool has_path(const struct route *route, const char *path) {
    size_t n_fixed = strcspn(route->path, "*");
    if (!route->path[n_fixed]) return strcmp(route->path, path) == 0;
    return strncmp(route->path, path, n_fixed) == 0 && path[n_fixed];
}

static const struct route *find_route(const char *path) {
    for (size_t i = 0; i < COUNT_OF(ROUTES); i++)
        if (has_path(&ROUTES[i], path)) return &ROUTES[i];
    return page_find_route(path);
}

static const char *name_method(const struct evhttp_request *request) {
    switch (evhttp_request_get_command(request)) {
    case EVHTTP_REQ_GET: return "GET";
    case EVHTTP_REQ_POST: return "POST";
    case EVHTTP_REQ_HEAD: return "HEAD";
    case EVHTTP_REQ_PUT: return "PUT";
    case EVHTTP_REQ_DELETE: return "DELETE";
    case EVHTTP_REQ_OPTIONS: return "OPTIONS";
    case EVHTTP_REQ_PATCH: return "PATCH";
    default: return "OTHER";
    }
}

/* Says why in *err, and returns the HTTP status. */
#define REFUSE(err, status, ...) (error_set(err, IDEM_ERR_ARGUMENT, __VA_ARGS__), (status))

/* Hands a request to its route and returns 0, or returns the status of a reply that is due at once. */
static int dispatch(struct server *server, struct connection *connection, struct evhttp_request *request,
                    const struct route *route, idem_error *err) {
    if (origins_admit(&server->origins, request, err) != IDEM_OK) return STATUS_FORBIDDEN;
    if (origins_is_preflight(request))
        return origins_answer_preflight(&server->origins, request, err) == IDEM_OK ? HTTP_NOCONTENT
                                                                                   : STATUS_FORBIDDEN;
    const struct tenant *tenant =
        route && route->is_public
            ? &ANONYMOUS_TENANT
            : keys_find_tenant(&server->keys, evhttp_request_get_input_headers(request));
    if (!tenant)
        return REFUSE(err, STATUS_NO_KEY, "the API key is missing or wrong; send Authorization: Bearer KEY");
    if (!route)
        return REFUSE(
            err, HTTP_NOTFOUND,
            "no such route; the base URL for OpenAI clients ends in /v1, and that for Anthropic's does not");
    if (strcmp(route->method, name_method(request)) != 0) {
        evhttp_add_header(evhttp_request_get_output_headers(request), "Allow", route->method);
        return REFUSE(err, HTTP_BADMETHOD, "%s takes %s", route->path, route->method);
    }
    if (evbuffer_get_length(evhttp_request_get_input_buffer(request)) > MAX_BODY_BYTES)
        return REFUSE(err, HTTP_ENTITYTOOLARGE, "the body has too many bytes (the limit is %d)",
                      MAX_BODY_BYTES);
    if (runner_check(server->deployment.runner, err) != IDEM_OK) return HTTP_SERVUNAVAIL;
    if (server->draining) return REFUSE(err, HTTP_SERVUNAVAIL, "the server is shutting down");
    page_add_headers(route, request);
    idem_status status = exchange_start(&server->deployment, route, tenant, server->base, connection, request,
                                        &server->n_exchanges, err);
    return status == IDEM_OK ? 0 : HTTP_SERVUNAVAIL;
}

static void on_request(void *user, struct connection *connection, struct evhttp_request *request) {
    struct server *server = user;
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));
    struct log_entry entry = {
        .client = connection_client(connection), .method = name_method(request), .path = path ? path : ""};
    const struct route *route = find_route(entry.path);
    server->deployment.n_connections = connections_count(server->connections);
    idem_error error;
    entry.status = dispatch(server, connection, request, route, &error);
    if (entry.status == 0) return;
    struct buffer body = {0};
    if (entry.status != HTTP_NOCONTENT) {
        entry.error = error.message;
        report_error(&body, route ? route->error_form : ERRORS_OF_OPENAI, entry.status,
                     entry.status == STATUS_NO_KEY ? "invalid_api_key" : NULL, error.message);
    }
    deployment_record(&server->deployment, &entry);
    connection_send(connection, &(struct reply_part){entry.status, entry.error ? "application/json" : NULL,
                                                     body.data, body.size, .is_last = true});
    buffer_free(&body);
}

static void on_refusal(void *user, const char *client, int status, const char *message) {
    struct server *server = user;
    deployment_record(&server->deployment,
                      &(struct log_entry){.client = client, .status = status, .error = message});
}

/* ---- Starting and stopping ---- */

/* Once the engine is idle, slow readers get a limited time in all, so that none can keep the server from
 * ending. */
static void on_drain_timer(evutil_socket_t fd, short what, void *user) {
    (void)fd, (void)what;
    struct server *server = user;
    if (server->n_exchanges == 0 && !connections_answering(server->connections))
        event_base_loopexit(server->base, NULL);
    if (server->deployment.budgets[BUDGET_JOBS].n_reserved) server->last_work_seconds = clock_seconds();
    bool has_failed = runner_check(server->deployment.runner, NULL) != IDEM_OK;
    int most_seconds =
        has_failed ? MIN(server->timeout_seconds, FAILED_DRAIN_SECONDS) : server->timeout_seconds;
    if (clock_seconds() > server->last_work_seconds + most_seconds) connections_cut_off(server->connections);
}

static void start_draining(struct server *server) {
    server->draining = true;
    server->last_work_seconds = clock_seconds();
    connections_stop_accepting(server->connections);
    evtimer_add(server->drain_timer, &(struct timeval){.tv_usec = 20000});
}

static void on_signal(evutil_socket_t signal_number, short what, void *user) {
    (void)signal_number, (void)what;
    struct server *server = user;
    if (server->draining) {
        connections_cut_off(server->connections);
        return;
    }
    start_draining(server);
    if (server->n_exchanges)
        fputs("idem: finishing the requests in progress; a second signal cuts them off\n", stderr);
}

static void on_hangup(evutil_socket_t signal_number, short what, void *user) {
    (void)signal_number, (void)what;
    const struct server *server = user;
    if (!server->draining) reloader_ask(server->deployment.reloader);
}

/* A failed engine stays failed, so the server ends, and a supervisor can start another. */
static void on_failure(evutil_socket_t fd, short what, void *user) {
    (void)fd, (void)what;
    struct server *server = user;
    if (!server->draining) start_draining(server);
}

/* On the engine's thread. */
static void signal_failure(void *user) {
    const struct server *server = user;
    event_active(server->failure, 0, 0);
}

bool server_is_origin(const char *text) { return origins_is_valid(text); }

static idem_status open_socket(struct server *server, const struct server_options *options, idem_error *err) {
    json_object_seed(0); /* before there are threads to race for it */
    if (evthread_use_pthreads() == 0) server->base = event_base_new();
    if (!server->base) return FAIL(err, IDEM_ERR_IO, "cannot start libevent");
    TRY(listener_open(options->host, options->port, &server->listener, err));
    server->origins = (struct origins){.allowed = options->origins,
                                       .n_allowed = options->n_origins,
                                       .own_host = options->host,
                                       .checks_origin = options->n_api_keys == 0,
                                       .checks_host = options->n_api_keys == 0 && server->listener.is_local};
    const struct connections_options settings = {options->timeout_seconds, on_request, on_refusal, server};
    return connections_open(server->base, server->listener.socket, &settings, &server->connections, err);
}

idem_status server_open(const struct server_options *options, struct server **out, idem_error *err) {
    struct server *server = *out = calloc(1, sizeof *server);
    if (!server) return FAIL_NO_MEMORY(err, "the server");
    server->timeout_seconds = options->timeout_seconds;
    idem_status status = keys_open(&server->keys, options->api_keys, options->n_api_keys, err);
    if (status == IDEM_OK) status = open_socket(server, options, err);
    if (status != IDEM_OK) {
        server_close(server);
        *out = NULL;
    }
    return status;
}

/* Signals are caught only from here on, so that until now one ends the program at once. */
idem_status server_load(struct server *server, idem_model *model, struct model_source source,
                        const idem_engine_options *options, idem_error *err) {
    TRY(deployment_open(&server->deployment, model, options, (struct failure_hook){signal_failure, server},
                        err));
    TRY(reloader_open(&server->deployment, source, &server->deployment.reloader, err));
    signal(SIGPIPE, SIG_IGN);
    server->drain_timer = event_new(server->base, -1, EV_PERSIST, on_drain_timer, server);
    server->failure = event_new(server->base, -1, 0, on_failure, server);
    server->hangup = evsignal_new(server->base, SIGHUP, on_hangup, server);
    bool ready =
        server->drain_timer && server->failure && server->hangup && evsignal_add(server->hangup, NULL) == 0;
    for (size_t i = 0; i < COUNT_OF(STOP_SIGNALS) && ready; i++) {
        server->signals[i] = evsignal_new(server->base, STOP_SIGNALS[i], on_signal, server);
        ready = server->signals[i] && evsignal_add(server->signals[i], NULL) == 0;
    }
    return ready ? IDEM_OK : FAIL(err, IDEM_ERR_IO, "cannot catch signals");
}

const idem_plan *server_plan(const struct server *server) { return runner_plan(server->deployment.runner); }

const char *server_url(const struct server *server) { return server->listener.url; }

bool server_is_local(const struct server *server) { return server->listener.is_local; }

idem_status server_run(struct server *server, idem_error *err) {
    if (event_base_dispatch(server->base) != 0) return FAIL(err, IDEM_ERR_IO, "libevent's loop failed");
    return runner_check(server->deployment.runner, err);
}

void server_close(struct server *server) {
    if (!server) return;
    connections_close(server->connections);
    reloader_close(server->deployment.reloader);
    deployment_close(&server->deployment);
    for (size_t i = 0; i < COUNT_OF(STOP_SIGNALS); i++)
        if (server->signals[i]) event_free(server->signals[i]);
    if (server->hangup) event_free(server->hangup);
    if (server->drain_timer) event_free(server->drain_timer);
    if (server->failure) event_free(server->failure);
    if (server->base) event_base_free(server->base);
    keys_close(&server->keys);
    free(server);
}
