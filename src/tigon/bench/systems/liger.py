"""transformers patched by liger-kernel."""

from __future__ import annotations

import torch
from transformers import PreTrainedModel

from tigon.bench import liger
from tigon.bench.systems.base import Setting, TrainingLoop
from tigon.bench.systems.stock import Stock, StockTrainer
from tigon.bench.workloads import Case
from tigon.models.families import spec_of


class Liger(Stock):
    """transformers with Liger's kernels and fused loss."""

    name = "liger"
    patches_swiglu = True

    def settings(self, case: Case) -> list[Setting]:
        settings = super().settings(case)
        if len(set(case.workload.micro_batch)) > 1:
            # Its launches are slow enough that a few padded batches can beat many short samples.
            settings.append(Setting(checkpointing=True))
        return settings

    def describe(self, case: Case, setting: Setting) -> str:
        return f"large loss chunks, {super().describe(case, setting)}"

    def trainer(
        self, model: PreTrainedModel, case: Case, setting: Setting, device: torch.device
    ) -> TrainingLoop:
        liger.load("transformers")._apply_liger_kernel_to_instance(model=model, swiglu=self.patches_swiglu)
        return _LigerTrainer(model, case, setting, device)


class _LigerTrainer(StockTrainer):
    def _mean_loss(self, tensors: dict[str, torch.Tensor]) -> torch.Tensor:
        chunking = liger.loss_chunking(
            tensors["labels"].numel(), spec_of(self._model).head_of(self._model).weight
        )
        output = self._model(**tensors, use_cache=False, chunk_mem_const=chunking)
        if output.logits is not None:
            raise RuntimeError("Liger returned logits, so its fused loss did not run")
        loss: torch.Tensor = output.loss
        return loss
