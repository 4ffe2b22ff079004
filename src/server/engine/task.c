#include "server/engine/task.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "server/limits.h"

enum { FIRST_ROOM = 64 }; /* generated tokens that a task starts with room for */

/* ---- Room for tokens ---- */

/* Pays for the positions that the task has no room for yet. */
static idem_status allocate_tokens(struct task_list *list, const struct task *task, size_t n_generated,
                                   struct task_tokens *out, idem_error *err) {
    size_t capacity = MIN(task->request.n_prompt + n_generated, task->max_length);
    size_t n_top = (size_t)task->request.n_top;
    size_t n_added = capacity - task->tokens.capacity;
    TRY(account_reserve(list->memory, n_added * (COST_OF_TOKEN + n_top * COST_OF_TOP_TOKEN), err));
    int32_t *ids = malloc(capacity * (sizeof(int32_t) + sizeof(float) + n_top * sizeof(idem_choice)));
    if (!ids) return FAIL_NO_MEMORY(err, "the request's tokens");
    float *logprobs = (float *)(ids + capacity);
    *out = (struct task_tokens){ids, logprobs, (idem_choice *)(logprobs + capacity), capacity};
    return IDEM_OK;
}

static void show_tokens(struct task *task) {
    task->ids = task->tokens.ids;
    task->logprobs = task->tokens.logprobs;
    task->top = task->tokens.top;
}

/* ---- On the owner's thread ---- */

idem_status task_list_add(struct task_list *list, const idem_request *request, size_t max_length,
                          size_t n_last, idem_error *err) {
    size_t copied_bytes = n_last * sizeof(float) + request->n_logit_bias * sizeof(idem_bias) +
                          request->n_stop_token_ids * sizeof(int32_t);
    TRY(account_reserve(list->memory, COST_OF_JOB + 2 * copied_bytes, err));
    struct task *task = &list->tasks[list->n_tasks++];
    *task = (struct task){.request = *request, .n_last = n_last, .max_length = max_length};
    TRY(allocate_tokens(list, task, FIRST_ROOM, &task->tokens, err));
    show_tokens(task);
    if (n_last == 0) return IDEM_OK;
    task->last = malloc(n_last * sizeof *task->last);
    return task->last ? IDEM_OK : FAIL_NO_MEMORY(err, "the request's results");
}

idem_status task_list_look(struct task_list *list, idem_error *err) {
    pthread_mutex_lock(&list->lock);
    for (struct task *task = SLIST_FIRST(&list->changed); task; task = SLIST_NEXT(task, changed_link)) {
        list->n_saturated += task->progress.n_saturated - task->seen.n_saturated;
        task->seen = task->progress;
        task->is_changed = false;
        if (task->ids != task->tokens.ids) free(task->ids);
        show_tokens(task);
    }
    SLIST_INIT(&list->changed);
    idem_status status = error_pass_on(&list->error, err);
    pthread_mutex_unlock(&list->lock);
    return status;
}

void task_list_free_tasks(struct task_list *list) {
    for (size_t i = 0; i < list->n_tasks; i++) {
        struct task *task = &list->tasks[i];
        if (task->ids != task->tokens.ids) free(task->ids);
        free(task->tokens.ids);
        free(task->last);
    }
}

/* ---- On the engine's thread ---- */

void task_list_fail(struct task_list *list, const idem_error *cause) {
    pthread_mutex_lock(&list->lock);
    if (list->error.status == IDEM_OK) list->error = *cause;
    pthread_mutex_unlock(&list->lock);
}

static void copy_tokens(const struct task_tokens *to, const idem_result *result, size_t first, size_t n_top) {
    size_t n_new = result->n_tokens - first;
    memcpy(to->ids + first, result->ids + first, n_new * sizeof *to->ids);
    memcpy(to->logprobs + first, result->logprobs + first, n_new * sizeof *to->logprobs);
    if (n_top) memcpy(to->top + first * n_top, result->top + first * n_top, n_new * n_top * sizeof *to->top);
}

/* Appends the new tokens to *tokens, or replaces it with larger arrays that hold them all. */
static idem_status take_tokens(struct task_list *list, const struct task *task, const idem_result *result,
                               struct task_tokens *tokens, idem_error *err) {
    size_t first = task->request.prompt_logprobs ? 0 : result->n_prompt;
    if (result->n_tokens > tokens->capacity)
        TRY(allocate_tokens(list, task, 2 * (result->n_tokens - result->n_prompt), tokens, err));
    else
        first = MAX(first, task->progress.n_tokens);
    copy_tokens(tokens, result, first, (size_t)task->request.n_top);
    const float *last = result->last_hidden ? result->last_hidden : result->last_logits;
    if (result->finish && last) memcpy(task->last, last, task->n_last * sizeof *last);
    return IDEM_OK;
}

static void set_progress(struct task_list *list, struct task *task, struct task_progress progress,
                         struct task_tokens tokens) {
    pthread_mutex_lock(&list->lock);
    bool is_owners = task->tokens.ids == task->ids;
    if (tokens.ids != task->tokens.ids && !is_owners) free(task->tokens.ids);
    task->tokens = tokens;
    task->progress = progress;
    if (!task->is_changed) SLIST_INSERT_HEAD(&list->changed, task, changed_link);
    task->is_changed = true;
    pthread_mutex_unlock(&list->lock);
}

enum task_news task_publish(struct task_list *list, struct task *task, const idem_result *result) {
    if (result->finish == IDEM_FINISH_ERROR) {
        task_list_fail(list, &result->error);
        return NEWS_END;
    }
    bool has_tokens = result->finish || result->n_tokens > MAX(task->progress.n_tokens, result->n_prompt);
    if (!has_tokens && result->n_read == task->progress.n_read) return NEWS_NONE;
    struct task_tokens tokens = task->tokens;
    idem_error error;
    if (has_tokens && take_tokens(list, task, result, &tokens, &error) != IDEM_OK) {
        task_list_fail(list, &error);
        return NEWS_END;
    }
    if (has_tokens && task->progress.n_tokens == 0) list->prompts_read_seconds = clock_seconds();
    const struct task_progress progress = {.finish = result->finish,
                                           .n_tokens =
                                               has_tokens ? result->n_tokens : task->progress.n_tokens,
                                           .n_read = result->n_read,
                                           .n_cached = result->n_cached,
                                           .n_drafted = result->n_drafted,
                                           .n_accepted = result->n_accepted,
                                           .n_saturated = result->n_saturated};
    set_progress(list, task, progress, tokens);
    if (result->finish) return NEWS_END;
    return has_tokens ? NEWS_TOKENS : NEWS_NONE;
}
