"""The FLOPs that a training step cannot avoid, and the GPU's peak: the two sides of MFU."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from tigon.models.families import spec_of
from tigon.models.fp8 import weights_in_fp8
from tigon.models.patch.adapters import active_copy
from tigon.models.spec import Dims, ModelSpec
from tigon.models.trace_ranges import Part
from tigon.runtime.gpus import recognize

FP8_SPEED = 1273 / 705  # What an H100 sustains on a large FP8 GEMM, over the same in bf16.


def peak_flops(device: torch.device | str) -> float | None:
    """Returns the device's dense bf16 peak in FLOP/s, or None for a CPU or a GPU that is not listed."""
    if torch.device(device).type != "cuda":
        return None
    gpu = recognize(torch.cuda.get_device_name(device))
    return gpu.tflops * 1e12 if gpu else None


class BatchCounts(Protocol):
    """What the count needs to know of a batch. A `PackedBatch` is one."""

    @property
    def labelled(self) -> int: ...
    @property
    def sample_lengths(self) -> Sequence[int]: ...
    @property
    def frame_lengths(self) -> Sequence[int]: ...
    @property
    def shared_lengths(self) -> Sequence[int]: ...


class Counts(NamedTuple):
    labelled: int = 0
    sample_lengths: Sequence[int] = ()
    frame_lengths: Sequence[int] = ()
    shared_lengths: Sequence[int] = ()

    @staticmethod
    def of(batch: BatchCounts) -> Counts:
        return Counts(batch.labelled, batch.sample_lengths, batch.frame_lengths, batch.shared_lengths)


def rows_in(batch: BatchCounts) -> int:
    """Returns the batch's tokens, of which those in a shared prefix count once."""
    return sum(batch.sample_lengths) - sum(batch.shared_lengths)


class Work(NamedTuple):
    """What some batches add to a run's totals."""

    tokens: int = 0
    flops: float = 0.0
    samples: int = 0


class FlopCounter:
    """Counts the necessary FLOPs of a batch's forward and backward pass.

    Only GEMMs count. Nothing is recomputed, a shared prefix counts once, causal attention is halved, a token
    visits only its own experts, and only labelled rows go on from the last layer's mixer to the head. A
    frozen weight has no gradient, and the backward pass stops at the first module that trains.
    `requires_grad` is read once, at construction.

    With `limit`, FLOPs in FP8 count as the bf16 FLOPs that take as long, which gives a lower bound on time.
    """

    def __init__(self, model: Any, *, limit: bool = False) -> None:
        spec = spec_of(model)
        dims = spec.dims(model.config)
        text = spec.text_of(model)

        self._vision = _StackFlops()
        if spec.multimodal:
            self._add_vision(spec, model)
        tower_trains = spec.multimodal and trains(spec.tower_of(model))

        in_fp8 = {id(weight) for weight in weights_in_fp8(text) if limit}
        self._text = _StackFlops(trains(spec.embedding_of(model)) or tower_trains, in_fp8)
        self._other_parts: dict[Part, float] = defaultdict(float)  # A token's FLOPs outside attention.
        self._saved_if_unread: dict[Part, float] = {}  # The FLOPs that a row without a label does not need.
        for layer in spec.layers_of(model):
            self._saved_if_unread = self._add_text_layer(spec, dims, layer)

        hidden_trains = self._text.backward or trains(text.get_submodule(spec.final_norm))
        head = active_copy(spec.head_of(model))
        self._per_label = _gemm_flops(head.parameters(), input_gradient=hidden_trains)

    def __call__(self, batch: BatchCounts) -> float:
        return (
            self._vision.flops(batch.frame_lengths)
            + self._text_flops(batch)
            + self._per_label * batch.labelled
            - sum(self._saved_if_unread.values()) * (rows_in(batch) - batch.labelled)
        )

    def by_part(self, batch: BatchCounts) -> dict[Part, float]:
        """Returns the same FLOPs, divided among the parts that the profiler times."""
        rows = rows_in(batch)
        parts = {part: flops * rows for part, flops in self._other_parts.items()}
        parts |= {
            Part.VISION: self._vision.flops(batch.frame_lengths),
            Part.ATTENTION: self._text_flops(batch) - sum(parts.values()),
            Part.LOSS: self._per_label * batch.labelled,
        }
        for part, flops in self._saved_if_unread.items():
            parts[part] -= flops * (rows - batch.labelled)
        return parts

    def work(self, batches: Sequence[BatchCounts]) -> Work:
        """Returns the tokens, FLOPs and samples of the batches together."""
        lengths = [length for batch in batches for length in batch.sample_lengths]
        return Work(sum(lengths), sum(map(self, batches)), len(lengths))

    def _text_flops(self, batch: BatchCounts) -> float:
        return self._text.flops(batch.sample_lengths) - self._text.flops(batch.shared_lengths)

    def _add_vision(self, spec: ModelSpec, model: Any) -> None:
        stack, config = self._vision, spec.vision_config(model.config)
        patch_embedding, position_table = spec.vision_embeddings_of(model)
        stack.per_token += _gemm_flops(
            [next(active_copy(patch_embedding).parameters())], input_gradient=False
        )
        stack.backward = trains(patch_embedding) or trains(position_table)
        for block in spec.vision_blocks_of(model):
            stack.add_block(block, config.hidden_size)
        for merger in spec.mergers_of(model):
            flops = _gemm_flops(merger.parameters(), input_gradient=stack.backward or trains(merger))
            stack.per_token += flops / config.spatial_merge_size**2

    def _add_text_layer(self, spec: ModelSpec, dims: Dims, layer: nn.Module) -> dict[Part, float]:
        """Returns a token's FLOPs after the layer's mixer, by part."""
        stack, before = self._text, self._text.per_token
        mixer = spec.mixer_of(layer)
        block = getattr(layer, mixer.name)
        # With nothing that trains before them, the weights that read the layer's input have no dgrad GEMM.
        is_first = not stack.backward and not trains(getattr(layer, mixer.norm))
        inputs = (getattr(block, each.name) for each in mixer.inputs if is_first)
        first = {w for each in inputs for w in each.parameters() if w.shape[-1] == dims.hidden_size}
        experts, delta_rule = spec.experts_of(layer), spec.linear_attention_of(layer)
        shares = {} if experts is None else dict.fromkeys(experts.parameters(), dims.top_k / dims.experts)
        # The causal mask halves attention.
        flops = stack.add_block(
            layer, dims.heads * dims.head_dim / 2 if delta_rule is None else 0, shares, first
        )
        feed_forward = sum(flops[weight] for weight in spec.mlp_of(layer).parameters())
        mlp_part = Part.MLP if experts is None else Part.EXPERTS
        self._other_parts[mlp_part] += feed_forward
        if delta_rule is not None:
            # The delta rule reads its state twice and writes it once.
            stack.per_token += 2 * delta_rule.value_dim * delta_rule.head_k_dim * (9 if stack.backward else 3)
            self._other_parts[Part.DELTA_RULE] += stack.per_token - before - feed_forward
        output = sum(flops[weight] for weight in getattr(block, mixer.output.name).parameters())
        return {Part.ATTENTION if delta_rule is None else Part.DELTA_RULE: output, mlp_part: feed_forward}


