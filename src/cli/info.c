/* idem info */
#include <inttypes.h>
#include <string.h>

#include "base/json/writer.h"
#include "base/size.h"
#include "cli/cli.h"

enum { MAX_DEVICES = 65 };

/* Each fact is stated once, and comes out as JSON or as a line for people. */
struct sheet {
    struct buffer out;
    bool json;
};

static void begin_section(struct sheet *sheet, const char *key) {
    if (sheet->json)
        json_begin(&sheet->out, key, '{');
    else
        buffer_printf(&sheet->out, "\n\n%s", key);
}

static void end_section(struct sheet *sheet) {
    if (sheet->json) json_end(&sheet->out, '}');
}

static void put_text(struct sheet *sheet, const char *key, const char *text) {
    if (sheet->json)
        json_put_text(&sheet->out, key, text);
    else
        buffer_printf(&sheet->out, "\n  %-17s %s", key, text);
}

static void put_count(struct sheet *sheet, const char *key, int64_t count) {
    if (sheet->json)
        json_put_int(&sheet->out, key, count);
    else
        buffer_printf(&sheet->out, "\n  %-17s %" PRId64, key, count);
}

static void put_real(struct sheet *sheet, const char *key, float value) {
    if (sheet->json)
        json_put_float(&sheet->out, key, value);
    else
        buffer_printf(&sheet->out, "\n  %-17s %g", key, value);
}

static void put_flag(struct sheet *sheet, const char *key, bool value) {
    if (sheet->json)
        json_put_bool(&sheet->out, key, value);
    else
        put_text(sheet, key, value ? "yes" : "no");
}

static void put_size(struct sheet *sheet, const char *key, uint64_t n_bytes) {
    if (sheet->json)
        json_put_int(&sheet->out, key, (int64_t)n_bytes);
    else
        put_text(sheet, key, size_text(n_bytes).text);
}

static void put_device(struct sheet *sheet, const idem_device *device) {
    if (!sheet->json) {
        buffer_printf(&sheet->out, "\n  %-17s %s", device->id, device->name);
        if (device->total_bytes)
            buffer_printf(&sheet->out, ", %s free of %s", size_text(device->free_bytes).text,
                          size_text(device->total_bytes).text);
        if (device->problem[0]) buffer_printf(&sheet->out, "; cannot be used: %s", device->problem);
        return;
    }
    begin_section(sheet, NULL);
    put_text(sheet, "id", device->id);
    put_text(sheet, "name", device->name);
    put_size(sheet, "total_bytes", device->total_bytes);
    put_size(sheet, "free_bytes", device->free_bytes);
    if (device->problem[0]) put_text(sheet, "problem", device->problem);
    end_section(sheet);
}

static void put_devices(struct sheet *sheet) {
    idem_device devices[MAX_DEVICES];
    size_t n_devices = idem_devices(devices, MAX_DEVICES);
    if (sheet->json)
        json_begin(&sheet->out, "devices", '[');
    else
        begin_section(sheet, "devices");
    for (size_t i = 0; i < n_devices; i++) put_device(sheet, &devices[i]);
    if (sheet->json) json_end(&sheet->out, ']');
}

static void put_model(struct sheet *sheet, const idem_model_info *info) {
    begin_section(sheet, "model");
    put_text(sheet, "name", info->name);
    put_text(sheet, "architecture", info->architecture);
    put_flag(sheet, "random", info->random);
    put_flag(sheet, "tokenizer", info->has_tokenizer);
    put_count(sheet, "parameters", (int64_t)info->n_parameters);
    put_size(sheet, "weight_bytes", info->weight_bytes);
    put_text(sheet, "types", info->types);
    put_count(sheet, "layers", info->n_layers);
    put_count(sheet, "attention_layers", info->n_attention_layers);
    put_count(sheet, "hidden_size", info->hidden_size);
    put_count(sheet, "ffn_size", info->ffn_size);
    put_count(sheet, "vocab_size", info->n_vocab);
    put_count(sheet, "heads", info->n_heads);
    put_count(sheet, "kv_heads", info->n_kv_heads);
    put_count(sheet, "head_size", info->head_size);
    put_count(sheet, "gdn_key_heads", info->n_gdn_key_heads);
    put_count(sheet, "gdn_value_heads", info->n_gdn_value_heads);
    if (info->n_experts) {
        put_count(sheet, "experts", info->n_experts);
        put_count(sheet, "chosen_experts", info->n_chosen_experts);
        put_count(sheet, "expert_size", info->expert_size);
    }
    if (info->n_streams > 1) put_count(sheet, "streams", info->n_streams);
    if (info->attention_budget) put_count(sheet, "attention_budget", info->attention_budget);
    if (info->n_ngram_layers) {
        put_count(sheet, "ngram_layers", info->n_ngram_layers);
        put_size(sheet, "ngram_bytes", info->ngram_bytes);
        put_text(sheet, "ngram_type", info->ngram_type);
    }
    if (info->mtp_bytes) put_size(sheet, "mtp_bytes", info->mtp_bytes);
    if (info->vision_bytes) {
        put_size(sheet, "vision_bytes", info->vision_bytes);
        put_count(sheet, "image_tokens", info->max_image_tokens);
    }
    put_count(sheet, "max_context", info->max_context);
    put_real(sheet, "temperature", info->temperature);
    put_real(sheet, "top_p", info->top_p);
    put_count(sheet, "top_k", info->top_k);
    put_real(sheet, "min_p", info->min_p);
    put_real(sheet, "repetition_penalty", info->repetition_penalty);
    put_real(sheet, "presence_penalty", info->presence_penalty);
    put_real(sheet, "frequency_penalty", info->frequency_penalty);
    end_section(sheet);
}

