/* idem serve */
#include <stdio.h>

#include "cli/cli.h"
#include "server/server.h"

/* A key that a header cannot carry would lock everyone out, and an empty one is likely an unset variable. */
static bool is_usable_key(const char *key) {
    for (const char *at = key; *at; at++)
        if (*at <= ' ' || *at > '~') return false;
    return *key != '\0';
}

static idem_status serve(struct server *server, bool has_key, idem_error *err) {
    notice_device(server_plan(server));
    if (!has_key && !server_is_local(server))
        notice("anyone who can reach this address can use the model; give --api-key");
    printf("%s\n", server_url(server));
    TRY(flush_output(err));
    notice("serving; the base URL for OpenAI clients is %s/v1, and for Anthropic's %s", server_url(server),
           server_url(server));
    return server_run(server, err);
}

int serve_main(const struct options *options) {
    const char *key = options->api_key ? options->api_key : getenv("IDEM_API_KEY");
    if (key && !is_usable_key(key)) {
        notice("%s must be printable ASCII without spaces, and not empty",
               options->api_key ? "--api-key" : "IDEM_API_KEY");
        return EXIT_USAGE;
    }
    const struct server_options settings = {options->host, options->port, key, options->timeout};
    struct server *server;
    idem_model *model = NULL;
    idem_error err;
    int code = exit_status(server_open(&settings, &server, &err), &err);
    if (code == EXIT_SUCCESS) code = open_model(options, &model);
    if (code == EXIT_SUCCESS)
        code = exit_status_of_options(server_load(server, model, &options->engine, &err), &err);
    if (code == EXIT_SUCCESS) code = exit_status(serve(server, key != NULL, &err), &err);
    server_close(server);
    idem_model_close(model);
    return code;
}
