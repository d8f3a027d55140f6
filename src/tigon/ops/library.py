"""Loads the compiled library."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tigon.errors import TigonError

_PATH = Path(__file__).parent.parent / "libtigon.so"
if not _PATH.exists():
    raise TigonError(f"{_PATH} is missing. In a checkout, run `make setup`; otherwise install Tigon again.")
torch.ops.load_library(str(_PATH))


class _Kernels:
    """`torch.ops.tigon`, with the operators' complaints about their input raised as TigonError."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        operator = getattr(torch.ops.tigon, name).default

        def call(*arguments: object) -> Any:
            try:
                return operator(*arguments)
            except ValueError as error:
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


def kernel_path(device: torch.device) -> str:
    """Which kernels run on the device: cpu, hopper or portable."""
    return str(kernels.kernel_path(torch.empty(0, device=device)))


def compute_dtype(like: torch.Tensor) -> torch.dtype:
    """The dtype that products run in: autocast's if it is on, or else the tensor's."""
    kind = like.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else like.dtype
