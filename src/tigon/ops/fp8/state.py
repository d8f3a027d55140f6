"""The state that a model's FP8 GEMMs share within a step: FP8 copies of the weights, and deferred wgrads."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from tigon.errors import TigonError
from tigon.ops.fp8.recipes import Recipe, copy_bytes
from tigon.ops.library import kernels
from tigon.ops.wgrad_queue import WgradQueue

_MIN_COMPUTE_CAPABILITY = (8, 9)


@cache
def has_fp8(device: torch.device) -> bool:
    """Whether the device can run in FP8. The CPU can, by emulation."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= _MIN_COMPUTE_CAPABILITY


def require_fp8(device: torch.device) -> None:
    if not has_fp8(device):
        raise TigonError(
            f"The {torch.cuda.get_device_name(device)} has no FP8, which came with Ada and Hopper. "
            "Use bf16 on this GPU."
        )


@dataclass
class WeightCopy:
    """The FP8 copy of weights that one GEMM reads together."""

    weights: Sequence[Tensor]
    data: Tensor
    recipe: Recipe = "fp8"
    is_stale: bool = True
    # The optimizer wrote the copy together with the weights, and nothing has changed them since.
    written_by_optimizer: bool = False

    def refreshed(self) -> Tensor:
        """Returns the FP8 data, after casting the weights again if it is stale."""
        if self.is_stale:
            kernels.fp8_cast_weights([weight.detach() for weight in self.weights], self.data, self.recipe)
            self.is_stale = False
        return self.data


class Fp8State:
    """A model's FP8 recipe, weight copies and deferred wgrad GEMMs.

    Outside `caching_weights`, operators cast the weights at each use, so no trainer can leave a copy stale.
    """

    def __init__(self, recipe: Recipe = "fp8") -> None:
        self.recipe = recipe
        self.copy_budget = 0  # The bytes that further copies may take.
        self.wgrads = WgradQueue()
        self._copies: dict[tuple[int, ...], WeightCopy] = {}
        self._is_caching = False

    def __reduce__(self) -> tuple[type[object], tuple[Recipe]]:
        """A copied or pickled model starts with an empty state."""
        return Fp8State, (self.recipe,)

    @contextmanager
    def caching_weights(self) -> Iterator[None]:
        """Lets operators use FP8 copies of the weights, and runs the deferred wgrad GEMMs at its end.

        Inside, no weight may change once it has been used. Frozen weights are assumed never to change.
        """
        for copy in self._copies.values():
            trains = any(weight.requires_grad for weight in copy.weights)
            copy.is_stale = not copy.written_by_optimizer and (copy.is_stale or trains)
        self.expect_changes()
        self._is_caching = True
        try:
            yield
            self.wgrads.finish()
        finally:
            self._is_caching, self.wgrads = False, WgradQueue()

    @property
    def copies(self) -> list[WeightCopy]:
        return list(self._copies.values())

    def expect_changes(self) -> None:
        """Declares that code other than the optimizer may write to the weights from now on."""
        for copy in self._copies.values():
            copy.written_by_optimizer = False

    def refresh(self) -> None:
        """Updates all stale copies, because a CUDA graph's replay reads them without checking."""
        for copy in self._copies.values():
            copy.refreshed()

    def forget_copies(self) -> None:
        self._copies.clear()
        self.copy_budget = 0

    def copy_of(self, weights: Sequence[Tensor]) -> Tensor | None:
        if not self._is_caching or not all(weight.is_floating_point() for weight in weights):
            return None
        key = tuple(map(id, weights))
        if key not in self._copies:
            if (size := copy_bytes(weights, self.recipe)) > self.copy_budget:
                return None
            data = weights[0].new_empty(size, dtype=torch.uint8)
            self._copies[key] = WeightCopy(weights, data, self.recipe)
            self.copy_budget -= size
        return self._copies[key].refreshed()
