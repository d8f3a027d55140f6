"""Holds SMs during a step, as a collective that overlapped all of it would."""

from collections.abc import Callable
from typing import TypeVar

import torch

from tigon.ops.library import kernels

T = TypeVar("T")
# A step that waits for the whole device would otherwise never end.
_MAX_SECONDS = 20.0


def with_held_sms(step: Callable[[], T], count: int, device: torch.device) -> Callable[[], T]:
    """Returns a function that runs `step` while another kernel holds `count` SMs.

    The step must be warmed up, because loading a kernel waits for all that are running.
    """
    if not count:
        return step
    stream = torch.cuda.Stream(device, priority=-1)

    def run() -> T:
        release = torch.zeros(1, dtype=torch.int32, device=device)
        release.record_stream(stream)
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            kernels.hold_multiprocessors(release, count, _MAX_SECONDS)
        try:
            return step()
        finally:
            release.fill_(1)

    return run
