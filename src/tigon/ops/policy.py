"""GRPO's loss on the log-probabilities of completions. csrc/kernels/policy/policy.h has the formulas."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from torch import Tensor

from tigon.ops.bundle import Bundle
from tigon.ops.function import Function, Gradients
from tigon.ops.library import kernels

METRICS = ("kl", "entropy", "clip_ratio", "rollout_gap")


@dataclass(frozen=True)
class Experience(Bundle):
    """The loss's inputs for completions that are packed end to end.

    `advantages` has a value for each completion, and the later fields have one for each token.
    """

    cu_seqlens: Tensor  # int32 [completions + 1]
    advantages: Tensor
    sampled: Tensor  # the log-probabilities that the rollout sampled with
    weights: Tensor  # each token's weight in the loss
    old: Tensor | None = None  # the training pass's log-probabilities, if the model has changed since
    corrections: Tensor | None = None


def policy_loss(
    log_probs: Tensor,
    entropy: Tensor,
    reference: Tensor | None,
    experience: Experience,
    terms: Sequence[float],
) -> tuple[Tensor, Tensor]:
    """Returns the loss, and the sums of METRICS over the tokens that have a weight.

    `terms` are the fields of PolicySettings.
    """
    return cast(tuple[Tensor, Tensor], _Policy.call(log_probs, entropy, reference, experience, terms))


class _Policy(Function):
    @staticmethod
    def forward(
        ctx: Any,
        log_probs: Tensor,
        entropy: Tensor,
        reference: Tensor | None,
        experience: Experience,
        terms: Sequence[float],
    ) -> Any:
        by_completion, gradient = kernels.policy_loss(
            log_probs,
            entropy,
            log_probs if experience.old is None else experience.old,
            experience.sampled,
            reference,
            experience.weights,
            experience.corrections,
            experience.cu_seqlens,
            experience.advantages,
            terms[:-1],
            bool(terms[-1]),
        )
        ctx.save_for_backward(gradient, experience.weights)
        ctx.entropy_weight = terms[-2]
        metrics = by_completion[:, 1:].sum(0)
        ctx.mark_non_differentiable(metrics)
        return by_completion[:, 0].sum(), metrics

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor, _: Tensor) -> Gradients:
        gradient, weights = ctx.saved_tensors
        return gradient * grad_loss, weights * (-ctx.entropy_weight * grad_loss), None, None, None
