"""The model families, as data."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from tigon.errors import TigonError

_SILU = ("silu", "swish")
_VISION_ACTIVATIONS = ("gelu_pytorch_tanh", "gelu_new", "gelu")
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
RMS_NORMS = (
    *("LlamaRMSNorm", "Qwen3RMSNorm", "Qwen3MoeRMSNorm"),
    *("Qwen3VLTextRMSNorm", "Qwen3VLMoeTextRMSNorm"),
)
NORMS_FROM_ONE = ("Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm")  # They scale by 1 + weight.


@dataclass(frozen=True)
class Family:
    model_type: str
    head_class: str  # the model that `accelerate` takes
    multimodal: bool = False
    has_experts: bool = False
    qk_norm: bool = True
    # Most layers run the gated delta rule. The others gate their attention, and rotate a part of each head.
    is_hybrid: bool = False
    rope_sections: tuple[int, int, int] | None = None  # of time, height and width, unless the config says

    @property
    def text_stack(self) -> str:
        return "model.language_model" if self.multimodal else "model"


_qwen3_vl = partial(Family, multimodal=True, rope_sections=(24, 20, 20))
_qwen3_5 = partial(Family, is_hybrid=True, rope_sections=(11, 11, 10))

FAMILIES = {
    family.model_type: family
    for family in (
        _qwen3_vl("qwen3_vl", "Qwen3VLForConditionalGeneration"),
        _qwen3_vl("qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration", has_experts=True),
        _qwen3_5("qwen3_5", "Qwen3_5ForConditionalGeneration", multimodal=True),
        _qwen3_5("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", multimodal=True, has_experts=True),
        _qwen3_5("qwen3_5_text", "Qwen3_5ForCausalLM"),
        _qwen3_5("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", has_experts=True),
        Family("qwen3", "Qwen3ForCausalLM"),
        Family("qwen3_moe", "Qwen3MoeForCausalLM", has_experts=True),
        Family("llama", "LlamaForCausalLM", qk_norm=False),
    )
}


def family_of(config: PreTrainedConfig) -> Family:
    """Raises unless the kernels compute exactly what this config describes."""
    model_type = getattr(config, "model_type", type(config).__name__)
    if model_type not in FAMILIES:
        raise TigonError(f"Tigon does not support {model_type} models. It supports {', '.join(FAMILIES)}.")
    family = FAMILIES[model_type]
    text = config.get_text_config()
    only_silu = family.has_experts or family.is_hybrid
    _require("hidden_act", text.hidden_act, _SILU if only_silu else (*_SILU, "gelu_pytorch_tanh"))
    _require("rope_type", text.rope_parameters["rope_type"], ROPE_TYPES)
    if not family.is_hybrid:
        _require("partial_rotary_factor", text.rope_parameters.get("partial_rotary_factor", 1), [1])
    elif rotated_size(text) % 2 or not 0 < rotated_size(text) <= head_size(text):
        raise TigonError(
            f"The model's partial_rotary_factor rotates {rotated_size(text)} of a head's {head_size(text)} "
            "elements, but Tigon rotates only an even number of them."
        )
    _require("attention_dropout", text.attention_dropout or 0, [0])
    require_full_causal_attention(text)
    _require_head_size("head_dim", head_size(text))
    if family.is_hybrid:
        _require("linear_conv_kernel_dim", text.linear_conv_kernel_dim, [1, 2, 3, 4])
        _require_head_size("linear_key_head_dim", text.linear_key_head_dim)
        _require_head_size("linear_value_head_dim", text.linear_value_head_dim)
    if family.multimodal:
        _require("vision_config.hidden_act", config.vision_config.hidden_act, _VISION_ACTIVATIONS)
        _require_head_size("The vision tower's head size", head_size(config.vision_config))
    return family


def require_full_causal_attention(text: PreTrainedConfig) -> None:
    """transformers reads these settings at every call, to make its masks."""
    _require("is_causal", getattr(text, "is_causal", True), [True])
    if "sliding_attention" in (getattr(text, "layer_types", None) or ["sliding_attention"]):
        _require("sliding_window", getattr(text, "sliding_window", None), [None])


def head_size(config: PreTrainedConfig) -> int:
    heads = getattr(config, "num_heads", None) or config.num_attention_heads
    return int(getattr(config, "head_dim", None) or config.hidden_size // heads)


def rotated_size(text: Any) -> int:
    return int(head_size(text) * text.rope_parameters.get("partial_rotary_factor", 1))


def held_dtype(name: str, parameter: Tensor, dtype: torch.dtype, has_masters: bool) -> torch.dtype:
    """Qwen3.5 stores its decay rates in fp32 among bf16 weights. Rounding would move them by up to 2%."""
    is_exact = ".linear_attn." in name and parameter.dim() == 1 and parameter.dtype == torch.float32
    return torch.float32 if is_exact and has_masters else dtype


def deepstack_mergers(tower: Any) -> Sequence[Any]:
    return getattr(tower, "deepstack_merger_list", ())


def injected_layers(config: Any) -> int:
    """How many of the first text layers take features from within the tower. Qwen3.5 ignores its config's."""
    family = FAMILIES[config.model_type]
    taps = config.vision_config.deepstack_visual_indexes if family.multimodal and not family.is_hybrid else ()
    return int(min(len(taps), config.get_text_config().num_hidden_layers))


def _require(key: str, value: object, supported: Sequence[object]) -> None:
    if value not in supported:
        choices = " or ".join(map(str, supported))
        raise TigonError(f"The model's config has {key} = {value}, but Tigon computes only {choices}.")


def _require_head_size(name: str, size: int) -> None:
    if size % 8 or size > 256:
        raise TigonError(f"{name} is {size}, but Tigon needs a multiple of 8, up to 256.")
