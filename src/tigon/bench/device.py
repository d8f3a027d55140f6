"""The device that a benchmark runs on."""

import torch

from tigon.bench.results import OURS
from tigon.errors import TigonError
from tigon.ops.library import kernel_path


def require_gpu() -> torch.device:
    """Returns the first GPU, or raises if there is none."""
    if not torch.cuda.is_available():
        raise TigonError(
            "`tigon bench` measures a CUDA GPU, and PyTorch sees none here. "
            "Run it on a machine with one, under a CUDA build of torch."
        )
    torch.cuda.init()  # The memory counters cannot be reset until CUDA is initialised.
    return torch.device("cuda", 0)


def kernel_path_of(system: str, device: torch.device) -> str | None:
    """Returns which of Tigon's kernels `system` runs on the device, or None for a peer.

    This creates a CUDA context, so a process that only waits for its workers must not call it.
    """
    return kernel_path(device) if system.startswith(OURS) else None
