"""The keys that choose the data, and that say how its rows become tokens and batches."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from tigon.config.keys.types import (
    COMMA_SEPARATED,
    Count,
    Integer,
    Names,
    NonNegative,
    Positive,
    Section,
    UserPath,
)

Seed = Annotated[Integer, Field(ge=0)]


class DatasetKeys(Section):
    """Datasets

    The guides are docs/datasets.md and docs/rows.md.
    """

    dataset: Names = ()
    """Files, folders, or names from `dataset_info.json`. It is required unless `tokenized_path` holds a
    cache. `name#500` or `name%50` draws that many rows or percent; see
    docs/datasets.md#parts-and-hub-datasets. `mock` gives random samples for benchmarks."""
    dataset_dir: UserPath = Path("data")
    """The folder that holds `dataset_info.json`."""
    media_dir: UserPath | None = None
    """The first folder in which to look for images and videos."""
    columns: dict[str, str] | None = None
    """Which columns of a file hold the prompt, the response and so on. See docs/rows.md#other-columns."""
    ignore_columns: Names = ()
    """Columns to leave out."""
    max_samples: Count | None = None
    """Use only this many rows from the start of each dataset."""
    max_bad_share: Annotated[float, Field(ge=0, le=1)] = 0.05
    """The fraction of unusable rows above which a run does not start, or stops. See
    docs/feeding.md#bad-rows."""
    eval_dataset: Names | None = None
    """Datasets to evaluate on."""
    val_size: NonNegative = 0
    """The number of rows, or below 1 the fraction, to hold out of `dataset` for evaluation."""
    allow_eval_overlap: bool = False
    """Also train on rows that are in the evaluation data."""


class LoaderKeys(Section):
    """Data loading

    The guide is docs/feeding.md.
    """

    cutoff_len: Count = 2048
    """The most tokens in a sample or a packed row, media tokens included."""
    overlong_samples: Literal["truncate", "skip"] = "truncate"
    """Whether to `truncate` a chat or a pair with more tokens than that, or to `skip` it as a bad row."""
    packing: bool | None = None
    """Pack several samples into each row of `cutoff_len` tokens. If unset, only `stage: pt` packs. DPO and
    GRPO never do."""
    neat_packing: bool = False
    """This also turns packing on. With either key, packed samples never attend to each other."""
    mix_strategy: Literal["concat", "interleave_under", "interleave_over"] = "concat"
    """`concat` joins the datasets. `interleave_under` alternates between them until the first one ends, and
    `interleave_over` until the last one does."""
    interleave_probs: Annotated[tuple[Positive, ...], COMMA_SEPARATED] | None = None
    """When interleaving, each dataset's probability of giving the next row."""
    streaming: bool = False
    """Read the data front to back, without building an index. This needs `max_steps`."""
    buffer_size: Count = 16384
    """When streaming, the number of rows that are shuffled and packed at a time."""
    tokenized_path: UserPath | None = None
    """A folder in which to cache the tokenised data. See docs/feeding.md#token-caches."""
    disable_shuffling: bool = False
    """Keep the rows in the order of their files."""
    row_order: Literal["llamafactory", "ms-swift"] = "llamafactory"
    """Whose random draws choose, hold out and order the rows: those of `llamafactory` or of `ms-swift`. A
    run then has that trainer's batches."""
    seed: Seed = 42
    """The seed of all random draws."""
    data_seed: Seed | None = None
    """The seed that orders the samples, exactly as it does in Trainer. If unset, `seed` is used."""
    preprocessing_num_workers: Count | None = None
    """The threads that tokenise, up to the number of cores. If unset, there is one."""
    dataloader_num_workers: Annotated[Integer, Field(ge=0)] = 0
    """The threads that decode media. 0 stands for the rank's share of the cores less one, from 1 to 16."""


class TemplateKeys(Section):
    """Chat templates

    The guide is docs/templates.md.
    """

    template: str | None = None
    """One of LLaMA-Factory's named templates. If unset, the model's own chat template is used."""
    default_system: str | None = None
    """The system prompt of chats that have none. `""` means no system prompt."""
    tool_format: str | None = None
    """How a named template writes tools and calls: `qwen`, `qwen3_5`, `qwen3_8` or `llama3`. If unset, the
    template decides."""
    enable_thinking: bool | None = True
    """Whether replies are trained with their reasoning. It may be true, false or null; see
    docs/templates.md#reasoning."""
    preserve_thinking: bool = False
    """Keep the reasoning in replies to earlier questions. If the key is left out, the template decides, and
    only Qwen3.8's templates keep it."""
    reasoning_effort: str | None = None
    """`xhigh`, `medium` or `low`, for `qwen3_8` or a model's own template that reads it. If unset, the
    template decides."""
    mask_history: bool = False
    """Compute the loss on the last reply only. A named thinking template then also removes earlier
    reasoning, as it does for DPO."""
    train_on_prompt: bool = False
    """Compute the loss on the prompts too."""
    ignore_empty_think: bool = False
    """Leave an empty reasoning block at the start of a reply out of the loss, so that rows without reasoning
    do not teach the model to stop reasoning."""


class MediaKeys(Section):
    """Images and video

    The guide is docs/media.md.
    """

    image_min_pixels: Annotated[Count, Field(le=8192 * 8192)] = 32 * 32
    """Smaller images are enlarged to this area."""
    image_max_pixels: Count = 768 * 768
    """Larger images are shrunk to this area. The default is 768 x 768."""
    video_min_pixels: Annotated[Count, Field(le=8192 * 8192)] = 16 * 16
    """Smaller video frames are enlarged to this area."""
    video_max_pixels: Count = 256 * 256
    """Larger video frames are shrunk to this area. The default is 256 x 256."""
    video_fps: Positive = 2.0
    """The frames to sample from each second of a video."""
    video_maxlen: Count = 128
    """The most frames to sample from one video."""
    image_options: dict[str, float] | None = None
    """Options of qwen-vl-utils for every image, such as `{max_pixels: 200704}`. A row's own override them;
    see docs/media.md#options-for-one-image-or-video."""
    video_options: dict[str, float] | None = None
    """The same for every video, such as `{nframes: 8}`."""
    box_format: Literal["list", "tokens"] = "list"
    """How a row's boxes are written: as a `list` of numbers, or between Qwen2-VL's grounding `tokens`. See
    docs/rows.md#bounding-boxes."""
    allow_urls: bool = False
    """Download media that rows give as http or https URLs. Set it only for data that you trust; see
    docs/media.md#downloads."""
