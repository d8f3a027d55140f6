"""Every filled key of a row is read, is listed as metadata, or refuses the row.

Readers take a row's columns through `Cells`, which notes what they took. They hand each nested object, such
as a message or a content part, to `Accounting.check_keys` with the keys that they read from it.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tigon.data.formats.columns import Columns, ColumnSettings, RowFormat, detect_format, split_names
from tigon.data.formats.metadata import QUESTION_WORDS, is_metadata, is_number, names_media, words_of
from tigon.data.formats.turns import IMAGE_MARKER, VIDEO_MARKER, Chat
from tigon.data.formats.values import Row, is_given, keys_of, unpacked, wrong
from tigon.data.media.files import IMAGES
from tigon.data.media.options import split_options
from tigon.errors import TigonError

_VIDEO_SUFFIXES = "mp4|m4v|mov|avi|mkv|webm|mpe?g|wmv|flv"
_MEDIA_SUFFIXES = f"jpe?g|jfif|png|gif|webp|bmp|tiff?|hei[cf]|avif|{_VIDEO_SUFFIXES}|mp3|wav|flac|ogg|m4a"
_MEDIA_FILE = re.compile(rf"\.(?:{_MEDIA_SUFFIXES})(?:\?[^\s]*)?$", re.IGNORECASE)
_VIDEO_FILE = re.compile(rf"\.(?:{_VIDEO_SUFFIXES})$", re.IGNORECASE)
_LONGEST_PATH = 4096
_SHORTEST_QUOTATION = 20  # Shorter text can occur in a turn by chance.

_PROMPT_NAMES = ("instruction", "question", "query", "problem", "prompt")
_HALVES_OF_QUESTIONS = (*_PROMPT_NAMES, "choices", "options", "context", "passage")
_REFERENCE_ANSWERS = ("answer", "solution", "final_answer", "expected_answer")
_THOUGHT_WORDS = ("reasoning", "rationale", "explanation", "cot", "thought", "thinking")

_NO_AUDIO = "no model that Tigon trains can hear"
# Standard keys of ms-swift and LLaMA-Factory that only their other kinds of training can apply.
_UNSUPPORTED = {
    **dict.fromkeys(("audio", "audios", "rejected_audios", "ref_audios", "audio_codes"), _NO_AUDIO),
    "margin": "Tigon trains no reward model, and its preference losses take no margin from a row",
    "teacher_prompt": "Tigon does not distil from a teacher",
    **{
        f"{side}_{key}": "Tigon trains no embedding model or reranker"
        for side in ("positive", "negative")
        for key in ("messages", "images", "videos", "audios", "tools", "objects")
    },
}


class Accounting:
    """Accounts for one row. `metadata` collects the filled keys that were not read."""

    def __init__(self, settings: ColumnSettings | None = None, media_folders: Sequence[Path] = ()) -> None:
        self.settings = settings or ColumnSettings()
        self._folders = media_folders
        self._ignored = {name.lower() for name in self.settings.ignored}
        self._listed: dict[str, None] = {}
        self.is_registered = False  # A registered dataset has named all that it wants read.

    @property
    def metadata(self) -> tuple[str, ...]:
        return tuple(self._listed)

    def note(self, key: str) -> None:
        self._listed[key] = None

    def is_ignored(self, key: str) -> bool:
        return key.lower() in self._ignored

    def refuse(self, key: str, problem: str) -> None:
        """Refuses the row because of `key`, unless the user has chosen to ignore that key."""
        if not self.is_ignored(key):
            raise TigonError(f"{problem}. To train without it, set `ignore_columns: {key}`.")

    def check_keys(self, fields: Row, read: Collection[str], name: str, kind: str) -> None:
        """Accounts for the other keys of a nested object. Errors call it `name`, and the listing `kind`."""
        for key, value in fields.items():
            if key in read or not is_given(value):
                continue
            if key in _UNSUPPORTED:
                self.refuse(key, f"{name} has `{key}`, but {_UNSUPPORTED[key]}")
            elif self.holds_media(value):
                self.refuse(
                    key, f"`{key}` of {name} names media that is not read. Give it as `images` or `videos`"
                )
            elif not self.is_registered and (names_media(key) or not is_metadata(key, value, is_nested=True)):
                self.refuse(key, f"`{key}` of {name} is not read, and may be content. Move it into the text")
            self.note(f"{kind}.{key}")

    def holds_media(self, value: object) -> bool:
        """Whether the value is media, or names a media file that exists."""
        for reference in _media_references(value):
            if isinstance(reference, bytes) or reference.startswith("data:"):
                return True
            with suppress(TigonError):
                return bool(IMAGES.find(reference, self._folders, allow_urls=False))
        return False


class Cells:
    """A row with its format. It remembers which columns were taken, so that `finish` can judge the rest."""

    def __init__(
        self,
        row: object,
        row_format: RowFormat | None,
        accounting: Accounting | None,
        is_document: bool = False,
    ) -> None:
        if not isinstance(row, dict):
            raise wrong("a row", "a JSON object", row)
        self.given: Row = row
        self.accounting = accounting = accounting or Accounting()
        accounting.is_registered = row_format is not None
        self._is_document = is_document
        self.has_plain_question = False  # Whether the question was read from text, and not from messages.
        self._taken: set[str] = set()
        self._spellings: dict[str, str] = {}
        self.row = self._without_ignored(row, row_format)
        if row_format is None and not all(map(str.islower, self.row)):
            self.row = self._in_lower_case(self.row)
        self.format = row_format or detect_format(self.row, accounting.settings.columns, is_document)
        self.columns: Columns = self.format.columns
        if row_format is None and not self.row.keys().isdisjoint(_UNSUPPORTED):
            for key, reason in _UNSUPPORTED.items():
                if is_given(value := self.row.get(key)) and value != "[]":
                    accounting.refuse(self.spelling(key), f"the row has `{self.spelling(key)}`, but {reason}")

    def take(self, key: str | None) -> object:
        """The column's value, or None if the row has none that is filled."""
        if key is None or (value := self.row.get(key)) is None:
            return None
        self._taken.add(key)
        return value if is_given(value) else None

    def names(self, names: str | None) -> list[str]:
        """The columns of a role, which may have several."""
        return [] if names is None else [names] if names in self.row else split_names(names)

    def require(self, key: str) -> object:
        if key not in self.row:
            raise TigonError(f"the row has no `{key}`; its keys are {keys_of(self.given)}.")
        return self.take(key)

    def spelling(self, key: str) -> str:
        return self._spellings.get(key, key)

    def how_to_map(self, role: str, names: str) -> str:
        if self.accounting.is_registered:
            return f'put "{role}": "{names}" in its `columns` in dataset_info.json'
        return f'set `columns: {{{role}: "{names}"}}`'

    def finish(self, chats: Sequence[Chat], has_reward: bool = False) -> None:
        """Accounts for the columns that no reader took. `chats` is what was read."""
        if len(self._taken) == len(self.row):
            return
        for key, value in self.row.items():
            if key in self._taken or not is_given(value):
                continue
            name = self.spelling(key)
            if self._is_unread_media(name, value, chats):
                is_video = "video" in key or any(
                    _VIDEO_FILE.search(str(r)[-8:]) for r in _media_references(value)
                )
                remedy = self._how_to_add("videos" if is_video else "images", name)
                self.accounting.refuse(name, f"`{name}` names media that is not read. To show it, {remedy}")
            elif self._is_unread_content(name, value, chats, has_reward):
                self.accounting.refuse(
                    name, f"`{name}` is not read, and may be content. {self._advice(name)}"
                )
            if not has_reward:
                self.accounting.note(name)

    def _is_unread_media(self, name: str, value: object, chats: Sequence[Chat]) -> bool:
        references = list(_media_references(value))
        if not references and not names_media(name):
            return False
        shown = list(_shown_files(chats))
        if _are_shown(value, shown):
            return False
        if self.accounting.holds_media(value):
            return True
        # A file that is missing or remote is still the row's media, unless the row shows other media.
        if shown or self.accounting.is_registered or "avatar" in words_of(name):
            return False
        if names_media(name):
            return bool(references) or not is_number(value)
        return not self._is_document and any(" " not in str(each) for each in references)

    def _is_unread_content(self, name: str, value: object, chats: Sequence[Chat], has_reward: bool) -> bool:
        if self.accounting.is_registered or value == "[]":
            return False
        if has_reward:
            # Other columns are for the reward, but it cannot make up for half a question.
            is_complete = not self.has_plain_question or self._is_mapped("prompt")
            if is_complete or name.lower() not in _HALVES_OF_QUESTIONS:
                return False
        elif self._is_metadata(name, value, chats):
            return False
        return not _is_repeated(name, value, chats)

    def _is_metadata(self, name: str, value: object, chats: Sequence[Chat]) -> bool:
        key = name.lower()
        if names_media(name) and not is_number(value):
            # Beside media that is stored in the row, a path or a URL only says where it came from.
            files = list(_shown_files(chats))
            return any(isinstance(file, bytes) for file in files) or _are_shown(value, files)
        if key in ("title", "name"):
            return self._is_document or not self.has_plain_question
        if key in _REFERENCE_ANSWERS:  # A file may also serve stage grpo, whose reward reads these.
            return not self._is_document and self._has_plain_reply()
        if key in ("source", "src") and self.columns.response in ("target", "targets"):
            return False
        return is_metadata(name, value)

    def _is_mapped(self, role: str) -> bool:
        return role in self.accounting.settings.columns

    def _has_plain_reply(self) -> bool:
        """Whether it is beyond doubt which column holds the reply."""
        response = self.columns.response
        return (
            response not in self._taken
            or self._is_mapped("response")
            or (self.columns.prompt, response) in (("instruction", "output"), ("query", "response"))
        )

    def _how_to_add(self, role: str, name: str) -> str:
        present = map(self.spelling, self.names(getattr(self.columns, role)))
        return self.how_to_map(role, ",".join([*present, name]))

    def _advice(self, name: str) -> str:
        if self._is_document:
            return f"To add it to the text, {self._how_to_add('prompt', name)}"
        if words_of(name)[-1] in ("answer", "solution", "output", "response", "completion", "target"):
            return f"To train on it as the reply, {self.how_to_map('response', name)}"
        if self.columns.response in self._taken and not set(_THOUGHT_WORDS).isdisjoint(words_of(name)):
            names = f"{name},{self.spelling(self.columns.response or '')}"
            return f"To put it before the reply, {self.how_to_map('response', names)}"
        if not self.has_plain_question:
            return f"Move it into a message or, if it is the system prompt, {self.how_to_map('system', name)}"
        return f"To add it to the question, {self._how_to_add('prompt', name)}"

    def _without_ignored(self, row: Row, row_format: RowFormat | None) -> Row:
        accounting = self.accounting
        if not accounting.settings.ignored:
            return row
        # A column that is mapped by name is read, even if another file of the run needs it ignored.
        mapping = vars(row_format.columns) if row_format else accounting.settings.columns
        mapped = {name.lower() for names in mapping.values() if names for name in split_names(names)}
        kept = {}
        for key, value in row.items():
            if not accounting.is_ignored(key) or key.lower() in mapped:
                kept[key] = value
            elif is_given(value):
                accounting.note(key)
        return kept

    def _in_lower_case(self, row: Row) -> Row:
        """Spreadsheets tend to capitalise their headers. Of two such spellings, the filled one counts."""
        lowered = {key: value for key, value in row.items() if key == key.lower()}
        for key, value in row.items():
            if (lower := key.lower()) == key:
                continue
            if is_given(lowered.get(lower)):
                lowered[key] = value
            else:
                lowered[lower], self._spellings[lower] = value, key
        return lowered


