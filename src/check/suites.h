/* The groups of checks. Each runs those of its own that the harness selects. */
#ifndef IDEM_CHECK_SUITES_H
#define IDEM_CHECK_SUITES_H

#include "check/harness/trial.h"

void check_embed(struct harness *harness);
void check_add_norm(struct harness *harness);
void check_summarize(struct harness *harness);
void check_sample(struct harness *harness);
void check_matmul(struct harness *harness);
void check_gdn(struct harness *harness);
void check_attention(struct harness *harness);
void check_moe(struct harness *harness);
void check_fp8(struct harness *harness);
void check_expert_cache(struct harness *harness);
void check_hc(struct harness *harness);
void check_ple(struct harness *harness);
void check_index(struct harness *harness);
void check_select_blocks(struct harness *harness);
void check_sparse_attention(struct harness *harness);
void check_tower(struct harness *harness);
void check_int8_kv(struct harness *harness);
/* Adds to the report, and checks nothing. */
void measure_speeds(struct harness *harness);
/* For the CPU. It opens back ends of its own, so harness->backend must be closed. */
idem_status check_kernel_sets(struct harness *harness, idem_engine_options options, idem_error *err);
/* On `model`, or on the tiny random ones if that is NULL. options->math is not auto. */
void check_promise(struct harness *harness, const idem_model *model, const idem_engine_options *options,
                   bool is_gpu);
void check_crowd(struct harness *harness, const idem_model *model, const idem_engine_options *options,
                 bool is_emulated);
void check_drafts(struct harness *harness, const idem_model *model, const idem_engine_options *options,
                  bool is_emulated);
void check_endings(struct harness *harness, const idem_model *model, const idem_engine_options *options);
void check_cache(struct harness *harness, const idem_model *model, const idem_engine_options *options,
                 bool is_emulated);
/* `kind` is the back end's, and options->math is not auto. */
void check_digests(struct harness *harness, const idem_engine_options *options, const char *kind,
                   bool is_card);
/* For a GPU. */
void check_memory(struct harness *harness, const idem_model *model, const idem_engine_options *options);

struct device_traits {
    bool is_gpu, is_emulated, is_mixed;
};

void check_images(struct harness *harness, const idem_model *model, const idem_engine_options *options,
                  struct device_traits traits);
/* options->device names one device or several, and never `auto`. */
void check_split(struct harness *harness, const idem_model *model, const idem_engine_options *options,
                 struct device_traits traits);

#endif
