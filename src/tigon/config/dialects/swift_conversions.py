"""The arguments of ms-swift that do not map to one of Tigon's keys each."""

import math
import os
import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator

from tigon.config.dialects.qwen_vl_utils import (
    MAX_FRAMES,
    MIN_FRAMES,
    TOKEN_AREA,
    image_settings,
    video_settings,
)
from tigon.config.dialects.rules import LONGEST_CONTEXT, REMOVED, Settings
from tigon.config.dialects.trl import grpo_loss, prompts_in
from tigon.config.keys.types import Count, Names
from tigon.runtime.environment import LAUNCHED, is_rank, variable
from tigon.runtime.files import expand_home, read_text

TunerType = Literal["lora", "full"]
Words = Annotated[
    tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
]

_HUB_DATASET = re.compile(r"(?P<hub>(?i:hf|ms)::)?(?P<name>[\w.-]+/[\w.-]+)(?P<rest>(:[^#]+)?(#\d+)?)")
_DATA_FILE = re.compile(r"\.(jsonl?|csv|tsv|txt|parquet|arrow)\b")


def method(
    tuner_type: TunerType | None = None,
    train_type: TunerType | None = None,
    learning_rate: float | None = None,
) -> Settings:
    """Sets `finetuning_type`. The default learning rate is 1e-4 for `lora`, and 1e-5 for `full`."""
    kind = tuner_type or train_type or "lora"
    rate = {"learning_rate": 1e-5 if kind == "full" else 1e-4} if learning_rate is None else {}
    return {"finetuning_type": kind, **rate}


def targets(
    target_modules: Names = ("all-linear",),
    freeze_llm: bool = False,
    freeze_vit: bool = True,
    freeze_aligner: bool = True,
) -> Settings:
    """Sets `lora_target`, in which `all-linear` is `all`, and the three `freeze_` keys."""
    names = [name for name in target_modules if name != "all-linear"]
    if "all-linear" in target_modules:
        # Tigon's `all` reaches the mergers only together with the tower.
        names += ["all"] * (not freeze_llm or not freeze_vit)
        names += ["linear_fc1", "linear_fc2"] * (freeze_vit and not freeze_aligner)
    return {
        "lora_target": ",".join(names or ["all"]),
        "freeze_language_model": freeze_llm,
        "freeze_vision_tower": freeze_vit,
        "freeze_multi_modal_projector": freeze_aligner,
    }


def precision(
    torch_dtype: Literal["bfloat16", "float32"] = "bfloat16",
    bf16: bool | None = None,
    precision: str | None = None,
) -> Settings:
    """`bfloat16`, which is the dtype of the released models, sets `bf16`."""
    return {"bf16": torch_dtype == "bfloat16"} if bf16 is None and precision is None else {}


def batch(
    per_device_train_batch_size: Count = 1,
    gradient_accumulation_steps: Count | None = None,
    sequence_parallel_size: Count = 1,
    rlhf_type: str | None = None,
    num_generations: Count = 8,
    global_batch_size: Count | None = None,
    NPROC_PER_NODE: Count = 1,
    NNODES: Count = 1,
) -> Settings:
    """Sets `global_batch_size` to the batch of ms-swift's own processes, so it stays the same on any number
    of GPUs. Without an accumulation, a step has at least 16 samples. `sequence_parallel_size` also sets
    `context_parallel_size`."""
    # Tigon starts a rank on every GPU, where ms-swift starts only as many as it is told to.
    is_started_by_others = is_rank() and LAUNCHED not in os.environ
    processes = variable("WORLD_SIZE") if is_started_by_others else NPROC_PER_NODE * NNODES
    at_once = per_device_train_batch_size * processes
    accumulation = gradient_accumulation_steps or (1 if rlhf_type == "grpo" else math.ceil(16 / at_once))
    size = at_once * accumulation // sequence_parallel_size
    return {
        "global_batch_size": global_batch_size
        or (prompts_in(size, num_generations) if rlhf_type == "grpo" else size),
        "per_device_train_batch_size": REMOVED,
        "gradient_accumulation_steps": REMOVED,
        **({"context_parallel_size": sequence_parallel_size} if sequence_parallel_size > 1 else {}),
    }


