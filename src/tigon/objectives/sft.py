"""`stage: sft`: supervised fine-tuning on the replies of chats."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch

from tigon.config.schema import TrainConfig
from tigon.data.form import DataForm
from tigon.models.batch import PackedBatch
from tigon.models.passes import PassContext, PassInputs, compute_log_probs, compute_loss
from tigon.objectives.base import Loss, LossAndOutputs, LossOutput, Objective, Packing, ReferenceModel
from tigon.objectives.log_probs import apply_label_weights


@dataclass(frozen=True)
class Sft(Objective):
    """Maximises the likelihood of the labelled tokens."""

    dft: bool = False  # Whether the loss is `DftLoss`.

    stage = "sft"
    data_form = DataForm.CHAT
    packing: ClassVar[Packing] = "on_request"

    @classmethod
    def from_config(cls, config: TrainConfig) -> Self:
        return cls(dft=config.use_dft_loss)

    def build_loss(self, reference: ReferenceModel | None) -> Loss:
        return DftLoss() if self.dft else SftLoss()

    @property
    def needs_log_probs(self) -> bool:
        return self.dft

    @property
    def reports_token_accuracy(self) -> bool:
        return not self.dft


class SftLoss:
    """Cross-entropy, which the model computes fused with its head."""

    def count(self, batch: PackedBatch) -> int:
        return batch.labelled

    def compute(self, model: Any, inputs: PassInputs, context: PassContext, total: int) -> LossAndOutputs:
        total *= context.parallel.tp_size  # Tensor-parallel ranks all compute the same loss.
        outputs = compute_loss(model, inputs, context, total)
        if outputs.loss is None or outputs.correct is None:
            return LossOutput.zeros(outputs.outgoing[0].device), outputs
        return LossOutput(outputs.loss, outputs.correct / total, {}), outputs


class DftLoss(SftLoss):
    """Dynamic fine-tuning: each token's cross-entropy is weighted by the token's own probability."""

    def compute(self, model: Any, inputs: PassInputs, context: PassContext, total: int) -> LossAndOutputs:
        total *= context.parallel.tp_size
        outputs = compute_log_probs(model, inputs, context)
        if (log_probs := outputs.log_probs) is None:
            return LossOutput.zeros(outputs.outgoing[0].device), outputs
        loss = -(log_probs.detach().exp() * apply_label_weights(log_probs, inputs.batch)).sum() / total
        return LossOutput(loss, torch.zeros_like(loss), {}), outputs
