"""Activation recomputation: what each block saves for its backward pass, and what it computes again."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tigon.models.patch.wrappers import has_checkpointed_parts
from tigon.ops.layer import Layer, LayerBatch, LayerOutputs, SavePolicy
from tigon.ops.layer import Recompute as Recompute


class RecomputePolicy:
    """Runs each block at its level of recomputation. `around` gives a context for a block's forward pass."""

    def __init__(
        self,
        levels: Mapping[nn.Module, Recompute] | None = None,
        around: Callable[[nn.Module], AbstractContextManager[object]] = nullcontext,
        saves_states: bool = False,
        saves_inputs: bool = False,
    ) -> None:
        self._levels = levels or {}
        self._around = around
        self._saves_all = SavePolicy(Recompute.NONE, saves_states, saves_inputs)

    def run_whole(
        self, module: nn.Module, layer: Layer, x: Tensor, batch: LayerBatch, returns_routing: bool = False
    ) -> LayerOutputs:
        """Runs a block as one call, which recomputes for itself."""
        with self._around(module):
            return layer(x, batch, self._policy(module), returns_routing=returns_routing)

    def run_in_parts(self, module: nn.Module, parts: Callable[[Tensor, SavePolicy], Any], x: Tensor) -> Any:
        """Runs a block with collectives or other modules between its calls, which only torch can repeat."""
        saves = self._policy(module)
        with self._around(module):
            if saves.level <= Recompute.MLP:
                return parts(x, saves)
            # The MLP recomputes its own first GEMM, and the second run does not need its output.
            first = SavePolicy(Recompute.MLP, memo=[] if saves.level is Recompute.PRODUCTS else None)
            runs = chain([first], repeat(first._replace(needs_output=False)))
            return checkpoint(lambda x: parts(x, next(runs)), x, use_reentrant=False)

    def _policy(self, module: nn.Module) -> SavePolicy:
        if not torch.is_grad_enabled():
            return SavePolicy()
        if (level := self._levels.get(module)) is None:
            level = Recompute.LAYER if has_checkpointed_parts(module) else Recompute.NONE
        return SavePolicy(level) if level else self._saves_all
