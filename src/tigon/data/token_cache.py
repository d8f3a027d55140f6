"""`tokenized_path`: tokenised rows in Arrow files, Tigon's own or LLaMA-Factory's.

`SPLIT/state.json` lists a split's files. Tigon's caches also have `tigon.json`, with their format's version
and a record of what they were made from.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tigon.data.examples import Example, ExampleGroup, RowEncoder, compact
from tigon.data.form import DataForm
from tigon.data.media.encoder import ImageSource, VideoSource
from tigon.data.media.options import MediaOptions, WithOptions
from tigon.data.mixture import EncodedRow, try_encode
from tigon.errors import TigonError
from tigon.models.batch import IGNORED_LABEL
from tigon.runtime.files import CACHE_DESCRIPTION, Origin, read_cache_description, read_json_object
from tigon.runtime.publishing import new_folder

FORMAT_VERSION = 1
# The file format names each form after the stage that first read it. Prompts are never cached.
_STORED_FORMS = {DataForm.CHAT: "sft", DataForm.PAIR: "dpo", DataForm.DOCUMENT: "pt"}
_DATA_FILE = "data-00000-of-00001.arrow"
_ROWS_PER_BATCH = 256
_IMAGE = [("path", pa.string()), ("bytes", pa.large_binary())]
_OPTIONS = ("options", pa.string())  # Those that the row set for this image or video, as JSON.
_COLUMNS = {
    "input_ids": pa.list_(pa.int32()),
    "labels": pa.list_(pa.int32()),
    "loss_weights": pa.list_(pa.float32()),
    "images": pa.list_(pa.struct([*_IMAGE, _OPTIONS])),
    "videos": pa.list_(pa.struct([*_IMAGE, _OPTIONS, ("frames", pa.list_(pa.struct(_IMAGE)))])),
}


def write_cache(
    folder: Path,
    splits: Mapping[str, Iterable[EncodedRow]],
    encoder: RowEncoder,
    made_from: Mapping[str, object],
) -> None:
    """Writes a token cache. The folder appears only once it is whole."""
    try:
        with new_folder(folder, "cache", "tokenized_path") as staging:
            for name, encoded_rows in splits.items():
                _write_split(
                    staging / name, (item for encoded in encoded_rows for item in encoded.items), encoder
                )
            (staging / CACHE_DESCRIPTION).write_text(
                json.dumps(_description(encoder) | {"made_from": made_from}, indent=2)
            )
    except OSError as error:
        raise TigonError(f"tokenized_path: cannot write {folder} ({error.strerror or error}).") from error


def open_cache(folder: Path, encoder: RowEncoder, media_folders: Iterable[Path]) -> dict[str, "CachedRows"]:
    """Opens the splits of a token cache, and refuses one for another stage or tokenizer."""
    if (stored := read_cache_description(folder)) is not None:
        if stored.get("format") != FORMAT_VERSION:
            raise TigonError(
                f"tokenized_path: {folder} has format {stored.get('format')}. Upgrade Tigon to read it."
            )
        for key, value in _description(encoder).items():
            if stored.get(key) != value:
                raise TigonError(f"tokenized_path: {folder} was made for another {key}. Choose a new folder.")
    # A dataset that was saved without splits is all for training.
    places = {"train": folder} | {
        path.parent.name: path.parent for path in sorted(folder.glob("*/state.json"))
    }
    media_folders = tuple(media_folders)
    return {name: CachedRows(place, encoder, media_folders) for name, place in places.items()}


class CachedRows:
    """One split of a token cache, mapped from disk."""

    def __init__(self, folder: Path, encoder: RowEncoder, media_folders: tuple[Path, ...]) -> None:
        self._folder, self._encoder, self._media_folders = folder, encoder, media_folders
        try:
            listed: Any = read_json_object(folder / "state.json")["_data_files"]
            files = [pa.memory_map(str(folder / Path(entry["filename"]).name)) for entry in listed]
            self._table = pa.concat_tables([pa.ipc.open_stream(file).read_all() for file in files])
        except (TigonError, OSError, KeyError, TypeError, pa.ArrowException) as error:
            raise TigonError(
                f"tokenized_path: {folder} is no readable cache ({error}). Choose a new folder."
            ) from error
        if (needed := f"{_prefixes(encoder)[0]}input_ids") not in self._table.column_names:
            raise TigonError(f"tokenized_path: {folder} has no {needed}, so it is for another stage.")

    def __len__(self) -> int:
        return int(self._table.num_rows)

    def read(self, index: int) -> EncodedRow:
        return try_encode(str(self._folder), Origin(self._folder, index + 1), lambda: [self._item(index)])

    def sizes(self) -> NDArray[np.int64]:
        """Gives all rows the same size, since they were cut to `cutoff_len`."""
        return np.ones(len(self), np.int64)

    def _item(self, index: int) -> ExampleGroup:
        (row,) = self._table.slice(index, 1).to_pylist()
        item = tuple(
            example for prefix in _prefixes(self._encoder) for example in self._examples(row, prefix)
        )
        if not item or (self._encoder.form is DataForm.PAIR and len(item) != 2):
            raise TigonError("the cached row has no labels.")
        return item

    def _examples(self, row: dict[str, Any], prefix: str) -> Iterator[Example]:
        ids = np.array(row[f"{prefix}input_ids"], np.int32)
        if not 0 <= ids.min(initial=0) <= ids.max(initial=0) < self._encoder.vocabulary_size:
            raise TigonError("the cached ids lie outside the model's vocabulary. Make the cache again.")
        labels = np.array(row.get(f"{prefix}labels") or ids)
        weights = np.array(row.get(f"{prefix}loss_weights") or labels != IGNORED_LABEL, np.float32)
        images, videos = (iter(row.get(prefix + kind, row.get(kind)) or ()) for kind in ("images", "videos"))
        for start, end in _samples_within(row, len(ids)):
            media = self._media(ids[start:end], images, videos)
            if weights[start + 1 : end].any():
                yield self._encoder.annotated(Example(ids[start:end], compact(weights[start:end]), *media))

    def _media(
        self, ids: Any, images: Iterator[Any], videos: Iterator[Any]
    ) -> tuple[tuple[ImageSource, ...], tuple[VideoSource, ...], tuple[int, ...]]:
        """Takes as many images and videos as the ids have places for, and checks their token counts."""
        media, tokens = self._encoder.media, self._encoder.media_tokens
        if not media or not tokens:
            return (), (), ()
        edges = np.flatnonzero(
            np.diff((ids == tokens.image) | (ids == tokens.video), prepend=False, append=False)
        )
        found = [(ids[start], end - start) for start, end in edges.reshape(-1, 2).tolist()]
        own_images, own_videos = [], []
        sizes: list[int] = []
        while len(sizes) < len(found):
            is_image = found[len(sizes)][0] == tokens.image
            if (stored := next(images if is_image else videos, None)) is None:
                raise TigonError("the cached ids have places for more media than the row lists.")
            if is_image:
                own_images.append(media.find_image(_unstored(stored), self._media_folders))
                sizes.append(media.measure_image(own_images[-1]).tokens)
            else:
                own_videos.append(media.find_video(_unstored(stored), self._media_folders))
                count, times = media.measure_video(own_videos[-1])
                sizes += [count] * len(times)
        if sizes != [size for _, size in found]:
            raise TigonError(
                "the cached ids do not fit its media: they were cut, or made under other media limits."
            )
        return tuple(own_images), tuple(own_videos), tuple(sizes)


def _samples_within(row: Mapping[str, Any], length: int) -> list[tuple[int, int]]:
    """Finds the samples in one of LLaMA-Factory's packed rows, which restart their positions or number their
    samples in the mask.
    """
    starts = {0, length}
    if positions := row.get("position_ids"):
        starts.update(np.flatnonzero(np.equal(positions, 0)).tolist())
    if mask := row.get("attention_mask"):
        starts.update((np.flatnonzero(np.diff(mask)) + 1).tolist())
    return [(start, end) for start, end in pairwise(sorted(starts)) if end - start > 1]


def _prefixes(encoder: RowEncoder) -> tuple[str, ...]:
    return ("chosen_", "rejected_") if encoder.form is DataForm.PAIR else ("",)


def _description(encoder: RowEncoder) -> dict[str, object]:
    vocabulary = json.dumps(sorted(encoder.tokenizer.get_vocab().items())).encode()
    return {
        "format": FORMAT_VERSION,
        "stage": _STORED_FORMS[encoder.form],
        "tokenizer": hashlib.sha256(vocabulary).hexdigest(),
    }


def _write_split(folder: Path, items: Iterator[ExampleGroup], encoder: RowEncoder) -> None:
    folder.mkdir(parents=True)
    prefixes = _prefixes(encoder)
    schema = pa.schema([(prefix + name, kind) for prefix in prefixes for name, kind in _COLUMNS.items()])
    with pa.ipc.new_stream(str(folder / _DATA_FILE), schema) as writer:
        while some := list(islice(items, _ROWS_PER_BATCH)):
            rows = [
                {
                    prefix + name: value
                    for prefix, each in zip(prefixes, item, strict=True)
                    for name, value in _row(each)
                }
                for item in some
            ]
            writer.write_batch(pa.RecordBatch.from_pylist(rows, schema))
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": _DATA_FILE}]}))


def _row(example: Example) -> Iterator[tuple[str, object]]:
    yield "input_ids", example.ids
    yield (
        "labels",
        None if example.weights.all() else np.where(example.weights != 0, example.ids, IGNORED_LABEL),
    )
    yield "loss_weights", example.weights if example.weights.dtype == np.float32 else None
    yield "images", list(map(_stored, example.images))
    yield "videos", list(map(_stored, example.videos))


def _stored(source: VideoSource) -> dict[str, object]:
    if isinstance(source, WithOptions):
        return _stored(source.source) | {"options": json.dumps(source.options.to_json())}
    if isinstance(source, tuple):
        return {"frames": list(map(_stored, source))}
    return {"bytes": source} if isinstance(source, bytes) else {"path": str(source.resolve())}


def _unstored(value: Any) -> Any:
    if isinstance(value, dict) and (options := value.get("options")):
        return WithOptions(_unstored(value | {"options": None}), MediaOptions.from_json(json.loads(options)))
    if isinstance(value, dict):
        value = value.get("frames") or value.get("bytes") or value.get("path")
    return tuple(map(_unstored, value)) if isinstance(value, list) else value
