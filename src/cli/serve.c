/* idem serve */
#include <stdio.h>
#include <string.h>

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
    notice("to chat in a browser, open %s", server_url(server));
    return server_run(server, err);
}

/* Cuts the text into keys at its spaces. Fails unless there are some, and all are usable. */
static bool split_keys(char *text, struct text_list *keys) {
    char *rest = NULL;
    for (char *key = strtok_r(text, " ", &rest); key; key = strtok_r(NULL, " ", &rest)) {
        if (keys->count == MAX_TEXTS || !is_usable_key(key)) return false;
        keys->values[keys->count++] = key;
    }
    return keys->count > 0;
}

static bool check_options(const struct options *options) {
    for (size_t i = 0; i < options->api_keys.count; i++) {
        if (is_usable_key(options->api_keys.values[i])) continue;
        notice("--api-key must be printable ASCII without spaces, and not empty");
        return false;
    }
    for (size_t i = 0; i < options->origins.count; i++) {
        if (server_is_origin(options->origins.values[i])) continue;
        notice("--allow-origin takes a scheme, a host and perhaps a port, as https://chat.example, or *; not "
               "'%s'",
               options->origins.values[i]);
        return false;
    }
    return true;
}

static idem_status reopen_model(const void *options, idem_model **model, idem_error *err) {
    return load_model(options, model, err);
}

static int load_and_serve(const struct options *options, const struct text_list *keys) {
    const struct server_options settings = {.host = options->host,
                                            .port = options->port,
                                            .api_keys = keys->values,
                                            .n_api_keys = keys->count,
                                            .origins = options->origins.values,
                                            .n_origins = options->origins.count,
                                            .timeout_seconds = options->timeout};
    struct server *server;
    idem_model *model = NULL;
    idem_error err;
    int code = exit_status(server_open(&settings, &server, &err), &err);
    if (code == EXIT_SUCCESS) code = open_model(options, &model);
    if (code == EXIT_SUCCESS && idem_chat_describe(model, &(idem_chat_info){0}, &err) != IDEM_OK)
        notice("chats will be refused: %s", err.message);
    if (code == EXIT_SUCCESS)
        code = exit_status_of_options(
            server_load(server, model, (struct model_source){reopen_model, options}, &options->engine, &err),
            &err);
    if (code == EXIT_SUCCESS) code = exit_status(serve(server, keys->count > 0, &err), &err);
    server_close(server);
    return code;
}

int serve_main(const struct options *options) {
    if (!check_options(options)) return EXIT_USAGE;
    const char *variable = getenv("IDEM_API_KEY");
    if (options->api_keys.count || !variable) return load_and_serve(options, &options->api_keys);
    struct text_list keys = {0};
    char *text = strdup(variable);
    int code = EXIT_USAGE;
    if (text && split_keys(text, &keys))
        code = load_and_serve(options, &keys);
    else
        notice("IDEM_API_KEY must hold 1 to %d keys of printable ASCII, separated by spaces", MAX_TEXTS);
    free(text);
    return code;
}
