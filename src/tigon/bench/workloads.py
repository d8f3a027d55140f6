"""The workloads of training steps: the model, the parts that train, and the shapes of the samples."""

from __future__ import annotations

import random
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from tigon.bench.architectures import with_text_layers
from tigon.config.step_settings import Lora
from tigon.models.architectures import (
    LLAMA_3_2_1B,
    QWEN3_5_9B,
    QWEN3_5_35B_A3B,
    QWEN3_VL_2B,
    QWEN3_VL_4B,
    QWEN3_VL_8B,
    QWEN3_VL_30B_A3B,
    Architecture,
)

T = TypeVar("T")

SEED = 0
WARM_UP_STEPS = 2  # The optimizer's state appears in the first, so the allocator settles only in the second.

_LENGTH_VARIATION = 0.25
_SIDE_VARIATION = _LENGTH_VARIATION / 2  # Both sides of an image vary, so its area varies as a length does.

Precision = Literal["pure_bf16", "bf16"]
OuterTrainer = Literal["Trainer", "Trainer with ZeRO-3"]


@dataclass(frozen=True)
class Turn:
    """An optional image between its two marker tokens, then a prompt, then the labelled answer."""

    image: tuple[int, int] | None  # The height and the width are in tokens.
    prompt: int
    answer: int

    @property
    def image_tokens(self) -> int:
        return self.image[0] * self.image[1] if self.image else 0

    @property
    def tokens(self) -> int:
        return self.image_tokens + (2 if self.image else 0) + self.prompt + self.answer


SampleShape = tuple[Turn, ...]  # A sample is one causal sequence.
MicroBatchShape = tuple[SampleShape, ...]
StepShape = tuple[MicroBatchShape, ...]


@dataclass(frozen=True)
class Workload:
    """A model, what trains in it, and the shapes of a step's samples."""

    name: str
    architecture: Architecture
    micro_batch: MicroBatchShape
    micro_batches_per_step: int = 4
    freeze_vision_tower: bool = False
    lora: Lora | None = None
    always_fresh: bool = False  # Such a workload has fresh shapes in every case.


@dataclass(frozen=True)
class Case:
    """One measurement that every system makes, on the same weights and batches."""

    workload: Workload
    fresh_shapes: bool = False
    precision: Precision = "pure_bf16"
    steps: int = 5
    outer_trainer: OuterTrainer | None = None  # Without one, each system runs in its own leanest loop.
    fp8: bool = False  # This applies to Tigon's GEMMs.
    held_sms: int = 0  # Another kernel holds this many SMs throughout each timed step.
    expert_load: int = 1  # As one rank of a job, its experts get this multiple of the mean load.

    def __post_init__(self) -> None:
        object.__setattr__(self, "fresh_shapes", self.fresh_shapes or self.workload.always_fresh)

    def step_shapes(self, micro_batches: int | None = None) -> list[StepShape]:
        """Returns the shapes of the warm-up steps, followed by those of the timed steps."""
        rng = random.Random(SEED)

        def micro_batch() -> MicroBatchShape:
            means = self.workload.micro_batch
            return tuple(_redraw(sample, rng) for sample in means) if self.fresh_shapes else means

        return [
            tuple(micro_batch() for _ in range(micro_batches or self.workload.micro_batches_per_step))
            for _ in range(WARM_UP_STEPS + self.steps)
        ]

    @property
    def lengths_vary(self) -> bool:
        return self.fresh_shapes or len(set(self.workload.micro_batch)) > 1


def shortened(workload: Workload) -> Workload:
    """Makes a step one sample of 256 tokens, where launching kernels takes longer than running them."""
    has_images = any(turn.image for sample in workload.micro_batch for turn in sample)
    turn = Turn((7, 7), prompt=13, answer=192) if has_images else Turn(None, prompt=0, answer=256)
    name = f"{workload.name}, short"
    return replace(workload, name=name, micro_batch=((turn,),), micro_batches_per_step=1, always_fresh=False)


def count_tokens(step: StepShape) -> int:
    """Returns the number of real tokens in a step."""
    return sum(turn.tokens for micro_batch in step for sample in micro_batch for turn in sample)


def regrouped(step: Iterable[Iterable[T]], size: int) -> tuple[tuple[T, ...], ...]:
    """Returns a step's samples, in their order, as micro-batches of `size`."""
    samples = tuple(sample for micro_batch in step for sample in micro_batch)
    return tuple(samples[first : first + size] for first in range(0, len(samples), size))