static void put_share(struct sheet *sheet, const idem_share *share, int first_layer, int n_layers) {
    if (!sheet->json) {
        char layers[32];
        snprintf(layers, sizeof layers, "layers %d-%d", first_layer, first_layer + n_layers - 1);
        buffer_printf(&sheet->out, "\n  %-17s %s, %s kernels, %s of %s", layers, share->device,
                      share->kernels, size_text(share->total_bytes).text,
                      size_text(share->available_bytes).text);
        if (share->streamed_bytes)
            buffer_printf(&sheet->out, ", %s streamed", size_text(share->streamed_bytes).text);
        return;
    }
    begin_section(sheet, NULL);
    put_text(sheet, "device", share->device);
    put_text(sheet, "kernels", share->kernels);
    put_count(sheet, "first_layer", first_layer);
    put_count(sheet, "layers", n_layers);
    put_size(sheet, "total_bytes", share->total_bytes);
    put_size(sheet, "available_bytes", share->available_bytes);
    put_size(sheet, "streamed_bytes", share->streamed_bytes);
    end_section(sheet);
}

static void put_split(struct sheet *sheet, const idem_plan *plan) {
    put_count(sheet, "piece_rows", plan->piece_rows);
    if (sheet->json) json_begin(&sheet->out, "split", '[');
    for (int i = 0, first = 0; i < plan->n_devices; first += plan->split[i++])
        put_share(sheet, &plan->shares[i], first, plan->split[i]);
    if (sheet->json) json_end(&sheet->out, ']');
}

static void put_plan(struct sheet *sheet, const idem_plan *plan) {
    begin_section(sheet, "plan");
    put_text(sheet, "device", plan->device);
    put_text(sheet, "kernels", plan->kernels);
    put_text(sheet, "math", plan->math);
    put_text(sheet, "kv", plan->kv);
    put_count(sheet, "context", plan->context);
    put_count(sheet, "chunk", plan->chunk);
    put_count(sheet, "sequences", plan->max_sequences);
    put_count(sheet, "threads", plan->n_threads);
    put_text(sheet, "draft", plan->draft);
    put_count(sheet, "draft_depth", plan->draft_depth);
    put_flag(sheet, "vision", plan->vision);
    put_size(sheet, "weight_bytes", plan->weight_bytes);
    put_size(sheet, "kv_bytes", plan->kv_bytes);
    put_size(sheet, "state_bytes", plan->state_bytes);
    put_size(sheet, "scratch_bytes", plan->scratch_bytes);
    put_size(sheet, "cache_bytes", plan->cache_bytes);
    put_size(sheet, "total_bytes",
             plan->weight_bytes + plan->kv_bytes + plan->state_bytes + plan->scratch_bytes +
                 plan->cache_bytes);
    put_size(sheet, "available_bytes", plan->available_bytes);
    put_size(sheet, "cache_host_bytes", plan->cache_host_bytes);
    if (plan->kv_host_bytes) put_size(sheet, "kv_host_bytes", plan->kv_host_bytes);
    if (plan->driver_bytes) put_size(sheet, "driver_bytes", plan->driver_bytes);
    if (plan->streamed_bytes) {
        put_size(sheet, "streamed_bytes", plan->streamed_bytes);
        put_count(sheet, "streamed_layers", plan->streamed_layers);
        put_count(sheet, "expert_layers", plan->streamed_expert_layers);
        put_count(sheet, "cached_experts", plan->cached_experts);
    }
    if (plan->n_devices > 1) put_split(sheet, plan);
    end_section(sheet);
}

static idem_status put_engine(struct sheet *sheet, const idem_model *model,
                              const idem_engine_options *options, idem_error *err) {
    idem_plan plan;
    TRY(idem_engine_plan(model, options, &plan, err));
    notice_device(&plan);
    put_plan(sheet, &plan);
    char fingerprint[IDEM_FINGERPRINT_SIZE];
    idem_engine_options planned = *options;
    memcpy(planned.split, plan.split, sizeof plan.split);
    TRY(idem_fingerprint(model, &planned, fingerprint, err));
    if (sheet->json)
        json_put_text(&sheet->out, "fingerprint", fingerprint);
    else
        buffer_printf(&sheet->out, "\n\n%-20s%s", "fingerprint", fingerprint);
    return IDEM_OK;
}

/* A model that does not fit is still described, and the failure follows. */
int info_main(const struct options *options) {
    idem_model *model;
    int code = open_model(options, &model);
    if (code != EXIT_SUCCESS) return code;
    struct sheet sheet = {.json = options->json};
    if (sheet.json) {
        begin_section(&sheet, NULL);
        put_text(&sheet, "version", idem_version());
    } else {
        buffer_printf(&sheet.out, "idem %s", idem_version());
    }
    put_devices(&sheet);
    idem_error err, engine_err;
    if (model) put_model(&sheet, idem_model_describe(model));
    idem_status status = model ? put_engine(&sheet, model, &options->engine, &engine_err) : IDEM_OK;
    end_section(&sheet);
    code = exit_status(print_line(&sheet.out, &err), &err);
    buffer_free(&sheet.out);
    idem_model_close(model);
    return code == EXIT_SUCCESS ? exit_status_of_options(status, &engine_err) : code;
}
