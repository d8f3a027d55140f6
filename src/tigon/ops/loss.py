"""The head fused with its loss. Only labelled rows are projected, a chunk at a time."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tigon.errors import TigonError
from tigon.ops.bundle import Bundle
from tigon.ops.function import Function, Gradients
from tigon.ops.gather import Selection, select_rows
from tigon.ops.library import compute_dtype, kernels
from tigon.ops.linear import linear
from tigon.ops.segments import Adapter, Segment
from tigon.ops.sinks import Sinks


@dataclass(frozen=True)
class Targets(Bundle):
    rows: Selection
    tokens: Tensor  # int32, one for each labelled row
    vocabulary: int

    def __len__(self) -> int:
        return len(self.tokens)


class Loss(NamedTuple):
    loss: Tensor  # the sum over labelled tokens
    correct: Tensor  # how many of them the largest logit predicts


class LogProbs(NamedTuple):
    log_probs: Tensor  # fp32, one for each labelled row
    entropy: Tensor


def select_targets(shifted_labels: Tensor, vocabulary: int) -> Targets:
    """Checks the labels and finds the rows that have one, on the host. -100 marks the others."""
    rows, inverse, tokens = kernels.select_targets(shifted_labels.cpu(), vocabulary)
    return Targets(Selection(rows, inverse), tokens, vocabulary)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Targets,
    *,
    adapter: Adapter | None = None,
    token_weights: Tensor | None = None,
    label_smoothing: float = 0.0,
    chunk_rows: int | None = None,
) -> Loss:
    """`token_weights` are constants, one for each row of `hidden`."""
    rows = _labelled_rows(hidden, weight, targets)
    if token_weights is not None:
        if token_weights.numel() != len(targets.rows.inverse):
            raise TigonError(
                f"token_weights has {token_weights.numel()} values for {len(targets.rows.inverse)} labels."
            )
        token_weights = token_weights.detach().flatten().float()[targets.rows.index]
    settings = (targets.tokens, token_weights, label_smoothing, chunk_rows or _chunk_rows(rows, weight))
    rows, thin_weight = (rows, None) if adapter is None else _with_thin_columns(rows, adapter)
    return Loss(*_CrossEntropy.call(rows, weight, thin_weight, settings, torch.is_grad_enabled()))


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    targets: Targets,
    *,
    temperature: float = 1.0,
    chunk_rows: int | None = None,
) -> LogProbs:
    rows = _labelled_rows(hidden, weight, targets)
    log_sum, target, expected = summarize(rows, weight, targets.tokens, 0, temperature, chunk_rows)
    return LogProbs(target - log_sum, log_sum - expected)


def summarize(
    rows: Tensor,
    shard: Tensor,
    tokens: Tensor,
    first_token: int,
    temperature: float,
    chunk_rows: int | None = None,
) -> tuple[Tensor, ...]:
    """Each row's log-sum-exp, target logit (0 if elsewhere) and expected logit, over a vocabulary shard."""
    settings = (tokens, first_token, temperature, chunk_rows or _chunk_rows(rows, shard))
    return tuple(_Summarize.call(rows, shard, settings).unbind(1))


def _with_thin_columns(rows: Tensor, adapter: Adapter) -> tuple[Tensor, Tensor]:
    """The rows with their product with A beside them, and B for those columns, both aligned."""
    spare = -len(adapter.a) % 8
    thin = linear(F.dropout(rows, adapter.dropout), [Segment(adapter.a)]) * adapter.scale
    return torch.cat([rows, F.pad(thin, (0, spare))], 1), F.pad(adapter.b, (0, spare))


def _chunk_rows(rows: Tensor, head: Tensor) -> int:
    head_trains = head.requires_grad and torch.is_grad_enabled()
    chunk_rows: int = kernels.loss_chunk_rows(len(rows), rows.shape[1], rows.element_size(), head_trains)
    return chunk_rows


def _labelled_rows(hidden: Tensor, weight: Tensor, targets: Targets) -> Tensor:
    hidden = hidden.flatten(0, -2)
    if len(hidden) != len(targets.rows.inverse):
        raise TigonError(f"There are {len(targets.rows.inverse)} labels for {len(hidden)} hidden states.")
    if len(weight) != targets.vocabulary:
        raise TigonError(
            f"The head has {len(weight)} rows, but the labels are for a vocabulary of {targets.vocabulary}."
        )
    rows = hidden if len(targets) == len(hidden) else select_rows(hidden, targets.rows)
    return rows.to(compute_dtype(rows))


class _CrossEntropy(Function):
    """The gradients are made while the logits exist. The backward pass scales and delivers them."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        thin_weight: Tensor | None,
        settings: tuple[object, ...],
        recording: bool,
    ) -> Any:
        needs = (recording and needed for needed in ctx.needs_input_grad[:3])
        results, *pending = kernels.cross_entropy_forward(rows, weight, thin_weight, *settings, *needs)
        ctx.save_for_backward(rows, *pending)
        ctx.shape, ctx.sinks = weight.shape, Sinks([weight])
        loss, correct = results[:, 0].sum(), results[:, 1].sum()
        ctx.mark_non_differentiable(correct)
        return loss, correct

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor, _: Tensor) -> Gradients:
        sinks, modes, (returned,) = ctx.sinks.open()
        *pending, grad_thin = ctx.saved_tensors
        grad_rows = kernels.cross_entropy_backward(grad_loss, *pending, *ctx.shape, sinks, modes)
        needs_rows, _, needs_thin = ctx.needs_input_grad[:3]
        return (
            grad_rows if needs_rows else None,
            returned,
            grad_thin * grad_loss if needs_thin else None,
            None,
            None,
        )


class _Summarize(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, settings: tuple[object, ...]) -> Any:
        summaries = kernels.summarize_forward(rows, weight, *settings)
        ctx.save_for_backward(summaries, rows, weight)
        ctx.settings, ctx.sinks = settings, Sinks([weight])
        return summaries

    @staticmethod
    def backward(ctx: Any, grad_summaries: Tensor) -> Gradients:
        sinks, modes, (returned,) = ctx.sinks.open()
        return (
            kernels.summarize_backward(grad_summaries, *ctx.saved_tensors, *ctx.settings, sinks, modes),
            returned,
            None,
        )
