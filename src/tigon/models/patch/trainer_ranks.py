"""What a pass must do, or refuse, when another trainer runs the model in several ranks."""

from collections.abc import Iterable
from importlib.util import find_spec

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tigon.errors import TigonError
from tigon.models.patch.modules import has_zero_hooks
from tigon.models.spec import ModelSpec

ALWAYS_RUNS = "_tigon_always_runs"  # marks a tower that its trainer runs for text too, even on one rank
_LEAF = "_z3_leaf"  # DeepSpeed's mark on a module that ZeRO-3 gathers whole
_MARKS_OF_SHARDS = ("ds_id", "device_mesh", "_fsdp_flattened", "_is_flat_param")
_HOOK = "_tigon_leaf_hook"


def has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def must_run_tower(module: nn.Module, spec: ModelSpec) -> bool:
    """Whether this level of a model has to run the vision tower even for a batch without media."""
    tower = getattr(getattr(module, spec.backbone, module), spec.tower.name, None) if spec.tower else None
    return tower is not None and (ALWAYS_RUNS in vars(tower) or _has_collectives(tower))


def _has_collectives(tower: nn.Module) -> bool:
    """Whether a rank that left out the tower would miss a collective, and hang the others."""
    return has_other_ranks() and any(
        (weight.requires_grad and torch.is_grad_enabled())
        or any(hasattr(weight, mark) for mark in _MARKS_OF_SHARDS)
        for weight in tower.parameters()
    )


def require_no_zero_hooks(blocks: Iterable[nn.Module]) -> None:
    """Refuses blocks that ZeRO-3 has already set up to gather projection by projection."""
    if any(has_zero_hooks(block) and not getattr(block, _LEAF, False) for block in blocks):
        raise TigonError(
            "DeepSpeed ZeRO-3 has already set this model up to gather one projection at a time, but Tigon "
            "needs a whole layer. Accelerate it before deepspeed.initialize or accelerator.prepare."
        )


def mark_zero3_leaf(block: nn.Module) -> None:
    """Makes ZeRO-3 gather the block as a whole.

    ZeRO-3 gathers a module's weights when it is called, and a fused block never calls its submodules.
    """
    if _HOOK not in vars(block) and not getattr(block, _LEAF, False) and find_spec("deepspeed"):
        vars(block).update({_LEAF: True, _HOOK: block.register_forward_pre_hook(_with_input_gradient)})


def unmark_zero3_leaf(block: nn.Module) -> None:
    if _HOOK in vars(block) and not has_zero_hooks(block):
        vars(block).pop(_HOOK).remove()
        delattr(block, _LEAF)


def _with_input_gradient(block: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
    """ZeRO-3 reduces a leaf's gradients once its input has one, and too early if the input needs none."""
    if not (inputs and has_zero_hooks(block) and torch.is_grad_enabled()) or inputs[0].requires_grad:
        return None
    trains = any(weight.requires_grad for weight in block.parameters())
    return (inputs[0].detach().requires_grad_(trains), *inputs[1:])
