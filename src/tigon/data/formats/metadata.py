"""Tells metadata, which describes a row, from content, which a model was meant to see.

When in doubt a key is content: a refusal costs the user one setting, and a dropped passage costs the run.
"""

# ruff: noqa: SIM905  # A list literal would take a line for each word.

import re
from datetime import date, time, timedelta
from decimal import Decimal
from functools import lru_cache

from tigon.data.formats.values import Row, is_given

# These complete a question, whatever their values are.
QUESTION_WORDS = frozenset(
    """choice choices option options candidates endings context contexts passage passages paragraph article
    document documents table hint hints evidence""".split()
)
_CONTENT_WORDS = QUESTION_WORDS | frozenset(
    """input inputs question query prompt instruction output response completion answer answers target
    targets box boxes bbox bboxes point points objects nums numbers mask""".split()
)
_MEDIA_WORDS = frozenset(
    "image images img imgs picture pictures photo photos screenshot video videos frames audio audios".split()
)
_ID_WORDS = frozenset("id ids uid uuid guid idx qid pid index".split())
# Under these words any value is metadata.
_METADATA_WORDS = _ID_WORDS | frozenset(
    """hash md5 sha sha1 sha256 url urls uri link license licenses
    meta metadata timestamp date created updated score scores rating ratings stats statistics logprobs usage
    signature moderation""".split()
)
_METADATA_KEYS = frozenset(
    """extra_info reward_model ground_truth verification_info cache_control media_type mime_type created_at
    updated_at generated_by gen_input_configs gen_response_configs quality_signals""".split()
)
# Under these words a short label is metadata, but a sentence is not: a translation's `source` is its text.
_LABEL_WORDS = frozenset(
    """source sources src origin dataset datasets subset split partition category categories subcategory
    class type types kind tag tags label labels topic topics subtopic subject domain subdomain field genre
    task ability skill skills level difficulty grade quality lang language languages locale country model
    models generator teacher annotator author version channel status dump file filename path repo
    format mode method detail time year subreddit flag ip correctness verdict""".split()
)
_LONGEST_LABEL_WORDS = 8
_LONGEST_LABEL = 300
_LONGEST_UNSPACED_LABEL = 30  # Chinese and Japanese have no spaces between words to count.

_WORD = re.compile(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*|[^\W\d_]+")
_NUMBER = re.compile(r"\s*(?:[-+]?\d[\d.]*(?:e[-+]?\d+)?|true|false|nan)\s*", re.IGNORECASE)


@lru_cache(4096)
def words_of(key: str) -> tuple[str, ...]:
    """The words of a key in any naming style, without a number at their end, as in `option_1` or `image2`."""
    words = [word.lower() for word in _WORD.findall(key)]
    words = [word if word in _METADATA_WORDS else word.rstrip("0123456789") for word in words]
    # A single letter only counts, as in `option_a`.
    return tuple(words[:-1] if len(words) > 1 and len(words[-1]) == 1 else words) or ("",)


def names_media(key: str) -> bool:
    """Whether the key's name promises an image, a video or audio, as `image_url` does and `image_id` not."""
    words = words_of(key)
    places = ("url", "urls", "uri", "link", "path", "paths", "file", "files", "filename", "name")
    return words[-1] in _MEDIA_WORDS or (words[-1] in places and not _MEDIA_WORDS.isdisjoint(words))


def ids_of(row: Row) -> dict[str, object]:
    """Returns the columns that identify a row, such as `id` and `question_id`."""
    scalars = ((key, value) for key, value in row.items() if isinstance(value, str | int | float))
    return {key: value for key, value in scalars if words_of(key)[-1] in _ID_WORDS and is_given(value)}


def is_metadata(key: str, value: object, is_nested: bool = False) -> bool:
    """Judges a key by its last word, which is its subject: `source_id` is an id, and `source_text` text.

    In a nested object, such as a message, `name` is that of its speaker or its tool.
    """
    words = words_of(key)
    if words[-1] == "name" and len(words) > 1:
        words = words[:-1]
    if key.lower() in _METADATA_KEYS or words[-1] in _METADATA_WORDS:
        return True
    if words[0] in ("num", "n", "is", "has") and len(words) > 1 and is_number(value):
        return True
    if words[-1] in _CONTENT_WORDS or words[0] == "target":
        return words[0] in ("score", "rating") and is_number(value)
    is_labelling = words[-1] in _LABEL_WORDS or (is_nested and words == ("name",))
    return is_number(value) or (is_labelling and _is_label(value)) or _are_numbers(value)


def _is_label(value: object) -> bool:
    """Whether a value is a few words that make no sentence, or a list or an object of such."""
    if isinstance(value, dict | list | tuple):
        return all(map(_is_label, value.values() if isinstance(value, dict) else value))
    if not isinstance(value, str):
        return not isinstance(value, bytes)
    if len(value) > _LONGEST_LABEL or "\n" in value.strip():
        return False
    words = value.split()
    if len(words) > _LONGEST_LABEL_WORDS or (len(words) > 2 and value.rstrip().endswith((".", "?", "!"))):
        return False
    return value.isascii() or (
        max(map(len, words), default=0) <= _LONGEST_UNSPACED_LABEL and not value.endswith(tuple("。？！"))  # noqa: RUF001
    )


def is_number(value: object) -> bool:
    """A count, a score, a flag or a date. A CSV cell holds one as text."""
    if isinstance(value, str):
        return len(value) < 32 and bool(_NUMBER.fullmatch(value))
    return isinstance(value, int | float | Decimal | date | time | timedelta)


def _are_numbers(value: object) -> bool:
    """Whether a value is an object of numbers, or a list of flags. A list of numbers may be data."""
    if isinstance(value, list):
        return all(isinstance(item, bool) for item in value)
    return isinstance(value, dict) and all(not is_given(item) or is_number(item) for item in value.values())
