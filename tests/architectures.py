"""Settings for tiny decoders with recurrent state, experts or latent attention, with one of each layer type."""

_GROUPED = {"num_key_value_heads": 2}
_MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_n_groups": 2, "mamba_d_state": 8, "mamba_chunk_size": 16}
_DELTA = {
    **_GROUPED,
    "head_dim": 8,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 6},
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
RECURRENT = {
    "mamba": {"state_size": 8},
    "falcon_mamba": {"state_size": 8},
    "mamba2": {"num_heads": 4, "head_dim": 16, "n_groups": 2, "state_size": 8, "chunk_size": 16},
    "lfm2": {**_GROUPED, "layer_types": ["conv", "full_attention", "conv"]},
    "qwen3_5_text": _DELTA,
    "qwen3_next": {**_DELTA, **_EXPERTS, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    "jamba": {**_GROUPED, **_EXPERTS, "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 8},
    "bamba": {**_GROUPED, **_MAMBA2, "attn_layer_indices": [1]},
    "falcon_h1": {**_GROUPED, **_MAMBA2, "mamba_d_ssm": 64},
    "granitemoehybrid": {
        **{**_GROUPED, **_MAMBA2, "num_local_experts": 0, "shared_intermediate_size": 32},
        "layer_types": ["mamba", "attention", "mamba"],
    },
    "nemotron_h": {
        **{**_GROUPED, "head_dim": 8, "layers_block_type": ["mamba", "mlp", "attention", "mlp"]},
        **{"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 8, "chunk_size": 16},
    },
}
EXPERTS = {
    "mixtral": {**_GROUPED, "num_local_experts": 6},
    "qwen3_moe": {**_GROUPED, **_EXPERTS, "moe_intermediate_size": 16},
    "gpt_oss": {**_GROUPED, "head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8},
}
LATENT = {
    "deepseek_v3": {
        **{"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "first_k_dense_replace": 3},
        **{"qk_rope_head_dim": 8, "qk_nope_head_dim": 12, "v_head_dim": 6},
    },
}
SETTINGS = RECURRENT | EXPERTS | LATENT
