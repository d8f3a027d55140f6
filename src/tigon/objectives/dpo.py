"""`stage: dpo`: DPO and its relatives, which prefer a chosen reply to a rejected one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from tigon.config.schema import TrainConfig
from tigon.config.step_settings import PreferenceLoss
from tigon.data.form import DataForm
from tigon.models.batch import PackedBatch
from tigon.models.parallel_context import ParallelContext
from tigon.models.passes import PassContext, PassInputs, PassOutputs, compute_log_probs
from tigon.objectives.base import Loss, LossAndOutputs, LossOutput, Objective, ReferenceModel
from tigon.objectives.log_probs import apply_label_weights, log_odds

_METRICS = (
    *(f"rewards/{name}" for name in ("chosen", "rejected", "accuracies", "margins")),
    *(f"logps/{name}" for name in ("chosen", "rejected")),
)
_REFERENCE_FREE = ("orpo", "simpo")
_LENGTH_NORMALIZED = ("ipo", "orpo", "simpo")  # They score a reply by its mean log-probability, not the sum.


@dataclass(frozen=True)
class Dpo(Objective):
    """Raises the chosen reply's log-probability over the rejected one's."""

    loss: PreferenceLoss = "sigmoid"
    beta: float = 0.1
    sft_weight: float = 0.0  # The weight of an added cross-entropy on the chosen reply.
    label_smoothing: float = 0.0
    simpo_gamma: float = 0.5

    stage = "dpo"
    data_form = DataForm.PAIR
    averages_over_tokens = False
    allows_dropout = False

    @classmethod
    def from_config(cls, config: TrainConfig) -> Self:
        return cls(
            loss=config.pref_loss,
            beta=config.pref_beta,
            sft_weight=config.pref_ftx,
            label_smoothing=config.dpo_label_smoothing,
            simpo_gamma=config.simpo_gamma,
        )

    def build_loss(self, reference: ReferenceModel | None) -> Loss:
        return DpoLoss(self, reference)

    @property
    def needs_reference(self) -> bool:
        return self.loss not in _REFERENCE_FREE

    @property
    def depends_on_micro_batching(self) -> bool:
        return self.loss == "kto_pair"

    @property
    def metrics(self) -> Sequence[str]:
        return _METRICS


class DpoLoss:
    """The preference loss of a micro-batch in which each chosen sample precedes its rejected one."""

    def __init__(self, settings: Dpo, reference: ReferenceModel | None) -> None:
        self._settings, self._reference = settings, reference

    def count(self, batch: PackedBatch) -> int:
        return len(batch.sample_lengths) // 2

    def compute(self, model: Any, inputs: PassInputs, context: PassContext, total: int) -> LossAndOutputs:
        settings, batch, parallel = self._settings, inputs.batch, context.parallel
        ref = PassOutputs()
        if self._reference:
            # Between pipeline stages, the model's activations travel first and the reference's after them.
            half = len(inputs.incoming) // 2
            ref_inputs = PassInputs(batch, inputs.incoming[half:])
            inputs = PassInputs(batch, inputs.incoming[:half])
            with torch.no_grad(), self._reference() as reference:
                ref = compute_log_probs(reference, ref_inputs, context.for_reference())
        outputs = compute_log_probs(model, inputs, context)
        if outputs.log_probs is None:
            outgoing = [*outputs.outgoing, *ref.outgoing]
            return LossOutput.zeros(outgoing[0].device), outputs.replace(outgoing=outgoing)

        total *= parallel.size  # Every rank that shares the micro-batch computes its whole loss.
        uses_means = settings.loss in _LENGTH_NORMALIZED
        baseline = (
            0.0 if ref.log_probs is None else _reply_log_probs(ref.log_probs, batch, parallel)[uses_means]
        )
        sums, means = _reply_log_probs(outputs.log_probs, batch, parallel)
        scores = means if uses_means else sums
        if settings.custom_loss:
            losses = settings.custom_loss(
                outputs.log_probs, batch, parallel, by_pair=True, reference=ref.log_probs
            )
        else:
            losses = (
                _pair_losses(settings, *(scores - baseline).unbind(1)) - settings.sft_weight * means[:, 0]
            )

        chosen, rejected = (settings.beta * (scores.detach() - baseline)).unbind(1)
        values = [
            chosen,
            rejected,
            (chosen > rejected).float(),
            chosen - rejected,
            *scores.detach().unbind(1),
        ]
        metrics = dict(zip(_METRICS, torch.stack(values).sum(1) / total, strict=True))
        return LossOutput(losses.sum() / total, metrics["rewards/accuracies"], metrics), outputs


def _reply_log_probs(
    log_probs: Tensor, batch: PackedBatch, parallel: ParallelContext
) -> tuple[Tensor, Tensor]:
    """Returns the sum and the mean of each reply's log-probabilities, both as [pairs, 2]."""
    counts = batch.labels_per_sample
    gathered = parallel.gather_labels(apply_label_weights(log_probs, batch), sum(counts))
    sums = torch.stack([reply.sum() for reply in gathered.split(list(counts))])
    means = [total / max(1, count) for total, count in zip(sums, counts, strict=True)]
    return sums.view(-1, 2), torch.stack(means).view(-1, 2)


def _pair_losses(settings: Dpo, chosen: Tensor, rejected: Tensor) -> Tensor:
    """Returns each pair's loss, from its two scores less the reference's."""
    beta, margin = settings.beta, chosen - rejected
    if settings.loss == "sigmoid":
        smoothing = settings.label_smoothing
        return -(1 - smoothing) * logsigmoid(beta * margin) - smoothing * logsigmoid(-beta * margin)
    if settings.loss == "hinge":
        return torch.relu(1 - beta * margin)
    if settings.loss == "ipo":
        return (margin - 1 / (2 * beta)).square()
    if settings.loss == "simpo":
        return -logsigmoid(beta * margin - settings.simpo_gamma)
    if settings.loss == "orpo":
        return -chosen - beta * logsigmoid(log_odds(chosen) - log_odds(rejected))
    # KTO on pairs measures each side against the other's mean over the micro-batch.
    desirable = torch.sigmoid(beta * (chosen - rejected.mean().clamp(min=0)))
    return 1 - (desirable + torch.sigmoid(beta * (chosen.mean().clamp(min=0) - rejected))) / 2
