"""A reply's thought, which a row may give as `reasoning_content` or between <think> tags in its text."""

import re

from tigon.data.formats.turns import Turn
from tigon.errors import TigonError

THOUGHT_START, THOUGHT_END = "<think>\n", "\n</think>\n\n"


def split_thought(turn: Turn) -> tuple[str, str]:
    """The reply's one thought, and its text without it. Tags later in the text are ordinary text."""
    inline, text = "", turn.text
    before, closing, after = text.partition("</think>")
    if closing and (opening := re.match(r"\s*<think>", before)):
        inline, text = before[opening.end() :].strip("\n"), after.lstrip("\n")
    elif closing and "<think>" not in before and (before.endswith("\n") or after.startswith("\n")):
        # A model whose prompt ends on <think> writes only the closing tag.
        inline, text = before.strip("\n"), after.lstrip("\n")
    if inline.strip() and turn.reasoning and inline.strip() != turn.reasoning.strip():
        raise TigonError(
            "a reply has one thought in `reasoning_content` and another between <think> tags. Remove one."
        )
    return turn.reasoning or inline, text


def has_thought_apart(turn: Turn) -> bool:
    """Whether the reply has a `reasoning_content` that its text does not repeat between tags."""
    thought = turn.reasoning.strip()
    before, closing, _ = turn.text.partition("</think>") if thought else ("", "", "")
    return bool(thought) and not (closing and thought in before)


def no_place_for_thought(template: str) -> TigonError:
    return TigonError(
        f"a reply has a thought, but {template} has no place for it. To train without thoughts, set "
        "enable_thinking: false. To train on them, set `template` to a thinking one, such as qwen3."
    )


def without_thoughts(text: str) -> str:
    """Removes thoughts as LLaMA-Factory does: wherever they are, but only with their usual newlines."""
    kept, at = [], 0
    while (start := text.find(THOUGHT_START, at)) >= 0:
        if (end := text.find(THOUGHT_END, start + len(THOUGHT_START))) < 0:
            break
        kept.append(text[at:start])
        at = end + len(THOUGHT_END)
    return "".join([*kept, text[at:]]).lstrip("\n")
