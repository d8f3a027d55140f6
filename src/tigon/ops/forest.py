"""The indices of a batch whose sequences share the rows of their prefixes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tigon.ops.bundle import Bundle
from tigon.ops.gather import Selection
from tigon.ops.layer import LayerBatch
from tigon.ops.library import kernels


@dataclass(frozen=True)
class RowCopies(Bundle):
    """An index that may copy a row many times, with the sort by which a row sums its copies' gradients."""

    rows: Tensor  # int32
    sorted_rows: Tensor
    order: Tensor  # int64

    @staticmethod
    def of(rows: Tensor) -> "RowCopies":
        return RowCopies(rows, *rows.sort(stable=True))


@dataclass(frozen=True)
class Forks(Bundle):
    """The sequences that the delta rule runs. csrc/kernels/delta/delta.h describes them."""

    tokens: RowCopies
    own_tokens: Selection  # for each row, the token whose result it takes
    cu_seqlens: Tensor
    children: Tensor
    level_ends: tuple[int, ...]


@dataclass(frozen=True)
class Forest(Bundle):
    # Where each sequence's own rows begin. They are those of its last tokens, and they are consecutive.
    cu_rows: Tensor
    tokens: RowCopies  # of the whole sequences
    first_tokens: Selection  # for each row, the first token that has it
    forks: Forks

    @staticmethod
    def of(row_of_token: Tensor, cu_seqlens: Tensor) -> "Forest":
        tokens = RowCopies.of(row_of_token)
        first = tokens.order[tokens.sorted_rows.diff(prepend=tokens.sorted_rows[:1] - 1) > 0].int()
        kept, offsets, children, level_ends = kernels.fork_sequences(row_of_token.long(), cu_seqlens.long())
        own = Selection.of(Selection.of(kept, len(row_of_token)).inverse[first], len(kept))
        forks = Forks(RowCopies.of(row_of_token[kept]), own, offsets, children, tuple(level_ends.tolist()))
        cu_rows = torch.searchsorted(first, cu_seqlens, out_int32=True)
        return Forest(cu_rows, tokens, Selection.of(first, len(row_of_token)), forks)

    @property
    def row_of_token(self) -> Tensor:
        return self.tokens.rows

    def padded(self, tokens: int, cu_seqlens: Tensor) -> "Forest":
        """Appends that many tokens, with rows of their own. `cu_seqlens` must include them."""
        rows = len(self.first_tokens.index) + torch.arange(tokens, dtype=torch.int32)
        return Forest.of(torch.cat([self.row_of_token, rows]), cu_seqlens)

    def added_to(self, batch: LayerBatch) -> LayerBatch:
        tokens, forks = self.tokens, self.forks
        return batch._replace(
            forest=(
                *(self.cu_rows, tokens.rows, tokens.sorted_rows, tokens.order),
                *(forks.tokens.rows, forks.tokens.sorted_rows, forks.tokens.order),
                *(forks.own_tokens.index, forks.own_tokens.inverse, forks.cu_seqlens, forks.children),
                torch.tensor(forks.level_ends, dtype=torch.int32, device="cpu"),
            )
        )
