"""The memory that FP8 spends on speed. It takes only spare memory, since it is worth no recomputation."""

from collections.abc import Sequence

from torch import nn

from tigon.models.fp8 import shared_fp8, weights_in_fp8
from tigon.models.quantized import bits_of
from tigon.ops.experts import slots_for
from tigon.ops.fp8.recipes import copy_bytes
from tigon.ops.fp8.state import Fp8State
from tigon.ops.library import kernels
from tigon.plan.activations import ActivationPlan


class Fp8Cache:
    """Budgets two things for the `blocks` that this rank runs. Without FP8 in them, it takes nothing.

    FP8 copies of the weights save quantising them at each use. Deferring the experts' wgrad GEMMs holds
    several micro-batches' operands, so that one GEMM serves them all and writes the gradient once.
    """

    def __init__(
        self, model: nn.Module, blocks: Sequence[nn.Module], largest: ActivationPlan, budget: int
    ) -> None:
        self.fp8 = shared_fp8(model) or Fp8State()
        weights = [weight for block in blocks for weight in weights_in_fp8(block)]
        needed = sum(copy_bytes([weight], self.fp8.recipe) for weight in weights if not bits_of(weight))
        self.fp8.forget_copies()
        fits = kernels.plan_fp8_copies(needed, spare_bytes([largest], budget))
        self.fp8.copy_budget = self.copy_bytes = needed if fits else 0
        # torch's grouped GEMM takes one pass at a time, so MXFP8 has nothing to gain from deferring.
        trained = [weight for weight in weights if weight.requires_grad and self.fp8.recipe == "fp8"]
        self._expert_shapes = [weight.shape for weight in trained if weight.dim() == 3]

    def __str__(self) -> str:
        if self.copy_bytes:
            return f"FP8 copies of the weights take {self.copy_bytes / 2**30:.1f} GiB of spare memory"
        return "FP8 keeps no copies of the weights, and quantises them at each use"

    @property
    def may_defer_wgrads(self) -> bool:
        return bool(self._expert_shapes)

    def deferred_wgrads(self, choices: Sequence[int], spare: int) -> list[bool]:
        """For micro-batches with so many token-expert pairs, whether each defers its wgrads to the next."""
        held = [
            sum(slots_for(count, experts) * (rows + cols) for experts, rows, cols in self._expert_shapes)
            for count in choices
        ]
        return [index < run - 1 for run in kernels.plan_fp8_runs(held, spare) for index in range(run)]

    def release(self) -> None:
        """Frees the copies, and defers nothing from now on."""
        self.fp8.forget_copies()
        self.copy_bytes, self._expert_shapes = 0, []


def spare_bytes(plans: Sequence[ActivationPlan], budget: int) -> int:
    """What the largest of these plans leaves of the budget, or 0 if any of them has to save memory."""
    if any(plan.saves_memory for plan in plans):
        return 0
    return max(0, budget - max((plan.needed_bytes for plan in plans), default=0))
