"""Compares two answers written in LaTeX, with their variables and units.

math-verify is not used, because it rewards wrong answers. It discards any text after a number, so 5 cm equals
5 km and "2 or more" equals 2, and it rounds to six decimals, so 0.0000001 equals 0.0000002.
"""

import re
from fractions import Fraction
from typing import NamedTuple

_TEXT_COMMAND = r"\\(?:text|textbf|textrm|mathrm|mathbf|mbox)\s*"
_WRAPPED = re.compile(_TEXT_COMMAND + r"\{([^{}]*)\}")
_LABEL = re.compile(_TEXT_COMMAND + r"\{([a-zA-Z ./~^\d]{1,60})\}(\^\{?\d\}?)?$")
_DELIMITER_SIZE = re.compile(r"\\(?:left|right)(?![a-zA-Z])")
_SPACE_COMMAND = re.compile(r"(\\\\)|\\[,;:! ]")  # The first alternative skips a matrix's line break.
_DEGREES = re.compile(r"\^\s*(?:\{\\circ\}|\\circ)")
_FREE_SPACE = re.compile(r"(?<!\d) | (?!\d)")  # A space between digits separates two numbers.
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_DECIMAL = r"(?:\d{1,100}(?:\.\d{0,100})?|\.\d{1,100})"
_QUOTIENT = re.compile(
    rf"([-+]?)(?:\\frac\{{(-?{_DECIMAL})\}}\{{(-?{_DECIMAL})\}}|({_DECIMAL})(?:/({_DECIMAL}))?)"
)

# Each entry is a unit's symbol, followed by its other spellings in lower case and without a plural's s.
_UNIT_SPELLINGS = (
    "mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre, "
    "in inch inches, ft foot feet, yd yard, mi mile, mg milligram, g gram, kg kilogram, lb pound, oz ounce, "
    "mL ml milliliter millilitre, L l liter litre, gal gallon, ms millisecond, s sec second, min minute, "
    "h hr hour, day, week, month, yr year, $ dollar usd, cent, € euro, % percent, ° deg degree, rad radian, "
    "unit, mi/h mph, km/h kph, N newton, J joule, kJ, W watt, kW, kWh, V volt, A amp ampere, Hz hertz, "
    "Pa pascal, kPa, atm, mol mole, eV, cal calorie, kcal, °C celsius, °F fahrenheit, C, F, "
    "people, children, men, women"
)
_UNITS = {spelling: entry.split()[0] for entry in _UNIT_SPELLINGS.split(",") for spelling in entry.split()}
_POWERS = {"square": "^2", "sq": "^2", "cubic": "^3"}
# A plural noun names what is counted, as in "5 apples", unless it is one of these words that change a number.
_CHANGES_NUMBER = re.compile(
    r".*(?:illion|th|ss)s?|(?:ten|hundred|thousand|lakh|crore|dozen|halve|third|quarter)s|plus|minus|perhaps"
)


class _Quantity(NamedTuple):
    value: Fraction | str
    unit: str  # Empty if the answer has none.


def is_same_answer(first: str, second: str) -> bool:
    """Returns whether two answers are equal. One may omit the unit or variable, but not name another."""
    (variable, first), (other_variable, second) = _split_variable(first), _split_variable(second)
    if not (_compact(first) and _agree(variable, other_variable)):
        return False
    if _compact(first) == _compact(second) and ", " not in first + second:
        return True
    items, other_items = _items(first), _items(second)
    return len(items) == len(other_items) and all(map(_is_same_item, items, other_items))


def _is_same_item(first: str, second: str) -> bool:
    one, other = _quantity(first), _quantity(second)
    return _compact(first) == _compact(second) or (one.value == other.value and _agree(one.unit, other.unit))


def _agree(first: str, second: str) -> bool:
    return first == second or not (first and second)


