"""The points in a forward pass at which other ranks may take part. Alone, nothing happens there."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tigon import ops

Attend = Callable[[Tensor, int, int], Tensor]  # [q | k | v], and its numbers of query and key heads


class Choices(NamedTuple):
    experts: Tensor  # int32 [tokens, top_k]
    weights: Tensor
    first: int = 0  # The number that stands for the first expert of those that they are given to.
    pairs: int | None = None  # The choices that fall on those experts, if the host knows it


class Bank(Protocol):
    """This rank's experts."""

    def __call__(self, x: Tensor, choices: Choices, residual: Tensor | None, keep: ops.Keep) -> Tensor: ...


class Mixing(Protocol):
    """Takes tokens to their experts. An empty `memo` takes what a repeat of the call need not find again."""

    def __call__(
        self,
        bank: Bank,
        x: Tensor,
        choices: Choices,
        residual: Tensor | None,
        keep: ops.Keep,
        memo: list[Any] | None,
    ) -> Tensor: ...


class Peers:
    """Those that share a micro-batch, each with a run of its rows."""

    size = 1
    ways = 1  # into which projections and the vocabulary are split
    mixing: Mixing | None = None

    def gather(self, rows: Tensor) -> Tensor:
        """The rows of all that split the weights."""
        return rows

    def scatter(self, rows: Tensor) -> Tensor:
        """The transpose of `gather`."""
        return rows

    def attend(self, attend: Attend, qkv: Tensor, heads: int, kv_heads: int) -> Tensor:
        return attend(qkv, heads, kv_heads)

    def features(self, seen: list[Tensor]) -> list[Tensor]:
        """From the tower's outputs for this rank's frames, those for its rows."""
        return seen

    def log_probs(self, hidden: Tensor, weight: Tensor, targets: ops.Targets, smoothing: float) -> Tensor:
        """Of the labels. Only a split vocabulary takes smoothing, which the fused loss applies otherwise."""
        return ops.linear_log_probs(hidden, weight, targets).log_probs

    def sum_by_sample(self, values: Tensor, counts: Sequence[int]) -> Tensor:
        """`values` are for this rank's labels, and `counts` of each sample's in the whole micro-batch."""
        return torch.stack([part.sum() for part in values.split(list(counts))])

    def total(self, values: Tensor) -> Tensor:
        return values


ALONE = Peers()
