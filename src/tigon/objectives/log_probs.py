"""Helpers for the losses that are built on each label's log-probability."""

from typing import Any

import torch
from torch import Tensor

from tigon.models.batch import PackedBatch
from tigon.models.passes import PassContext, PassInputs, PassOutputs, compute_log_probs
from tigon.objectives.base import LossAndOutputs, LossOutput


def log_probs_and_entropy(
    model: Any, inputs: PassInputs, context: PassContext, temperature: float
) -> tuple[Tensor, PassOutputs]:
    """Returns both as [2, labels], gathered from all the ranks that share the micro-batch."""
    outputs = compute_log_probs(model, inputs, context, temperature)
    assert outputs.log_probs is not None and outputs.entropy is not None
    local = torch.stack([outputs.log_probs, outputs.entropy])
    return context.parallel.gather_labels(local, sum(inputs.batch.labels_per_sample)), outputs


def apply_label_weights(log_probs: Tensor, batch: PackedBatch) -> Tensor:
    """Scales each label's log-probability by the loss weight that the data gave it, if any."""
    if batch.label_weights is None or batch.targets is None:
        return log_probs
    return log_probs * batch.label_weights[batch.targets.rows.index]


class LogProbRecorder:
    """A `Loss` of zero that records each micro-batch's log-probabilities, to score samples with."""

    def __init__(self, temperature: float) -> None:
        self._temperature = temperature
        self.log_probs: list[Tensor] = []

    def count(self, batch: PackedBatch) -> int:
        return batch.labelled

    def compute(self, model: Any, inputs: PassInputs, context: PassContext, total: int) -> LossAndOutputs:
        scores, outputs = log_probs_and_entropy(model, inputs, context, self._temperature)
        self.log_probs.append(scores[0])
        return LossOutput.zeros(scores.device), outputs


def log_odds(log_probs: Tensor) -> Tensor:
    """Returns log(p / (1 - p)). It stays finite for a reply that is certain."""
    return log_probs - (-log_probs.clamp(max=-1e-7).expm1()).log()
