"""Loads the compiled library."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch

from tigon.errors import TigonError, is_out_of_memory
from tigon.versions import require_supported

require_supported("torch")
_FAILED_IN_TORCH = "API call failed"  # all that torch's stable interface says; it logs the cause
_FAILURES = ("CUDA", _FAILED_IN_TORCH)
_PATH = Path(__file__).parent.parent / "libtigon.so"
if not _PATH.exists():
    raise TigonError(f"{_PATH} is missing. In a checkout, run `make setup`; otherwise install Tigon again.")
torch.ops.load_library(str(_PATH))


def _is_complaint(error: Exception) -> bool:
    if isinstance(error, ValueError):
        return True
    is_failure = is_out_of_memory(error) or any(words in str(error) for words in _FAILURES)
    return type(error) is RuntimeError and not is_failure and _complaints_lose_their_class()


@cache
def _complaints_lose_their_class() -> bool:
    """Newer releases of torch turn std::invalid_argument into RuntimeError, as they do a failure."""
    try:
        torch.ops.tigon.select_targets(torch.ones(1, dtype=torch.int64, device="cpu"), 1)
    except (ValueError, RuntimeError) as error:
        return not isinstance(error, ValueError)
    raise AssertionError("A label outside the vocabulary was accepted.")


_refusals: dict[torch.device, int] = {}


def _newly_refused(arguments: Sequence[object]) -> torch.device | None:
    """Their GPU, if its allocator has refused a request since an operator last failed there.

    Some torch functions that operators call allocate for themselves, as attention does. Reading the count
    before each call would be exact, but takes longer than most operators.
    """
    gpu = next((each.device for each in arguments if isinstance(each, torch.Tensor) and each.is_cuda), None)
    if gpu is None:
        return None
    before, _refusals[gpu] = _refusals.get(gpu, 0), torch.cuda.memory_stats(gpu).get("num_ooms", 0)
    return gpu if _refusals[gpu] > before else None


class _Kernels:
    """`torch.ops.tigon`, with the operators' complaints about their input raised as TigonError."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        operator = getattr(torch.ops.tigon, name).default

        def call(*arguments: object) -> Any:
            try:
                return operator(*arguments)
            except (ValueError, RuntimeError) as error:
                if (gpu := _newly_refused(arguments)) and _FAILED_IN_TORCH in str(error):
                    raise torch.OutOfMemoryError(f"tigon.{name}: {gpu} is out of memory") from error
                if not _is_complaint(error):
                    raise
                raise TigonError(str(error)) from None

        setattr(self, name, call)
        return call


kernels = _Kernels()

if not kernels.has_cuda() and torch.cuda.is_available():
    warnings.warn(
        "This Tigon was built without CUDA, so it cannot use this machine's GPU. "
        "Install it again with nvcc 12.8 or later on the PATH.",
        stacklevel=2,
    )


def have_layers_run() -> bool:
    """Whether any model of this process has gone through the kernels."""
    return any(name.startswith(("attend", "gated_attend")) for name in vars(kernels))


def kernel_path(device: torch.device) -> str:
    """Which kernels run on the device: cpu, hopper, library or portable."""
    return str(kernels.kernel_path(torch.empty(0, device=device)))


def compute_dtype(like: torch.Tensor) -> torch.dtype:
    """The dtype that products run in: autocast's if it is on, or else the tensor's."""
    kind = like.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else like.dtype
