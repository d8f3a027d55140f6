"""The data as the planner sees it: how much a micro-batch of any size holds, typically and at most."""

from collections.abc import Iterable, Sequence

import numpy as np

from tigon.data.batching.windows import BatchItem
from tigon.plan.shapes import BatchShape


class Lengths:
    """The shapes of a dataset's batch items, which are samples, pairs or packed rows."""

    def __init__(self, items: Iterable[BatchShape]) -> None:
        table = np.array(list(items), dtype=np.int64)
        self._table, self._means = table, table.mean(0)
        self._descending = -np.sort(-table, axis=0)
        # The standard deviation of an item's tokens, over their mean.
        self.variation = float(table[:, 0].std() / self._means[0])

    @classmethod
    def of(cls, items: Sequence[BatchItem], patches_per_token: int) -> "Lengths":
        return cls(_shape_of(item, patches_per_token) for item in items)

    def completed(self, tokens: int) -> "Lengths":
        """Returns the lengths of the same prompts, each followed by that many labelled tokens."""
        shapes = (BatchShape(*row) for row in self._table.tolist())
        return Lengths(
            each._replace(
                tokens=each.tokens + tokens, attention_pairs=(each.tokens + tokens) ** 2 // 2, labelled=tokens
            )
            for each in shapes
        )

    def typical(self, size: int) -> BatchShape:
        """Returns the shape of a micro-batch of `size` mean items."""
        return self._shape(self._means * size)

    def largest(self, size: int) -> BatchShape:
        """Returns an upper bound on a micro-batch of `size` items, taken separately for each field."""
        unseen = max(0, size - len(self._descending))
        return self._shape(self._descending[:size].sum(0) + unseen * self._means)

    def _shape(self, sums: Iterable[float]) -> BatchShape:
        largest = BatchShape(*self._descending[0].tolist())
        return BatchShape(*map(round, sums))._replace(max_frame_patches=largest.max_frame_patches)


def _shape_of(item: BatchItem, patches_per_token: int) -> BatchShape:
    examples = [example for entry in item for example in entry.item]
    frames = [tokens * patches_per_token for example in examples for tokens in example.frames]
    return BatchShape.of(sum(e.labelled for e in examples), [len(e.ids) for e in examples], frames)
