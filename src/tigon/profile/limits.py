"""The least time that each part of a step could take on this device."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

import torch

from tigon.bench.limit import OPTIMIZER_BYTES_PER_PARAMETER
from tigon.metrics.flops import BatchCounts, FlopCounter
from tigon.models.trace_ranges import Part
from tigon.runtime.gpus import recognize
from tigon.runtime.timing import synchronize

# The side of a product, and the bytes of a copy: enough to fill the device, and to overflow its caches.
_TRIALS = {"cuda": (4096, 2**28), "cpu": (512, 2**26)}
_TRIAL_SECONDS = 0.1
_FEWEST_TRIALS = 3


@dataclass(frozen=True)
class Rates:
    flops: float
    bytes_per_second: float
    source: str

    @classmethod
    def of(cls, device: torch.device, dtype: torch.dtype) -> Self:
        gpu = recognize(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
        if gpu and dtype != torch.float32:
            source = f"from the table of GPUs, as {gpu.name}"
            return cls(gpu.sustained_flops, gpu.sustained_bytes_per_second, source)
        side, size = _TRIALS[device.type]
        # A generator of its own leaves the trainer's random numbers as they were.
        matrix = torch.randn(side, side, generator=torch.Generator().manual_seed(0)).to(device, dtype)
        product = _best_seconds(lambda: matrix @ matrix.T, device)
        origin, target = torch.zeros(2, size, dtype=torch.uint8, device=device)
        copy = _best_seconds(lambda: target.copy_(origin), device)
        source = f"measured here, in {str(dtype).removeprefix('torch.')}"
        return cls(2 * side**3 / product, 2 * size / copy, source)


def _best_seconds(work: Callable[[], object], device: torch.device) -> float:
    repeats = 8 if device.type == "cuda" else 1  # They hide the launch and the wait.
    times: list[float] = []
    while len(times) < _FEWEST_TRIALS or sum(times[1:]) < _TRIAL_SECONDS:
        synchronize(device)
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times) / repeats


@dataclass(frozen=True)
class Limits:
    """For one rank, which does its `share` of each micro-batch and updates `trained` parameters."""

    rates: Rates
    count_flops: FlopCounter | None
    trained: int
    has_wide_state: bool
    share: float = 1.0

    def seconds(self, batches: Iterable[BatchCounts]) -> dict[Part, float]:
        each = OPTIMIZER_BYTES_PER_PARAMETER["bf16" if self.has_wide_state else "pure_bf16"]
        seconds = defaultdict(float, {Part.OPTIMIZER: self.trained * each / self.rates.bytes_per_second})
        for batch in batches:
            for part, flops in self.count_flops.by_part(batch).items() if self.count_flops else ():
                seconds[part] += self.share * flops / self.rates.flops
        return dict(seconds)
