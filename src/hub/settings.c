#include "hub/settings.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/encoding.h"
#include "hub/disk.h"
#include "hub/http.h"

enum { DEFAULT_TIMEOUT_SECONDS = 30, MAX_TIMEOUT_SECONDS = 24 * 3600 };

/* An empty variable counts as unset. */
static const char *variable(const char *name, const char *fallback) {
    const char *value = getenv(name);
    return value && *value ? value : fallback;
}

/* Joins `start` and `rest`, expanding a leading "~", which no shell does inside quotes or a unit file. */
static idem_status expand_path(char path[PATH_MAX], const char *start, const char *rest, idem_error *err) {
    if (start[0] != '~' || (start[1] && start[1] != '/')) return disk_path(path, err, "%s%s", start, rest);
    const char *home = variable("HOME", NULL);
    if (!home) return FAIL(err, IDEM_ERR_IO, "no folder for downloaded models: set HOME or HF_HOME");
    return disk_path(path, err, "%s%s%s", home, start + 1, rest);
}

/* Finds `name` in the Hugging Face home folder, unless `chosen` says where it is. */
static idem_status locate(char path[PATH_MAX], const char *chosen, const char *name, idem_error *err) {
    if (chosen) return expand_path(path, chosen, "", err);
    const char *home = variable("HF_HOME", NULL);
    char rest[32];
    snprintf(rest, sizeof rest, "%s/%s", home ? "" : "/huggingface", name);
    return expand_path(path, home ? home : variable("XDG_CACHE_HOME", "~/.cache"), rest, err);
}

/* The token goes into a header, so a line break inside it must not pass. */
static idem_status set_token(struct hub_settings *settings, const char *text, const char *source,
                             idem_error *err) {
    static const char blanks[] = " \t\r\n";
    text += strspn(text, blanks);
    size_t n_bytes = 0;
    while (text[n_bytes] > ' ' && text[n_bytes] <= '~') n_bytes++;
    if (n_bytes >= sizeof settings->token || text[n_bytes + strspn(text + n_bytes, blanks)])
        return FAIL(err, IDEM_ERR_ARGUMENT, "%s: this is not a token, which is one word such as hf_...",
                    source);
    memcpy(settings->token, text, n_bytes);
    return IDEM_OK;
}

static idem_status read_token(struct hub_settings *settings, idem_error *err) {
    const char *token = variable("HF_TOKEN", variable("HUGGING_FACE_HUB_TOKEN", NULL));
    if (token) return set_token(settings, token, "HF_TOKEN", err);
    char path[PATH_MAX];
    if (locate(path, variable("HF_TOKEN_PATH", NULL), "token", NULL) != IDEM_OK) return IDEM_OK;
    /* A file that is absent, or another user's, is no token. */
    char bytes[4 * sizeof settings->token];
    struct text_source source = {.name = path, .bytes = {.data = bytes}};
    if (!disk_read_start(path, bytes, sizeof bytes, &source.bytes.size)) return IDEM_OK;
    struct buffer text = {0};
    idem_status status = text_decode(&source, &text, err);
    if (status == IDEM_OK) status = set_token(settings, text.data, path, err);
    buffer_free(&text);
    return status;
}

static idem_status read_endpoint(struct hub_settings *settings, idem_error *err) {
    const char *url = variable("HF_ENDPOINT", "https://huggingface.co");
    size_t n_bytes = strlen(url);
    while (n_bytes && url[n_bytes - 1] == '/') n_bytes--;
    if (n_bytes < sizeof settings->endpoint) memcpy(settings->endpoint, url, n_bytes);
    if (!http_is_url(settings->endpoint))
        return FAIL(err, IDEM_ERR_ARGUMENT, "HF_ENDPOINT: '%s' is not an https:// or http:// address", url);
    return IDEM_OK;
}

static idem_status read_timeout(struct hub_settings *settings, idem_error *err) {
    const char *text = variable("HF_HUB_DOWNLOAD_TIMEOUT", "0");
    char *end;
    long seconds = strtol(text, &end, 10);
    if (*end || seconds < 0)
        return FAIL(err, IDEM_ERR_ARGUMENT, "HF_HUB_DOWNLOAD_TIMEOUT: '%s' is not a number of seconds", text);
    settings->timeout_seconds = seconds ? (int)MIN(seconds, MAX_TIMEOUT_SECONDS) : DEFAULT_TIMEOUT_SECONDS;
    return IDEM_OK;
}

static bool is_true(const char *text) {
    return !strcmp(text, "1") || !strcasecmp(text, "on") || !strcasecmp(text, "yes") ||
           !strcasecmp(text, "true");
}

idem_status hub_settings_read(struct hub_settings *settings, idem_error *err) {
    *settings = (struct hub_settings){0};
    settings->offline = is_true(variable("HF_HUB_OFFLINE", variable("TRANSFORMERS_OFFLINE", "")));
    TRY(locate(settings->cache, variable("HF_HUB_CACHE", variable("HUGGINGFACE_HUB_CACHE", NULL)), "hub",
               err));
    TRY(read_endpoint(settings, err));
    TRY(read_timeout(settings, err));
    return read_token(settings, err);
}
