#include "server/http/errors.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "base/json/writer.h"

enum { MAX_LOGGED_PATH = 200 };

static const char *anthropic_type(int status) {
    if (status >= 500) return status == 503 ? "overloaded_error" : "api_error";
    if (status == 401) return "authentication_error";
    return status == 403 ? "permission_error" : "invalid_request_error";
}

void report_error(struct buffer *out, enum error_form form, int status, const char *code,
                  const char *message) {
    json_begin(out, NULL, '{');
    if (form == ERRORS_OF_ANTHROPIC) json_put_text(out, "type", "error");
    json_begin(out, "error", '{');
    json_put_text(out, "message", message);
    if (form == ERRORS_OF_ANTHROPIC) {
        json_put_text(out, "type", anthropic_type(status));
        if (code) {
            json_begin(out, "details", '{');
            json_put_text(out, "error_code", code);
            json_end(out, '}');
        }
    } else {
        json_put_text(out, "type", status >= 500 ? "server_error" : "invalid_request_error");
        json_put_null(out, "param");
        if (code)
            json_put_text(out, "code", code);
        else
            json_put_null(out, "code");
    }
    json_end(out, '}');
    json_end(out, '}');
}

static void put_speed(struct buffer *line, const char *key, size_t n_tokens, double seconds) {
    if (n_tokens && seconds > 0) json_put_double(line, key, round(10 * (double)n_tokens / seconds) / 10);
}

static void put_tally(struct buffer *line, const struct tally *tally) {
    json_put_int(line, "reused", (int64_t)tally->n_reused);
    json_put_int(line, "read", (int64_t)tally->n_read);
    json_put_int(line, "generated", (int64_t)tally->n_generated);
    if (tally->n_drafted) {
        json_put_int(line, "drafted", (int64_t)tally->n_drafted);
        json_put_int(line, "accepted", (int64_t)tally->n_accepted);
    }
    if (tally->n_saturated) json_put_int(line, "saturated_tokens", (int64_t)tally->n_saturated);
    if (tally->n_passes_waited) json_put_int(line, "passes_to_first_token", (int64_t)tally->n_passes_waited);
    put_speed(line, "read_per_s", tally->n_read, tally->prefill_seconds);
    /* Each job's first token comes out of its prompt's last pass. */
    put_speed(line, "generated_per_s", tally->n_generated - MIN(tally->n_generated, tally->n_jobs),
              tally->decode_seconds);
}

void report_request(const struct log_entry *entry) {
    char stamp[32];
    time_t now = time(NULL);
    struct tm parts;
    strftime(stamp, sizeof stamp, "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&now, &parts));
    struct buffer line = {0};
    json_begin(&line, NULL, '{');
    json_put_text(&line, "time", stamp);
    json_put_text(&line, "client", entry->client);
    if (entry->method) json_put_text(&line, "method", entry->method);
    if (entry->path) json_put_bytes(&line, "path", entry->path, strnlen(entry->path, MAX_LOGGED_PATH));
    json_put_int(&line, "status", entry->status);
    json_put_double(&line, "seconds", round(entry->seconds * 1000) / 1000);
    if (entry->tally.n_jobs) put_tally(&line, &entry->tally);
    if (entry->error) json_put_text(&line, "error", entry->error);
    json_end(&line, '}');
    buffer_append_text(&line, "\n");
    if (!line.failed) fwrite(line.data, 1, line.size, stderr);
    buffer_free(&line);
}
