"""The arguments of qwen-vl-finetune, the training code in Qwen's own Qwen3-VL repository."""

import ast
from pathlib import Path

from tigon.config.dialects.rules import (
    LONGEST_CONTEXT,
    Dialect,
    Settings,
    Unsupported,
    no_effect,
    renamed,
    unsupported,
)
from tigon.config.dialects.trainer import TRAINER
from tigon.config.keys.types import Count, Names
from tigon.runtime.files import read_text

_REGISTRY = Path("qwenvl/data/__init__.py")


def _datasets(dataset_use: Names = ()) -> Settings:
    """Sets `dataset`. A name is looked up in `qwenvl/data/__init__.py` under the working folder, which is
    read but not run, and its `data_path` becomes `media_dir`. Paths work too."""
    registry = _read_registry() if _REGISTRY.is_file() else {}
    datasets, folders = [], set()
    for given in dataset_use:
        name, percent, share = given.partition("%")
        entry = registry.get(name, {})
        datasets.append(entry.get("annotation_path", name) + percent + share)
        folders.add(entry.get("data_path") or "")
    if len(folders := folders - {""}) > 1:
        raise ValueError(
            f"the datasets of dataset_use keep their media in {len(folders)} folders, but media_dir is one. "
            "Put each file in its own media folder, and give the files' paths"
        )
    return {"dataset": datasets} | ({"media_dir": folders.pop()} if folders else {})


def _read_registry() -> dict[str, dict[str, str]]:
    """Reads `data_dict`, as far as it is made of plain text and of names that are assigned before it."""
    assigned: dict[str, object] = {}

    def value_of(node: ast.expr | None) -> object:
        match node:
            case ast.Constant(str(text)) | ast.JoinedStr([ast.Constant(str(text))]):
                return text
            case ast.JoinedStr([]):
                return ""
            case ast.Name(name):
                return assigned.get(name)
            case ast.Dict(keys, values):
                return dict(zip(map(value_of, keys), map(value_of, values), strict=True))
        return None

    try:
        statements = ast.parse(read_text(_REGISTRY)).body
    except SyntaxError as error:
        raise ValueError(f"{_REGISTRY}, line {error.lineno}: not valid Python") from error
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)], value):
                assigned[name] = value_of(value)
    entries = assigned.get("data_dict")
    return {
        name: entry
        for name, entry in (entries.items() if isinstance(entries, dict) else ())
        if isinstance(entry, dict) and all(isinstance(value, str) for value in entry.values())
    }


def _method(
    lora_enable: bool = False,
    lora_r: int = 64,
    lora_alpha: float = 128,
    lora_dropout: float = 0.0,
    tune_mm_llm: bool = False,
    tune_mm_mlp: bool = False,
    tune_mm_vision: bool = False,
) -> Settings:
    """Without `lora_enable`, each `tune_mm_` switch unfreezes its part. With it, only adapters on attention
    train, and a `lora_dropout` of 0 means 0.05, as it does there."""
    if lora_enable:
        return {
            "finetuning_type": "lora",
            "lora_target": "q_proj,k_proj,v_proj,o_proj",
            "lora_rank": lora_r or 64,
            "lora_alpha": lora_alpha or 128,
            "lora_dropout": lora_dropout or 0.05,
        }
    return {
        "finetuning_type": "full",
        "freeze_language_model": not tune_mm_llm,
        "freeze_multi_modal_projector": not tune_mm_mlp,
        "freeze_vision_tower": not tune_mm_vision,
        # The deepstack mergers are frozen with the tower, but train at the projector's rate.
        "deepstack_is_projector": tune_mm_mlp and tune_mm_vision,
    }


def _length(model_max_length: Count = 512, data_flatten: bool = False) -> Settings:
    """Sets `cutoff_len`. Under `data_flatten` nothing is cut, as there. Batches never have padding."""
    return {"cutoff_len": LONGEST_CONTEXT if data_flatten else model_max_length}


def _videos(
    video_min_pixels: Count = 256 * 28 * 28,
    video_max_pixels: Count = 1024 * 28 * 28,
    video_min_frames: Count = 4,
    video_max_frames: Count = 8,
) -> Settings:
    """The pixel limits bound a whole video, so they become `video_options` and limits for each frame.
    `video_max_frames` sets `video_maxlen`."""
    return {
        "video_min_pixels": max(1, video_min_pixels // video_max_frames),
        "video_max_pixels": max(1, video_max_pixels // video_max_frames),
        "video_maxlen": video_max_frames,
        # `total_pixels` counts each pair of frames once.
        "video_options": {"total_pixels": video_max_pixels // 2, "min_frames": video_min_frames},
    }


QWEN_VL_FINETUNE = Dialect(
    "qwen-vl-finetune",
    dict(TRAINER.rules)
    | renamed(
        max_pixels="image_max_pixels",
        min_pixels="image_min_pixels",
        mm_projector_lr="merger_lr",
        vision_tower_lr="vision_lr",
    )
    | no_effect({"qwen-vl-finetune does not read it either": "base_interval"})
    | unsupported(
        {
            Unsupported(
                "reading rows that were packed beforehand",
                advice="Give the file as it was before packing, and set packing and cutoff_len",
            ): "data_packing"
        }
    ),
    (*TRAINER.conversions, _datasets, _method, _length, _videos),
    {"image_min_pixels": 16 * 28 * 28, "image_max_pixels": 576 * 28 * 28},
)
