"""The pipeline's schedule, replayed under NCCL's rules."""

import random
from collections import deque

import pytest

from tigon.ops.library import kernels
from tigon.parallel.pipeline import SENDS_IN_FLIGHT
from tigon.parallel.pipeline_schedule import Action, schedule

SHAPES = [(2, 1, 5), (4, 1, 8), (4, 1, 2), (2, 8, 8), (2, 2, 4), (4, 2, 8), (4, 4, 16), (8, 2, 16), (3, 3, 9)]
SHORT_LAST_GROUPS = [(2, 2, 1), (2, 3, 5), (4, 2, 3), (4, 3, 9), (4, 2, 10), (8, 2, 21)]


def step_time(ranks, stages, count, trains=True, duration=lambda each: each.duration, message_time=0.01):
    """When the last pass ends, in the strictest case: all of a rank's messages share one stream.

    A message starts once both ends have reached it on that stream, and have run the passes before it.
    """
    left = [deque(schedule(rank, ranks, stages, count, trains)) for rank in range(ranks)]
    posted, sends = ([deque() for _ in range(ranks)] for _ in range(2))
    compute, stream, arrived = [0.0] * ranks, [0.0] * ranks, {}

    def advance(rank):
        action, each = left[rank][0]
        needed = [each.source] if action is Action.RUN and 0 <= each.source.stage < ranks * stages else []
        needed += list(sends[rank])[:-SENDS_IN_FLIGHT]
        if any(message not in arrived for message in needed):
            return False
        compute[rank] = max([compute[rank], *map(arrived.get, needed)])
        if action is Action.RUN:
            compute[rank] += duration(each)
        else:
            posted[rank].append((each if action is Action.SEND else each.source, compute[rank]))
            sends[rank].extend([each] * (action is Action.SEND))
        return left[rank].popleft()

    def deliver(rank):
        (message, ready), peer = posted[rank][0], posted[rank][0][0].destination.stage % ranks
        if peer == rank or not posted[peer] or posted[peer][0][0] != message:
            return False
        start = max(ready, posted[peer].popleft()[1], stream[rank], stream[peer])
        arrived[message] = stream[rank] = stream[peer] = start + message_time
        return posted[rank].popleft()

    while any(left) or any(posted):
        moves = [(left[rank] and advance(rank)) or (posted[rank] and deliver(rank)) for rank in range(ranks)]
        assert any(moves), "the ranks deadlock"
    return max(compute)


@pytest.mark.parametrize(("ranks", "stages", "count"), SHAPES + SHORT_LAST_GROUPS)
def test_a_step_is_within_3_percent_of_the_planned_bubble(ranks, stages, count):
    empty_slots = -count % ranks * (stages - 1)
    planned = 3 * (stages * count + ranks - 1 + empty_slots)
    least = 0.94 if empty_slots else 1  # Other passes fill a few of the empty slots.
    assert least * planned <= step_time(ranks, stages, count) <= 1.03 * planned


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize(("ranks", "stages", "count"), SHAPES + SHORT_LAST_GROUPS)
def test_no_timing_deadlocks_and_memory_stays_within_the_plan(ranks, stages, count, trains):
    draw = random.Random(0).expovariate
    assert step_time(ranks, stages, count, trains, lambda _: draw(1)) > 0
    for rank in range(ranks):
        passes, waiting = 0, set()
        for action, each in schedule(rank, ranks, stages, count, trains):
            if action is Action.RECEIVE:
                waiting.add(each)
            # One more message is being made or read, and one more is being sent.
            assert len(waiting) + SENDS_IN_FLIGHT + 1 <= kernels.pipeline_messages(ranks, stages)
            if action is Action.RUN:
                waiting.discard(each)
                passes += trains * (-1 if each.is_backward else 1)
                assert passes <= kernels.pipeline_in_flight(ranks, stages) * stages
        assert passes == 0 and not waiting
