"""Chooses, holds out and orders rows with ms-swift 4.6's random draws, so that a run has its batches."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tigon.errors import TigonError

Indices = NDArray[np.int64]


def swift_rows(
    sizes: Sequence[int], counts: Sequence[int], val_size: float, seed: int
) -> tuple[Indices, Indices]:
    """Returns the rows to train on and to evaluate on, as indices into the concatenated datasets.

    Each dataset has one of `sizes`, and gives one of `counts` rows, of which it holds out its own share.
    """
    random = np.random.RandomState(seed % 2**32)
    share = val_size if val_size < 1 else val_size / sum(counts)

    def next_seed() -> int:
        return int(random.randint(0, np.iinfo(np.int32).max))

    def shuffled(rows: Indices) -> Indices:
        return rows[np.random.default_rng(next_seed()).permutation(len(rows))]

    training, evaluation = [], []
    for start, size, count in zip(np.cumsum([0, *sizes]), sizes, counts, strict=False):
        next_seed()  # ms-swift draws one for an augmentation, even if that is off.
        rows, held = np.arange(start, start + size), 0
        if share:
            rows, held = shuffled(rows), max(1, int(min(size, count) * share))
            if held >= min(size, count):
                raise TigonError(f"val_size: {val_size:g} leaves a dataset no row to train on. Lower it.")
        evaluation.append(rows[:held])
        rows = rows[held:]
        repeats, rest = divmod(count - held, len(rows))
        training.append(np.tile(rows, repeats))
        if rest:
            training.append(rows[random.permutation(len(rows))[:rest]])
    return shuffled(np.concatenate(training)), np.concatenate(evaluation)
