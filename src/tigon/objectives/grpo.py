"""`stage: grpo`: the clipped policy-gradient loss. `tigon.rl` samples and scores what it trains on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from tigon.config.step_settings import Policy
from tigon.data.form import DataForm
from tigon.models.batch import PackedBatch
from tigon.models.passes import PassContext, PassInputs
from tigon.objectives.base import Loss, LossAndOutputs, LossOutput, Objective, ReferenceModel
from tigon.objectives.log_probs import log_probs_and_entropy
from tigon.ops.policy import FIGURES, policy_loss


class Grpo(Objective[Policy]):
    """Raises the probability of the completions that earn more reward than the others of their prompt."""

    data_form = DataForm.PROMPT
    rolls_out = True
    allows_dropout = False
    best_metric = "reward"

    def build_loss(self, reference: ReferenceModel | None) -> Loss:
        return GrpoLoss(self.settings, reference, self.metrics)

    @property
    def needs_reference(self) -> bool:
        return bool(self.settings.terms.kl_weight)

    @property
    def no_grad_passes(self) -> int:
        return self.needs_reference + self.settings.needs_old

    @property
    def metrics(self) -> Sequence[str]:
        return [name for name in FIGURES if self.needs_reference or name != "kl"]


class GrpoLoss:
    """The policy loss of a micro-batch that carries its `Experience`.

    The experience's token weights already normalise the loss, so `total` divides only the metrics.
    """

    def __init__(self, settings: Policy, reference: ReferenceModel | None, metrics: Sequence[str]) -> None:
        self._settings, self._reference, self._metrics = settings, reference, metrics

    def count(self, batch: PackedBatch) -> int:
        return 0 if batch.experience is None else int(batch.experience.weights.count_nonzero())

    def compute(self, model: Any, inputs: PassInputs, context: PassContext, total: int) -> LossAndOutputs:
        settings, batch, parallel = self._settings, inputs.batch, context.parallel
        ref_log_probs = None
        if self._reference:
            ref_inputs = PassInputs(replace(batch, routes=None))  # The reference routes for itself.
            with torch.no_grad(), self._reference() as reference:
                ref_scores, _ = log_probs_and_entropy(
                    reference, ref_inputs, PassContext(parallel=parallel), settings.temperature
                )
            ref_log_probs = ref_scores[0]
        scores, outputs = log_probs_and_entropy(model, inputs, context, settings.temperature)
        log_probs, entropy = scores
        zero = log_probs.new_zeros(())
        if batch.experience is None:
            # This micro-batch is filler, which runs only so that the rank joins the others' collectives.
            return LossOutput(0 * scores.sum(), zero, {}), outputs
        loss, sums = policy_loss(log_probs, entropy, ref_log_probs, batch.experience, settings.terms)
        means = dict(zip(FIGURES, sums / (total * parallel.size), strict=True))
        return LossOutput(loss / parallel.size, zero, {name: means[name] for name in self._metrics}), outputs
