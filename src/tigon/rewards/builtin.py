"""The rewards that come with Tigon. Each takes a completion and its row's answer, and gives 0 or 1."""

import re
from collections.abc import Callable
from decimal import Decimal

from tigon.rewards.math_answers import is_same_answer

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_TAGGED = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)
# In these units case is meaning: a milliwatt is no megawatt, and a megabit is no megabyte.
_CASED_UNIT = re.compile(r"(?<=\d)\s?([mM](?:[WVAJNΩ]|Pa|Hz)|[MGT][bB])\b")


def exact_match(completion: str, truth: object) -> float:
    """After any thought, and within any <answer> tags. Case, spacing and a last full stop are free."""
    return float(any(_is_same_text(_final(completion), _final(each)) for each in _accepted(truth)))


def boxed_math(completion: str, truth: object) -> float:
    """The last \\boxed{...} after any thought, as the same number or the same formula."""
    if (answer := last_box(_after_thought(completion))) is None:
        return 0.0
    wanted = (
        last_box(_after_thought(each)) or _final(each).rpartition("####")[2] for each in _accepted(truth)
    )
    return float(any(is_same_answer(answer, each) for each in wanted))


def follows_format(completion: str, _: object = None) -> float:
    """One thought, which the prompt may have opened, and then a box or <answer> tags."""
    thought, closed, reply = completion.lstrip().removeprefix("<think>").partition("</think>")
    is_one = closed and "<think>" not in thought + reply and "</think>" not in reply
    answers = [last_box(reply) or "", *_TAGGED.findall(reply)]
    return float(bool(is_one and any(answer.strip() for answer in answers)))


BUILT_IN: dict[str, Callable[[str, object], float]] = {
    "exact_match": exact_match,
    "boxed_math": boxed_math,
    "format": follows_format,
}
NEEDS_TRUTH = ("exact_match", "boxed_math")


def last_box(text: str) -> str | None:
    if not (boxes := list(_BOX.finditer(text))):
        return None
    start, depth = boxes[-1].end(), 1
    for brace in re.finditer(r"\\.|[{}]", text[start:]):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[start : start + brace.start()]
    return None


def _accepted(truth: object) -> list[str]:
    """A table's column of floats holds 2 as 2.0, and Python spells 0.00001 with an exponent."""
    answers = truth if isinstance(truth, list | tuple) else [truth]
    decimals = [f"{Decimal(str(each)).normalize():f}" for each in answers if isinstance(each, float)]
    return [*map(str, answers), *decimals]


def _after_thought(text: str) -> str:
    return text.rpartition("</think>")[2]


def _final(text: str) -> str:
    reply = _after_thought(text)
    return next(reversed(_TAGGED.findall(reply)), reply)


def _plain(text: str) -> str:
    return " ".join(text.split()).removesuffix(".").casefold()


def _is_same_text(reply: str, answer: str) -> bool:
    units, wanted_units = _CASED_UNIT.findall(reply), _CASED_UNIT.findall(answer)
    units_differ = len(units) == len(wanted_units) and units != wanted_units
    return bool(reply.strip()) and _plain(reply) == _plain(answer) and not units_differ
