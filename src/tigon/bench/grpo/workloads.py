"""The prompts and settings of the GRPO benchmarks."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from tigon.bench.samples import SampleSource
from tigon.bench.weights import random_model
from tigon.bench.workloads import LORA_ON_ALL, PAGE_PROMPT, WORKLOADS, Turn
from tigon.config.step_settings import Lora
from tigon.data.batching.prompts import PromptRecord
from tigon.data.formats.turns import RewardInputs
from tigon.models.architectures import QWEN3_VL_4B, QWEN3_VL_8B, QWEN3_VL_30B_A3B, Architecture
from tigon.models.families import spec_of
from tigon.runtime.files import Origin


@dataclass(frozen=True)
class GrpoWorkload:
    """A step that samples `generations` completions of each prompt, and updates on them."""

    architecture: Architecture
    lora: Lora | None = None  # Without it, the language model trains.
    prompts: int = 16  # This many prompts go to each rank.
    generations: int = 5
    new_tokens: int = 512
    prompt: Turn = Turn((16, 16), prompt=62, answer=0)  # noqa: RUF009
    kl_weight: float = 0.01
    ranks: int = 1
    # With random weights, all tokens of a step choose the same few experts. A scaled-up embedding spreads
    # them over most.
    embedding_gain: float = 1.0

    def model(self, device: torch.device) -> Any:
        model: Any = random_model(self.architecture, device)
        spec_of(model).embedding_of(model).weight.data.mul_(self.embedding_gain)
        return model

    def draw_prompts(self, config: Any) -> list[PromptRecord]:
        """Returns one step's prompts."""
        (samples,) = SampleSource(config).draw_step((((self.prompt,),) * self.prompts,))
        question = RewardInputs("bench", None, None)
        return [
            PromptRecord(1, n * self.ranks, Origin(Path("bench"), n), question, each)
            for n, each in enumerate(samples)
        ]

    def warm_up(self) -> "GrpoWorkload":
        """Returns a step just long enough to load every kernel and to create the optimizer's state."""
        return replace(self, new_tokens=min(self.new_tokens, 8))


def reward_of(ids: list[int]) -> float:
    """Returns a reward that costs nothing to compute, and differs within a group."""
    return float(sum(ids) % 7)


GRPO_WORKLOADS = {
    "grpo-dense": GrpoWorkload(QWEN3_VL_4B),
    "grpo-moe-lora": GrpoWorkload(QWEN3_VL_30B_A3B, WORKLOADS["moe-lora"].lora),
    "grpo-moe-lora-spread": GrpoWorkload(QWEN3_VL_30B_A3B, WORKLOADS["moe-lora"].lora, embedding_gain=1024.0),
    "grpo-moe-rank": GrpoWorkload(
        QWEN3_VL_30B_A3B, prompts=12, new_tokens=2048, prompt=Turn((24, 32), 254, 0), ranks=8
    ),
    "grpo-page": GrpoWorkload(QWEN3_VL_8B, LORA_ON_ALL, generations=8, new_tokens=128, prompt=PAGE_PROMPT),
}
