"""Builds a chat from a row's columns: its question, its replies, its media, its tools and its options."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from tigon.data.formats.accounting import Cells
from tigon.data.formats.attachments import read_list
from tigon.data.formats.boxes import has_markers, with_objects
from tigon.data.formats.messages import Message, MessageReader, check_markers, plain_message, with_listed
from tigon.data.formats.tools import read_tools, to_json
from tigon.data.formats.turns import IMAGE_MARKER, VIDEO_MARKER, Chat, Tool
from tigon.data.formats.values import Row, as_list, as_object, as_written, is_given, keys_of, wrong
from tigon.data.media.options import NO_OPTIONS, OPTION_KEYS, Kind, MediaOptions, read_options
from tigon.errors import TigonError

_ORDER = re.compile(r"s?(?:(?:u|t+)a)+")  # Each letter is the first one of a role.
_LLAVA_MARKER = re.compile(f"\n?({IMAGE_MARKER}|{VIDEO_MARKER})\n?")
_OPTION_COLUMNS = ("chat_template_kwargs", "mm_processor_kwargs")
_THINKING_KEYS = ("enable_thinking", "preserve_thinking")


class ChatReader:
    """Reads one chat from a row.

    With `is_rejected` it reads the rejected side of a pair, where ms-swift's `rejected_*` columns take over.
    """

    def __init__(self, cells: Cells, *, is_rejected: bool = False, is_document: bool = False) -> None:
        self._cells, self._columns, self._is_rejected = cells, cells.columns, is_rejected
        self._tools: tuple[Tool, ...] | None = None
        if key := self._column("tools", self._columns.tools):
            self._tools = read_tools(cells.take(key), f"`{key}`")
        self._messages = MessageReader(cells.format.tags, self._tools or (), cells.accounting, is_document)

    def prompt(self) -> list[Message]:
        """Returns all of the row's messages, or its history and question."""
        cells, columns = self._cells, self._columns
        if columns.messages:
            return self._messages.read(cells.require(columns.messages) or [], f"`{columns.messages}`")
        if columns.prompt is None:
            advice = "Plain text needs `stage: pt`." * ("text" in cells.row)
            raise TigonError(
                f"the row has no `messages`, `conversations`, `instruction` or `query`; its keys are "
                f"{keys_of(cells.given)}. "
                + (advice or "Name the columns, as in `columns: {prompt: NAME, response: NAME}`.")
            )
        value = self._messages.unpack(cells.row.get(columns.prompt), f"`{columns.prompt}`")
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            cells.take(columns.prompt)
            return self._messages.read(value, f"`{columns.prompt}`")
        cells.has_plain_question = True
        return [*self._history(), plain_message("user", self.question())]

    def question(self) -> str:
        for key in self._cells.names(self._columns.prompt):
            self._cells.require(key)
        return self._text(self._columns.prompt, self._columns.query)

    def messages_in(self, key: str) -> list[Message]:
        return self._messages.read(self._cells.require(key), f"`{key}`")

    def reply(self, key: str, may_be_chat: bool = False) -> list[Message]:
        """Reads a column that holds text, a message or a list of messages."""
        cells, name = self._cells, f"`{key}`"
        if len(keys := cells.names(key)) > 1:
            return [plain_message("assistant", self._text(*keys))]
        given = cells.require(key)
        value = self._messages.unpack(given, name)
        if isinstance(value, list) and not any(isinstance(item, dict) for item in value):
            if any(item != value[0] for item in value):
                raise TigonError(f"{name} lists {len(value)} different replies. Keep one in each row.")
            value = value[0]
        if isinstance(value, dict | list):
            messages = self._messages.read(value if isinstance(value, list) else [value], name)
            # Text that spells a whole dialogue is what a model that writes dialogues should reply.
            if may_be_chat or not isinstance(given, str) or messages[0].turn.role == "assistant":
                return messages
            value = given
        return [plain_message("assistant", "" if value is None else as_written(value, name))]

    def ending_on(self, key: str, may_be_chat: bool = True) -> list[Message]:
        """The prompt and the reply in a column. TRL's rows may hold the whole chat there."""
        reply = self.reply(key, may_be_chat)
        return reply if reply and reply[0].turn.role != "assistant" else self.prompt() + reply

    def chat(self, messages: Sequence[Message], has_reward: bool = False) -> Chat:
        cells = self._cells
        if cells.format.is_llava:
            messages = [_without_newlines_at_markers(message) for message in messages]
        messages = self._with_media(self._with_system(messages))
        if any(message.answers for message in messages):
            messages = _with_results_in_order(messages)
        if any(message.turn.role == "assistant" for message in messages):
            while messages[-1].turn.role == "tool":
                # No reply follows them, so they could not change any loss.
                cells.accounting.note("tool results after the last reply")
                messages.pop()
        turns = tuple(message.turn for message in messages)
        if not _ORDER.fullmatch("".join(turn.role[0] for turn in turns)):
            roles = ", ".join(turn.role for turn in turns[:40]) or "none"
            raise TigonError(
                "after an optional system turn, the user (or tools) and the assistant must alternate and the "
                f"assistant must speak last, but the turns are: {roles}."
            )
        if not any(is_given(turn.text) for turn in turns if turn.role != "assistant"):
            raise TigonError("the question is empty. Fill it in, or remove the row.")
        chat = self._with_options(Chat(turns, tools=self._tools), messages)
        # Detection datasets have an `objects` column of their own, to which no text refers.
        key = self._column("objects", "objects")
        if (
            key in cells.row
            and any(has_markers(turn.text) for turn in turns)
            and (objects := cells.take(key))
        ):
            chat = with_objects(chat, objects, cells.accounting, has_reward)
        return chat

    def document(self, message: Message) -> Chat:
        """A chat of one turn, which shows the document's media."""
        messages = self._with_media([message])
        return self._with_options(Chat((messages[0].turn,)), messages)

    def _column(self, role: str, usual: str | None) -> str | None:
        other = f"rejected_{role}"
        return other if self._is_rejected and is_given(self._cells.row.get(other)) else usual

    def _text(self, *roles: str | None) -> str:
        """The filled columns of the roles, each on a line of its own."""
        cells = self._cells
        keys = [key for names in roles for key in cells.names(names)]
        return "\n".join(
            [_lines(value, f"`{key}`") for key in keys if (value := cells.take(key)) is not None]
        )

    def _history(self) -> list[Message]:
        if (history := self._cells.take(self._columns.history)) is None:
            return []
        name, expected = f"`{self._columns.history}`", "a list of [user, assistant] pairs"
        pairs = as_list(history, name, expected)
        if pairs and all(isinstance(item, dict) for item in pairs):
            return self._messages.read(pairs, name)
        messages = []
        for pair in pairs:
            if not isinstance(pair, list | tuple) or len(pair) != 2:
                raise wrong(name, expected, history)
            messages.append(plain_message("user", as_written(pair[0], f"a question in {name}")))
            messages.append(plain_message("assistant", as_written(pair[1], f"an answer in {name}")))
        return messages

    def _with_system(self, messages: Sequence[Message]) -> list[Message]:
        """A system message wins, and leaves the column unread."""
        has_own = bool(messages) and messages[0].turn.role == "system"
        if not self._columns.system or (has_own and is_given(messages[0].turn.text)):
            return list(messages)
        system = self._text(self._columns.system)
        return (
            [plain_message("system", system), *messages[has_own:]] if system and messages else list(messages)
        )

    def _with_media(self, messages: list[Message]) -> list[Message]:
        cells = self._cells
        for key in cells.names(self._columns.audios):
            if cells.take(key) not in (None, "[]"):
                cells.accounting.refuse(key, f"the row has `{key}`, but no model that Tigon trains can hear")
                cells.accounting.note(key)
        # Videos come second, so that without markers they stand first, as in ms-swift.
        kinds: tuple[tuple[Kind, str | None], ...] = (
            ("image", self._columns.images),
            ("video", self._columns.videos),
        )
        for kind, usual in kinds:
            listed = [
                attachment
                for key in cells.names(self._column(f"{kind}s", usual))
                if (value := cells.take(key)) is not None
                for attachment in read_list(value, kind, f"`{key}`", cells.accounting)
            ]
            if listed:
                messages = with_listed(messages, kind, listed)
        return messages

    def _with_options(self, chat: Chat, messages: Sequence[Message]) -> Chat:
        """Adds the messages' media, and applies the options that the row sets for all of it."""
        settings = self._row_settings()
        if settings:
            enable, preserve = (_flag(settings, key) for key in _THINKING_KEYS)
            chat = replace(chat, enable_thinking=enable, preserve_thinking=preserve)
        images = [image for message in messages for image in message.images]
        videos = [video for message in messages for video in message.videos]
        # Without any media the markers may be text, such as HTML. The template knows if the model can see.
        if all(each.source is None for each in images + videos):
            return chat
        for kind, attachments in (("image", images), ("video", videos)):
            check_markers(kind, sum(each.source is not None for each in attachments), len(attachments))
        options = self._media_options(settings, "video" if videos else "image")
        return replace(
            chat,
            images=tuple(image.resolved("image", options) for image in images),
            videos=tuple(video.resolved("video", options) for video in videos),
        )

    def _row_settings(self) -> Row:
        cells, settings = self._cells, {}
        for column in _OPTION_COLUMNS:
            if (value := cells.take(column)) is None:
                continue
            for key, setting in as_object(value, f"`{column}`").items():
                if key in _THINKING_KEYS or key in OPTION_KEYS["video"]:
                    settings[key] = setting
                elif is_given(setting):
                    cells.accounting.refuse(
                        key,
                        f"`{key}` of `{column}` is not supported; a row can set {', '.join(_THINKING_KEYS)} "
                        "and the options of its media",
                    )
                    cells.accounting.note(f"{column}.{key}")
        return settings

    def _media_options(self, settings: Row, kind: Kind) -> MediaOptions:
        cells = self._cells
        keys = () if cells.accounting.is_registered else cells.row.keys() & OPTION_KEYS[kind]
        own = {key: cells.take(key) for key in keys}
        if own.get("fps") is not None:
            cells.accounting.refuse(
                "fps",
                "the column `fps` could be the video's own rate or the rate to sample at. To sample at it, "
                "move it into `chat_template_kwargs`",
            )
        if not own and not settings:
            return NO_OPTIONS
        return read_options(settings, kind, "`chat_template_kwargs`", read_options(own, kind, "the row"))


