"""Times steps on the device's own clock, without ever making the host wait inside one."""

from collections.abc import Callable, Iterator

import torch

from tigon.data.batching.loader import LoadedStep
from tigon.profile.breakdown import Timed
from tigon.runtime.timing import Timestamp


def time_steps(
    steps: Iterator[LoadedStep], count: int, run: Callable[[LoadedStep], None], device: torch.device
) -> tuple[list[LoadedStep], list[Timed]]:
    """A GPU that still has work queued passes both ends of a wait for data at once, as it should."""
    taken, moments = [], []
    asked = Timestamp(device)
    for _ in range(count):
        taken.append(next(steps))
        began = Timestamp(device)
        run(taken[-1])
        moments.append((asked, began, asked := Timestamp(device)))
    return taken, [
        Timed(asked.seconds_until(began), began.seconds_until(ended), batches)
        for (_, batches), (asked, began, ended) in zip(taken, moments, strict=True)
    ]
