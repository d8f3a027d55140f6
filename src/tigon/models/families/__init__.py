"""The supported model families.

Each module of this package declares its `ModelSpec`s at its top level. They are discovered on import, so
adding a family takes one new file.
"""

import importlib
import pkgutil
from typing import Any

from tigon.errors import TigonError
from tigon.models.families.requirements import check_config
from tigon.models.spec import ModelSpec


def _discover() -> dict[str, ModelSpec]:
    modules = (importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__))
    specs = (value for module in modules for value in vars(module).values() if isinstance(value, ModelSpec))
    return {spec.model_type: spec for spec in sorted(specs, key=lambda spec: spec.model_type)}


SPECS = _discover()
NORMS = {name: spec.norm for spec in SPECS.values() for name in spec.norm.classes}  # by class name


def model_type_of(subject: Any) -> str:
    """The `model_type` of a model or a config. For anything else it is the name of the class."""
    if isinstance(subject, str):
        return subject
    return getattr(getattr(subject, "config", subject), "model_type", type(subject).__name__)


def lookup_spec(subject: Any) -> ModelSpec | None:
    """The spec of a model, a config or a `model_type`, or None if Tigon does not support the family."""
    return SPECS.get(model_type_of(subject))


def spec_of(subject: Any) -> ModelSpec:
    """The spec of a model, a config or a `model_type`. Raises if Tigon does not support the family."""
    if (spec := lookup_spec(subject)) is None:
        raise TigonError(
            f"Tigon does not support {model_type_of(subject)} models. It supports {', '.join(SPECS)}."
        )
    return spec


def checked_spec(config: Any) -> ModelSpec:
    """Like `spec_of`, but also raises unless the kernels compute exactly what this config describes."""
    spec = spec_of(config)
    check_config(spec, config)
    return spec


def has_head_class(spec: ModelSpec, model: Any) -> bool:
    """Whether the model is the family's language model, or a subclass, rather than a classifier, say."""
    return spec.head_class in (cls.__name__ for cls in type(model).__mro__)
