/* Where each format keeps each weight. */
#include "model/load/stored.h"

#include <stdio.h>
#include <string.h>

/* Each role's name in safetensors, its name in GGUF, and another that GGUF files use. */
static const struct {
    const char *safetensors, *gguf, *gguf_alias;
} NAMES[N_ROLES] = {
    [ROLE_EMBEDDING] = {"embed_tokens.weight", "token_embd.weight", NULL},
    [ROLE_HEAD] = {"lm_head.weight", "output.weight", NULL},
    [ROLE_FINAL_NORM] = {"norm.weight", "output_norm.weight", NULL},
    [ROLE_MIXER_NORM] = {"input_layernorm.weight", "attn_norm.weight", NULL},
    [ROLE_FFN_NORM] = {"post_attention_layernorm.weight", "post_attention_norm.weight", "ffn_norm.weight"},
    [ROLE_GDN_QKV] = {"linear_attn.in_proj_qkv.weight", "attn_qkv.weight", NULL},
    [ROLE_GDN_Z] = {"linear_attn.in_proj_z.weight", "attn_gate.weight", NULL},
    [ROLE_GDN_B] = {"linear_attn.in_proj_b.weight", "ssm_beta.weight", NULL},
    [ROLE_GDN_A] = {"linear_attn.in_proj_a.weight", "ssm_alpha.weight", NULL},
    [ROLE_GDN_CONV] = {"linear_attn.conv1d.weight", "ssm_conv1d.weight", NULL},
    [ROLE_GDN_DECAY] = {"linear_attn.A_log", "ssm_a", NULL},
    [ROLE_GDN_DT_BIAS] = {"linear_attn.dt_bias", "ssm_dt.bias", "ssm_dt"},
    [ROLE_GDN_NORM] = {"linear_attn.norm.weight", "ssm_norm.weight", NULL},
    [ROLE_GDN_OUT] = {"linear_attn.out_proj.weight", "ssm_out.weight", NULL},
    [ROLE_Q] = {"self_attn.q_proj.weight", "attn_q.weight", NULL},
    [ROLE_K] = {"self_attn.k_proj.weight", "attn_k.weight", NULL},
    [ROLE_V] = {"self_attn.v_proj.weight", "attn_v.weight", NULL},
    [ROLE_Q_NORM] = {"self_attn.q_norm.weight", "attn_q_norm.weight", NULL},
    [ROLE_K_NORM] = {"self_attn.k_norm.weight", "attn_k_norm.weight", NULL},
    [ROLE_ATTENTION_OUT] = {"self_attn.o_proj.weight", "attn_output.weight", NULL},
    [ROLE_FFN_GATE] = {"mlp.gate_proj.weight", "ffn_gate.weight", NULL},
    [ROLE_FFN_UP] = {"mlp.up_proj.weight", "ffn_up.weight", NULL},
    [ROLE_FFN_DOWN] = {"mlp.down_proj.weight", "ffn_down.weight", NULL},
    [ROLE_ROUTER] = {"mlp.gate.weight", "ffn_gate_inp.weight", NULL},
    [ROLE_EXPERT_GATE] = {NULL, "ffn_gate_exps.weight", NULL},
    [ROLE_EXPERT_UP] = {NULL, "ffn_up_exps.weight", NULL},
    [ROLE_EXPERT_DOWN] = {NULL, "ffn_down_exps.weight", NULL},
    [ROLE_SHARED_GATE] = {"mlp.shared_expert.gate_proj.weight", "ffn_gate_shexp.weight", NULL},
    [ROLE_SHARED_UP] = {"mlp.shared_expert.up_proj.weight", "ffn_up_shexp.weight", NULL},
    [ROLE_SHARED_DOWN] = {"mlp.shared_expert.down_proj.weight", "ffn_down_shexp.weight", NULL},
    [ROLE_SHARED_SHARE] = {"mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight", NULL},
    [ROLE_MIXER_HC_NORM] = {"attn_hyper_connection.hc_norm.weight", "hc_attn_norm.weight", NULL},
    [ROLE_MIXER_HC_DOWN] = {"attn_hyper_connection.input_mix_weight_down.weight", "hc_attn_down.weight",
                            NULL},
    [ROLE_MIXER_HC_UP] = {"attn_hyper_connection.input_mix_weight_up.weight", "hc_attn_up.weight", NULL},
    [ROLE_MIXER_HC_INJECT] = {"attn_hyper_connection.block_inject_weight.weight", "hc_attn_inject.weight",
                              NULL},
    [ROLE_FFN_HC_NORM] = {"mlp_hyper_connection.hc_norm.weight", "hc_ffn_norm.weight", NULL},
    [ROLE_FFN_HC_DOWN] = {"mlp_hyper_connection.input_mix_weight_down.weight", "hc_ffn_down.weight", NULL},
    [ROLE_FFN_HC_UP] = {"mlp_hyper_connection.input_mix_weight_up.weight", "hc_ffn_up.weight", NULL},
    [ROLE_FFN_HC_INJECT] = {"mlp_hyper_connection.block_inject_weight.weight", "hc_ffn_inject.weight", NULL},
    [ROLE_FINAL_HC_NORM] = {"hyper_connection_mixer.hc_norm.weight", "output_hc_norm.weight", NULL},
    [ROLE_FINAL_HC_DOWN] = {"hyper_connection_mixer.input_mix_weight_down.weight", "output_hc_down.weight",
                            NULL},
    [ROLE_FINAL_HC_UP] = {"hyper_connection_mixer.input_mix_weight_up.weight", "output_hc_up.weight", NULL},
    [ROLE_INDEX_Q] = {NULL, "indexer.q_proj.weight", NULL},
    [ROLE_INDEX_K] = {NULL, "indexer.k_proj.weight", NULL},
    [ROLE_INDEX_Q_NORM] = {"self_attn.indexer.q_layernorm.weight", "indexer.q_norm.weight", NULL},
    [ROLE_INDEX_K_NORM] = {"self_attn.indexer.k_layernorm.weight", "indexer.k_norm.weight", NULL},
    [ROLE_PLE_KEY] = {"ple.key_proj.weight", "ple_key.weight", NULL},
    [ROLE_PLE_VALUE] = {"ple.value_proj.weight", "ple_value.weight", NULL},
    [ROLE_PLE_KEY_NORM] = {"ple.norm_key.weight", "ple_norm_key.weight", NULL},
    [ROLE_PLE_QUERY_NORM] = {"ple.norm_query.weight", "ple_norm_query.weight", NULL},
    [ROLE_PLE_CONV_NORM] = {"ple.norm_conv.weight", "ple_norm_conv.weight", NULL},
    [ROLE_PLE_CONV] = {"ple.conv1d.weight", "ple_conv1d.weight", NULL},
    [ROLE_DRAFT_IN] = {"mtp.fc.weight", "nextn.eh_proj.weight", NULL},
    [ROLE_DRAFT_TOKEN_IN] = {"mtp.fc_embedding.weight", NULL, NULL},
    [ROLE_DRAFT_HIDDEN_IN] = {"mtp.fc_hidden.weight", NULL, NULL},
    [ROLE_DRAFT_TOKEN_NORM] = {"mtp.pre_fc_norm_embedding.weight", "nextn.enorm.weight", NULL},
    [ROLE_DRAFT_HIDDEN_NORM] = {"mtp.pre_fc_norm_hidden.weight", "nextn.hnorm.weight", NULL},
    [ROLE_DRAFT_NORM] = {"mtp.norm.weight", "nextn.shared_head_norm.weight", NULL},
    [ROLE_DRAFT_HC_NORM] = {"mtp.hyper_connection_mixer.hc_norm.weight", "nextn.hc_head_norm.weight", NULL},
    [ROLE_DRAFT_HC_DOWN] = {"mtp.hyper_connection_mixer.input_mix_weight_down.weight",
                            "nextn.hc_head_down.weight", NULL},
    [ROLE_DRAFT_HC_UP] = {"mtp.hyper_connection_mixer.input_mix_weight_up.weight", "nextn.hc_head_up.weight",
                          NULL},
};