def _split_variable(answer: str) -> tuple[str, str]:
    """Returns the x of "x = 3", if there is one, and the rest with its spacing and signs normalised."""
    text = answer.replace(",\\!", ",").replace("{,}", ",").replace("\N{MINUS SIGN}", "-")
    text = re.sub(r"(?<=\d)\\,(?=\d{3}(?!\d))", "", text)
    text = _SPACE_COMMAND.sub(lambda match: match[1] or " ", _DELIMITER_SIZE.sub("", text))
    text = _DEGREES.sub("°", " ".join(text.split())).replace(r"\%", "%")
    text = re.sub(r"^\$(.*)\$\.?$", r"\1", text).removesuffix(".").strip()
    text = text.replace(r"\$", "$")
    match = re.match(r"([a-zA-Z]) ?= ?", text)
    return (match[1], text[match.end() :]) if match else ("", text)


def _items(answer: str) -> list[str]:
    """Splits a list, a tuple or an interval. Its brackets and commas become items of their own."""
    if _THOUSANDS.fullmatch(_split_unit(answer)[0].strip()):
        return [answer.replace(",", "")]
    if "," not in answer:
        return [answer]
    return [each.strip() for each in re.split(r"(^[(\[]|,|[)\]]$)", answer)]


def _quantity(item: str) -> _Quantity:
    text, unit = _split_unit(item)
    text = _compact(text)
    if not (number := _QUOTIENT.fullmatch(text)):
        return _Quantity(text, unit)
    sign, *parts = number.groups()
    numerator, denominator = ([Fraction(part) for part in parts if part] + [Fraction(1)])[:2]
    signed = -numerator if sign == "-" else numerator
    return _Quantity(signed / denominator if denominator else text, unit)


def _split_unit(item: str) -> tuple[str, str]:
    """Returns the value and the unit. Other words stay with the value, so they must match exactly."""
    text, unit = item, ""
    if (label := _LABEL.search(item)) and label.start() and (unit := _unit_of(label[1], label[2] or "")):
        text = item[: label.start()]
    text = _WRAPPED.sub(r"\1", text).strip()
    if text[1:].endswith(("%", "°")):
        text, unit = text[:-1], unit if unit.startswith(text[-1]) else text[-1] + unit
    elif currency := re.fullmatch(r"(-?)([$€])(.+)", text):
        text, unit = currency[1] + currency[3], unit if unit == currency[2] else currency[2] + unit
    return text, unit


def _unit_of(label: str, exponent: str) -> str:
    """Returns the symbol for a label such as "square feet" or "miles per hour", or "" if it is no unit."""
    symbols = []
    for part in re.split(r"/|\bper\b", label.replace("~", " ") + re.sub("[{}]", "", exponent)):
        name, caret, digit = part.partition("^")
        words = [word.removesuffix(".") for word in name.split()]
        power = _POWERS[words.pop(0)] if len(words) > 1 and words[0] in _POWERS else ""
        if len(words) != 1 or not (symbol := _symbol_of(words[0])):
            return ""
        symbols.append(symbol + power + caret + digit.strip())
    return "/".join(symbols)


def _symbol_of(word: str) -> str:
    if word in _UNITS or len(word) < 3:  # Case tells short symbols apart, such as mm and Mm.
        return _UNITS.get(word, "")
    word = word.lower()
    if symbol := _UNITS.get(word) or _UNITS.get(word.removesuffix("s")):
        return symbol
    is_plural = re.fullmatch("[a-z]{3,}s", word) and not _CHANGES_NUMBER.fullmatch(word)
    return word if is_plural else ""


def _compact(formula: str) -> str:
    """Removes the differences in notation that LaTeX prints alike."""
    text = _FREE_SPACE.sub("", " ".join(_WRAPPED.sub(r"\1", formula).split()))
    text = re.sub(r"\\[dt]frac", r"\\frac", text.removesuffix("."))
    text = re.sub(r"\\frac(\d)", r"\\frac{\1}", text)
    return re.sub(r"(\\frac\{[^{}]*\}|\\sqrt|\^)(\w)", r"\1{\2}", text)
