"""What a step minimises: the likelihood of its labels, or a preference between two replies."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from tigon.models.batch import PackedBatch
from tigon.models.passes import PASS, Pass
from tigon.train.settings import Preference


class Share(NamedTuple):
    """A micro-batch's part of the step's means."""

    loss: Tensor
    accuracy: Tensor
    metrics: dict[str, Tensor]


class Objective(Protocol):
    def count(self, batch: PackedBatch) -> int:
        """Its part of what the step's sums are divided by."""

    def share(self, model: Any, current: Pass, total: int) -> Share: ...


@dataclass(frozen=True)
class Likelihood:
    dynamic: bool = False  # DFT: each token's loss is weighted by its own probability.

    def count(self, batch: PackedBatch) -> int:
        return batch.labelled

    def share(self, model: Any, current: Pass, total: int) -> Share:
        if not self.dynamic:
            loss = model(num_items_in_batch=total, skip_logits=True, **{PASS: current}).loss
            assert current.correct is not None
            return Share(loss, current.correct / total, {})
        log_probs = _log_probs(model, current)
        loss = -(log_probs.detach().exp() * _weighted(log_probs, current.batch)).sum() / total
        return Share(loss, torch.zeros_like(loss), {})


class Preferring:
    """Each chosen sample precedes its rejected one. `reference` lends the model to compare with."""

    def __init__(
        self, settings: Preference, reference: Callable[[], AbstractContextManager[Any]] | None
    ) -> None:
        self._settings, self._reference = settings, reference

    def count(self, batch: PackedBatch) -> int:
        return len(batch.sample_lengths) // 2

    def share(self, model: Any, current: Pass, total: int) -> Share:
        settings, batch = self._settings, current.batch
        baseline: Tensor | float = 0.0
        if self._reference:
            with torch.no_grad(), self._reference() as reference:
                baseline = _by_reply(_log_probs(reference, Pass(batch)), batch)[settings.averages]
        sums, means = _by_reply(_log_probs(model, current), batch)
        scores = means if settings.averages else sums
        losses = _losses(settings, *(scores - baseline).unbind(1)) - settings.sft_weight * means[:, 0]

        rewards = settings.beta * (scores.detach() - baseline)
        figures = {
            "rewards/chosen": rewards[:, 0],
            "rewards/rejected": rewards[:, 1],
            "rewards/accuracies": (rewards[:, 0] > rewards[:, 1]).float(),
            "rewards/margins": rewards[:, 0] - rewards[:, 1],
            "logps/chosen": scores.detach()[:, 0],
            "logps/rejected": scores.detach()[:, 1],
        }
        metrics = dict(zip(figures, torch.stack(list(figures.values())).sum(1) / total, strict=True))
        return Share(losses.sum() / total, metrics["rewards/accuracies"], metrics)


def _log_probs(model: Any, current: Pass) -> Tensor:
    current.wants_log_probs = True
    model(skip_logits=True, **{PASS: current})
    assert current.log_probs is not None
    return current.log_probs


def _weighted(log_probs: Tensor, batch: PackedBatch) -> Tensor:
    if batch.label_weights is None or batch.targets is None:
        return log_probs
    return log_probs * batch.label_weights[batch.targets.rows.index]


def _by_reply(log_probs: Tensor, batch: PackedBatch) -> tuple[Tensor, Tensor]:
    """Sums and means, each [pairs, 2]."""
    counts = batch.labels_per_sample
    sums = [part.sum() for part in _weighted(log_probs, batch).split(list(counts))]
    means = [total / max(1, count) for total, count in zip(sums, counts, strict=True)]
    return torch.stack(sums).view(-1, 2), torch.stack(means).view(-1, 2)


def _losses(settings: Preference, chosen: Tensor, rejected: Tensor) -> Tensor:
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
        # A reply that is certain would have infinite odds.
        rest = [torch.log(-torch.expm1(side.clamp(max=-1e-7))) for side in (chosen, rejected)]
        return -chosen - beta * logsigmoid(margin - rest[0] + rest[1])
    # KTO on pairs measures each side against the other's mean over the micro-batch.
    wanted = torch.sigmoid(beta * (chosen - rejected.mean().clamp(min=0)))
    return 1 - (wanted + torch.sigmoid(beta * (chosen.mean().clamp(min=0) - rejected))) / 2
