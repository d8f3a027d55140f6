"""The model families, as data."""

from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedConfig

from tigon.errors import TigonError
from tigon.ops.linear import Activation

GATED_ACTIVATIONS: dict[str, Activation] = {"silu": "swiglu", "swish": "swiglu", "gelu_pytorch_tanh": "geglu"}
PLAIN_ACTIVATIONS: dict[str, Activation] = {
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu": "gelu_erf",
}
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Family:
    model_type: str
    head_class: str  # the model that `accelerate` takes
    multimodal: bool = False
    has_experts: bool = False
    qk_norm: bool = True

    @property
    def text_stack(self) -> str:
        return "model.language_model" if self.multimodal else "model"


FAMILIES = {
    family.model_type: family
    for family in (
        Family("qwen3_vl", "Qwen3VLForConditionalGeneration", multimodal=True),
        Family("qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration", multimodal=True, has_experts=True),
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
    gated = [name for name, kind in GATED_ACTIVATIONS.items() if kind == "swiglu" or not family.has_experts]
    _require("hidden_act", text.hidden_act, gated)
    _require("rope_type", text.rope_parameters["rope_type"], ROPE_TYPES)
    _require("partial_rotary_factor", text.rope_parameters.get("partial_rotary_factor", 1), [1])
    _require("is_causal", getattr(text, "is_causal", True), [True])
    _require("attention_dropout", text.attention_dropout or 0, [0])
    if "sliding_attention" in (getattr(text, "layer_types", None) or ["sliding_attention"]):
        _require("sliding_window", getattr(text, "sliding_window", None), [None])
    _require_head_size("head_dim", head_size(text))
    if family.multimodal:
        _require("vision_config.hidden_act", config.vision_config.hidden_act, list(PLAIN_ACTIVATIONS))
        _require_head_size("The vision tower's head size", head_size(config.vision_config))
    return family


def head_size(config: PreTrainedConfig) -> int:
    heads = getattr(config, "num_heads", None) or config.num_attention_heads
    return int(getattr(config, "head_dim", None) or config.hidden_size // heads)


def _require(key: str, value: object, supported: Sequence[object]) -> None:
    if value not in supported:
        choices = " or ".join(map(str, supported))
        raise TigonError(f"The model's config has {key} = {value}, but Tigon computes only {choices}.")


def _require_head_size(name: str, size: int) -> None:
    if size % 8 or size > 256:
        raise TigonError(f"{name} is {size}, but Tigon needs a multiple of 8, up to 256.")
