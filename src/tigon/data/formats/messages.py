"""The messages of a row: their roles, their text or typed parts, their tool calls and their weights."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from tigon.data.formats.accounting import Accounting
from tigon.data.formats.attachments import Attachment, read_attachment, read_list
from tigon.data.formats.columns import Tags
from tigon.data.formats.tools import CALL_KEYS, CallReader, to_json
from tigon.data.formats.turns import IMAGE_MARKER, VIDEO_MARKER, Role, Tool, ToolCall, Turn
from tigon.data.formats.values import (
    Row,
    as_list,
    as_object,
    as_text,
    as_written,
    is_given,
    required,
    unpacked,
    wrong,
)
from tigon.data.media.options import Kind
from tigon.errors import TigonError

_CALL = "call"  # A reply that is nothing but tool calls.
_USUAL_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool_call", "function_call"), _CALL),
    **dict.fromkeys(("tool", "tool_response", "function", "function_response"), "tool"),
    **dict.fromkeys(("observation", "observations", "ipython"), "tool"),
}
_ROLES: dict[str, Role] = {"system": "system", "user": "user", "tool": "tool"}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# The first two are ms-swift's, then come OpenAI's, LLaMA-Factory's and Axolotl's.
_WEIGHT_KEYS = ("loss", "loss_scale", "weight", "loss_weight", "train", "training")
_MEDIA_KEYS: dict[str, Kind] = {"images": "image", "image": "image", "videos": "video", "video": "video"}
_RESULT_PARTS = ("text", "image", "image_url", "video", "video_url")
_PACKED = re.compile(r"""\s*(?:\[\s*)?\{\s*["']""")


@dataclass(frozen=True, slots=True)
class Message:
    """A turn, with an attachment for each of its markers."""

    turn: Turn
    images: tuple[Attachment, ...] = ()
    videos: tuple[Attachment, ...] = ()
    answers: str = ""  # The id of the call whose result this is.

    def attachments(self, kind: Kind) -> tuple[Attachment, ...]:
        return self.images if kind == "image" else self.videos

    def with_attachments(self, kind: Kind, attachments: tuple[Attachment, ...]) -> "Message":
        return replace(self, images=attachments) if kind == "image" else replace(self, videos=attachments)


def plain_message(role: Role, text: str) -> Message:
    turn = Turn(role, text)
    if not turn.shows_media or "<" not in text:
        return Message(turn)
    marker = (Attachment(),)
    return Message(turn, marker * text.count(IMAGE_MARKER), marker * text.count(VIDEO_MARKER))


def check_markers(kind: str, listed: int, markers: int) -> None:
    if listed != markers:
        raise TigonError(
            f"the row lists {listed} {kind}(s) but its user turns have {markers} <{kind}> marker(s). "
            f"Give each {kind} one marker."
        )


def with_listed(messages: Sequence[Message], kind: Kind, listed: Sequence[Attachment]) -> list[Message]:
    """Gives the listed media to the markers in order. Without any marker, all go before the first message."""
    messages, marker = list(messages), f"<{kind}>"
    markers = [attachment for message in messages for attachment in message.attachments(kind)]
    if not markers and not any(marker in message.turn.text for message in messages):
        for index, message in enumerate(messages):
            if message.turn.shows_media:
                turn = replace(message.turn, text=marker * len(listed) + message.turn.text)
                messages[index] = replace(message, turn=turn).with_attachments(kind, tuple(listed))
                return messages
    if [each.source for each in markers] != [each.source for each in listed]:
        check_markers(kind, len(listed), sum(each.source is None for each in markers))
    elif not any(each.options for each in listed):
        return messages  # The list only repeats what the parts name.
    remaining, repeats = iter(listed), len(markers) == len(listed)
    return [
        message.with_attachments(
            kind,
            tuple(
                each.filled_by(next(remaining)) if repeats or each.source is None else each
                for each in message.attachments(kind)
            ),
        )
        for message in messages
    ]


@dataclass
class _Content:
    """The content of one message, gathered from its parts."""

    texts: list[str] = field(default_factory=list)
    images: list[Attachment] = field(default_factory=list)
    videos: list[Attachment] = field(default_factory=list)
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    results: list[Message] = field(default_factory=list)


class MessageReader:
    """Reads the messages of one row. Without `tags`, any of the usual keys and roles will do."""

    def __init__(
        self, tags: Tags | None, tools: Sequence[Tool], accounting: Accounting, is_document: bool = False
    ) -> None:
        self._tags, self._accounting, self._is_document = tags, accounting, is_document
        self._calls = CallReader(tools, accounting)
        self._roles = _USUAL_ROLES
        if tags:
            kinds = (
                (tags.system_tag, "system"),
                (tags.function_tag, _CALL),
                (tags.observation_tag, "tool"),
                (tags.user_tag, "user"),
                (tags.assistant_tag, "assistant"),
            )
            self._roles = {tag: kind for tag, kind in kinds if tag}

    def unpack(self, value: object, name: str) -> object:
        """The messages that a text cell holds. Any other text, JSON included, is returned as it is."""
        if not isinstance(value, str) or not _PACKED.match(value) or not value.rstrip().endswith(("]", "}")):
            return value
        role_keys = "|".join([re.escape(self._tags.role_tag)] if self._tags else ["role", "from"])
        roles = "|".join(map(re.escape, self._roles))
        if not re.search(rf"""(?<!\\)["'](?:{role_keys})["']\s*:\s*["'](?:{roles})["']""", value):
            return value
        found = unpacked(value, name)
        content_keys = {self._tags.content_tag} if self._tags else {"content", "value", "tool_calls"}
        items = found if isinstance(found, list) else [found]
        are_messages = all(
            isinstance(item, dict) and item.keys() & content_keys and item.keys() & role_keys.split("|")
            for item in items
        )
        return items if are_messages else value

    def read(self, value: object, name: str) -> list[Message]:
        messages: list[Message] = []
        follows_call = False
        for number, item in enumerate(as_list(value, name, "a list of messages"), start=1):
            place = f"message {number}"
            for fields in self._spelled_out(as_object(item, place), place):
                kind, role_key, content_key = self._role(fields, place)
                if kind in _ROLES or self._is_document:
                    role = "user" if self._is_document else _ROLES[kind]
                    messages += self._read_prompt(fields, role, role_key, content_key, place)
                    continue
                previous = messages[-1].turn if messages and messages[-1].turn.role == "assistant" else None
                # In ms-swift, the first of several calls in a row sets the loss of them all.
                weight = previous.weight if previous and follows_call and kind == _CALL else 1.0
                reply = self._read_reply(fields, kind, role_key, content_key, place, weight)
                if previous and (kind == _CALL or not previous.calls or not reply.text):
                    reply = _joined(messages.pop().turn, reply)
                messages.append(Message(reply))
                follows_call = kind == _CALL
        return messages

    def _spelled_out(self, fields: Row, name: str) -> Iterator[Row]:
        """In ms-swift's ShareGPT format, one object holds a question and its reply under their roles."""
        if self._tags or is_given(fields.get("role")) or is_given(fields.get("from")):
            yield fields
            return
        order = ("system", "user", "assistant")
        keys = [
            key
            for role in order
            for key in fields
            if self._roles.get(key) == role and fields[key] is not None
        ]
        if not keys:
            required(fields, "role", name)
        self._accounting.check_keys(fields, keys, name, "message")
        yield from ({"role": key, "content": fields[key]} for key in keys)

    def _role(self, fields: Row, name: str) -> tuple[str, str, str]:
        """The kind of message, and the keys of its role and its content."""
        if self._tags:
            role_key, content_key = self._tags.role_tag, self._tags.content_tag
        else:
            role_key, content_key, other = (
                ("from", "value", "content") if is_given(fields.get("from")) else ("role", "content", "value")
            )
            if not is_given(fields.get(content_key)) and is_given(fields.get(other)):
                content_key = other
        tag = required(fields, role_key, name)
        if not self._tags and isinstance(tag, str) and tag not in self._roles:
            tag = tag.strip().lower().replace("-", "_")
        if not isinstance(tag, str) or tag not in self._roles:
            advice = " In dataset_info.json, `tags` must list every role that is used." * bool(self._tags)
            raise TigonError(
                f"{name} has the role {tag!r:.40}; the known roles are {', '.join(self._roles)}.{advice}"
            )
        return self._roles[tag], role_key, content_key

    def _read_prompt(
        self, fields: Row, role: Role, role_key: str, content_key: str, name: str
    ) -> list[Message]:
        """A message that is not the assistant's. Anthropic's format puts tools' results in a user's."""
        content_name = f"`{content_key}` of {name}"
        content = self._content(role, required(fields, content_key, name), content_name)
        message = _message(role, content)
        if len(fields) > 2:
            message = self._with_other_keys(message, fields, {role_key, content_key}, name)
        is_empty = not is_given(message.turn.text)
        return content.results if content.results and is_empty else [*content.results, message]

    def _with_other_keys(self, message: Message, fields: Row, read: set[str], name: str) -> Message:
        for key, kind in _MEDIA_KEYS.items():
            if message.turn.shows_media and is_given(fields.get(key)):
                listed = read_list(fields[key], kind, f"`{key}` of {name}", self._accounting)
                (message,) = with_listed([message], kind, listed) if listed else [message]
                read.add(key)
        if not self._is_document and fields.get("loss_weight"):
            self._accounting.refuse(
                "loss_weight",
                f"{name} has a `loss_weight`, but only replies carry loss, unless train_on_prompt is set",
            )
        # A weight of 0 says what holds anyway.
        read.update(key for key in _WEIGHT_KEYS if not fields.get(key))
        self._accounting.check_keys(fields, {*read, "tool_call_id"}, name, "message")
        return replace(message, answers=str(fields.get("tool_call_id") or ""))

    def _read_reply(
        self, fields: Row, kind: str, role_key: str, content_key: str, name: str, weight: float
    ) -> Turn:
        content_name, value = f"`{content_key}` of {name}", fields.get(content_key)
        if len(fields) == 2 and kind != _CALL and isinstance(value, str):
            return Turn("assistant", as_text(value, content_name))
        read, calls = {role_key, content_key, *_WEIGHT_KEYS}, tuple[ToolCall, ...]()
        if key := next((key for key in ("tool_calls", "function_call") if is_given(fields.get(key))), None):
            calls = self._calls.read(fields[key], f"the call in {name}")
            read.add(key)
        elif (
            kind == _CALL
            and is_given(fields.get("name"))
            and (not is_given(value) or is_given(fields.get("arguments")))
        ):
            flat = {key: fields[key] for key in (*CALL_KEYS, "id") if key in fields}
            calls = self._calls.read(flat, f"the call in {name}")
            read.update(flat)
        elif kind == _CALL:
            value, calls = self._calls.read_message(required(fields, content_key, name), name)
        elif not is_given(value) and is_given(fields.get("refusal")):
            value = fields["refusal"]
            read.add("refusal")
        else:
            required(fields, content_key, name)
        content = self._content("assistant", "" if calls and value is None else value, content_name)
        reasoning = content.reasoning
        for key in _REASONING_KEYS:
            if is_given(thought := fields.get(key)) and (not reasoning or reasoning == thought):
                reasoning = as_text(thought, f"`{key}` of {name}")
                read.add(key)
        self._accounting.check_keys(fields, read, name, "message")
        calls = content.calls + calls
        return Turn("assistant", "".join(content.texts), reasoning, calls, _weight(fields, name, weight))

    def _content(self, role: Role, value: object, name: str) -> _Content:
        content = _Content()
        if role == "tool" and not isinstance(value, str) and not _are_parts(value):
            value = to_json(value, name)
        if not isinstance(value, list):
            _add_text(content, role, as_written(value, name))
            return content
        for item in value:
            part = {"text": item} if isinstance(item, str) else as_object(item, f"each part of {name}")
            self._add_part(content, role, part, name)
        return content

    def _add_part(self, content: _Content, role: Role, part: Row, owner: str) -> None:
        name = f"a part of {owner}"
        untyped = ("image", "image_url", "video", "video_url", "audio", "text")
        kind = str(part.get("type") or next((key for key in untyped if part.get(key)), "text"))
        kind = kind.removeprefix("input_").removeprefix("output_").removesuffix("_url")
        if kind == "image" or kind == "video":
            if not Turn(role, "").shows_media:
                raise TigonError(f"{owner} has a part of type {kind}, which only a user or a tool can show.")
            content.texts.append(f"<{kind}>")
            attachment = read_attachment(part, kind, f"the {kind} in {owner}", self._accounting)  # type: ignore[arg-type]
            (content.images if kind == "image" else content.videos).append(attachment)
            return
        if kind == "tool_result" and role in ("user", "tool"):
            result = _message(
                "tool", self._content("tool", part.get("content") or "", f"a result in {owner}")
            )
            content.results.append(replace(result, answers=str(part.get("tool_use_id") or "")))
            self._accounting.check_keys(part, ("type", "content", "tool_use_id"), name, "part")
            return
        if kind not in (
            "text",
            *(("reasoning", "thinking", "tool_call", "tool_use") * (role == "assistant")),
        ):
            raise TigonError(
                f"{owner} has a part of type {kind!r:.40}; parts can be text, image, video or tool_result, "
                "and in a reply text, reasoning or tool_call."
            )
        # LLaMA-Factory keeps whatever a part holds under `value`.
        keys = [key for key in (kind, "value", "text") if part.get(key) is not None]
        key = next((key for key in keys if is_given(part[key])), keys[0] if keys else kind)
        if kind in ("tool_call", "tool_use") and not keys:
            content.calls += self._calls.read(part, f"the call in {owner}")
            return
        self._accounting.check_keys(part, ("type", key), name, "part")
        value = required(part, key, name)
        if kind == "text":
            _add_text(content, role, as_written(value, owner))
        elif kind in ("reasoning", "thinking"):
            content.reasoning += as_text(value, owner)
        else:
            content.calls += self._calls.read(value, f"the call in {owner}")


def _message(role: Role, content: _Content) -> Message:
    return Message(Turn(role, "".join(content.texts)), tuple(content.images), tuple(content.videos))


def _add_text(content: _Content, role: Role, text: str) -> None:
    piece = plain_message(role, text)
    content.texts.append(text)
    content.images += piece.images
    content.videos += piece.videos


def _are_parts(content: object) -> bool:
    """A tool may also return a list of plain records."""
    return (
        isinstance(content, list)
        and bool(content)
        and all(isinstance(part, dict) and part.get("type") in _RESULT_PARTS for part in content)
    )


def _weight(fields: Row, name: str, default: float) -> float:
    weight = None
    for key in _WEIGHT_KEYS:
        if not is_given(value := fields.get(key)):
            continue
        if not isinstance(value, int | float) or not 0 <= value < 1e6:
            expected = (
                "true or false"
                if key in ("loss", "train", "training")
                else "a number from 0 to below a million"
            )
            raise wrong(f"`{key}` of {name}", expected, value)
        weight = float(value) if weight is None else weight * value
    return default if weight is None else weight


def _joined(reply: Turn, more: Turn) -> Turn:
    """Joins two messages of one reply.

    ms-swift gives each call of a reply, and each piece with a weight of its own, a separate message.
    """
    text, reasoning, calls = (
        reply.text + more.text,
        reply.reasoning + more.reasoning,
        reply.calls + more.calls,
    )
    joined = Turn("assistant", text, reasoning, calls, more.weight)
    if not (reply.text or reply.reasoning or reply.calls) or (
        not reply.beginnings and reply.weight == more.weight
    ):
        return joined
    return replace(joined, beginnings=(*(reply.beginnings or [reply]), joined))
