/* The routes; server.c has their paths. */
#ifndef IDEM_SERVER_API_ROUTES_H
#define IDEM_SERVER_API_ROUTES_H

#include "server/http/exchange.h"

idem_status route_completions(struct exchange *exchange, idem_error *err);
idem_status route_chat_completions(struct exchange *exchange, idem_error *err);
idem_status route_messages(struct exchange *exchange, idem_error *err);
idem_status route_count_tokens(struct exchange *exchange, idem_error *err);
idem_status route_responses(struct exchange *exchange, idem_error *err);
idem_status route_embeddings(struct exchange *exchange, idem_error *err);
idem_status route_systemone(struct exchange *exchange, idem_error *err);
idem_status route_rerank(struct exchange *exchange, idem_error *err);
idem_status route_tokenize(struct exchange *exchange, idem_error *err);
idem_status route_detokenize(struct exchange *exchange, idem_error *err);
idem_status route_tokenizer_info(struct exchange *exchange, idem_error *err);
idem_status route_models(struct exchange *exchange, idem_error *err);
idem_status route_model(struct exchange *exchange, idem_error *err);
idem_status route_metrics(struct exchange *exchange, idem_error *err);
idem_status route_reload(struct exchange *exchange, idem_error *err);
idem_status route_health(struct exchange *exchange, idem_error *err);

#endif
