"""Fits each micro-batch into the device, with the memory model in csrc/plan."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from tigon.models.adapters import active_copy
from tigon.models.families import deepstack_mergers, head_size
from tigon.models.holding import Recompute
from tigon.ops.library import kernel_path, kernels
from tigon.ops.loss import chunk_rows_for
from tigon.train.settings import StepSettings
from tigon.train.throughput import BatchCounts

# For the allocator's gaps, libraries' workspaces and what the model leaves out.
_MARGIN_BYTES = 2**29
_MARGIN_SHARE = 0.01
_NO_LIMIT = 2**62
_REPEATED = {
    Recompute.MLP: "the MLP's first product",
    Recompute.PRODUCTS: "all but attention",
    Recompute.LAYER: "everything",
}


class _StackShape(NamedTuple):
    """The fields of csrc/plan/memory.h's, in order."""

    blocks: int = 0
    width: int = 0
    query_width: int = 0
    key_width: int = 0
    heads: int = 0
    inner_width: int = 0
    is_gated: bool = False
    experts: int = 0
    top_k: int = 1
    rows: int = 0
    attended_pairs: int = 0
    guest_rows: int = 0
    pooled_rows: int = 0
    gates_attention: bool = False
    shared_width: int = 0
    recurrent_blocks: int = 0
    recurrent_key_width: int = 0
    recurrent_value_width: int = 0
    recurrent_head_size: int = 0
    recurs_on_tensor_cores: bool = False

    def holding(self, lengths: Sequence[int], ranks: int, *, causal: bool) -> "_StackShape":
        pairs = sum(n * n for n in lengths) // (1 + causal)
        # The tower's ranks take whole frames.
        rows = max(-(-sum(lengths) // ranks), 0 if causal else max(lengths, default=0))
        return self._replace(rows=rows, attended_pairs=pairs // ranks)


class Portion(NamedTuple):
    """What one rank has of a model and of each micro-batch."""

    layers: Sequence[int] | None = None
    is_first: bool = True
    is_last: bool = True
    sharing: int = 1
    ways: int = 1
    guests: float = 0.0  # rows that come to its experts, for each of its own
    in_flight: int = 1


@dataclass(frozen=True)
class Plan:
    levels: dict[nn.Module, Recompute]  # of the blocks that repeat something
    offloads: bool
    needed_bytes: int
    fits: bool

    def __str__(self) -> str:
        counts = sorted(Counter(self.levels.values()).items())
        repeats = ", ".join(f"{count} blocks repeat {_REPEATED[level]}" for level, count in counts)
        return (repeats or "no product is repeated") + (
            "; activations wait on the host" if self.offloads else ""
        )


def room_on(device: torch.device) -> int:
    """The bytes that this process can still allocate, less a margin. The CPU's memory is not planned."""
    if device.type != "cuda":
        return _NO_LIMIT
    free, total = torch.cuda.mem_get_info(device)
    allowed = torch.cuda.get_per_process_memory_fraction(device) * total
    ours = int(min(allowed, free + torch.cuda.memory_reserved(device)))
    return ours - torch.cuda.memory_allocated(device) - _MARGIN_BYTES - int(_MARGIN_SHARE * ours)


class Planner:
    """It reads `requires_grad` once, at construction."""

    def __init__(
        self, model: Any, settings: StepSettings, device: torch.device, portion: Portion | None = None
    ) -> None:
        self._portion = portion = portion or Portion()
        text = getattr(model.model, "language_model", model.model)
        tower = getattr(model.model, "visual", None) if portion.is_first else None
        layers = [text.layers[index] for index in portion.layers or range(len(text.layers))]
        self.blocks: list[nn.Module] = [*(tower.blocks if tower else ()), *layers]
        before = [text.embed_tokens, *([tower] if tower else [])]
        self._layers = _reached(layers, before) if portion.layers is None else layers
        self._vision_blocks = _reached(tower.blocks, [tower.patch_embed, tower.pos_embed]) if tower else []
        is_tuned = kernel_path(device) == "hopper" and settings.precision != "fp32"
        self._text = _text_shape(text.config, self._layers, is_tuned)
        self._vision = _vision_shape(tower.config, len(self._vision_blocks)) if tower else _StackShape()
        self._element_bytes = 4 if settings.precision == "fp32" else 2
        self._vocabulary = text.config.vocab_size // portion.ways
        self._head_trains = active_copy(model.lm_head).weight.requires_grad
        self._patch_width = tower.patch_embed.proj.weight[0].numel() if tower else 0
        self._mergers = 1 + len(deepstack_mergers(tower)) if tower else 0
        self._gathers = is_tuned and self._text.inner_width % 64 == 0
        self._level = None if settings.recompute == "auto" else Recompute[settings.recompute.upper()].value
        self._offloads = None if settings.offload == "auto" else settings.offload in ("activations", "all")
        if portion.in_flight > 1:  # Offloading follows one micro-batch at a time.
            self._offloads = False

    def plan(self, batch: BatchCounts, room: int) -> Plan:
        portion = self._portion
        frames = batch.frame_lengths if portion.is_first else ()
        vision = self._vision.holding(frames, portion.sharing, causal=False)
        text = self._text.holding(batch.sample_lengths, portion.sharing, causal=True)
        pooled = text.rows * portion.ways * (1 if text.experts else 2) if portion.ways > 1 else 0
        labelled = min(batch.labelled, text.rows * portion.ways) * portion.is_last
        blocks = [*self._layers, *(self._vision_blocks if vision.rows else ())]
        shape = [
            *text._replace(guest_rows=int(text.rows * portion.guests), pooled_rows=pooled),
            *(vision if vision.rows else _StackShape()),
            self._element_bytes,
            self._vocabulary,
            labelled,
            chunk_rows_for(labelled, self._text.width, self._element_bytes, self._head_trains),
            self._head_trains,
            self._patch_width,
            self._mergers,
            self._gathers,
            portion.in_flight,
        ]
        levels, offloads, needed = kernels.plan_saving(
            list(map(int, shape)), room, self._level, self._offloads
        )
        raised = {block: Recompute(level) for block, level in zip(blocks, levels, strict=True) if level}
        return Plan(raised, offloads, needed, needed <= room)


def _trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _reached(stack: Sequence[nn.Module], before: Sequence[nn.Module]) -> list[nn.Module]:
    """The blocks that the backward pass goes through."""
    blocks = list(stack)
    if any(map(_trains, before)):
        return blocks
    return next((blocks[index:] for index, block in enumerate(blocks) if _trains(block)), [])


def _text_shape(config: Any, layers: Sequence[Any], is_tuned: bool) -> _StackShape:
    heads, size, experts = config.num_attention_heads, head_size(config), getattr(config, "num_experts", 0)
    recurrent = [layer.linear_attn for layer in layers if hasattr(layer, "linear_attn")]
    shape = _StackShape(
        len(layers),
        config.hidden_size,
        heads * size,
        config.num_key_value_heads * size,
        heads,
        config.moe_intermediate_size if experts else config.intermediate_size,
        is_gated=True,
        experts=experts,
        top_k=config.num_experts_per_tok if experts else 1,
        gates_attention=hasattr(config, "linear_num_key_heads"),
        shared_width=getattr(config, "shared_expert_intermediate_size", 0),
    )
    if not recurrent:
        return shape
    block = recurrent[0]
    return shape._replace(
        recurrent_blocks=len(recurrent),
        recurrent_key_width=block.key_dim,
        recurrent_value_width=block.value_dim,
        recurrent_head_size=block.head_k_dim,
        recurs_on_tensor_cores=is_tuned and block.head_k_dim == block.head_v_dim == 128,
    )


def _vision_shape(config: Any, blocks: int) -> _StackShape:
    width = config.hidden_size
    return _StackShape(blocks, width, width, width, config.num_heads, config.intermediate_size)
