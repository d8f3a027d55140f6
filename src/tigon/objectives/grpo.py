"""`stage: grpo`: the clipped policy-gradient loss. `tigon.rl` samples and scores what it trains on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from tigon.config.step_settings import Policy
from tigon.data.form import DataForm
from tigon.models.batch import PackedBatch
from tigon.models.passes import Pass
from tigon.objectives.base import Loss, LossOutput, Objective, ReferenceModel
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

    def compute(self, model: Any, current: Pass, total: int) -> LossOutput:
        settings, ref_log_probs = self._settings, None
        if self._reference:
            ref_pass = Pass(replace(current.batch, routes=None))  # The reference routes for itself.
            ref_pass.peers = current.peers
            with torch.no_grad(), self._reference() as reference:
                ref_log_probs = log_probs_and_entropy(reference, ref_pass, settings.temperature)[0]
        log_probs, entropy = scores = log_probs_and_entropy(model, current, settings.temperature)
        zero = log_probs.new_zeros(())
        if (experience := current.batch.experience) is None:
            # This micro-batch is filler, which runs only so that the rank joins the others' collectives.
            return LossOutput(0 * scores.sum(), zero, {})
        loss, sums = policy_loss(log_probs, entropy, ref_log_probs, experience, settings.terms)
        means = dict(zip(FIGURES, sums / (total * current.peers.size), strict=True))
        return LossOutput(loss / current.peers.size, zero, {name: means[name] for name in self._metrics})
