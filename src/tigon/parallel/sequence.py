"""Splits one micro-batch over ranks: context parallelism, and tensor parallelism with sequence parallelism.

Each rank has an equal run of the rows. Around mixers and dense MLPs, the tensor-parallel ranks all-gather
and reduce-scatter their rows. Within a mixer, the context-parallel ranks exchange rows for heads by
all-to-all, as in DeepSpeed Ulysses. The tower is split by frames.

Long exchanges go in chunks, so that each overlaps with its neighbours' compute: chunks of rows under tensor
parallelism, and of attention's heads under context parallelism.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import pad

from tigon import ops
from tigon.models.batch import NO_TOKEN, PackedBatch, Patches
from tigon.models.parallel_context import Attend, ParallelContext, Project
from tigon.ops.library import kernels
from tigon.ops.loss import softmax_stats
from tigon.parallel.collectives import Exchange, all_gather, all_reduce, all_to_all, reduce_scatter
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
    part in the tower's collectives. No rank runs a micro-batch of more than `max_tokens` rows at the same
    time, and all ranks must agree on that number.
    """

    def __init__(
        self, whole: PackedBatch, mesh: Mesh, vocab_size: int, blank: Patches | None, max_tokens: int
    ) -> None:
        self.size, self.tp_size = mesh.layout.sequence_ranks, mesh.layout.tensor
        if mesh.dispatch:
            self.dispatched_rows = -(-max_tokens // self.size)
            self.dispatcher = mesh.dispatch.dispatcher(self.dispatched_rows)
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

    def scatter(self, rows: Tensor) -> Tensor:
        return rows if self._mesh.tensor is None else reduce_scatter(rows, self._mesh.tensor).wait()

    def column_parallel(self, project: Project, rows: Tensor) -> Tensor:
        chunks = [project(each.wait()) for each in self._gather_in_chunks(rows)]
        return _joined([chunk.unflatten(0, (self.tp_size, -1)) for chunk in chunks], 1).flatten(0, 1)

    def row_parallel(self, project: Project, rows: Tensor) -> Tensor:
        chunks = _split(rows.unflatten(0, (self.tp_size, -1)), self._chunk_rows, 1)
        scatters = [reduce_scatter(project(chunk.flatten(0, 1)), self._tensor_group) for chunk in chunks]
        return _joined([each.wait() for each in scatters], 0)

    def split_mlp(self, mlp: Project, rows: Tensor, *, needs_output: bool) -> Tensor:
        scatters = []
        for gather in self._gather_in_chunks(rows):
            partial_sums = mlp(gather.wait())
            if needs_output:
                scatters.append(reduce_scatter(partial_sums, self._tensor_group))
        return _joined([each.wait() for each in scatters], 0) if needs_output else rows

    def _gather_in_chunks(self, rows: Tensor) -> list[Exchange]:
        return [all_gather(chunk, self._tensor_group) for chunk in _split(rows, self._chunk_rows, 0)]

    @property
    def _chunk_rows(self) -> int:
        return -(-self.rows // int(kernels.tensor_parallel_chunks(self.rows * self.tp_size)))

    @property
    def _tensor_group(self) -> ProcessGroup:
        assert self._mesh.tensor
        return self._mesh.tensor

    def columns_to_heads(self, columns: Tensor, widths: Sequence[int]) -> Callable[[], Tensor]:
        # The columns form blocks, each of which lies on one rank now and belongs to one rank's heads.
        ranks, own = self.tp_size, self._tensor_group.rank()
        block = math.gcd(*widths) // ranks
        owners = [column * ranks // width for width in widths for column in range(0, width, block)]
        held = len(owners) // ranks
        by_holder = [owners[rank * held : (rank + 1) * held] for rank in range(ranks)]
        blocks = sorted(zip(by_holder[own], columns.split(block, 1), strict=True), key=lambda pair: pair[0])
        exchange = all_to_all(
            torch.stack([values for _, values in blocks]),
            self._tensor_group,
            [by_holder[own].count(rank) for rank in range(ranks)],
            [each.count(own) for each in by_holder],
        )
        return lambda: exchange.wait().transpose(0, 1).flatten(1)

    def attend(self, attend: Attend, qkv: Tensor, heads: int, kv_heads: int, size: int) -> Tensor:
        heads, kv_heads = heads // self.tp_size, kv_heads // self.tp_size
        if (group := self._mesh.context) is None:
            return attend(qkv, heads, kv_heads)
        ranks, width = group.size(), kv_heads * size
        most_chunks = kernels.context_parallel_chunks(self.rows * self.size, heads // ranks)
        shares = max(
            count
            for count in range(ranks, ranks * most_chunks + 1, ranks)
            if heads % count == 0 and (kv_heads % count == 0 or count % kv_heads == 0)
        )
        # With fewer KV heads than shares, each KV head goes into all the shares that have its query heads.
        return _by_all_to_all(
            lambda own: attend(own, heads // shares, max(1, kv_heads // shares)),
            qkv.split([qkv.shape[1] - 2 * width, width, width], 1),
            [shares, min(shares, kv_heads), min(shares, kv_heads)],
            group,
        )

    def on_local_heads(self, mix: Callable[[Tensor], Tensor], rows: Tensor, widths: Sequence[int]) -> Tensor:
        if (group := self._mesh.context) is None:
            return mix(rows)
        # A scan has a block for each head, so chunks of the heads would leave SMs idle.
        parts = rows.split([width // self.tp_size for width in widths], 1)
        return _by_all_to_all(mix, parts, [group.size()] * len(widths), group)

    def local_heads(self, weight: Tensor, heights: Sequence[int]) -> Tensor:
        if self.size == 1:
            return weight
        index = self._mesh.index("tensor", "context")
        return torch.cat([part.chunk(self.size)[index] for part in weight.split(list(heights))])

    def features(self, seen: list[Tensor]) -> list[Tensor]:
        if (exchange := self._feature_exchange) is None or self._mesh.sequence is None:
            return seen
        outgoing = ops.select_rows(torch.cat(seen, 1), exchange.order.to(seen[0].device))
        received = all_to_all(outgoing, self._mesh.sequence, exchange.sent, exchange.received).wait()
        return list(received.chunk(len(seen), 1))

    def log_probs(self, hidden: Tensor, weight: Tensor, targets: ops.Targets, smoothing: float) -> Tensor:
        if self._mesh.tensor is None:
            return super().log_probs(hidden, weight, targets, smoothing)
        rows = ops.select_rows(all_gather(hidden, self._mesh.tensor).wait(), targets.rows)
        own = list(softmax_stats(rows, weight, targets.tokens, self._own_vocab.start, 1.0)[:2])
        if smoothing:
            mean = rows.float() @ weight.sum(0, dtype=torch.float32) / targets.vocabulary
            own[1] = own[1].lerp(mean, smoothing)
        lse, picked = all_gather(torch.stack(own)[None], self._mesh.tensor).wait().unbind(1)
        return picked.sum(0) - lse.logsumexp(0)

    def gather_labels(self, values: Tensor, count: int) -> Tensor:
        return _summed(pad(values, (self._labels.start, count - self._labels.stop)), self._mesh.context)

    def total(self, values: Tensor) -> Tensor:
        return _summed(values, self._mesh.sequence)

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

    Each part's columns are cut into its number of `splits`, which repeat to make as many shares as the first
    part has. A rank that gets several shares mixes one while the next arrives and the last one leaves.
    """
    ranks, rows, shares = group.size(), len(parts[0]), splits[0]
    by_chunk_and_rank = [
        part.view(rows, count, 1, -1)
        .expand(-1, -1, shares // count, -1)
        .reshape(rows, ranks, shares // ranks, -1)
        .permute(2, 1, 0, 3)
        for part, count in zip(parts, splits, strict=True)
    ]
    even, outgoing = [rows] * ranks, torch.cat(by_chunk_and_rank, 3).flatten(0, 2)
    arriving = [all_to_all(chunk, group, even, even) for chunk in _split(outgoing, ranks * rows, 0)]
    del outgoing, by_chunk_and_rank
    leaving = [all_to_all(mix(each.wait()), group, even, even) for each in arriving]
    mixed = [each.wait().view(ranks, rows, -1).transpose(0, 1) for each in leaving]
    return _joined(mixed, 2).reshape(rows, -1)


def _split(whole: Tensor, size: int, dim: int) -> Sequence[Tensor]:
    """As `torch.split`, whose backward pass would copy even a single chunk."""
    return [whole] if whole.shape[dim] <= size else whole.split(size, dim)


def _joined(chunks: list[Tensor], dim: int) -> Tensor:
    return chunks[0] if len(chunks) == 1 else torch.cat(chunks, dim)


def _summed(values: Tensor, group: ProcessGroup | None) -> Tensor:
    return values if group is None else all_reduce(values, group).wait()


def _split_frames(lengths: Sequence[int], ranks: int) -> list[int]:
    """Gives each frame to the rank in whose equal share of the patches the frame's middle lies."""
    total = sum(lengths)
    return [(2 * end - n) * ranks // (2 * total) for n, end in zip(lengths, accumulate(lengths), strict=True)]


def _no_rows(rows: int) -> Tensor:
    return torch.full((rows,), -1, dtype=torch.int32)
