"""Loads the compiled library."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch

from tigon.errors import TigonError, is_out_of_memory
from tigon.ops.first_run import PRECISIONS, require_checked
from tigon.versions import require_supported

require_supported("torch")
_FAILED_IN_TORCH = "API call failed"  # torch's stable ABI raises only this text, and logs the cause.
_FAILURES = ("CUDA", _FAILED_IN_TORCH)
_PATH = Path(__file__).parent.parent / "libtigon.so"
if not _PATH.exists():
    raise TigonError(f"{_PATH} is missing. In a checkout, run `make setup`; otherwise install Tigon again.")
torch.ops.load_library(str(_PATH))


def _is_input_error(error: Exception) -> bool:
    if isinstance(error, ValueError):
        return True
    is_failure = is_out_of_memory(error) or any(words in str(error) for words in _FAILURES)
    return type(error) is RuntimeError and not is_failure and _input_errors_are_runtime_errors()


@cache
def _input_errors_are_runtime_errors() -> bool:
    """Detects newer releases of torch, which turn std::invalid_argument into RuntimeError, like a failure."""
    try:
        torch.ops.tigon.select_targets(torch.ones(1, dtype=torch.int64, device="cpu"), 1)
    except (ValueError, RuntimeError) as error:
        return not isinstance(error, ValueError)
    raise AssertionError("A label outside the vocabulary was accepted.")


def _gpu_among(arguments: Sequence[object]) -> torch.device | None:
    return next((each.device for each in arguments if isinstance(each, torch.Tensor) and each.is_cuda), None)


def _precision_of(operator: str, arguments: Sequence[object]) -> str:
    """Returns the FP8 recipe that a call computes in, or else "bf16"."""
    if operator == "fp8_kernels":  # It only reads the kernel table, and runs in bf16 ask it too.
        return "bf16"
    return next((each for each in arguments if isinstance(each, str) and each in PRECISIONS), "bf16")


_oom_counts: dict[torch.device, int] = {}


def _gpu_with_new_oom(arguments: Sequence[object]) -> torch.device | None:
    """Returns the arguments' GPU, if its allocator has run out of memory since an operator last failed there.

    Some torch functions that operators call allocate for themselves, as attention does. Reading the count
    before each call would be exact, but takes longer than most operators.
    """
    if (gpu := _gpu_among(arguments)) is None:
        return None
    before, _oom_counts[gpu] = _oom_counts.get(gpu, 0), torch.cuda.memory_stats(gpu).get("num_ooms", 0)
    return gpu if _oom_counts[gpu] > before else None


def require_checked_for(weight: torch.Tensor, precision: str) -> None:
    """Raises TigonError if the weight is on a GPU where the kernels of this precision fail their checks."""
    if gpu := _gpu_among([weight]):
        require_checked(gpu, _PATH, precision)


class _Kernels:
    """Wraps `torch.ops.tigon`, so that an operator's errors about its input are raised as TigonError."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        operator = getattr(torch.ops.tigon, name).default
        is_unchecked = True

        def call(*arguments: object) -> Any:
            nonlocal is_unchecked
            if is_unchecked and (gpu := _gpu_among(arguments)):
                require_checked(gpu, _PATH, _precision_of(name, arguments))
                is_unchecked = False
            try:
                return operator(*arguments)
            except (ValueError, RuntimeError) as error:
                if (gpu := _gpu_with_new_oom(arguments)) and _FAILED_IN_TORCH in str(error):
                    raise torch.OutOfMemoryError(f"tigon.{name}: {gpu} is out of memory") from error
                if not _is_input_error(error):
                    raise
                raise TigonError(str(error)) from None

        setattr(self, name, call)
        return call


kernels = _Kernels()

if not kernels.has_cuda() and torch.cuda.is_available():
    warnings.warn(
        "This Tigon was built without CUDA, so it cannot use this machine's GPU. "
        "Install it again with TIGON_CUDA=ON.",
        stacklevel=2,
    )


def have_layers_run() -> bool:
    """Returns whether any model in this process has run a layer through the kernels."""
    return "layer_forward" in vars(kernels)


def kernel_path(device: torch.device) -> str:
    """Returns the kernel path that the device takes: cpu, hopper, library or portable."""
    return str(kernels.kernel_path(torch.empty(0, device=device)))


def compute_dtype(like: torch.Tensor) -> torch.dtype:
    """Returns the dtype that GEMMs run in: autocast's if it is enabled, or else the tensor's."""
    kind = like.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else like.dtype
