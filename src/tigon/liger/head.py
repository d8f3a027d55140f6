"""The head and the labels as trainers hand them to Liger's losses, made fit for Tigon's operators."""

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
    """`weight` is whole, and holds any bias as one more column."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self._has_bias = _whole(weight), bias is not None
        if self.weight.dim() != 2:
            raise TigonError(
                f"The head's weight has shape {list(weight.shape)}, but must be [vocabulary, width]. "
                "Check the order of the arguments, and gather a sharded head first."
            )
        if bias is not None:
            if (bias := _whole(bias)).shape != self.weight.shape[:1]:
                raise TigonError(f"The bias has shape {list(bias.shape)}, but must be {[len(self.weight)]}.")
            self.weight = _with_column(self.weight, bias[:, None])

    def inputs(self, hidden: Tensor) -> Tensor:
        """What `weight` multiplies."""
        return _with_column(hidden, torch.ones_like(hidden[..., :1])) if self._has_bias else hidden

    def targets(self, hidden: Tensor, tokens: Tensor, is_scored: Tensor) -> ops.Targets:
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
        """fp32, one for each position of `hidden`, with zeros where there is no target."""
        scores = ops.linear_log_probs(self.inputs(hidden), self.weight, targets, temperature=temperature)
        return spread(scores.log_probs, targets).view(hidden.shape[:-1])

    def mean_logits(self, inputs: Tensor) -> Tensor:
        """Over the vocabulary, in fp32. A mean of products is the product with the mean."""
        return (inputs.float() * self.weight.mean(0, dtype=torch.float32)).sum(-1)


def spread(values: Tensor, targets: ops.Targets) -> Tensor:
    """From one value for each target to one for each row."""
    return ops.select_rows(values[:, None], targets.rows.reversed())[:, 0]


def require_one_of(name: str, given: object, choices: Sequence[str]) -> None:
    if given not in choices:
        raise TigonError(f"{name} is {given!r}, but must be one of {', '.join(choices)}.")


def _with_column(rows: Tensor, column: Tensor) -> Tensor:
    return torch.cat([rows, F.pad(column.to(rows.dtype), (0, _ALIGNMENT - 1))], -1)


def _whole(parameter: Any) -> Tensor:
    whole: Tensor = parameter
    if hasattr(parameter, "ds_id"):
        # Trainers let ZeRO-3 release the head when the loss returns, and the backward pass reads it again.
        whole = parameter.clone()
    elif hasattr(parameter, "device_mesh"):
        # Whether the ranks' gradients add up or are copies of one another is known only to the caller.
        if parameter.requires_grad and torch.is_grad_enabled():
            raise TigonError(
                "The head trains, but is still sharded where the loss reads it. Compute the loss inside the "
                "forward pass of the module that fully_shard gave the head to."
            )
        whole = parameter.full_tensor()
    return whole
