"""Resolves `lora_target` into the projections and expert weights that get adapters."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from tigon.config.step_settings import StepSettings
from tigon.errors import TigonError
from tigon.finetune.param_groups import PROJECTOR, component_of, is_within, require_known
from tigon.models.families import spec_of
from tigon.models.locations import Role, locate
from tigon.models.spec import EXPERT_WEIGHTS, ModelSpec


class Targets(NamedTuple):
    """The arguments of PEFT's `LoraConfig` that say what to adapt."""

    modules: list[str]
    parameters: list[str]  # Routed experts are 3-D parameters rather than modules.


def find_targets(
    model: nn.Module, targets: Iterable[str], settings: StepSettings, whole_modules: Sequence[str] = ()
) -> Targets:
    """Finds the targets in the components that are not frozen, and refuses one that matches nothing."""
    spec, expert_targets = spec_of(model), _expert_targets(model)
    experts = spec.experts.name if spec.experts else ""
    linears = {
        name: component_of(spec, name, settings)
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear)
    }
    unfrozen = [
        name
        for name, component in linears.items()
        if not component.frozen and not _is_in_whole_tower_module(spec, name, whole_modules)
    ]
    reachable_experts = {} if settings.freeze_language_model else expert_targets
    projections: set[str] = set()
    expert_weights: set[str] = set()
    for target in targets:
        leaves = [target]
        if target == "all":
            # As in LLaMA-Factory, the projector adds no names, but may share one with the tower's MLPs.
            outside_projector = (name for name in unfrozen if linears[name].name != PROJECTOR)
            leaves = [name.rpartition(".")[2] for name in outside_projector if name != spec.head]
        suffixes = tuple({f".{leaf}" for leaf in leaves})
        found = {name for name in unfrozen if f".{name}".endswith(suffixes)}
        if not found and target not in reachable_experts:
            if target == spec.embedding:
                raise TigonError(f"lora_target: {target} is no projection. Put it in additional_target.")
            known = {name.rpartition(".")[2] for name in unfrozen} | ({experts} & reachable_experts.keys())
            frozen = target == "all" or any(f".{name}".endswith(suffixes) for name in linears)
            cause = "is only in parts that the freeze_* keys hold fixed" if frozen else "is not in this model"
            advice = f"Choose from {', '.join(sorted(known))}" if known else "Unfreeze a part"
            raise TigonError(f"lora_target: {target} {cause}. {advice}.")
        projections |= found
        expert_weights.update(reachable_experts.get(target, ()))
    # PEFT would take the bare name of a dense MLP's projection to mean the experts too.
    names_to_avoid = [*dict(model.named_modules()), *(f"{experts}.{name}" for name in expert_targets)]
    return Targets(
        _shortest_suffixes(projections, names_to_avoid),
        sorted(f"{spec.mlp.name}.{experts}.{weight}" for weight in expert_weights),
    )


def find_whole_modules(model: nn.Module, names: Sequence[str]) -> list[str]:
    """Resolves `additional_target` into the modules that PEFT copies.

    A fused layer reads the modules within it, so only a merger or a module with a weight can be copied. Any
    other part of the vision tower stands for the modules with weights in it.
    """
    spec, modules = spec_of(model), dict(model.named_modules())
    weighted = [
        name for name, module in modules.items() if isinstance(getattr(module, "weight", None), Tensor)
    ]
    # PEFT copies only modules, so the last segment of a parameter's name does not count.
    holders = [f"{name.rpartition('.')[0]}." for name, _ in model.named_parameters(remove_duplicate=False)]

    def can_be_copied(name: str) -> bool:
        is_one_merger = locate(spec, name).is_merger and not isinstance(modules[name], nn.ModuleList)
        return name in weighted or is_one_merger

    found: list[str] = []
    for given in names:
        parts = [name for name in modules if name.endswith(given)]
        if not parts and spec.tower and given == spec.tower.deepstack_mergers:  # Qwen3.5 has none.
            continue
        require_known("additional_target", [given], holders)
        containers = [name for name in parts if not can_be_copied(name)]
        if outside := [name for name in containers if not locate(spec, name).is_vision]:
            raise TigonError(
                f"additional_target: {outside[0]} holds other modules. Name those, such as norm or lm_head."
            )
        found += [n for n in weighted if any(is_within(n, part) for part in parts)] if containers else [given]
    return list(dict.fromkeys(found))


def _is_in_whole_tower_module(spec: ModelSpec, name: str, whole_modules: Sequence[str]) -> bool:
    return locate(spec, name).is_vision and any(is_within(name, module) for module in whole_modules)


def modules_with_role(model: nn.Module, role: Role) -> list[nn.Module]:
    """Returns the modules, at any depth, that lie in one part of the model."""
    spec = spec_of(model)
    return [module for name, module in model.named_modules() if locate(spec, name).role is role]


def _expert_targets(model: nn.Module) -> dict[str, tuple[str, ...]]:
    """Maps each `lora_target` name that reaches the model's routed experts to the weights that it adapts."""
    spec = spec_of(model)
    if not spec.experts or not modules_with_role(model, Role.EXPERTS):
        return {}
    gate_up, down = EXPERT_WEIGHTS
    return {
        spec.experts.name: EXPERT_WEIGHTS,
        spec.mlp.gate.name: (gate_up,),
        spec.mlp.up.name: (gate_up,),
        gate_up: (gate_up,),
        down: (down,),
    }


def _shortest_suffixes(chosen: set[str], modules: Iterable[str]) -> list[str]:
    """Shortens each name to the fewest last segments that match no other module, as servers expect."""
    others = [f".{name}" for name in modules if name not in chosen]
    suffixes: set[str] = set()
    for name in chosen:
        segments = name.split(".")
        candidates = (".".join(segments[first:]) for first in reversed(range(len(segments))))
        suffixes.add(
            next(c for c in candidates if c in suffixes or not any(o.endswith(f".{c}") for o in others))
        )
    return sorted(suffixes)
