#include "server/generate/content_blocks.h"

#include "base/clock.h"

struct buffer *blocks_begin_event(struct block_call *call, const char *type) {
    struct exchange *exchange = call->generation.exchange;
    exchange->event_name = type;
    json_begin(&exchange->out, NULL, '{');
    json_put_text(&exchange->out, "type", type);
    return &exchange->out;
}

/* That the client has left shows when the generation next waits. */
void blocks_send_event(struct block_call *call) {
    json_end(&call->generation.exchange->out, '}');
    exchange_send_event(call->generation.exchange, NULL);
    call->sent_seconds = clock_seconds();
}

static struct block block_of(const struct block_call *call, size_t index, const struct stretch *stretch) {
    const idem_part *part = idem_reply_part(call->generation.transcripts[0].reply, stretch->start.part);
    return (struct block){
        index, part, {part->text, stretch->start.offset + stretch->text.size}, stretch->start.n_calls};
}

static void close_block(struct block_call *call) {
    if (call->n_blocks == 0) return;
    const struct block block = block_of(call, call->n_blocks - 1, &call->last);
    call->dialect->close(call, &block);
}

/* Tokens may come for a long time and yet give nothing to send, as in an argument that is held to be typed.
 */
static idem_status send_piece(void *user, const struct piece *piece, idem_error *err) {
    (void)err;
    struct block_call *call = user;
    if (piece->opens) {
        call->started = true;
        call->dialect->start(call);
        return IDEM_OK;
    }
    struct stretch stretch;
    for (struct place at = piece->from; piece_next(piece, &at, &stretch);) {
        bool opens = stretch.start.offset == 0;
        if (opens) close_block(call);
        call->n_blocks += opens;
        call->last = stretch;
        const struct block block = block_of(call, call->n_blocks - 1, &stretch);
        if (opens) call->dialect->open(call, &block);
        call->dialect->extend(call, &block, stretch.text);
    }
    if (piece->ending)
        close_block(call);
    else if (piece->first == piece->end || clock_seconds() - call->sent_seconds >= KEEP_ALIVE_SECONDS)
        call->dialect->keep_alive(call);
    return IDEM_OK;
}

void blocks_write_all(struct block_call *call,
                      void (*write)(struct block_call *call, const struct block *block)) {
    const struct piece whole = generation_whole(&call->generation, 0);
    struct stretch stretch;
    size_t index = 0;
    for (struct place at = whole.from; piece_next(&whole, &at, &stretch);) {
        const struct block block = block_of(call, index++, &stretch);
        write(call, &block);
        exchange_spill(call->generation.exchange);
    }
}

idem_status blocks_answer(struct block_call *call, const struct fields *body) {
    bool stream = false;
    TRY(field_bool(body, "stream", &stream));
    TRY(generation_add_chat(&call->generation, body->err));
    if (call->generation.exchange->route->only_renders) return generation_write_prompts(&call->generation);
    if (stream) exchange_use_events(call->generation.exchange);
    TRY(generation_run(&call->generation, stream ? send_piece : NULL, call, body->err));
    (stream ? call->dialect->finish : call->dialect->write_whole)(call);
    if (stream) json_end(&call->generation.exchange->out, '}');
    return IDEM_OK;
}