def _media_references(value: object) -> Iterator[str | bytes]:
    """The parts of a value that look like media: bytes, data URLs, and names with a media file's suffix."""
    if isinstance(value, bytes):
        yield value
    elif isinstance(value, str):
        if value.startswith(("data:image", "data:video", "data:audio")):
            yield value
        elif len(value) < _LONGEST_PATH and value.startswith(("['", '["')):
            with suppress(TigonError):
                yield from _media_references(unpacked(value, "a cell"))
        elif len(value) < _LONGEST_PATH and "\n" not in value and _MEDIA_FILE.search(value):
            yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _media_references(item)
    elif isinstance(value, dict):
        yield from _media_references([value.get(key) for key in ("bytes", "path", "url", "image", "video")])


def _shown_files(chats: Sequence[Chat]) -> Iterator[str | bytes]:
    for chat in chats:
        for item in (*chat.images, *chat.videos):
            source: Any = split_options(item)[0]
            yield from source if isinstance(source, tuple) else [source]


def _are_shown(value: object, shown: Sequence[str | bytes]) -> bool:
    """Whether a value only names again the files that the row shows, in full or by their last component."""
    endings = [_with_slashes(file) for file in shown if isinstance(file, str)]
    references = list(_media_references(value))
    return bool(references) and all(
        each in shown
        or (isinstance(each, str) and any(file.endswith(_with_slashes(each)) for file in endings))
        for each in references
    )


