"""A row in any format as a chat, a pair of chats, a prompt or a document."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from tigon.data.boxes import boxes_of, with_boxes, with_objects
from tigon.data.formats import ANSWER_COLUMNS, REJECTED_COLUMNS, Columns, RowFormat, detect_format
from tigon.data.messages import Message, plain_message, read_image, read_messages, read_video
from tigon.data.tools import read_tools
from tigon.data.turns import IMAGE_MARKER, VIDEO_MARKER, Chat, Question, Turn
from tigon.data.values import (
    Row,
    as_list,
    as_text,
    is_given,
    keys_of,
    optional_text,
    required,
    unpacked,
    wrong,
)
from tigon.errors import TigonError

__all__ = [
    "Chat",
    "RowFormat",
    "Turn",
    "boxes_of",
    "parse_chat",
    "parse_document",
    "parse_pair",
    "parse_prompt",
    "with_boxes",
]

Media = TypeVar("Media")

_ORDER = re.compile(r"s?(?:(?:u|t+)a)+")  # By each role's first letter.
_LLAVA_MARKER = re.compile(f"\n?({IMAGE_MARKER}|{VIDEO_MARKER})\n?")
_PACKED_MESSAGES = re.compile(r'\s*\[\s*\{\s*"(role|content)"')
_PACKED_LIST = re.compile(r'\s*\[\s*["\[{\]]')


def parse_chat(row: object, row_format: RowFormat | None = None) -> Chat:
    """Reads a row in `row_format` or, without one, in the format that its keys show."""
    row = _as_row(row, row_format)
    row_format = row_format or detect_format(row)
    if row_format.ranking:
        raise TigonError("the row holds a chosen and a rejected reply. To train on them, set stage: dpo.")
    verdict = row_format.columns.kto_tag
    if verdict and str(row.get(verdict)).lower() == "false":
        raise TigonError(
            f"`{verdict}` is false, which marks a reply to avoid, but stage sft would teach it. "
            "Remove such rows, or the key if it means something else."
        )
    return _chat(row, row_format, _dialogue(row, row_format))


def parse_pair(row: object, row_format: RowFormat | None = None) -> tuple[Chat, Chat]:
    """The chat that ends on the chosen reply, and the one that ends on the rejected reply."""
    row = _as_row(row, row_format)
    if row_format and not row_format.ranking:
        raise TigonError('stage dpo needs pairs, but the entry in dataset_info.json lacks "ranking": true.')
    row_format = row_format or detect_format(row)
    columns = row_format.columns
    if columns.chosen and columns.rejected:
        chosen, rejected = (_ending_on(row, row_format, key) for key in (columns.chosen, columns.rejected))
        return _chat(row, row_format, chosen), _chat(row, row_format, rejected)
    if not any(is_given(row.get(key)) for key in REJECTED_COLUMNS):
        raise TigonError(
            "stage dpo needs `chosen` and `rejected`, `rejected_response` or `rejected_messages`, but the "
            f"row has none that is filled; its keys are {keys_of(row)}."
        )

    chosen = rejected = _dialogue(row, row_format)
    if is_given(messages := row.get("rejected_messages")):
        rejected = read_messages(messages, "`rejected_messages`", None)
    elif is_given(row.get("rejected_response")):
        rejected = chosen[:-1] + _reply(row, row_format, "rejected_response")
    other_media = replace(
        columns,
        images="rejected_images" if row.get("rejected_images") else columns.images,
        videos="rejected_videos" if row.get("rejected_videos") else columns.videos,
    )
    return _chat(row, row_format, chosen), _chat(row, replace(row_format, columns=other_media), rejected)


def parse_prompt(row: object, row_format: RowFormat | None, source: str) -> tuple[Chat, Question]:
    """The chat, with its last reply left empty. If the row has that reply, it may serve as the answer."""
    given, row = row, _as_row(row, row_format)
    assert isinstance(given, dict)
    if isinstance(text := row.get("prompt"), str) and _PACKED_MESSAGES.match(text):
        row = {**row, "prompt": unpacked(text, "`prompt`")}
    declared = row_format and row_format.columns.response
    row_format = row_format or detect_format({k: v for k, v in row.items() if k not in ANSWER_COLUMNS})
    columns, messages = row_format.columns, _prompt(row, row_format)
    reply = messages.pop().turn.text if messages and messages[-1].turn.role == "assistant" else None
    chat = _chat(row, row_format, [*messages, plain_message("assistant", "")])

    rule = unpacked(row.get("reward_model"), "`reward_model`")
    if (truth := rule.get("ground_truth") if isinstance(rule, dict) else None) is None:
        answers = [row.get(key) for key in (declared, *ANSWER_COLUMNS) if key]
        # An empty cell is no answer, but an empty list can be one, such as of boxes.
        empty = (each for each in answers if isinstance(each, list | dict))
        truth = next(filter(is_given, answers), next(empty, None) if reply is None else reply)
    used = (columns.messages, columns.prompt, columns.images, columns.videos)
    others = {key: value for key, value in given.items() if key not in used and key.lower() not in used}
    extra = others if row.get("extra_info") is None else unpacked(row["extra_info"], "`extra_info`")
    asked = tuple({"role": turn.role, "content": turn.text} for turn in chat.turns[:-1])
    return chat, Question(str(row.get("data_source") or source), truth, extra, given, asked)


def parse_document(row: object, row_format: RowFormat | None = None) -> str:
    """The text that stage pt trains on."""
    row = _as_row(row, row_format)
    if row_format is None:
        key = next((key for key in ("text", "content", "messages") if row.get(key) is not None), None)
        if key is None:
            raise TigonError(
                f"stage pt reads `text`, but the row's keys are {keys_of(row)}. Rename the column, or name "
                "it as `prompt` in dataset_info.json."
            )
        columns = Columns(messages=key) if key == "messages" else Columns(prompt=key)
        row_format = RowFormat(replace(columns, images="images", videos="videos"))
    columns = row_format.columns
    if any(key and row.get(key) for key in (columns.images, columns.videos, columns.audios)):
        raise TigonError("the row has media, but stage pt reads only text. Use stage sft.")
    if not columns.messages:
        return _question(row, columns)
    messages = read_messages(required(row, columns.messages), f"`{columns.messages}`", row_format.tags)
    if len(messages) != 1:
        raise TigonError(
            f"a document is one message, but the row has {len(messages)}. For chats, use stage sft."
        )
    return messages[0].turn.text


def check_markers(kind: str, listed: int, markers: int) -> None:
    if listed != markers:
        raise TigonError(
            f"the row lists {listed} {kind}(s) but its user turns have {markers} <{kind}> marker(s). "
            f"Give each {kind} one marker."
        )


def _as_row(row: object, row_format: RowFormat | None) -> Row:
    if not isinstance(row, dict):
        raise wrong("a row", "a JSON object", row)
    # Spreadsheets tend to capitalise their headers. Declared columns are matched exactly.
    return row if row_format else {key.lower(): value for key, value in row.items()} | row


def _dialogue(row: Row, row_format: RowFormat) -> list[Message]:
    columns = row_format.columns
    if columns.messages:
        return _prompt(row, row_format)
    if columns.response is None:
        raise TigonError("`columns` in dataset_info.json names no `response`. Name it, or set stage: pt.")
    return _prompt(row, row_format) + _reply(row, row_format, columns.response)


def _prompt(row: Row, row_format: RowFormat) -> list[Message]:
    """All of the row's messages, or its history and question."""
    columns = row_format.columns
    if key := columns.messages or (
        columns.prompt if isinstance(row.get(columns.prompt or ""), list) else None
    ):
        return read_messages(required(row, key), f"`{key}`", row_format.tags)
    messages = []
    if columns.history and is_given(history := row.get(columns.history)):
        name, expected = f"`{columns.history}`", "a list of [user, assistant] pairs"
        for pair in as_list(history, name, expected):
            if not isinstance(pair, list) or len(pair) != 2:
                raise wrong(name, expected, history)
            messages.append(plain_message("user", as_text(pair[0], f"a question in {name}")))
            messages.append(plain_message("assistant", as_text(pair[1], f"an answer in {name}")))
    return [*messages, plain_message("user", _question(row, columns))]


