"""The data as the planner sees it: how much a micro-batch of any size holds, typically and at most."""

from collections.abc import Iterable, Sequence

import numpy as np

from tigon.data.batching.windows import Unit
from tigon.plan.shapes import Load


class Lengths:
    """Of units, which are samples, pairs or packed rows."""

    def __init__(self, units: Iterable[Load]) -> None:
        table = np.array(list(units), dtype=np.int64)
        self._table, self._means = table, table.mean(0)
        self._descending = -np.sort(-table, axis=0)
        self.variation = float(table[:, 0].std() / self._means[0])

    @classmethod
    def of(cls, units: Sequence[Unit], patches_per_token: int) -> "Lengths":
        return cls(load_of(unit, patches_per_token) for unit in units)

    def completed(self, tokens: int) -> "Lengths":
        """Of the same prompts, each followed by that many labelled tokens."""
        loads = (Load(*row) for row in self._table.tolist())
        return Lengths(
            each._replace(
                tokens=each.tokens + tokens, attention_pairs=(each.tokens + tokens) ** 2 // 2, labelled=tokens
            )
            for each in loads
        )

    def typical(self, units: int) -> Load:
        return self._load(self._means * units)

    def largest(self, units: int) -> Load:
        """An upper bound, from the units with the most of each thing."""
        unseen = max(0, units - len(self._descending))
        return self._load(self._descending[:units].sum(0) + unseen * self._means)

    def _load(self, sums: Iterable[float]) -> Load:
        return Load(*map(round, sums))._replace(max_frame_patches=int(self._descending[0, -1]))


def load_of(unit: Unit, patches_per_token: int) -> Load:
    examples = [example for entry in unit for example in entry.item]
    frames = [tokens * patches_per_token for example in examples for tokens in example.frames]
    return Load.of(sum(e.labelled for e in examples), [len(e.ids) for e in examples], frames)
