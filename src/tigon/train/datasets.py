"""A config's data, opened and checked."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from heapq import nlargest
from itertools import chain, islice
from pathlib import Path

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from tigon.data.corpus import Corpus, Datasets, Mixing, Reading, Row, hold_out, stream
from tigon.data.examples import Example, MediaTokens, RowEncoder
from tigon.data.media import MediaEncoder, MediaLimits
from tigon.data.mock import SAMPLES, MockCorpus, MockEncoder, Noise, mock_shape
from tigon.data.sources import Source, find_sources
from tigon.data.survey import Survey, read_all
from tigon.data.template import TemplateOptions, make_template
from tigon.data.truncation import Truncation
from tigon.data.windows import Arrangement, Epochs, Streamed, Unit, Whole, epochs_of
from tigon.errors import TigonError
from tigon.models.families import family_of
from tigon.parallel.team import SOLO, Team
from tigon.train.config import TrainConfig
from tigon.train.throughput import Counts

_MEDIA_TOKEN_IDS = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")


@dataclass(frozen=True)
class Split:
    """Either rows by index, or a way to go through them again."""

    corpus: Corpus | None = None
    open_stream: Callable[[], Iterator[Row]] | None = None

    def rows(self) -> Iterator[Row]:
        if (corpus := self.corpus) is not None:
            return (partial(corpus.read, index) for index in range(len(corpus)))
        assert self.open_stream
        return self.open_stream()


@dataclass(frozen=True)
class Data:
    training: Epochs
    evaluation: Whole | None
    notes: list[str]
    fingerprint: dict[str, str] = field(default_factory=dict)  # A resumed run must have the same one.


def make_encoder(
    config: TrainConfig, folder: Path, model_config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> RowEncoder:
    media: MediaEncoder | None = None
    tokens = None
    shape = mock_shape(model_config, config.cutoff_len, config.image_max_pixels) if config.is_mock else None
    if family_of(model_config).multimodal:
        limits = MediaLimits(**{name: getattr(config, name) for name in vars(MediaLimits())})
        media = Noise(model_config, limits, shape) if shape else MediaEncoder(folder, model_config, limits)
        tokens = MediaTokens(*(getattr(model_config, name) for name in _MEDIA_TOKEN_IDS))
    options = TemplateOptions(
        name=config.template,
        default_system=config.default_system,
        tool_format=config.tool_format,
        enable_thinking=config.enable_thinking,
        preserve_thinking=config.preserve_thinking,
        mask_history=config.mask_history,
        train_on_prompt=config.train_on_prompt and config.stage == "sft",
        last_reply_only=config.stage == "dpo",
    )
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
    return kind(config.stage, template, tokenizer, vocabulary, truncation, media, tokens)


def open_splits(config: TrainConfig, sources: Sequence[Source], encoder: RowEncoder) -> dict[str, Split]:
    """`train`, and `validation` if there is any. It reads a cache, but writes none."""
    if config.tokenized_path and config.reads_cache:
        from tigon.data.token_cache import open_cache

        folders = filter(None, (config.media_dir, config.dataset_dir, Path()))
        return {
            name: Split(rows) for name, rows in open_cache(config.tokenized_path, encoder, folders).items()
        }
    mixing = Mixing(config.mix_strategy, config.interleave_probs, config.max_samples, config.seed)
    held = find_sources(config.eval_dataset or (), config.dataset_dir, config.media_dir)
    apart = Mixing(max_samples=config.max_samples, seed=config.seed)
    if config.streaming:
        whole, count = partial(stream, sources, encoder, mixing), int(config.val_size)
        splits = {"train": Split(open_stream=lambda: islice(whole(), count, None))}
        if count or held:
            splits["validation"] = Split(
                None, lambda: stream(held, encoder, apart) if held else islice(whole(), count)
            )
        return splits
    corpus: Corpus = (
        MockCorpus(encoder, config.seed, min(SAMPLES, config.max_samples or SAMPLES))
        if config.is_mock
        else Datasets(sources, encoder, mixing)
    )
    if config.val_size:
        return dict(
            zip(
                ("train", "validation"),
                map(Split, hold_out(corpus, config.val_size, config.seed)),
                strict=True,
            )
        )
    return {"train": Split(corpus)} | ({"validation": Split(Datasets(held, encoder, apart))} if held else {})


def open_data(config: TrainConfig, sources: Sequence[Source], encoder: RowEncoder, team: Team = SOLO) -> Data:
    notes = []
    if team.led(lambda: config.reads_cache):
        notes.append(f"read from {config.tokenized_path}, whatever dataset, template and cutoff_len say")
    elif folder := config.tokenized_path:
        notes += team.led(
            lambda: _write_cache(config, folder, open_splits(config, sources, encoder), encoder)
        )
    splits = open_splits(config, sources, encoder)
    workers = config.preprocessing_num_workers or 1
    arrangement = Arrangement(config.cutoff_len if config.packs else None, config.shuffle_seed, workers)
    train = splits.pop("train")
    training = (
        Streamed(train.rows, arrangement, config.buffer_size)
        if train.corpus is None
        else epochs_of(train.corpus, arrangement)
    )
    if config.streaming and config.val_size and not training.survey.rows:
        raise TigonError(
            f"val_size: {config.val_size:g} leaves none of the stream's rows to train on. Lower it."
        )
    training.survey.require_enough(config.max_bad_share)
    examples = (example for unit in training.checked for entry in unit for example in entry.item)
    if config.stage == "pt" and config.reads_cache and not all(e.weights[1:].all() for e in examples):
        notes.append("the cache masks some tokens, as for sft, and they stay masked although stage is pt")
    if not isinstance(training, Whole):
        among = (
            "the stream's first" if train.corpus is None else f"{len(train.corpus):,} rows, of which a random"
        )
        notes.append(f"{among} {training.survey.rows:,} are counted here; the others are read as they come")

    may_repeat = any(source.num_samples for source in sources) or (
        config.mix_strategy == "interleave_over" and len(sources) > 1
    )
    if config.val_size and may_repeat:
        notes.append(
            "interleave_over and num_samples can repeat rows, so some that val_size holds out may also be "
            "trained on. eval_dataset keeps them apart"
        )
    held = list(chain.from_iterable(split.rows() for split in splits.values()))
    evaluation = Whole(held, Arrangement(None, None, workers)) if held else None
    if evaluation:
        evaluation.survey.require_enough(config.max_bad_share)
    return Data(training, evaluation, notes)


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


def _write_cache(
    config: TrainConfig, folder: Path, splits: dict[str, Split], encoder: RowEncoder
) -> list[str]:
    from tigon.data.token_cache import write_cache

    surveys = {name: Survey() for name in splits}

    def checked(name: str) -> Iterator[Reading]:
        yield from map(
            surveys[name].add, read_all(splits[name].rows(), config.preprocessing_num_workers or 1)
        )
        surveys[name].require_enough(config.max_bad_share)

    write_cache(folder, {name: checked(name) for name in splits}, encoder)
    return [*(line for survey in surveys.values() for line in survey.lines()), f"written to {folder}"]
