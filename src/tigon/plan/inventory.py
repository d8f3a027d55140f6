"""A model's parameters, counted by where they lie and how a layout treats them."""

from collections import defaultdict
from typing import Any, NamedTuple

from torch import nn

from tigon.models.quantized import bits_of
from tigon.parallel.placement import is_split_by_tensor, layer_of, owner_to_gather
from tigon.plan.shapes import text_of

# As in csrc/plan/job.h.
_TOWER, _MERGERS, _EMBEDDING, _HEAD, _FIRST_LAYER = range(5)
_VECTOR, _MATRIX, _BANK, _ADAPTER, _BANK_ADAPTER = range(5)


class Weights(NamedTuple):
    place: int
    kind: int
    trains: bool
    is_split: bool
    is_sharded: bool
    is_tied: bool
    is_reference: bool
    bits: int
    elements: int = 0
    adapted_width: int = 0


def weights_of(model: Any, *, as_reference: bool = False, layers: int | None = None) -> list[Weights]:
    """A reference is frozen. If it is deeper than the `layers` that train, the last one holds the rest."""
    named: list[tuple[str, nn.Parameter]] = list(model.named_parameters(remove_duplicate=False))
    uses: defaultdict[nn.Parameter, int] = defaultdict(int)
    for _, parameter in named:
        uses[parameter] += 1
    last_layer = (layers or len(text_of(model).layers)) - 1
    experts = getattr(text_of(model).config, "num_experts", 1)

    sums: dict[Weights, tuple[int, int]] = {}
    for name, parameter in named:
        kind, is_tied = _kind_of(name, parameter), uses[parameter] > 1
        is_sharded = parameter.dim() > 1 and (is_tied or owner_to_gather(model, name) is not None)
        trains = parameter.requires_grad and not as_reference
        place = _place_of(name, last_layer)
        key = Weights(
            place,
            kind,
            trains,
            is_split_by_tensor(name),
            is_sharded,
            is_tied,
            as_reference,
            bits_of(parameter),
        )
        width = 0
        if kind in (_ADAPTER, _BANK_ADAPTER):
            width = parameter.shape[".lora_B." not in name] * (experts if kind == _BANK_ADAPTER else 1)
        elements, widths = sums.get(key, (0, 0))
        sums[key] = elements + parameter.numel(), widths + width
    return [key._replace(elements=elements, adapted_width=width) for key, (elements, width) in sums.items()]


def _place_of(name: str, last_layer: int) -> int:
    if (layer := layer_of(name)) is not None:
        return _FIRST_LAYER + min(layer, last_layer)
    if ".visual." in name:
        return _MERGERS if "merger" in name else _TOWER
    return _EMBEDDING if ".embed_tokens." in name else _HEAD


def _kind_of(name: str, parameter: nn.Parameter) -> int:
    # These are held, but no product runs over them.
    if parameter.dim() == 1 or ".original_module." in name or ".pos_embed." in name:
        return _VECTOR
    if ".lora_" in name:
        return _BANK_ADAPTER if ".experts." in name else _ADAPTER
    return _BANK if ".experts." in name else _MATRIX
