"""The points in a forward pass at which ranks exchange data. On a single rank, nothing happens there."""

from collections.abc import Callable, Sequence

from torch import Tensor

from tigon import ops
from tigon.ops.decoding import RunExperts
from tigon.ops.experts import TokenDispatcher

Project = Callable[[Tensor], Tensor]  # works row by row
Attend = Callable[[Tensor, int, int], Tensor]  # takes [q | k | v] and its numbers of query and KV heads


class ParallelContext:
    """The ranks that share a micro-batch, each with a range of its rows. This base class is a single rank."""

    size = 1
    tp_size = 1  # the number of shards of the projections and the vocabulary
    first_row = 0  # the index of this rank's first row in the whole micro-batch
    dispatcher: TokenDispatcher | None = None
    dispatched_rows = 0  # the rows that `dispatcher` is made for, which are no fewer than any rank's

    def scatter(self, rows: Tensor) -> Tensor:
        """Reduce-scatters rows over the tensor-parallel ranks."""
        return rows

    def column_parallel(self, project: Project, rows: Tensor) -> Tensor:
        """All-gathers the rows of the tensor-parallel ranks, and projects them."""
        return project(rows)

    def row_parallel(self, project: Project, rows: Tensor) -> Tensor:
        """Projects all the tensor-parallel ranks' rows, and reduce-scatters the results."""
        return project(rows)

    def split_mlp(self, mlp: Project, rows: Tensor, *, needs_output: bool) -> Tensor:
        """Runs this rank's share of an MLP between an all-gather and a reduce-scatter.

        Unless it `needs_output`, the call is made only for what the MLP saves, and its result is arbitrary.
        """
        return mlp(rows)

    def columns_to_heads(self, columns: Tensor, widths: Sequence[int]) -> Callable[[], Tensor]:
        """Starts to exchange a tensor-parallel rank's run of the columns for its share of each of `widths`.

        It returns a function that waits for the result.
        """
        return lambda: columns

    def attend(self, attend: Attend, qkv: Tensor, heads: int, kv_heads: int, size: int) -> Tensor:
        """Runs `attend` on all ranks' rows, with this rank's share of the heads, or with a part at a time."""
        return attend(qkv, heads, kv_heads)

    def on_local_heads(self, mix: Callable[[Tensor], Tensor], rows: Tensor, widths: Sequence[int]) -> Tensor:
        """Runs `mix` on all ranks' rows, with this rank's share of each range of columns in `widths`.

        The widths are the whole model's, of which `rows` has a tensor-parallel rank's share.
        """
        return mix(rows)

    def local_heads(self, weight: Tensor, heights: Sequence[int]) -> Tensor:
        """This rank's share of each range of a weight's rows, to match `on_local_heads`."""
        return weight

    def features(self, seen: list[Tensor]) -> list[Tensor]:
        """Exchanges the tower's outputs for this rank's frames for the features of this rank's rows."""
        return seen

    def log_probs(self, hidden: Tensor, weight: Tensor, targets: ops.Targets, smoothing: float) -> Tensor:
        """The labels' log-probabilities. Only a split vocabulary is smoothed here, not in the fused loss."""
        return ops.linear_log_probs(hidden, weight, targets).log_probs

    def gather_labels(self, values: Tensor, count: int) -> Tensor:
        """Gathers one value for each label, along the last dimension, over the whole micro-batch."""
        return values

    def dispatch_decoding(self, run_experts: RunExperts) -> RunExperts:
        """Wraps a decoding step's experts in token dispatch, as `dispatcher` does for other passes."""
        return run_experts

    def total(self, values: Tensor) -> Tensor:
        """Sums over the ranks."""
        return values


NO_PARALLELISM = ParallelContext()