def _with_slashes(path: str) -> str:
    return "/" + path.replace("\\", "/")


def _unmarked(text: str) -> str:
    return text.replace(IMAGE_MARKER, "").replace(VIDEO_MARKER, "").strip()


def _is_repeated(name: str, value: object, chats: Sequence[Chat]) -> bool:
    """Whether all of a column's text is in the turns already, as a `prompt` beside `messages` often is."""
    is_asked = words_of(name)[-1] in QUESTION_WORDS or name.lower() in _PROMPT_NAMES
    turns = [turn for chat in chats for turn in chat.turns if not (is_asked and turn.role == "assistant")]
    texts = [text for turn in turns for text in (turn.text, turn.reasoning) if text]
    if name.lower() == "text" and isinstance(value, str) and len(texts) > 1 and _is_rendering(value, texts):
        return True
    if _repeats(value, texts, is_asked):
        return True
    with suppress(TigonError):
        return _repeats(unpacked(value, name), texts)
    return False


def _repeats(value: object, texts: Sequence[str], may_be_short: bool = False) -> bool:
    if isinstance(value, dict):
        return all(
            _repeats(item, texts, True) for key, item in value.items() if key not in ("role", "from", "type")
        )
    if isinstance(value, list | tuple):
        return all(_repeats(item, texts, True) for item in value)
    if not is_given(value):
        return True
    text = _unmarked(str(value))
    if may_be_short or len(text) >= _SHORTEST_QUOTATION:
        return any(text in turn for turn in texts)
    return any(text == _unmarked(turn) for turn in texts)


def _is_rendering(value: str, texts: Sequence[str]) -> bool:
    """Whether a value is the whole row written out in some template, as Alpaca's `text` is."""
    return all(line.strip() in value for text in texts for line in text.splitlines())