class _StackFlops:
    """The cost of a stack of blocks: a part for each token, and one for each pair of tokens in a sequence."""

    def __init__(self, backward: bool = False, in_fp8: Collection[int] = ()) -> None:
        self._in_fp8 = in_fp8
        self.backward = backward  # Whether the backward pass reaches the blocks added so far.
        self.per_token = 0.0
        self.per_pair = 0.0

    def add_block(
        self,
        block: nn.Module,
        attention_width: float,
        shares: Mapping[nn.Parameter, float] | None = None,
        without_dgrad: Collection[nn.Parameter] = frozenset(),
    ) -> dict[nn.Parameter, float]:
        """Returns each weight's FLOPs for a token. `shares` has those of which a token meets only a share."""
        self.backward = self.backward or trains(block)
        flops = {}
        for weight in block.parameters():
            share = (shares or {}).get(weight, 1.0) / (FP8_SPEED if id(weight) in self._in_fp8 else 1.0)
            has_dgrad = self.backward and weight not in without_dgrad
            flops[weight] = _gemm_flops([weight], input_gradient=has_dgrad) * share
            self.per_token += flops[weight]
        # Scores and weighted values are two GEMMs; their gradients are four more.
        self.per_pair += 2 * attention_width * (6 if self.backward else 2)
        return flops

    def flops(self, lengths: Sequence[int]) -> float:
        return sum(length * (self.per_token + length * self.per_pair) for length in lengths)


def _gemm_flops(weights: Iterable[torch.Tensor], *, input_gradient: bool) -> float:
    """Returns the FLOPs for one row: a GEMM forward, and one more for each gradient that is needed."""
    return sum(2.0 * w.numel() * (1 + input_gradient + w.requires_grad) for w in weights if w.ndim >= 2)


def trains(module: nn.Module) -> bool:
    """Returns whether any of the module's parameters needs a gradient."""
    return any(parameter.requires_grad for parameter in module.parameters())
