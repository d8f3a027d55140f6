"""The arithmetic that a training step cannot avoid, and the GPU's peak to hold it against."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from tigon.models.fp8 import marked_modules
from tigon.models.patch.adapters import active_copy
from tigon.models.spec import deepstack_mergers
from tigon.models.trace_ranges import Part, feed_forward_part
from tigon.runtime.gpus import recognize

FP8_SPEED = 1273 / 705  # What an H100 sustains on a large product, over the same in bf16.


def peak_flops(device: torch.device | str) -> float | None:
    """The device's dense bf16 peak in FLOP/s, or None for a CPU or a GPU that is not listed."""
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


class Counts(NamedTuple):
    labelled: int = 0
    sample_lengths: Sequence[int] = ()
    frame_lengths: Sequence[int] = ()


class Work(NamedTuple):
    tokens: int = 0
    flops: float = 0.0
    samples: int = 0


class FlopCounter:
    """Counts the necessary FLOPs of a batch's forward and backward pass.

    Only matrix products count. Nothing is recomputed, causal attention is halved, a token visits only
    its own experts, and the head sees only labelled rows. A frozen weight has no gradient, and the
    backward pass stops at the first module that trains. `requires_grad` is read once, at construction.

    For a `limit` on time, those in FP8 count as the bf16 FLOPs that take as long.
    """

    def __init__(self, model: nn.Module, *, limit: bool = False) -> None:
        stock: Any = model
        backbone = stock.model
        text = getattr(backbone, "language_model", backbone)
        config = text.config

        self._vision = _Stack()
        media_trains = hasattr(backbone, "visual") and self._add_vision(backbone.visual)

        in_fp8 = {id(p) for module in marked_modules(text) if limit for p in module.parameters(recurse=False)}
        self._text = _Stack(trains(text.embed_tokens), in_fp8)
        expert_share = getattr(config, "num_experts_per_tok", 1) / getattr(config, "num_experts", 1)
        for layer in text.layers:
            width = (
                config.num_attention_heads * layer.self_attn.head_dim if hasattr(layer, "self_attn") else 0
            )
            self._text.add_layer(layer, width / 2, media_trains, expert_share)

        hidden_trains = self._text.backward or trains(text.norm)
        self._per_label = _product_flops(
            active_copy(stock.lm_head).parameters(), input_gradient=hidden_trains
        )

    def __call__(self, batch: BatchCounts) -> float:
        return (
            self._vision.flops(batch.frame_lengths)
            + self._text.flops(batch.sample_lengths)
            + self._per_label * batch.labelled
        )

    def by_part(self, batch: BatchCounts) -> dict[Part, float]:
        lengths = batch.sample_lengths
        parts = {part: flops * sum(lengths) for part, flops in self._text.side_parts.items()}
        return parts | {
            Part.VISION: self._vision.flops(batch.frame_lengths),
            Part.ATTENTION: self._text.flops(lengths) - sum(parts.values()),
            Part.LOSS: self._per_label * batch.labelled,
        }

    def work(self, batches: Sequence[BatchCounts]) -> Work:
        lengths = [length for batch in batches for length in batch.sample_lengths]
        return Work(sum(lengths), sum(map(self, batches)), len(lengths))

    def _add_vision(self, tower: Any) -> bool:
        """Counts the tower and its mergers; says whether their output needs a gradient."""
        stack = self._vision
        stack.per_token += _product_flops([tower.patch_embed.proj.weight], input_gradient=False)
        stack.backward = trains(tower.patch_embed) or trains(tower.pos_embed)
        for block in tower.blocks:
            stack.add_layer(block, tower.config.hidden_size)
        for merger in (tower.merger, *deepstack_mergers(tower)):
            flops = _product_flops(merger.parameters(), input_gradient=stack.backward or trains(merger))
            stack.per_token += flops / tower.spatial_merge_unit
        return trains(tower)


class _Stack:
    """The cost of a stack of layers: a part for each token, and one for each pair of tokens in a sequence."""

    def __init__(self, backward: bool = False, in_fp8: Collection[int] = ()) -> None:
        self._in_fp8 = in_fp8
        self.backward = backward  # Whether the backward pass reaches the layers added so far.
        self.per_token = 0.0
        self.per_pair = 0.0
        self.side_parts: dict[Part, float] = defaultdict(float)  # What of `per_token` is not attention's.

    def add_layer(
        self, layer: nn.Module, attention_width: float, input_trains: bool = False, expert_share: float = 1.0
    ) -> None:
        self.backward = self.backward or input_trains or trains(layer)
        before = self.per_token
        feed_forward = 0.0
        for name, weight in layer.named_parameters():
            share = expert_share if ".experts." in name else 1.0
            share /= FP8_SPEED if id(weight) in self._in_fp8 else 1.0
            flops = _product_flops([weight], input_gradient=self.backward) * share
            self.per_token += flops
            feed_forward += flops * ("mlp" in name.split("."))
        self.side_parts[feed_forward_part(layer.mlp)] += feed_forward
        # Scores and weighted values are two products; their gradients are four more.
        self.per_pair += 2 * attention_width * (6 if self.backward else 2)
        if block := getattr(layer, "linear_attn", None):
            # The delta rule reads its state twice and writes it once.
            self.per_token += 2 * block.value_dim * block.head_k_dim * (9 if self.backward else 3)
            self.side_parts[Part.DELTA_RULE] += self.per_token - before - feed_forward

    def flops(self, lengths: Sequence[int]) -> float:
        return sum(length * (self.per_token + length * self.per_pair) for length in lengths)


def _product_flops(weights: Iterable[torch.Tensor], *, input_gradient: bool) -> float:
    """FLOPs for one row: a product forward, and one more for each gradient that is needed."""
    return sum(2.0 * w.numel() * (1 + input_gradient + w.requires_grad) for w in weights if w.ndim >= 2)


def trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
