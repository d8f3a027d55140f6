"""The arithmetic that a training step cannot avoid, and the GPU's peak to hold it against."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from tigon.models.adapters import active_copy
from tigon.models.families import deepstack_mergers

# Dense bf16 TFLOP/s from NVIDIA's data sheets. A card takes the first entry whose words are all in
# its name, so the slower variants of a chip come before the chip.
_PEAK_TFLOPS = {
    "H100 PCIe": 756.0,
    "H100 NVL": 835.0,
    "H100": 989.0,
    "H200 NVL": 835.0,
    "H200": 989.0,
    "GH200": 989.0,
    "H800 PCIe": 756.0,
    "H800": 989.0,
    "A100": 312.0,
    "A800": 312.0,
    "B200": 2250.0,
    "GB200": 2500.0,
    "L40S": 362.0,
}


def peak_flops(device: torch.device | str) -> float | None:
    """The device's dense bf16 peak in FLOP/s, or None for a CPU or a GPU that is not listed."""
    if torch.device(device).type != "cuda":
        return None
    words = set(torch.cuda.get_device_name(device).replace("-", " ").split())
    return next((peak * 1e12 for name, peak in _PEAK_TFLOPS.items() if words >= set(name.split())), None)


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
    """

    def __init__(self, model: nn.Module) -> None:
        stock: Any = model
        backbone = stock.model
        text = getattr(backbone, "language_model", backbone)
        config = text.config

        self._vision = _Stack()
        media_trains = hasattr(backbone, "visual") and self._add_vision(backbone.visual)

        self._text = _Stack(backward=_trains(text.embed_tokens))
        expert_share = getattr(config, "num_experts_per_tok", 1) / getattr(config, "num_experts", 1)
        for layer in text.layers:
            width = (
                config.num_attention_heads * layer.self_attn.head_dim if hasattr(layer, "self_attn") else 0
            )
            self._text.add_layer(layer, width / 2, media_trains, expert_share)

        hidden_trains = self._text.backward or _trains(text.norm)
        self._per_label = _product_flops(
            active_copy(stock.lm_head).parameters(), input_gradient=hidden_trains
        )

    def __call__(self, batch: BatchCounts) -> float:
        return (
            self._vision.flops(batch.frame_lengths)
            + self._text.flops(batch.sample_lengths)
            + self._per_label * batch.labelled
        )

    def work(self, batches: Sequence[BatchCounts]) -> Work:
        lengths = [length for batch in batches for length in batch.sample_lengths]
        return Work(sum(lengths), sum(map(self, batches)), len(lengths))

    def _add_vision(self, tower: Any) -> bool:
        """Counts the tower and its mergers; says whether their output needs a gradient."""
        stack = self._vision
        stack.per_token += _product_flops([tower.patch_embed.proj.weight], input_gradient=False)
        stack.backward = _trains(tower.patch_embed) or _trains(tower.pos_embed)
        for block in tower.blocks:
            stack.add_layer(block, tower.config.hidden_size)
        for merger in (tower.merger, *deepstack_mergers(tower)):
            flops = _product_flops(merger.parameters(), input_gradient=stack.backward or _trains(merger))
            stack.per_token += flops / tower.spatial_merge_unit
        return _trains(tower)


class _Stack:
    """The cost of a stack of layers: a part for each token, and one for each pair of tokens in a sequence."""

    def __init__(self, backward: bool = False) -> None:
        self.backward = backward  # Whether the backward pass reaches the layers added so far.
        self.per_token = 0.0
        self.per_pair = 0.0

    def add_layer(
        self, layer: nn.Module, attention_width: float, input_trains: bool = False, expert_share: float = 1.0
    ) -> None:
        self.backward = self.backward or input_trains or _trains(layer)
        dense = [weight for name, weight in layer.named_parameters() if ".experts." not in name]
        experts = [weight for name, weight in layer.named_parameters() if ".experts." in name]
        self.per_token += _product_flops(dense, input_gradient=self.backward)
        self.per_token += _product_flops(experts, input_gradient=self.backward) * expert_share
        # Scores and weighted values are two products; their gradients are four more.
        self.per_pair += 2 * attention_width * (6 if self.backward else 2)
        if block := getattr(layer, "linear_attn", None):
            # The delta rule reads its state twice and writes it once.
            self.per_token += 2 * block.value_dim * block.head_k_dim * (9 if self.backward else 3)

    def flops(self, lengths: Sequence[int]) -> float:
        return sum(length * (self.per_token + length * self.per_pair) for length in lengths)


def _product_flops(weights: Iterable[torch.Tensor], *, input_gradient: bool) -> float:
    """FLOPs for one row: a product forward, and one more for each gradient that is needed."""
    return sum(2.0 * w.numel() * (1 + input_gradient + w.requires_grad) for w in weights if w.ndim >= 2)


def _trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
