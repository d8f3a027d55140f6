"""What a step minimises: the likelihood of its labels, or a preference between two replies."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from tigon.config.step_settings import Preference
from tigon.models.batch import PackedBatch
from tigon.models.passes import PASS, Pass

_PREFERENCE_METRICS = (
    *(f"rewards/{name}" for name in ("chosen", "rejected", "accuracies", "margins")),
    *(f"logps/{name}" for name in ("chosen", "rejected")),
)


class LossOutput(NamedTuple):
    """A micro-batch's part of the step's means."""

    loss: Tensor
    accuracy: Tensor
    metrics: dict[str, Tensor]

    @staticmethod
    def nothing(device: torch.device) -> "LossOutput":
        loss, accuracy = torch.zeros(2, device=device)
        return LossOutput(loss, accuracy, {})

    def plus(self, other: "LossOutput", weight: float = 1.0) -> "LossOutput":
        def added(ours: Tensor, theirs: Tensor) -> Tensor:
            return ours.add(theirs.detach(), alpha=weight)

        metrics = {k: added(self.metrics.get(k, v.new_zeros(())), v) for k, v in other.metrics.items()}
        return LossOutput(
            added(self.loss, other.loss), added(self.accuracy, other.accuracy), {**self.metrics, **metrics}
        )


class Objective(Protocol):
    metrics: Sequence[str]
    passes: int  # of a model, for each micro-batch

    def count(self, batch: PackedBatch) -> int:
        """Its part of what the step's sums are divided by."""

    def share(self, model: Any, current: Pass, total: int) -> LossOutput:
        """Over all ranks that share the micro-batch, it adds up to the whole. Only the last stage has any."""


@dataclass
class SftLoss:
    dynamic: bool = False  # DFT: each token's loss is weighted by its own probability.
    metrics: Sequence[str] = ()
    passes: int = 1

    def count(self, batch: PackedBatch) -> int:
        return batch.labelled

    def share(self, model: Any, current: Pass, total: int) -> LossOutput:
        total *= current.peers.tp_size
        if not self.dynamic:
            loss = model(num_items_in_batch=total, skip_logits=True, **{PASS: current}).loss
            if current.correct is None:
                return LossOutput.nothing(current.outgoing[0].device)
            return LossOutput(loss, current.correct / total, {})
        if (log_probs := _log_probs(model, current)) is None:
            return LossOutput.nothing(current.outgoing[0].device)
        loss = -(log_probs.detach().exp() * _weighted(log_probs, current.batch)).sum() / total
        return LossOutput(loss, torch.zeros_like(loss), {})


class DpoLoss:
    """Each chosen sample precedes its rejected one. `reference` lends the model to compare with."""

    def __init__(
        self, settings: Preference, reference: Callable[[], AbstractContextManager[Any]] | None
    ) -> None:
        self._settings, self._reference = settings, reference
        self.metrics: Sequence[str] = _PREFERENCE_METRICS
        self.passes = 2 if reference else 1

    def count(self, batch: PackedBatch) -> int:
        return len(batch.sample_lengths) // 2

    def share(self, model: Any, current: Pass, total: int) -> LossOutput:
        settings, compared, known = self._settings, Pass(current.batch), None
        if self._reference:
            half = len(current.incoming) // 2
            current.incoming, compared.incoming = current.incoming[:half], current.incoming[half:]
            compared.layers, compared.peers = current.layers, current.peers
            with torch.no_grad(), self._reference() as reference:
                known = _log_probs(reference, compared)
        if (log_probs := _log_probs(model, current)) is None:
            current.outgoing = [*current.outgoing, *compared.outgoing]
            return LossOutput.nothing(current.outgoing[0].device)
        total *= current.peers.size
        baseline = 0.0 if known is None else _by_reply(known, current)[settings.averages]
        sums, means = _by_reply(log_probs, current)
        scores = means if settings.averages else sums
        losses = _losses(settings, *(scores - baseline).unbind(1)) - settings.sft_weight * means[:, 0]

        chosen, rejected = (settings.beta * (scores.detach() - baseline)).unbind(1)
        figures = [
            chosen,
            rejected,
            (chosen > rejected).float(),
            chosen - rejected,
            *scores.detach().unbind(1),
        ]
        metrics = dict(zip(self.metrics, torch.stack(figures).sum(1) / total, strict=True))
        return LossOutput(losses.sum() / total, metrics["rewards/accuracies"], metrics)


def _log_probs(model: Any, current: Pass) -> Tensor | None:
    current.wants_log_probs = True
    model(skip_logits=True, **{PASS: current})
    return current.log_probs


def _weighted(log_probs: Tensor, batch: PackedBatch) -> Tensor:
    if batch.label_weights is None or batch.targets is None:
        return log_probs
    return log_probs * batch.label_weights[batch.targets.rows.index]


def _by_reply(log_probs: Tensor, current: Pass) -> tuple[Tensor, Tensor]:
    """Sums and means, each [pairs, 2]."""
    counts = current.batch.labels_per_sample
    every = current.peers.all_labels(_weighted(log_probs, current.batch), sum(counts))
    sums = torch.stack([part.sum() for part in every.split(list(counts))])
    means = [total / max(1, count) for total, count in zip(sums, counts, strict=True)]
    return sums.view(-1, 2), torch.stack(means).view(-1, 2)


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