def _redraw(sample: SampleShape, rng: random.Random) -> SampleShape:
    def side(mean: int) -> int:
        return round(mean * (1 + rng.uniform(-_SIDE_VARIATION, _SIDE_VARIATION)))

    # The whole sample shares one factor, since a factor for each turn would average out in a long sample.
    factor = 1 + rng.uniform(-_LENGTH_VARIATION, _LENGTH_VARIATION)
    return tuple(
        Turn(
            image=(side(turn.image[0]), side(turn.image[1])) if turn.image else None,
            prompt=round(turn.prompt * factor),
            answer=round(turn.answer * factor),
        )
        for turn in sample
    )


_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_MOE_TURN = Turn((7, 7), prompt=205, answer=768)
_MOE_LORA = Workload(
    "moe-lora",
    QWEN3_VL_30B_A3B,
    micro_batch=((_MOE_TURN,) * 8,),
    micro_batches_per_step=1,
    freeze_vision_tower=True,
    lora=Lora(_ATTENTION, rank=16, alpha=32),
)

LORA_ON_ALL = Lora(("all",), rank=16, alpha=32)
PAGE_PROMPT = Turn((32, 40), prompt=126, answer=0)  # This is a question about a scanned page.
_DOC_LORA = Workload(
    "doc-lora",
    QWEN3_VL_8B,
    micro_batch=(
        (Turn((24, 32), prompt=60, answer=180),),
        (Turn((20, 28), prompt=90, answer=420),),
        (Turn((32, 24), prompt=40, answer=60),),
        (Turn((16, 16), prompt=120, answer=300),),
    ),
    micro_batches_per_step=2,
    freeze_vision_tower=True,
    lora=LORA_ON_ALL,
    always_fresh=True,
)
# The tower sees each frame of a video alone, as it does an image. Each frame comes with a timestamp.
_VIDEO_FRAME = Turn((16, 16), prompt=6, answer=0)

WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload(
            "moe-full",
            with_text_layers(QWEN3_VL_30B_A3B, 8),
            micro_batch=((_MOE_TURN,) * 8,),
            freeze_vision_tower=True,
        ),
        Workload(  # With ZeRO-3's fp32 state, `moe-full` does not fit one card.
            "moe-small",
            with_text_layers(QWEN3_VL_30B_A3B, 3),
            micro_batch=((_MOE_TURN,) * 8,),
            freeze_vision_tower=True,
        ),
        Workload(
            "hybrid-moe",
            with_text_layers(QWEN3_5_35B_A3B, 4),
            micro_batch=((_MOE_TURN,) * 8,),
            freeze_vision_tower=True,
        ),
        replace(_MOE_LORA, name="moe-whole", micro_batches_per_step=4, lora=None),  # It needs --ranks.
        _MOE_LORA,
        replace(_MOE_LORA, name="moe-lora-experts", lora=Lora((*_ATTENTION, "experts"), rank=16, alpha=32)),
        replace(_MOE_LORA, name="moe-lora-32k", micro_batch=((_MOE_TURN,) * 32,)),
        Workload(
            "vl-dense",
            QWEN3_VL_4B,
            micro_batch=(
                (Turn((16, 32), prompt=64, answer=256),),
                (Turn((24, 32), prompt=64, answer=640),),
                (Turn((32, 32), prompt=64, answer=384),),
                (Turn((32, 40), prompt=64, answer=700),),
            ),
        ),
        Workload(
            "vl-small",
            QWEN3_VL_2B,
            micro_batch=((Turn((16, 16), prompt=62, answer=192),),),
            micro_batches_per_step=1,
        ),
        Workload("llama-1b", LLAMA_3_2_1B, micro_batch=((Turn(None, prompt=0, answer=4000),),) * 4),
        _DOC_LORA,
        replace(_DOC_LORA, name="doc-lora-dropout", lora=replace(LORA_ON_ALL, rank=64, dropout=0.05)),
        replace(_DOC_LORA, name="doc-lora-2b", architecture=QWEN3_VL_2B),
        replace(_DOC_LORA, name="doc-lora-hybrid", architecture=QWEN3_5_9B),
        replace(_DOC_LORA, name="doc-lora-moe", architecture=QWEN3_VL_30B_A3B, micro_batches_per_step=1),
        Workload(
            "video-lora",
            QWEN3_VL_8B,
            micro_batch=((*[_VIDEO_FRAME] * 124, Turn(None, prompt=30, answer=200)),),
            micro_batches_per_step=1,
            freeze_vision_tower=True,
            lora=LORA_ON_ALL,
        ),
    )
}
