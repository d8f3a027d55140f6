"""The endless stream of a run's steps."""

from collections.abc import Generator
from dataclasses import dataclass
from itertools import islice

from transformers import PreTrainedConfig

from tigon.data.dataset import ChatDataset
from tigon.data.loader import LoadedStep, load_steps
from tigon.data.order import Position, SampleOrder


@dataclass(frozen=True)
class Feed:
    dataset: ChatDataset
    order: SampleOrder
    model_config: PreTrainedConfig
    pin: bool
    decoders: int

    @property
    def steps_per_epoch(self) -> int:
        return self.order.steps_per_epoch

    @property
    def identity(self) -> dict[str, object]:
        """What must not change if a position is to mean the same."""
        return dict(vars(self.order))

    def steps(self, count: int, after: Position | None = None) -> Generator[LoadedStep, None, None]:
        done = after["step"] if after else 0
        planned = islice(self.order, done, done + count)
        return load_steps(
            planned, self.dataset.__getitem__, self.model_config, pin=self.pin, decoders=self.decoders
        )
