"""Returns to bf16 the parts of a model that FP8 would slow down.

This is decided once, for a run's largest micro-batch, so that no batch's own size changes how it is rounded.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from tigon.models.fp8 import marked_modules, unmark_fp8, weights_in_fp8
from tigon.models.locations import Role, locate, without_wrappers
from tigon.models.quantized import bits_of
from tigon.models.spec import Dims, ModelSpec, base_model


class _Rates(NamedTuple):
    """The seconds that FP8 saves or costs in a forward and backward pass, fitted to an H100's timings."""

    gemms: float  # saved for each row and weight
    row_casts: float  # spent for each element of the GEMMs' inputs and outputs
    weight_casts: float  # spent for each weight, unless it has an FP8 copy
    launches: float  # spent for each weight matrix


_TRAINED = _Rates(gemms=3.6e-15, row_casts=1.2e-12, weight_casts=2.6e-12, launches=8e-6)
_FROZEN = _Rates(gemms=2.4e-15, row_casts=1.2e-12, weight_casts=2.6e-12, launches=12e-6)
_EXPERTS_CAST_SHARE = 0.45  # A token is cast once for all its experts, and their SwiGLU casts as it goes.
_NEVER = 2**53  # No micro-batch has so many tokens.
_NAMES = {
    Role.ATTENTION: "attention projections",
    Role.LINEAR_ATTENTION: "linear attention projections",
    Role.MLP: "MLPs",
    Role.EXPERTS: "experts",
    Role.SHARED_EXPERT: "shared experts",
}


def seconds_saved(weight: Tensor, rows: float, has_copy: bool) -> float:
    """What FP8 saves on a weight that meets so many rows. For experts, that is the rows of each."""
    *experts, outputs, inputs = getattr(weight, "ds_shape", weight.shape)  # ZeRO-3 hides the shape.
    rates = _TRAINED if weight.requires_grad else _FROZEN
    per_weight = rows * rates.gemms - (0 if has_copy and not bits_of(weight) else rates.weight_casts)
    row_casts = rates.row_casts * (_EXPERTS_CAST_SHARE if experts else 1)
    per_matrix = outputs * inputs * per_weight - rows * (outputs + inputs) * row_casts
    return float((experts[0] if experts else 1) * per_matrix - rates.launches)


def break_even_tokens(model: Any, spec: ModelSpec, roles: Collection[Role], *, has_copies: bool) -> int:
    """The fewest tokens at which the parts with these roles, taken together, stay in FP8."""
    parts = [modules for (_, role), modules in _marked_parts(model, spec).items() if role in roles]
    return _break_even((module for part in parts for module in part), spec.dims(model.config), has_copies)


def unmark_slower(
    model: Any, spec: ModelSpec, tokens: float, *, has_copies: bool, experts: bool
) -> Counter[Role]:
    """Unmarks the experts, or else the projections, that so many tokens pass faster in bf16.

    The result counts the layers for each part that is unmarked.
    """
    dims = spec.dims(model.config)
    unmarked: Counter[Role] = Counter()
    for (_, role), modules in _marked_parts(model, spec).items():
        if (role is Role.EXPERTS) == experts and tokens < _break_even(modules, dims, has_copies):
            for module in modules:
                unmark_fp8(module)
            unmarked[role] += 1
    return unmarked


def unmark_as_in(reference: nn.Module, policy: nn.Module) -> None:
    """Leaves in bf16 what the policy does, so that equal weights give both models equal log-probabilities."""
    in_fp8 = set(marked_modules(policy))
    names = {
        without_wrappers(name) for name, module in base_model(policy).named_modules() if module in in_fp8
    }
    marked = set(marked_modules(reference))
    for name, module in base_model(reference).named_modules():
        if module in marked and without_wrappers(name) not in names:
            unmark_fp8(module)


def describe_slower(unmarked: Counter[Role], tokens: int) -> str:
    parts = " and ".join(f"the {_NAMES[role]} of {layers} layers" for role, layers in unmarked.items())
    return f"{parts} stay in bf16, which is faster for micro-batches of {tokens:,} tokens"


def _marked_parts(model: Any, spec: ModelSpec) -> dict[tuple[int | None, Role], list[nn.Module]]:
    """The marked modules by layer and role. A part is judged whole, since it shares casts and launches."""
    marked, parts = set(marked_modules(model)), defaultdict(list)
    for name, module in model.named_modules():
        if module in marked:
            location = locate(spec, name)
            parts[location.layer, location.role].append(module)
    return parts


def _break_even(modules: Iterable[nn.Module], dims: Dims, has_copies: bool) -> int:
    weights = [weight for module in modules for weight in weights_in_fp8(module)]

    def saved(tokens: int) -> float:
        rows = {2: tokens, 3: tokens * dims.top_k / max(1, dims.experts)}
        return sum(seconds_saved(weight, rows[weight.dim()], has_copies) for weight in weights)

    # The saving is linear in the tokens.
    fixed_cost = -saved(0)
    if fixed_cost <= 0:
        return 0
    gain = saved(1) + fixed_cost
    return math.ceil(fixed_cost / gain) if gain > fixed_cost / _NEVER else _NEVER