def _question(row: Row, columns: Columns) -> str:
    if columns.prompt is None:
        raise TigonError(f"the row has no `prompt`; its keys are {keys_of(row)}.")
    prompt, query = required(row, columns.prompt), optional_text(row, columns.query)
    if prompt is None and query:
        return query
    return "\n".join(filter(None, (as_text(prompt, f"`{columns.prompt}`"), query)))


def _reply(row: Row, row_format: RowFormat, key: str) -> list[Message]:
    """A string, a message or a list of messages."""
    value = required(row, key)
    if isinstance(value, dict | list):
        return read_messages(value if isinstance(value, list) else [value], f"`{key}`", row_format.tags)
    return [plain_message("assistant", as_text(value, f"`{key}`"))]


def _ending_on(row: Row, row_format: RowFormat, key: str) -> list[Message]:
    reply = _reply(row, row_format, key)
    # TRL's rows may repeat the whole chat on either side.
    return reply if reply and reply[0].turn.role != "assistant" else _prompt(row, row_format) + reply


def _chat(row: Row, row_format: RowFormat, messages: Sequence[Message]) -> Chat:
    columns = row_format.columns
    if columns.audios and row.get(columns.audios):
        raise TigonError(f"the row has `{columns.audios}`, but no model that Tigon trains can hear.")
    turns = [message.turn for message in messages]
    if (system := optional_text(row, columns.system)) and turns and turns[0].role != "system":
        turns.insert(0, Turn("system", system))
    if not _ORDER.fullmatch("".join(turn.role[0] for turn in turns)):
        roles = ", ".join(turn.role for turn in turns[:40]) or "none"
        raise TigonError(
            "after an optional system turn, the user (or tools) and the assistant must alternate and the "
            f"assistant must speak last, but the turns are: {roles}."
        )
    if row_format.is_llava:
        turns = [replace(t, text=_LLAVA_MARKER.sub(r"\1", t.text)) if t.shows_media else t for t in turns]

    images = [image for message in messages for image in message.images]
    videos = [video for message in messages for video in message.videos]
    listed_images = _listed(row, columns.images, read_image)
    listed_videos = _listed(row, columns.videos, read_video)
    tools = read_tools(row.get(columns.tools), f"`{columns.tools}`") if columns.tools else None
    chat = Chat(tuple(turns), tools=tools)
    # Without any media the markers may be text, such as HTML. The template knows if the model can see.
    if listed_images or listed_videos or any(images) or any(videos):
        chat = replace(
            chat,
            images=_in_marker_order("image", images, listed_images),
            videos=_in_marker_order("video", videos, listed_videos),
        )
    objects = row.get("objects")
    return with_objects(chat, objects) if is_given(objects) and _are_objects(objects, turns) else chat


def _are_objects(objects: object, turns: Sequence[Turn]) -> bool:
    """Detection datasets have an `objects` column of their own, to which no text refers."""
    if isinstance(objects, dict) and objects.get("ref"):
        return True
    return any("<bbox>" in turn.text or "<ref-object>" in turn.text for turn in turns)


def _listed(row: Row, key: str | None, read: Callable[[object, str], Media]) -> list[Media]:
    if not key or not is_given(value := row.get(key)):
        return []
    if isinstance(value, str) and _PACKED_LIST.match(value):
        value = as_list(value, f"`{key}`")
    return [read(item, f"each entry of `{key}`") for item in (value if isinstance(value, list) else [value])]


def _in_marker_order(
    kind: str, markers: Sequence[Media | None], listed: Sequence[Media]
) -> tuple[Media, ...]:
    check_markers(kind, len(listed), sum(media is None for media in markers))
    remaining = iter(listed)
    return tuple(next(remaining) if media is None else media for media in markers)
