"""ShareGPT, `messages` and Alpaca rows, all read into one form: a chat."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from tigon.data.files import is_unicode
from tigon.errors import TigonError

Role = Literal["system", "user", "assistant"]
Row = Mapping[str, object]

# Each of these changes what a row teaches, so ignoring it would train on something else.
_UNSUPPORTED_COLUMNS = ("videos", "video", "audios", "tools", "objects", "rejected", "rejected_response")
_VERDICT_COLUMNS = ("label", "kto_tag")  # Of KTO data.
_UNSUPPORTED_MESSAGE_KEYS = ("tool_calls", "function_call", "loss", "loss_scale", "weight")


@dataclass(frozen=True)
class Turn:
    role: Role
    text: str
    reasoning: str = ""


@dataclass(frozen=True)
class Chat:
    """An optional system turn, then user and assistant turns in alternation, ending on a reply."""

    turns: tuple[Turn, ...]
    images: tuple[str, ...] = ()


@dataclass(frozen=True)
class MessageFormat:
    """Rows that hold a list of messages. The fields are named as in dataset_info.json."""

    messages: str = "conversations"
    system: str | None = None
    images: str | None = None
    role_tag: str = "from"
    content_tag: str = "value"
    user_tag: str = "human"
    assistant_tag: str = "gpt"
    system_tag: str = "system"

    def turns(self, row: Row) -> list[Turn]:
        messages = _required(row, self.messages)
        if not isinstance(messages, list):
            raise TigonError(f"`{self.messages}` must be a list of messages, not {reprlib.repr(messages)}.")
        return [self._turn(message, f"message {number}") for number, message in enumerate(messages, start=1)]

    def _turn(self, message: object, name: str) -> Turn:
        if not isinstance(message, dict):
            raise TigonError(f"{name} must be an object, not {reprlib.repr(message)}.")
        for key in _UNSUPPORTED_MESSAGE_KEYS:
            if message.get(key) not in (None, []):
                raise TigonError(f"{name} has `{key}`, which is not supported yet. Remove it.")
        roles: dict[str, Role] = {
            self.system_tag: "system",
            self.user_tag: "user",
            self.assistant_tag: "assistant",
        }
        tag = _text(_required(message, self.role_tag, name), f"`{self.role_tag}` of {name}")
        if tag not in roles:
            raise TigonError(f"{name} has the role {tag!r}; the supported roles are {', '.join(roles)}.")
        if isinstance(message.get(self.content_tag), list):
            raise TigonError(
                f"`{self.content_tag}` of {name} is a list of parts, which is not supported yet. Write it as "
                "one string with <image> for each image, and list their paths in the row's `images`."
            )
        return Turn(
            roles[tag],
            _text(_required(message, self.content_tag, name), f"`{self.content_tag}` of {name}"),
            _optional_text(message, "reasoning_content"),
        )


@dataclass(frozen=True)
class AlpacaFormat:
    """Rows that hold one instruction and its response. The fields are named as in dataset_info.json."""

    prompt: str = "instruction"
    query: str | None = "input"
    response: str = "output"
    history: str | None = None
    system: str | None = None
    images: str | None = None

    def turns(self, row: Row) -> list[Turn]:
        history = (row.get(self.history) if self.history else None) or []
        if not isinstance(history, list) or not all(isinstance(p, list) and len(p) == 2 for p in history):
            raise TigonError(f"`{self.history}` must be a list of [user, assistant] pairs.")
        turns = []
        for question, answer in history:
            turns.append(Turn("user", _text(question, f"a question in `{self.history}`")))
            turns.append(Turn("assistant", _text(answer, f"an answer in `{self.history}`")))
        parts = (_text(_required(row, self.prompt), f"`{self.prompt}`"), _optional_text(row, self.query))
        turns.append(Turn("user", "\n".join(filter(None, parts))))
        turns.append(Turn("assistant", _text(_required(row, self.response), f"`{self.response}`")))
        return turns


RowFormat = MessageFormat | AlpacaFormat


def parse_chat(row: object, row_format: RowFormat | None = None) -> Chat:
    """Reads a row in `row_format` or, without one, in the format that its keys show."""
    if not isinstance(row, dict):
        raise TigonError(f"a row must be a JSON object, not {reprlib.repr(row)}.")
    if row_format is None:
        for column in _UNSUPPORTED_COLUMNS:
            if row.get(column):
                raise TigonError(f"`{column}` is not supported yet; rows can hold text and images.")
        for column in _VERDICT_COLUMNS:
            if row.get(column) is False:
                raise TigonError(
                    f"`{column}` is false, which marks a reply to avoid, but stage sft would teach it. "
                    "Remove such rows, or the key if it means something else."
                )
        row_format = _detect_format(row)
    turns = row_format.turns(row)
    system = _optional_text(row, row_format.system)
    if system and turns and turns[0].role != "system":
        turns.insert(0, Turn("system", system))
    _check_alternation(turns)
    return Chat(tuple(turns), _image_paths(row, row_format.images))


def _detect_format(row: Row) -> RowFormat:
    images = "image" if row.get("image") and not row.get("images") else "images"
    for column in ("messages", "conversations"):
        if (messages := row.get(column)) is None:
            continue
        first = messages[0] if isinstance(messages, list) and messages else None
        if isinstance(first, dict) and "from" in first:
            return MessageFormat(column, "system", images)
        return MessageFormat(column, "system", images, "role", "content", "user", "assistant")
    if "instruction" in row:
        return AlpacaFormat(history="history", system="system", images=images)
    raise TigonError(
        f"the row has no `messages`, `conversations` or `instruction`; its keys are {_keys(row)}. "
        "Rename the column, or describe the file in dataset_info.json."
    )


def _check_alternation(turns: list[Turn]) -> None:
    roles = [turn.role for turn in turns]
    dialogue = roles[1:] if roles[:1] == ["system"] else roles
    if not dialogue or dialogue != ["user", "assistant"] * (len(dialogue) // 2):
        raise TigonError(
            "after an optional system turn, user and assistant must alternate and the assistant must "
            f"speak last, but the turns are: {', '.join(roles) or 'none'}."
        )


def _image_paths(row: Row, column: str | None) -> tuple[str, ...]:
    paths = (row.get(column) if column else None) or []
    listed = paths if isinstance(paths, list) else [paths]
    return tuple(_text(path, f"each path in `{column}`") for path in listed)


def _required(row: Row, key: str, name: str = "the row") -> object:
    if key not in row:
        raise TigonError(f"{name} has no `{key}`; its keys are {_keys(row)}.")
    return row[key]


def _optional_text(row: Row, key: str | None) -> str:
    value = row.get(key) if key else None
    return "" if value is None else _text(value, f"`{key}`")


def _text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise TigonError(f"{name} must be a string, not {reprlib.repr(value)}.")
    if not is_unicode(value):
        raise TigonError(f"{name} holds half of a surrogate pair (such as \\ud83d alone). Remove it.")
    return value


def _keys(row: Row) -> str:
    return ", ".join(map(repr, row)) or "none"
