"""The sizes of a shrunk config: rules by a field's name, and settings for the architectures that need their own."""

from __future__ import annotations

from typing import Any

VOCAB_SIZE = 288
"""The byte tokenizer's tokens, and room for special ones such as an image's placeholder."""

HEAD_SIZE = 16

SIZE_RULES = {
    r"(ngram|encoder_hash)\w*vocab\w*": 64,
    r"\w*vocab_size(_per_layer_input)?": VOCAB_SIZE,
    r"original_max_position_embeddings": 64,
    r"max_(\w+_)?position_embeddings|n_positions|n_ctx|max_seq_len|context_length|max_target_positions": 256,
    # Windows and chunks are so short that a test case crosses them.
    r"sliding_window(_size)?|attention_(window|chunk)(_size)?|local_attention(_window_len)?|keep_window_size": 8,
    r"local_radius|global_block_size|index(er)?_(topk|budget)|(mamba_)?chunk_size": 8,
    r"qk_(rope|nope)_head_dim|rotary_dim|\w*state_size|mamba_d_state|(mamba_dt|time_step)_rank": 8,
    r"\w*head_dim|\w*head_size|d_kv|d_head|\w*dim_head|kv_channels|query_pre_attn_scalar|mamba_(d_head|headdim)": 16,
    r"\w*(key_value|kv|linear_num_key)_heads|num_query_groups|(mamba_)?n_groups|o_groups": 2,
    r"mamba_(n|num)_heads": 8,
    # An indexer's score is a sum of ReLUs over its heads. With few, many scores tie at 0, and any top k is right.
    r"index(er)?_n_heads": 32,
    r"\w*_heads|n_head": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts|zero_expert_num": 2,
    r"n_group|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers": 1,
    r"\w*_experts": 4,
    r"\w*_rank|hc_lowrank|hidden_size_per_layer_input": 16,
    r"hc_sinkhorn_iters": 2,
    r"(moe|\w*expert|\w*experts)_(intermediate_size|ffn_hidden_size|dim)": 32,
    r"mamba_d_ssm": 128,
    r"(\w+_)?out_hidden_size|adapter_(in|out|input)_(dim|size)|codebook_(dim|size)|num_embeddings": 64,
    r"base_channels|latent_channels": 32,
    r"index_(kpool|compression|block_size|num_local_tokens|num_sink_tokens|topk_blocks)": 2,
    r"\w*(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size|mlp_dim)|d_ff|dff|dim_ff|d_inner|feed_forward_size": 96,
    r"\w*hidden_(size|dim|dimension)(_global)?|\w*(embed|emb|embedding|projection|proj)_(dim|size)": 64,
    r"d_model|n_embd|dim|lru_width|pooler_output_size|prediction_head_size|d_latents|projector_(in|out)put_dim": 64,
}
"""The largest value of each whole-number field whose name matches. The first pattern that matches counts."""

