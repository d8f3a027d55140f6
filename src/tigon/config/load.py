"""Reads a YAML file and its overrides into a validated config. All mistakes are reported at once."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from tigon.config.dialects.export import EXPORT
from tigon.config.dialects.rules import Dialect
from tigon.config.dialects.suggestions import unknown_key_problem
from tigon.config.dialects.swift import COMMANDS
from tigon.config.dialects.translation import Translation, find_dialect, translate
from tigon.config.keys.export import ExportConfig, with_source_folder
from tigon.config.problems import value_problems
from tigon.config.recipes import Recipe, find_recipe, suggest_recipe
from tigon.config.schema import TrainConfig
from tigon.config.secrets import is_secret
from tigon.errors import TigonError
from tigon.runtime.files import read_text

RESOLVED_FILE = "tigon_config.yaml"  # A run saves its resolved config under this name, beside its model.

_NULLS = ("", "~", "null", "Null", "NULL")
_PROMPT_KEYS = ("default_system", "system")
# A literal value of these keys may start with a bracket, as [SEG] does, so only these prefixes mean YAML.
_YAML_STARTS = {
    **dict.fromkeys(_PROMPT_KEYS, ('""', "''")),
    **dict.fromkeys(("add_tokens", "add_special_tokens", "new_special_tokens"), ('["', "['")),
}
_OPTIONAL_NAMES = (
    *("tokenized_path", "media_dir", "logging_dir", "run_name", "eval_dataset", "template", "tool_format"),
    *("adapter_name_or_path", "ref_model", "ref_model_adapters", "additional_target", "freeze_extra_modules"),
)
_FREE_FORM_KEY = "reward_kwargs"  # Its values go to the user's code, so no type is known for them.
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
_ASSIGNMENT = re.compile(r"[a-z_0-9]+=")
_Config = TypeVar("_Config", bound=BaseModel)


def read_config(
    path: Path, overrides: Sequence[str] = (), given: Mapping[str, object] | None = None
) -> tuple[TrainConfig, dict[str, str]]:
    """Returns the training config, and the reason why each of other trainers' keys has no effect.

    Where there is no such file, `path` may be a recipe's name, or one of ms-swift's commands. `given` wins
    over the overrides.
    """
    settings, place = _read(path, overrides, given or {}, is_training=True)
    return config_from(settings, place)


def config_from(settings: Mapping[str, object], place: str) -> tuple[TrainConfig, dict[str, str]]:
    """Does what `read_config` does, for settings from Python. Errors name `place` as their source."""
    config, translation = _validate(
        settings, place, TrainConfig, find_dialect(settings, TrainConfig.model_fields)
    )
    return config.with_translation(translation.summary()), translation.no_effect


def recipe_at(path: Path) -> Recipe | None:
    """Returns the recipe that `path` names, unless a file has that name. A folder does not count."""
    if os.path.lexists(path) and not path.is_dir():
        return None
    recipe = find_recipe(str(path))
    if recipe is None and path.name == str(path) and (advice := suggest_recipe(path.name)):
        raise TigonError(f"{path} is neither a file nor a recipe. {advice}")
    return recipe


def read_export_config(path: Path, overrides: Sequence[str] = ()) -> tuple[ExportConfig, dict[str, str]]:
    """Returns the export config, and the reason why each of other trainers' keys has no effect.

    `path` is a config file, or the folder of the adapter or the model to export.
    """
    if path.is_dir():
        settings, place = with_source_folder(read_overrides(overrides), path), str(path)
    else:
        settings, place = _read(path, overrides, {}, is_training=False)
    config, translation = _validate(settings, place, ExportConfig, EXPORT)
    return config, translation.no_effect


def read_overrides(overrides: Sequence[str]) -> dict[str, object]:
    """Parses command-line overrides. The values are not validated, and scalars stay text."""
    return dict(_read_arguments(overrides))


def checked_config(settings: Mapping[str, object], place: str) -> TrainConfig:
    """Validates settings as a training config. Errors name `place` as their source."""
    return config_from(settings, place)[0]


def _read(
    path: Path, overrides: Sequence[str], given: Mapping[str, object], *, is_training: bool
) -> tuple[dict[str, object], str]:
    """Returns the settings, and the name of their source."""
    if str(path).startswith("--"):  # With no file, the first flag has been taken for its name.
        return read_overrides([str(path), *overrides]) | dict(given), "The settings"
    if is_training and str(path) in COMMANDS and not path.is_file():
        has_file = overrides and not overrides[0].startswith("--") and not _ASSIGNMENT.match(overrides[0])
        settings, place = (
            _read(Path(overrides[0]), overrides[1:], given, is_training=False)
            if has_file
            else (read_overrides(overrides) | dict(given), "The settings")
        )
        return COMMANDS[str(path)] | settings, place
    settings = read_overrides(overrides) | dict(given)
    if is_training and (recipe := recipe_at(path)):
        return recipe.with_overrides(settings), str(path)
    return read_settings(path) | settings, str(path)


def _validate(
    settings: Mapping[str, object], place: str, config_class: type[_Config], dialect: Dialect
) -> tuple[_Config, Translation]:
    own_keys = config_class.model_fields
    translation = translate(settings, dialect, own_keys)
    unknown = (unknown_key_problem(*each, dialect, own_keys) for each in translation.unknown.items())
    problems = [*filter(None, unknown), *translation.problems]
    try:
        config = config_class.model_validate(translation.settings)
    except ValidationError as error:
        for key, problem in value_problems(error, translation.settings).items():
            sources = [name for name in translation.origins.get(key or "", ()) if name != key]
            # A conversion that failed has left out its keys, which says nothing of the user's settings.
            if key in translation.settings or not translation.is_partial:
                problems.append(problem + f" It comes from {', '.join(sources)}." * bool(sources))
    if problems:
        separator = " " if len(problems) == 1 else "\n  "
        raise TigonError(separator.join([f"{place}:", *dict.fromkeys(problems)]))
    return config, translation


def read_settings(path: Path) -> dict[str, object]:
    """Parses a YAML file. The values are not validated, and scalars stay text."""
    root = _compose(read_text(path), str(path))
    if not isinstance(root, yaml.MappingNode):
        raise TigonError(f"{path} must hold one `key: value` setting on each line.")
    return _mapping(root, str(path))


def _read_arguments(arguments: Sequence[str]) -> Iterator[tuple[str, object]]:
    """Reads `key=value`, `--key=value`, `--key value`, a list as `--key a b`, and a bare `--switch`."""
    remaining = list(arguments)
    while remaining:
        argument = remaining.pop(0)
        if not argument.startswith("--"):
            yield _read_override(argument)
            continue
        name, equals, text = argument[2:].partition("=")
        values = [text] if equals else []
        while not equals and remaining and not (remaining[0][:2] == "--" or _ASSIGNMENT.match(remaining[0])):
            values.append(remaining.pop(0))
        key = name.replace("-", "_")
        yield (key, values) if len(values) > 1 else _read_override(f"{key}={values[0] if values else 'true'}")


def _read_override(argument: str) -> tuple[str, object]:
    key, equals, text = argument.partition("=")
    if not key or not equals or key.startswith("-"):
        raise TigonError(f"Cannot read the override {argument!r}. Write it as key=value or --key value.")
    if text.startswith(_YAML_STARTS.get(key, ("[", "{", '"', "'"))):
        place = f"The override {key}"
        node = _compose(text, place)
        assert node is not None
        return key, _value(node, place, is_free_form=key == _FREE_FORM_KEY)
    is_empty_prompt = key in _PROMPT_KEYS and not text  # The shell has removed its quotes.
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
