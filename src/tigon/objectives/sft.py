"""`stage: sft`: supervised fine-tuning on the replies of chats."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch

from tigon.config.schema import TrainConfig
from tigon.data.form import DataForm
from tigon.models.batch import PackedBatch
from tigon.models.passes import PassContext, PassInputs, compute_log_probs, compute_loss
from tigon.objectives.base import Loss, LossAndOutputs, LossOutput, Objective, Packing, ReferenceModel
from tigon.objectives.custom import CustomLoss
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
        if self.custom_loss:
            return CustomTokenLoss(self.custom_loss)
        return DftLoss() if self.dft else SftLoss()

    @property
    def needs_log_probs(self) -> bool:
        return self.dft or self.custom_loss is not None

    @property
    def reports_token_accuracy(self) -> bool:
        return not self.needs_log_probs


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


class CustomTokenLoss(SftLoss):
    """The mean over labelled tokens of a user's loss, each weighted as the data asks."""

    def __init__(self, function: CustomLoss) -> None:
        self._function = function

    def compute(self, model: Any, inputs: PassInputs, context: PassContext, total: int) -> LossAndOutputs:
        batch, parallel = inputs.batch, context.parallel
        outputs = compute_log_probs(model, inputs, context)
        if (log_probs := outputs.log_probs) is None:
            return LossOutput.zeros(outputs.outgoing[0].device), outputs
        losses = self._function(log_probs, batch, parallel)
        weights = parallel.gather_labels(apply_label_weights(torch.ones_like(log_probs), batch), len(losses))
        # Every rank that shares the micro-batch computes its whole loss.
        loss = (losses * weights).sum() / (total * parallel.size)
        return LossOutput(loss, torch.zeros_like(loss), {}), outputs
