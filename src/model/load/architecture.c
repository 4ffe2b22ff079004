#include "model/load/architecture.h"

const struct architecture ARCHITECTURES[N_ARCHITECTURES] = {
    [ARCHITECTURE_LLAMA] = {"llama", "llama", .defaults = {.context = 2048, .rope_share = 1}},
    [ARCHITECTURE_QWEN3] = {"qwen3", "qwen3", .has_head_norms = true,
                            .defaults = {128, 0, 32768, .rope_share = 1}},
    [ARCHITECTURE_QWEN35] = {"qwen3_5", "qwen35", .has_head_norms = true, .is_hybrid = true,
                             .defaults = {256, 4, 32768, .rope_share = 0.25}},
    [ARCHITECTURE_QWEN35_MOE] = {"qwen3_5_moe", "qwen35moe", .has_head_norms = true, .is_hybrid = true,
                                 .has_experts = true, .defaults = {256, 2, 32768, 0.25, .n_experts = 256, 8}},
    [ARCHITECTURE_FLASH_NEXT] = {"qwen4_exp", "qwen4exp", .has_head_norms = true, .is_hybrid = true,
                                 .has_experts = true, .is_qwen4 = true,
                                 .defaults = {256, 2, 32768, 1, .n_experts = 512, 10, .n_index_heads = 4, 128,
                                              0}},
    [ARCHITECTURE_QWEN4] = {"qwen4", NULL, .has_head_norms = true, .is_hybrid = true, .is_qwen4 = true,
                            .defaults = {256, 2, 32768, 1, .n_index_heads = 16, 256, 2048}},
    [ARCHITECTURE_QWEN4_MOE] = {"qwen4_moe", NULL, .has_head_norms = true, .is_hybrid = true,
                                .has_experts = true, .is_qwen4 = true,
                                .defaults = {256, 2, 32768, 1, .n_experts = 512, 10, .n_index_heads = 4, 256,
                                             2048}},
};

idem_status refuse_architecture(const char *source, const char *name, idem_error *err) {
    return FAIL(err, IDEM_ERR_UNSUPPORTED,
                "%s: the architecture is '%s', and it is not supported in this version; idem runs Qwen3.5, "
                "3.6, 3.8 and 4 (dense and mixtures of experts), Qwen3.8-Flash-Next, and dense Qwen3 and "
                "Llama models",
                source, name);
}
