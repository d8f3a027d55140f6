"""Text as token ids, where text that spells a media token stays text.

The model finds its media by their tokens, so a sample must not be able to write one. `guard` puts a mark
inside each spelling, and the text is tokenised apart on either side of it. Marks are lone surrogates, which
no sample holds, since they are not valid Unicode.
"""

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding
from transformers import PreTrainedTokenizerBase

from tigon.data.turns import IMAGE_MARKER, VIDEO_MARKER
from tigon.errors import TigonError

Ids = NDArray[np.int32]

_CUT = "\ud800"
DISGUISE = "\ud801"  # Hides text from a search, and is gone before tokenising.


class Tokens:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, media_token_ids: Sequence[int]) -> None:
        # The wrapper resets its backend's options in every call, which is slow and unsafe among threads.
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend is None:
            raise TigonError(f"{type(tokenizer).__name__} is not a fast tokenizer. Add its tokenizer.json.")
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self.media_ids = tuple(media_token_ids)
        self._media = [backend.id_to_token(token_id) for token_id in media_token_ids]
        if None in self._media:
            raise TigonError(
                f"The tokenizer lacks the model's media token {media_token_ids[self._media.index(None)]}. "
                "Put the model's own tokenizer in its folder."
            )

    def id_of(self, token: str) -> int | None:
        token_id: int | None = self._backend.token_to_id(token)
        return token_id

    def guard(self, text: str) -> str:
        for token in self._media:
            if token in text:
                # Where its letters start, the tokenizer would part ordinary text too.
                text = text.replace(token, re.sub(r"(?<=.)\b", _CUT, token, count=1))
        return text

    def with_media(self, text: str) -> str:
        """Each marker as one media token between the two that frame it."""
        if not self._media:
            return text
        image, video, start, end = self._media
        return text.replace(IMAGE_MARKER, start + image + end).replace(VIDEO_MARKER, start + video + end)

    def encode(self, groups: Sequence[Sequence[str]]) -> list[list[int]]:
        """The ids of each group of texts. Every text is tokenised on its own."""
        pieces = [[piece for text in group for piece in text.split(_CUT)] for group in groups]
        encodings = iter(self._backend.encode_batch_fast(list(chain(*pieces)), add_special_tokens=False))
        return [list(chain.from_iterable(next(encodings).ids for _ in group)) for group in pieces]

    def encode_and_find(self, text: str, places: Sequence[int]) -> tuple[Ids, list[int]]:
        """The ids of one text, and how many of them end at or before each place in it."""
        pieces = text.replace(DISGUISE, "").split(_CUT)
        if len(pieces[0]) != len(text):
            places = [at - text.count(_CUT, 0, at) - text.count(DISGUISE, 0, at) for at in places]
        ids: list[int] = []
        counts, start = [0] * len(places), 0
        encodings = self._backend.encode_batch(pieces, add_special_tokens=False)
        for piece, encoding in zip(pieces, encodings, strict=True):
            ids += encoding.ids
            counts = [
                count + _ended_by(encoding, at - start) for count, at in zip(counts, places, strict=True)
            ]
            start += len(piece)
        return np.array(ids, dtype=np.int32), counts

    def decode(self, ids: Ids) -> str:
        text: str = self._backend.decode(ids.tolist(), skip_special_tokens=False)
        return text

    def opening(self, bos_id: int | None) -> list[int]:
        """BOS, if the tokenizer puts it before a text."""
        return [bos_id] if bos_id is not None and self._backend.encode("a").ids[:1] == [bos_id] else []


def _ended_by(encoding: Encoding, place: int) -> int:
    def end(token: int) -> int:
        span = encoding.token_to_chars(token)
        assert span is not None
        return span[1]

    # A search, since listing every token's offsets would hold the GIL for longer.
    return bisect_right(range(len(encoding)), place, key=end)
