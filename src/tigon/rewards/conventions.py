"""Loads a user's reward, and calls it as the trainer that it was written for does.

verl calls a function with one completion. TRL and ms-swift call it with lists, which here hold one
prompt's completions.
"""

import importlib.util
import inspect
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from uuid import uuid4

from tigon.data.formats.turns import RewardInputs
from tigon.rewards.swift_imports import provide_swift, registered_rewards

VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
DEFAULT_FUNCTION = "compute_score"
_TRL_LISTS = {"prompts", "completions", "completion_ids"}


class InvalidReward(Exception):
    """A reward cannot be called. The message completes a sentence that begins with the reward's name."""


class InvalidResult(Exception):
    """A reward returned no valid score. The arguments are what it returned, and what is wrong with that."""


class DecodedCompletion(NamedTuple):
    """A completion as a reward function sees it."""

    text: str
    token_ids: Sequence[int]
    is_truncated: bool


class CompletionGroup(NamedTuple):
    """A prompt's completions, with the state of the run that sampled them."""

    inputs: RewardInputs
    completions: Sequence[DecodedCompletion]
    columns: Mapping[str, object]
    trainer_state: Mapping[str, float]


class GroupScores(NamedTuple):
    """What one reward returned and logged for a `CompletionGroup`."""

    scores: list[float | None]  # None where the reward does not apply.
    metrics: dict[str, float]  # From TRL's log_metric.
    extras: dict[str, list[object]]  # From TRL's log_extra, with a value for each completion.


class Reward:
    """A user's reward function, loaded from its file.

    `options` are the run's `reward_kwargs`, and `settings` the other attributes of ms-swift's `args`.
    """

    def __init__(
        self, path: Path, name: str, options: Mapping[str, object], settings: Mapping[str, object]
    ) -> None:
        function, is_registered = _find_reward(path, name)
        self._is_swift = (
            is_registered
            or inspect.isclass(function)
            or any(base.__name__ in ("ORM", "AsyncORM") for base in type(function).__mro__)
        )
        self._options = options
        if inspect.isclass(function) or (is_registered and "args" in _parameter_names(function)[0]):
            given = {"args": SimpleNamespace(**{**settings, **options}), **options}
            # ms-swift passes only `args`, so a constructor's **kwargs gets nothing else.
            named, takes_any = _parameter_names(function)
            function = function(
                **{k: v for k, v in given.items() if k in named or (takes_any and k == "args")}
            )
            self._options = {k: v for k, v in options.items() if _takes(function, k)}
        self._function: Callable[..., Any] = function
        names = set(_parameter_names(function)[0])
        self.scores_groups = "solution_str" not in names and (self._is_swift or bool(names & _TRL_LISTS))
        try:
            if self.scores_groups:
                inspect.signature(function).bind_partial(**self._options)
            else:
                inspect.signature(function).bind(**dict.fromkeys(VERL_ARGUMENTS), **self._options)
        except TypeError as error:
            if self.scores_groups:
                raise InvalidReward(f"does not take its reward_kwargs ({error})") from None
            raise InvalidReward(
                f"must take {', '.join([*VERL_ARGUMENTS, *options])} by keyword, as for verl ({error}), or "
                "`completions`, as for TRL"
            ) from None

    def required_columns(self) -> list[str]:
        """Returns the parameters that have no default, and that only a row's columns can fill."""
        if not self.scores_groups:
            return []
        parameters = list(inspect.signature(self._function).parameters.values())[self._is_swift :]
        provided = self._arguments(
            CompletionGroup(RewardInputs("", None, None), [], {}, {}), GroupScores([], {}, {})
        )
        return [
            each.name
            for each in parameters
            if each.default is each.empty
            and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            and each.name not in provided
        ]

    def score_one(self, arguments: Mapping[str, object], wait: Callable[[Any], Any]) -> dict[str, float]:
        """Returns `score` and any other numbers that a verl-style reward gives. `wait` awaits async calls."""
        result = wait(self._function(**arguments, **self._options))
        given = result if isinstance(result, Mapping) else {"score": result}
        metrics = {str(key): number for key, value in given.items() if (number := _finite(value)) is not None}
        if "score" not in metrics:
            raise InvalidResult(result, "is no finite number and no dict with one as `score`")
        return metrics

    def score_group(self, group: CompletionGroup, wait: Callable[[Any], Any]) -> GroupScores:
        """Calls a reward that was written for TRL or ms-swift."""
        scores = GroupScores([], {}, {})
        arguments = self._arguments(group, scores)
        positional = [arguments.pop("completions")] if self._is_swift else []
        keywords = {key: value for key, value in arguments.items() if _takes(self._function, key)}
        result = wait(self._function(*positional, **keywords))
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple) or len(values) != len(group.completions):
            raise InvalidResult(
                result, f"is no list of {len(group.completions)} rewards, one for each completion"
            )
        for value in values:
            # Both trainers turn None into NaN, so NaN also means that the reward does not apply.
            if (score := _finite(value)) is None and value is not None and value == value:
                raise InvalidResult(value, "is neither a finite number nor None")
            scores.scores.append(score)
        return scores

    def _arguments(self, group: CompletionGroup, logged: GroupScores) -> dict[str, Any]:
        columns = {name: _repeat(value, group) for name, value in group.columns.items()}
        standard = _swift_arguments(group) if self._is_swift else _trl_arguments(group, logged)
        if not self._is_swift:
            columns = {name: each for name, each in columns.items() if name not in ("prompt", "completion")}
        return {
            **columns,
            **standard,
            "trainer_state": SimpleNamespace(**group.trainer_state),
            **self._options,
        }


