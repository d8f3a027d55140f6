"""Which samples each optimizer step trains on: the same ones as under transformers' Trainer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import torch

Position = dict[str, int]


@dataclass(frozen=True)
class PlannedStep:
    number: int  # From 1.
    epoch: float  # Epochs done once this step is.
    micro_batches: list[list[int]]  # Indices into the dataset.

    @property
    def position(self) -> Position:
        """From which a feed goes on with the next step."""
        return {"step": self.number}


@dataclass(frozen=True)
class SampleOrder:
    """Endless epochs. No sample is dropped, so an epoch's last step and micro-batch may be short.

    An epoch's order depends on the seed and the epoch's number alone, never on earlier draws.
    """

    samples: int
    micro_batch_size: int
    accumulation_steps: int
    seed: int | None  # None keeps the files' order.

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.samples / (self.micro_batch_size * self.accumulation_steps))

    def __iter__(self) -> Iterator[PlannedStep]:
        numbers = count(1)
        for epoch in count():
            micro_batches = torch.split(self._permutation(epoch), self.micro_batch_size)
            for first in range(0, len(micro_batches), self.accumulation_steps):
                window = [batch.tolist() for batch in micro_batches[first : first + self.accumulation_steps]]
                yield PlannedStep(next(numbers), epoch + (first + len(window)) / len(micro_batches), window)

    def _permutation(self, epoch: int) -> torch.Tensor:
        if self.seed is None:
            return torch.arange(self.samples)
        return torch.randperm(self.samples, generator=torch.Generator().manual_seed(self.seed + epoch))
