"""The parts of a step, and their names in a profiler's trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum

from torch.profiler import record_function

PREFIX = "part: "

shown = False  # Marks cost microseconds each, so only a profile asks for them.


class Part(StrEnum):
    DATA = "data"
    VISION = "vision"
    ATTENTION = "attention"
    DELTA_RULE = "delta rule"
    MLP = "mlp"
    EXPERTS = "experts"
    LOSS = "loss"
    OPTIMIZER = "optimizer"
    OTHER = "other"
    TRANSFERS = "transfers"
    COMMUNICATION = "communication"
    IDLE = "idle"


MIXER_PARTS = {"self_attn": Part.ATTENTION, "linear_attn": Part.DELTA_RULE}


def feed_forward_part(mlp: object) -> Part:
    return Part.EXPERTS if hasattr(mlp, "experts") else Part.MLP


@contextmanager
def marked(part: Part) -> Iterator[None]:
    if shown:
        with record_function(PREFIX + part):
            yield
    else:
        yield
