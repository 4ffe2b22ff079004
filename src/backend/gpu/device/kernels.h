/* Every kernel that the host launches: its file in kernels/, its name, and the struct that it takes. */
#ifndef IDEM_BACKEND_GPU_DEVICE_KERNELS_H
#define IDEM_BACKEND_GPU_DEVICE_KERNELS_H

#define EACH_KERNEL(X)                                                                                       \
    X(attention, attention_64, attention_args)                                                               \
    X(attention, attention_128, attention_args)                                                              \
    X(attention, attention_256, attention_args)                                                              \
    X(attention, attention_int8_64, attention_args)                                                          \
    X(attention, attention_int8_128, attention_args)                                                         \
    X(attention, attention_int8_256, attention_args)                                                         \
    X(attention_rows, attention_prepare, attention_args)                                                     \
    X(attention_rows, attention_fold, attention_args)                                                        \
    X(gdn_rows, gdn_conv, gdn_args)                                                                          \
    X(gdn_rows, gdn_gate, gdn_args)                                                                          \
    X(gdn_scan, gdn_scan, gdn_args)                                                                          \
    X(gdn_solve, gdn_solve, gdn_args)                                                                        \
    X(gdn_step, gdn_step, gdn_args)                                                                          \
    X(gemm, gemm_narrow, gemm_args)                                                                          \
    X(gemm, gemm_medium, gemm_args)                                                                          \
    X(gemm, gemm_wide, gemm_args)                                                                            \
    X(hc, hc_spread, hc_args)                                                                                \
    X(hc, hc_add_norm, hc_args)                                                                              \
    X(hc, add_shares, shares_args)                                                                           \
    X(hc, activate_low, hc_args)                                                                             \
    X(ple, ple_gate, ple_args)                                                                               \
    X(ple, ple_conv, ple_args)                                                                               \
    X(ple, ple_keep, ple_args)                                                                               \
    X(kv_gather, gather_pages, gather_args)                                                                  \
    X(kv_gather, gather_blocks, gather_args)                                                                 \
    X(kv_gather, gather_keys, gather_args)                                                                   \
    X(kv_gather, move_mapped, mapped_args)                                                                   \
    X(expert_cache, locate_experts, locate_args)                                                             \
    X(expert_cache, move_records, move_args)                                                                 \
    X(grouped, grouped, grouped_args)                                                                        \
    X(route, route, route_args)                                                                              \
    X(route, list_tiles, route_args)                                                                         \
    X(route, combine, route_args)                                                                            \
    X(qsa_attention, sparse_attention, sparse_args)                                                          \
    X(qsa_attention, sparse_fold, sparse_args)                                                               \
    X(qsa_index, index_rows, index_args)                                                                     \
    X(qsa_scores, score_blocks, select_args)                                                                 \
    X(qsa_scores, score_by_head_128, select_args)                                                            \
    X(qsa_scores, score_by_head_256, select_args)                                                            \
    X(qsa_select, select_blocks, select_args)                                                                \
    X(dequantize, dequantize, dequantize_args)                                                               \
    X(dequantize, embed_blocks, embed_blocks_args)                                                           \
    X(gemv, gemv_8, gemv_args)                                                                               \
    X(gemv, gemv_16, gemv_args)                                                                              \
    X(gemv, gemv_32, gemv_args)                                                                              \
    X(quant_gemm_int8, quantize_rows, quantize_args)                                                         \
    X(quant_gemm_int8, quant_gemm_int8, strip_args)                                                          \
    X(draw, draw_tokens, sample_args)                                                                        \
    X(draw, list_top, sample_args)                                                                           \
    X(pair_rows, pair_rows, pair_args)                                                                       \
    X(rowwise, embed, embed_args)                                                                            \
    X(rowwise, add_norm, norm_args)                                                                          \
    X(rowwise, gather_rows, gather_rows_args)                                                                \
    X(scan_logits, scan_logits, sample_args)                                                                 \
    X(tower_attention, tower_attention, tower_attention_args)                                                \
    X(tower_rows, unpack_pixels, pixels_args)                                                                \
    X(tower_rows, add_places, places_args)                                                                   \
    X(tower_rows, add_layer_norm, layer_norm_args)                                                           \
    X(tower_rows, gelu, gelu_args)                                                                           \
    X(tower_rows, split_heads, tower_heads_args)                                                             \
    X(hopper_tower, hopper_tower_attention, tower_attention_args)                                            \
    X(hopper_attention, hopper_attention, attention_args)                                                    \
    X(hopper_fp8_few, hopper_fp8_16, fp8_args)                                                               \
    X(hopper_fp8_few, hopper_fp8_32, fp8_args)                                                               \
    X(hopper_fp8_few, hopper_fp8_64, fp8_args)                                                               \
    X(hopper_fp8_few, hopper_quantize_fp8, quantize_fp8_args)                                                \
    X(hopper_fp8_many, hopper_fp8_dense, fp8_args)                                                           \
    X(hopper_fp8_many, hopper_fp8_routed, fp8_args)                                                          \
    X(hopper_gdn, hopper_gdn_scan, gdn_args)                                                                 \
    X(hopper_gemm, hopper_gemm_64, hopper_gemm_args)                                                         \
    X(hopper_gemm, hopper_gemm_128, hopper_gemm_args)                                                        \
    X(hopper_gemm, hopper_gemm_192, hopper_gemm_args)                                                        \
    X(hopper_gemm, hopper_gemm_256, hopper_gemm_args)                                                        \
    X(hopper_grouped, hopper_grouped, grouped_args)                                                          \
    X(hopper_mix, hopper_activate_low, mix_args)                                                             \
    X(hopper_mix, hopper_mix, mix_args)                                                                      \
    X(hopper_quant_gemm, hopper_quant_gemm_32, wgmma_args)                                                   \
    X(hopper_quant_gemm, hopper_quant_gemm_64, wgmma_args)                                                   \
    X(hopper_quant_gemm, hopper_quant_gemm_128, wgmma_args)                                                  \
    X(hopper_quant_gemm, hopper_quant_gemm_256, wgmma_args)

enum kernel {
    NO_KERNEL,
#define KERNEL_ID(file, name, args) KERNEL_##name,
    EACH_KERNEL(KERNEL_ID)
#undef KERNEL_ID
        N_KERNELS
};

struct kernel_info {
    const char *file, *name;
    unsigned argument_bytes;
};

extern const struct kernel_info KERNEL_INFO[N_KERNELS];

#endif