const char *role_name(enum role role) { return NAMES[role].safetensors; }

enum { MAX_FUSED = 3 };

/* A tensor that holds several weights end to end. */
struct fusion {
    const char *safetensors, *gguf; /* NULL where they are never fused */
    struct {
        enum role role;
        int n_rows; /* 0 after the last part */
    } parts[MAX_FUSED];
};

/* Returns where the role starts in the fused tensor, or -1 if it is no part of it. */
static int find_part(const struct fusion *fusion, enum role role, int *n_rows) {
    int first_row = -1;
    *n_rows = 0;
    for (int i = 0; i < MAX_FUSED && fusion->parts[i].n_rows; i++) {
        if (fusion->parts[i].role == role) first_row = *n_rows;
        *n_rows += fusion->parts[i].n_rows;
    }
    return first_row;
}

/* Does nothing without a name. Returns the end of the list. */
static struct weight_location *add_location(struct weight_location *end, const char *stem, int n_stacked,
                                            int n_rows, int first_row) {
    if (!stem) return end;
    *end = (struct weight_location){.n_stacked = n_stacked, .n_rows = n_rows, .first_row = first_row};
    snprintf(end->stem, sizeof end->stem, "%s", stem);
    return end + 1;
}

static struct weight_location *add_fusions(struct weight_location *end, const struct model_config *config,
                                           bool is_gguf, enum role role, int n_stacked) {
    const struct gdn_shape *gdn = &config->gdn;
    const struct attention_shape *attention = &config->attention;
    int kv_width = attention->n_kv_heads * attention->head_size, expert_size = config->moe.ffn_size;
    const struct fusion fusions[] = {
        {NULL,
         "attn_qkv_gate.weight",
         {{ROLE_GDN_QKV, gdn_conv_width(gdn)}, {ROLE_GDN_Z, gdn_output_width(gdn)}}},
        {NULL, "ssm_beta_alpha.weight", {{ROLE_GDN_B, gdn->n_value_heads}, {ROLE_GDN_A, gdn->n_value_heads}}},
        {NULL,
         "attn_qkv.weight",
         {{ROLE_Q, attention_query_width(attention)}, {ROLE_K, kv_width}, {ROLE_V, kv_width}}},
        {"mlp.experts.gate_up_proj",
         "ffn_gate_up_exps.weight",
         {{ROLE_EXPERT_GATE, expert_size}, {ROLE_EXPERT_UP, expert_size}}},
        {NULL,
         "hc_attn_down_inject.weight",
         {{ROLE_MIXER_HC_DOWN, config->hc.rank}, {ROLE_MIXER_HC_INJECT, config->hc.n_streams}}},
        {NULL,
         "hc_ffn_down_inject.weight",
         {{ROLE_FFN_HC_DOWN, config->hc.rank}, {ROLE_FFN_HC_INJECT, config->hc.n_streams}}},
        {"self_attn.indexer.index_qk_proj.weight",
         NULL,
         {{ROLE_INDEX_Q, index_query_width(&config->index)}, {ROLE_INDEX_K, config->index.head_size}}},
    };
    for (const struct fusion *fusion = fusions; fusion < fusions + COUNT_OF(fusions); fusion++) {
        int n_rows;
        int first_row = find_part(fusion, role, &n_rows);
        if (first_row >= 0)
            return add_location(end, is_gguf ? fusion->gguf : fusion->safetensors, n_stacked, n_rows,
                                first_row);
    }
    return end;
}

