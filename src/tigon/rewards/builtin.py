"""The rewards that come with Tigon. Each takes a completion and its row's answer, and gives 0 or 1."""

import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_TAGGED = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)
_WRAPPED = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_DECORATION = re.compile(r"\\left|\\right|\\[,;:! ]|\^\s*\{?\\circ\}?|°|\\?[$%]|(?<![\d\s])\s+|\s+(?![\d\s])")
_UNIT = re.compile(
    r"(?<=[\d}])\s*(?:\\[,; ]\s*)?\\(?:text|mathrm|mbox)\s*"
    r"\{(?![^{}]*(?:illion|thousand|hundred))[a-zA-Z ./]*\}(?:\^\{?\d\}?)?\s*$"
)
_DECIMAL = r"(?:\d{1,100}(?:\.\d{0,100})?|\.\d{1,100})"
_QUOTIENT = re.compile(
    rf"([-+]?)(?:\\frac\{{(-?{_DECIMAL})\}}\{{(-?{_DECIMAL})\}}|({_DECIMAL})(?:/({_DECIMAL}))?)"
)


def exact_match(completion: str, truth: object) -> float:
    """After any thought, and within any <answer> tags. Case, spacing and a last full stop are free."""
    reply = _plain(_final(completion))
    return float(any(reply == _plain(_final(each)) for each in _accepted(truth)))


def boxed_math(completion: str, truth: object) -> float:
    """The last \\boxed{...}, as the same number or the same formula."""
    if (answer := last_box(completion)) is None:
        return 0.0
    wanted = (last_box(each) or _final(each).rpartition("####")[2] for each in _accepted(truth))
    return float(any(_value(answer) == _value(each) for each in wanted))


def follows_format(completion: str, _: object = None) -> float:
    """One thought, which the prompt may have opened, and then a box or <answer> tags."""
    thought, closed, reply = completion.lstrip().removeprefix("<think>").partition("</think>")
    is_one = closed and "<think>" not in thought + reply and "</think>" not in reply
    return float(bool(is_one and (last_box(reply) or _TAGGED.search(reply))))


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


def _final(text: str) -> str:
    reply = text.rpartition("</think>")[2]
    return next(reversed(_TAGGED.findall(reply)), reply)


def _plain(text: str) -> str:
    return " ".join(text.split()).removesuffix(".").casefold()


def _value(formula: str) -> Fraction | str:
    text = _DECORATION.sub("", _WRAPPED.sub(r"\1", _UNIT.sub("", formula))).removesuffix(".")
    text = re.sub(r"\\[dt]frac", r"\\frac", text).replace("{,}", ",").replace("\N{MINUS SIGN}", "-")
    text = re.sub(r"^[a-zA-Z]=", "", text)
    text = re.sub(r"\\frac(\d)", r"\\frac{\1}", text)
    text = re.sub(r"(\\frac\{[^{}]*\}|\\sqrt|\^)(\w)", r"\1{\2}", text)
    if re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d*)?", text):
        text = text.replace(",", "")
    if not (number := _QUOTIENT.fullmatch(text)):
        return text
    sign, *parts = number.groups()
    above, below = ([Fraction(part) for part in parts if part] + [Fraction(1)])[:2]
    return (-above if sign == "-" else above) / below if below else text
