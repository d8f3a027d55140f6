"""The built-in rewards. Each takes a completion and its row's ground truth, and returns 0 to 1."""

import json
import re
from collections.abc import Callable
from decimal import Decimal

from tigon.rewards.boxes import mean_iou
from tigon.rewards.math_answers import is_same_answer
from tigon.rewards.text_scores import ROUGE_KINDS, CharacterEdits, character_edits, rouge_scores

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_TAGGED = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)
# Case matters in these units: a milliwatt is no megawatt, and a megabit is no megabyte.
_CASED_UNIT = re.compile(r"(?<=\d)\s?([mM](?:[WVAJNΩ]|Pa|Hz)|[MGT][bB])\b")


def exact_match(completion: str, truth: object) -> float:
    """Compares the text after any reasoning, and within any <answer> tags, with the ground truth.

    Case, spacing and a final full stop are ignored.
    """
    answer = _final_answer(completion)
    return float(any(_is_same_text(answer, _final_answer(each)) for each in _accepted_answers(truth)))


def boxed_math(completion: str, truth: object) -> float:
    """Checks that the last \\boxed{...} after any reasoning is the right number or formula."""
    if (answer := last_box(_after_reasoning(completion))) is None:
        return 0.0
    wanted = (
        last_box(_after_reasoning(each)) or _final_answer(each).rpartition("####")[2]
        for each in _accepted_answers(truth)
    )
    return float(any(is_same_answer(answer, each) for each in wanted))


def follows_format(completion: str, _: object = None) -> float:
    """Checks for one <think> block, which the prompt may have opened, and then a box or <answer> tags."""
    reasoning, closed, reply = completion.lstrip().removeprefix("<think>").partition("</think>")
    has_one_block = closed and "<think>" not in reasoning + reply and "</think>" not in reply
    answers = [last_box(reply) or "", *_TAGGED.findall(reply)]
    return float(bool(has_one_block and any(answer.strip() for answer in answers)))


def fewest_edits(completion: str, truth: object) -> CharacterEdits:
    """Returns the character edits between the final answer and the closest accepted one."""
    edits = (character_edits(_final_answer(completion), each) for each in _references(truth))
    return min(edits, key=lambda each: each.rate)


def character_accuracy(completion: str, truth: object) -> float:
    """Returns 1 less the character error rate, since a reward must be higher for a better answer."""
    return max(0.0, 1 - fewest_edits(completion, truth).rate)


def best_rouge(completion: str, truth: object) -> dict[str, float]:
    """Returns each kind of ROUGE of the final answer, against the accepted answer that scores best."""
    scores = [rouge_scores(_final_answer(completion), each) for each in _references(truth)]
    return {kind: max(each[kind] for each in scores) for kind in ROUGE_KINDS}


def box_iou(completion: str, truth: object) -> float | None:
    """Compares the boxes in the final answer with the true ones, which may be text or JSON values."""
    wanted = truth if isinstance(truth, str) else json.dumps(truth, ensure_ascii=False, default=str)
    return mean_iou(_final_answer(completion), _final_answer(wanted))


# A reward returns None for a row that it does not apply to.
BUILT_IN: dict[str, Callable[[str, object], float | None]] = {
    "exact_match": exact_match,
    "boxed_math": boxed_math,
    "format": follows_format,
    "cer": character_accuracy,
    "rouge": lambda completion, truth: best_rouge(completion, truth)["rougeL"],
    "box_iou": box_iou,
}
NEEDS_GROUND_TRUTH = BUILT_IN.keys() - {"format"}


def last_box(text: str) -> str | None:
    """Returns the contents of the last \\boxed{...}, or None if there is none or it is not closed."""
    if not (boxes := list(_BOX.finditer(text))):
        return None
    start, depth = boxes[-1].end(), 1
    for brace in re.finditer(r"\\.|[{}]", text[start:]):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[start : start + brace.start()]
    return None


def _accepted_answers(truth: object) -> list[str]:
    """Returns every spelling of the ground truth that counts as correct."""
    answers = truth if isinstance(truth, list | tuple) else [truth]
    # A table's column of floats holds 2 as 2.0, and Python spells 0.00001 with an exponent.
    decimals = [f"{Decimal(str(each)).normalize():f}" for each in answers if isinstance(each, float)]
    return [*map(str, answers), *decimals]


def _references(truth: object) -> list[str]:
    """Returns the texts to compare an answer with. An empty list asks for no text."""
    return [_final_answer(each) for each in _accepted_answers(truth)] or [""]


def _after_reasoning(text: str) -> str:
    return text.rpartition("</think>")[2]


def _final_answer(text: str) -> str:
    reply = _after_reasoning(text)
    return next(reversed(_TAGGED.findall(reply)), reply)


def _normalized(text: str) -> str:
    return " ".join(text.split()).removesuffix(".").casefold()


def _is_same_text(reply: str, answer: str) -> bool:
    units, wanted_units = _CASED_UNIT.findall(reply), _CASED_UNIT.findall(answer)
    units_differ = len(units) == len(wanted_units) and units != wanted_units
    return bool(reply.strip()) and _normalized(reply) == _normalized(answer) and not units_differ