int list_locations(const struct weight_reader *reader, struct weight weight,
                   struct weight_location locations[MAX_LOCATIONS]) {
    const struct model_config *config = &reader->loader->model->config;
    enum role role = weight.role;
    bool gguf = reader->format == FORMAT_GGUF;
    int n_stacked = is_routed(role) ? config->moe.n_experts : 1;
    struct weight_location *end = locations;
    if (gguf) {
        end = add_location(end, NAMES[role].gguf, n_stacked, weight.n_rows, 0);
        end = add_location(end, NAMES[role].gguf_alias, n_stacked, weight.n_rows, 0);
    } else if (is_routed(role)) {
        char stem[STEM_BYTES];
        snprintf(stem, sizeof stem, "mlp.experts.%d.%s_proj.weight", weight.expert,
                 role == ROLE_EXPERT_GATE ? "gate"
                 : role == ROLE_EXPERT_UP ? "up"
                                          : "down");
        end = add_location(end, stem, 1, weight.n_rows, 0);
        if (role == ROLE_EXPERT_DOWN)
            end = add_location(end, "mlp.experts.down_proj", n_stacked, weight.n_rows, 0);
    } else {
        end = add_location(end, NAMES[role].safetensors, 1, weight.n_rows, 0);
    }
    end = add_fusions(end, config, gguf, role, n_stacked);
    return (int)(end - locations);
}

struct stored_tensor *find_stored(const struct weight_reader *reader, int layer, const char *stem,
                                  char name[NAME_BYTES]) {
    const char *head = NAMES[ROLE_HEAD].safetensors; /* a quantized one's tensors end otherwise */
    const char *prefix = strncmp(stem, head, strcspn(head, ".") + 1) ? reader->prefix : reader->head_prefix;
    bool is_draft = reader->format == FORMAT_SAFETENSORS && layer == reader->loader->model->config.n_layers;
    if (layer < 0)
        snprintf(name, NAME_BYTES, "%s%s", prefix, stem);
    else if (is_draft)
        snprintf(name, NAME_BYTES, "%s%s%s", reader->draft_prefix,
                 strncmp(stem, "mtp.", 4) ? "mtp.layers.0." : "", stem);
    else
        snprintf(name, NAME_BYTES, "%s%s.%d.%s", prefix, reader->format == FORMAT_GGUF ? "blk" : "layers",
                 layer, stem);
    return tensor_set_find(reader->set, name);
}
