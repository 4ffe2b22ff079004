#include "hub/http.h"

#include <curl/curl.h>
#include <dlfcn.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "hub/notify.h"

enum { MAX_REDIRECTS = 10, RECEIVE_BYTES = 512 << 10, MAX_IGNORED_BYTES = 1 << 20 };
/* The hub counts requests in windows of five minutes. */
enum { MAX_WAITS = 5, MAX_WAIT_SECONDS = 600, UNSTATED = -1 };
enum { TOO_MANY_REQUESTS = 429, UNAVAILABLE = 503 };

struct http {
    const struct hub_settings *settings;
    const idem_model_options *options;
    void *library;
    CURL *(*init)(void);
    void (*cleanup)(CURL *);
    CURLcode (*set)(CURL *, CURLoption, ...);
    CURLcode (*get)(CURL *, CURLINFO, ...);
    CURLcode (*perform)(CURL *);
    const char *(*describe)(CURLcode);
    time_t (*parse_date)(const char *, const time_t *);
    CURL *curl; /* one handle, so that requests share a connection */
    char detail[CURL_ERROR_SIZE];
    long asked_seconds; /* the wait that the last response asked for, or UNSTATED */
};

/* One request and its response. */
struct exchange {
    struct http *http;
    struct http_request *request;
    uint64_t n_received;
    double last_heard;
    idem_status body_status;
    idem_error *err;
};

static bool starts_with(const char *text, const char *start) {
    return !strncasecmp(text, start, strlen(start));
}

bool http_is_url(const char *text) { return starts_with(text, "https://") || starts_with(text, "http://"); }

void http_append_path(struct buffer *url, const char *path) {
    for (const unsigned char *c = (const unsigned char *)path; *c; c++) {
        bool plain = (*c >= 'a' && *c <= 'z') || (*c >= 'A' && *c <= 'Z') || (*c >= '0' && *c <= '9');
        buffer_printf(url, plain || strchr("-._~/", *c) ? "%c" : "%%%02X", *c);
    }
}

static long response_code(const struct http *http) {
    long code = 0;
    http->get(http->curl, CURLINFO_RESPONSE_CODE, &code);
    return code;
}

/* If the line is the header `name`, gives its value without the blanks around it. Neither ends in a NUL. */
static const char *header_value(const char *line, size_t n_bytes, const char *name, size_t *length) {
    size_t start = strlen(name), end = n_bytes;
    if (n_bytes < start || !starts_with(line, name)) return NULL;
    while (start < end && line[start] <= ' ') start++;
    while (start < end && line[end - 1] <= ' ') end--;
    *length = end - start;
    return line + start;
}

static void take_next_page(const char *links, size_t length, struct buffer *next_page) {
    static const char next[] = "rel=\"next\"";
    const char *relation = memmem(links, length, next, sizeof next - 1);
    const char *end = relation ? memrchr(links, '>', (size_t)(relation - links)) : NULL;
    const char *start = end ? memrchr(links, '<', (size_t)(end - links)) : NULL;
    if (!start) return;
    buffer_clear(next_page);
    buffer_append(next_page, start + 1, (size_t)(end - start - 1));
}

/* Retry-After holds seconds or a date. */
static long read_retry_after(const struct http *http, const char *text) {
    if (*text && !text[strspn(text, "0123456789")]) return strtol(text, NULL, 10);
    time_t date = http->parse_date(text, NULL), now = time(NULL);
    return date < 0 ? UNSTATED : MAX(date - now, 0);
}

/* RateLimit lists quotas, as `"api";r=0;t=55`: no request remains, for 55 s. Every response may have it, so
 * only a quota that is used up tells how long to wait. */
static long read_rate_limit(char *text) {
    long seconds = UNSTATED;
    for (char *quota; (quota = strsep(&text, ","));) {
        long remaining = UNSTATED, reset = UNSTATED;
        for (char *parameter; (parameter = strsep(&quota, "; "));) {
            if (starts_with(parameter, "r=")) remaining = strtol(parameter + 2, NULL, 10);
            if (starts_with(parameter, "t=")) reset = strtol(parameter + 2, NULL, 10);
        }
        if (remaining == 0) seconds = MAX(seconds, reset);
    }
    return seconds;
}

