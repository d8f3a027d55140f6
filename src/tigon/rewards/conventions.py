"""Loads a user's reward, and calls it as the trainer that it was written for does.

verl calls a function with one completion. TRL and ms-swift call it with lists, here those of one group.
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

from tigon.data.formats.turns import Question
from tigon.rewards.swift_imports import provide_swift, registered_rewards

VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
USUAL_NAME = "compute_score"
_TRL_LISTS = {"prompts", "completions", "completion_ids"}


class Refused(Exception):
    """The message completes a sentence that begins with the reward's name."""


class BadResult(Exception):
    """The arguments are what a reward returned, and what is wrong with that."""


class Reply(NamedTuple):
    text: str
    token_ids: Sequence[int]
    is_truncated: bool


class Group(NamedTuple):
    """A prompt's completions, with the state of the run that drew them."""

    question: Question
    replies: Sequence[Reply]
    columns: Mapping[str, object]
    trainer_state: Mapping[str, float]


class GroupScores(NamedTuple):
    scores: list[float | None]  # None where the reward does not apply.
    metrics: dict[str, float]  # From TRL's log_metric.
    extras: dict[str, list[object]]  # From TRL's log_extra, with a value for each completion.


class Reward:
    """`options` are the run's `reward_kwargs`, and `settings` the other attributes of ms-swift's `args`."""

    def __init__(
        self, path: Path, name: str, options: Mapping[str, object], settings: Mapping[str, object]
    ) -> None:
        found, is_registered = _find(path, name)
        self._is_swift = (
            is_registered
            or inspect.isclass(found)
            or any(base.__name__ in ("ORM", "AsyncORM") for base in type(found).__mro__)
        )
        self._options = options
        if inspect.isclass(found) or (is_registered and "args" in _names(found)[0]):
            given = {"args": SimpleNamespace(**{**settings, **options}), **options}
            # ms-swift passes only `args`, so a constructor's **kwargs gets nothing else.
            named, takes_any = _names(found)
            found = found(**{k: v for k, v in given.items() if k in named or (takes_any and k == "args")})
            self._options = {k: v for k, v in options.items() if _takes(found, k)}
        self._function: Callable[..., Any] = found
        names = set(_names(found)[0])
        self.scores_groups = "solution_str" not in names and (self._is_swift or bool(names & _TRL_LISTS))
        try:
            if self.scores_groups:
                inspect.signature(found).bind_partial(**self._options)
            else:
                inspect.signature(found).bind(**dict.fromkeys(VERL_ARGUMENTS), **self._options)
        except TypeError as error:
            if self.scores_groups:
                raise Refused(f"does not take its reward_kwargs ({error})") from None
            raise Refused(
                f"must take {', '.join([*VERL_ARGUMENTS, *options])} by keyword, as for verl ({error}), or "
                "`completions`, as for TRL"
            ) from None

    def required_columns(self) -> list[str]:
        """The parameters that have no default, and that only a row can fill."""
        if not self.scores_groups:
            return []
        parameters = list(inspect.signature(self._function).parameters.values())[self._is_swift :]
        provided = self._arguments(Group(Question("", None, None), [], {}, {}), GroupScores([], {}, {}))
        return [
            each.name
            for each in parameters
            if each.default is each.empty
            and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            and each.name not in provided
        ]

    def score_one(self, arguments: Mapping[str, object], wait: Callable[[Any], Any]) -> dict[str, float]:
        """`score`, and whichever extras are numbers. `wait` gives the result of a call that may be async."""
        result = wait(self._function(**arguments, **self._options))
        given = result if isinstance(result, Mapping) else {"score": result}
        figures = {str(key): number for key, value in given.items() if (number := _finite(value)) is not None}
        if "score" not in figures:
            raise BadResult(result, "is no finite number and no dict with one as `score`")
        return figures

    def score_group(self, group: Group, wait: Callable[[Any], Any]) -> GroupScores:
        found = GroupScores([], {}, {})
        arguments = self._arguments(group, found)
        positional = [arguments.pop("completions")] if self._is_swift else []
        taken = {key: value for key, value in arguments.items() if _takes(self._function, key)}
        result = wait(self._function(*positional, **taken))
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple) or len(values) != len(group.replies):
            raise BadResult(result, f"is no list of {len(group.replies)} rewards, one for each completion")
        for value in values:
            # Both trainers turn None into NaN, so NaN also means that the reward does not apply.
            if (score := _finite(value)) is None and value is not None and value == value:
                raise BadResult(value, "is neither a finite number nor None")
            found.scores.append(score)
        return found

    def _arguments(self, group: Group, logged: GroupScores) -> dict[str, Any]:
        columns = {name: _repeat(value, group) for name, value in group.columns.items()}
        own = _swift_arguments(group) if self._is_swift else _trl_arguments(group, logged)
        if not self._is_swift:
            columns = {name: each for name, each in columns.items() if name not in ("prompt", "completion")}
        return {**columns, **own, "trainer_state": SimpleNamespace(**group.trainer_state), **self._options}


