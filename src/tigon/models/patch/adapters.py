"""Reads PEFT's LoRA layers, so that their factors can join the fused GEMMs. It never imports PEFT."""

from typing import Any, NamedTuple

from torch import nn

from tigon import ops
from tigon.models.fp8 import fp8_of
from tigon.models.patch.modules import has_own_hooks, is_linear, is_patched, weight_of
from tigon.models.spec import EXPERT_WEIGHTS
from tigon.ops.segments import LORA_RANK_STEP


class AdaptedExperts(NamedTuple):
    """A module of routed experts, with the LoRA adapter of each of its two weights."""

    module: nn.Module
    adapters: tuple[ops.Adapter | None, ops.Adapter | None]


def is_lora(module: nn.Module) -> bool:
    """Whether this is one of PEFT's LoRA layers."""
    return type(module).__module__ == "peft.tuners.lora.layer" and hasattr(module, "base_layer")


def unwrapped(module: Any) -> Any:
    """The module inside any LoRA layers."""
    while is_lora(module):
        module = module.base_layer
    return module


def plain_name(name: str) -> str:
    """What a weight was called before PEFT wrapped its module."""
    return name.replace(".base_layer", "").replace(".original_module", "").replace(".token_adapter", "")


def active_copy(module: Any) -> Any:
    """The module that runs. PEFT trains a copy of each of its `modules_to_save`, and keeps the original."""
    if type(module).__name__ != "ModulesToSaveWrapper" or has_own_hooks(module):
        return module
    copies = (
        [] if module.disable_adapters else [n for n in module.active_adapters if n in module.modules_to_save]
    )
    return module.modules_to_save[copies[0]] if copies else module.original_module


def obstacle(layer: Any) -> str | None:
    """Why a LoRA layer must be called as it is, if it must."""
    if has_own_hooks(layer) or "forward" in vars(layer):
        return "it has a hook"
    if layer.merged and layer.disable_adapters:
        return "it has yet to unmerge its adapter"
    if not _is_plain_projection(layer) and not _adapts_experts(layer):
        return "it adapts neither a stock projection nor the routed experts"
    names = _active(layer)
    if len(names) > 1:
        return "several adapters are active"
    for name in names:
        if name in getattr(layer, "lora_variant", ()) or layer.use_dora.get(name):
            return "it is a variant of LoRA, such as DoRA"
        if not all(
            is_linear(factor[name]) and factor[name].bias is None for factor in (layer.lora_A, layer.lora_B)
        ):
            return "its factors have a bias, a hook or sharding of their own"
        if type(layer.lora_dropout[name]) not in (nn.Dropout, nn.Identity):
            return "its dropout is not torch's"
    return None


def segment_of(module: Any) -> ops.Segment | None:
    """What a projection computes, if that can be done without calling it."""
    module = active_copy(module)
    if is_linear(module):
        return ops.Segment(weight_of(module), module.bias, None, fp8_of(module))
    if not is_lora(module) or obstacle(module):
        return None
    base = module.base_layer
    return ops.Segment(weight_of(base), base.bias, _adapter(module), fp8_of(base))


def saved_lora_ranks(module: Any) -> int:
    """The width of the low-rank activations that this module saves for the backward pass, if any."""
    if not is_lora(module) or not _is_plain_projection(module) or fp8_of(module.base_layer):
        return 0
    return sum(module.r[name] + -module.r[name] % LORA_RANK_STEP for name in _active(module))


def experts_of(module: Any) -> AdaptedExperts | None:
    """Like `segment_of`, for routed experts. PEFT wraps them once for each adapted weight."""
    adapters = {}
    while is_lora(module):
        if obstacle(module) or module.parameter_name in adapters:
            return None
        adapters[module.parameter_name] = _adapter(module)
        module = module.base_layer
    gate_up, down = map(adapters.get, EXPERT_WEIGHTS)
    return AdaptedExperts(module, (gate_up, down)) if is_patched(module) else None


def _is_plain_projection(layer: Any) -> bool:
    return type(layer).__name__ == "Linear" and is_linear(layer.base_layer)


def _adapts_experts(layer: Any) -> bool:
    # Older releases of PEFT hold the factors of the transposed weight, and lack this mark.
    is_known_layout = getattr(layer, "_did_swap_in_out_features", False)
    return is_known_layout and layer.parameter_name in EXPERT_WEIGHTS and is_patched(unwrapped(layer))


def _active(layer: Any) -> list[str]:
    if layer.merged or layer.disable_adapters:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A]


def _adapter(layer: Any) -> ops.Adapter | None:
    for name in _active(layer):
        dropout = layer.lora_dropout[name]
        rate = getattr(dropout, "p", 0.0) if dropout.training else 0.0
        return ops.Adapter(
            weight_of(layer.lora_A[name]), weight_of(layer.lora_B[name]), layer.scaling[name], rate
        )
    return None
