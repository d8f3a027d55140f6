"""One rank among this machine's: its collectives' results and speed, and its gradients."""

import importlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from tigon.doctor.jobs.device import open_device
from tigon.doctor.worker import Log
from tigon.runtime.timing import synchronize

_RUNS = 10
_PERIOD = 8191  # A prime, so that a block in the wrong place shows. Sums of such values are exact in fp32.


def run(log: Log, gpu: int | None, rank: int, size: int, store: str, has_kernels: bool) -> None:
    own = _Rank(log, open_device(gpu), rank, size)
    log.require("joining", partial(own.join, store))
    log.require("all-reduce", own.all_reduce)
    log.require("all-to-all", own.all_to_all)
    log.require("imports", _import_packages, loads=True)
    if has_kernels:
        log.require("gradients", own.gradients)


def _import_packages() -> None:
    """A torchvision or torchaudio built for another torch breaks these, whatever their versions."""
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
        with self.log.waiting():  # The parent keeps the time, since it sees every rank.
            dist.init_process_group(backend, store, timedelta(days=1), world_size=self.size, rank=self.rank)
        self._meet(partial(dist.all_reduce, torch.zeros(1, device=self.device)))

    def all_reduce(self) -> dict[str, float]:
        pattern = self._pattern()
        values = pattern + self.rank
        self._meet(partial(dist.all_reduce, values))
        wrong = int((values != self.size * pattern + sum(range(self.size))).sum())
        speed = self._gb_s(partial(dist.all_reduce, values.zero_()), 2 * values.nbytes)
        return {"wrong": wrong, "gb_s": speed}

    def all_to_all(self) -> dict[str, float]:
        pattern = self._pattern().view(self.size, -1)
        sent, received = pattern + self.rank * _PERIOD, torch.full_like(pattern, -1)
        exchange = partial(dist.all_to_all_single, received, sent)
        self._meet(exchange)
        senders = torch.arange(self.size, device=self.device)[:, None]
        wrong = int((received != pattern[self.rank] + senders * _PERIOD).sum())
        return {"wrong": wrong, "gb_s": self._gb_s(exchange, sent.nbytes)}

    def gradients(self) -> dict[str, float]:
        """The errors of the whole batch here and of the ranks' shares summed, and whether all got one sum."""
        from tigon.doctor.jobs.tiny_model import TinyModel

        model = TinyModel(self.device, samples=2 * self.size)
        alone = model.gradients(slice(None))
        summed = model.gradients(slice(self.rank, None, self.size))
        self._meet(partial(dist.all_reduce, summed))
        first = summed.clone()
        self._meet(partial(dist.broadcast, first, 0))
        return {
            "alone": model.error(alone),
            "summed": model.error(summed),
            "same": torch.equal(first, summed),
        }

    def _pattern(self) -> Tensor:
        count = 2**26 if self.device.type == "cuda" else 2**19
        count -= count % (1024 * self.size)
        return (torch.arange(count, dtype=torch.int32, device=self.device) % _PERIOD).float()

    def _meet(self, collective: Callable[[], object], runs: int = 1) -> float:
        """Returns the seconds that one run takes."""
        synchronize(self.device)
        with self.log.waiting():
            start = time.perf_counter()
            for _ in range(runs):
                collective()
            synchronize(self.device)
            return (time.perf_counter() - start) / runs

    def _gb_s(self, collective: Callable[[], object], size: int) -> float:
        """What each rank sends, which nccl-tests calls bus bandwidth."""
        self._meet(collective, runs=2)  # It also brings the ranks into step.
        return size * (self.size - 1) / self.size / self._meet(collective, _RUNS) / 1e9
