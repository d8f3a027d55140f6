"""The config of `tigon train`, and the settings that are derived from its keys.

Names and defaults are LLaMA-Factory's wherever it has the same setting. The keys of a training config are
declared in `tigon.config.keys`.
"""

import math
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import model_validator

from tigon.config.checks import contradictions
from tigon.config.keys.data import DatasetKeys, LoaderKeys, MediaKeys, TemplateKeys
from tigon.config.keys.model import LoraKeys, MethodKeys, ModelKeys
from tigon.config.keys.objective import DpoKeys, GenerationKeys, GrpoKeys, ReferenceKeys, RewardKeys
from tigon.config.keys.output import CheckpointKeys, EvaluationKeys, HubKeys, OutputKeys
from tigon.config.keys.training import BatchKeys, DeviceKeys, LossKeys, OptimizerKeys, ParallelKeys
from tigon.config.mock_data import MOCK, own_mock
from tigon.config.secrets import without_secrets
from tigon.config.stages import rolls_out
from tigon.config.step_settings import (
    LastLayers,
    Lora,
    Precision,
)
from tigon.errors import SharedError
from tigon.runtime.files import expand_home, read_cache_description
from tigon.runtime.storage import is_incomplete

# With the tokenizer, these decide which tokens a row gives.
TOKENIZING_KEYS = (
    *("template", "default_system", "tool_format", "enable_thinking", "preserve_thinking"),
    *("reasoning_effort", "mask_history", "train_on_prompt", "ignore_empty_think", "cutoff_len"),
    *("overlong_samples", "box_format", "image_options", "video_options"),
    *(
        "image_min_pixels",
        "image_max_pixels",
        "video_min_pixels",
        "video_max_pixels",
        "video_fps",
        "video_maxlen",
    ),
)


class TranslationSummary(NamedTuple):
    """What a run tells the user about the translation of another trainer's arguments."""

    dialect: str
    lines: tuple[str, ...]
    implied_keys: frozenset[str]  # The dialect set these, and no argument stands for one of them alone.


