"""Which keys of a row hold what: as dataset_info.json declares it, or as the row's own keys show."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache

from tigon.data.formats.values import Row, is_given
from tigon.errors import TigonError


@dataclass(frozen=True)
class Columns:
    """The column that holds each part of a row, named as in dataset_info.json. A row has `messages`, or else
    a `prompt` and its `response`.

    A role that holds text or media may name several columns, as in "question,choices".
    """

    messages: str | None = None
    prompt: str | None = None
    query: str | None = None
    response: str | None = None
    history: str | None = None
    system: str | None = None
    tools: str | None = None
    images: str | None = None
    videos: str | None = None
    audios: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    kto_tag: str | None = None


@dataclass(frozen=True)
class ColumnSettings:
    """The settings `columns` and `ignore_columns`, which apply to files that are given by their path."""

    columns: Mapping[str, str] = field(default_factory=dict)  # Maps a role of `Columns` to a column's name.
    ignored: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        roles = [role.name for role in fields(Columns)]
        for role in self.columns:
            if role not in roles:
                raise TigonError(
                    f"`columns` maps a role to a column, as in {{prompt: question}}, but {role!r} is no "
                    f"role. The roles are {', '.join(roles)}."
                )


@dataclass(frozen=True)
class Tags:
    """The keys and roles of a message, named as in dataset_info.json."""

    role_tag: str
    content_tag: str
    user_tag: str
    assistant_tag: str
    observation_tag: str | None = None
    function_tag: str | None = None
    system_tag: str | None = None


SHAREGPT_TAGS = Tags("from", "value", "human", "gpt", "observation", "function_call", "system")


@dataclass(frozen=True)
class RowFormat:
    """How to read a row: its columns, its messages' tags, and whether it is a preference pair."""

    columns: Columns
    tags: Tags | None = None  # None accepts any of the usual names.
    ranking: bool = False
    is_llava: bool = False  # In LLaVA's rows, the newlines around a marker belong to it.


# ms-swift keeps the chosen reply in the chat, and says in one of these how the rejected chat differs.
REJECTED_COLUMNS = (
    *("rejected_response", "rejected_messages"),
    *("rejected_images", "rejected_videos", "rejected_tools", "rejected_objects"),
)
# For a reward to compare with, the likeliest first. A `solution` beside an `answer` is the long way there.
ANSWER_COLUMNS = ("ground_truth", "answer", "solution", "output", "response", "completion")
# ms-swift takes these for the reply too. They often mean something else, so every other name comes first.
RARE_ANSWER_COLUMNS = ("target", "targets", "answer_key", "answers")

_USUAL_NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("instruction", "query", "prompt", "question", "problem", "input"),
    "query": ("input",),
    "response": ("output", "response", "completion", "answer", "solution"),
    "history": ("history",),
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "images": ("images", "image"),
    "videos": ("videos", "video"),
    "audios": ("audios", "audio"),
    "chosen": ("chosen", "chosen_messages", "chosen_response"),
    "rejected": ("rejected",),
    "kto_tag": ("kto_tag", "label"),
}
_DOCUMENT_NAMES = {
    **{role: _USUAL_NAMES[role] for role in ("messages", "images", "videos", "audios")},
    "prompt": ("text", "content"),
}


def split_names(names: str) -> list[str]:
    return [name.strip() for name in names.split(",")]


def detect_format(row: Row, mapped: Mapping[str, str], is_document: bool = False) -> RowFormat:
    """The format that the row's keys show. `mapped` is the setting `columns`, which overrides them."""
    return _format_of(tuple(row), tuple(map(is_given, row.values())), tuple(mapped.items()), is_document)


@lru_cache(1024)
def _format_of(
    keys: tuple[str, ...],
    are_filled: tuple[bool, ...],
    mapped: tuple[tuple[str, str], ...],
    is_document: bool,
) -> RowFormat:
    # One setting serves every file of a run, so a mapping applies only where its columns exist.
    chosen_by_user = {role: present for role, names in mapped if (present := _present(names, keys))}
    taken = {name for names in chosen_by_user.values() for name in names}
    # A table gives every row every column, so an empty one says nothing.
    filled = {key for key, is_filled in zip(keys, are_filled, strict=True) if is_filled} - taken
    usual = _DOCUMENT_NAMES if is_document else _USUAL_NAMES
    found = {role: _first(names, filled) for role, names in usual.items()}
    if "prompt" in chosen_by_user:
        found["messages"] = None
    elif found["messages"] or "messages" in chosen_by_user:
        found["prompt"] = found["prompt"] if is_document and "messages" not in chosen_by_user else None
    if is_document and found["prompt"]:
        found["messages"] = None
    found |= {role: ",".join(names) for role, names in chosen_by_user.items()}
    columns = Columns(**found)
    if columns.query == columns.prompt:
        columns = replace(columns, query=None)
    if not (columns.messages or columns.prompt or columns.chosen):
        # With media, an empty question is still a question.
        prompt = _first(usual["prompt"], set(keys) - taken)
        columns = replace(
            columns, prompt=prompt, messages=None if prompt else _first(usual["messages"], set(keys))
        )
    if is_document:
        return RowFormat(columns)

    if columns.response is None and columns.prompt:
        names = _USUAL_NAMES["response"]
        response = _first(names, set(keys) - taken) or _first(RARE_ANSWER_COLUMNS, filled)
        # Beside anything else, such as a class, `text` is more likely what the question is about.
        if response is None and len(rest := filled - {"id", *found.values()}) == 1 and not columns.kto_tag:
            response = _first(("text", "content"), rest)
        columns = replace(columns, response=response)
    if columns.chosen and not columns.rejected:
        columns = replace(columns, rejected=_first(REJECTED_COLUMNS[:2], filled))
    is_llava = (columns.images == "image" or columns.videos == "video") and (
        columns.messages == "conversations" or (columns.prompt == "prompt" and columns.chosen is not None)
    )
    ranking = bool(columns.chosen or columns.rejected or _first(REJECTED_COLUMNS, filled))
    return RowFormat(columns, ranking=ranking, is_llava=is_llava)


def _first(names: tuple[str, ...], among: set[str]) -> str | None:
    return next((name for name in names if name in among), None)


def _present(names: str, keys: tuple[str, ...]) -> list[str]:
    """The columns among `names` that the row has. A row's keys have been put in lower case."""
    for candidates in ([names], split_names(names)):
        spelled = (name if name in keys else name.lower() for name in candidates)
        if present := [name for name in spelled if name in keys]:
            return present
    return []
