"""The LM head fused with its loss. Only labelled rows are projected, a chunk at a time."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tigon.errors import TigonError
from tigon.ops.bundle import Bundle
from tigon.ops.fp8.recipes import gemm_kernels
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
    """Checks the labels and finds the rows that have one, on the CPU. -100 marks the other rows."""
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
    """Returns the summed cross-entropy of the head's logits, and the count of correct predictions.

    `token_weights` has one value for each row of `hidden`, and gets no gradient.
    """
    rows = _labelled_rows(hidden, weight, targets)
    if token_weights is not None:
        if token_weights.numel() != len(targets.rows.inverse):
            raise TigonError(
                f"token_weights has {token_weights.numel()} values for {len(targets.rows.inverse)} labels."
            )
        token_weights = token_weights.detach().flatten().float()[targets.rows.index]
    chunk_rows = chunk_rows or _chunk_rows(rows, weight)
    unnormalized = adapter is None and not label_smoothing and len(rows) > chunk_rows and _has_exp_gemm(rows)
    settings = _Settings(targets.tokens, token_weights, label_smoothing, chunk_rows, unnormalized)
    rows, lora_b = (rows, None) if adapter is None else _with_lora_columns(rows, adapter)
    return Loss(*_CrossEntropy.call(rows, weight, lora_b, settings, torch.is_grad_enabled()))


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    targets: Targets,
    *,
    temperature: float = 1.0,
    chunk_rows: int | None = None,
) -> LogProbs:
    rows = _labelled_rows(hidden, weight, targets)
    lse, target, expected = softmax_stats(rows, weight, targets.tokens, 0, temperature, chunk_rows)
    return LogProbs(target - lse, lse - expected)


def softmax_stats(
    rows: Tensor,
    shard: Tensor,
    tokens: Tensor,
    first_token: int,
    temperature: float,
    chunk_rows: int | None = None,
) -> tuple[Tensor, ...]:
    """Returns each row's log-sum-exp, target logit and expected logit over a vocabulary shard.

    The target logit is 0 if the target is in another shard.
    """
    settings = (tokens, first_token, temperature, chunk_rows or _chunk_rows(rows, shard))
    return tuple(_SoftmaxStats.call(rows, shard, settings).unbind(1))


def _with_lora_columns(rows: Tensor, adapter: Adapter) -> tuple[Tensor, Tensor]:
    """Returns the rows with their low-rank activations appended, and LoRA's B, both padded to align."""
    padding = -len(adapter.a) % 8
    low_rank = linear(F.dropout(rows, adapter.dropout), [Segment(adapter.a)]) * adapter.scale
    return torch.cat([rows, F.pad(low_rank, (0, padding))], 1), F.pad(adapter.b, (0, padding))


def _chunk_rows(rows: Tensor, head: Tensor) -> int:
    head_trains = head.requires_grad and torch.is_grad_enabled()
    chunk_rows: int = kernels.loss_chunk_rows(len(rows), rows.shape[1], rows.element_size(), head_trains)
    return chunk_rows


def _has_exp_gemm(rows: Tensor) -> bool:
    """Whether Hopper's GEMM can exponentiate the logits of these rows."""
    is_aligned_bf16 = rows.dtype == torch.bfloat16 and rows.shape[1] % 8 == 0
    return is_aligned_bf16 and gemm_kernels("fp8", rows.device) == "sm90"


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


class _Settings(NamedTuple):
    tokens: Tensor
    token_weights: Tensor | None
    smoothing: float
    chunk_rows: int
    unnormalized: bool  # whether the GEMM exponentiates the logits, so that no pass over them is needed


class _CrossEntropy(Function):
    """The forward pass computes the gradients while the logits exist. The backward pass scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        lora_b: Tensor | None,
        settings: _Settings,
        grad_enabled: bool,
    ) -> Any:
        needs = [grad_enabled and needed for needed in ctx.needs_input_grad[:3]]
        tokens, token_weights, smoothing, chunk_rows, unnormalized = settings
        if unnormalized:
            results, grad_rows, grad_weight = kernels.unnormalized_cross_entropy(
                rows, weight, tokens, token_weights, chunk_rows, *needs[:2]
            )
            ctx.save_for_backward(None, grad_rows, None, grad_weight, None)
        else:
            results, *pending = kernels.cross_entropy_forward(
                rows, weight, lora_b, tokens, token_weights, smoothing, chunk_rows, *needs
            )
            ctx.save_for_backward(rows, *pending)
        ctx.shape, ctx.sinks = weight.shape, Sinks([weight])
        loss, correct = results[:, 0].sum(), results[:, 1].sum()
        ctx.mark_non_differentiable(correct)
        return loss, correct

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor, _: Tensor) -> Gradients:
        sinks, modes, (returned,) = ctx.sinks.open()
        *pending, grad_lora_b = ctx.saved_tensors
        grad_rows = kernels.cross_entropy_backward(grad_loss, *pending, *ctx.shape, sinks, modes)
        needs_rows, _, needs_lora_b = ctx.needs_input_grad[:3]
        return (
            grad_rows if needs_rows else None,
            returned,
            grad_lora_b * grad_loss if needs_lora_b else None,
            None,
            None,
        )


class _SoftmaxStats(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, settings: tuple[object, ...]) -> Any:
        stats = kernels.softmax_stats_forward(rows, weight, *settings)
        ctx.save_for_backward(stats, rows, weight)
        ctx.settings, ctx.sinks = settings, Sinks([weight])
        return stats

    @staticmethod
    def backward(ctx: Any, grad_stats: Tensor) -> Gradients:
        sinks, modes, (returned,) = ctx.sinks.open()
        return (
            kernels.softmax_stats_backward(grad_stats, *ctx.saved_tensors, *ctx.settings, sinks, modes),
            returned,
            None,
        )
