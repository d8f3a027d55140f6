"""A chat: the one form into which every row format is read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from tigon.data.media.options import WithOptions

IMAGE_MARKER = "<image>"
VIDEO_MARKER = "<video>"

Role = Literal["system", "user", "assistant", "tool"]
Image = str | bytes  # A path, or the file's content.
Video = str | bytes | tuple[Image, ...]  # A file, or its frames.
Tool = Mapping[str, object]  # {"type": "function", "function": {"name": ...}}


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: Mapping[str, object]
    id: str = field(default="", compare=False)  # By which its result may refer to it.


@dataclass(frozen=True, slots=True)
class Turn:
    role: Role
    text: str
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    weight: float = 1.0  # The factor on a reply's loss.
    # If a reply was given as several messages that differ in weight, this holds the reply as it stood after
    # each of them, with that message's weight.
    beginnings: tuple["Turn", ...] = ()

    @property
    def shows_media(self) -> bool:
        """In any other turn a marker is plain text."""
        return self.role in ("user", "tool")


@dataclass(frozen=True, slots=True)
class Box:
    image: int
    coordinates: tuple[float, ...]  # x1, y1, x2, y2, or a point's x, y.
    in_pixels: bool  # Or else as shares of the width and height.


@dataclass(frozen=True, slots=True)
class Question:
    """What a reward is told of a prompt's row, named as in verl."""

    data_source: str
    ground_truth: object
    extra_info: object
    # Rewards written for TRL or ms-swift take every column of the row, and the prompt as messages.
    columns: Mapping[str, object] = field(default_factory=dict, compare=False)
    messages: tuple[Mapping[str, object], ...] = field(default=(), compare=False)
    is_conversation: bool = field(default=False, compare=False)  # Or else the row gave its prompt as text.


@dataclass(frozen=True, slots=True)
class Chat:
    """An optional system turn, then exchanges: a user's turn or tools' results, and the reply."""

    turns: tuple[Turn, ...]
    images: tuple[Image | WithOptions[Image], ...] = ()  # In the order of their markers.
    videos: tuple[Video | WithOptions[Video], ...] = ()
    tools: tuple[Tool, ...] | None = None
    references: tuple[str, ...] = ()  # For each <ref-object>, until `with_boxes` writes them in.
    boxes: tuple[Box, ...] = ()  # For each <bbox>, likewise.
    enable_thinking: bool | None = None  # The row's own setting, which overrides the config's unless None.
    preserve_thinking: bool | None = None
    compared_replies: int = 1  # In a preference pair, this many last replies carry loss.

    @property
    def has_boxes(self) -> bool:
        return bool(self.boxes or self.references)


@dataclass(frozen=True, slots=True)
class Document:
    """What stage pt trains on. Its markers are text unless it has media."""

    text: str
    images: tuple[Image | WithOptions[Image], ...] = ()
    videos: tuple[Video | WithOptions[Video], ...] = ()
