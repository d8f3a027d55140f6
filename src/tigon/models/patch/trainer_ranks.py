"""What a pass must do, or refuse, when another trainer runs the model in several ranks."""

from collections.abc import Iterable
from importlib.util import find_spec

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tigon.errors import TigonError
from tigon.models.patch.modules import has_zero_hooks

ALWAYS_RUNS = "_tigon_always_runs"  # on a tower that its trainer runs for text too, even in one rank
_LEAF = "_z3_leaf"  # DeepSpeed's mark on a module that ZeRO-3 gathers whole
_MARKS_OF_SHARDS = ("ds_id", "device_mesh", "_fsdp_flattened", "_is_flat_param")
_HOOK = "_tigon_leaf_hook"


def has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def must_run_tower(model: nn.Module) -> bool:
    """Even for a batch without media."""
    tower = getattr(getattr(model, "model", model), "visual", None)
    return tower is not None and (ALWAYS_RUNS in vars(tower) or _ranks_meet_in(tower))


def _ranks_meet_in(tower: nn.Module) -> bool:
    """Whether a rank that left out the tower would miss a collective, and hang the others."""
    return has_other_ranks() and any(
        (weight.requires_grad and torch.is_grad_enabled())
        or any(hasattr(weight, mark) for mark in _MARKS_OF_SHARDS)
        for weight in tower.parameters()
    )


def require_no_zero_hooks(blocks: Iterable[nn.Module]) -> None:
    if any(has_zero_hooks(block) and not getattr(block, _LEAF, False) for block in blocks):
        raise TigonError(
            "DeepSpeed ZeRO-3 has already set this model up to gather one projection at a time, but Tigon "
            "needs a whole layer. Accelerate it before deepspeed.initialize or accelerator.prepare."
        )


def gather_whole(block: nn.Module) -> None:
    """A fused block reads its parts' weights without calling them, which is when ZeRO-3 would gather each."""
    if _HOOK not in vars(block) and not getattr(block, _LEAF, False) and find_spec("deepspeed"):
        vars(block).update({_LEAF: True, _HOOK: block.register_forward_pre_hook(_with_input_gradient)})


def gather_as_before(block: nn.Module) -> None:
    if _HOOK in vars(block) and not has_zero_hooks(block):
        vars(block).pop(_HOOK).remove()
        delattr(block, _LEAF)


def _with_input_gradient(block: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
    """ZeRO-3 reduces a whole block's gradients when its input's is ready, or else before they exist."""
    if not (inputs and has_zero_hooks(block) and torch.is_grad_enabled()) or inputs[0].requires_grad:
        return None
    trains = any(weight.requires_grad for weight in block.parameters())
    return (inputs[0].detach().requires_grad_(trains), *inputs[1:])