def datasets(
    dataset: Words = (),
    val_dataset: Words = (),
    use_hf: bool = False,
    USE_HF: bool = False,
    push_to_hub: bool = False,
) -> Settings:
    """Sets `dataset` and `eval_dataset`. A name on a hub needs `use_hf` or `hf::`, and an upload needs
    `use_hf`, because Tigon does not reach ModelScope."""
    uses_hf = use_hf or USE_HF
    if push_to_hub and not uses_hf:
        raise ValueError(
            "push_to_hub: uploading to ModelScope is not supported yet. For Hugging Face, set use_hf: true"
        )
    names = {"dataset": dataset, "eval_dataset": val_dataset}
    return {key: [_dataset(name, uses_hf) for name in given] for key, given in names.items() if given}


def _dataset(name: str, uses_hf: bool) -> str:
    found = _HUB_DATASET.fullmatch(name)
    if not found or _DATA_FILE.search(name) or expand_home(found["name"]).exists():
        return name
    if (found["hub"] or ("hf::" if uses_hf else "ms::")).lower() == "ms::":
        raise ValueError(
            f"dataset {name!r} is not a file, and reading from ModelScope is not supported yet. Download it "
            "and give its path, or set use_hf: true if the Hugging Face hub has it"
        )
    return f"hf::{found['name']}{found['rest']}"


def order(dataset_shuffle: bool = True, train_dataloader_shuffle: bool = True) -> Settings:
    """The first sets `row_order: ms-swift`, and the second is the opposite of `disable_shuffling`."""
    return {
        **({"row_order": "ms-swift"} if dataset_shuffle else {}),
        **({} if train_dataloader_shuffle else {"disable_shuffling": True}),
    }


def interleaving(
    interleave_prob: Names = (),
    stopping_strategy: Literal["first_exhausted", "all_exhausted"] = "first_exhausted",
) -> Settings:
    """Sets `interleave_probs` and `mix_strategy`."""
    strategy = "interleave_under" if stopping_strategy == "first_exhausted" else "interleave_over"
    return {"interleave_probs": interleave_prob, "mix_strategy": strategy} if interleave_prob else {}


def columns(columns: dict[str, str] | None = None) -> Settings:
    """Maps a column to its role, which is the other way round from Tigon's `columns`."""
    roles = {"query": "prompt", "image": "images", "video": "videos", "rejected_response": "rejected"}
    return {"columns": {roles.get(new, new): old for old, new in columns.items()}} if columns else {}


def strictness(strict: bool = False) -> Settings:
    """Sets `max_bad_share: 0`."""
    return {"max_bad_share": 0} if strict else {}


def length(
    max_length: Count | None = None,
    truncation_strategy: Literal["delete", "right", "split"] = "delete",
    packing: bool = False,
    packing_length: Count | None = None,
    cutoff_len: Count | None = None,
) -> Settings:
    """`max_length` sets `cutoff_len`, and there is no limit without it. `delete` sets
    `overlong_samples: skip`. `packing_length` must equal `max_length`."""
    limit = cutoff_len or max_length or packing_length
    if packing_length not in (None, limit):
        raise ValueError("packing_length: a length other than max_length is not supported yet. Remove it")
    if packing and not limit:
        raise ValueError("packing needs the length of a packed row. Set max_length")
    overlong = "skip" if truncation_strategy == "delete" else "truncate"
    return {"cutoff_len": limit or LONGEST_CONTEXT, "overlong_samples": overlong}


def evaluation(
    split_dataset_ratio: float = 0.0,
    val_dataset: Words = (),
    eval_strategy: str | None = None,
    eval_steps: float | None = None,
    save_strategy: str = "steps",
    save_steps: float = 500,
    eval_dataset: Names = (),
    val_size: float = 0,
) -> Settings:
    """`split_dataset_ratio` sets `val_size`, unless there is a `val_dataset`. Evaluation follows saving,
    unless it has its own strategy and steps."""
    strategy = eval_strategy or save_strategy
    has_data = bool(val_dataset or eval_dataset or val_size)
    if strategy == "no" or not (has_data or split_dataset_ratio):
        return {"eval_strategy": "no"} | ({"do_eval": False} if val_dataset else {})
    held_out = {} if has_data else {"val_size": split_dataset_ratio}
    return {**held_out, "eval_strategy": strategy, "eval_steps": eval_steps or save_steps}


