"""Reads a YAML file and its overrides into a validated config. All mistakes are reported at once."""

import difflib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from tigon.config.dialects import (
    EXPORT_NO_EFFECT,
    EXPORT_UNSUPPORTED,
    NO_EFFECT,
    UNSUPPORTED,
    Unsupported,
    is_switched_off,
)
from tigon.config.recipes import Recipe, find_recipe, suggest_recipe
from tigon.config.schema import ExportConfig, TrainConfig
from tigon.config.secrets import is_secret
from tigon.errors import TigonError
from tigon.runtime.files import read_text

RESOLVED_FILE = "tigon_config.yaml"  # A run saves its resolved config under this name, beside its model.

_NULLS = ("", "~", "null", "Null", "NULL")
# A literal value of these keys may start with a bracket, as [SEG] does, so only these prefixes mean YAML.
_YAML_STARTS = {
    "default_system": ('""', "''"),
    **dict.fromkeys(("add_tokens", "add_special_tokens"), ('["', "['")),
}
_OPTIONAL_NAMES = (
    *("tokenized_path", "media_dir", "logging_dir", "run_name", "eval_dataset", "template", "tool_format"),
    *("adapter_name_or_path", "ref_model", "ref_model_adapters", "additional_target", "freeze_extra_modules"),
)
_FREE_FORM_KEY = "reward_kwargs"  # Its values go to the user's code, so no type is known for them.
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
_REQUIRED_VALUE = {
    "model_name_or_path": "a model's folder or its name on the Hugging Face hub",
    "output_dir": "the folder for the trained model",
    "export_dir": "the folder for the merged model",
}
_Config = TypeVar("_Config", bound=BaseModel)


def read_config(
    path: Path, overrides: Sequence[str] = (), given: Mapping[str, object] | None = None
) -> tuple[TrainConfig, dict[str, str]]:
    """Returns the training config, and the reason why each of other trainers' keys has no effect.

    Where there is no such file, `path` may be a recipe's name. `given` wins over the overrides.
    """
    return _read(path, overrides, TrainConfig, NO_EFFECT, UNSUPPORTED, given)


def config_from(settings: Mapping[str, object], place: str) -> tuple[TrainConfig, dict[str, str]]:
    """Does what `read_config` does, for settings from Python. Errors name `place` as their source."""
    return _validate(settings, place, TrainConfig, NO_EFFECT, UNSUPPORTED)


def recipe_at(path: Path) -> Recipe | None:
    """Returns the recipe that `path` names, unless a file has that name. A folder does not count."""
    if os.path.lexists(path) and not path.is_dir():
        return None
    recipe = find_recipe(str(path))
    if recipe is None and path.name == str(path) and (advice := suggest_recipe(path.name)):
        raise TigonError(f"{path} is neither a file nor a recipe. {advice}")
    return recipe


def read_export_config(path: Path, overrides: Sequence[str] = ()) -> tuple[ExportConfig, dict[str, str]]:
    """Returns the export config, and the reason why each of other trainers' keys has no effect."""
    return _read(path, overrides, ExportConfig, EXPORT_NO_EFFECT, EXPORT_UNSUPPORTED)


def read_overrides(overrides: Sequence[str]) -> dict[str, object]:
    """Parses command-line overrides. The values are not validated, and scalars stay text."""
    return dict(map(_read_override, _flags_as_overrides(overrides)))


def checked_config(settings: Mapping[str, object], place: str) -> TrainConfig:
    """Validates settings as a training config. Errors name `place` as their source."""
    return _validate(settings, place, TrainConfig, NO_EFFECT, UNSUPPORTED)[0]


def _read(
    path: Path,
    overrides: Sequence[str],
    config_class: type[_Config],
    no_effect: Mapping[str, str],
    unsupported: Mapping[str, Unsupported],
    given: Mapping[str, object] | None = None,
) -> tuple[_Config, dict[str, str]]:
    # With no file, the first flag has been taken for its name.
    if has_no_file := str(path).startswith("--"):
        overrides = [str(path), *overrides]
    settings = read_overrides(overrides) | dict(given or {})
    if config_class is TrainConfig and (recipe := recipe_at(path)):
        settings = recipe.with_overrides(settings)
    elif not has_no_file:
        settings = read_settings(path) | settings
    return _validate(
        settings, "The settings" if has_no_file else str(path), config_class, no_effect, unsupported
    )


def _validate(
    settings: Mapping[str, object],
    place: str,
    config_class: type[_Config],
    no_effect: Mapping[str, str],
    unsupported: Mapping[str, Unsupported],
) -> tuple[_Config, dict[str, str]]:
    own = {key: value for key, value in settings.items() if key in config_class.model_fields}
    compat = {key: value for key, value in settings.items() if key not in own}

    problems = list(_compat_key_problems(compat, list(config_class.model_fields), no_effect, unsupported))
    try:
        config = config_class.model_validate(own)
    except ValidationError as error:
        problems.extend(_value_problems(error, own))
    if problems:
        separator = " " if len(problems) == 1 else "\n  "
        raise TigonError(separator.join([f"{place}:", *problems]))
    return config, {key: no_effect[key] for key in compat if key in no_effect and compat[key] is not None}


def read_settings(path: Path) -> dict[str, object]:
    """Parses a YAML file. The values are not validated, and scalars stay text."""
    root = _compose(read_text(path), str(path))
    if not isinstance(root, yaml.MappingNode):
        raise TigonError(f"{path} must hold one `key: value` setting on each line.")
    return _mapping(root, str(path))


