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
    """A call of a tool, made in a reply."""

    name: str
    arguments: Mapping[str, object]
    id: str = field(default="", compare=False)  # A tool's result may refer to its call by this.


@dataclass(frozen=True, slots=True)
class Turn:
    """One turn of a chat."""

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
        """Whether markers in this turn stand for media. In any other turn they are plain text."""
        return self.role in ("user", "tool")


@dataclass(frozen=True, slots=True)
class Box:
    """A bounding box or a point on one of a chat's images."""

    image: int
    coordinates: tuple[float, ...]  # x1, y1, x2, y2, or a point's x, y.
    in_pixels: bool  # If false, the coordinates are fractions of the width and height.


@dataclass(frozen=True, slots=True)
class RewardInputs:
    """The fields of a prompt's row that a reward function receives, named as in verl."""

    data_source: str
    ground_truth: object
    extra_info: object
    # Rewards written for TRL or ms-swift take every column of the row, and the prompt as messages.
    columns: Mapping[str, object] = field(default_factory=dict, compare=False)
    messages: tuple[Mapping[str, object], ...] = field(default=(), compare=False)
    # If false, the row gave its prompt as plain text.
    is_conversation: bool = field(default=False, compare=False)
    # The row's ids and the paths of its media, which are written beside each of its completions.
    identity: Mapping[str, object] = field(default_factory=dict, compare=False)


@dataclass(frozen=True, slots=True)
class Chat:
    """An optional system turn, then exchanges: a user's turn or tools' results, and the reply."""

    turns: tuple[Turn, ...]
    images: tuple[Image | WithOptions[Image], ...] = ()  # Media are in the order of their markers.
    videos: tuple[Video | WithOptions[Video], ...] = ()
    tools: tuple[Tool, ...] | None = None
    references: tuple[str, ...] = ()  # These fill each <ref-object>, once `with_boxes` writes them in.
    boxes: tuple[Box, ...] = ()  # These fill each <bbox> in the same way.
    enable_thinking: bool | None = None  # The row's own setting, which overrides the config's unless None.
    preserve_thinking: bool | None = None
    compared_replies: int = 1  # In a preference pair, this many last replies carry loss.

    @property
    def has_boxes(self) -> bool:
        return bool(self.boxes or self.references)


@dataclass(frozen=True, slots=True)
class Document:
    """A text for pretraining. Its markers are plain text unless it has media."""

    text: str
    images: tuple[Image | WithOptions[Image], ...] = ()
    videos: tuple[Video | WithOptions[Video], ...] = ()
