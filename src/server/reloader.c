#include "server/reloader.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "server/api/routes.h"

struct outcome {
    idem_error error;
    char fingerprint[IDEM_FINGERPRINT_SIZE];
};

/* A request that waits for a reload. */
struct asker {
    uint64_t number; /* of that reload, from 1 */
    sem_t *wake;
    bool is_answered;
    struct outcome outcome;
    LIST_ENTRY(asker) link;
};

struct reloader {
    struct deployment *deployment;
    struct model_source source;
    pthread_t thread;

    pthread_mutex_t lock;
    pthread_cond_t has_work;
    LIST_HEAD(, asker) askers;
    uint64_t n_begun;
    bool is_asked, closing;
};

/* ---- The thread ---- */

static idem_status open_and_replace(const struct reloader *reloader, char *fingerprint, idem_error *err) {
    idem_model *model;
    TRY(reloader->source.open(reloader->source.user, &model, err));
    return deployment_replace(reloader->deployment, model, fingerprint, err);
}

/* Whatever the cause, the request is not to blame, and trying again at once would not help. */
static void reload(const struct reloader *reloader, struct outcome *outcome) {
    struct deployment *deployment = reloader->deployment;
    idem_error cause;
    if (open_and_replace(reloader, outcome->fingerprint, &cause) == IDEM_OK) {
        deployment->n_reloads++;
        fprintf(stderr, "idem: reloaded; the fingerprint is %s\n", outcome->fingerprint);
        return;
    }
    deployment->n_failed_reloads++;
    error_set(&outcome->error, IDEM_ERR_IO, "the model was not reloaded: %s", cause.message);
    fprintf(stderr, "idem: %s\n", outcome->error.message);
}

static bool await_ask(struct reloader *reloader) {
    pthread_mutex_lock(&reloader->lock);
    while (!reloader->is_asked && !reloader->closing) pthread_cond_wait(&reloader->has_work, &reloader->lock);
    reloader->is_asked = false;
    reloader->n_begun++;
    bool closing = reloader->closing;
    pthread_mutex_unlock(&reloader->lock);
    return !closing;
}

static void answer(struct reloader *reloader, const struct outcome *outcome) {
    pthread_mutex_lock(&reloader->lock);
    for (struct asker *asker = LIST_FIRST(&reloader->askers); asker; asker = LIST_NEXT(asker, link)) {
        if (asker->number != reloader->n_begun) continue;
        asker->outcome = *outcome;
        asker->is_answered = true;
        sem_post(asker->wake);
    }
    pthread_mutex_unlock(&reloader->lock);
}

static void *run_reloader(void *argument) {
    struct reloader *reloader = argument;
    while (await_ask(reloader)) {
        struct outcome outcome = {0};
        reload(reloader, &outcome);
        answer(reloader, &outcome);
    }
    return NULL;
}

idem_status reloader_open(struct deployment *deployment, struct model_source source, struct reloader **out,
                          idem_error *err) {
    struct reloader *reloader = *out = malloc(sizeof *reloader);
    if (!reloader) return FAIL_NO_MEMORY(err, "the server");
    *reloader = (struct reloader){deployment, source, .lock = PTHREAD_MUTEX_INITIALIZER,
                                  .has_work = PTHREAD_COND_INITIALIZER};
    int code = pthread_create(&reloader->thread, NULL, run_reloader, reloader);
    if (code == 0) return IDEM_OK;
    free(reloader);
    *out = NULL;
    return FAIL(err, IDEM_ERR_MEMORY, "cannot start a thread: %s", strerror(code));
}

void reloader_close(struct reloader *reloader) {
    if (!reloader) return;
    pthread_mutex_lock(&reloader->lock);
    reloader->closing = true;
    pthread_cond_signal(&reloader->has_work);
    pthread_mutex_unlock(&reloader->lock);
    pthread_join(reloader->thread, NULL);
    free(reloader);
}

/* ---- Asking ---- */

/* `asker` may be NULL. */
static void ask(struct reloader *reloader, struct asker *asker) {
    pthread_mutex_lock(&reloader->lock);
    if (asker) {
        asker->number = reloader->n_begun + 1;
        LIST_INSERT_HEAD(&reloader->askers, asker, link);
    }
    reloader->is_asked = true;
    pthread_cond_signal(&reloader->has_work);
    pthread_mutex_unlock(&reloader->lock);
}

void reloader_ask(struct reloader *reloader) { ask(reloader, NULL); }

/* The reload goes on if the client leaves. */
static idem_status await_answer(struct reloader *reloader, struct asker *asker, struct exchange *exchange,
                                idem_error *err) {
    idem_status status = IDEM_OK;
    pthread_mutex_lock(&reloader->lock);
    while (!asker->is_answered && status == IDEM_OK) {
        pthread_mutex_unlock(&reloader->lock);
        status = exchange_sleep(exchange, clock_seconds() + 60, err);
        pthread_mutex_lock(&reloader->lock);
    }
    LIST_REMOVE(asker, link);
    pthread_mutex_unlock(&reloader->lock);
    return status;
}

idem_status route_reload(struct exchange *exchange, idem_error *err) {
    if (json_object_size(exchange->body))
        return FAIL(err, IDEM_ERR_ARGUMENT,
                    "/reload takes no fields: it opens the paths that the server was started with");
    struct reloader *reloader = exchange->deployment->reloader;
    struct asker asker = {.wake = &exchange->wake};
    ask(reloader, &asker);
    TRY(await_answer(reloader, &asker, exchange, err));
    TRY(error_pass_on(&asker.outcome.error, err));
    json_begin(&exchange->out, NULL, '{');
    json_put_text(&exchange->out, "system_fingerprint", asker.outcome.fingerprint);
    json_end(&exchange->out, '}');
    return IDEM_OK;
}
