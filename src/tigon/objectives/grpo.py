"""GRPO's objective, on micro-batches that carry their experience."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from tigon.config.step_settings import Policy
from tigon.models.batch import PackedBatch
from tigon.models.passes import PASS, Pass
from tigon.objectives.base import LossOutput
from tigon.ops.policy import FIGURES, policy_loss


class GrpoLoss:
    """The experience's weights already divide the loss. `count` is of the tokens that have one."""

    passes = 1

    def __init__(self, settings: Policy, reference: Callable[[], AbstractContextManager[Any]] | None) -> None:
        self._settings, self._reference = settings, reference
        self.metrics: Sequence[str] = [name for name in FIGURES if reference or name != "kl"]

    def count(self, batch: PackedBatch) -> int:
        return 0 if batch.experience is None else int(batch.experience.weights.count_nonzero())

    def share(self, model: Any, current: Pass, total: int) -> LossOutput:
        settings, known = self._settings, None
        if self._reference:
            compared = Pass(replace(current.batch, routes=None))
            compared.peers = current.peers
            with torch.no_grad(), self._reference() as reference:
                known = _scores(reference, compared, settings.temperature)[0]
        log_probs, entropy = scores = _scores(model, current, settings.temperature)
        zero = log_probs.new_zeros(())
        if (experience := current.batch.experience) is None:  # It only keeps this rank in step.
            return LossOutput(0 * scores.sum(), zero, {})
        loss, sums = policy_loss(log_probs, entropy, known, experience, settings.terms)
        figures = dict(zip(FIGURES, sums / (total * current.peers.size), strict=True))
        return LossOutput(loss / current.peers.size, zero, {name: figures[name] for name in self.metrics})


@dataclass
class Scoring:
    """Minimises nothing, and notes each micro-batch's log-probabilities."""

    temperature: float
    found: list[Tensor] = field(default_factory=list)
    metrics: Sequence[str] = ()
    passes: int = 1

    def count(self, batch: PackedBatch) -> int:
        return batch.labelled

    def share(self, model: Any, current: Pass, total: int) -> LossOutput:
        self.found.append(_scores(model, current, self.temperature)[0])
        return LossOutput.nothing(self.found[-1].device)


def _scores(model: Any, current: Pass, temperature: float) -> Tensor:
    """[2, labels] for the whole micro-batch: log-probabilities, and entropies."""
    current.temperature = temperature
    model(skip_logits=True, **{PASS: current})
    assert current.log_probs is not None and current.entropy is not None
    own = torch.stack([current.log_probs, current.entropy])
    return current.peers.all_labels(own, sum(current.batch.labels_per_sample))