static void take_wait(struct http *http, const char *line, size_t n_bytes) {
    size_t length;
    const char *retry_after = header_value(line, n_bytes, "retry-after:", &length);
    const char *value = retry_after ? retry_after : header_value(line, n_bytes, "ratelimit:", &length);
    if (!value) return;
    char text[256];
    snprintf(text, sizeof text, "%.*s", (int)MIN(length, sizeof text - 1), value);
    long seconds = retry_after ? read_retry_after(http, text) : read_rate_limit(text);
    http->asked_seconds = MAX(http->asked_seconds, seconds);
}

static size_t on_header(const char *line, size_t size, size_t n_bytes, void *user) {
    (void)size;
    struct exchange *exchange = user;
    const struct http_request *request = exchange->request;
    exchange->last_heard = clock_seconds();
    take_wait(exchange->http, line, n_bytes);
    size_t length;
    const char *links = header_value(line, n_bytes, "link:", &length);
    if (links && request->next_page) take_next_page(links, length, request->next_page);
    const char *commit = header_value(line, n_bytes, "x-repo-commit:", &length);
    if (commit && request->commit && !request->commit->size) buffer_append(request->commit, commit, length);
    return n_bytes;
}

/* Returning less than n_bytes ends the transfer. */
static size_t on_body(const char *bytes, size_t size, size_t n_bytes, void *user) {
    (void)size;
    struct exchange *exchange = user;
    struct http_request *request = exchange->request;
    exchange->last_heard = clock_seconds();
    long code = response_code(exchange->http);
    uint64_t n_before = exchange->n_received;
    exchange->n_received += n_bytes;
    if (code != 200 && code != 206) return n_before < MAX_IGNORED_BYTES ? n_bytes : 0;
    /* A server that ignores the range answers 200 and starts from the first byte. */
    uint64_t n_unwanted = code == 200 ? request->offset - MIN(request->offset, n_before) : 0;
    if (n_unwanted >= n_bytes) return n_bytes;
    exchange->body_status =
        request->on_body(request->user, bytes + n_unwanted, n_bytes - n_unwanted, exchange->err);
    return exchange->body_status == IDEM_OK ? n_bytes : 0;
}

/* Called at least once a second, from the name lookup on; returning nonzero ends the transfer. */
static int on_tick(void *user, curl_off_t n_down_total, curl_off_t n_down, curl_off_t n_up_total,
                   curl_off_t n_up) {
    (void)n_down_total, (void)n_down, (void)n_up_total, (void)n_up;
    const struct exchange *exchange = user;
    return clock_seconds() - exchange->last_heard > exchange->http->settings->timeout_seconds;
}

static bool load_symbol(void *library, const char *name, void *function) {
    void *address = dlsym(library, name);
    memcpy(function, &address, sizeof address);
    return address != NULL;
}

static bool load_curl(struct http *http) {
    /* Never unloaded: its TLS library registers exit handlers. */
    int flags = RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE;
    http->library = dlopen("libcurl.so.4", flags);
    if (!http->library) http->library = dlopen("libcurl-gnutls.so.4", flags);
    return http->library && load_symbol(http->library, "curl_easy_init", &http->init) &&
           load_symbol(http->library, "curl_easy_cleanup", &http->cleanup) &&
           load_symbol(http->library, "curl_easy_setopt", &http->set) &&
           load_symbol(http->library, "curl_easy_getinfo", &http->get) &&
           load_symbol(http->library, "curl_easy_perform", &http->perform) &&
           load_symbol(http->library, "curl_getdate", &http->parse_date) &&
           load_symbol(http->library, "curl_easy_strerror", &http->describe);
}