# pydantic collects fields from the last base to the first, so a saved config and docs/config.md list these
# sections from the bottom up.
class TrainConfig(
    HubKeys,
    EvaluationKeys,
    CheckpointKeys,
    OutputKeys,
    ParallelKeys,
    DeviceKeys,
    LossKeys,
    OptimizerKeys,
    BatchKeys,
    GrpoKeys,
    RewardKeys,
    GenerationKeys,
    ReferenceKeys,
    DpoKeys,
    MediaKeys,
    TemplateKeys,
    LoaderKeys,
    DatasetKeys,
    LoraKeys,
    MethodKeys,
    ModelKeys,
):
    """The validated config of a training run."""

    _translation: TranslationSummary | None = None

    @model_validator(mode="before")
    @classmethod
    def _inherit_from_cache(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Without `dataset`, a token cache supplies its settings, so that the model is saved with them."""
        if given.get("dataset") or not isinstance(folder := given.get("tokenized_path"), str | Path):
            return given
        description = read_cache_description(expand_home(folder)) or {}
        stored = description.get("made_from", {}).get("settings", {})
        changed = (
            key for key in TOKENIZING_KEYS if key in stored and stored[key] != cls.model_fields[key].default
        )
        return {key: stored[key] for key in changed} | given

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if problem := next(contradictions(self), None):
            raise ValueError(problem)
        return self

    @property
    def translation(self) -> TranslationSummary | None:
        """How the settings were translated from another trainer's arguments, if they were."""
        return self._translation

    def with_translation(self, translation: TranslationSummary | None) -> Self:
        self._translation = translation
        return self

    def split_global_batch(self, data_ranks: int) -> tuple[int, int] | None:
        """Returns the micro-batch size and the accumulation steps, if `global_batch_size` decides them."""
        if (total := self.global_batch_size) is None:
            return None
        size = self.per_device_train_batch_size if self.micro_batch_size == "auto" else self.micro_batch_size
        if self.micro_batch_size == "auto" and "per_device_train_batch_size" not in self.model_fields_set:
            size = 1 if total % data_ranks else math.gcd(size, total // data_ranks)
        accumulation, left = divmod(total, size * data_ranks)
        at_once = f"{data_ranks} data-parallel ranks x a micro-batch of {size}"
        if left:
            raise SharedError(
                f"global_batch_size ({total}) is not a multiple of {at_once}. Change it, micro_batch_size or "
                "the number of processes."
            )
        given = self.gradient_accumulation_steps
        if "gradient_accumulation_steps" in self.model_fields_set and given != accumulation:
            raise SharedError(
                f"global_batch_size ({total}) takes {accumulation} rounds of {at_once}, but "
                f"gradient_accumulation_steps is {given}. Set only global_batch_size."
            )
        return size, accumulation

    def public_settings(self) -> dict[str, Any]:
        """Returns every setting as JSON, without secrets, since checkpoints and dashboards are shared."""
        return without_secrets(self.model_dump(mode="json"))

    @property
    def is_mock(self) -> bool:
        """Whether the run trains on random samples."""
        return self.dataset == (MOCK,) and not own_mock(self.dataset_dir)

    @property
    def benchmark_marks(self) -> list[str]:
        """The benchmark settings, if any, that make the run's losses and weights meaningless."""
        return ["mock data"] * self.is_mock + ["forced router balance"] * self.force_router_balance

    @property
    def step_precision(self) -> Precision:
        """The precision in which the weights and the optimizer state are stored."""
        if self.pure_bf16:
            return "pure_bf16"
        return "bf16" if self.bf16 or self.gemm_format or self.precision == "bf16" else "fp32"

    @property
    def gemm_format(self) -> Literal["fp8", "mxfp8"] | None:
        """The GEMMs' number format, if it has fewer bits than the weights."""
        return (
            "mxfp8" if self.precision == "mxfp8" else "fp8" if self.fp8 or self.precision == "fp8" else None
        )

    @property
    def method(self) -> Lora | LastLayers | None:
        """The fine-tuning method, or None for full fine-tuning."""
        if self.finetuning_type == "freeze":
            return LastLayers(
                self.freeze_trainable_layers, self.freeze_trainable_modules, self.freeze_extra_modules or ()
            )
        if self.finetuning_type == "full":
            return None
        return Lora(
            targets=self.lora_target,
            rank=self.lora_rank,
            alpha=self.lora_alpha or 2 * self.lora_rank,
            dropout=self.lora_dropout,
            rank_stabilized=self.use_rslora,
            dora=self.use_dora,
            b_rate_factor=self.loraplus_lr_ratio or 1.0,
            whole_modules=self.additional_target or (),
            base_bits=self.quantization_bit,
        )

    @property
    def evaluates(self) -> bool:
        """Whether the run evaluates. It does if there is held-out data, unless `do_eval` is false."""
        if self.do_eval or self.eval_on_start or self.eval_strategy != "no":
            return True
        if "do_eval" in self.model_fields_set:
            return False
        if self.tokenized_path and self.reads_cache:
            return any(path.parent.name != "train" for path in self.tokenized_path.glob("*/state.json"))
        return bool(self.eval_dataset or self.val_size)

    @property
    def logs_completions(self) -> bool:
        """Whether the run writes some of its rollouts to a file."""
        return rolls_out(self.stage) and self.log_completions > 0

    @property
    def generates(self) -> bool:
        """Whether the run decodes completions, for rollouts or for evaluation."""
        return rolls_out(self.stage) or self.predict_with_generate

    @property
    def reads_cache(self) -> bool:
        """Whether `tokenized_path` already holds a token cache, which then replaces the datasets."""
        folder = self.tokenized_path
        return bool(folder and folder.is_dir() and any(folder.iterdir()) and not is_incomplete(folder))

    @property
    def shuffle_seed(self) -> int | None:
        """The seed that orders the samples, or None if they keep their files' order."""
        if self.disable_shuffling:
            return None
        return self.seed if self.data_seed is None else self.data_seed
