"""Splits one micro-batch over ranks: context parallelism, and tensor parallelism with sequence parallelism.

Each rank has an equal run of the rows. Around attention and dense MLPs, the tensor-parallel ranks all-gather
and reduce-scatter their rows. Within attention, the context-parallel ranks exchange rows for heads by
all-to-all, as in DeepSpeed Ulysses. Within the delta rule, all the ranks do. The tower is split by frames.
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
from tigon.ops.loss import softmax_stats
from tigon.parallel.collectives import all_gather, all_reduce, all_to_all, reduce_scatter
from tigon.parallel.mesh import Mesh
from tigon.parallel.shards import chunk_of


@dataclass(frozen=True)
class _FeatureExchange:
    """The all-to-all that takes the tower's outputs to the ranks that have their tokens."""

    order: ops.Selection  # It sorts this rank's outputs by their destination.
    sent: list[int]
    received: list[int]


class SequenceParallel(ParallelContext):
    """This rank's part in the micro-batch `whole`. On a mesh that splits no rows, it has all of it.

    `batch` holds this rank's rows, but the whole positions and sample boundaries, which attention needs. If
    `blank` patches are given, a rank with no frames runs the tower on those, to no effect, so that it takes
    part in the tower's collectives. `max_tokens` is the size of the largest micro-batch that any rank runs at
    the same time, and all ranks must agree on it.
    """

    def __init__(
        self, whole: PackedBatch, mesh: Mesh, vocab_size: int, blank: Patches | None, max_tokens: int
    ) -> None:
        self.size, self.tp_size = mesh.layout.sequence_ranks, mesh.layout.tensor
        self.dispatcher = mesh.dispatch.dispatcher(max_tokens // self.size) if mesh.dispatch else None
        self._mesh, self._index = mesh, mesh.index("context", "tensor")
        self._own_vocab = chunk_of(vocab_size, mesh.index("tensor"), self.tp_size)
        self.rows = -(-whole.rows // self.size)
        self.first_row = self._index * self.rows
        self._gathered_rows = slice(*(self.rows * self.tp_size * (mesh.index("context") + i) for i in (0, 1)))
        self._labels = slice(0, whole.labelled)
        self._feature_exchange: _FeatureExchange | None = None
        self.batch = self._own_rows(whole) if mesh.sequence else whole
        if blank is not None and mesh.sequence:
            self.batch = self._own_frames(whole, blank)
        elif blank is not None and whole.patches is None:
            self.batch = replace(whole, patches=blank, features=ops.Selection.of(_no_rows(self.rows), 1))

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
        # With fewer KV heads than ranks, each KV head goes to all the ranks that have its query heads.
        splits = [ranks, min(ranks, kv_heads), min(ranks, kv_heads)]
        return _by_all_to_all(
            lambda own: attend(own, heads // ranks, max(1, kv_heads // ranks)), parts, splits, group
        )

    def on_local_heads(self, mix: Callable[[Tensor], Tensor], rows: Tensor, widths: Sequence[int]) -> Tensor:
        if (group := self._mesh.sequence) is None:
            return mix(rows)
        return _by_all_to_all(mix, rows.split(list(widths), 1), [self.size] * len(widths), group)

    def local_heads(self, weight: Tensor, heights: Sequence[int]) -> Tensor:
        if self.size == 1:
            return weight
        return torch.cat([part.chunk(self.size)[self._index] for part in weight.split(list(heights))])

    def features(self, seen: list[Tensor]) -> list[Tensor]:
        if (exchange := self._feature_exchange) is None or self._mesh.sequence is None:
            return seen
        outgoing = ops.select_rows(torch.cat(seen, 1), exchange.order.to(seen[0].device))
        return list(
            all_to_all(outgoing, self._mesh.sequence, exchange.sent, exchange.received).chunk(len(seen), 1)
        )

    def log_probs(self, hidden: Tensor, weight: Tensor, targets: ops.Targets, smoothing: float) -> Tensor:
        if self._mesh.tensor is None:
            return super().log_probs(hidden, weight, targets, smoothing)
        rows = ops.select_rows(self.gather(hidden), targets.rows)
        own = list(softmax_stats(rows, weight, targets.tokens, self._own_vocab.start, 1.0)[:2])
        if smoothing:
            mean = rows.float() @ weight.sum(0, dtype=torch.float32) / targets.vocabulary
            own[1] = own[1].lerp(mean, smoothing)
        lse, picked = self.gather(torch.stack(own)[None]).unbind(1)
        return picked.sum(0) - lse.logsumexp(0)

    def gather_labels(self, values: Tensor, count: int) -> Tensor:
        return all_reduce(pad(values, (self._labels.start, count - self._labels.stop)), self._mesh.context)

    def total(self, values: Tensor) -> Tensor:
        return all_reduce(values, self._mesh.sequence)

    def _own_rows(self, whole: PackedBatch) -> PackedBatch:
        """Cuts out this rank's rows. Token ids and labels are those of its whole tensor-parallel group."""
        assert whole.targets is not None
        padding, gathered = self.rows * self.size - whole.rows, self._gathered_rows
        ids = pad(whole.token_ids, (0, padding), value=NO_TOKEN)[gathered] - self._own_vocab.start
        labelled = whole.targets.rows.index
        self._labels = slice(*(int((labelled < end).sum()) for end in (gathered.start, gathered.stop)))
        rows = ops.Selection.of(labelled[self._labels] - gathered.start, len(ids))
        valid_rows = min(self.rows, max(0, whole.rows - self.first_row))
        weights, own = whole.label_weights, slice(self.first_row, self.first_row + self.rows)
        boundaries = ops.Boundaries.from_lengths([*whole.sample_lengths, *([padding] if padding else [])])
        forest = whole.boundaries.forest
        return replace(
            whole,
            token_ids=ids.masked_fill((ids < 0) | (ids >= len(self._own_vocab)), NO_TOKEN),
            positions=pad(whole.positions, (0, padding)),
            boundaries=replace(boundaries, forest=forest and forest.padded(padding, boundaries.cu_seqlens)),
            copies=None if whole.copies is None else pad(whole.copies, (0, padding))[own],
            valid_rows=torch.tensor([valid_rows], dtype=torch.int32),
            targets=replace(whole.targets, rows=rows, tokens=whole.targets.tokens[self._labels]),
            label_weights=None if weights is None else pad(weights, (0, padding))[gathered],
            routes=None if whole.routes is None else pad(whole.routes, (0, 0, 0, 0, 0, padding))[own],
            patches=None,
            features=None,
        )

    def _own_frames(self, whole: PackedBatch, blank: Patches) -> PackedBatch:
        """Adds this rank's frames to its batch, and plans the exchange of the tower's outputs."""
        merged = len(blank.pixels)
        producers = _split_frames(whole.frame_lengths, self.size)
        own = [frame for frame, producer in enumerate(producers) if producer == self._index]
        patches = whole.patches.select(own) if whole.patches and own else blank

        row_of_feature = whole.features.inverse if whole.features else _no_rows(0)
        producer = torch.tensor(producers, dtype=torch.int64).repeat_interleave(
            torch.tensor(whole.frame_lengths, dtype=torch.int64) // merged
        )
        consumer = row_of_feature.long() // self.rows
        produced, consumed = producer == self._index, consumer == self._index
        self._feature_exchange = _FeatureExchange(
            ops.Selection.of(consumer[produced].argsort(stable=True).int(), len(patches.pixels) // merged),
            consumer[produced].bincount(minlength=self.size).tolist(),
            producer[consumed].bincount(minlength=self.size).tolist(),
        )
        received = ops.Selection.of(row_of_feature[consumed] - self._index * self.rows, self.rows)
        return replace(self.batch, patches=patches, features=received.reversed())


def _by_all_to_all(
    mix: Callable[[Tensor], Tensor], parts: Sequence[Tensor], splits: Sequence[int], group: ProcessGroup
) -> Tensor:
    """Exchanges rows for heads, applies `mix`, and exchanges them back.

    Each part's columns are cut into its number of `splits`, which repeat if there are more ranks.
    """
    ranks, rows = group.size(), len(parts[0])
    by_rank = [
        part.view(rows, count, 1, -1).expand(-1, -1, ranks // count, -1).flatten(1, 2).transpose(0, 1)
        for part, count in zip(parts, splits, strict=True)
    ]
    even = [rows] * ranks
    mixed = mix(all_to_all(torch.cat(by_rank, 2).flatten(0, 1), group, even, even))
    return all_to_all(mixed, group, even, even).view(ranks, rows, -1).transpose(0, 1).reshape(rows, -1)


def _split_frames(lengths: Sequence[int], ranks: int) -> list[int]:
    """Gives each frame to the rank in whose equal share of the patches the frame's middle lies."""
    total = sum(lengths)
    return [(2 * end - n) * ranks // (2 * total) for n, end in zip(lengths, accumulate(lengths), strict=True)]


def _no_rows(rows: int) -> Tensor:
    return torch.full((rows,), -1, dtype=torch.int32)