static void configure(struct http *http) {
    CURL *curl = http->curl;
    http->set(curl, CURLOPT_USERAGENT, "idem/" IDEM_VERSION);
    http->set(curl, CURLOPT_NOSIGNAL, 1L);
    http->set(curl, CURLOPT_BUFFERSIZE, (long)RECEIVE_BYTES);
    http->set(curl, CURLOPT_ERRORBUFFER, http->detail);
    http->set(curl, CURLOPT_HEADERFUNCTION, on_header);
    http->set(curl, CURLOPT_WRITEFUNCTION, on_body);
    http->set(curl, CURLOPT_XFERINFOFUNCTION, on_tick);
    const char *certificates = getenv("SSL_CERT_FILE");
    if (certificates && *certificates) http->set(curl, CURLOPT_CAINFO, certificates);
}

idem_status http_open(const struct hub_settings *settings, const idem_model_options *options,
                      struct http **out, idem_error *err) {
    *out = NULL;
    struct http *http = calloc(1, sizeof *http);
    if (!http) return FAIL_NO_MEMORY(err, "a download");
    http->settings = settings;
    http->options = options;
    if (load_curl(http)) http->curl = http->init();
    if (!http->curl) {
        http_close(http);
        return FAIL(err, IDEM_ERR_NETWORK,
                    "downloads need libcurl.so.4, which could not be loaded; install the curl package");
    }
    configure(http);
    *out = http;
    return IDEM_OK;
}

void http_close(struct http *http) {
    if (!http) return;
    if (http->curl) http->cleanup(http->curl);
    if (http->library) dlclose(http->library);
    free(http);
}

/* The length of "scheme://host:port". */
static int origin_length(const char *url) {
    const char *host = strstr(url, "//") + 2;
    return (int)(host - url) + (int)strcspn(host, "/");
}

static bool same_origin(const char *a, const char *b) {
    return origin_length(a) == origin_length(b) && !strncasecmp(a, b, (size_t)origin_length(a));
}

static idem_status fail_with_code(const struct http *http, struct http_request *request, long code,
                                  idem_error *err) {
    const char *advice = "try again later";
    /* The hub answers 401, not 404, for a name that does not exist, so as not to reveal private ones. */
    if (code == 401 && http->settings->token[0])
        advice = "the token is not valid, or the name is wrong; check both (HF_TOKEN)";
    else if (code == 401)
        advice = "there is no such model, or it is private or gated; check the name, or set HF_TOKEN";
    else if (code == 403)
        advice = "access is refused; if the model is gated, accept its terms on its page and set HF_TOKEN";
    else if (code == 404)
        advice = "not found; check the name";
    else if (code == TOO_MANY_REQUESTS && !http->settings->token[0])
        advice = "too many requests; try again later, or set HF_TOKEN for a higher limit";
    request->code = code;
    /* Too many requests is left out: http_get has waited for that already. */
    request->may_retry = code == 408 || (code >= 500 && http->asked_seconds == UNSTATED);
    return FAIL(err, IDEM_ERR_NETWORK, "%s: HTTP %ld: %s", request->what, code, advice);
}

static idem_status fail_with_result(const struct http *http, struct http_request *request, const char *url,
                                    CURLcode result, idem_error *err) {
    /* Only the host is shown: a password may precede it, and a signature may follow. */
    const char *end = url + origin_length(url), *at = memrchr(url, '@', (size_t)(end - url));
    const char *host = at ? at + 1 : strstr(url, "//") + 2;
    request->may_retry = true;
    if (result == CURLE_ABORTED_BY_CALLBACK)
        return FAIL(err, IDEM_ERR_NETWORK, "%s: %.*s sent nothing for %d s; check the network and try again",
                    request->what, (int)(end - host), host, http->settings->timeout_seconds);
    return FAIL(err, IDEM_ERR_NETWORK, "%s: the request to %.*s failed (%s); check the network and try again",
                request->what, (int)(end - host), host,
                http->detail[0] ? http->detail : http->describe(result));
}

