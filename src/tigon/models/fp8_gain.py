"""Returns to bf16 the parts of a model that FP8 would slow down.

This is decided once, for a run's largest micro-batch, so that no batch's own size changes how it is rounded.
"""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

from torch import Tensor, nn

from tigon.models.fp8 import marked_modules, unmark_fp8, weights_in_fp8
from tigon.models.locations import Role, locate, without_wrappers
from tigon.models.quantized import bits_of
from tigon.models.spec import ModelSpec, base_model


class _Rates(NamedTuple):
    """The seconds that FP8 saves or costs in a forward and backward pass, fitted to an H100's timings."""

    gemms: float  # saved for each row and weight
    row_casts: float  # spent for each element of the GEMMs' inputs and outputs
    weight_casts: float  # spent for each weight, unless it has an FP8 copy
    launches: float  # spent for each weight matrix


_TRAINED = _Rates(gemms=3.6e-15, row_casts=1.2e-12, weight_casts=2.6e-12, launches=8e-6)
_FROZEN = _Rates(gemms=2.4e-15, row_casts=1.2e-12, weight_casts=2.6e-12, launches=12e-6)
_EXPERTS_CAST_SHARE = 0.45  # A token is cast once for all its experts, and their SwiGLU casts as it goes.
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


def unmark_slower(
    model: Any, spec: ModelSpec, tokens: float, *, has_copies: bool, experts: bool
) -> Counter[Role]:
    """Unmarks the experts, or else the projections, that so many tokens pass faster in bf16.

    The result counts the layers for each part that is unmarked. A mixer's projections are judged together,
    as are an MLP's, because they share casts and launches.
    """
    dims = spec.dims(model.config)
    rows = tokens * dims.top_k / dims.experts if experts and dims.experts else tokens
    marked, parts = set(marked_modules(model)), defaultdict(list)
    for name, module in model.named_modules():
        if module in marked and ((location := locate(spec, name)).role is Role.EXPERTS) == experts:
            parts[location.layer, location.role].append(module)
    unmarked: Counter[Role] = Counter()
    for (_, role), modules in parts.items():
        weights = [weight for module in modules for weight in weights_in_fp8(module)]
        if sum(seconds_saved(weight, rows, has_copies) for weight in weights) < 0:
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
