"""The parts of a step, and their names in a profiler's trace."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import Any

from torch import nn
from torch.profiler import record_function

from tigon.models.patch.adapters import unwrapped

PREFIX = "part: "

shown = False  # Marks cost microseconds each, so only a profile asks for them.


class Part(StrEnum):
    """A part of a step, to which the profiler attributes time."""

    DATA = "data"
    VISION = "vision"
    ATTENTION = "attention"
    DELTA_RULE = "delta rule"
    MLP = "mlp"
    EXPERTS = "experts"
    LOSS = "loss"
    OPTIMIZER = "optimizer"
    OTHER = "other"
    TRANSFERS = "transfers"
    COMMUNICATION = "communication"
    IDLE = "idle"


@contextmanager
def marked(part: Part) -> Iterator[None]:
    """Opens the part's range in the trace, if a profile is being recorded."""
    if shown:
        with record_function(PREFIX + part):
            yield
    else:
        yield


def parts_of(model: Any) -> dict[nn.Module, Part]:
    """The part that each module's time belongs to. The innermost module counts.

    The profiler also takes models of unsupported families, so this follows transformers' naming
    conventions instead of a spec.
    """
    parts = {getattr(model, "base_model", model): Part.OTHER}
    if (head := getattr(model, "lm_head", None)) is not None:
        parts[head] = Part.LOSS
    for name, module in model.named_modules():
        if re.search(r"(^|\.)(visual|vision_tower|vision_model)\b", name):
            if name.endswith(("visual", "vision_tower", "vision_model")) or name.rpartition(".")[2].isdigit():
                parts[module] = Part.VISION
        elif "mlp" in (children := dict(module.named_children())):
            parts[module] = Part.OTHER
            is_linear = "linear_attn" in children and "self_attn" not in children
            mixer = Part.DELTA_RULE if is_linear else Part.ATTENTION
            feed_forward = Part.EXPERTS if hasattr(module.mlp, "experts") else Part.MLP
            halves = {
                mixer: ("self_attn", "linear_attn", "attn", "input_layernorm"),
                feed_forward: ("mlp", "post_attention_layernorm"),
            }
            parts |= {children[n]: part for part, names in halves.items() for n in names if n in children}
    return parts


def expert_layers(model: Any) -> dict[nn.Module, int]:
    """Each module of routed experts, with the index of its layer, by the conventions of `parts_of`."""
    return {
        unwrapped(module): int(found[1])
        for name, module in model.named_modules()
        if (found := re.search(r"\.(\d+)\.(?:\w+\.)?mlp\.experts$", name))
        and hasattr(unwrapped(module), "num_experts")
    }
