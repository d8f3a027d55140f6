"""Adapts the head and the labels that trainers pass to Liger's losses to Tigon's operators."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tigon import ops
from tigon.errors import TigonError
from tigon.models.batch import IGNORED_LABEL

_ALIGNMENT = 8  # columns


class Head:
    """An output head. Its `weight` is unsharded, and holds any bias as one more column."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self._has_bias = _unsharded(weight), bias is not None
        if self.weight.dim() != 2:
            raise TigonError(
                f"The head's weight has shape {list(weight.shape)}, but must be [vocabulary, width]. "
                "Check the order of the arguments, and gather a sharded head first."
            )
        if bias is not None:
            if (bias := _unsharded(bias)).shape != self.weight.shape[:1]:
                raise TigonError(f"The bias has shape {list(bias.shape)}, but must be {[len(self.weight)]}.")
            self.weight = _with_column(self.weight, bias[:, None])

    def inputs(self, hidden: Tensor) -> Tensor:
        """Returns the hidden states, with a column of ones if the head has a bias."""
        return _with_column(hidden, torch.ones_like(hidden[..., :1])) if self._has_bias else hidden

    def targets(self, hidden: Tensor, tokens: Tensor, is_scored: Tensor) -> ops.Targets:
        """Checks the token ids, and selects those at the positions that are scored."""
        if hidden.shape[:-1] != tokens.shape:
            raise TigonError(
                f"The hidden states have shape {list(hidden.shape)}, so the token ids must have "
                f"{list(hidden.shape[:-1])}, not {list(tokens.shape)}."
            )
        tokens, is_scored = tokens.cpu(), is_scored.cpu()
        if (tokens[is_scored] == IGNORED_LABEL).any():
            raise TigonError(f"A token's id is {IGNORED_LABEL}, but it is neither masked nor ignore_index.")
        labels = tokens.masked_fill(~is_scored, IGNORED_LABEL).flatten()
        return ops.select_targets(labels, len(self.weight)).to(hidden.device)

    def log_probs(self, hidden: Tensor, targets: ops.Targets, temperature: float = 1.0) -> Tensor:
        """Returns an fp32 log-probability for each position of `hidden`, or zero where it has no target."""
        scores = ops.linear_log_probs(self.inputs(hidden), self.weight, targets, temperature=temperature)
        return scatter_to_rows(scores.log_probs, targets).view(hidden.shape[:-1])

    def mean_logits(self, inputs: Tensor) -> Tensor:
        """Returns the mean logit over the vocabulary in fp32, from the weight's mean row."""
        return (inputs.float() * self.weight.mean(0, dtype=torch.float32)).sum(-1)


def scatter_to_rows(values: Tensor, targets: ops.Targets) -> Tensor:
    """Returns one value for each row: its target's, or zero if it has none."""
    return ops.select_rows(values[:, None], targets.rows.reversed())[:, 0]


def require_one_of(name: str, given: object, choices: Sequence[str]) -> None:
    """Raises unless the argument called `name` is one of `choices`."""
    if given not in choices:
        raise TigonError(f"{name} is {given!r}, but must be one of {', '.join(choices)}.")


def _with_column(rows: Tensor, column: Tensor) -> Tensor:
    return torch.cat([rows, F.pad(column.to(rows.dtype), (0, _ALIGNMENT - 1))], -1)


def _unsharded(parameter: Any) -> Tensor:
    unsharded: Tensor = parameter
    if hasattr(parameter, "ds_id"):
        # Trainers let ZeRO-3 release the head when the loss returns, and the backward pass reads it again.
        unsharded = parameter.clone()
    elif hasattr(parameter, "device_mesh"):
        # Whether the ranks' gradients add up or are copies of one another is known only to the caller.
        if parameter.requires_grad and torch.is_grad_enabled():
            raise TigonError(
                "The head trains, but is still sharded where the loss reads it. Compute the loss inside the "
                "forward pass of the module that fully_shard gave the head to."
            )
        unsharded = parameter.full_tensor()
    return unsharded