def columns_of(inputs: RewardInputs) -> dict[str, object]:
    """Returns a row's columns, with its ground truth also under the names that rewards commonly use."""
    answer = inputs.ground_truth
    aliases = {} if answer is None else {"solution": answer, "ground_truth": answer}
    return {"data_source": inputs.data_source, **aliases, **inputs.columns}


def _trl_arguments(group: CompletionGroup, logged: GroupScores) -> dict[str, Any]:
    inputs = group.inputs
    prompt = inputs.columns.get("prompt")
    completions: list[object] = [each.text for each in group.completions]
    if inputs.is_conversation:
        completions = [[{"role": "assistant", "content": text}] for text in completions]
        prompt = prompt if isinstance(prompt, list) else list(inputs.messages)
    elif not isinstance(prompt, str) and inputs.messages:
        prompt = inputs.messages[-1]["content"]

    def log_metric(name: str, value: object) -> None:
        if (number := _finite(value)) is not None:
            logged.metrics[str(name)] = number

    def log_extra(column: str, values: Sequence[object]) -> None:
        logged.extras.setdefault(str(column), []).extend(values)

    return {
        "prompts": _repeat(prompt, group),
        "completions": completions,
        "completion_ids": [list(each.token_ids) for each in group.completions],
        "log_metric": log_metric,
        "log_extra": log_extra,
    }


def _swift_arguments(group: CompletionGroup) -> dict[str, Any]:
    completions, prompt = group.completions, list(group.inputs.messages)
    return {
        "completions": [each.text for each in completions],
        "messages": [
            [*deepcopy(prompt), {"role": "assistant", "content": each.text}] for each in completions
        ],
        "response_token_ids": [list(each.token_ids) for each in completions],
        "is_truncated": [each.is_truncated for each in completions],
        "finish_reason": ["length" if each.is_truncated else "stop" for each in completions],
        "prompt_id": _repeat(uuid4().hex, group),
        "request_id": [uuid4().hex for _ in completions],
        "rollout_infos": _repeat({}, group),
    }


def _repeat(value: object, group: CompletionGroup) -> list[object]:
    """Returns a copy for each completion, since a reward may modify its arguments."""
    return [deepcopy(value) for _ in group.completions]


def _find_reward(path: Path, name: str) -> tuple[Any, bool]:
    """Imports the file. Returns the reward of that name, and whether it comes from ms-swift's `orms`."""
    sys.path.insert(0, str(path.parent))
    provide_swift()
    spec = importlib.util.spec_from_file_location("tigon_reward", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    registered = registered_rewards()
    if name in registered:
        return registered[name], True
    if callable(found := getattr(module, name, None)):
        return found, False
    if name == DEFAULT_FUNCTION and len(registered) == 1:
        return registered.popitem()[1], True
    choices = f". It registers {', '.join(registered)}" if registered else ""
    raise InvalidReward(f"has no function {name}{choices}")


def _parameter_names(function: Callable[..., Any]) -> tuple[list[str], bool]:
    """Returns the names of a function's parameters, and whether it takes any other keyword."""
    parameters = inspect.signature(function).parameters.values()
    named = [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return named, any(each.kind == each.VAR_KEYWORD for each in parameters)


def _takes(function: Callable[..., Any], keyword: str) -> bool:
    named, takes_any = _parameter_names(function)
    return takes_any or keyword in named


def _finite(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if not isinstance(value, str | bytes) and math.isfinite(value):
            return float(value)
    return None
