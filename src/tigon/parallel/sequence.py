"""One micro-batch on several ranks: context parallelism, and tensor parallelism with sequence parallelism.

Each rank has an equal run of the rows. Around attention and dense MLPs, the ranks that split the weights pool
their rows; within attention, the context's ranks trade rows for heads, and within the delta rule all do.
The tower's work is split by frames.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import pad

from tigon import ops
from tigon.models.batch import NO_TOKEN, PackedBatch, Patches
from tigon.models.parallel_context import Attend, ParallelContext
from tigon.ops.loss import summarize
from tigon.parallel.collectives import all_gather, all_reduce, all_to_all, reduce_scatter
from tigon.parallel.mesh import Mesh
from tigon.parallel.shards import chunk_of


@dataclass(frozen=True)
class _Delivery:
    """How the tower's outputs reach the ranks with their tokens."""

    order: ops.Selection  # of this rank's, by destination
    sent: list[int]
    received: list[int]


class SequenceParallel(ParallelContext):
    """`batch` is this rank's part, except that positions and boundaries are whole, as attention needs them.

    Given `blank` patches, the tower runs even with no frames here, on those, to no effect. `most` is the
    tokens of the longest micro-batch that runs beside this one, on which all ranks agree.
    """

    def __init__(
        self, whole: PackedBatch, mesh: Mesh, vocabulary: int, blank: Patches | None, most: int
    ) -> None:
        self.size, self.tp_size = mesh.layout.sharing, mesh.layout.tensor
        self.mixing = mesh.hop.mixing(most // self.size) if mesh.hop else None
        self._mesh, self._place = mesh, mesh.index("context", "tensor")
        self._tokens = chunk_of(vocabulary, mesh.index("tensor"), self.tp_size)
        self.rows = -(-whole.tokens // self.size)
        self.first_row = self._place * self.rows
        self._pooled = slice(*(self.rows * self.tp_size * (mesh.index("context") + i) for i in (0, 1)))
        self._labels = slice(0, whole.labelled)
        self._delivery: _Delivery | None = None
        self.batch = self._own_rows(whole) if mesh.sharing else whole
        if blank is not None and mesh.sharing:
            self.batch = self._own_frames(whole, blank)
        elif blank is not None and whole.patches is None:
            self.batch = replace(whole, patches=blank, features=_selecting(_nothing(self.rows), 1))

    def gather(self, rows: Tensor) -> Tensor:
        return all_gather(rows, self._mesh.tensor)

    def scatter(self, rows: Tensor) -> Tensor:
        return reduce_scatter(rows, self._mesh.tensor)

    def attend(self, attend: Attend, qkv: Tensor, heads: int, kv_heads: int, size: int) -> Tensor:
        heads, kv_heads = heads // self.tp_size, kv_heads // self.tp_size
        if (group := self._mesh.context) is None:
            return attend(qkv, heads, kv_heads)
        ranks, width = group.size(), kv_heads * size
        parts = qkv.split([qkv.shape[1] - 2 * width, width, width], 1)
        # With fewer key heads than ranks, each goes to all the ranks that have its queries.
        kinds = [ranks, min(ranks, kv_heads), min(ranks, kv_heads)]
        return _traded(
            lambda own: attend(own, heads // ranks, max(1, kv_heads // ranks)), parts, kinds, group
        )

    def by_heads(self, mix: Callable[[Tensor], Tensor], rows: Tensor, widths: Sequence[int]) -> Tensor:
        if (group := self._mesh.sharing) is None:
            return mix(rows)
        return _traded(mix, rows.split(list(widths), 1), [self.size] * len(widths), group)

    def own_heads(self, weight: Tensor, heights: Sequence[int]) -> Tensor:
        if self.size == 1:
            return weight
        return torch.cat([part.chunk(self.size)[self._place] for part in weight.split(list(heights))])

    def features(self, seen: list[Tensor]) -> list[Tensor]:
        if (delivery := self._delivery) is None or self._mesh.sharing is None:
            return seen
        leaving = ops.select_rows(torch.cat(seen, 1), delivery.order.to(seen[0].device))
        return list(
            all_to_all(leaving, self._mesh.sharing, delivery.sent, delivery.received).chunk(len(seen), 1)
        )

    def log_probs(self, hidden: Tensor, weight: Tensor, targets: ops.Targets, smoothing: float) -> Tensor:
        if self._mesh.tensor is None:
            return super().log_probs(hidden, weight, targets, smoothing)
        rows = ops.select_rows(self.gather(hidden), targets.rows)
        own = list(summarize(rows, weight, targets.tokens, self._tokens.start, 1.0)[:2])
        if smoothing:
            mean = rows.float() @ weight.sum(0, dtype=torch.float32) / targets.vocabulary
            own[1] = own[1].lerp(mean, smoothing)
        log_sums, picked = self.gather(torch.stack(own)[None]).unbind(1)
        return picked.sum(0) - log_sums.logsumexp(0)

    def all_labels(self, values: Tensor, count: int) -> Tensor:
        return all_reduce(pad(values, (self._labels.start, count - self._labels.stop)), self._mesh.context)

    def total(self, values: Tensor) -> Tensor:
        return all_reduce(values, self._mesh.sharing)

    def _own_rows(self, whole: PackedBatch) -> PackedBatch:
        assert whole.targets is not None
        spare, pooled = self.rows * self.size - whole.tokens, self._pooled
        ids = pad(whole.token_ids, (0, spare), value=NO_TOKEN)[pooled] - self._tokens.start
        labelled = whole.targets.rows.index
        self._labels = slice(*(int((labelled < end).sum()) for end in (pooled.start, pooled.stop)))
        rows = _selecting(labelled[self._labels] - pooled.start, len(ids))
        live = min(self.rows, max(0, whole.tokens - self.first_row))
        weights, own = whole.label_weights, slice(self.first_row, self.first_row + self.rows)
        return replace(
            whole,
            token_ids=ids.masked_fill((ids < 0) | (ids >= len(self._tokens)), NO_TOKEN),
            positions=pad(whole.positions, (0, spare)),
            boundaries=ops.Boundaries.from_lengths([*whole.sample_lengths, *([spare] if spare else [])]),
            live=torch.tensor([live], dtype=torch.int32),
            targets=replace(whole.targets, rows=rows, tokens=whole.targets.tokens[self._labels]),
            label_weights=None if weights is None else pad(weights, (0, spare))[pooled],
            routes=None if whole.routes is None else pad(whole.routes, (0, 0, 0, 0, 0, spare))[own],
            patches=None,
            features=None,
        )

    def _own_frames(self, whole: PackedBatch, blank: Patches) -> PackedBatch:
        merged = len(blank.pixels)
        makers = _split_frames(whole.frame_lengths, self.size)
        lengths = [n for n, maker in zip(whole.frame_lengths, makers, strict=True) if maker == self._place]
        before = sum(n for n, maker in zip(whole.frame_lengths, makers, strict=True) if maker < self._place)
        patches = blank
        if whole.patches and lengths:
            own = slice(before, before + sum(lengths))
            patches = replace(
                whole.patches,
                pixels=whole.patches.pixels[own],
                positions=whole.patches.positions[:, own].contiguous(),
                taps=whole.patches.taps[own],
                weights=whole.patches.weights[own],
                frames=ops.Boundaries.from_lengths(lengths),
                frame_lengths=tuple(lengths),
            )

        row_of_feature = whole.features.inverse if whole.features else _nothing(0)
        maker = torch.tensor(makers, dtype=torch.int64).repeat_interleave(
            torch.tensor(whole.frame_lengths, dtype=torch.int64) // merged
        )
        user = row_of_feature.long() // self.rows
        made, used = maker == self._place, user == self._place
        self._delivery = _Delivery(
            _selecting(user[made].argsort(stable=True).int(), len(patches.pixels) // merged),
            user[made].bincount(minlength=self.size).tolist(),
            maker[used].bincount(minlength=self.size).tolist(),
        )
        arrivals = _selecting(row_of_feature[used] - self._place * self.rows, self.rows)
        return replace(self.batch, patches=patches, features=arrivals.reversed())


def _traded(
    mix: Callable[[Tensor], Tensor], parts: Sequence[Tensor], kinds: Sequence[int], group: ProcessGroup
) -> Tensor:
    """Trades rows for heads, mixes, and trades back. Each part is cut into its number of `kinds`."""
    ranks, rows = group.size(), len(parts[0])
    by_rank = [
        part.view(rows, count, 1, -1).expand(-1, -1, ranks // count, -1).flatten(1, 2).transpose(0, 1)
        for part, count in zip(parts, kinds, strict=True)
    ]
    even = [rows] * ranks
    mixed = mix(all_to_all(torch.cat(by_rank, 2).flatten(0, 1), group, even, even))
    return all_to_all(mixed, group, even, even).view(ranks, rows, -1).transpose(0, 1).reshape(rows, -1)


def _split_frames(lengths: Sequence[int], ranks: int) -> list[int]:
    """The rank for each frame: the one in whose share of the patches its middle lies."""
    total = sum(lengths)
    return [(2 * end - n) * ranks // (2 * total) for n, end in zip(lengths, accumulate(lengths), strict=True)]


def _nothing(rows: int) -> Tensor:
    return torch.full((rows,), -1, dtype=torch.int32)


def _selecting(index: Tensor, sources: int) -> ops.Selection:
    inverse, (rows,) = _nothing(sources), (index >= 0).nonzero(as_tuple=True)
    inverse[index[rows]] = rows.int()
    return ops.Selection(index, inverse)
