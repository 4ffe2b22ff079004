/* One request and its reply. Its route runs on a thread of its own, and may block.
 *
 * A route writes a JSON document to `out` and returns. If it fails, the status chooses the HTTP status:
 * ARGUMENT, UNSUPPORTED and CONTEXT blame the request, MEMORY and DEVICE are 503, NETWORK means that the
 * client has left, and the rest are 500. */
#ifndef IDEM_SERVER_HTTP_EXCHANGE_H
#define IDEM_SERVER_HTTP_EXCHANGE_H

#include <jansson.h>
#include <semaphore.h>

#include "base/json/writer.h"
#include "server/deployment.h"
#include "server/http/keys.h"

struct connection;
struct event_base;
struct evhttp_request;

struct exchange {
    struct deployment *deployment;
    const struct service *service; /* the visit's */
    struct visit visit;
    const struct route *route;
    const struct tenant *tenant;
    json_t *body;      /* of a POST: an object */
    json_t *spellings; /* of its long numbers, from json_read_exact */
    struct buffer out;
    const char *content_type; /* JSON unless the route says otherwise */
    const char *event_name;   /* of the next event; NULL for none */
    bool has_told_error;      /* the route has ended its stream with an event of its own for its failure */
    const char *error_code;   /* for programs, if the route fails; may be NULL */
    struct account accounts[N_BUDGETS];
    struct tally tally;
    sem_t wake;       /* ends exchange_sleep */
    atomic_bool gone; /* the client has left */
};

struct route {
    const char *method, *path; /* a path that ends in * stands for all that go on from there */
    idem_status (*answer)(struct exchange *exchange, idem_error *err);
    bool is_public;     /* needs no API key */
    int invalid_status; /* for a sound JSON object with bad content; 0 is 400 */
    enum error_form error_form;
    bool only_renders; /* it gives the tokens of a request's prompts, and runs nothing */
    bool is_command;   /* a POST that needs no body, and gets no service */
};

/* On the event loop's thread. *n_running counts the exchanges that have not ended. */
idem_status exchange_start(struct deployment *deployment, const struct route *route,
                           const struct tenant *tenant, struct event_base *base,
                           struct connection *connection, struct evhttp_request *request, int *n_running,
                           idem_error *err);

/* ---- On the exchange's own thread ---- */

/* Holds an amount until the exchange ends. Fails at once if there is no room. */
idem_status exchange_reserve(struct exchange *exchange, enum budget_kind kind, size_t amount,
                             idem_error *err);
/* As idem_tokenize, within the budget. It fails if the client has left. */
idem_status exchange_tokenize(struct exchange *exchange, const char *text, size_t n_bytes, int32_t **ids,
                              size_t *n_ids, idem_error *err);
/* The same around any other call that encodes about this many bytes. */
idem_status exchange_start_tokenizing(struct exchange *exchange, size_t n_bytes, idem_error *err);
void exchange_end_tokenizing(struct exchange *exchange, size_t n_bytes, size_t n_ids);
/* Sleeps until `wake` is posted or clock_seconds() reaches `until`. Fails if the client has left. */
idem_status exchange_sleep(struct exchange *exchange, double until, idem_error *err);

/* Call it often while writing a document that may be long. It sends what has piled up, waiting for a slow
 * reader, and drops it if the client has left. */
void exchange_spill(struct exchange *exchange);
/* As json_put_ints on `out`, spilling as it goes. */
void exchange_put_ids(struct exchange *exchange, const char *key, const int32_t *ids, size_t n_ids);
/* Makes the reply a stream of server-sent events. Until the first is sent, a failure is a plain error. */
void exchange_use_events(struct exchange *exchange);
/* Sends what `out` holds as the data of one event, and empties it. */
idem_status exchange_send_event(struct exchange *exchange, idem_error *err);

#endif
