"""One message of a row: its role, its text or typed parts, its tool calls and its weight."""

import base64
from dataclasses import dataclass, replace

from tigon.data.formats import Tags
from tigon.data.tools import read_call_message, read_calls, to_json
from tigon.data.turns import IMAGE_MARKER, VIDEO_MARKER, Image, Role, Turn, Video
from tigon.data.values import Row, as_list, as_object, as_text, is_given, optional_text, required, wrong
from tigon.errors import TigonError

_CALL = "call"  # A reply that is nothing but tool calls.
_USUAL_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt"), "assistant"),
    **dict.fromkeys(("tool_call", "function_call"), _CALL),
    **dict.fromkeys(("tool", "tool_response", "observation", "function", "ipython"), "tool"),
}
_ROLES: dict[str, Role] = {"system": "system", "user": "user", "tool": "tool"}
_MEDIA_KEYS = ("url", "path", "bytes")


@dataclass(frozen=True, slots=True)
class Message:
    """A turn, with an entry for each of its markers: the part's own media, or None for the row's next."""

    turn: Turn
    images: tuple[Image | None, ...] = ()
    videos: tuple[Video | None, ...] = ()


def plain_message(role: Role, text: str) -> Message:
    turn = Turn(role, text)
    if not turn.shows_media:
        return Message(turn)
    return Message(turn, (None,) * text.count(IMAGE_MARKER), (None,) * text.count(VIDEO_MARKER))


def read_messages(value: object, name: str, tags: Tags | None) -> list[Message]:
    messages: list[Message] = []
    for number, item in enumerate(as_list(value, name, "a list of messages"), start=1):
        place = f"message {number}"
        fields = as_object(item, place)
        kind, content_key = _role(fields, place, tags)
        message = _read_message(fields, kind, content_key, place)
        if kind == _CALL and messages and messages[-1].turn.role == "assistant":
            message = _joined(messages.pop().turn, message.turn, place)
        messages.append(message)
    return messages


def read_image(value: object, name: str) -> Image:
    """A path, a data URL, bytes, or an object that holds one of them."""
    if isinstance(value, dict):
        value = next((value[key] for key in ("bytes", "path", "url", "image") if value.get(key)), value)
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str) or not value:
        raise wrong(name, "a path or a file's bytes", value)
    if not value.startswith("data:"):
        return as_text(value, name).removeprefix("file://")
    try:
        return base64.b64decode("".join(value.partition(";base64,")[2].split()) or "?", validate=True)
    except ValueError as error:
        raise TigonError(f"{name} is a data URL, but not of valid base64.") from error


def read_video(value: object, name: str) -> Video:
    if isinstance(value, dict) and value.get("video"):  # As in verl.
        value = value["video"]
    if isinstance(value, list) and value:
        return tuple(read_image(frame, f"each frame of {name}") for frame in value)
    return read_image(value, name)


def _role(fields: Row, name: str, tags: Tags | None) -> tuple[str, str]:
    """The kind of message, and the key of its content."""
    if tags is None:
        roles, advice = _USUAL_ROLES, ""
        role_key, content_key = ("role", "content") if fields.get("from") is None else ("from", "value")
    else:
        kinds = (
            (tags.system_tag, "system"),
            (tags.function_tag, _CALL),
            (tags.observation_tag, "tool"),
            (tags.user_tag, "user"),
            (tags.assistant_tag, "assistant"),
        )
        roles = {tag: kind for tag, kind in kinds if tag}
        advice = " In dataset_info.json, `tags` must list every role that is used."
        role_key, content_key = tags.role_tag, tags.content_tag
    tag = required(fields, role_key, name)
    if tags is None and isinstance(tag, str):
        tag = tag.strip().lower()
    if not isinstance(tag, str) or tag not in roles:
        raise TigonError(f"{name} has the role {tag!r:.40}; the known roles are {', '.join(roles)}.{advice}")
    return roles[tag], content_key


def _read_message(fields: Row, kind: str, content_key: str, name: str) -> Message:
    content_name = f"`{content_key}` of {name}"
    if kind in _ROLES:
        content = required(fields, content_key, name)
        if kind == "tool" and not isinstance(content, str) and not _are_parts(content):
            content = to_json(content, content_name)
        return _read_content(_ROLES[kind], content, content_name)

    reasoning = optional_text(fields, "reasoning_content") or optional_text(fields, "reasoning")
    if listed := fields.get("tool_calls") or fields.get("function_call"):
        calls, content = read_calls(listed, f"the call in {name}"), fields.get(content_key) or ""
        text = _read_content("assistant", content, content_name).turn.text
    elif kind == _CALL:
        text, calls = read_call_message(required(fields, content_key, name), name)
    else:
        text, calls = (
            _read_content("assistant", required(fields, content_key, name), content_name).turn.text,
            (),
        )
    return Message(Turn("assistant", text, reasoning, calls, _weight(fields, name)))


def _are_parts(content: object) -> bool:
    """A tool may also return a list of plain records."""
    kinds = ("text", "image", "image_url", "video", "video_url")
    return (
        isinstance(content, list)
        and bool(content)
        and all(isinstance(part, dict) and part.get("type") in kinds for part in content)
    )


def _read_content(role: Role, content: object, name: str) -> Message:
    if not isinstance(content, list):
        return plain_message(role, as_text(content, name))
    texts: list[str] = []
    images: list[Image | None] = []
    videos: list[Video | None] = []
    for item in content:
        part = {"text": item} if isinstance(item, str) else as_object(item, f"each part of {name}")
        kind = part.get("type") or next((key for key in ("image", "video", "text") if part.get(key)), "text")
        kind = str(kind).removeprefix("input_").removeprefix("output_").removesuffix("_url")
        if kind == "text":
            piece = plain_message(role, as_text(required(part, "text", f"a part of {name}"), name))
            texts.append(piece.turn.text)
            images += piece.images
            videos += piece.videos
            continue
        if kind not in ("image", "video"):
            raise TigonError(f"{name} has a part of type {kind!r:.40}; parts can be text, image or video.")
        if not Turn(role, "").shows_media:
            raise TigonError(f"{name} has a part of type {kind}, which only a user or a tool can show.")
        media = next((part[key] for key in (kind, f"{kind}_url", *_MEDIA_KEYS) if part.get(key)), None)
        if kind == "image":
            texts.append(IMAGE_MARKER)
            images.append(None if media is None else read_image(media, f"the image in {name}"))
        else:
            texts.append(VIDEO_MARKER)
            videos.append(None if media is None else read_video(media, f"the video in {name}"))
    return Message(Turn(role, "".join(texts)), tuple(images), tuple(videos))


def _weight(fields: Row, name: str) -> float:
    """ms-swift has `loss` and `loss_scale`; OpenAI has `weight`."""
    weight = 1.0
    for key in ("loss", "loss_scale", "weight"):
        if not is_given(value := fields.get(key)):
            continue
        if not isinstance(value, int | float) or not 0 <= value < 1e6:
            expected = "true or false" if key == "loss" else "a number from 0 to below a million"
            raise wrong(f"`{key}` of {name}", expected, value)
        weight *= value
    return weight


def _joined(reply: Turn, call: Turn, name: str) -> Message:
    """ms-swift gives each call of one reply a message of its own."""
    if reply.weight != call.weight:
        raise TigonError(
            f"{name} continues the reply before it, but with another `loss` or `loss_scale`. Make them equal."
        )
    text, reasoning = reply.text + call.text, reply.reasoning + call.reasoning
    return Message(replace(reply, text=text, reasoning=reasoning, calls=reply.calls + call.calls))
