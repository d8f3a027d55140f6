"""One way to run a job, with what is predicted of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

from tigon.models.recompute import Recompute
from tigon.parallel.layout import KEYS, Layout

# In the order of csrc/plan's Store and Activity.
STORES = ("weights", "gradients", "optimizer", "activations", "buffers", "cache", "fp8")
ACTIVITIES = (
    *("vision", "attention", "products", "experts", "loss", "recompute", "optimizer"),
    *("launches", "offload", "communication", "bubble", "rollouts"),
)
_REPEATED = {
    Recompute.MLP: "the MLP's first product",
    Recompute.PRODUCTS: "all but attention",
    Recompute.LAYER: "everything",
}


class Gathering(IntEnum):
    """As in csrc/plan/saving.h."""

    EACH_PASS = 0
    BLOCKS_ONCE = 1
    ONCE = 2

    def __str__(self) -> str:
        return (
            "to save memory, each micro-batch gathers weights and reduces gradients",
            "layers stay gathered through a step; to save memory, each micro-batch reduces gradients",
            "weights stay gathered through a step, and gradients are reduced once",
        )[self]


@dataclass(frozen=True)
class Choice:
    layout: Layout
    micro_batch_size: int
    turns: int  # micro-batches that a rank runs in a step
    offloads_optimizer: bool
    offloads_activations: bool
    gathering: Gathering
    host_bytes: float
    missing_bytes: float
    levels: Mapping[Recompute, int]  # blocks at each, on the fullest rank in the largest micro-batch
    bytes: Mapping[str, float]  # of the same
    seconds: Mapping[str, float]  # of the slowest rank, in a typical step
    tokens: int  # in that step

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
    def saving(self) -> str:
        on_host = "; the optimizer's state is on the host" * self.offloads_optimizer
        return describe_saving(self.levels, self.offloads_activations) + on_host


def layout_settings(layout: Layout) -> dict[str, object]:
    """As a config's keys."""
    sizes: dict[str, object] = {key: getattr(layout, name) for name, key in KEYS.items()}
    stages = tuple(count or "auto" for count in layout.stage_layers)
    return sizes | ({"pipeline_layers": stages} if stages else {})


def describe_saving(levels: Mapping[Recompute, int], offloads: bool) -> str:
    repeats = [
        f"{levels[level]} blocks repeat {what}" for level, what in _REPEATED.items() if levels.get(level)
    ]
    return (", ".join(repeats) or "no product is repeated") + "; activations wait on the host" * offloads