def metric(eval_metric: Literal["acc", "nlg"] = "acc", predict_with_generate: bool = False) -> Settings:
    """`nlg`, which `predict_with_generate` implies, sets `eval_metrics: rouge`."""
    return {"eval_metrics": "rouge"} if eval_metric == "nlg" or predict_with_generate else {}


def system_prompt(system: str | None = None) -> Settings:
    r"""Sets `default_system`, to the text of a `.txt` file, or with a line break for each `\n`."""
    if system is None:
        return {}
    text = read_text(expand_home(system)) if system.endswith(".txt") else system.replace(r"\n", "\n")
    return {"default_system": text}


def special_tokens(new_special_tokens: Words = ()) -> Settings:
    """Sets `add_special_tokens`. A `.txt` file stands for the words in it."""
    tokens = [
        token
        for given in new_special_tokens
        for token in (read_text(expand_home(given)).split() if given.endswith(".txt") else [given])
    ]
    return {"add_special_tokens": tokens} if tokens else {}


def loss_mask(
    loss_scale: Annotated[
        tuple[Literal["default", "last_round", "all", "ignore_empty_think"], ...],
        BeforeValidator(lambda value: str(value).split("+")),
    ] = (),
    disable_ignore_empty_think: bool = False,
) -> Settings:
    """`last_round` sets `mask_history`, and `all` sets `train_on_prompt`. `ignore_empty_think` is on, unless
    it is disabled."""
    switches = {"last_round": "mask_history", "all": "train_on_prompt"}
    ignores = "ignore_empty_think" in loss_scale or not disable_ignore_empty_think
    return {"ignore_empty_think": ignores} | {switches[s]: True for s in loss_scale if s in switches}


def thinking(enable_thinking: bool = True) -> Settings:
    """False becomes null, which asks the template for no reasoning but keeps any that a row has."""
    return {} if enable_thinking else {"enable_thinking": None}


def adapters(adapters: Words = (), ref_adapters: Words = ()) -> Settings:
    """Sets `adapter_name_or_path` and `ref_model_adapters`."""
    paths = {"adapter_name_or_path": adapters, "ref_model_adapters": ref_adapters}
    return {key: ",".join(given) for key, given in paths.items() if given}


def output_folder(model: str = "", output_dir: Path | None = None) -> Settings:
    """The default `output_dir` is the model's name under `output`."""
    return {} if output_dir else {"output_dir": f"output/{Path(model).name}"}


def objective(
    rlhf_type: Literal["dpo", "orpo", "simpo", "grpo"] | None = None,
    use_chat_template: bool = True,
    loss_type: str | None = None,
    beta: float | None = None,
    cpo_alpha: float = 1.0,
    epsilon: float = 0.2,
    epsilon_high: float | None = None,
) -> Settings:
    """`rlhf_type` sets `stage`, with that method's loss and defaults. `use_chat_template: false` sets
    `stage: pt`."""
    if rlhf_type == "grpo":
        loss = grpo_loss(loss_type or "grpo", 0.04 if beta is None else beta, epsilon, epsilon_high)
        return loss | {"clip_ratio_c": None, "temperature": 0.9}
    if rlhf_type == "dpo":
        return {"stage": "dpo", "pref_loss": loss_type or "sigmoid", "pref_beta": beta or 0.1}
    if loss_type not in (None, rlhf_type, "cross_entropy"):
        raise ValueError(f"loss_type: {loss_type}: another loss is not supported yet. Remove the key")
    if rlhf_type == "orpo":
        return {"stage": "dpo", "pref_loss": "orpo", "pref_beta": beta or 0.1}
    if rlhf_type == "simpo":
        weights = {"pref_beta": beta or 2.0, "simpo_gamma": 1.0, "pref_ftx": cpo_alpha}
        return {"stage": "dpo", "pref_loss": "simpo", **weights}
    return {} if use_chat_template else {"stage": "pt", "packing": False}


