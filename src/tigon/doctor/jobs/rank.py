"""The job for one rank: it checks and times the collectives, and checks the reduced gradients."""

import importlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from tigon.doctor.jobs.kernels import open_device
from tigon.doctor.worker import Log
from tigon.runtime.timing import synchronize

_RUNS = 10
# The test pattern's period is prime, so that a misplaced block shows. Sums of its values are exact in fp32.
_PERIOD = 8191


def run(log: Log, gpu: int | None, rank: int, size: int, store: str, has_kernels: bool) -> None:
    own = _Rank(log, open_device(gpu), rank, size)
    log.require("joining", partial(own.join, store))
    log.require("all-reduce", own.all_reduce)
    log.require("all-to-all", own.all_to_all)
    log.require("imports", _import_packages, loads=True)
    if has_kernels:
        log.require("gradients", own.gradients)


def _import_packages() -> None:
    """Imports the packages that break if torchvision or torchaudio was built for another torch."""
    for name in ("transformers.models.qwen3.modeling_qwen3", "peft"):
        importlib.import_module(name)


@dataclass
class _Rank:
    log: Log
    device: torch.device
    rank: int
    size: int

    def join(self, store: str) -> None:
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        with self.log.waiting():  # The parent enforces the timeout, since it sees every rank.
            dist.init_process_group(backend, store, timedelta(days=1), world_size=self.size, rank=self.rank)
        self._run_collective(partial(dist.all_reduce, torch.zeros(1, device=self.device)))

    def all_reduce(self) -> dict[str, float]:
        pattern = self._pattern()
        values = pattern + self.rank
        self._run_collective(partial(dist.all_reduce, values))
        wrong = int((values != self.size * pattern + sum(range(self.size))).sum())
        speed = self._gb_s(partial(dist.all_reduce, values.zero_()), 2 * values.nbytes)
        return {"wrong": wrong, "gb_s": speed}

    def all_to_all(self) -> dict[str, float]:
        pattern = self._pattern().view(self.size, -1)
        sent, received = pattern + self.rank * _PERIOD, torch.full_like(pattern, -1)
        exchange = partial(dist.all_to_all_single, received, sent)
        self._run_collective(exchange)
        senders = torch.arange(self.size, device=self.device)[:, None]
        wrong = int((received != pattern[self.rank] + senders * _PERIOD).sum())
        return {"wrong": wrong, "gb_s": self._gb_s(exchange, sent.nbytes)}

    def gradients(self) -> dict[str, float]:
        """Compares the gradients of the whole batch, and the all-reduced sum of its slices, with fp64."""
        from tigon.doctor.jobs.tiny_model import TinyModel

        model = TinyModel(self.device, samples=2 * self.size)
        alone = model.gradients(slice(None))
        summed = model.gradients(slice(self.rank, None, self.size))
        self._run_collective(partial(dist.all_reduce, summed))
        first = summed.clone()
        self._run_collective(partial(dist.broadcast, first, 0))
        return {
            "alone": model.error(alone),
            "summed": model.error(summed),
            "same": torch.equal(first, summed),
        }

    def _pattern(self) -> Tensor:
        count = 2**26 if self.device.type == "cuda" else 2**19
        count -= count % (1024 * self.size)
        return (torch.arange(count, dtype=torch.int32, device=self.device) % _PERIOD).float()

    def _run_collective(self, collective: Callable[[], object], runs: int = 1) -> float:
        """Runs a collective `runs` times, and returns the seconds that one run takes."""
        synchronize(self.device)
        with self.log.waiting():
            start = time.perf_counter()
            for _ in range(runs):
                collective()
            synchronize(self.device)
            return (time.perf_counter() - start) / runs

    def _gb_s(self, collective: Callable[[], object], size: int) -> float:
        """Returns the rate at which each rank sends, which nccl-tests calls bus bandwidth."""
        self._run_collective(collective, runs=2)  # The warm-up also synchronises the ranks.
        return size * (self.size - 1) / self.size / self._run_collective(collective, _RUNS) / 1e9
