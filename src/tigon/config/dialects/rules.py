"""What a dialect is made of: a rule for each argument, conversions that read several, and defaults."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

Settings = dict[str, object]

OFF = ("false", "no", "off", "0", "0.0", "none", "", "[]", "{}")
ON = ("true", "yes", "on", "1")
ONE = ("1", "1.0")
FEATURE_IS_OFF = "it belongs to a feature that is off"
LONGEST_CONTEXT = 262144  # As `cutoff_len`, this stands for no limit: no supported model reads more.
REMOVED = object()  # A conversion returns this for one of Tigon's keys that the dialect uses differently.


@dataclass(frozen=True)
class Renamed:
    """An argument that means exactly what one of Tigon's keys does."""

    key: str


@dataclass(frozen=True)
class NoEffect:
    """An argument that is accepted, because it does not change what is trained."""

    reason: str


@dataclass(frozen=True)
class Unsupported:
    """A feature that Tigon lacks. Null and the `accepted` values ask for what Tigon does anyway."""

    feature: str
    accepted: tuple[str, ...] = OFF
    advice: str = "Remove the key"
    # If this is given, the argument matters only where it holds for the translated settings.
    matters: Callable[[Settings], bool] | None = None

    def accepts(self, value: object) -> bool:
        return value is None or str(value).lower() in self.accepted


Rule = Renamed | NoEffect | Unsupported

# A conversion returns Tigon's settings, or raises a ValueError. Its parameters are the arguments that it
# reads, with their types and the other trainer's defaults. Those in capitals are environment variables.
# Its docstring is its description in docs/arguments.md.
Conversion = Callable[..., Settings]


def parameters_of(conversion: Conversion) -> tuple[str, ...]:
    return tuple(inspect.signature(conversion).parameters)


@dataclass(frozen=True)
class Dialect:
    """One trainer's arguments. One that has no rule and no conversion is Tigon's key of the same name."""

    name: str
    rules: Mapping[str, Rule]
    conversions: tuple[Conversion, ...] = ()
    defaults: Mapping[str, object] = field(default_factory=dict)  # These are under Tigon's keys.
    nested: tuple[str, ...] = ()  # Each of these arguments is a mapping of environment variables.

    @cached_property
    def converted(self) -> frozenset[str]:
        return frozenset(name for conversion in self.conversions for name in parameters_of(conversion))

    @cached_property
    def arguments(self) -> frozenset[str]:
        return self.converted.union(self.rules, self.nested)


def renamed(**keys: str) -> dict[str, Rule]:
    return {argument: Renamed(key) for argument, key in keys.items()}


def no_effect(names_by_reason: Mapping[str, str]) -> dict[str, Rule]:
    return {name: NoEffect(reason) for reason, names in names_by_reason.items() for name in names.split()}


def unsupported(names_by_feature: Mapping[str | Unsupported, str]) -> dict[str, Rule]:
    """A feature that is given only by its name is accepted at its off value."""
    return {
        name: Unsupported(feature) if isinstance(feature, str) else feature
        for feature, names in names_by_feature.items()
        for name in names.split()
    }
