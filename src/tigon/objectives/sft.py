"""`stage: sft`: supervised fine-tuning on the replies of chats."""

from typing import Any, ClassVar

import torch

from tigon.config.step_settings import SftSettings
from tigon.data.form import DataForm
from tigon.models.batch import PackedBatch
from tigon.models.passes import PASS, Pass
from tigon.objectives.base import Loss, LossOutput, Objective, Packing, ReferenceModel
from tigon.objectives.log_probs import apply_label_weights, label_log_probs


class Sft(Objective[SftSettings]):
    """Maximises the likelihood of the labelled tokens."""

    data_form = DataForm.CHAT
    packing: ClassVar[Packing] = "on_request"

    def build_loss(self, reference: ReferenceModel | None) -> Loss:
        return DftLoss() if self.settings.dft else SftLoss()

    @property
    def needs_log_probs(self) -> bool:
        return self.settings.dft

    @property
    def reports_token_accuracy(self) -> bool:
        return not self.settings.dft


class SftLoss:
    """Cross-entropy, which the model computes fused with its head."""

    def count(self, batch: PackedBatch) -> int:
        return batch.labelled

    def compute(self, model: Any, current: Pass, total: int) -> LossOutput:
        total *= current.peers.tp_size  # Tensor-parallel ranks all compute the same loss.
        loss = model(num_items_in_batch=total, skip_logits=True, **{PASS: current}).loss
        if current.correct is None:
            return LossOutput.zeros(current.outgoing[0].device)
        return LossOutput(loss, current.correct / total, {})


class DftLoss(SftLoss):
    """Dynamic fine-tuning: each token's cross-entropy is weighted by the token's own probability."""

    def compute(self, model: Any, current: Pass, total: int) -> LossOutput:
        total *= current.peers.tp_size
        if (log_probs := label_log_probs(model, current)) is None:
            return LossOutput.zeros(current.outgoing[0].device)
        loss = -(log_probs.detach().exp() * apply_label_weights(log_probs, current.batch)).sum() / total
        return LossOutput(loss, torch.zeros_like(loss), {})
