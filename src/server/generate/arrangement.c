#include "server/generate/arrangement.h"

#include <stdlib.h>

const char *const ROLE_NAMES[] = {"system", "user", "assistant", "tool"};

struct result {
    const struct turn *turn;
    size_t call; /* SIZE_MAX unless it answers one of the reply before it */
};

struct arranger {
    const struct turn *turns;
    const idem_tool_call *calls;
    idem_image *const *images;
    size_t n_turns, n_calls;
    struct result *results; /* scratch, for as many as there are turns */
    struct arrangement *out;
};

static int compare_results(const void *left, const void *right) {
    const struct result *a = left, *b = right;
    if (a->call != b->call) return a->call < b->call ? -1 : 1;
    return (a->turn > b->turn) - (a->turn < b->turn);
}

static void add_turn(const struct arranger *arranger, const struct turn *turn) {
    struct arrangement *out = arranger->out;
    for (size_t i = 0; i < turn->image_offsets.size / sizeof(size_t); i++) {
        const idem_image_place place = {out->n_messages, ((const size_t *)turn->image_offsets.data)[i]};
        buffer_append(&out->images, (const void *)&arranger->images[turn->first_image + i],
                      sizeof(idem_image *));
        buffer_append(&out->image_places, &place, sizeof place);
    }
    out->names[out->n_messages] = turn->name.data;
    out->messages[out->n_messages++] =
        (idem_message){ROLE_NAMES[turn->role], turn->content.data, turn->reasoning.data};
}

/* The turns from `start` up to the next reply, after a reply whose first call is this one. Returns their end.
 */
static size_t add_span(const struct arranger *arranger, size_t start, size_t first_call) {
    struct arrangement *out = arranger->out;
    size_t end = start, n_results = 0;
    for (; end < arranger->n_turns && arranger->turns[end].role != ROLE_ASSISTANT; end++) {
        const struct turn *turn = &arranger->turns[end];
        if (turn->role == ROLE_TOOL)
            arranger->results[n_results++] =
                (struct result){turn, turn->call >= first_call ? turn->call : SIZE_MAX};
    }
    qsort(arranger->results, n_results, sizeof *arranger->results, compare_results);
    size_t n_calls = out->n_calls - first_call, n_missing = n_calls - MIN(n_calls, n_results);
    const struct result *result = arranger->results;
    for (size_t i = start, next_call = first_call; i < end; i++) {
        if (arranger->turns[i].role != ROLE_TOOL) {
            add_turn(arranger, &arranger->turns[i]);
            continue;
        }
        for (; n_missing && result->call != SIZE_MAX && next_call < result->call; n_missing--, next_call++)
            out->messages[out->n_messages++] = (idem_message){"tool", "[This call has no result.]", NULL};
        add_turn(arranger, result->turn);
        result++;
        next_call++;
    }
    return end;
}

static void add_all(const struct arranger *arranger) {
    struct arrangement *out = arranger->out;
    for (size_t reply = add_span(arranger, 0, 0); reply < arranger->n_turns;) {
        size_t first_call = out->n_calls;
        for (; out->n_calls < arranger->n_calls && arranger->calls[out->n_calls].message == reply;
             out->n_calls++) {
            out->calls[out->n_calls] = arranger->calls[out->n_calls];
            out->calls[out->n_calls].message = out->n_messages;
        }
        add_turn(arranger, &arranger->turns[reply]);
        reply = add_span(arranger, reply + 1, first_call);
    }
}

idem_status arrangement_make(const struct conversation *conversation, struct arrangement *out,
                             idem_error *err) {
    struct arranger arranger = {.turns = (const struct turn *)conversation->turns.data,
                                .calls = (const idem_tool_call *)conversation->calls.data,
                                .images = album_images(&conversation->album),
                                .n_turns = conversation_count_turns(conversation),
                                .n_calls = conversation_count_calls(conversation),
                                .out = out};
    size_t most = arranger.n_turns + arranger.n_calls + 1;
    arranger.results = calloc(arranger.n_turns + 1, sizeof *arranger.results);
    *out = (struct arrangement){.messages = calloc(most, sizeof *out->messages),
                                .names = (const char **)calloc(most, sizeof *out->names),
                                .calls = calloc(arranger.n_calls + 1, sizeof *out->calls)};
    bool failed = !arranger.results || !out->messages || !out->names || !out->calls;
    for (size_t i = 0; i < arranger.n_turns; i++) {
        const struct turn *turn = &arranger.turns[i];
        failed |=
            turn->content.failed || turn->reasoning.failed || turn->name.failed || turn->image_offsets.failed;
    }
    if (!failed) add_all(&arranger);
    failed |= out->images.failed || out->image_places.failed;
    free(arranger.results);
    return failed ? FAIL_NO_MEMORY(err, "the messages") : IDEM_OK;
}

void arrangement_free(struct arrangement *arrangement) {
    free(arrangement->messages);
    free((void *)arrangement->names);
    free(arrangement->calls);
    buffer_free(&arrangement->images);
    buffer_free(&arrangement->image_places);
}
