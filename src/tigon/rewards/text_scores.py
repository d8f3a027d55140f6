"""How close a text is to a reference: character edits by jiwer, and ROUGE by Google's rouge-score."""

import unicodedata
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import regex

ROUGE_KINDS = ("rouge1", "rouge2", "rougeL")

# rouge-score's own tokenizer drops every letter outside ASCII. These scripts put no spaces between words.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_WORD = regex.compile(rf"{_UNSPACED}|[[\p{{L}}\p{{M}}\p{{N}}]--{_UNSPACED}]+", regex.VERSION1)


class CharacterEdits(NamedTuple):
    """The edit distance from a reference to a text, and the reference's length."""

    edits: int
    length: int

    @property
    def rate(self) -> float:
        return self.edits / max(1, self.length)


def character_edits(text: str, reference: str) -> CharacterEdits:
    """Compares two texts character by character. Only the spaces at their ends are ignored."""
    import jiwer

    counts = jiwer.process_characters(_composed(reference), _composed(text))
    changed = counts.substitutions + counts.deletions
    return CharacterEdits(changed + counts.insertions, changed + counts.hits)


def rouge_scores(text: str, reference: str) -> dict[str, float]:
    """Returns the F-measure of each of `ROUGE_KINDS`, without stemming."""
    return {kind: float(score.fmeasure) for kind, score in _rouge_scorer().score(reference, text).items()}


@cache
def _rouge_scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    tokenizer = SimpleNamespace(tokenize=lambda text: _WORD.findall(_composed(text).casefold()))
    return RougeScorer(ROUGE_KINDS, tokenizer=tokenizer)


def _composed(text: str) -> str:
    """An accented letter may be stored as one character or as two, which look the same."""
    return unicodedata.normalize("NFC", text)
