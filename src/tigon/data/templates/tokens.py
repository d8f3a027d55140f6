"""Text as token ids, where text that spells a control token stays text, and a long text takes little memory.

The model finds its turns and its media by their tokens, so a sample must not be able to write one. `guard`
puts a mark inside each spelling, and the text is tokenised apart on either side of it. Marks are lone
surrogates, which no sample holds, since they are not valid Unicode.

The tokenizer needs over 100 bytes for each character, so a long text is tokenised in windows. `abridge`
replaces the part of a text that cannot be kept by its number of tokens, n. In the ids, that part is one
entry, -n.
"""

import re
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding
from transformers import PreTrainedTokenizerBase

from tigon.data.formats.turns import IMAGE_MARKER, VIDEO_MARKER
from tigon.errors import TigonError

Ids = NDArray[np.int32]

_CUT = "\ud800"
DISGUISE = "\ud801"  # Hides text from a search, and is gone before tokenising.
_OMITTED = "\ud802"  # Stands on both sides of a number of tokens that were left out.
_BREAK = re.compile(f"{_CUT}|{_OMITTED}([0-9]+){_OMITTED}")
# Templates act on these, so abridging keeps each of them and the text around it.
_LANDMARK = re.compile(f"</?think>|{IMAGE_MARKER}|{VIDEO_MARKER}|{_OMITTED}[0-9]+{_OMITTED}|\\Z")
_SPACES = re.compile(r"\s*")

WINDOW = 1 << 15  # The characters that are tokenised at once.
_OVERLAP = 1 << 10  # Text that is this many characters away does not change a token.
_SPARE_TOKENS = 1 << 10  # An abridged text keeps these beyond its limit, as its last tokens may change.

# Other special tokens, such as those for boxes and the user's own, are meant to be spelled by data.
_CONTROL_TOKENS = """
    <|im_start|> <|im_end|> <|endoftext|> <|vision_start|> <|vision_end|> <|vision_pad|> <|image_pad|>
    <|video_pad|> <|audio_start|> <|audio_end|> <|audio_pad|> <|begin_of_text|> <|end_of_text|>
    <|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|> <|finetune_right_pad_id|>
"""
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_THOUGHT_TAGS = ("<think>", "</think>")


class _Window(NamedTuple):
    """Tokens `first` to `last` of an encoding of the text from `start`. They end at the character `stop`."""

    encoding: Encoding
    start: int
    first: int
    last: int
    stop: int


def token_count(ids: Ids) -> int:
    """The length of the ids, with the tokens that `abridge` left out."""
    if len(ids) < _SPARE_TOKENS:
        return len(ids)
    omitted = ids[ids < 0]
    return len(ids) - len(omitted) - int(omitted.sum())


