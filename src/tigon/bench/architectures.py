"""The published shapes of the benchmark models, as the keyword arguments of their transformers configs."""

from typing import Any

Architecture = dict[str, Any]

_SMALL_VOCABULARY = 1024
_QWEN3_VL_TOKENS = {
    "vision_start_token_id": 151652,
    "vision_end_token_id": 151653,
    "image_token_id": 151655,
    "video_token_id": 151656,
}
_QWEN3_VL_TEXT = {
    "vocab_size": 151936,
    "num_attention_heads": 32,
    "head_dim": 128,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 262144,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 5_000_000,
        "mrope_section": [24, 20, 20],
        "mrope_interleaved": True,
    },
}
_QWEN3_VL_VISION = {
    "num_heads": 16,
    "patch_size": 16,
    "temporal_patch_size": 2,
    "spatial_merge_size": 2,
    "num_position_embeddings": 2304,
}

QWEN3_VL_30B_A3B: Architecture = {
    "model_type": "qwen3_vl_moe",
    "tie_word_embeddings": False,
    **_QWEN3_VL_TOKENS,
    "text_config": {
        **_QWEN3_VL_TEXT,
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "num_key_value_heads": 4,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
    "vision_config": {
        **_QWEN3_VL_VISION,
        "depth": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "out_hidden_size": 2048,
        "deepstack_visual_indexes": [8, 16, 24],
    },
}

QWEN3_VL_4B: Architecture = {
    "model_type": "qwen3_vl",
    "tie_word_embeddings": True,
    **_QWEN3_VL_TOKENS,
    "text_config": {
        **_QWEN3_VL_TEXT,
        "num_hidden_layers": 36,
        "hidden_size": 2560,
        "num_key_value_heads": 8,
        "intermediate_size": 9728,
        "tie_word_embeddings": True,
    },
    "vision_config": {
        **_QWEN3_VL_VISION,
        "depth": 24,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "out_hidden_size": 2560,
        "deepstack_visual_indexes": [5, 11, 17],
    },
}

QWEN3_VL_2B: Architecture = {
    **QWEN3_VL_4B,
    "text_config": QWEN3_VL_4B["text_config"]
    | {"num_hidden_layers": 28, "hidden_size": 2048, "num_attention_heads": 16, "intermediate_size": 6144},
    "vision_config": QWEN3_VL_4B["vision_config"] | {"out_hidden_size": 2048},
}

QWEN3_5_35B_A3B: Architecture = {
    "model_type": "qwen3_5_moe",
    "tie_word_embeddings": False,
    "vision_start_token_id": 248053,
    "vision_end_token_id": 248054,
    "image_token_id": 248056,
    "video_token_id": 248057,
    "text_config": {
        "vocab_size": 248320,
        "num_hidden_layers": 40,
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 262144,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10_000_000,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    },
    "vision_config": QWEN3_VL_30B_A3B["vision_config"] | {"deepstack_visual_indexes": []},
}

LLAMA_3_2_1B: Architecture = {
    "model_type": "llama",
    "tie_word_embeddings": True,
    "vocab_size": 128256,
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "intermediate_size": 8192,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500_000.0,
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}


def with_text_layers(architecture: Architecture, layers: int) -> Architecture:
    return {**architecture, "text_config": {**architecture["text_config"], "num_hidden_layers": layers}}


def with_one_layer(architecture: Architecture) -> Architecture:
    """One text layer of each kind and two vision blocks at their full width, and a small vocabulary."""
    text = {"num_hidden_layers": 1, "vocab_size": _SMALL_VOCABULARY}
    if "vision_config" not in architecture:
        return architecture | text
    if "linear_num_key_heads" in architecture["text_config"]:
        text |= {"num_hidden_layers": 2, "full_attention_interval": 2}
    first_marker = _SMALL_VOCABULARY - len(_QWEN3_VL_TOKENS)
    return {
        **architecture,
        **{name: first_marker + index for index, name in enumerate(_QWEN3_VL_TOKENS)},
        "text_config": architecture["text_config"] | text,
        # The tower's first block is traced apart from the rest.
        "vision_config": architecture["vision_config"] | {"depth": 2, "deepstack_visual_indexes": [0]},
    }