def columns_of(question: Question) -> dict[str, object]:
    """The row's columns. Its answer also goes by the names that rewards usually give it."""
    answer = question.ground_truth
    usual = {} if answer is None else {"solution": answer, "ground_truth": answer}
    return {"data_source": question.data_source, **usual, **question.columns}


def _trl_arguments(group: Group, logged: GroupScores) -> dict[str, Any]:
    question = group.question
    prompt = question.columns.get("prompt")
    completions: list[object] = [reply.text for reply in group.replies]
    if question.is_conversation:
        completions = [[{"role": "assistant", "content": text}] for text in completions]
        prompt = prompt if isinstance(prompt, list) else list(question.messages)
    elif not isinstance(prompt, str) and question.messages:
        prompt = question.messages[-1]["content"]

    def log_metric(name: str, value: object) -> None:
        if (number := _finite(value)) is not None:
            logged.metrics[str(name)] = number

    def log_extra(column: str, values: Sequence[object]) -> None:
        logged.extras.setdefault(str(column), []).extend(values)

    return {
        "prompts": _repeat(prompt, group),
        "completions": completions,
        "completion_ids": [list(reply.token_ids) for reply in group.replies],
        "log_metric": log_metric,
        "log_extra": log_extra,
    }


def _swift_arguments(group: Group) -> dict[str, Any]:
    replies, prompt = group.replies, list(group.question.messages)
    return {
        "completions": [reply.text for reply in replies],
        "messages": [[*deepcopy(prompt), {"role": "assistant", "content": reply.text}] for reply in replies],
        "response_token_ids": [list(reply.token_ids) for reply in replies],
        "is_truncated": [reply.is_truncated for reply in replies],
        "finish_reason": ["length" if reply.is_truncated else "stop" for reply in replies],
        "prompt_id": _repeat(uuid4().hex, group),
        "request_id": [uuid4().hex for _ in replies],
        "rollout_infos": _repeat({}, group),
    }


def _repeat(value: object, group: Group) -> list[object]:
    """A copy for each completion, since a reward may change what it is given."""
    return [deepcopy(value) for _ in group.replies]


def _find(path: Path, name: str) -> tuple[Any, bool]:
    """The reward of that name in the file, and whether it comes from ms-swift's `orms`."""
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
    if name == USUAL_NAME and len(registered) == 1:
        return registered.popitem()[1], True
    choices = f". It registers {', '.join(registered)}" if registered else ""
    raise Refused(f"has no function {name}{choices}")


def _names(function: Callable[..., Any]) -> tuple[list[str], bool]:
    """The names of a function's parameters, and whether it takes any other keyword."""
    parameters = inspect.signature(function).parameters.values()
    named = [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return named, any(each.kind == each.VAR_KEYWORD for each in parameters)


def _takes(function: Callable[..., Any], keyword: str) -> bool:
    named, takes_any = _names(function)
    return takes_any or keyword in named


def _finite(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if not isinstance(value, str | bytes) and math.isfinite(value):
            return float(value)
    return None
