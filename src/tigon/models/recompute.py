"""Activation recomputation: what each block saves for its backward pass, and what it computes again."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from enum import IntEnum
from itertools import chain, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tigon.models.patch.wrappers import has_checkpointed_parts
from tigon.ops import SaveMode


class Recompute(IntEnum):
    """How much of a block the backward pass recomputes. The values are those of csrc/plan/memory.h."""

    NONE = 0
    MLP = 1
    PRODUCTS = 2
    LAYER = 3


class SavePolicy(NamedTuple):
    """What a block's operators save for the backward pass, in one run of the block."""

    mlp: SaveMode = SaveMode.PRE_ACTIVATION
    attention_memo: list[Tensor] | None = None
    states: bool = False  # whether the delta rule saves its recurrent states


class RecomputePolicy:
    """Runs each block at its level of recomputation. `around` gives a context for a block's forward pass."""

    def __init__(
        self,
        levels: Mapping[nn.Module, Recompute] | None = None,
        around: Callable[[nn.Module], AbstractContextManager[object]] = nullcontext,
        saves_states: bool = False,
    ) -> None:
        self._levels = levels or {}
        self._around = around
        self._saves_states = saves_states

    def run(self, module: nn.Module, block: Callable[[Tensor, SavePolicy], Any], x: Tensor) -> Any:
        unplanned = Recompute.LAYER if has_checkpointed_parts(module) else Recompute.NONE
        level = self._levels.get(module, unplanned) if torch.is_grad_enabled() else Recompute.NONE
        with self._around(module):
            if level <= Recompute.MLP:
                return block(
                    x, SavePolicy(SaveMode.INPUT) if level else SavePolicy(states=self._saves_states)
                )
            # The MLP recomputes its own first GEMM, and the recomputation does not need its output.
            keeps = chain([SaveMode.INPUT], repeat(SaveMode.INPUT_NO_OUTPUT))
            memo: list[Tensor] | None = [] if level is Recompute.PRODUCTS else None
            return checkpoint(lambda x: block(x, SavePolicy(next(keeps), memo)), x, use_reentrant=False)
