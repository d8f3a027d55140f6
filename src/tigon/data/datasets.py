"""A config's data, opened and checked."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from heapq import nlargest
from itertools import chain, islice
from pathlib import Path

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from tigon.config.schema import TrainConfig
from tigon.data.batching.windows import Arrangement, Epochs, Streamed, Unit, Whole, epochs_of
from tigon.data.cache_provenance import made_from, require_made_from, stale_cache
from tigon.data.corpus import Corpus, Datasets, Mixing, Reading, Row, StreamedRow, stream
from tigon.data.examples import Example, Item, MediaTokens, RowEncoder
from tigon.data.fingerprint import fingerprint_cache, fingerprint_files, fingerprint_media
from tigon.data.formats.columns import ColumnSettings
from tigon.data.holdout import EvaluationRows, WithoutEvaluationRows, hold_out
from tigon.data.media.encoder import MediaEncoder, MediaLimits
from tigon.data.mock import SAMPLES, MockCorpus, MockEncoder, Noise, mock_shape
from tigon.data.prompt_settings import template_options, with_prompt_of
from tigon.data.readers.sources import Source, find_sources
from tigon.data.survey import Survey, read_all
from tigon.data.templates.template import TemplateOptions, make_template
from tigon.data.templates.truncation import Truncation
from tigon.errors import TigonError
from tigon.metrics.flops import Counts
from tigon.models.spec import family_of
from tigon.runtime.host_group import SINGLE_PROCESS, HostGroup

_COMPARED_ROWS = 64
_MEDIA_TOKEN_IDS = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")


@dataclass(frozen=True)
class Split:
    """Either rows by index, or a way to go through them again."""

    corpus: Corpus | None = None
    open_stream: Callable[[], Iterator[StreamedRow]] | None = None

    def rows(self) -> Iterator[Row]:
        if (corpus := self.corpus) is not None:
            return (partial(corpus.read, index) for index in range(len(corpus)))
        assert self.open_stream
        return self.open_stream()

    def without(self, evaluation: EvaluationRows) -> "Split":
        if (open_stream := self.open_stream) is None:
            assert self.corpus is not None
            return Split(WithoutEvaluationRows(self.corpus, evaluation))
        return Split(
            None,
            lambda: (replace(row, read=partial(evaluation.unless_known, row.read)) for row in open_stream()),
        )


@dataclass(frozen=True)
class Data:
    training: Epochs
    evaluation: Whole | None
    notes: list[str]
    fingerprint: dict[str, str]  # A resumed run must have the same one.


def make_encoder(
    config: TrainConfig, folder: Path, model_config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> RowEncoder:
    config = with_prompt_of(config, folder)
    media: MediaEncoder | None = None
    tokens = None
    shape = mock_shape(model_config, config.cutoff_len, config.image_max_pixels) if config.is_mock else None
    if family_of(model_config).multimodal:
        limits = MediaLimits(**{name: getattr(config, name) for name in vars(MediaLimits())})
        media = Noise(model_config, limits, shape) if shape else MediaEncoder(folder, model_config, limits)
        tokens = MediaTokens(*(getattr(model_config, name) for name in _MEDIA_TOKEN_IDS))
    options = template_options(config)
    # Mock samples are drawn as ids, and their tokenizer is empty.
    template = (
        make_template(tokenizer, TemplateOptions())
        if shape
        else make_template(tokenizer, options, tokens or ())
    )
    if config.stage != "pt" and not (config.reads_cache or shape):
        template.require_chats()
    truncation = Truncation(config.cutoff_len, config.template is not None, config.mask_history)
    vocabulary = model_config.get_text_config().vocab_size
    kind = MockEncoder if shape else RowEncoder
    columns = ColumnSettings(config.columns or {}, config.ignore_columns)
    return kind(config.stage, template, tokenizer, vocabulary, truncation, media, tokens, columns)


def open_splits(config: TrainConfig, sources: Sequence[Source], encoder: RowEncoder) -> dict[str, Split]:
    """`train`, and `validation` if there is any. It reads a cache, but writes none."""
    if config.tokenized_path and config.reads_cache:
        return _cached_splits(config.tokenized_path, config, encoder)
    held = _evaluation_sources(config)
    apart = Mixing(max_samples=config.max_samples, seed=config.seed)
    if config.streaming:
        whole, count = partial(stream, sources, encoder, _mixing(config)), int(config.val_size)
        splits = {"train": Split(open_stream=lambda: islice(whole(), count, None))}
        if count or held:
            splits["validation"] = Split(
                None, lambda: stream(held, encoder, apart) if held else islice(whole(), count)
            )
        return splits
    corpus: Corpus = (
        MockCorpus(encoder, config.seed, min(SAMPLES, config.max_samples or SAMPLES))
        if config.is_mock
        else Datasets(sources, encoder, _mixing(config))
    )
    if config.val_size:
        copies = corpus.digests() if isinstance(corpus, Datasets) and not config.allow_eval_overlap else None
        training, validation = hold_out(corpus, config.val_size, config.seed, copies)
        return {"train": Split(training), "validation": Split(validation)}
    return {"train": Split(corpus)} | ({"validation": Split(Datasets(held, encoder, apart))} if held else {})


def read_evaluation(config: TrainConfig, splits: Mapping[str, Split]) -> tuple[Whole | None, Split]:
    """Reads the evaluation rows whole. Returns them, and the training split without any copy of them."""
    rows = [row for name, split in splits.items() if name != "train" for row in split.rows()]
    if not rows:
        return None, splits["train"]
    known = EvaluationRows()
    evaluation = Whole(known.recording(rows), Arrangement(None, None, config.preprocessing_num_workers or 1))
    return evaluation, splits["train"] if config.allow_eval_overlap else splits["train"].without(known)


def open_data(
    config: TrainConfig,
    sources: Sequence[Source],
    encoder: RowEncoder,
    host_group: HostGroup = SINGLE_PROCESS,
) -> Data:
    """Writes the token cache if one is asked for and missing, and then opens and checks the data."""
    if host_group.run_on_rank0(lambda: config.reads_cache):
        notes = [f"read from {config.tokenized_path}"]
    else:
        notes = source_notes(config, sources)
        if folder := config.tokenized_path:
            notes += host_group.run_on_rank0(
                lambda: _write_cache(config, folder, open_splits(config, sources, encoder), encoder)
            )
    evaluation, train = read_evaluation(config, open_splits(config, sources, encoder))
    training = check_splits(config, train, evaluation)
    examples = [example for unit in training.checked for entry in unit for example in entry.item]
    if config.stage == "pt" and config.reads_cache and not all(e.weights[1:].all() for e in examples):
        notes.append("the cache masks some tokens, as for sft, and they stay masked although stage is pt")
    if not isinstance(training, Whole):
        among = (
            "the stream's first" if train.corpus is None else f"{len(train.corpus):,} rows, of which a random"
        )
        notes.append(f"{among} {training.survey.rows:,} are counted here; the others are read as they come")
    fingerprint = (
        {} if config.is_mock else host_group.run_on_rank0(partial(_fingerprint, config, sources, examples))
    )
    return Data(training, evaluation, notes, fingerprint)


def check_splits(config: TrainConfig, train: Split, evaluation: Whole | None) -> Epochs:
    """Reads as many training rows as a run does before its first step, and refuses what a run would."""
    workers = config.preprocessing_num_workers or 1
    arrangement = Arrangement(config.cutoff_len if config.packs else None, config.shuffle_seed, workers)
    training: Epochs
    if train.open_stream:
        training = Streamed(train.open_stream, arrangement, config.buffer_size)
    else:
        assert train.corpus is not None
        training = epochs_of(train.corpus, arrangement)
    if config.streaming and config.val_size and not training.survey.rows:
        raise TigonError(
            f"val_size: {config.val_size:g} leaves none of the stream's rows to train on. Lower it."
        )
    training.survey.require_enough(config.max_bad_share)
    if evaluation:
        evaluation.survey.require_enough(config.max_bad_share)
    elif config.do_eval or config.eval_strategy != "no":
        asked = "do_eval: true" if config.eval_strategy == "no" else f"eval_strategy: {config.eval_strategy}"
        advice = (
            f"The cache in {config.tokenized_path} has none. Make a new one with eval_dataset or val_size"
            if config.reads_cache
            else "Set eval_dataset or val_size"
        )
        raise TigonError(f"{asked} needs data to evaluate on. {advice}, or remove the key.")
    _check_frozen_parts(config, training)
    return training


def source_notes(config: TrainConfig, sources: Sequence[Source]) -> list[str]:
    """Says which files of a folder are read."""
    if config.reads_cache:
        return []
    return [note for source in (*sources, *_evaluation_sources(config)) for note in source.notes]


def largest_micro_batch(units: Sequence[Unit], size: int, patches_per_token: int) -> Counts:
    """An upper bound, from the units with the most labels, the most tokens and the most media."""

    def most(amount: Callable[[Example], int]) -> list[Example]:
        groups = ([example for entry in unit for example in entry.item] for unit in units)
        return list(chain.from_iterable(nlargest(size, groups, key=lambda group: sum(map(amount, group)))))

    return Counts(
        sum(example.labelled for example in most(lambda example: example.labelled)),
        [len(example.ids) for example in most(lambda example: len(example.ids))],
        [count * patches_per_token for example in most(lambda e: sum(e.frames)) for count in example.frames],
    )


def completed(prompts: Sequence[Unit], size: int, patches_per_token: int, new_tokens: int) -> Counts:
    """The same for `size` completions, which may all have one prompt."""
    _, (tokens,), frames = largest_micro_batch(prompts, 1, patches_per_token)
    return Counts(size * new_tokens, [tokens + new_tokens] * size, list(frames) * size)


def _check_frozen_parts(config: TrainConfig, training: Epochs) -> None:
    has_media = any(example.frames for unit in training.checked for entry in unit for example in entry.item)
    if config.freeze_language_model and not has_media and isinstance(training, Whole):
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


def _mixing(config: TrainConfig) -> Mixing:
    return Mixing(config.mix_strategy, config.interleave_probs, config.max_samples, config.seed)


def _evaluation_sources(config: TrainConfig) -> list[Source]:
    return find_sources(config.eval_dataset or (), config.dataset_dir, config.media_dir, for_evaluation=True)


def _fingerprint(
    config: TrainConfig, sources: Sequence[Source], checked: Sequence[Example]
) -> dict[str, str]:
    if (folder := config.tokenized_path) is None:
        files = fingerprint_files(sources, streaming=config.streaming)
    else:
        from tigon.data.token_cache import read_description

        record = (read_description(folder) or {}).get("made_from")
        files = record["dataset"]["files"] if record else fingerprint_cache(folder)
    return {"the data's files": files, "the data's images and videos": fingerprint_media(checked)}


def _cached_splits(folder: Path, config: TrainConfig, encoder: RowEncoder) -> dict[str, Split]:
    from tigon.data.token_cache import open_cache, read_description

    cache = open_cache(folder, encoder, filter(None, (config.media_dir, config.dataset_dir, Path())))
    description = read_description(folder)
    if description and "made_from" in description:
        require_made_from(description["made_from"], config, encoder)
    elif description and config.dataset:
        _require_same_rows(cache["train"], folder, config, encoder)
    return {name: Split(rows) for name, rows in cache.items()}


def _require_same_rows(cached: Corpus, folder: Path, config: TrainConfig, encoder: RowEncoder) -> None:
    """A cache of Tigon's that has no record of its making is held against the datasets' first rows."""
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


def _first_items(corpus: Corpus) -> Iterator[Item]:
    return (item for index in range(min(len(corpus), _COMPARED_ROWS)) for item in corpus.read(index).items)


def _write_cache(
    config: TrainConfig, folder: Path, splits: dict[str, Split], encoder: RowEncoder
) -> list[str]:
    from tigon.data.token_cache import write_cache

    record = made_from(config, encoder)
    splits = splits | {"train": read_evaluation(config, splits)[1]}
    surveys = {name: Survey() for name in splits}

    def checked(name: str) -> Iterator[Reading]:
        yield from map(
            surveys[name].add, read_all(splits[name].rows(), config.preprocessing_num_workers or 1)
        )
        surveys[name].require_enough(config.max_bad_share)

    write_cache(folder, {name: checked(name) for name in splits}, encoder, record)
    return [*(line for survey in surveys.values() for line in survey.lines()), f"written to {folder}"]