def _flags_as_overrides(arguments: Sequence[str]) -> Iterator[str]:
    """Rewrites `--key value`, `--key=value` and a bare `--switch` as `key=value`."""
    remaining = list(arguments)
    while remaining:
        argument = remaining.pop(0)
        if not argument.startswith("--"):
            yield argument
            continue
        key, equals, value = argument[2:].partition("=")
        if not equals:
            is_switch = (
                not remaining or remaining[0].startswith("--") or re.match(r"[a-z_0-9]+=", remaining[0])
            )
            value = "true" if is_switch else remaining.pop(0)
        yield f"{key.replace('-', '_')}={value}"


def _read_override(argument: str) -> tuple[str, object]:
    key, equals, text = argument.partition("=")
    if not key or not equals or key.startswith("-"):
        raise TigonError(f"Cannot read the override {argument!r}. Write it as key=value or --key value.")
    if text.startswith(_YAML_STARTS.get(key, ("[", "{", '"', "'"))):
        place = f"The override {key}"
        node = _compose(text, place)
        assert node is not None
        return key, _value(node, place, is_free_form=key == _FREE_FORM_KEY)
    is_empty_prompt = key == "default_system" and not text  # The shell has removed its quotes.
    return key, None if _is_null(key, text) and not is_empty_prompt else text


def _is_null(key: str, text: str) -> bool:
    """Scripts write Python's None for a key that is unset, and people write "none", or "false" for a name."""
    if text in (*_NULLS, "None"):
        return True
    return key in _OPTIONAL_NAMES and text.lower() in ("none", "false")


def _compose(text: str, place: str) -> yaml.Node | None:
    try:
        node: yaml.Node | None = yaml.compose(text, Loader=yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
            raise TigonError(f"{place}: not valid YAML ({error}).") from error
        line = error.problem_mark.line
        # The mistake is often on the line before, and repr shows a tab or a no-break space for what it is.
        near = "\n".join(text.splitlines()[max(line - 1, 0) : line + 1])
        may_be_secret = any(map(is_secret, re.findall(r"\w+", f"{place} {text}")))
        excerpt = "." if may_be_secret else f" in {near!r}"
        raise TigonError(f"{place}, line {line + 1}: not valid YAML ({error.problem}){excerpt}") from None
    return node


def _mapping(
    node: yaml.MappingNode, place: str, depth: int = 0, is_free_form: bool = False
) -> dict[str, object]:
    mapping: dict[str, object] = {}
    for key_node, value_node in node.value:
        key = str(key_node.value)
        if key in mapping:
            raise TigonError(f"{place}, line {key_node.start_mark.line + 1}: {key} is set twice. Keep one.")
        mapping[key] = _value(value_node, place, depth + 1, is_free_form or key == _FREE_FORM_KEY)
        is_plain = isinstance(value_node, yaml.ScalarNode) and not value_node.style
        if depth == 0 and is_plain and _is_null(key, value_node.value):
            mapping[key] = None
    return mapping


def _value(node: yaml.Node, place: str, depth: int = 1, is_free_form: bool = False) -> object:
    """Scalars stay text until their key's type reads them.

    YAML 1.1 would take `1e-4` for a string, `010` for 8 and a folder named `2025-01-31` for a date.
    """
    if depth > (6 if is_free_form else 3):  # An alias can make a document infinitely deep.
        raise TigonError(f"{place}, line {node.start_mark.line + 1}: no setting is nested this deeply.")
    if isinstance(node, yaml.MappingNode):
        return _mapping(node, place, depth, is_free_form)
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, place, depth + 1, is_free_form) for item in node.value]
    if isinstance(node, yaml.ScalarNode) and node.style:  # The scalar is quoted.
        return node.value
    if is_free_form and (_NUMBER.fullmatch(node.value) or node.value.lower() in ("true", "false")):
        return json.loads(node.value.lower())
    return None if node.value in _NULLS else node.value


def _compat_key_problems(
    settings: Mapping[str, object],
    own: Sequence[str],
    no_effect: Mapping[str, str],
    unsupported: Mapping[str, Unsupported],
) -> Iterator[str]:
    accepted = [*own, *no_effect]
    for key, value in settings.items():
        if entry := unsupported.get(key):
            if not entry.accepts(value):
                yield f"{_display(key, value)}: {entry.feature} is not supported yet. {entry.advice}."
        elif key not in accepted:
            close = difflib.get_close_matches(key.lower(), [*accepted, *unsupported], n=1, cutoff=0.7)
            # A key that is close to one of Tigon's own may be a typo, whatever its value.
            if not is_switched_off(key, value) or difflib.get_close_matches(key.lower(), own, cutoff=0.8):
                yield f"unknown key {key!r}. " + (f"Did you mean {close[0]}?" if close else "Remove it.")


def _display(key: str, value: object) -> str:
    return key if is_secret(key) else f"{key}: {value}"


def _value_problems(error: ValidationError, settings: Mapping[str, object]) -> Iterator[str]:
    # A union fails once for each of its members, and one line about the key is enough.
    for key, detail in {str(d["loc"][0]) if d["loc"] else None: d for d in error.errors()}.items():
        cause = detail["msg"].removeprefix("Value error, ").replace("Input should", "must")
        if key is None:
            yield f"{cause}."
        elif settings.get(key) is None and key in _REQUIRED_VALUE:
            yield f"{key} is missing. Set it to {_REQUIRED_VALUE[key]}."
        elif settings[key] is None:
            yield f"{key} has no value. Give it one, or remove the key."
        elif detail["type"] == "literal_error":
            yield f"{key}: {settings[key]} is not supported. Use {detail['ctx']['expected']}."
        else:
            yield f"{_display(key, settings[key])}: {cause}."
