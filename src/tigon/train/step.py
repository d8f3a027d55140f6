"""One optimizer step over packed micro-batches. Nothing in it waits for the GPU."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tigon.models.batch import PackedBatch
from tigon.models.head import balance_loss
from tigon.models.passes import PASS, Pass
from tigon.models.patcher import accelerate
from tigon.train.graphs import Graphs
from tigon.train.groups import group_parameters
from tigon.train.optimizer import AdamW
from tigon.train.settings import StepSettings

__all__ = ["StepResult", "StepSettings", "TrainingStep"]


class StepResult(NamedTuple):
    loss: Tensor
    grad_norm: Tensor  # before clipping
    accuracy: Tensor


class TrainingStep:
    def __init__(self, model: PreTrainedModel, settings: StepSettings, device: torch.device) -> None:
        self.model = model.to(device).train()
        self.report = accelerate(model)
        self.groups = group_parameters(model, settings)
        self._settings = settings
        self._device = device
        # By default cuBLAS may round the parts of a long sum to bf16.
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        if settings.gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
            # Only reentrant checkpointing needs it, and it would send a backward pass through frozen parts.
            model.disable_input_require_grads()

        on_gpu = device.type == "cuda"
        self._copy_stream = torch.cuda.Stream(device) if on_gpu else None
        # A wrapped module's gradients go through autograd, which a replay would leave out.
        replays = (
            on_gpu and settings.cuda_graphs and not (settings.gradient_checkpointing or self.report.skipped)
        )
        self.graphs = Graphs(device) if replays else None
        if settings.deterministic:
            torch.use_deterministic_algorithms(True)
            torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]

        trained = [
            (name, p, group.learning_rate)
            for group in self.groups
            if group.trains
            for name, p in group.parameters.items()
        ]
        self._names = [name for name, _, _ in trained]
        # Masters start from the weights as loaded, which may be finer than bf16.
        exact = [
            p.data if settings.precision == "bf16" and p.dtype != torch.bfloat16 else None
            for _, p, _ in trained
        ]
        for parameter in model.parameters():
            parameter.data = parameter.data.to(
                torch.float32 if settings.precision == "fp32" else torch.bfloat16
            ).contiguous()
        self._optimizer = AdamW(
            [(p, rate, settings.weight_decay if p.dim() > 1 else 0.0) for _, p, rate in trained],
            master_weights=settings.precision == "bf16",
            betas=(settings.adam_beta1, settings.adam_beta2),
            epsilon=settings.adam_epsilon,
            max_grad_norm=settings.max_grad_norm,
            seed=settings.seed,
        )
        for master, values in zip(self._optimizer.masters, exact, strict=True):
            if values is not None:
                master.copy_(values)

    def run(self, batches: Sequence[PackedBatch], lr_factor: float = 1.0) -> StepResult:
        loss, accuracy = self.accumulate(batches)
        return StepResult(loss, self._optimizer.step(lr_factor), accuracy)

    def accumulate(self, batches: Sequence[PackedBatch]) -> tuple[Tensor, Tensor]:
        """Forward and backward. The loss is the sum over labelled tokens, divided once by their number."""
        labelled = max(1, sum(batch.labelled for batch in batches))
        balance = self._settings.moe_aux_loss_coef / max(1, len(batches))
        total, correct = torch.zeros(2, device=self._device)
        with self._optimizer.collecting():
            for batch in batches:
                current = Pass(
                    self._on_device(batch),
                    needs_load=balance != 0,
                    label_smoothing=self._settings.label_smoothing,
                )
                current.runner = self.graphs
                loss = self.model(num_items_in_batch=labelled, skip_logits=True, **{PASS: current}).loss
                if current.loads:
                    loss = loss + balance * balance_loss(current.loads, batch.tokens)
                # With the language model frozen, a batch of text alone reaches nothing that trains.
                if loss.requires_grad:
                    loss.backward()
                    self._optimizer.absorb()
                total, correct = total + loss.detach(), correct + current.correct
        return total, correct / labelled

    def _on_device(self, batch: PackedBatch) -> PackedBatch:
        """The host runs ahead, so on a stream of its own the copy overlaps the micro-batch before."""
        if self._copy_stream is None:
            return batch.to(self._device)
        with torch.cuda.stream(self._copy_stream):
            moved = batch.to(self._device)
        compute = torch.cuda.current_stream(self._device)
        compute.wait_stream(self._copy_stream)
        moved.record_stream(compute)
        return moved

    def gradients(self) -> dict[str, Tensor]:
        """What `accumulate` has added up since the last update, unclipped."""
        pairs = zip(self._names, self._optimizer.gradients, strict=True)
        return {name: gradient.tensor for name, gradient in pairs if gradient.written}
