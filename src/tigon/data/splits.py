"""Opens a config's training and validation splits, from its datasets or from its token cache."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

from tigon.config.schema import TrainConfig
from tigon.data.cache_provenance import require_made_from, stale_cache
from tigon.data.evaluation_data import EvaluationData
from tigon.data.examples import ExampleGroup, RowEncoder
from tigon.data.holdout import EvaluationRows, WithoutEvaluationRows, hold_out
from tigon.data.mixture import (
    IndexedDataset,
    LazyRow,
    MixedDatasets,
    MixSettings,
    StreamedRow,
    Subset,
    stream,
)
from tigon.data.mock import SAMPLES, MockDataset
from tigon.data.readers.sources import Source, evaluation_sources, find_sources
from tigon.data.swift_order import swift_rows
from tigon.errors import TigonError
from tigon.runtime.files import read_cache_description

_COMPARED_ROWS = 64


@dataclass(frozen=True)
class Split:
    """The rows of one split: either a dataset with an index, or a function that opens a stream."""

    dataset: IndexedDataset | None = None
    open_stream: Callable[[], Iterator[StreamedRow]] | None = None

    def rows(self) -> Iterator[LazyRow]:
        if (dataset := self.dataset) is not None:
            return (partial(dataset.read, index) for index in range(len(dataset)))
        assert self.open_stream
        return self.open_stream()

    def without(self, evaluation: EvaluationRows) -> "Split":
        """Returns the split with every copy of an evaluation row left out."""
        if (open_stream := self.open_stream) is None:
            assert self.dataset is not None
            return Split(WithoutEvaluationRows(self.dataset, evaluation))
        return Split(
            None,
            lambda: (replace(row, read=partial(evaluation.unless_known, row.read)) for row in open_stream()),
        )


def open_splits(config: TrainConfig, sources: Sequence[Source], encoder: RowEncoder) -> dict[str, Split]:
    """Opens `train`, and `validation` if there is one. It reads a token cache, but writes none."""
    if config.tokenized_path and config.reads_cache:
        return _cached_splits(config.tokenized_path, config, encoder)
    held, sources = evaluation_sources(config, sources), [each for each in sources if not each.is_held_out]
    apart = MixSettings(max_samples=config.max_samples, seed=config.seed)
    if not sources:  # The model is only evaluated.
        return dict.fromkeys(("train", "validation"), Split(MixedDatasets(held, encoder, apart)))
    if config.streaming:
        whole, count = partial(stream, sources, encoder, _mixing(config)), int(config.val_size)
        splits = {"train": Split(open_stream=lambda: islice(whole(), count, None))}
        if count or held:
            splits["validation"] = Split(
                None, lambda: stream(held, encoder, apart) if held else islice(whole(), count)
            )
        return splits
    if config.row_order == "ms-swift" and config.mix_strategy == "concat" and not config.is_mock:
        return _swift_splits(config, sources, encoder) | (
            {"validation": Split(MixedDatasets(held, encoder, apart))} if held else {}
        )
    dataset: IndexedDataset = (
        MockDataset(encoder, config.seed, min(SAMPLES, config.max_samples or SAMPLES))
        if config.is_mock
        else MixedDatasets(sources, encoder, _mixing(config))
    )
    if config.val_size:
        copies = (
            dataset.digests()
            if isinstance(dataset, MixedDatasets) and not config.allow_eval_overlap
            else None
        )
        training, validation = hold_out(dataset, config.val_size, config.seed, copies)
        return {"train": Split(training), "validation": Split(validation)}
    return {"train": Split(dataset)} | (
        {"validation": Split(MixedDatasets(held, encoder, apart))} if held else {}
    )


def read_evaluation(config: TrainConfig, splits: Mapping[str, Split]) -> tuple[EvaluationData | None, Split]:
    """Reads the evaluation rows whole. Returns them, and the training split without any copy of them."""
    rows = [row for name, split in splits.items() if name != "train" for row in split.rows()]
    if not rows:
        return None, splits["train"]
    known = EvaluationRows()
    evaluation = EvaluationData(known.recording(rows), config.preprocessing_num_workers or 1)
    return evaluation, splits["train"] if config.allow_eval_overlap else splits["train"].without(known)


def source_notes(config: TrainConfig, sources: Sequence[Source]) -> list[str]:
    """Says which files of a folder are read."""
    if config.reads_cache:
        return []
    return [note for source in (*sources, *evaluation_sources(config, sources)) for note in source.notes]


def _swift_splits(config: TrainConfig, sources: Sequence[Source], encoder: RowEncoder) -> dict[str, Split]:
    undrawn = [replace(source, num_samples=None, percent=None) for source in sources]
    dataset = MixedDatasets(undrawn, encoder, _mixing(config))
    sizes = dataset.source_sizes
    counts = [source.rows_to_draw(size) or size for source, size in zip(sources, sizes, strict=True)]
    seed = config.seed if config.data_seed is None else config.data_seed
    rows = zip(("train", "validation"), swift_rows(sizes, counts, config.val_size, seed), strict=True)
    return {name: Split(Subset(dataset, indices)) for name, indices in rows if len(indices)}


def _mixing(config: TrainConfig) -> MixSettings:
    return MixSettings(config.mix_strategy, config.interleave_probs, config.max_samples, config.seed)


def _cached_splits(folder: Path, config: TrainConfig, encoder: RowEncoder) -> dict[str, Split]:
    from tigon.data.token_cache import open_cache

    cache = open_cache(folder, encoder, filter(None, (config.media_dir, config.dataset_dir, Path())))
    description = read_cache_description(folder)
    if description and "made_from" in description:
        require_made_from(description["made_from"], config, encoder)
    elif description and config.dataset:
        _require_same_rows(cache["train"], folder, config, encoder)
    return {name: Split(rows) for name, rows in cache.items()}


def _require_same_rows(
    cached: IndexedDataset, folder: Path, config: TrainConfig, encoder: RowEncoder
) -> None:
    """Compares a cache that has no record of its making with the datasets' first rows."""
    uncached = config.model_copy(update={"tokenized_path": None, "allow_eval_overlap": True})
    try:
        sources = find_sources(config.dataset, config.dataset_dir, config.media_dir)
        rows = open_splits(uncached, sources, encoder)["train"].rows()
    except TigonError:  # The cache has been copied without its data.
        return
    items = (item for row in islice(rows, _COMPARED_ROWS) for item in row().items)
    fresh = [item[0].ids.tobytes() for item in islice(items, _COMPARED_ROWS)]
    stored = {item[0].ids.tobytes() for item in _first_items(cached)}
    if 2 * sum(ids in stored for ids in fresh) < len(fresh):
        raise stale_cache(folder, "its first rows are not those that dataset gives")


def _first_items(dataset: IndexedDataset) -> Iterator[ExampleGroup]:
    return (item for index in range(min(len(dataset), _COMPARED_ROWS)) for item in dataset.read(index).items)