def rewards(reward_funcs: Words = (), external_plugins: Words = (), reward_function: Names = ()) -> Settings:
    """Each of `reward_funcs` is looked up among the `orms` of the one file in `external_plugins`. ms-swift's
    built-in rewards score differently from Tigon's, so they are refused unless `reward_function` replaces
    them."""
    if external_plugins and (len(external_plugins) > 1 or not reward_funcs):
        raise ValueError("external_plugins: a plug-in other than one file of rewards is not supported yet")
    if reward_function or not reward_funcs:
        return {}
    built_in = {
        "accuracy",
        "format",
        "cosine",
        "repetition",
        "soft_overlong",
        "toolbench",
        "math",
        "react_format",
    }
    if names := [name for name in reward_funcs if name in built_in or not external_plugins]:
        raise ValueError(
            f"reward_funcs: ms-swift's built-in reward {names[0]} is not supported yet. Set reward_function, "
            "to Tigon's own rewards or to file.py:name"
        )
    return {"reward_function": [f"{external_plugins[0]}:{name}" for name in reward_funcs]}


def rollout_correction(
    rollout_importance_sampling_mode: Literal["token_truncate", "sequence_truncate"] | None = None,
) -> Settings:
    """Sets `rollout_is`."""
    mode = rollout_importance_sampling_mode
    return {"rollout_is": mode.removesuffix("_truncate")} if mode else {}


def images(
    max_pixels: Count | None = None,
    IMAGE_MAX_TOKEN_NUM: Count | None = None,
    IMAGE_MIN_TOKEN_NUM: Count | None = None,
    MAX_PIXELS: Count = 16384 * TOKEN_AREA,
    MIN_PIXELS: Count = 4 * TOKEN_AREA,
    image_min_pixels: Count | None = None,
    image_max_pixels: Count | None = None,
) -> Settings:
    """Sets the image limits, at 1,024 pixels a token. Images are resized by the rule of qwen-vl-utils,
    through `image_options`."""
    most = _area(IMAGE_MAX_TOKEN_NUM, MAX_PIXELS)
    least = image_min_pixels or _area(IMAGE_MIN_TOKEN_NUM, MIN_PIXELS)
    return image_settings(least, image_max_pixels or min(most, max_pixels or most))


def media_folder(ROOT_IMAGE_DIR: str | None = None) -> Settings:
    """Sets `media_dir`."""
    return {"media_dir": ROOT_IMAGE_DIR} if ROOT_IMAGE_DIR else {}


def boxes(QWENVL_BBOX_FORMAT: Literal["legacy", "new"] = "legacy") -> Settings:
    """`legacy` sets `box_format: tokens`, and `new` sets `list`."""
    return {"box_format": "tokens" if QWENVL_BBOX_FORMAT == "legacy" else "list"}


def videos(
    VIDEO_MAX_TOKEN_NUM: Count | None = None,
    VIDEO_MIN_TOKEN_NUM: Count | None = None,
    VIDEO_MAX_PIXELS: Count = 768 * TOKEN_AREA,
    VIDEO_MIN_PIXELS: Count = 128 * TOKEN_AREA,
    FPS: float = 2.0,
    FPS_MIN_FRAMES: Count = MIN_FRAMES,
    FPS_MAX_FRAMES: Count = MAX_FRAMES,
    video_min_pixels: Count | None = None,
    video_max_pixels: Count | None = None,
) -> Settings:
    """Sets the video limits, `video_fps` and `video_maxlen`. Videos are sampled and resized by the rule of
    qwen-vl-utils, through `video_options`."""
    least = video_min_pixels or _area(VIDEO_MIN_TOKEN_NUM, VIDEO_MIN_PIXELS)
    most = video_max_pixels or max(_area(VIDEO_MAX_TOKEN_NUM, VIDEO_MAX_PIXELS), int(1.05 * least))
    settings = video_settings(min(least, most), most, min_frames=min(FPS_MIN_FRAMES, FPS_MAX_FRAMES))
    return settings | {"video_fps": FPS, "video_maxlen": FPS_MAX_FRAMES}


def _area(tokens: int | None, pixels: int) -> int:
    return (tokens or pixels // TOKEN_AREA) * TOKEN_AREA
