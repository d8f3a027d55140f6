"""Which keys of a row hold what: as dataset_info.json declares it, or as the row's own keys show."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields

from tigon.data.values import Row, is_given, keys_of
from tigon.errors import TigonError


@dataclass(frozen=True)
class Columns:
    """Named as in dataset_info.json. A row has `messages`, or else a `prompt` and its `response`."""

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

    columns: Mapping[str, str] = field(default_factory=dict)  # From a role of `Columns` to a column's name.
    ignored: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        roles = [role.name for role in fields(Columns)]
        for role in self.columns:
            if role not in roles:
                raise TigonError(
                    f"`columns` maps a role to a column, as in {{prompt: question}}, but {role!r} is no role. "
                    f"The roles are {', '.join(roles)}."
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
    columns: Columns
    tags: Tags | None = None  # None: any of the usual names.
    ranking: bool = False
    is_llava: bool = False  # Its newlines around a marker belong to the marker.


# ms-swift keeps the chosen reply in the chat, and says in one of these how the rejected chat differs.
REJECTED_COLUMNS = ("rejected_response", "rejected_messages", "rejected_images", "rejected_videos")

_MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
_PROMPT_COLUMNS = ("instruction", "query", "prompt", "question", "problem")
_RESPONSE_COLUMNS = ("output", "response", "completion", "answer", "solution")
# For a reward to compare with, the likeliest first. A `solution` beside an `answer` is the long way there.
ANSWER_COLUMNS = ("ground_truth", "answer", "solution", "output", "response", "completion")
_USUAL_PAIRS = (("instruction", "output"), ("query", "response"))


def detect_format(row: Row) -> RowFormat:
    messages, prompt = _first_given(row, *_MESSAGE_COLUMNS), None
    chosen, rejected = _first_given(row, "chosen"), _first_given(row, "rejected")
    if messages is None:
        prompt = _first_present(row, *_PROMPT_COLUMNS)
        messages = None if prompt else _first_present(row, *_MESSAGE_COLUMNS)
    if not (messages or prompt or chosen):
        advice = (
            "Plain text needs `stage: pt`."
            if "text" in row
            else "Rename them, or name the columns in dataset_info.json."
        )
        raise TigonError(
            f"the row has no `messages`, `conversations`, `instruction` or `query`; its keys are "
            f"{keys_of(row)}. {advice}"
        )
    images, videos = _first_given(row, "images", "image"), _first_given(row, "videos", "video")
    responses = [name for name in _RESPONSE_COLUMNS if is_given(row.get(name))]
    if prompt and len(responses) > 1 and (prompt, responses[0]) not in _USUAL_PAIRS:
        raise TigonError(
            f"the reply could be `{responses[0]}` or `{responses[1]}`. Name the columns in dataset_info.json."
        )
    if prompt and is_given(row.get("context")):
        raise TigonError("`context` may be part of the question. Name the columns in dataset_info.json.")
    columns = Columns(
        messages=messages,
        prompt=prompt,
        query="input",
        response=responses[0] if responses else _first_present(row, *_RESPONSE_COLUMNS) or "output",
        history="history",
        system=_first_given(row, "system", "system_prompt"),
        tools="tools",
        images=images,
        videos=videos,
        audios=_first_given(row, "audios", "audio"),
        chosen=chosen,
        rejected=rejected,
        kto_tag=_first_given(row, "kto_tag", "label"),
    )
    is_llava = (images == "image" or videos == "video") and (
        messages == "conversations" or (prompt == "prompt" and chosen is not None)
    )
    ranking = bool(chosen or rejected or _first_given(row, *REJECTED_COLUMNS))
    return RowFormat(columns, ranking=ranking, is_llava=is_llava)


def _first_given(row: Row, *names: str) -> str | None:
    """A table gives every row every column, so an empty one says nothing."""
    return next((name for name in names if name in row and is_given(row[name])), None)


def _first_present(row: Row, *names: str) -> str | None:
    return next((name for name in names if row.get(name) is not None), None)
