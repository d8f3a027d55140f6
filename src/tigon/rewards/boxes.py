"""How well the boxes in a text overlap the true ones, by COCO's own IoU."""

import re
from typing import NamedTuple

import numpy as np

_NUMBER = r"\s*(-?\d{1,9}(?:\.\d+)?)\s*"
# It matches [x1, y1, x2, y2], the same in round brackets, and Qwen2-VL's (x1,y1),(x2,y2).
_BOX = re.compile(rf"[\[(]{_NUMBER},{_NUMBER}(?:,|\)\s*,\s*\(){_NUMBER},{_NUMBER}[\])]")
_OBJECT = re.compile(r"(\{[^{}]*\})")
_LABEL = re.compile(r"""["']label["']\s*:\s*(?:"([^"]*)"|'([^']*)'|(\d+))""")
_EMPTY_LIST = re.compile(r"\[\s*\]")


class _Box(NamedTuple):
    extent: tuple[float, float, float, float]  # x, y, width and height, as COCO has them.
    label: str


def mean_iou(text: str, truth: str) -> float | None:
    """Pairs the boxes one to one for the most overlap. A box that is missed or made up counts as 0.

    Where the true boxes have different labels, a pair must have the same label. The result is None if the
    truth has neither a box nor an empty list, since it then is no answer about boxes.
    """
    from pycocotools.mask import iou
    from scipy.optimize import linear_sum_assignment

    found, wanted = _boxes_in(text), _boxes_in(truth)
    if not wanted:
        return float(not found) if _EMPTY_LIST.search(truth) else None
    if not found:
        return 0.0
    extents = (np.array([box.extent for box in boxes]) for boxes in (found, wanted))
    overlaps = iou(*extents, [False] * len(wanted))
    if len({box.label for box in wanted}) > 1:
        overlaps *= [[ours.label == theirs.label for theirs in wanted] for ours in found]
    return float(overlaps[linear_sum_assignment(overlaps, maximize=True)].sum() / max(overlaps.shape))


def _boxes_in(text: str) -> list[_Box]:
    """Finds the boxes, each with the `label` of the JSON object around it. The JSON may be cut short."""
    boxes = []
    for part in _OBJECT.split(text):
        label = "".join(next(iter(_LABEL.findall(part)), ())).strip().casefold()
        for corners in _BOX.findall(part):
            x1, y1, x2, y2 = map(float, corners)
            boxes.append(_Box((x1, y1, max(0.0, x2 - x1), max(0.0, y2 - y1)), label))
    return boxes
