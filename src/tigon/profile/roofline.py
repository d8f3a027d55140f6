"""The roofline: the least time that each part of a step could take on a device."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

import torch

from tigon.metrics.flops import BatchCounts, FlopCounter
from tigon.models.trace_ranges import Part
from tigon.optim.state_size import state_size
from tigon.runtime.gpus import Gpu, recognize
from tigon.runtime.timing import synchronize

# These are the side of a square GEMM and the bytes of a copy, large enough to fill the device and to overflow
# its caches.
_TRIALS = {"cuda": (4096, 2**28), "cpu": (512, 2**26)}
_TRIAL_SECONDS = 0.1
_MIN_TRIALS = 3


@dataclass(frozen=True)
class Rates:
    """The FLOP/s and the memory bandwidth that a device sustains, and where those figures come from."""

    flops: float
    bytes_per_second: float
    source: str

    @classmethod
    def listed(cls, gpu: Gpu) -> Self:
        """Returns the rates that a GPU of gpus.toml sustains."""
        return cls(
            gpu.sustained_flops, gpu.sustained_bytes_per_second, f"from the table of GPUs, as {gpu.name}"
        )

    @classmethod
    def of(cls, device: torch.device, dtype: torch.dtype) -> Self:
        """Returns the device's listed rates, or else times a GEMM and a copy on it."""
        gpu = recognize(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
        if gpu and dtype != torch.float32:
            return cls.listed(gpu)
        side, size = _TRIALS[device.type]
        # A generator of its own leaves the trainer's random numbers as they were.
        matrix = torch.randn(side, side, generator=torch.Generator().manual_seed(0)).to(device, dtype)
        gemm = _best_seconds(lambda: matrix @ matrix.T, device)
        original, target = torch.zeros(2, size, dtype=torch.uint8, device=device)
        copy = _best_seconds(lambda: target.copy_(original), device)
        source = f"measured here, in {str(dtype).removeprefix('torch.')}"
        return cls(2 * side**3 / gemm, 2 * size / copy, source)


def _best_seconds(work: Callable[[], object], device: torch.device) -> float:
    # Repeats hide the cost of the launch and the synchronisation.
    repeats = 8 if device.type == "cuda" else 1
    times: list[float] = []
    while len(times) < _MIN_TRIALS or sum(times[1:]) < _TRIAL_SECONDS:
        synchronize(device)
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times) / repeats


@dataclass(frozen=True)
class Roofline:
    """The limits of one rank, which does its `share` of each micro-batch and updates `trained` parameters."""

    rates: Rates
    count_flops: FlopCounter | None
    trained: int
    master_weights: bool
    share: float = 1.0

    def seconds(self, batches: Iterable[BatchCounts]) -> dict[Part, float]:
        """Returns each part's necessary FLOPs, or the optimizer's bytes, divided by the device's rate."""
        traffic = state_size(torch.bfloat16, self.master_weights).update_traffic
        seconds = defaultdict(float, {Part.OPTIMIZER: self.trained * traffic / self.rates.bytes_per_second})
        for batch in batches:
            for part, flops in self.count_flops.by_part(batch).items() if self.count_flops else ():
                seconds[part] += self.share * flops / self.rates.flops
        return dict(seconds)
