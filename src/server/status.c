/* The routes that describe the server: its model, its health and its metrics. */
#include <inttypes.h>

#include "server/api/routes.h"

/* What a chat gets for the fields that it leaves out. */
static void put_default_sampling(const idem_model_info *info, struct buffer *out) {
    json_begin(out, "default_sampling", '{');
    json_put_float(out, "temperature", info->temperature);
    json_put_float(out, "top_p", info->top_p);
    json_put_int(out, "top_k", info->top_k);
    json_put_float(out, "min_p", info->min_p);
    json_put_float(out, "repetition_penalty", info->repetition_penalty);
    json_put_float(out, "presence_penalty", info->presence_penalty);
    json_put_float(out, "frequency_penalty", info->frequency_penalty);
    json_end(out, '}');
}

static void put_model(const struct service *service, struct buffer *out) {
    json_begin(out, NULL, '{');
    json_put_text(out, "id", service->info->name);
    json_put_text(out, "object", "model");
    json_put_int(out, "created", service->start_time);
    json_put_text(out, "owned_by", "idem");
    json_put_int(out, "max_model_len", (int64_t)service->context);
    json_put_text(out, "system_fingerprint", service->fingerprint);
    put_default_sampling(service->info, out);
    json_end(out, '}');
}

idem_status route_models(struct exchange *exchange, idem_error *err) {
    (void)err;
    struct buffer *out = &exchange->out;
    json_begin(out, NULL, '{');
    json_put_text(out, "object", "list");
    json_begin(out, "data", '[');
    put_model(exchange->service, out);
    json_end(out, ']');
    json_end(out, '}');
    return IDEM_OK;
}

/* A request may give any name for the model, so this route takes any too. */
idem_status route_model(struct exchange *exchange, idem_error *err) {
    (void)err;
    put_model(exchange->service, &exchange->out);
    return IDEM_OK;
}

idem_status route_health(struct exchange *exchange, idem_error *err) {
    TRY(runner_check(exchange->deployment->runner, err));
    buffer_append_text(&exchange->out, "{\"status\":\"ok\"}");
    return IDEM_OK;
}

static void put_header(struct buffer *out, const char *name, const char *type, const char *help) {
    buffer_printf(out, "# HELP idem_%s %s\n# TYPE idem_%s %s\n", name, help, name, type);
}

static void put_metric(struct buffer *out, const char *name, const char *type, uint64_t value,
                       const char *help) {
    put_header(out, name, type, help);
    buffer_printf(out, "idem_%s %" PRIu64 "\n", name, value);
}

static void put_engine_metrics(struct buffer *out, const idem_statistics *engine) {
    put_metric(out, "passes_total", "counter", engine->n_passes, "Passes through the model.");
    put_metric(out, "tokens_read_total", "counter", engine->n_read, "Tokens that went through the model.");
    put_metric(out, "tokens_reused_total", "counter", engine->n_reused, "Prompt tokens from the cache.");
    put_metric(out, "tokens_generated_total", "counter", engine->n_generated, "Tokens generated.");
    put_metric(out, "draft_proposed_total", "counter", engine->n_drafted, "Drafts that were verified.");
    put_metric(out, "draft_accepted_total", "counter", engine->n_accepted, "Those that were right.");
    put_metric(out, "images_encoded_total", "counter", engine->n_encoded_images,
               "Images that went through the tower.");
    put_metric(out, "preemptions_total", "counter", engine->n_preemptions, "Times that a job gave way.");
    put_metric(out, "evictions_total", "counter", engine->n_evictions, "Pages and snapshots dropped.");
    put_metric(out, "spills_total", "counter", engine->n_spills, "Pages and snapshots moved to the host.");
    put_metric(out, "jobs_waiting", "gauge", (uint64_t)engine->n_waiting, "Sequences that wait.");
    put_metric(out, "jobs_running", "gauge", (uint64_t)engine->n_running, "Sequences that run.");
    put_metric(out, "pages", "gauge", (uint64_t)engine->n_pages, "KV pages on the device.");
    put_metric(out, "pages_used", "gauge", (uint64_t)engine->n_pages_used,
               "Those held by jobs or the cache.");
    put_metric(out, "snapshots", "gauge", (uint64_t)engine->n_snapshots, "Room for recurrent states.");
    put_metric(out, "snapshots_used", "gauge", (uint64_t)engine->n_snapshots_used,
               "Recurrent states cached.");
    put_metric(out, "cache_host_bytes", "gauge", engine->host_bytes, "Spilled pages and snapshots.");
    put_metric(out, "disk_tokens_total", "counter", engine->n_fetched, "Tokens from the cache on disk.");
    put_metric(out, "disk_written_bytes_total", "counter", engine->n_saved_bytes, "Bytes written to it.");
    put_metric(out, "disk_bad_entries_total", "counter", engine->n_bad_entries,
               "Its entries that were damaged or gone when read.");
    put_metric(out, "disk_unsaved", "gauge", (uint64_t)engine->n_unsaved, "Prefixes on their way to it.");
    put_metric(out, "expert_uses_total", "counter", engine->n_expert_uses,
               "Offloaded experts that passes used.");
    put_metric(out, "expert_hits_total", "counter", engine->n_expert_hits,
               "Those that were cached on the device.");
    put_metric(out, "streamed_bytes_total", "counter", engine->n_streamed_bytes,
               "Weights brought to the device.");
}

idem_status route_metrics(struct exchange *exchange, idem_error *err) {
    (void)err;
    struct deployment *deployment = exchange->deployment;
    struct buffer *out = &exchange->out;
    exchange->content_type = "text/plain; version=0.0.4; charset=utf-8";
    put_header(out, "requests_total", "counter",
               "Requests that have ended, by status; 499 is a client that left.");
    for (int status = 0; status < STATUS_LIMIT; status++) {
        uint64_t count = deployment->n_requests[status];
        if (count) buffer_printf(out, "idem_requests_total{status=\"%d\"} %" PRIu64 "\n", status, count);
    }
    put_metric(out, "connections", "gauge", (uint64_t)deployment->n_connections, "Open connections.");
    put_metric(out, "reserved_jobs", "gauge", deployment->budgets[BUDGET_JOBS].n_reserved,
               "Sequences that have been accepted and have not ended.");
    put_metric(out, "reserved_bytes", "gauge", deployment->budgets[BUDGET_BYTES].n_reserved,
               "Memory of the requests in progress.");
    put_metric(out, "tokens_saturated_total", "counter", deployment->n_saturated,
               "Tokens of ended requests at which an activation was clamped to the range of f16.");
    put_metric(out, "reloads_total", "counter", deployment->n_reloads, "Reloads of the model.");
    put_metric(out, "reloads_failed_total", "counter", deployment->n_failed_reloads, "Reloads that failed.");
    const idem_statistics engine = runner_statistics(deployment->runner);
    put_engine_metrics(out, &engine);
    return IDEM_OK;
}
