"""Divides the reading and tokenising of rows among a job's ranks.

Packing and balancing need every row's length, so no rank can know its samples before they are tokenised.
Instead, each rank tokenises an equal share of the rows, and the ranks exchange the token ids. All then plan
the same steps as one process would, and each decodes only the media of its own samples.
"""

import os
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64, xxh3_64_intdigest

from tigon.data.examples import Example, ExampleGroup
from tigon.data.fingerprint import media_files
from tigon.data.mixture import EncodedRow, LazyRow
from tigon.data.readers.sources import Source
from tigon.data.stats import read_all
from tigon.errors import SharedError
from tigon.runtime.host_group import SINGLE_PROCESS, HostGroup


class ReadRow(NamedTuple):
    """A row that is tokenised, and small enough to hold and to send."""

    encoded: EncodedRow  # Media that the row itself stores are emptied.
    first_media: list[int]  # For each item, a hash of its first image's or video's path or bytes.


@dataclass(frozen=True)
class SharedReading:
    """Reads rows together with the other `readers`. All ranks must make the same calls, from one thread."""

    host_group: HostGroup = SINGLE_PROCESS
    readers: Sequence[int] = (0,)  # These ranks, this one included, read the same files.

    @staticmethod
    def of(sources: Sequence[Source], cache: Path | None, host_group: HostGroup) -> "SharedReading":
        """Groups the ranks by their files, since a row's media are sent as paths that must hold for all."""
        views = host_group.run_on_all(
            lambda: [Path.cwd(), cache and _version_of(cache), *map(_view_of, sources)]
        )
        if all(views.count(view) == 1 for view in views):
            return SharedReading()
        own = views[host_group.rank]
        return SharedReading(host_group, [rank for rank, view in enumerate(views) if view == own])

    def read(self, rows: Sequence[LazyRow], workers: int) -> list[ReadRow]:
        """Returns all the rows, of which this rank reads its share on `workers` threads."""
        return self._exchange(lambda: self._read_share(rows, workers))

    def read_ahead(
        self, row_lists: Iterable[Sequence[LazyRow]], workers: int
    ) -> Iterator[tuple[Sequence[LazyRow], list[ReadRow]]]:
        """Yields each list with what `read` gives for it, while its share of the next is being read."""
        waiting = iter(row_lists)

        def read_next() -> tuple[Sequence[LazyRow], list[ReadRow]]:
            rows = next(waiting, ())
            return rows, self._read_share(rows, workers)

        with ThreadPoolExecutor(1, thread_name_prefix="tigon-window") as thread:
            upcoming = thread.submit(read_next)
            while read := self._exchange(lambda: upcoming.result()[1]):  # noqa: B023
                rows, upcoming = upcoming.result()[0], thread.submit(read_next)
                yield rows, read

    def _read_share(self, rows: Sequence[LazyRow], workers: int) -> list[ReadRow]:
        share = rows[self.readers.index(self.host_group.rank) :: len(self.readers)]
        return list(map(_lightened, read_all(share, workers)))

    def _exchange(self, own_share: Callable[[], list[ReadRow]]) -> list[ReadRow]:
        gathered = self.host_group.run_on_all(own_share)
        shares, count = [gathered[rank] for rank in self.readers], len(self.readers)
        read = [shares[index % count][index // count] for index in range(sum(map(len, shares)))]
        if count < self.host_group.size:  # With other rows, ranks would soon stop making the same calls.
            require_same_rows(self.host_group.gather(_checksum(read)))
        return read


def require_same_rows(checksums: Sequence[object]) -> None:
    """Refuses to go on unless all ranks have the same checksum of their rows."""
    if others := [rank for rank, checksum in enumerate(checksums) if checksum != checksums[0]]:
        raise SharedError(
            f"Rank {others[0]} has read other rows than rank 0. Every node needs the same data and media."
        )


def holds_media(item: ExampleGroup) -> bool:
    """Returns whether an item has media that its row stores, rather than names by their paths."""
    return any(isinstance(file, bytes) for example in item for file in media_files(example))


def _lightened(encoded: EncodedRow) -> ReadRow:
    def emptied(example: Example) -> Example:
        return replace(example, images=(b"",) * len(example.images), videos=(b"",) * len(example.videos))

    firsts = (next((file for each in item for file in media_files(each)), b"") for item in encoded.items)
    items = [tuple(map(emptied, item)) if holds_media(item) else item for item in encoded.items]
    return ReadRow(encoded._replace(items=items), [xxh3_64_intdigest(bytes(file)) for file in firsts])


def _checksum(rows: Iterable[ReadRow]) -> int:
    digest = xxh3_64()
    for row in rows:
        digest.update(b"\n".join([b"", *(each.ids.tobytes() for item in row.encoded.items for each in item)]))
    return digest.intdigest()


def _view_of(source: Source) -> object:
    """Returns a value that two ranks share only if the source gives them the same rows and media paths."""
    if source.files:
        return list(map(_version_of, source.files)), [folder.resolve() for folder in source.media_folders]
    # Each node has its own copy of a hub dataset, and each process its own of one in memory.
    return socket.gethostname(), None if source.hub else os.getpid()


def _version_of(path: Path) -> tuple[Path, int, int]:
    status = path.stat()
    return path.resolve(), status.st_size, status.st_mtime_ns
