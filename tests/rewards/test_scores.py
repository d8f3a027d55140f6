"""Character error rate, ROUGE and box IoU, as rewards and over a dataset, against their definitions."""

import math

import pytest

from tigon.errors import TigonError
from tigon.generate.metrics import built_in_metric, scores_of
from tigon.rewards.builtin import BUILT_IN

CAT, DOG = ('{"bbox_2d": [0, 0, 10, 10], "label": "cat"}', '{"label": "dog", "bbox_2d": [20, 0, 30, 10]}')


@pytest.mark.parametrize(
    ("name", "completion", "truth", "expected"),
    [
        ("cer", "sitting", "kitten", 1 - 3 / 6),
        ("cer", "<think>x</think>\nTotal 5\n", "total 5", 1 - 1 / 7),
        ("cer", "cafe\u0301", "caf\u00e9", 1),
        ("cer", "a  b", "a b", 1 - 1 / 3),
        ("cer", "far too long", "a", 0),
        ("cer", "", "abc", 0),
        ("cer", "", "", 1),
        ("cer", "12", ["twelve", 12], 1),
        ("rouge", "The cat sat.", "the cat quietly sat down", 2 * 3 / (3 + 5)),
        ("rouge", "小猫坐下", "小狗坐下", 3 / 4),
        ("rouge", "नमस्ते दुनिया", "नमस्ते दोस्त", 1 / 2),
        ("rouge", "", "a", 0),
        ("box_iou", "[0, 0, 10, 5]", [0, 0, 10, 10], 1 / 2),
        ("box_iou", "<|box_start|>(5,0),(15,10)<|box_end|>", "It is at [0,0,10,10].", 1 / 3),
        ("box_iou", f"```json\n[{DOG}, {CAT}]\n```", f"[{CAT}, {DOG}]", 1),
        ("box_iou", f"[{CAT}, {DOG[:20]}", f"[{CAT}, {DOG}]", 1 / 2),
        ("box_iou", f"[{CAT}, {CAT}, {CAT}]", CAT, 1 / 3),
        ("box_iou", f"[{CAT.replace('cat', 'dog')}, {DOG}]", f"[{CAT}, {DOG}]", 1 / 2),
        ("box_iou", CAT.replace("cat", "the kitten"), [{"bbox_2d": [0, 0, 10, 10], "label": "cat"}], 1),
        # Taking the best pair first would leave the other two boxes apart.
        ("box_iou", "[0,0,10,1] [0,0,4,1]", "[0,0,8,1] [4,0,10,1]", (4 / 8 + 6 / 10) / 2),
        ("box_iou", "[10, 10, 0, 0]", CAT, 0),
        ("box_iou", f"<think>{CAT}</think>None.", CAT, 0),
        ("box_iou", "[]", [], 1),
        ("box_iou", CAT, "[]", 0),
        ("box_iou", "A cat.", "A cat.", None),
    ],
)
def test_a_reward_has_its_value(name, completion, truth, expected):
    assert BUILT_IN[name](completion, truth) == pytest.approx(expected)


def test_a_datasets_error_rate_is_over_all_its_characters():
    pairs = [("x", "a"), ("one two three", "one two three"), ("no answer", None)]
    records = [{"predict": text, "label": truth} for text, truth in pairs]
    scores = scores_of(map(built_in_metric, ("cer", "rouge", "exact_match", "box_iou")), records)
    assert math.isnan(scores.pop("box_iou"))
    assert scores == {"cer": 1 / 14, "rouge1": 0.5, "rouge2": 0.5, "rougeL": 0.5, "exact_match": 0.5}


def test_a_metric_that_fails_or_hides_another_is_named():
    def ratio(predictions):
        return 1 / len(predictions)

    with pytest.raises(TigonError, match=r"(?s)metrics: ratio gave no number.*ZeroDivisionError"):
        scores_of([ratio], [])
    with pytest.raises(TigonError, match="two are named lambda"):
        scores_of([lambda _: 1, lambda _: 2], [])
