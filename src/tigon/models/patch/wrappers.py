"""The wrappers that torch and the accelerate package put around a model or its blocks."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import nn

from tigon.models.patch.modules import has_own_hooks, has_stock_forward, is_patched

_CONVERTS_OUTPUTS = "accelerate.utils.operations"
_WRAPPED_ATTRIBUTES = {
    "CheckpointWrapper": "_checkpoint_wrapped_module",
    "OffloadWrapper": "_checkpoint_wrapped_module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "OptimizedModule": "_orig_mod",
}


def has_checkpointed_parts(layer: nn.Module) -> bool:
    """Whether the layer's submodules are checkpointed one by one, as older releases of accelerate do.

    Tigon never calls those wrappers, so it recomputes the whole layer instead.
    """
    return any(map(_is_checkpoint, layer._modules.values()))


def without_checkpoint(norm: Any) -> Any:
    """The norm inside a checkpoint wrapper. A fused norm saves only its input, so it needs no wrapper."""
    return norm._checkpoint_wrapped_module if _is_checkpoint(norm) and not has_own_hooks(norm) else norm


def unwrapped_block(module: Any) -> Any:
    """The module inside torch's wrappers for checkpointing, FSDP and compilation."""
    while type(module).__name__ in _WRAPPED_ATTRIBUTES:
        module = getattr(module, _WRAPPED_ATTRIBUTES[type(module).__name__])
    return module


def _is_checkpoint(module: nn.Module | None) -> bool:
    return type(module).__name__ == "CheckpointWrapper"


@contextmanager
def beneath_mixed_precision(model: Any) -> Iterator[None]:
    """Puts a patch made in this context inside the model's mixed-precision wrapper.

    A model that Trainer has evaluated already has such a wrapper.
    """
    if has_stock_forward(model) or (autocast := _autocast_around(model)) is None:
        yield
        return
    from accelerate.utils import convert_outputs_to_fp32

    wrapped, model.forward = model.forward, model._original_forward
    try:
        yield
    finally:
        if is_patched(model):
            model._original_forward = model.forward
            wrapped = MethodType(convert_outputs_to_fp32(autocast(model.forward.__func__)), model)
        model.forward = wrapped


def _autocast_around(model: Any) -> torch.autocast | None:
    """The autocast around the forward pass, if mixed precision is its only wrapper, and otherwise None."""
    original = getattr(vars(model).get("_original_forward"), "__func__", None)
    if original is None or getattr(model.forward, "__globals__", {}).get("__name__") != _CONVERTS_OUTPUTS:
        return None
    inner = model.forward.__wrapped__.model_forward
    held = inspect.getclosurevars(inner).nonlocals.values() if inspect.isfunction(inner) else ()
    if not any(each is original for each in held):
        return None
    return next((each for each in held if isinstance(each, torch.autocast)), None)
