/* The thread that reloads the model. One reload answers all who asked before it began. */
#ifndef IDEM_SERVER_RELOADER_H
#define IDEM_SERVER_RELOADER_H

#include "server/deployment.h"
#include "server/server.h"

idem_status reloader_open(struct deployment *deployment, struct model_source source, struct reloader **out,
                          idem_error *err);
void reloader_close(struct reloader *reloader); /* accepts NULL; waits for a reload in progress */
/* Asks for a reload, and does not wait. The outcome is logged. */
void reloader_ask(struct reloader *reloader);

#endif
