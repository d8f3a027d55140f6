"""Scores the rows of a padded batch, as all of Liger's preference losses do."""

import torch
from torch import Tensor

from tigon.errors import TigonError
from tigon.liger.head import Head


class Replies:
    """Each row's log-probability of its `target`, which is already shifted.

    With `averaged`, a row's score is the mean over its tokens and not their sum. A row with none scores 0.
    """

    def __init__(
        self, head: Head, hidden: Tensor, target: Tensor, ignore_index: int, *, averaged: bool = False
    ) -> None:
        if target.dim() != 2:
            raise TigonError(f"target has shape {list(target.shape)}, but must be [rows, tokens].")
        is_scored = target != ignore_index
        self._head, self._hidden = head, hidden
        self._targets, self._counts = head.targets(hidden, target, is_scored), is_scored.sum(1)
        self._sums = head.log_probs(hidden, self._targets).sum(1)
        self._divisors = self._counts.clamp_min(1) if averaged else 1

    def scores(self) -> Tensor:
        return self._sums / self._divisors

    def log_ratios(self, hidden: Tensor | None, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        """Returns the scores less those of the reference model that has these hidden states and this head."""
        if hidden is None or weight is None:
            raise TigonError("use_ref_model is True, so the loss needs ref_input and ref_weight.")
        with torch.no_grad():
            reference = Head(weight, bias).log_probs(hidden, self._targets).sum(1)
        return (self._sums - reference) / self._divisors

    def nll(self, rows: int) -> Tensor:
        """Returns the mean negative log-likelihood over the tokens of the first `rows` rows."""
        return -self._sums[:rows].sum() / self._counts[:rows].sum().clamp_min(1)

    @torch.no_grad()
    def mean_logits(self) -> Tensor:
        """Returns each row's mean logit over all its positions, ignored ones included, as Liger logs it."""
        return self._head.mean_logits(self._head.inputs(self._hidden.mean(1, dtype=torch.float32)))


class Pairs(Replies):
    """Replies of which the first half are chosen, and the second half are rejected."""

    def __init__(
        self, head: Head, hidden: Tensor, target: Tensor, ignore_index: int, *, averaged: bool = False
    ) -> None:
        if target.dim() != 2 or len(target) % 2:
            raise TigonError(f"target has shape {list(target.shape)}, but must be [2 x pairs, tokens].")
        super().__init__(head, hidden, target, ignore_index, averaged=averaged)
        self.count = len(target) // 2

    def chosen_nll(self, is_wanted: bool) -> Tensor:
        return self.nll(self.count) if is_wanted else self._sums.new_zeros(())

    def metrics(self, nll: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        """Returns the two halves' scores, their mean logits, the NLL term, and then `others`."""
        mean_logits = self.mean_logits().view(2, self.count).mean(1)
        return tuple(each.detach() for each in (*self.scores().chunk(2), *mean_logits, nll, *others))
