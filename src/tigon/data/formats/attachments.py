"""The images and videos that a row names, in a list of its own, in a message or in a content part."""

import base64
import re
from dataclasses import dataclass
from typing import Any

from tigon.data.formats.accounting import Accounting
from tigon.data.formats.turns import Image, Video
from tigon.data.formats.values import Row, as_text, is_given, unpacked, wrong
from tigon.data.media.options import NO_OPTIONS, OPTION_KEYS, Kind, MediaOptions, read_options, with_options
from tigon.errors import TigonError

_PACKED = re.compile(r"""\s*(?:\[\s*["'\[{\]]|\{\s*["'])""")
# `value` is LLaMA-Factory's key, and `source` and `data` are Anthropic's.
_PLACE_KEYS = ("bytes", "path", "url", "value", "source", "data")


@dataclass(frozen=True, slots=True)
class Attachment:
    """The image or video at one marker. Without a `source` it stands for the next one of a list."""

    source: Image | Video | None = None
    options: tuple[
        tuple[Row, str], ...
    ] = ()  # The objects that set options, innermost first, with their names.

    def filled_by(self, entry: "Attachment") -> "Attachment":
        return Attachment(entry.source, self.options + entry.options)

    def resolved(self, kind: Kind, row_options: MediaOptions = NO_OPTIONS) -> Any:
        """The source, with its options if it has any. Those that stand closer to it win."""
        options = read_options({}, kind, "the row", row_options) if row_options else NO_OPTIONS
        for fields, name in reversed(self.options):
            options = read_options(fields, kind, name, options)
        return self.source if options is NO_OPTIONS else with_options(self.source, options)


def read_list(value: object, kind: Kind, name: str, accounting: Accounting) -> list[Attachment]:
    """A list of images or videos, or a single one."""
    if isinstance(value, str) and _PACKED.match(value):
        value = unpacked(value, name)
    entries = value if isinstance(value, list) else [value]
    listed = [read_attachment(entry, kind, f"each entry of {name}", accounting) for entry in entries]
    # A table stores a missing image as an object whose keys are all empty.
    return [attachment for attachment in listed if attachment.source is not None]


def read_attachment(value: object, kind: Kind, name: str, accounting: Accounting) -> Attachment:
    """A path, a data URL, bytes, a list of a video's frames, or an object that holds one of them."""
    if isinstance(value, dict):
        return _read_object(value, kind, name, accounting)
    if kind == "video" and isinstance(value, list) and value:
        frames = read_list(value, "image", f"the frames of {name}", accounting)
        if any(frame.options for frame in frames):
            raise TigonError(f"a frame of {name} has options. Set them on the whole video.")
        return Attachment(tuple(frame.resolved("image") for frame in frames))
    if isinstance(value, bytes):
        return Attachment(value)
    if not isinstance(value, str) or not value:
        raise wrong(name, "a path or a file's bytes", value)
    if not value.startswith("data:"):
        return Attachment(as_text(value, name))
    return Attachment(
        _decoded(value.partition(";base64,")[2], f"{name} is a data URL, but not of valid base64.")
    )


def _read_object(fields: Row, kind: Kind, name: str, accounting: Accounting) -> Attachment:
    places = [key for key in (kind, f"{kind}_url", *_PLACE_KEYS) if is_given(fields.get(key))]
    # `datasets` keeps a file's former path beside its bytes, and `index` only repeats a part's position.
    read = {"type", "index", *places[:1], *(["path"] if places[:1] == ["bytes"] else []), *OPTION_KEYS[kind]}
    for key in (fields.keys() & OPTION_KEYS["video"]) - read:
        if is_given(fields[key]):
            accounting.refuse(key, f"{name} has `{key}`, which applies only to a video")
    accounting.check_keys(fields, read, name, kind)
    if not places:
        inner = Attachment()
    elif places[0] == "data" and fields.get("type") == "base64":
        inner = Attachment(_decoded(as_text(fields["data"], name), f"`data` of {name} is not valid base64."))
    else:
        inner = read_attachment(fields[places[0]], kind, name, accounting)
    if any(is_given(fields.get(key)) for key in OPTION_KEYS[kind]):
        return Attachment(inner.source, (*inner.options, (fields, name)))
    return inner


def _decoded(text: str, problem: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()) or "?", validate=True)
    except ValueError as error:
        raise TigonError(problem) from error
