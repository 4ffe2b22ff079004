/* Gives each request one service for its whole life, and holds requests back while the weights are replaced.
 *
 * A request *uses* its service until it ends. One that may run jobs also *reserves* the engine, until it has
 * handed them to the runner or has begun its reply. So a reload never waits for a client to read. */
#ifndef IDEM_SERVER_GATE_H
#define IDEM_SERVER_GATE_H

#include "server/service.h"

/* One request's way through the gate. It starts zeroed. */
struct visit {
    struct service *service; /* NULL until it is let in */
    bool reserves_engine;
    sem_t *wake; /* while it waits */
    TAILQ_ENTRY(visit) link;
};

struct gate {
    pthread_mutex_t lock;
    pthread_cond_t is_clear;
    struct service *service; /* for new requests */
    int n_reservations;
    bool is_shut;
    TAILQ_HEAD(, visit) waiting;
};

/* Takes over the service. The gate must not move afterwards. */
void gate_open(struct gate *gate, struct service *service);
void gate_close(struct gate *gate); /* after every visit; accepts a zeroed one */

/* For a request that runs no job. It never waits. */
void gate_look(struct gate *gate, struct visit *visit);
/* For one that may. If this returns false, call it again once `wake` has been posted. */
bool gate_enter(struct gate *gate, struct visit *visit, sem_t *wake);
/* Ends the reservation, if there is one. */
void gate_release_engine(struct gate *gate, struct visit *visit);
/* Ends a visit at any stage. The last user of a replaced service closes it. */
void gate_leave(struct gate *gate, struct visit *visit);

/* Holds back new requests, and waits until none reserves the engine. */
void gate_shut(struct gate *gate);
/* Lets them in again: to a new service, which it takes over, or to the old one if that is NULL. */
void gate_reopen(struct gate *gate, struct service *service);

#endif