class TextTokenizer:
    """Tokenises text. `cutoff_len` is the most tokens of one text that can be kept, or None to keep all."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        media_token_ids: Sequence[int],
        cutoff_len: int | None = None,
    ) -> None:
        # The wrapper resets its backend's options in every call, which is slow and unsafe among threads.
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend is None:
            raise TigonError(f"{type(tokenizer).__name__} is not a fast tokenizer. Add its tokenizer.json.")
        backend.no_truncation()
        backend.no_padding()
        self._backend, self._cutoff_len = backend, cutoff_len
        self.media_ids = tuple(media_token_ids)
        self._media = [backend.id_to_token(token_id) for token_id in media_token_ids]
        if None in self._media:
            raise TigonError(
                f"The tokenizer lacks the model's media token {media_token_ids[self._media.index(None)]}. "
                "Put the model's own tokenizer in its folder."
            )
        self._added = {token.content for token in backend.get_added_tokens_decoder().values()}
        self._control = dict.fromkeys(self._media, "")
        self._add_control_tokens([*_CONTROL_TOKENS.split(), tokenizer.bos_token, tokenizer.eos_token])

    def id_of(self, token: str) -> int | None:
        token_id: int | None = self._backend.token_to_id(token)
        return token_id

    def add_delimiters(self, chat_text: str) -> None:
        """Takes the added tokens that a template wrote around a plain chat for control tokens."""
        self._add_control_tokens(tag for tag in _TAG.findall(chat_text) if tag not in _THOUGHT_TAGS)

    def _add_control_tokens(self, tokens: Iterable[str]) -> None:
        # Where a token's letters start, the tokenizer would part ordinary text too.
        self._control = {
            token: re.sub(r"(?<=.)\b|(?=.$)", _CUT, token, count=1)
            for token in (*self._control, *filter(self._added.__contains__, tokens))
        }
        self._unfinished = tuple(token[:-1] for token in self._control if len(token) > 2)
        self._initials = re.compile("|".join({re.escape(token[:2]) for token in self._control}))

    def guard(self, text: str) -> str:
        """A chat's text, abridged, in which no control token can be read."""
        if self._initials.search(text):
            for token, parted in self._control.items():
                text = text.replace(token, parted)
            # A template may supply the last character, as in "<parameter=" + name + ">".
            if text.endswith(self._unfinished):
                text += _CUT
        return self._abridge(text)

    def guard_media(self, text: str) -> str:
        """A document, in which no media token can be read. It may spell a chat or a document's end."""
        for token in self._media:
            text = text.replace(token, self._control[token])
        return text

    def with_media(self, text: str) -> str:
        """Each marker as one media token between the two that frame it."""
        if not self._media:
            return text
        image, video, start, end = self._media
        return text.replace(IMAGE_MARKER, start + image + end).replace(VIDEO_MARKER, start + video + end)

    def encode(self, groups: Sequence[Sequence[str]]) -> tuple[Ids, list[int]]:
        """The ids of all groups of texts, and where each group ends. Every text is tokenised on its own."""
        ids, ends = array("i"), []
        if sum(map(len, chain(*groups))) <= WINDOW:
            pieces = [[piece for text in group for piece in text.split(_CUT)] for group in groups]
            if not any(_OMITTED in piece for piece in chain(*pieces)):
                batch = iter(self._backend.encode_batch_fast(list(chain(*pieces)), add_special_tokens=False))
                for group in pieces:
                    ids.extend(chain.from_iterable(next(batch).ids for _ in group))
                    ends.append(len(ids))
                return np.frombuffer(ids, np.int32), ends
        for texts in groups:
            for text in texts:
                self._append(ids, text, ())
            ends.append(len(ids))
        return np.frombuffer(ids, np.int32), ends

    def encode_and_find(self, text: str, places: Sequence[int]) -> tuple[Ids, list[int]]:
        """The ids of one text, and how many of them end at or before each of its ascending `places`."""
        if hidden := [match.end() for match in re.finditer(DISGUISE, text)]:
            text, places = text.replace(DISGUISE, ""), [at - bisect_right(hidden, at) for at in places]
        ids = array("i")
        counts = self._append(ids, text, places)
        return np.frombuffer(ids, np.int32), counts

    def decode(self, ids: Ids) -> str:
        text: str = self._backend.decode(ids.tolist(), skip_special_tokens=False)
        return text

    def opening(self, bos_id: int | None) -> list[int]:
        """Returns the BOS token, if the tokenizer puts it before a text."""
        return [bos_id] if bos_id is not None and self._backend.encode("a").ids[:1] == [bos_id] else []

    def _append(self, ids: "array[int]", text: str, places: Sequence[int]) -> list[int]:
        counts: list[int] = []
        for window in self._windows(text, 0, len(text)):
            if isinstance(window, int):
                ids.append(-window)
                continue
            while len(counts) < len(places) and (place := places[len(counts)]) <= window.stop:
                counts.append(len(ids) + _ended_by(window.encoding, place - window.start) - window.first)
            ids.extend(window.encoding.ids[window.first : window.last])
        return counts

    def _windows(self, text: str, start: int, stop: int) -> Iterator[_Window | int]:
        """The tokens of `text[start:stop]`, and the number that was left out wherever it is abridged."""
        for match in _BREAK.finditer(text, start, stop):
            yield from self._unbroken_windows(text, start, match.start())
            if match[1]:
                yield int(match[1])
            start = match.end()
        yield from self._unbroken_windows(text, start, stop)

    def _unbroken_windows(self, text: str, start: int, stop: int) -> Iterator[_Window]:
        """Windows overlap, so that every token is taken from one that holds the text on both its sides."""
        done, size = start, WINDOW
        while True:
            end = min(start + size, stop)
            (encoding,) = self._backend.encode_batch([text[start:end]], add_special_tokens=False)
            first = _ended_by(encoding, done - start) if done > start else 0
            if end == stop:
                yield _Window(encoding, start, first, len(encoding), stop)
                return
            last, kept = _boundary(encoding, end - start - _OVERLAP)
            context = _boundary(encoding, kept - _OVERLAP)[1]
            if last <= first or not context:  # Only enormous tokens do this.
                size *= 2
                continue
            yield _Window(encoding, start, first, last, start + kept)
            start, done = start + context, start + kept

    def _abridge(self, text: str) -> str:
        if self._cutoff_len is None or len(text) <= 2 * WINDOW:
            return text
        parts, copied, start = [], 0, 0
        for landmark in _LANDMARK.finditer(text):
            if landmark.start() - start > 2 * WINDOW and (
                middle := self._middle(text, start, landmark.start(), self._cutoff_len + _SPARE_TOKENS)
            ):
                parts += [text[copied : middle[0]], f"{_OMITTED}{middle[2]}{_OMITTED}"]
                copied = middle[1]
            start = landmark.end()
        return "".join([*parts, text[copied:]])

    def _middle(self, text: str, start: int, stop: int, keep: int) -> tuple[int, int, int] | None:
        """The start, stop and token count of what lies between the first `keep` tokens and the last words."""
        # Templates trim their texts, so space at either end does not count among the tokens that are kept.
        spaces = _SPACES.match(text, start, stop)
        assert spaces
        words_start, words_stop = spaces.end(), stop
        while words_stop > words_start and text[words_stop - 1].isspace():
            words_stop -= 1
        total, in_head, head_stop, tail_start = 0, 0, 0, 0
        for window in self._windows(text, start, stop):
            assert isinstance(window, _Window)
            total += window.last - window.first
            in_head += window.last - window.first if window.start >= words_start else 0
            if not head_stop and in_head >= keep:
                head_stop = window.stop
            if window.stop <= words_stop - _OVERLAP:
                tail_start = window.stop
        if not 0 < head_stop < tail_start:
            return None
        ends = text[start:head_stop], text[tail_start:stop]
        omitted = total - len(self.encode([ends])[0])
        return (head_stop, tail_start, omitted) if omitted > 0 else None


def _span(encoding: Encoding, token: int) -> tuple[int, int]:
    span: tuple[int, int] | None = encoding.token_to_chars(token)
    assert span is not None
    return span


def _ended_by(encoding: Encoding, place: int) -> int:
    # A search, since listing every token's offsets would hold the GIL for longer.
    return bisect_right(range(len(encoding)), place, key=lambda token: _span(encoding, token)[1])


def _boundary(encoding: Encoding, place: int) -> tuple[int, int]:
    """The last boundary at or before `place` that parts no character: its token's index and its offset."""
    for token in range(min(_ended_by(encoding, place), len(encoding) - 1), 0, -1):
        if (end := _span(encoding, token - 1)[1]) <= _span(encoding, token)[0]:
            return token, end
    return 0, 0