static CURLcode send_request(struct exchange *exchange, const char *url) {
    struct http *http = exchange->http;
    const struct hub_settings *settings = http->settings;
    char range[48], authorization[sizeof settings->token + 32];
    snprintf(range, sizeof range, "%" PRIu64 "-%" PRIu64, exchange->request->offset,
             exchange->request->end - 1);
    snprintf(authorization, sizeof authorization, "Authorization: Bearer %s", settings->token);
    struct curl_slist headers = {.data = authorization};
    bool send_token = settings->token[0] && same_origin(url, settings->endpoint);
    http->set(http->curl, CURLOPT_URL, url);
    http->set(http->curl, CURLOPT_RANGE, exchange->request->end ? range : NULL);
    http->set(http->curl, CURLOPT_HTTPHEADER, send_token ? &headers : NULL);
    http->set(http->curl, CURLOPT_HEADERDATA, exchange);
    http->set(http->curl, CURLOPT_WRITEDATA, exchange);
    http->set(http->curl, CURLOPT_XFERINFODATA, exchange);
    http->set(http->curl, CURLOPT_NOPROGRESS, 0L);
    http->detail[0] = '\0';
    http->asked_seconds = UNSTATED;
    CURLcode result = http->perform(http->curl);
    /* The handle outlives this frame, and may tick while it closes its connections. */
    http->set(http->curl, CURLOPT_NOPROGRESS, 1L);
    http->set(http->curl, CURLOPT_HTTPHEADER, NULL);
    return result;
}

/* *redirect is where the server points instead, valid until the next request, or NULL. */
static idem_status get_once(struct http *http, struct http_request *request, const char *url,
                            const char **redirect, idem_error *err) {
    *redirect = NULL;
    bool secure = starts_with(http->settings->endpoint, "https://");
    if (secure ? !starts_with(url, "https://") : !http_is_url(url))
        return FAIL(err, IDEM_ERR_NETWORK, "%s: the hub points to an address that is not %s", request->what,
                    secure ? "https" : "http or https");
    struct exchange exchange = {.http = http, .request = request, .last_heard = clock_seconds(), .err = err};
    CURLcode result = send_request(&exchange, url);
    TRY(exchange.body_status);
    long code = response_code(http);
    if (code >= 400) return fail_with_code(http, request, code, err);
    if (result != CURLE_OK) return fail_with_result(http, request, url, result, err);
    if (code == 200 || code == 206) return IDEM_OK;
    http->get(http->curl, CURLINFO_REDIRECT_URL, redirect);
    return *redirect ? IDEM_OK : fail_with_code(http, request, code, err);
}

/* Redirects are followed here because libcurl before 7.83 sends the token on to another port or scheme. */
static idem_status follow(struct http *http, struct http_request *request, idem_error *err) {
    request->code = 0;
    request->may_retry = false;
    struct buffer url = {0};
    idem_status status = IDEM_OK;
    const char *next = request->url;
    for (int n_redirects = 0; next && status == IDEM_OK; n_redirects++) {
        buffer_clear(&url);
        buffer_append_text(&url, next);
        if (url.failed)
            status = FAIL_NO_MEMORY(err, "an address");
        else if (n_redirects > MAX_REDIRECTS)
            status = FAIL(err, IDEM_ERR_NETWORK, "%s: more than %d redirects", request->what, MAX_REDIRECTS);
        else
            status = get_once(http, request, url.data, &next, err);
    }
    buffer_free(&url);
    return status;
}

idem_status http_get(struct http *http, struct http_request *request, idem_error *err) {
    long n_seconds_left = MAX_WAIT_SECONDS;
    for (int n_waits = 0;; n_waits++) {
        idem_status status = follow(http, request, err);
        long asked = http->asked_seconds;
        bool is_busy =
            request->code == TOO_MANY_REQUESTS || (request->code == UNAVAILABLE && asked != UNSTATED);
        if (!is_busy || request->is_hurried || n_waits == MAX_WAITS) return status;
        if (asked >= n_seconds_left)
            return FAIL(err, IDEM_ERR_NETWORK,
                        "%s: HTTP %ld: the server asks for a wait of %ld s, and idem waits %d s at most; try "
                        "again then",
                        request->what, request->code, asked, MAX_WAIT_SECONDS);
        /* A second more than was asked, as servers round the time down. */
        long seconds = asked == UNSTATED ? 1L << n_waits : asked + 1;
        n_seconds_left -= seconds;
        hub_notify(http->options, "%s: the server is limiting requests (HTTP %ld); trying again in %ld s",
                   request->what, request->code, seconds);
        for (unsigned left = (unsigned)seconds; left;) left = sleep(left);
    }
}
