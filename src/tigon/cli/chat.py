"""The terminal side of `tigon generate`: printing a reply as it is decoded, and holding a conversation."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from tigon.data.formats.turns import IMAGE_MARKER, VIDEO_MARKER
from tigon.errors import TigonError
from tigon.runtime.files import expand_home
from tigon.runtime.terminal import printable

_HELP = "/image FILE and /video FILE attach a file to the next message, /clear starts anew, and /exit ends."


@dataclass(frozen=True)
class Conversation:
    """The turns so far, and the media of those turns and of the next one."""

    messages: tuple[dict[str, str], ...] = ()
    images: tuple[Path, ...] = ()
    videos: tuple[Path, ...] = ()

    def asking(self, text: str) -> "Conversation":
        """Adds a question. New images and videos that its text has no marker for are placed before it."""
        asked = "".join(message["content"] for message in self.messages if message["role"] == "user") + text
        for marker, files in ((VIDEO_MARKER, self.videos), (IMAGE_MARKER, self.images)):
            text = marker * (len(files) - asked.count(marker)) + text
        return self._with("user", text)

    def answered(self, text: str) -> "Conversation":
        return self._with("assistant", text)

    def as_row(self) -> dict[str, object]:
        """Returns the conversation as a row of a dataset."""
        images, videos = (list(map(str, files)) for files in (self.images, self.videos))
        return {"messages": list(self.messages), "images": images, "videos": videos}

    def _with(self, role: str, text: str) -> "Conversation":
        return replace(self, messages=(*self.messages, {"role": role, "content": text}))


class StreamedReply:
    """Prints one reply to standard output, each character as soon as its last byte is decoded."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._shown = tokenizer, 0
        self._stream: DecodeStream | None = DecodeStream(skip_special_tokens=True)

    def add(self, token: int) -> None:
        try:
            piece = self._stream.step(self._tokenizer, token) if self._stream else None
        except Exception:  # The library raises a plain one if invalid bytes change the text before them.
            piece = self._stream = None
        self._show(piece or "")

    def finish(self, text: str) -> None:
        """Takes the whole reply, and prints what remains of it."""
        self._show(text[self._shown :] + "\n")

    def _show(self, piece: str) -> None:
        self._shown += len(piece)
        print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)


def converse(
    reply_to: Callable[[Conversation], str],
    first: str | None,
    images: Sequence[Path],
    videos: Sequence[Path],
    say: Callable[[str], None],
) -> None:
    """Answers each line of standard input, after `first`, until the input ends.

    On a terminal, a turn that fails or is interrupted is dropped. From a pipe, it ends the command.
    """
    if is_interactive := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` line editing and a history)
        say(_HELP)
    settled, current = Conversation(), Conversation((), tuple(images), tuple(videos))
    while True:
        try:
            line, first = first or input("> " if is_interactive else ""), None
        except EOFError:
            return
        try:
            match line.split(maxsplit=1):
                case []:
                    pass
                case ["/exit"]:
                    return
                case ["/clear"]:
                    settled = current = Conversation()
                case ["/image", file]:
                    current = replace(current, images=(*current.images, _existing(file)))
                case ["/video", file]:
                    current = replace(current, videos=(*current.videos, _existing(file)))
                case ["/image" | "/video" | "/help"]:
                    say(_HELP)
                case _:
                    # If this fails, the turn's media go too, since they may be the cause.
                    asked, current = current.asking(line), settled
                    if reply := reply_to(asked):
                        settled = current = asked.answered(reply)
        except (TigonError, KeyboardInterrupt) as error:
            if not is_interactive:
                raise
            say(f"error: {printable(str(error))}" if isinstance(error, TigonError) else "\nInterrupted.")


def _existing(name: str) -> Path:
    # A terminal puts quotes around a file that is dropped onto it.
    if not (path := expand_home(name.strip().strip("'\""))).exists():
        raise TigonError(f"There is no file {path}.")
    return path
