"""Finds out which trainer some settings were written for, and translates them to Tigon's keys."""

import json
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from pydantic import ValidationError, validate_call

from tigon.config.dialects.llamafactory import LLAMA_FACTORY, V1_KEYS
from tigon.config.dialects.megatron_swift import MEGATRON_SWIFT
from tigon.config.dialects.qwen_vl_finetune import QWEN_VL_FINETUNE
from tigon.config.dialects.qwen_vl_series import QWEN_VL_SERIES
from tigon.config.dialects.rules import (
    FEATURE_IS_OFF,
    REMOVED,
    Conversion,
    Dialect,
    NoEffect,
    Renamed,
    Settings,
    Unsupported,
    parameters_of,
)
from tigon.config.dialects.swift import SWIFT
from tigon.config.dialects.trainer import TRAINER
from tigon.config.problems import display, value_problems
from tigon.config.schema import TranslationSummary
from tigon.errors import TigonError

DIALECTS = (LLAMA_FACTORY, SWIFT, MEGATRON_SWIFT, QWEN_VL_FINETUNE, QWEN_VL_SERIES)

# With one of these, `model` may be a slip for `model_name_or_path`, and ms-swift's defaults a surprise.
_LLAMA_FACTORY_MARKS = {"finetuning_type", "cutoff_len", "lora_target"}


@dataclass
class Translation:
    """Settings under Tigon's keys, with what became of each argument."""

    dialect: Dialect
    settings: Settings = field(default_factory=dict)
    origins: dict[str, Settings] = field(default_factory=dict)  # The arguments that gave each key.
    no_effect: dict[str, str] = field(default_factory=dict)
    unknown: Settings = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    is_partial: bool = False  # It is true if a conversion has failed.

    def summary(self) -> TranslationSummary | None:
        """Returns None if nothing was translated."""
        if not self.origins:
            return None
        implied = frozenset(key for key in self.origins if self._is_implied(key))
        return TranslationSummary(self.dialect.name, tuple(self._lines()), implied)

    def _is_implied(self, key: str) -> bool:
        return not any(
            key == name or self.dialect.rules.get(name) == Renamed(key) for name in self.origins[key]
        )

    def _lines(self) -> Iterator[str]:
        keys_by_origin: dict[str, list[str]] = {}
        for key, origin in self.origins.items():
            if key not in origin or _written(origin[key]).lower() != _written(self.settings[key]).lower():
                keys_by_origin.setdefault(_listed(origin), []).append(key)
        for source, keys in sorted(keys_by_origin.items(), key=lambda item: not item[0]):
            yield f"{source or 'its defaults'} -> {_listed({key: self.settings[key] for key in keys})}"


def find_dialect(arguments: Mapping[str, object], own_keys: Collection[str]) -> Dialect:
    """The key `dialect` decides, or else the argument that names the model or the data."""
    by_name = {dialect.name.lower(): dialect for dialect in DIALECTS}
    if name := arguments.get("dialect"):
        if str(name).lower() not in by_name:
            raise TigonError(f"dialect: {name} is not supported. Use one of {', '.join(by_name)}.")
        return by_name[str(name).lower()]
    if "dataset_use" in arguments:
        return QWEN_VL_FINETUNE
    if "model_name_or_path" in arguments:
        return LLAMA_FACTORY
    if "model_id" in arguments:
        return QWEN_VL_SERIES
    if "model" not in arguments:
        return LLAMA_FACTORY
    if marks := [key for key in V1_KEYS if key in arguments]:
        raise TigonError(
            f"{marks[0]}: LLaMA-Factory's v1 config format is not supported yet. Use its usual format, "
            "with model_name_or_path and dataset."
        )
    foreign = (arguments.keys() & MEGATRON_SWIFT.arguments) - {*own_keys, *TRAINER.arguments, "model"}
    if not foreign and arguments.keys() & _LLAMA_FACTORY_MARKS:
        raise TigonError(
            "`model` is ms-swift's argument, but the other keys are Tigon's. Write model_name_or_path, or "
            "set dialect: ms-swift to train with its defaults."
        )
    is_megatron = arguments.keys() & (MEGATRON_SWIFT.arguments - SWIFT.arguments - set(own_keys))
    return MEGATRON_SWIFT if is_megatron else SWIFT


