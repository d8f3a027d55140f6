"""Opens and checks a run's data before its first step."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tigon.config.schema import TrainConfig
from tigon.data.batching.reading import SharedReading
from tigon.data.batching.windows import EpochSource, InMemoryEpochs, SampleOrder, StreamedEpochs, epochs_of
from tigon.data.cache_provenance import made_from
from tigon.data.evaluation_data import EvaluationData
from tigon.data.examples import Example, RowEncoder
from tigon.data.fingerprint import fingerprint_cache, fingerprint_files, fingerprint_media
from tigon.data.form import DataForm
from tigon.data.mixture import EncodedRow
from tigon.data.readers.sources import Source
from tigon.data.splits import Split, open_splits, read_evaluation, source_notes
from tigon.data.stats import DataStats, read_all
from tigon.errors import TigonError
from tigon.runtime.files import CACHE_DESCRIPTION, read_cache_description
from tigon.runtime.host_group import SINGLE_PROCESS, HostGroup
from tigon.runtime.storage import wait_for_files


@dataclass(frozen=True)
class TrainingData:
    """A run's training and evaluation data, with notes for its summary."""

    training: EpochSource
    evaluation: EvaluationData | None
    notes: list[str]
    fingerprint: dict[str, str]  # A resumed run must have the same one.


def open_data(
    config: TrainConfig,
    sources: Sequence[Source],
    encoder: RowEncoder,
    host_group: HostGroup = SINGLE_PROCESS,
    *,
    packs: bool,
) -> TrainingData:
    """Writes the token cache if one is asked for and missing, and then opens and checks the data."""
    if host_group.run_on_rank0(lambda: config.reads_cache):
        notes = [f"read from {config.tokenized_path}"]
    else:
        notes = source_notes(config, sources)
        if folder := config.tokenized_path:
            notes += host_group.run_on_rank0(
                lambda: _write_cache(config, folder, open_splits(config, sources, encoder), encoder)
            )
            with suppress(FileNotFoundError):  # A node that never sees the cache reads the datasets.
                wait_for_files([folder / CACHE_DESCRIPTION])
    evaluation, train = read_evaluation(config, open_splits(config, sources, encoder))
    cache = config.tokenized_path if config.reads_cache else None
    # Mock samples are quicker to draw than to exchange.
    reading = None if config.is_mock else SharedReading.of(sources, cache, host_group)
    training = check_splits(config, train, evaluation, packs=packs, reading=reading)
    examples = [example for batch_item in training.checked for entry in batch_item for example in entry.item]
    if (
        encoder.form is DataForm.DOCUMENT
        and config.reads_cache
        and not all(e.weights[1:].all() for e in examples)
    ):
        notes.append("the cache masks some tokens, as for sft, and they stay masked although stage is pt")
    if not isinstance(training, InMemoryEpochs):
        among = (
            "the stream's first"
            if train.dataset is None
            else f"{len(train.dataset):,} rows, of which a random"
        )
        notes.append(f"{among} {training.stats.rows:,} are counted here; the others are read as they come")
    fingerprint = (
        {} if config.is_mock else host_group.run_on_rank0(partial(_fingerprint, config, sources, examples))
    )
    return TrainingData(training, evaluation, notes, fingerprint)


def open_for_evaluation(
    config: TrainConfig, sources: Sequence[Source], encoder: RowEncoder
) -> TrainingData | None:
    """Opens and checks only the evaluation data, if there is any. It also stands in for the training data."""
    evaluation, _ = read_evaluation(config, open_splits(config, sources, encoder))
    if not evaluation:
        return None
    evaluation.stats.require_usable_rows(config.max_bad_share)
    return TrainingData(evaluation, evaluation, [], {})


def check_splits(
    config: TrainConfig,
    train: Split,
    evaluation: InMemoryEpochs | None,
    *,
    packs: bool,
    reading: SharedReading | None = None,
) -> EpochSource:
    """Reads as many training rows as a run does before its first step, and refuses what a run would."""
    workers = config.preprocessing_num_workers or 1
    sample_order = SampleOrder(
        config.cutoff_len if packs else None, config.shuffle_seed, workers, reading or SharedReading()
    )
    training: EpochSource
    if train.open_stream:
        training = StreamedEpochs(train.open_stream, sample_order, config.buffer_size)
    else:
        assert train.dataset is not None
        training = epochs_of(train.dataset, sample_order)
    if config.streaming and config.val_size and not training.stats.rows:
        raise TigonError(
            f"val_size: {config.val_size:g} leaves none of the stream's rows to train on. Lower it."
        )
    training.stats.require_usable_rows(config.max_bad_share)
    if evaluation:
        evaluation.stats.require_usable_rows(config.max_bad_share)
    elif config.do_eval or config.eval_on_start or config.eval_strategy != "no":
        switch = "do_eval" if config.do_eval else "eval_on_start"
        asked = (
            f"{switch}: true" if config.eval_strategy == "no" else f"eval_strategy: {config.eval_strategy}"
        )
        advice = (
            f"The cache in {config.tokenized_path} has none. Make a new one with eval_dataset or val_size"
            if config.reads_cache
            else "Set eval_dataset or val_size"
        )
        raise TigonError(f"{asked} needs data to evaluate on. {advice}, or remove the key.")
    _check_frozen_parts(config, training)
    return training


def _check_frozen_parts(config: TrainConfig, training: EpochSource) -> None:
    has_media = any(
        example.frames for batch_item in training.checked for entry in batch_item for example in entry.item
    )
    if config.freeze_language_model and not has_media and isinstance(training, InMemoryEpochs):
        raise TigonError(
            "freeze_language_model is true and no sample has an image, so nothing would be trained. "
            "Set it to false, or add a dataset with images."
        )
    frozen = [key for key in ("freeze_vision_tower", "freeze_multi_modal_projector") if getattr(config, key)]
    if config.train_from_scratch and has_media and frozen:
        raise TigonError(
            "train_from_scratch would leave random weights frozen between the data's media and the language "
            f"model. Set {' and '.join(frozen)} to false."
        )


def _fingerprint(
    config: TrainConfig, sources: Sequence[Source], checked: Sequence[Example]
) -> dict[str, str]:
    if (folder := config.tokenized_path) is None:
        files = fingerprint_files(
            [each for each in sources if not each.is_held_out], streaming=config.streaming
        )
    else:
        record = (read_cache_description(folder) or {}).get("made_from")
        files = record["dataset"]["files"] if record else fingerprint_cache(folder)
    return {"the data's fingerprint": files, "the media's fingerprint": fingerprint_media(checked)}


def _write_cache(
    config: TrainConfig, folder: Path, splits: dict[str, Split], encoder: RowEncoder
) -> list[str]:
    from tigon.data.token_cache import write_cache

    record = made_from(config, encoder)
    splits = splits | {"train": read_evaluation(config, splits)[1]}
    split_stats = {name: DataStats() for name in splits}

    def checked(name: str) -> Iterator[EncodedRow]:
        yield from map(
            split_stats[name].add, read_all(splits[name].rows(), config.preprocessing_num_workers or 1)
        )
        split_stats[name].require_usable_rows(config.max_bad_share)

    write_cache(folder, {name: checked(name) for name in splits}, encoder, record)
    return [*(line for stats in split_stats.values() for line in stats.lines()), f"written to {folder}"]
