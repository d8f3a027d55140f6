"""`stage: grpo`: the clipped policy-gradient loss. `tigon.rl` samples and scores what it trains on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch

from tigon.config.schema import TrainConfig
from tigon.config.step_settings import Correction
from tigon.data.form import DataForm
from tigon.models.batch import PackedBatch
from tigon.models.passes import PassContext, PassInputs
from tigon.objectives.base import Loss, LossAndOutputs, LossOutput, Objective, ReferenceModel
from tigon.objectives.log_probs import log_probs_and_entropy
from tigon.ops.policy import METRICS, policy_loss


class PolicyTerms(NamedTuple):
    """The terms of the loss, in the order in which `policy_loss` takes them."""

    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float = 3.0  # 0 turns it off.
    kl_weight: float = 0.0
    entropy_weight: float = 0.0
    by_sequence: bool = False  # Whether the ratio is GSPO's, which is one for each sequence.


@dataclass(frozen=True)
class Grpo(Objective):
    """Raises the probability of the completions that earn more reward than the others of their prompt."""

    terms: PolicyTerms = PolicyTerms()  # noqa: RUF009
    temperature: float = 1.0
    scales_rewards: bool = True  # Whether advantages are divided by their group's standard deviation.
    means_by_sequence: bool = False  # Whether every sequence weighs the same, in place of every token.
    mini_batches: int = 1
    iterations: int = 1
    # These correct for the mismatch between the rollout's probabilities and the training pass's.
    correction: Correction = "none"
    correction_cap: float = 2.0
    normalizes_correction: bool = False
    # A token is masked if its probability in the rollout, over that in training, is outside these bounds.
    ratio_bounds: tuple[float, float] | None = None

    stage = "grpo"
    data_form = DataForm.PROMPT
    rolls_out = True
    allows_dropout = False
    best_metric = "reward"

    @classmethod
    def from_config(cls, config: TrainConfig) -> Self:
        bounds = config.rollout_ratio_bounds
        return cls(
            terms=PolicyTerms(
                clip_low=config.clip_ratio_low,
                clip_high=config.clip_ratio_high,
                dual_clip=config.clip_ratio_c or 0.0,
                kl_weight=config.kl_loss_coef,
                entropy_weight=config.entropy_coeff,
                by_sequence=config.importance_sampling_level == "sequence",
            ),
            temperature=config.temperature,
            scales_rewards=config.scale_rewards,
            means_by_sequence=config.loss_agg_mode != "token-mean",
            mini_batches=config.num_mini_batches,
            iterations=config.num_iterations,
            correction=config.rollout_is or "none",
            correction_cap=config.rollout_is_threshold,
            normalizes_correction=config.rollout_is_batch_normalize,
            ratio_bounds=(bounds[0], bounds[1]) if bounds else None,
        )

    def build_loss(self, reference: ReferenceModel | None) -> Loss:
        return GrpoLoss(self, reference)

    @property
    def needs_reference(self) -> bool:
        return bool(self.terms.kl_weight)

    @property
    def needs_old_log_probs(self) -> bool:
        """Whether completions need a forward pass before the first update, apart from that update's own."""
        return self.mini_batches * self.iterations > 1 or self.correction != "none" or bool(self.ratio_bounds)

    @property
    def no_grad_passes(self) -> int:
        return self.needs_reference + self.needs_old_log_probs

    @property
    def metrics(self) -> Sequence[str]:
        return [name for name in METRICS if self.needs_reference or name != "kl"]


class GrpoLoss:
    """The policy loss of a micro-batch that carries its `Experience`.

    The experience's token weights already normalise the loss, so `total` divides only the metrics.
    """

    def __init__(self, settings: Grpo, reference: ReferenceModel | None) -> None:
        self._settings, self._reference, self._metrics = settings, reference, settings.metrics

    def count(self, batch: PackedBatch) -> int:
        return 0 if batch.experience is None else int(batch.experience.weights.count_nonzero())

    def compute(self, model: Any, inputs: PassInputs, context: PassContext, total: int) -> LossAndOutputs:
        settings, batch, parallel = self._settings, inputs.batch, context.parallel
        ref_log_probs = None
        if self._reference:
            ref_inputs = PassInputs(replace(batch, routes=None))  # The reference routes for itself.
            with torch.no_grad(), self._reference() as reference:
                ref_scores, _ = log_probs_and_entropy(
                    reference, ref_inputs, context.for_reference(), settings.temperature
                )
            ref_log_probs = ref_scores[0]
        scores, outputs = log_probs_and_entropy(model, inputs, context, settings.temperature)
        log_probs, entropy = scores
        zero = log_probs.new_zeros(())
        if batch.experience is None:
            # This micro-batch is filler, which runs only so that the rank joins the others' collectives.
            return LossOutput(0 * scores.sum(), zero, {}), outputs
        loss, sums = policy_loss(log_probs, entropy, ref_log_probs, batch.experience, settings.terms)
        means = dict(zip(METRICS, sums / (total * parallel.size), strict=True))
        return LossOutput(loss / parallel.size, zero, {name: means[name] for name in self._metrics}), outputs
