"""`tigon profile --compare`: the same steps on stock transformers, with padded batches and torch's AdamW."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from tigon.config.step_settings import StepSettings
from tigon.data.batching.loader import LoadedStep
from tigon.engine.step_queue import frozen_gc
from tigon.metrics.flops import FlopCounter
from tigon.models.batch import IGNORED_LABEL, PackedBatch, Patches
from tigon.models.families import spec_of
from tigon.models.head import balance_loss
from tigon.models.passes import Pass, PassContext, PassInputs, PassOutputs
from tigon.objectives.registry import objective_of
from tigon.ops import Selection
from tigon.ops.library import kernels
from tigon.profile.breakdown import Observations, persistent_bytes
from tigon.profile.recorder import Recorder, steps_to_trace
from tigon.profile.results import ComparedRun
from tigon.profile.roofline import Roofline
from tigon.profile.stock_loop import StockLoop
from tigon.profile.timing import time_steps
from tigon.profile.training import ProfiledRun
from tigon.runtime.timing import reset_peak_memory


class _OnPackedBatches(torch.nn.Module):
    """Gives a stock model the interface through which an objective calls an accelerated one."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self._top_k = spec_of(model).dims(model.config).top_k

    def get_base_model(self) -> Any:
        return self.model

    def forward(self, tigon_pass: Pass, num_items_in_batch: int = 1) -> PassOutputs:
        current, batch = tigon_pass, tigon_pass.batch
        assert batch.targets is not None
        routers = {"output_router_logits": True} if current.context.needs_router_loads else {}
        output = self.model(**self._inputs(batch), use_cache=False, **routers)
        token_rows = _token_rows(batch.sample_lengths).to(batch.token_ids.device, non_blocking=True)
        loads = [self._router_load(logits[token_rows]) for logits in output.router_logits] if routers else []

        # Like transformers' own loss, this takes the logits of every token in fp32.
        logits, rows = output.logits.flatten(0, 1).float(), batch.targets.rows.index
        labels = token_rows.new_full(logits.shape[:1], IGNORED_LABEL)
        labels[token_rows[rows]] = batch.targets.tokens.long()
        smoothing = 0.0 if current.wants_log_probs else current.context.label_smoothing
        losses = cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)[token_rows[rows]]
        outputs = PassOutputs(log_probs=-losses, correct=losses.new_zeros(()), router_loads=loads)
        weighted = losses if batch.label_weights is None else losses * batch.label_weights[rows]
        return outputs.replace(loss=weighted.sum() / num_items_in_batch)

    def _inputs(self, batch: PackedBatch) -> dict[str, Tensor]:
        """Padding on the right needs no mask under causal attention, and a mask would slow it."""

        def padded(rows: Tensor) -> Tensor:
            return pad_sequence(list(rows.long().split(list(batch.sample_lengths))), batch_first=True)

        config, ids = self.model.config, batch.token_ids
        if batch.patches is None:
            return {"input_ids": padded(ids)}
        return {
            "input_ids": padded(ids.masked_fill(ids < 0, config.image_token_id)),
            "position_ids": padded(batch.positions.T).permute(2, 0, 1),
            "pixel_values": self._pixels(batch.patches),
            "image_grid_thw": _grids(batch.patches),
        }

    def _pixels(self, patches: Patches) -> Tensor:
        if (scale := patches.scale) is None:
            return patches.pixels
        spec = spec_of(self.model)
        vision = spec.vision_config(self.model.config)
        shape = (vision.temporal_patch_size, vision.patch_size, spec.tower_of(self.model).dtype)
        floats: Tensor = kernels.normalize_pixels(patches.pixels, scale.means, scale.deviations, *shape)
        return floats

    def _router_load(self, logits: Tensor) -> Tensor:
        probabilities = logits.float().softmax(1)
        chosen = probabilities.topk(self._top_k).indices
        return torch.stack(
            [torch.zeros_like(probabilities).scatter_(1, chosen, 1).sum(0), probabilities.sum(0)]
        )


def with_whole_samples(batch: PackedBatch) -> PackedBatch:
    """Copies shared rows and their images back into each sample, as far as the stock model reads them."""
    if (forest := batch.boundaries.forest) is None or batch.targets is None:
        return batch
    rows, patches, weights = forest.row_of_token, batch.patches, batch.label_weights
    if patches and batch.features:
        features = batch.features.index[rows]
        patch_numbers = torch.arange(len(patches.pixels)).view(len(batch.features.inverse), -1)
        read = patch_numbers[features[features >= 0]].flatten()
        positions = patches.positions[:, read]
        lengths = (positions == 0).all(0).cumsum(0).bincount()[1:].tolist()  # A frame begins at its corner.
        patches = replace(
            patches, pixels=patches.pixels[read], positions=positions, frame_lengths=tuple(lengths)
        )
    labelled = Selection.of(forest.first_tokens.index[batch.targets.rows.index], len(rows))
    return replace(
        batch,
        token_ids=batch.token_ids[rows],
        positions=batch.positions[:, rows],
        targets=replace(batch.targets, rows=labelled),
        label_weights=None if weights is None else weights[rows],
        patches=patches,
        shared_lengths=(),
    )


