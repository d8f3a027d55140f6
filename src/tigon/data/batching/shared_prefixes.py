"""Finds a step's samples that begin alike, and deals them into the same micro-batch.

This looks only at token ids and at where media come from, since no media are decoded yet. Packing later
decides which rows are really shared.
"""

import math
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tigon.data.batching.loader import LoadedStep, StepLoader
from tigon.data.batching.order import PlannedStep
from tigon.data.batching.windows import BatchItem
from tigon.data.examples import Example

_MIN_PREFIX = 256  # Fewer tokens are not worth a less even division of the work.

Cost = Callable[[BatchItem], float]


class _Member(NamedTuple):
    position: int  # in the step
    shared: int  # how many tokens it has in common with the member before it


def common_prefix(examples: Sequence[Example]) -> int:
    """Returns how many ids all the examples begin with, and none has a label for."""
    length = min(len(example.ids) for example in examples)
    first = examples[0].ids
    for example in examples:
        ends = example.ids[:length] != first[:length]
        ends[:-1] |= example.weights[1:length] != 0
        length = int(np.append(ends, True).argmax())
    return length


def deal_together(items: Sequence[BatchItem], cost: Cost, ranks: int, size: int) -> list[int] | None:
    """Returns each item's micro-batch as round * ranks + rank, or None if grouping would gain nothing."""
    groups = _groups(items) if size > 1 and len(items) > 1 else []
    if len(groups) in (0, 1, len(items)):
        return None
    costs, count = list(map(cost, items)), ranks * math.ceil(len(items) / (ranks * size))
    # With few groups, they are split among the micro-batches.
    room = np.full(count, size if len(groups) >= count else math.ceil(len(items) / count))
    loads, batch_of = np.zeros(count), np.zeros(len(items), dtype=int)
    for rest in sorted(groups, key=lambda group: (len(group), costs[group[0].position]), reverse=True):
        while rest:
            batch = np.where(room >= min(len(rest), room.max()), loads, np.inf).argmin()
            part, rest = rest[: room[batch]], rest[room[batch] :]
            room[batch] -= len(part)
            for number, (position, shared) in enumerate(part):
                (entry,) = items[position]
                loads[batch] += costs[position] * (1 - bool(number) * shared / entry.tokens)
                batch_of[position] = batch
    # Ranks wait for each other in every round, so similar loads run side by side.
    order = np.argsort(-loads, kind="stable")
    if loads[order][::ranks].sum() >= max(sum(costs) / ranks, *costs):
        return None  # An even division of whole samples is faster.
    places: list[int] = order.argsort()[batch_of].tolist()
    return places


@dataclass(frozen=True)
class PrefixGrouping:
    """Wraps the loader of a single process, so that its steps are regrouped by `deal_together`."""

    loader: StepLoader
    cost: Cost

    def load(self, steps: Iterable[PlannedStep]) -> Generator[LoadedStep, None, None]:
        return self.loader.load(map(self._regrouped, steps))

    def _regrouped(self, step: PlannedStep) -> PlannedStep:
        items = [item for batch in step.micro_batches for item in batch]
        if (places := deal_together(items, self.cost, 1, len(step.micro_batches[0]))) is None:
            return step
        return replace(step, micro_batches=micro_batches_of(items, places))


def micro_batches_of(
    items: Sequence[BatchItem], places: Sequence[int], rank: int = 0, ranks: int = 1
) -> list[list[BatchItem]]:
    """Returns a rank's micro-batches, given each item's as round * ranks + rank."""
    batches: dict[int, list[BatchItem]] = {}
    for item, place in zip(items, places, strict=True):
        if place % ranks == rank:
            batches.setdefault(place, []).append(item)
    return [batches[place] for place in sorted(batches)]


def _groups(items: Sequence[BatchItem]) -> list[list[_Member]]:
    """Groups the items whose prefixes go well beyond what all have in common. Packed rows form no groups."""
    if any(len(item) != 1 for item in items):
        return []
    # Media are numbered as they occur, because nodes with other paths to them must agree on the order.
    numbers: dict[int, int] = {}
    media = [numbers.setdefault(entry.first_medium, len(numbers)) for (entry,) in items]
    examples = [entry.item[0] for (entry,) in items]
    threshold = _MIN_PREFIX + (common_prefix(examples) if len(numbers) == 1 else 0)
    # In this order, each item's longest prefix in common with any other is with a neighbour.
    order = sorted(range(len(items)), key=lambda index: (media[index], examples[index].ids.tobytes()))
    groups = [[_Member(order[0], 0)]]
    for before, index in pairwise(order):
        shared = common_prefix([examples[before], examples[index]]) if media[before] == media[index] else 0
        if shared < threshold:
            groups.append([])
        groups[-1].append(_Member(index, shared))
    return groups
