"""Stock transformers in a lean training loop, which the other peers build on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from tigon.bench.samples import StepSamples
from tigon.bench.systems.base import Outcome, Setting, System, Trainer, step_settings
from tigon.bench.workloads import Case
from tigon.finetune.lora import add_adapters
from tigon.finetune.param_groups import group_parameters
from tigon.models.batch import IGNORED_LABEL, Sample


class Stock(System):
    name = "transformers"

    def settings(self, case: Case) -> list[Setting]:
        # Without a packed layout, samples of unequal length are faster one by one than padded.
        return [Setting(one_sample_at_a_time=case.lengths_vary and len(case.workload.micro_batch) > 1)]

    def describe(self, case: Case, setting: Setting) -> str:
        parts = ["flash attention" if case.fresh_shapes else "cuDNN attention"]
        if setting.one_sample_at_a_time:
            parts.append("one sample a micro-batch")
        if setting.checkpointing:
            parts.append("checkpointing")
        return ", ".join(parts)

    def trainer(self, model: PreTrainedModel, case: Case, setting: Setting, device: torch.device) -> Trainer:
        return StockTrainer(model, case, setting, device)


def attention_kernels(case: Case) -> list[SDPBackend]:
    """cuDNN is the fastest, but plans anew at every length that it has not seen."""
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return others if case.fresh_shapes else [SDPBackend.CUDNN_ATTENTION, *others]


def set_up(model: Any, case: Case, setting: Setting) -> list[torch.nn.Parameter]:
    """Adapts, checkpoints, freezes and casts. Returns what trains."""
    if case.workload.lora:
        add_adapters(model, case.workload.lora, step_settings(case))
    if setting.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        # The hook that this removes would send a backward pass through a frozen vision tower.
        model.disable_input_require_grads()
    group_parameters(model, step_settings(case))
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if case.precision == "bf16":
        for parameter in parameters:
            parameter.data = parameter.data.float()
    return parameters


def pad(samples: Sequence[Sample]) -> dict[str, torch.Tensor]:
    input_ids = pad_sequence([sample.input_ids for sample in samples], batch_first=True)
    labels = pad_sequence([s.labels for s in samples], batch_first=True, padding_value=IGNORED_LABEL)
    tensors = {"input_ids": input_ids, "labels": labels}
    if grids := [s.image_grid_thw for s in samples if s.image_grid_thw is not None]:
        tensors["image_grid_thw"] = torch.cat(grids)
        tensors["pixel_values"] = torch.cat([s.pixel_values for s in samples if s.pixel_values is not None])
    return tensors


class _MicroBatch(NamedTuple):
    tensors: dict[str, torch.Tensor]
    labelled: int


class StockTrainer:
    """Gradient accumulation, clipping and fused AdamW, with nothing of its own read back from the GPU."""

    def __init__(self, model: Any, case: Case, setting: Setting, device: torch.device) -> None:
        self._model = model.train()
        self._device = device
        self._one_sample_at_a_time = setting.one_sample_at_a_time
        self._settings = step_settings(case)
        self._autocast = case.precision == "bf16"

        self._attention = attention_kernels(case)
        self._parameters = set_up(model, case, setting)
        self._optimizer = torch.optim.AdamW(
            self._parameters,
            lr=self._settings.learning_rate,
            weight_decay=self._settings.weight_decay,
            fused=True,
        )

    def prepare(self, samples: StepSamples) -> Callable[[], Outcome]:
        if self._one_sample_at_a_time:
            samples = [[sample] for micro_batch in samples for sample in micro_batch]
        return partial(self._step, [self._collate(micro_batch) for micro_batch in samples])

    def _mean_loss(self, tensors: dict[str, torch.Tensor]) -> torch.Tensor:
        loss: torch.Tensor = self._model(**tensors, use_cache=False).loss
        return loss

    def _step(self, batches: Sequence[_MicroBatch]) -> Outcome:
        labelled = sum(batch.labelled for batch in batches)
        total = torch.zeros((), device=self._device)
        with sdpa_kernel(self._attention, set_priority=True):
            for batch in batches:
                tensors = {key: t.to(self._device, non_blocking=True) for key, t in batch.tensors.items()}
                with torch.autocast(self._device.type, torch.bfloat16, enabled=self._autocast):
                    loss = self._mean_loss(tensors) * (batch.labelled / labelled)
                torch.autograd.backward(loss)
                total += loss.detach()
        grad_norm = torch.nn.utils.clip_grad_norm_(self._parameters, self._settings.max_grad_norm)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return Outcome(total, grad_norm)

    def _collate(self, samples: Sequence[Sample]) -> _MicroBatch:
        """Padding on the right needs no mask under causal attention, and a mask would slow attention."""
        tensors = pad(samples)
        input_ids, labels = tensors["input_ids"], tensors["labels"]
        if "pixel_values" in tensors:
            # Tigon's positions are made by the data loader, so the peers' are too.
            is_image = (input_ids == self._model.config.image_token_id).int()
            tensors["position_ids"], _ = self._model.model.get_rope_index(
                input_ids, mm_token_type_ids=is_image, image_grid_thw=tensors["image_grid_thw"]
            )
        if self._device.type == "cuda":
            tensors = {key: tensor.pin_memory() for key, tensor in tensors.items()}
        return _MicroBatch(tensors, labelled=int((labels[:, 1:] != IGNORED_LABEL).sum()))