_HEAD = {"head_dim": HEAD_SIZE}
_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_MIXED = {"layer_types": ["linear_attention", "full_attention"]}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_IMAGE_TOKENS = {"vocabulary_map": {"<image>": 280, "<|extra_200|>": 281, "<|visual token 000000|>": 282}}
_INDEXER = {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_compress_ratio": 2}
_SHARED_KV = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
_TILE_GRIDS = {"image_grid_pinpoints": [[56, 112], [112, 56], [112, 112]]}
_MINICPM = {"image_token_id": 280, "video_token_id": 281, "insert_layer_id": 0}
_MOLMO = {"adapter_config": {"vision_feature_layer": [1, 0]}}

SETTINGS: dict[str, dict[str, Any]] = {
    # Defaults that are missing, or with which the model cannot run.
    "blip-2": {"image_token_index": 280},
    "chameleon": {
        "vocabulary_map": {"<image>": 270, **{f"IMGIMG{code}Z": 271 + n for n, code in enumerate("ABCDEFGH")}}
    },
    "cohere_compass_text": {"rope_parameters": {"full_attention": {**_ROPE, "mrope_section": [3, 3, 2]}}},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {**_EXPERTS, "mlp_layer_types": ["dense", "sparse"]},
    "deepseek_v2": _EXPERTS,
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "dots1": _EXPERTS,
    "emu3": _IMAGE_TOKENS,
    "encoder-decoder": {
        "encoder": {"model_type": "bert"},
        "decoder": {"model_type": "bert", "is_decoder": True, "add_cross_attention": True},
        "pad_token_id": 0,
    },
    "esm": {"vocab_size": VOCAB_SIZE},
    "esmc": {"vocab_size": VOCAB_SIZE},
    "granite4_vision": {"deepstack_layer_map": [(-1, 0)], "spatial_target_layers": [1], "downsample_rate": "1/2"},
    "hunyuan_v1_dense": _HEAD,
    "hunyuan_v1_moe": {**_HEAD, "num_experts": 4, "moe_topk": 2},
    "hunyuan_vl_text": {**_HEAD, "rope_parameters": {**_ROPE, "mrope_section": [2, 2, 2, 2]}},
    "ministral": _HEAD,
    "nemotron": {"num_key_value_heads": 2},
    "paddleocr_vl_text": {"rope_parameters": {**_ROPE, "mrope_section": [3, 3, 2]}},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 283},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 283},
    "step3p5": {"sliding_window": 8},
    "qwen4_moe_text": {"indexer_n_heads": 32},
    "qwen4_exp_text": {**_INDEXER, "indexer_budget": 8},
    "vision-encoder-decoder": {
        "encoder": {"model_type": "vit"},
        "decoder": {"model_type": "gpt2", "is_decoder": True, "add_cross_attention": True},
        "pad_token_id": 0,
    },
    "voxtral": {"audio_token_id": 280, "audio_config": {"intermediate_size": 256}},
    "xmod": {"default_language": "en_XX"},
    # Layer types that no list in the config gives, or that depend on each other.
    "bamba": {"attn_layer_indices": [1]},
    # A scale is stored divided by `initializer_range`, which has to suit the random weights.
    "dory": {
        "initializer_range": 0.5,
        "num_hidden_layers": 3,
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 1,
    },
    "deepseek_v4": {
        "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"],
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4},
    },
    "gemma3n_text": _SHARED_KV,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 8},
    "granitemoehybrid": _MIXED,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "layer_types": ["sliding_attention", "indexed_attention", "indexed_attention"],
        "index_layers": [1],
        "kv_source_layers": [0, 1, 1],
        "mlp_only_layers": [0],
        "index_pool_size": 16,
        "index_num_heads": 2,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "molmo2": _MOLMO,
    "molmo3": _MOLMO,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
    },
    # Sizes that depend on each other.
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "gemma4": {"vision_config": {"model_type": "gemma4_vision"}},
    "gemma4_unified": {"vision_config": {"model_type": "gemma4_unified_vision", "output_proj_dims": 64}},
    "gemma3": {"mm_tokens_per_image": 4},
    "shieldgemma2": {"mm_tokens_per_image": 4},
    "llama4_vision_model": {"intermediate_size": 256, "vision_output_dim": 64},
    "llava_next": _TILE_GRIDS,
    "llava_next_video": _TILE_GRIDS,
    "llava_onevision": _TILE_GRIDS,
    "muse_glimmer": {"out_hidden_size": 256},
    "chameleon_vqgan": {"resolution": 8, "channel_multiplier": [1, 1], "num_res_blocks": 1, "num_embeddings": 8},
    **dict.fromkeys(("minicpm_ocr", "minicpmv4_6", "minicpmv4_7"), _MINICPM),
    "vipllava": {"vision_feature_layers": [-2, -1]},
    "apertus1p5": {"image_token_offset": 160, "audio_token_offset": 224},
    "bit": {"num_groups": 4},
    "cvt": {"depth": [1, 2, 3], "embed_dim": [16, 48, 96]},
    "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 1.0, "hidden_dim": 320, "image_size": 64},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [32, 16]},
    "falcon_h1": {"mamba_d_head": HEAD_SIZE},
    "glmasr": {"audio_config": {"intermediate_size": 256}},
    "hgnet_v2": {"hidden_sizes": [256, 512, 1024, 2048]},
    "janus_vqgan": {"channel_multiplier": [1, 1], "num_res_blocks": 1},
    "longcat_flash": {"head_dim": 8, "num_layers": 1},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "perceiver": {"num_self_attends_per_block": 2, "num_latents": 16},
    "mamba2": {"num_heads": 8},
    "mobilevit": {"image_size": 64},
    "mobilevitv2": {"image_size": 64, "width_multiplier": 0.25},
    "muse_spark": {"audio_config": {"out_hidden_size": 64}},
    "reformer": {"axial_pos_embds_dim": [16, 48], "axial_pos_shape": [16, 16], "attn_layers": ["local", "local"]},
    "textnet": {"hidden_sizes": [64, 64, 128, 256, 512], "image_size": [64, 64]},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
}
"""Overrides by `model_type`, also for a nested config. A dict with a `model_type` says which config to nest."""