def translate(arguments: Mapping[str, object], dialect: Dialect, own_keys: Collection[str]) -> Translation:
    """Applies a dialect's defaults, then its conversions, then its rules. Tigon's own keys win over all."""
    result = Translation(dialect, dict(dialect.defaults), {key: {} for key in dialect.defaults})
    given = dict(_flattened(arguments, dialect, own_keys))
    own = {key: value for key, value in given.items() if key in own_keys and key not in dialect.rules}
    used = set(own)

    for conversion in dialect.conversions:
        read = _arguments_of(conversion, given)
        converted = _convert(conversion, read, result)
        used.update(read if converted else ())
        for key, value in converted.items():
            if key in read:  # The conversion has taken the key's value into account.
                own.pop(key, None)
            if value is not REMOVED:
                result.settings[key], result.origins[key] = value, read

    for name, value in given.items():
        match dialect.rules.get(name):
            case Renamed(key) if value is not None:
                result.settings[key], result.origins[key] = value, {name: value}
            case NoEffect(reason) if value is not None:
                result.no_effect[name] = reason
            case None if name not in used and name not in dialect.converted:
                result.unknown[name] = value
            case None if name not in used and value is not None:
                result.no_effect[name] = "this run is the same without it"

    result.settings |= own
    result.origins = {key: origin for key, origin in result.origins.items() if key not in own}
    for name, value in given.items():
        if isinstance(rule := dialect.rules.get(name), Unsupported) and not rule.accepts(value):
            if rule.matters and not rule.matters(result.settings):
                result.no_effect[name] = FEATURE_IS_OFF
            else:
                refusal = f"{display(name, value)}: {rule.feature} is not supported yet. {rule.advice}."
                result.problems.append(refusal)
    return result


def _flattened(
    arguments: Mapping[str, object], dialect: Dialect, own_keys: Collection[str]
) -> Iterator[tuple[str, object]]:
    """Unpacks nested variables, and rewrites argparse's `--no_switch` as a switch that is off."""
    known = dialect.arguments.union(own_keys)
    for name, value in arguments.items():
        if name in dialect.nested and isinstance(value, Mapping | None):
            # As in ms-swift, a variable that is exported wins.
            yield from (
                (key.upper(), os.environ.get(key.upper(), item)) for key, item in (value or {}).items()
            )
        elif name not in known and name.removeprefix("no_") in known and str(value).lower() == "true":
            yield name.removeprefix("no_"), "false"
        elif name != "dialect":
            yield name, value


def _arguments_of(conversion: Conversion, given: Mapping[str, object]) -> Settings:
    values = {
        name: given.get(name, (os.environ.get(name) or None) if name.isupper() else None)
        for name in parameters_of(conversion)
    }
    return {name: value for name, value in values.items() if value is not None}


def _convert(conversion: Conversion, arguments: Settings, translation: Translation) -> Settings:
    try:
        return validate_call(config={"coerce_numbers_to_str": True})(conversion)(**arguments)
    except ValidationError as error:
        translation.problems.extend(value_problems(error, arguments).values())
    except ValueError as error:
        translation.problems.append(f"{error}.")
    translation.is_partial = True
    return {}


def _listed(settings: Mapping[str, object]) -> str:
    return ", ".join(display(key, _written(value)) for key, value in settings.items())


def _written(value: object) -> str:
    """Writes a value as a config would."""
    is_plain = isinstance(value, str) and value and value.isprintable()
    return str(value) if is_plain else json.dumps(value, ensure_ascii=False, default=str)
