"""The config values that the kernels can compute. Any other value is refused, never approximated."""

from collections.abc import Sequence
from typing import Any

from tigon.errors import TigonError
from tigon.models.spec import ModelSpec, head_size, rotated_size

SILU = ("silu", "swish")
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_VISION_ACTIVATIONS = ("gelu_pytorch_tanh", "gelu_new", "gelu")


def check_config(spec: ModelSpec, config: Any) -> None:
    """Raises unless the kernels compute exactly what this config describes."""
    text = config.get_text_config()
    only_silu = spec.has_experts or spec.has_linear_attention
    _require("hidden_act", text.hidden_act, SILU if only_silu else (*SILU, "gelu_pytorch_tanh"))
    _require("rope_type", text.rope_parameters["rope_type"], ROPE_TYPES)
    if not spec.has_gated_attention:
        _require("partial_rotary_factor", text.rope_parameters.get("partial_rotary_factor", 1), [1])
    elif rotated_size(text) % 2 or not 0 < rotated_size(text) <= head_size(text):
        raise TigonError(
            f"The model's partial_rotary_factor rotates {rotated_size(text)} of a head's {head_size(text)} "
            "elements, but Tigon rotates only an even number of them."
        )
    if spec.has_gated_attention:
        # transformers ignores these two keys, but vLLM reads them. Qwen3.6 and Qwen3.8 added the second.
        _require("attn_output_gate", getattr(text, "attn_output_gate", True), [True])
        _require("output_gate_type", getattr(text, "output_gate_type", None) or "silu", SILU)
    _require("attention_dropout", text.attention_dropout or 0, [0])
    require_full_causal_attention(text)
    _require_head_size("head_dim", head_size(text))
    if spec.has_linear_attention:
        _require("linear_conv_kernel_dim", text.linear_conv_kernel_dim, [1, 2, 3, 4])
        _require_head_size("linear_key_head_dim", text.linear_key_head_dim)
        _require_head_size("linear_value_head_dim", text.linear_value_head_dim)
    if (vision := spec.vision_config(config)) is not None:
        _require("vision_config.hidden_act", vision.hidden_act, _VISION_ACTIVATIONS)
        _require_head_size("The vision tower's head size", head_size(vision))


def require_full_causal_attention(text: Any) -> None:
    """Refuses bidirectional and sliding-window attention. transformers reads both settings at every call."""
    _require("is_causal", getattr(text, "is_causal", True), [True])
    if "sliding_attention" in (getattr(text, "layer_types", None) or ["sliding_attention"]):
        _require("sliding_window", getattr(text, "sliding_window", None), [None])


def _require(key: str, value: object, supported: Sequence[object]) -> None:
    if value not in supported:
        choices = " or ".join(map(str, supported))
        raise TigonError(f"The model's config has {key} = {value}, but Tigon computes only {choices}.")


def _require_head_size(name: str, size: int) -> None:
    if size % 8 or size > 256:
        raise TigonError(f"{name} is {size}, but Tigon needs a multiple of 8, up to 256.")
