"""A loss that can be checked for NaN without waiting for its backward pass.

After each backward pass, Trainer asks whether the loss is NaN or infinite. An ordinary tensor answers only
when the GPU has run all that is queued, so the GPU then idles through Trainer's walks over the modules, its
clipping and its optimizer's set-up. This loss is copied to the host before the backward pass is queued, and
answers from that copy. It follows only what Trainer does with a loss. Any other use makes it a plain tensor.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

_ARITHMETIC = (Tensor.add, Tensor.add_, Tensor.mul, Tensor.mul_, Tensor.div, Tensor.div_)
_CHECKS = (torch.isnan, torch.isinf)
_READS = (Tensor.__bool__, Tensor.detach, Tensor.dtype.__get__, *_CHECKS)  # type: ignore[attr-defined]


def with_early_copy(loss: Tensor) -> Tensor:
    """Starts to copy a scalar to the host, and returns the same tensor as an EarlyLoss."""
    if type(loss) not in (Tensor, EarlyLoss) or loss.dim():
        return loss
    value = loss.detach().to("cpu", non_blocking=True, copy=True)
    arrival = torch.cuda.current_stream(loss.device).record_event() if loss.is_cuda else None
    return _attach(loss, _HostCopy(value, arrival, loss._version))


@dataclass
class _HostCopy:
    """The value of a tensor, which its detached aliases share."""

    value: Tensor
    arrival: torch.cuda.Event | None
    version: int | None  # the tensor's, or None if it may have been changed without a new version

    def wait(self) -> Tensor:
        if self.arrival is not None:
            self.arrival.synchronize()
        return self.value


class EarlyLoss(Tensor):
    """A scalar with a copy on the host."""

    host_copy: _HostCopy

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not kwargs and len(types) == 1 and type(args[0]) is cls and not torch.is_inference_mode_enabled():
            with torch._C.DisableTorchFunctionSubclass():
                if func in _ARITHMETIC:
                    return _computed(func(*args), args[0])
                if func in _READS and args[0].host_copy.version == args[0]._version:
                    return _read(func, args[0])
        for each in tree_leaves((args, kwargs)):
            if type(each) is cls:
                # A collective, or a write through `data`, changes a tensor but not its version.
                vars(each).pop("host_copy").version = None
                each.__class__ = Tensor  # type: ignore[assignment]
        # An unusual container may hide one of these, and the call would come back here for ever.
        with torch._C.DisableTorchFunctionSubclass() if len(types) == 1 else nullcontext():
            return func(*args, **kwargs or {})


def _computed(result: Tensor, operand: EarlyLoss) -> Tensor:
    shared = operand.host_copy
    if with_early_copy(result) is operand and shared.version is not None:
        # The operation was in place, so the operand's aliases go on sharing its copy.
        vars(shared).update(vars(operand.host_copy))
        operand.host_copy = shared
    return result


def _read(func: Callable[..., Any], loss: EarlyLoss) -> Any:
    if func is Tensor.__bool__:
        return bool(loss.host_copy.wait())
    result = func(loss)
    if func in _CHECKS:
        return _attach(result, _HostCopy(func(loss.host_copy.wait()), None, result._version))
    return _attach(result, loss.host_copy) if func is Tensor.detach else result


def _attach(tensor: Tensor, copy: _HostCopy) -> Tensor:
    # `as_subclass` would make a view, and FSDP2 loses its hook on a view that is changed in place.
    tensor.__class__ = EarlyLoss
    vars(tensor)["host_copy"] = copy
    return tensor
