"""Forward passes that return each label's log-probability, for the losses that are built on those."""

from typing import Any

import torch
from torch import Tensor

from tigon.models.batch import PackedBatch
from tigon.models.passes import PASS, Pass
from tigon.objectives.base import LossOutput


def label_log_probs(model: Any, current: Pass) -> Tensor | None:
    """Returns the log-probabilities of this rank's labels, or None before a pipeline's last stage."""
    current.wants_log_probs = True
    model(skip_logits=True, **{PASS: current})
    return current.log_probs


def log_probs_and_entropy(model: Any, current: Pass, temperature: float) -> Tensor:
    """Returns [2, labels] at `temperature`, gathered from all the ranks that share the micro-batch."""
    current.temperature = temperature
    model(skip_logits=True, **{PASS: current})
    assert current.log_probs is not None and current.entropy is not None
    local = torch.stack([current.log_probs, current.entropy])
    return current.peers.all_labels(local, sum(current.batch.labels_per_sample))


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

    def compute(self, model: Any, current: Pass, total: int) -> LossOutput:
        self.log_probs.append(log_probs_and_entropy(model, current, self._temperature)[0])
        return LossOutput.zeros(self.log_probs[-1].device)
