"""Times steps on the device's own clock, without ever making the host wait inside one."""

from collections.abc import Callable, Iterator

import torch

from tigon.data.batching.loader import LoadedStep
from tigon.profile.breakdown import TimedStep
from tigon.runtime.timing import Timestamp


def time_steps(
    steps: Iterator[LoadedStep], count: int, run: Callable[[LoadedStep], None], device: torch.device
) -> tuple[list[LoadedStep], list[TimedStep]]:
    """Runs `count` steps, and returns them with their times.

    A GPU that still has work queued passes both timestamps of a wait for data at once, so a wait counts only
    when the GPU is starved.
    """
    taken, timestamps = [], []
    requested = Timestamp(device)
    for _ in range(count):
        taken.append(next(steps))
        began = Timestamp(device)
        run(taken[-1])
        timestamps.append((requested, began, requested := Timestamp(device)))
    return taken, [
        TimedStep(requested.seconds_until(began), began.seconds_until(ended), batches)
        for (_, batches), (requested, began, ended) in zip(taken, timestamps, strict=True)
    ]