def _flag(settings: Row, key: str) -> bool | None:
    if not isinstance(value := settings.get(key), bool | None):
        raise wrong(f"`{key}` of `chat_template_kwargs`", "true or false", value)
    return value


def _lines(value: object, name: str) -> str:
    """A column as text. Each item of a list, such as of choices, takes a line, after any label."""
    if isinstance(value, dict):
        labels, texts = value.get("label"), value.get("text")
        if (
            len(value) == 2
            and isinstance(labels, list)
            and isinstance(texts, list)
            and len(labels) == len(texts)
        ):
            value = dict(zip(labels, texts, strict=True))
        return "\n".join(f"{key}: {_line(item, name)}" for key, item in value.items() if item is not None)
    if isinstance(value, list):
        return "\n".join(_line(item, name) for item in value)
    return as_written(value, name)


def _line(value: object, name: str) -> str:
    return to_json(value, name) if isinstance(value, dict | list) else as_written(value, name)


def _without_newlines_at_markers(message: Message) -> Message:
    if not message.turn.shows_media:
        return message
    return replace(message, turn=replace(message.turn, text=_LLAVA_MARKER.sub(r"\1", message.turn.text)))


def _with_results_in_order(messages: Sequence[Message]) -> list[Message]:
    """Templates write no ids, so only its position says which call a result answers."""
    ordered: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message.turn.role == "tool"):
        run = list(group)
        ids = [call.id for call in ordered[-1].turn.calls] if are_results and ordered else []
        if all(message.answers and message.answers in ids for message in run):
            run.sort(key=lambda message: ids.index(message.answers))
        ordered += run
    return ordered