def _token_rows(lengths: Sequence[int]) -> Tensor:
    """Returns the index of each real token in the flattened, padded batch."""
    return torch.cat([row * max(lengths) + torch.arange(length) for row, length in enumerate(lengths)])


def _grids(patches: Patches) -> Tensor:
    """Returns one image grid for each frame. The tower sees frames alone, so they can pass for images."""
    last = torch.tensor(patches.frame_lengths).cumsum(0) - 1
    sides = patches.positions[:, last].T.long() + 1
    return torch.nn.functional.pad(sides, (1, 0), value=1)


class StockStep:
    """Runs a run's packed batches and objective through the stock loop, at a learning rate of 0."""

    def __init__(self, model: Any, settings: StepSettings, device: torch.device, checkpointing: bool) -> None:
        self._settings, self._device = settings, device
        # A profile's few steps never repeat a shape, so cuDNN's planning would be unfair to them.
        self.loop = StockLoop(
            model,
            replace(settings, learning_rate=0.0),
            device,
            checkpointing=checkpointing,
            shapes_repeat=False,
        )
        self.model = _OnPackedBatches(model)
        self.losses: list[Tensor] = []
        self._balance_weight = settings.moe_aux_loss_coef * spec_of(model).has_experts
        objective = objective_of(settings)
        if self.loop.adapters and not objective.allows_dropout:
            self.loop.adapters.stop_dropout()
        self._loss = objective.build_loss(self._reference if objective.needs_reference else None)

    def run(self, loaded: LoadedStep) -> None:
        _, batches = loaded
        total = max(1, sum(map(self._loss.count, batches)))
        balance_weight = self._balance_weight / max(1, len(batches))
        forward_passes = (partial(self._forward, batch, total, balance_weight) for batch in batches)
        self.losses.append(self.loop.step(forward_passes).loss)

    def _forward(self, batch: PackedBatch, total: int, balance_weight: float) -> Tensor:
        smoothing = self._settings.label_smoothing
        context = PassContext(needs_router_loads=balance_weight != 0, label_smoothing=smoothing)
        output, outputs = self._loss.compute(self.model, PassInputs(batch.to(self._device)), context, total)
        if not outputs.router_loads:
            return output.loss
        return output.loss + balance_weight * balance_loss(outputs.router_loads, batch.tokens)

    @contextmanager
    def _reference(self) -> Iterator[Any]:
        """Yields the reference model. Nothing is learned, so the model is still its own reference."""
        adapters = None if self._settings.reference_has_adapter else self.loop.adapters
        with adapters.disabled() if adapters else nullcontext():
            yield self.model


def profile_stock(
    model: Any, settings: StepSettings, device: torch.device, ours: ProfiledRun, checkpointing: bool
) -> ComparedRun:
    """Times and traces the stock model on the batches that Tigon's profile ran."""
    step = StockStep(model, settings, device, checkpointing)
    trained = sum(parameter.numel() for parameter in step.loop.trained)
    roofline = Roofline(ours.profile.rates, FlopCounter(model), trained, settings.precision != "pure_bf16")
    warm_up, loaded = (
        [(planned, list(map(with_whole_samples, batches))) for planned, batches in steps]
        for steps in (ours.warm_up, ours.timed)
    )
    chosen = loaded[: steps_to_trace(device)]
    with closing(Recorder(step.model, device)) as recorder, frozen_gc():
        for each in warm_up:
            step.run(each)
        reset_peak_memory(device)
        step.losses.clear()
        timed = time_steps(iter(loaded), len(loaded), step.run, device)[1]
        loss = fmean(each.item() for each in step.losses)
        for each in chosen:
            with recorder.step():
                step.run(each)
    traced = [(each, batches) for each, (_, batches) in zip(recorder.steps, chosen, strict=True)]
    observed = Observations(device, roofline, [each._replace(wait=0.0) for each in timed], traced)
    return ComparedRun(
        "transformers on padded batches, with torch's AdamW" + " and checkpointing" * checkpointing,
        fmean(each.work for each in timed),
        observed.parts(),
        observed.memory(persistent_bytes(model, step.loop.optimizer, device)).peak,
        loss,
    )
