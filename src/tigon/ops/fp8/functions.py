"""What the FP8 experts read of their weights."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tigon.ops.fp8.recipes import Recipe
from tigon.ops.fp8.state import require_fp8
from tigon.ops.segments import Segment


class Weights(NamedTuple):
    """What the FP8 operators need to know about one projection's weights."""

    copy: Tensor | None
    recipe: Recipe
    train: bool
    have_adapters: bool

    @classmethod
    def of(cls, segments: Sequence[Segment]) -> "Weights":
        fp8, weights = segments[0].fp8, [segment.weight for segment in segments]
        assert fp8 is not None
        require_fp8(weights[0].device)
        train = torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)
        return cls(fp8.copy_of(weights), fp8.recipe, train, any(segment.adapter for segment in segments))
