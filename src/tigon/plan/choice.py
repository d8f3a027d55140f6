"""One way to run a job, with its predicted memory and time."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

from tigon.models.recompute import Recompute
from tigon.parallel.layout import KEYS, Layout
from tigon.plan.fields import members_by_name

_RECOMPUTED = {
    Recompute.MLP: "the MLP's first GEMM",
    Recompute.PRODUCTS: "all but attention",
    Recompute.LAYER: "everything",
}


class GatherPolicy(IntEnum):
    """How often FSDP gathers sharded weights in a step."""

    EACH_PASS = 0
    BLOCKS_ONCE = 1
    ONCE = 2

    def __str__(self) -> str:
        return (
            "to save memory, each micro-batch gathers weights and reduces gradients",
            "layers stay gathered through a step; to save memory, each micro-batch reduces gradients",
            "weights stay gathered through a step, and gradients are reduced once",
        )[self]


GATHER_POLICIES = members_by_name(GatherPolicy)


@dataclass(frozen=True)
class Choice:
    """A setting that the search found. csrc/plan/parts.h names the parts of `bytes` and `seconds`."""

    layout: Layout
    micro_batch_size: int
    micro_batches: int  # That each rank runs in a step.
    offloads_optimizer: bool
    offloads_activations: bool
    early_offload_blocks: int  # The first layers that offload their activations in place of recomputing.
    gather_policy: GatherPolicy
    host_bytes: float
    missing_bytes: float
    # The next two describe the fullest rank, in the largest micro-batch.
    levels: Mapping[Recompute, int]  # The number of blocks at each level.
    bytes: Mapping[str, float]
    # The last two describe a typical step, and the time is the slowest rank's.
    seconds: Mapping[str, float]
    tokens: int

    @property
    def fits(self) -> bool:
        return not self.missing_bytes

    @property
    def peak_bytes(self) -> float:
        return sum(self.bytes.values())

    @property
    def step_seconds(self) -> float:
        return sum(self.seconds.values())

    @property
    def tokens_per_second_per_gpu(self) -> float:
        return self.tokens / self.step_seconds / self.layout.ranks

    @property
    def memory_summary(self) -> str:
        """What is recomputed and offloaded, in words."""
        optimizer = "; the optimizer's state is offloaded" * self.offloads_optimizer
        return (
            describe_activations(self.levels, self.offloads_activations, self.early_offload_blocks)
            + optimizer
        )


def layout_settings(layout: Layout) -> dict[str, object]:
    """Returns the layout as config keys and their values."""
    sizes: dict[str, object] = {key: getattr(layout, name) for name, key in KEYS.items()}
    stages = tuple(count or "auto" for count in layout.stage_layers)
    return sizes | ({"pipeline_layers": stages} if stages else {})


def describe_activations(levels: Mapping[Recompute, int], offloads: bool, early_offload_blocks: int) -> str:
    """Says how many blocks recompute what, and whether activations are offloaded."""
    recomputed = [
        f"{levels[level]} blocks recompute {what}" for level, what in _RECOMPUTED.items() if levels.get(level)
    ]
    offloaded = "; activations are offloaded" * offloads
    if early_offload_blocks:
        offloaded = f"; the first {early_offload_blocks} layers offload their activations"
    return (", ".join(recomputed) or "no GEMM is recomputed") + offloaded
