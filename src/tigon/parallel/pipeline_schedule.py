"""The order of a pipeline rank's passes and messages under 1F1B, interleaved if it has several stages.

NCCL runs the messages between two ranks in order, and each holds SMs until its other end arrives. A receive
that is posted early therefore holds up the sends behind it. So the passes are laid out on an ideal timeline,
and both ends post each message at the time when it is ready there. Since all ranks follow that one order,
they cannot deadlock, however long the passes really take.
"""

from collections.abc import Iterator, Mapping
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

_FORWARD_TIME, _BACKWARD_TIME = 1, 2


class Pass(NamedTuple):
    """A stage's forward or backward pass over one micro-batch. Stage s runs on rank s % ranks."""

    stage: int
    micro_batch: int
    is_backward: bool = False

    @property
    def source(self) -> "Pass":
        """The pass whose message this one takes. Its stage does not exist at the pipeline's ends."""
        return self._replace(stage=self.stage + (1 if self.is_backward else -1))

    @property
    def destination(self) -> "Pass":
        """The pass that takes this one's message."""
        return self._replace(stage=self.stage - (1 if self.is_backward else -1))

    @property
    def duration(self) -> int:
        return _BACKWARD_TIME if self.is_backward else _FORWARD_TIME


class Action(IntEnum):
    RECEIVE = 0  # Post the receive of the pass's input.
    SEND = 1  # Send the pass's result.
    RUN = 2


@lru_cache(maxsize=16)
def schedule(
    rank: int, ranks: int, stages_per_rank: int, micro_batches: int, trains: bool
) -> list[tuple[Action, Pass]]:
    """What one rank does in a step. Unless it `trains`, there are only forward passes."""
    orders = [_passes(each, ranks, stages_per_rank, micro_batches, trains) for each in range(ranks)]
    ends = _end_times(orders)
    own = orders[rank]
    messages = [(ends[each], each, Action.SEND, each) for each in own if each.destination in ends]
    messages += [
        (ends[each.source], each.source, Action.RECEIVE, each) for each in own if each.source in ends
    ]
    messages.sort(reverse=True)

    actions = []
    for each in own:
        # A message that becomes ready during a pass is posted before it, since the sender would wait.
        while messages and messages[-1][0] < ends[each]:
            actions.append(messages.pop()[2:])
        actions.append((Action.RUN, each))
    return actions + [message[2:] for message in reversed(messages)]


def _passes(rank: int, ranks: int, stages_per_rank: int, micro_batches: int, trains: bool) -> list[Pass]:
    """A rank's passes in order: some forward ones, then one of each in turn, then the last backward ones."""
    stages = range(rank, ranks * stages_per_rank, ranks)

    def through(stages: range, is_backward: bool) -> Iterator[Pass]:
        """Micro-batches go in groups of `ranks`, and a group passes all stages before the next begins."""
        for first in range(0, micro_batches, ranks):
            for stage in stages:
                yield from (Pass(stage, index, is_backward) for index in range(first, first + ranks))

    order = forward = list(through(stages, False))
    if trains:
        backward, later_ranks = list(through(stages[::-1], True)), ranks - 1 - rank
        warm_up = later_ranks if stages_per_rank == 1 else 2 * later_ranks + (stages_per_rank - 1) * ranks
        steady = [each for pair in zip(forward[warm_up:], backward, strict=False) for each in pair]
        order = [*forward[:warm_up], *steady, *backward[len(steady) // 2 :]]
    return [each for each in order if each.micro_batch < micro_batches]  # The last group may be short.


def _end_times(orders: list[list[Pass]]) -> Mapping[Pass, int]:
    """When each pass ends, if messages take no time."""
    passes = {each for order in orders for each in order}
    ends: dict[Pass, int] = {}
    clocks, left = [0] * len(orders), [order[::-1] for order in orders]
    while len(ends) < len(passes):
        for rank, order in enumerate(left):
            while order and (order[-1].source in ends or order[-1].source not in passes):
                each = order.pop()
                clocks[rank] = ends[each] = max(clocks[rank], ends.get(each.source, 0)) + each.duration
    return ends
