"""GRPO's loss on the log-probabilities of completions. csrc/kernels/policy/policy.h has the formulas."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from torch import Tensor

from tigon.ops.bundle import Bundle
from tigon.ops.function import Function, Gradients
from tigon.ops.library import kernels

FIGURES = ("kl", "entropy", "clip_ratio", "rollout_gap")


@dataclass(frozen=True)
class Experience(Bundle):
    """What is known of some completions, which lie end to end. All but the first two are for each token."""

    starts: Tensor  # int32 [completions + 1]
    advantages: Tensor
    drawn: Tensor  # the rollout's log-probabilities
    weights: Tensor  # in the loss
    old: Tensor | None = None  # the training pass's, if the weights have changed since
    corrections: Tensor | None = None


def policy_loss(
    log_probs: Tensor,
    entropy: Tensor,
    reference: Tensor | None,
    experience: Experience,
    terms: Sequence[float],
) -> tuple[Tensor, Tensor]:
    """The loss, and the sums of FIGURES over the tokens that have a weight.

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
        known: Experience,
        terms: Sequence[float],
    ) -> Any:
        by_completion, gradient = kernels.policy_loss(
            log_probs,
            entropy,
            log_probs if known.old is None else known.old,
            known.drawn,
            reference,
            known.weights,
            known.corrections,
            known.starts,
            known.advantages,
            terms[:-1],
            bool(terms[-1]),
        )
        ctx.save_for_backward(gradient, known.weights)
        ctx.entropy_weight = terms[-2]
        figures = by_completion[:, 1:].sum(0)
        ctx.mark_non_differentiable(figures)
        return by_completion[:, 0].sum(), figures

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor, _: Tensor) -> Gradients:
        gradient, weights = ctx.saved_tensors
        return gradient * grad_loss, weights * (-ctx.entropy_weight * grad_loss), None, None, None
