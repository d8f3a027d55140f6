"""What FP8 holds to go faster. None of it is worth repeating a product for, so it takes only spare memory."""

from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor, nn

from tigon.models.fp8 import marked_modules, shared_fp8
from tigon.models.quantized import bits_of
from tigon.ops.experts import slots_for
from tigon.ops.fp8 import Fp8, copy_bytes
from tigon.ops.library import kernels
from tigon.plan.activations import Plan


class Fp8Memory:
    """For the `blocks` that this rank runs. Without FP8 in them, it takes nothing."""

    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module], largest: Plan, room: int) -> None:
        self.fp8 = shared_fp8(model) or Fp8()
        weights = list(_weights_in(blocks))
        needed = sum(copy_bytes([weight]) for weight in weights if not bits_of(weight))
        self.fp8.forget_copies()
        fits = kernels.plan_fp8_copies(needed, unused_bytes([largest], room))
        self.fp8.room = self.copy_bytes = needed if fits else 0
        self._banks = [weight.shape for weight in weights if weight.dim() == 3 and weight.requires_grad]

    def __str__(self) -> str:
        if self.copy_bytes:
            return f"FP8 copies of the weights take {self.copy_bytes / 2**30:.1f} GiB of spare memory"
        return (
            "FP8 keeps no copies of the weights and quantises them at each use, which can be slower than bf16"
        )

    @property
    def may_wait(self) -> bool:
        return bool(self._banks)

    def which_wait(self, pairs: Sequence[int], unused: int) -> list[bool]:
        """For micro-batches with so many choices of an expert, whether their gradients wait for the next."""
        held = [
            sum(slots_for(count, experts) * (rows + cols) for experts, rows, cols in self._banks)
            for count in pairs
        ]
        return [place < run - 1 for run in kernels.plan_fp8_runs(held, unused) for place in range(run)]

    def give_up(self) -> None:
        self.fp8.forget_copies()
        self.copy_bytes, self._banks = 0, []


def unused_bytes(plans: Sequence[Plan], room: int) -> int:
    if any(plan.levels or plan.offloads for plan in plans):
        return 0
    return max(0, room - max((plan.needed_bytes for plan in plans), default=0))


def _weights_in(blocks: Iterable[nn.Module]) -> Iterator[Tensor]:
    for module in (module for block in blocks for module in marked_modules(block)):
        yield from (weight for weight in module.parameters(recurse=False) if weight.dim() > 1)
