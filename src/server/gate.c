#include "server/gate.h"

static void drop(struct service *service) {
    if (service && --service->n_users == 0) service_close(service);
}

void gate_open(struct gate *gate, struct service *service) {
    *gate = (struct gate){.lock = PTHREAD_MUTEX_INITIALIZER,
                          .is_clear = PTHREAD_COND_INITIALIZER,
                          .service = service,
                          .waiting = TAILQ_HEAD_INITIALIZER(gate->waiting)};
    service->n_users++;
}

void gate_close(struct gate *gate) { drop(gate->service); }

/* Under the lock. */
static void let_in(struct gate *gate, struct visit *visit, bool reserves_engine) {
    visit->service = gate->service;
    visit->service->n_users++;
    visit->reserves_engine = reserves_engine;
    visit->wake = NULL;
    gate->n_reservations += reserves_engine;
}

void gate_look(struct gate *gate, struct visit *visit) {
    pthread_mutex_lock(&gate->lock);
    let_in(gate, visit, false);
    pthread_mutex_unlock(&gate->lock);
}

bool gate_enter(struct gate *gate, struct visit *visit, sem_t *wake) {
    pthread_mutex_lock(&gate->lock);
    bool is_new = !visit->service && !visit->wake;
    if (is_new && gate->is_shut) {
        visit->wake = wake;
        TAILQ_INSERT_TAIL(&gate->waiting, visit, link);
    } else if (is_new) {
        let_in(gate, visit, true);
    }
    bool is_in = visit->service != NULL;
    pthread_mutex_unlock(&gate->lock);
    return is_in;
}

void gate_release_engine(struct gate *gate, struct visit *visit) {
    if (!visit->reserves_engine) return;
    visit->reserves_engine = false;
    pthread_mutex_lock(&gate->lock);
    gate->n_reservations--;
    if (gate->n_reservations == 0) pthread_cond_signal(&gate->is_clear);
    pthread_mutex_unlock(&gate->lock);
}

void gate_leave(struct gate *gate, struct visit *visit) {
    pthread_mutex_lock(&gate->lock);
    if (visit->wake) TAILQ_REMOVE(&gate->waiting, visit, link);
    pthread_mutex_unlock(&gate->lock);
    gate_release_engine(gate, visit);
    drop(visit->service);
    *visit = (struct visit){0};
}

void gate_shut(struct gate *gate) {
    pthread_mutex_lock(&gate->lock);
    gate->is_shut = true;
    while (gate->n_reservations) pthread_cond_wait(&gate->is_clear, &gate->lock);
    pthread_mutex_unlock(&gate->lock);
}

void gate_reopen(struct gate *gate, struct service *service) {
    struct service *replaced = NULL;
    pthread_mutex_lock(&gate->lock);
    if (service) {
        replaced = gate->service;
        gate->service = service;
        service->n_users++;
    }
    gate->is_shut = false;
    for (struct visit *visit = TAILQ_FIRST(&gate->waiting); visit; visit = TAILQ_NEXT(visit, link)) {
        sem_post(visit->wake);
        let_in(gate, visit, true);
    }
    TAILQ_INIT(&gate->waiting);
    pthread_mutex_unlock(&gate->lock);
    drop(replaced);
}
