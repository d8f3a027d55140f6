"""Seeded random samples of given shapes, the same in every process."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from tigon.bench.workloads import SEED, SampleShape, StepShape, Turn
from tigon.metrics.flops import Counts
from tigon.models.batch import IGNORED_LABEL, Sample
from tigon.models.families import spec_of

StepSamples = list[list[Sample]]  # A step is a list of micro-batches.

_PATCH_POOL = 1024


class SampleSource:
    """Draws samples of random tokens and pixels for a model's config."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self._generator = torch.Generator().manual_seed(SEED)
        self._text_ids: int = spec_of(config).dims(config).vocab_size
        if vision := spec_of(config).vision_config(config):
            # A media token drawn by chance would stand for an image that is not there. Those tokens are at
            # the end of the vocabulary.
            self._text_ids = config.vision_start_token_id
            # Picking rows from a pool is several times faster than drawing gigabytes of normal numbers.
            width = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
            self._patches = torch.randn(_PATCH_POOL, width, generator=self._generator)

    def draw_step(self, shape: StepShape) -> StepSamples:
        return [[self._draw_sample(sample) for sample in micro_batch] for micro_batch in shape]

    def draw_pair(self, prompt: Turn, reply: int) -> list[Sample]:
        """Draws two samples that share their prompt and differ in their labelled replies."""
        chosen = self._draw_sample((replace(prompt, answer=reply),))
        return [chosen, self._with_new_end(chosen, reply)]

    def draw_questions(self, turn: Turn, count: int) -> list[Sample]:
        """Draws samples that share their image and differ in all that follows it."""
        first = self._draw_sample((turn,))
        return [first, *(self._with_new_end(first, turn.prompt + turn.answer) for _ in range(count - 1))]

    def _with_new_end(self, sample: Sample, tokens: int) -> Sample:
        input_ids = torch.cat([sample.input_ids[:-tokens], self._integers(self._text_ids, tokens)])
        labels = input_ids.where(sample.labels != IGNORED_LABEL, IGNORED_LABEL)
        return replace(sample, input_ids=input_ids, labels=labels)

    def _draw_sample(self, shape: SampleShape) -> Sample:
        config = self._config
        input_ids = self._integers(self._text_ids, sum(turn.tokens for turn in shape))
        labels = torch.full_like(input_ids, IGNORED_LABEL)
        grids = []
        start = 0
        for turn in shape:
            if turn.image:
                marker = start + 1 + turn.image_tokens
                input_ids[start] = config.vision_start_token_id
                input_ids[start + 1 : marker] = config.image_token_id
                input_ids[marker] = config.vision_end_token_id
                grids.append([1, *(side * config.vision_config.spatial_merge_size for side in turn.image)])
            start += turn.tokens
            labels[start - turn.answer : start] = input_ids[start - turn.answer : start]
        if not grids:
            return Sample(input_ids, labels)
        grid = torch.tensor(grids)
        pixels = self._patches.index_select(0, self._integers(_PATCH_POOL, int(grid.prod(dim=1).sum())))
        return Sample(input_ids, labels, pixel_values=pixels, image_grid_thw=grid)

    def _integers(self, end: int, count: int) -> torch.Tensor:
        return torch.randint(end, (count,), generator=self._generator)


def counts_of(samples: Sequence[SampleShape], config: Any) -> Counts:
    """Returns what the FLOP counter and the planner need to know of samples with these shapes."""
    vision = spec_of(config).vision_config(config)
    patches_per_token = vision.spatial_merge_size**2 if vision else 0
    turns = [turn for sample in samples for turn in sample]
    return Counts(
        labelled=sum(turn.answer for turn in turns),
        sample_lengths=[sum(turn.tokens for turn in sample) for sample in samples],
        frame_lengths=[turn.image_tokens * patches_per_token for turn in turns if turn.image],
    )
