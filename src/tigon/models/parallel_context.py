"""The points in a forward pass at which other ranks may take part. Alone, nothing happens there."""

from collections.abc import Callable, Sequence

from torch import Tensor

from tigon import ops
from tigon.ops.decoding import Serve
from tigon.ops.experts import TokenDispatcher

Attend = Callable[[Tensor, int, int], Tensor]  # [q | k | v], and its numbers of query and key heads


class ParallelContext:
    """Those that share a micro-batch, each with a run of its rows."""

    size = 1
    tp_size = 1  # into which projections and the vocabulary are split
    first_row = 0  # of this rank's, in the whole micro-batch
    mixing: TokenDispatcher | None = None

    def gather(self, rows: Tensor) -> Tensor:
        """The rows of all that split the weights."""
        return rows

    def scatter(self, rows: Tensor) -> Tensor:
        """The transpose of `gather`."""
        return rows

    def attend(self, attend: Attend, qkv: Tensor, heads: int, kv_heads: int, size: int) -> Tensor:
        return attend(qkv, heads, kv_heads)

    def by_heads(self, mix: Callable[[Tensor], Tensor], rows: Tensor, widths: Sequence[int]) -> Tensor:
        """Runs `mix` on all ranks' rows, with an equal share of each run of columns."""
        return mix(rows)

    def own_heads(self, weight: Tensor, heights: Sequence[int]) -> Tensor:
        """The same share of each run of a weight's rows."""
        return weight

    def features(self, seen: list[Tensor]) -> list[Tensor]:
        """From the tower's outputs for this rank's frames, those for its rows."""
        return seen

    def log_probs(self, hidden: Tensor, weight: Tensor, targets: ops.Targets, smoothing: float) -> Tensor:
        """Of the labels. Only a split vocabulary takes smoothing, which the fused loss applies otherwise."""
        return ops.linear_log_probs(hidden, weight, targets).log_probs

    def all_labels(self, values: Tensor, count: int) -> Tensor:
        """From those for this rank's labels, along the last dimension, those for the whole micro-batch's."""
        return values

    def pooled(self, serve: Serve) -> Serve:
        """As `mixing`, for a decoding step."""
        return serve

    def total(self, values: Tensor) -> Tensor:
        return values


NO_PARALLELISM = ParallelContext()
