"""The shapes of published models, as the keyword arguments of their transformers configs."""

import re
from typing import Any

Architecture = dict[str, Any]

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
_QWEN3_5_TEXT = {
    "vocab_size": 248320,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 262144,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000_000,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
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

QWEN3_5_35B_A3B: Architecture = {
    "model_type": "qwen3_5_moe",
    "tie_word_embeddings": False,
    "vision_start_token_id": 248053,
    "vision_end_token_id": 248054,
    "image_token_id": 248056,
    "video_token_id": 248057,
    "text_config": {
        **_QWEN3_5_TEXT,
        "num_hidden_layers": 40,
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 32,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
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

# The text of each token that marks media in Qwen's chats, by the config key that holds its id.
MEDIA_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}


def _resized(base: Architecture, **text: Any) -> Architecture:
    """Changes the text stack's sizes, and widens the tower's output to match."""
    return base | {
        "text_config": base["text_config"] | text,
        "vision_config": base["vision_config"] | {"out_hidden_size": text["hidden_size"]},
    }


def _text_only(model_type: str, multimodal: Architecture) -> Architecture:
    """Qwen3 is Qwen3-VL's language model with plain positions."""
    positions = {"rope_type": "default", "rope_theta": 1_000_000}
    text: Architecture = multimodal["text_config"]
    return text | {"model_type": model_type, "max_position_embeddings": 40960, "rope_parameters": positions}


QWEN3_VL_2B = _resized(
    QWEN3_VL_4B, num_hidden_layers=28, hidden_size=2048, num_attention_heads=16, intermediate_size=6144
)
QWEN3_VL_8B = _resized(
    QWEN3_VL_30B_A3B | {"model_type": "qwen3_vl", "text_config": _QWEN3_VL_TEXT},
    num_hidden_layers=36,
    hidden_size=4096,
    num_key_value_heads=8,
    intermediate_size=12288,
)
QWEN3_VL_32B = _resized(
    QWEN3_VL_8B, num_hidden_layers=64, hidden_size=5120, num_attention_heads=64, intermediate_size=25600
)
QWEN3_VL_235B_A22B = _resized(
    QWEN3_VL_30B_A3B,
    num_hidden_layers=94,
    hidden_size=4096,
    num_attention_heads=64,
    intermediate_size=12288,
    moe_intermediate_size=1536,
)
QWEN3_5_27B = _resized(
    QWEN3_5_35B_A3B | {"model_type": "qwen3_5", "text_config": _QWEN3_5_TEXT},
    num_hidden_layers=64,
    hidden_size=5120,
    num_attention_heads=24,
    num_key_value_heads=4,
    linear_num_value_heads=48,
    intermediate_size=17408,
)
QWEN3_5_9B = _resized(
    QWEN3_5_27B,
    num_hidden_layers=32,
    hidden_size=4096,
    num_attention_heads=16,
    linear_num_value_heads=32,
    intermediate_size=12288,
)
QWEN3_5_122B_A10B = _resized(
    QWEN3_5_35B_A3B,
    num_hidden_layers=48,
    hidden_size=3072,
    num_attention_heads=32,
    linear_num_value_heads=64,
    moe_intermediate_size=1024,
    shared_expert_intermediate_size=1024,
)
QWEN3_5_397B_A17B = _resized(
    QWEN3_5_122B_A10B, num_hidden_layers=60, hidden_size=4096, num_experts=512, num_experts_per_tok=10
)
# Qwen3.8's largest model reads only text.
QWEN3_8_2_4T_A95B: Architecture = QWEN3_5_397B_A17B["text_config"] | {
    "model_type": "qwen3_5_moe_text",
    "tie_word_embeddings": False,
    "num_hidden_layers": 92,
    "hidden_size": 8192,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 128,
    "moe_intermediate_size": 2048,
    "shared_expert_intermediate_size": 2048,
}
LLAMA_3_1_8B = LLAMA_3_2_1B | {
    "tie_word_embeddings": False,
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "head_dim": 128,
    "intermediate_size": 14336,
    "rope_parameters": LLAMA_3_2_1B["rope_parameters"] | {"factor": 8.0},
}

_BY_HUB_NAME = {
    "meta-llama/llama-3.1-8b": LLAMA_3_1_8B,
    "meta-llama/llama-3.2-1b": LLAMA_3_2_1B,
    "qwen/qwen3-8b": _text_only("qwen3", QWEN3_VL_8B),
    "qwen/qwen3-30b-a3b": _text_only("qwen3_moe", QWEN3_VL_30B_A3B),
    "qwen/qwen3-235b-a22b": _text_only("qwen3_moe", QWEN3_VL_235B_A22B),
    "qwen/qwen3-vl-2b": QWEN3_VL_2B,
    "qwen/qwen3-vl-4b": QWEN3_VL_4B,
    "qwen/qwen3-vl-8b": QWEN3_VL_8B,
    "qwen/qwen3-vl-32b": QWEN3_VL_32B,
    "qwen/qwen3-vl-30b-a3b": QWEN3_VL_30B_A3B,
    "qwen/qwen3-vl-235b-a22b": QWEN3_VL_235B_A22B,
    "qwen/qwen3.5-27b": QWEN3_5_27B,
    "qwen/qwen3.5-35b-a3b": QWEN3_5_35B_A3B,
    "qwen/qwen3.5-122b-a10b": QWEN3_5_122B_A10B,
    "qwen/qwen3.5-397b-a17b": QWEN3_5_397B_A17B,
    "qwen/qwen3.6-27b": QWEN3_5_27B,
    "qwen/qwen3.6-35b-a3b": QWEN3_5_35B_A3B,
    "qwen/qwen3.8-27b": QWEN3_5_27B,
    "qwen/qwen3.8-2.4t-a95b": QWEN3_8_2_4T_A95B,
}
# Releases that share every size. Their special tokens and longest context may differ.
_VARIANT = re.compile(r"-(base|instruct|thinking)(-2507)?$")


def find_architecture(hub_name: str) -> Architecture | None:
    """The shape of a published model by its name on the Hub, or None if it is not built in."""
    return _BY_HUB_NAME.get(_VARIANT.sub("", hub_name.lower()))
