"""Plans each micro-batch's recomputation and offloading during a run, with the memory model in csrc/plan."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import nn

from tigon.config.step_settings import OffloadSetting, RecomputeSetting, StepSettings
from tigon.metrics.flops import BatchCounts
from tigon.models.families import spec_of
from tigon.models.recompute import Recompute
from tigon.ops.fp8.recipes import gemm_kernels
from tigon.ops.library import kernel_path, kernels
from tigon.plan.choice import GATHER_POLICIES, GatherPolicy, describe_activations
from tigon.plan.fields import encode, integer_template, members_by_name
from tigon.plan.shapes import BatchShape, backward_blocks, model_shape

RECOMPUTE_LEVELS = members_by_name(Recompute)
_BATCH_TEMPLATE = integer_template(BatchShape._fields)


class RankShard(NamedTuple):
    """What one rank has of a model and of each micro-batch. csrc/plan/rank_shard.h explains the fields."""

    layers: Sequence[int] | None = None  # The text layers of its pipeline stages. None stands for all.
    is_first: bool = True
    is_last: bool = True
    sequence_ranks: int = 1
    tp_size: int = 1
    expert_ranks: int = 1
    in_flight: int = 1
    gathers_tokens: bool = False


class HostLink(NamedTuple):
    """An idle link to the host, and the memory behind it. csrc/plan/activation_plan.h explains the fields."""

    flops_per_byte: float = 0.0
    pinnable_bytes: float = 0.0


class EarlyOffload(NamedTuple):
    """The first layers that offload in place of recomputing. csrc/plan/memory.h explains the fields."""

    blocks: int
    window: int
    host_bytes: int


class BlockLevels(NamedTuple):
    """An activation plan as csrc/plan returns it, with the name of each block's recompute level."""

    text: list[str]
    vision: list[str]
    offloads: bool
    saves_states: bool
    saves_inputs: bool
    early_offload: dict[str, int]


@dataclass(frozen=True)
class ActivationPlan:
    """What one micro-batch recomputes and offloads, and the memory that its activations then need."""

    levels: dict[nn.Module, Recompute]  # Blocks that recompute no GEMM are left out.
    offloads: bool
    needed_bytes: int
    fits: bool
    saves_states: bool  # Whether the mixers save what their backward pass would recompute.
    saves_inputs: bool  # Whether the dense blocks save their norms' and activations' outputs.
    early_offload: EarlyOffload

    @property
    def saves_memory(self) -> bool:
        """Whether any block recomputes a GEMM or offloads."""
        return bool(self.levels or self.offloads or self.early_offload.blocks)

    def __str__(self) -> str:
        return describe_activations(Counter(self.levels.values()), self.offloads, self.early_offload.blocks)


def requested_level(recompute: RecomputeSetting) -> Recompute | None:
    """Returns the level that the `recompute` key demands, or None if the planner is to choose."""
    return None if recompute == "auto" else RECOMPUTE_LEVELS[recompute]


def requested_offload(offload: OffloadSetting, what: OffloadSetting) -> bool | None:
    """Returns whether the `offload` key demands that `what` is offloaded, or None if the planner chooses."""
    return None if offload == "auto" else offload in (what, "all")


class ActivationPlanner:
    """Fits one rank's micro-batches into a memory budget. It reads `requires_grad` once, at construction."""

    def __init__(
        self, model: Any, settings: StepSettings, device: torch.device, shard: RankShard | None = None
    ) -> None:
        spec, shard = spec_of(model), shard or RankShard()
        all_layers = spec.layers_of(model)
        layers = [all_layers[index] for index in shard.layers or range(len(all_layers))]
        self.blocks: list[nn.Module] = [*(spec.vision_blocks_of(model) if shard.is_first else ()), *layers]
        backward_layers, vision_blocks = backward_blocks(model)
        layers = backward_layers if shard.layers is None else layers
        vision_blocks = vision_blocks if shard.is_first else []
        self._planned_blocks = [*layers, *vision_blocks]
        self._model_shape = partial(
            model_shape,
            model,
            layers,
            len(vision_blocks),
            is_fp32=settings.precision == "fp32",
            kernel_path=kernel_path(device),
            emulates_fp8=gemm_kernels(settings.fp8_recipe, device) == "emulated",
            drops_unread_rows=settings.drops_unread_rows,
        )
        self._fields: dict[str, object] = {
            "shard": {name: value for name, value in shard._asdict().items() if name != "layers"},
            "recompute": requested_level(settings.recompute),
            # Offloading handles one micro-batch at a time.
            "offloads": shard.in_flight == 1 and requested_offload(settings.offload, "activations"),
        }
        self._link = HostLink()
        self.read_model()

    def read_model(self) -> None:
        """Makes later plans follow the model as it is now, as after a change of its precision."""
        # All that is the same for every micro-batch is encoded once, since `plan` runs in every step.
        self._setup = encode(self._fields | {"model": self._model_shape(), "host_link": self._link})

    def use_host_link(self, link: HostLink) -> None:
        """Lets later plans offload their first layers over this link."""
        self._link = link
        self.read_model()

    def offload_windows(self, plan: ActivationPlan) -> dict[nn.Module, int]:
        """Returns the blocks that take part in offloading, each with its window, which is 0 if it stays."""
        if plan.offloads:
            return dict.fromkeys(self.blocks, 1)
        blocks, window, _ = plan.early_offload
        return {
            block: window * (index < blocks)
            for index, block in enumerate(self._planned_blocks[: blocks + window])
        }

    def plan(self, batch: BatchCounts, memory_budget: int) -> ActivationPlan:
        """Returns the plan that fits with the least recomputation, or else the one that needs least."""
        encoded, needed = kernels.plan_activations(self._setup, _encode_batch(batch), memory_budget)
        recomputed, offloads, states, inputs, early_offload = _decode_plan(encoded)
        levels = {self._planned_blocks[index]: level for index, level in recomputed}
        return ActivationPlan(
            levels, offloads, needed, needed <= memory_budget, states, inputs, early_offload
        )

    def gather_policy(
        self, batch: BatchCounts, memory_budget: int, model_bytes: int, block_bytes: int
    ) -> GatherPolicy:
        """Chooses which sharded weights stay gathered through a step: the model's, the blocks', or none.

        The last two arguments are the memory that the first two policies take. A size of 0 rules one out.
        """
        gathered = encode({"model_bytes": model_bytes, "block_bytes": block_bytes})
        policy = kernels.plan_gather_policy(self._setup, _encode_batch(batch), memory_budget, gathered)
        return GATHER_POLICIES[json.loads(policy)]


def _encode_batch(batch: BatchCounts) -> str:
    return _BATCH_TEMPLATE % BatchShape.of(
        batch.labelled, batch.sample_lengths, batch.frame_lengths, batch.shared_lengths
    )


@lru_cache(maxsize=256)  # A run's micro-batches get few different plans.
def _decode_plan(encoded: str) -> tuple[tuple[tuple[int, Recompute], ...], bool, bool, bool, EarlyOffload]:
    """Returns the index and level of each block that recomputes, and the plan's other fields."""
    plan = BlockLevels(**json.loads(encoded))
    levels = enumerate(RECOMPUTE_LEVELS[name] for name in plan.text + plan.vision)
    recomputed = tuple((index, level) for index, level in levels if level)
    return recomputed, plan.offloads, plan.saves_states, plan.saves_inputs, EarlyOffload(**plan.early_offload)
