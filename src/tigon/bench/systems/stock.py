"""Stock transformers on padded batches, which the other peers build on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from tigon.bench.samples import StepSamples
from tigon.bench.systems.base import Setting, System, TrainingLoop, step_settings
from tigon.bench.workloads import Case
from tigon.models.batch import IGNORED_LABEL, Sample
from tigon.profile.stock_loop import StepOutput, StockLoop


class Stock(System):
    """transformers with SDPA attention."""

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

    def trainer(
        self, model: PreTrainedModel, case: Case, setting: Setting, device: torch.device
    ) -> TrainingLoop:
        return StockTrainer(model, case, setting, device)


def pad(samples: Sequence[Sample]) -> dict[str, torch.Tensor]:
    """Returns the samples as a model's keyword arguments, padded on the right."""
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
    """Feeds padded batches to the stock loop, and takes the loss from the model's own forward pass."""

    def __init__(self, model: Any, case: Case, setting: Setting, device: torch.device) -> None:
        self._model, self._device = model, device
        self._one_sample_at_a_time = setting.one_sample_at_a_time
        self._loop = StockLoop(
            model,
            step_settings(case),
            device,
            checkpointing=setting.checkpointing,
            shapes_repeat=not case.fresh_shapes,
        )

    def prepare(self, samples: StepSamples) -> Callable[[], StepOutput]:
        if self._one_sample_at_a_time:
            samples = [[sample] for micro_batch in samples for sample in micro_batch]
        batches = [self._collate(micro_batch) for micro_batch in samples]
        labelled = sum(batch.labelled for batch in batches)
        return partial(self._loop.step, [partial(self._share_of_loss, batch, labelled) for batch in batches])

    def _share_of_loss(self, batch: _MicroBatch, labelled: int) -> torch.Tensor:
        tensors = {key: tensor.to(self._device, non_blocking=True) for key, tensor in batch.tensors.items()}
        return self._mean_loss(tensors) * (batch.labelled / labelled)

    def _mean_loss(self, tensors: dict[str, torch.Tensor]) -> torch.Tensor:
        loss: torch.Tensor = self._model(**tensors, use_cache=False).loss
        return loss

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
