"""ms-swift's `objects`: names and boxes for a chat's markers, in Qwen3-VL's coordinates of 0 to 1000."""

import re
from collections.abc import Sequence
from dataclasses import replace

from tigon.data.formats.accounting import Accounting
from tigon.data.formats.turns import Box, Chat, Turn
from tigon.data.formats.values import as_list, as_object, as_text, is_given, wrong
from tigon.errors import TigonError

_REFERENCE_MARKER = "<ref-object>"
_BOX_MARKER = "<bbox>"
_MARKERS = re.compile(f"{_REFERENCE_MARKER}|{_BOX_MARKER}")
# As in {"bbox_2d": <bbox>, "label": "<ref-object>"}.
_LABEL_FOLLOWS = re.compile(r"[^{}<]*<ref-object>[^{}<]*\}")
_SCALE = 1000
_SLACK = 20  # Annotations often pass the edge a little. Further out, the image is not the one described.

Size = tuple[int, int]


def has_markers(text: str) -> bool:
    return _BOX_MARKER in text or _REFERENCE_MARKER in text


def with_objects(chat: Chat, value: object, accounting: Accounting, has_reward: bool = False) -> Chat:
    """Attaches a row's `objects` to its chat.

    With a reward, names or boxes to which no marker refers are left for it to read.
    """
    objects = as_object(value, "`objects`")
    if not has_reward:
        accounting.check_keys(objects, ("ref", "bbox", "bbox_type", "image_id"), "`objects`", "objects")
    names, places, images = (
        as_list(objects[key], f"`{key}` of `objects`") if is_given(objects.get(key)) else []
        for key in ("ref", "bbox", "image_id")
    )
    if has_reward:
        names = names if any(_REFERENCE_MARKER in turn.text for turn in chat.turns) else []
        places, images = (
            (places, images) if any(_BOX_MARKER in turn.text for turn in chat.turns) else ([], [])
        )
    kind = objects.get("bbox_type") or "real"
    if kind not in ("real", "norm1"):
        raise wrong("`bbox_type` of `objects`", "real or norm1", kind)
    if images and len(images) != len(places):
        raise TigonError(f"`objects` has {len(places)} box(es) but {len(images)} `image_id`. Give each one.")
    for marker, key, listed in ((_REFERENCE_MARKER, "ref", names), (_BOX_MARKER, "bbox", places)):
        if (count := sum(turn.text.count(marker) for turn in chat.turns)) != len(listed):
            raise TigonError(
                f"`objects` lists {len(listed)} `{key}` but the turns have {count} {marker} marker(s). "
                "Give each one marker."
            )
    boxes = (
        _read_box(place, image, len(chat.images), in_pixels=kind == "real")
        for place, image in zip(places, images or [0] * len(places), strict=True)
    )
    references = (as_text(name, "each `ref` of `objects`") for name in names)
    return replace(chat, references=tuple(references), boxes=tuple(boxes))


def with_boxes(chat: Chat, image_sizes: Sequence[Size], *, as_tokens: bool = False) -> Chat:
    """Writes the names and boxes in place of their markers. Sizes are upright (width, height)."""
    if not chat.has_boxes:
        return chat
    references = [
        f"<|object_ref_start|>{name}<|object_ref_end|>" if as_tokens else name for name in chat.references
    ]
    boxes = [(_between_tokens if as_tokens else str)(_scaled(box, image_sizes)) for box in chat.boxes]

    def filled(turn: Turn) -> Turn:
        fillings = {_REFERENCE_MARKER: iter(references), _BOX_MARKER: iter(boxes)}
        text = _MARKERS.sub(lambda marker: next(fillings[marker[0]]), turn.text)
        return replace(turn, text=text, beginnings=tuple(map(filled, turn.beginnings)))

    turns = []
    for turn in chat.turns:
        turns.append(filled(turn))
        del references[: turn.text.count(_REFERENCE_MARKER)], boxes[: turn.text.count(_BOX_MARKER)]
    return replace(chat, turns=tuple(turns), references=(), boxes=())


def boxes_of(chat: Chat, image_sizes: Sequence[Size]) -> list[tuple[int, str, tuple[int, int, int, int]]]:
    """Each box's image, label and corners, of a chat not yet filled in. A point's corners coincide."""
    if not chat.boxes:
        return []
    text = "\n".join(turn.text for turn in chat.turns)
    labels, named = [], 0
    for marker in _MARKERS.finditer(text):
        if marker[0] == _REFERENCE_MARKER:
            named += 1
        elif _LABEL_FOLLOWS.match(text, marker.end()):
            labels.append(chat.references[named])
        else:
            labels.append(chat.references[named - 1] if named else "")
    corners = (_scaled(box, image_sizes) for box in chat.boxes)
    return [
        (box.image, label, (c[0], c[1], c[-2], c[-1]))
        for box, label, c in zip(chat.boxes, labels, corners, strict=True)
    ]


def _read_box(place: object, image: object, image_count: int, *, in_pixels: bool) -> Box:
    if not (
        isinstance(place, list)
        and len(place) in (2, 4)
        and all(isinstance(value, int | float) and abs(value) < 1e9 for value in place)
    ):
        raise wrong("each `bbox` of `objects`", "[x1, y1, x2, y2] or [x, y]", place)
    if not isinstance(image, int) or not 0 <= image < image_count:
        raise TigonError(f"a box is on image {image!r:.40}, counting from 0, but the row has {image_count}.")
    if place[-2] < place[0] or place[-1] < place[1]:
        raise TigonError(f"the box {place} ends before it starts. Write [x1, y1, x2, y2], not a size.")
    return Box(image, tuple(place), in_pixels)


def _between_tokens(corners: Sequence[int]) -> str:
    points = ",".join(f"({x},{y})" for x, y in zip(corners[::2], corners[1::2], strict=True))
    return f"<|box_start|>{points}<|box_end|>"


def _scaled(box: Box, image_sizes: Sequence[Size]) -> list[int]:
    size = image_sizes[box.image] if box.in_pixels else (1, 1)
    scaled = [round(value / size[axis % 2] * _SCALE) for axis, value in enumerate(box.coordinates)]
    if min(scaled) < -_SLACK or max(scaled) > _SCALE + _SLACK:
        raise TigonError(
            f"the box {list(box.coordinates)} lies outside its image of {size[0]} x {size[1]}. "
            "Give pixels of the upright image, or shares of it with `bbox_type: norm1`."
        )
    return [min(max(value, 0), _SCALE) for value in scaled]
