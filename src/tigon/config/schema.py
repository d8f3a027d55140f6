"""The settings of a run. Names and defaults are LLaMA-Factory's wherever it has the same setting."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator

from tigon.config.secrets import holds_hidden, without_secrets
from tigon.config.step_settings import (
    Correction,
    LastLayers,
    Lora,
    OffloadSetting,
    Policy,
    PolicyTerms,
    Precision,
    Preference,
    PreferenceLoss,
    RecomputeSetting,
    compares,
)
from tigon.data.readers.sources import MOCK, own_mock
from tigon.errors import SharedError
from tigon.runtime.files import CACHE_DESCRIPTION, expand_home, read_json_object

SchedulerName = Literal[
    "linear",
    "cosine",
    "cosine_with_restarts",
    "cosine_with_min_lr",
    "cosine_warmup_with_min_lr",
    "polynomial",
    "constant",
    "constant_with_warmup",
    "inverse_sqrt",
    "warmup_stable_decay",
]

# With the tokenizer, these decide which tokens a row gives.
TOKENIZING_KEYS = (
    *("template", "default_system", "tool_format", "enable_thinking", "preserve_thinking"),
    *("reasoning_effort", "mask_history", "train_on_prompt", "cutoff_len"),
    *(
        "image_min_pixels",
        "image_max_pixels",
        "video_min_pixels",
        "video_max_pixels",
        "video_fps",
        "video_maxlen",
    ),
)


def _split_commas(value: object) -> object:
    return [name.strip() for name in value.split(",") if name.strip()] if isinstance(value, str) else value


def _expand_exponent(value: object) -> object:
    """Lets a whole number be written as 1e6, which pydantic reads only as a float."""
    try:
        return float(value) if isinstance(value, str) and "e" in value.lower() else value
    except ValueError:
        return value


def _count_or_auto(value: object) -> object:
    if value != "auto" and not (str(value).isdecimal() and 0 < int(str(value)) <= 2**20):
        raise ValueError("it must be auto, or a whole number from 1")
    return value


def _four_or_eight(value: object) -> object:
    if str(value).lower() in ("none", "false", "no", "off", "0", "0.0"):
        return None
    if str(value) not in ("4", "8"):
        raise ValueError("it must be 4 or 8")
    return value


def _unless_all_auto(stages: tuple[object, ...]) -> tuple[object, ...]:
    return () if stages == ("auto",) else stages


Whole = Annotated[int, BeforeValidator(_expand_exponent), Field(lt=2**63)]
Count = Annotated[Whole, Field(gt=0)]
Seed = Annotated[Whole, Field(ge=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Names = Annotated[tuple[str, ...], BeforeValidator(_split_commas)]
Interval = Annotated[float, Field(gt=0)]  # In steps, or below 1 a share of the run.
Strategy = Literal["no", "steps", "epoch"]
UserPath = Annotated[Path, AfterValidator(expand_home)]
ParallelSize = Annotated[int | Literal["auto"], BeforeValidator(_count_or_auto)]
SchedulerArgument = Annotated[int | float | str, Field(union_mode="left_to_right")]
Positive = Annotated[float, Field(gt=0)]


class TrainConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())

    # Model and method
    model_name_or_path: Annotated[str, Field(min_length=1)]
    adapter_name_or_path: str | None = None
    allow_other_base: bool = False
    train_from_scratch: bool = False
    add_tokens: Names | None = None
    add_special_tokens: Names | None = None
    resize_vocab: bool = False
    stage: Literal["sft", "pt", "dpo", "grpo"] = "sft"
    finetuning_type: Literal["lora", "full", "freeze"] = "lora"
    freeze_vision_tower: bool = True
    freeze_multi_modal_projector: bool = True
    freeze_language_model: bool = False
    lora_target: Annotated[Names, Field(min_length=1)] = ("all",)
    lora_rank: Annotated[Count, Field(le=4096)] = 8
    lora_alpha: Annotated[float, Field(gt=0)] | None = None
    lora_dropout: Fraction = 0.0
    use_rslora: bool = False
    use_dora: bool = False
    loraplus_lr_ratio: Annotated[float, Field(gt=0)] | None = None
    additional_target: Names | None = None
    quantization_bit: Annotated[int | None, BeforeValidator(_four_or_eight)] = None
    freeze_trainable_layers: Whole = 2
    freeze_trainable_modules: Annotated[Names, Field(min_length=1)] = ("all",)
    freeze_extra_modules: Names | None = None

    # Preference
    pref_loss: PreferenceLoss = "sigmoid"
    pref_beta: Annotated[float, Field(gt=0)] = 0.1
    pref_ftx: NonNegative = 0.0
    dpo_label_smoothing: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    simpo_gamma: float = 0.5
    ref_model: str | None = None
    ref_model_adapters: str | None = None

    # Generating and rewards
    max_new_tokens: Annotated[Count, Field(le=2**20)] = 512
    temperature: Annotated[NonNegative, Field(le=1e6)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[Whole, Field(ge=-1)] = 0
    rollout_batch_size: ParallelSize = "auto"
    predict_with_generate: bool = False
    do_sample: bool = False
    reward_function: Names = ()
    reward_weights: Annotated[tuple[float, ...], BeforeValidator(_split_commas)] | None = None
    reward_kwargs: dict[str, JsonValue] | None = None
    reward_timeout: Annotated[Positive, Field(le=10**6)] = 60.0
    reward_workers: Annotated[Count, Field(le=256)] = 4

    # GRPO
    num_generations: Annotated[Count, Field(le=4096)] = 8
    num_mini_batches: Annotated[Count, Field(le=4096)] = 1
    num_iterations: Annotated[Count, Field(le=4096)] = 1
    scale_rewards: bool = True
    clip_ratio_low: Annotated[float, Field(gt=0, le=1)] = 0.2
    clip_ratio_high: Positive = 0.2
    clip_ratio_c: Annotated[float, Field(gt=1)] | None = 3.0
    kl_loss_coef: NonNegative = 0.0
    entropy_coeff: float = 0.0
    loss_agg_mode: Literal["token-mean", "seq-mean-token-mean"] = "token-mean"
    importance_sampling_level: Literal["token", "sequence"] = "token"
    rollout_is: Correction | None = None
    rollout_is_threshold: Positive = 2.0
    rollout_is_batch_normalize: bool = False
    rollout_ratio_bounds: Annotated[tuple[NonNegative, ...], BeforeValidator(_split_commas)] | None = None
    replay_routing: bool = False
    log_completions: Annotated[Whole, Field(ge=0)] = 1

    # Data
    dataset: Names = ()
    eval_dataset: Names | None = None
    columns: dict[str, str] | None = None
    ignore_columns: Names = ()
    val_size: NonNegative = 0
    allow_eval_overlap: bool = False
    tokenized_path: UserPath | None = None
    max_bad_share: Annotated[float, Field(ge=0, le=1)] = 0.05
    mix_strategy: Literal["concat", "interleave_under", "interleave_over"] = "concat"
    interleave_probs: (
        Annotated[tuple[Annotated[float, Field(gt=0)], ...], BeforeValidator(_split_commas)] | None
    ) = None
    streaming: bool = False
    buffer_size: Count = 16384
    packing: bool | None = None
    neat_packing: bool = False
    template: str | None = None
    default_system: str | None = None
    tool_format: str | None = None
    enable_thinking: bool | None = True
    preserve_thinking: bool = False
    reasoning_effort: str | None = None
    mask_history: bool = False
    train_on_prompt: bool = False
    dataset_dir: UserPath = Path("data")
    media_dir: UserPath | None = None
    cutoff_len: Count = 2048
    max_samples: Count | None = None
    image_min_pixels: Annotated[Count, Field(le=8192 * 8192)] = 32 * 32
    image_max_pixels: Count = 768 * 768
    video_min_pixels: Annotated[Count, Field(le=8192 * 8192)] = 16 * 16
    video_max_pixels: Count = 256 * 256
    video_fps: Annotated[float, Field(gt=0)] = 2.0
    video_maxlen: Count = 128
    allow_urls: bool = False
    disable_shuffling: bool = False
    seed: Seed = 42
    data_seed: Seed | None = None
    preprocessing_num_workers: Count | None = None
    dataloader_num_workers: Annotated[Whole, Field(ge=0)] = 0

    # Length of the run
    per_device_train_batch_size: Count = 8
    gradient_accumulation_steps: Count = 1
    micro_batch_size: ParallelSize = "auto"
    global_batch_size: Count | None = None
    num_train_epochs: Annotated[float, Field(gt=0, le=10**9)] = 3.0
    max_steps: Annotated[Whole, Field(ge=-1)] = -1

    # Optimizer and loss
    learning_rate: NonNegative = 5e-5
    vision_lr: NonNegative | None = None
    merger_lr: NonNegative | None = None
    lr_scheduler_type: SchedulerName = "linear"
    lr_scheduler_kwargs: dict[str, SchedulerArgument] | None = None
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0
    warmup_steps: NonNegative = 0
    weight_decay: NonNegative = 0.0
    adam_beta1: Fraction = 0.9
    adam_beta2: Fraction = 0.999
    adam_epsilon: Annotated[float, Field(gt=0)] = 1e-8
    max_grad_norm: NonNegative = 1.0
    label_smoothing_factor: Fraction = 0.0
    use_dft_loss: bool = False
    moe_aux_loss_coef: NonNegative | None = None
    force_router_balance: bool = False

    # Device, precision and memory
    use_cpu: bool = False
    bf16: bool = False
    pure_bf16: bool = False
    fp8: bool = False
    precision: Literal["auto", "fp32", "bf16", "fp8", "mxfp8"] = "auto"
    gradient_checkpointing: bool = False
    cuda_graphs: bool = True
    full_determinism: bool = False
    recompute: RecomputeSetting = "auto"
    offload: OffloadSetting = "auto"

    # Several processes
    expert_parallel_size: ParallelSize = "auto"
    context_parallel_size: ParallelSize = "auto"
    pipeline_parallel_size: ParallelSize = "auto"
    tensor_parallel_size: ParallelSize = "auto"
    data_shard_size: ParallelSize = "auto"
    virtual_pipeline_size: ParallelSize = "auto"
    pipeline_layers: Annotated[
        tuple[ParallelSize, ...], BeforeValidator(_split_commas), AfterValidator(_unless_all_auto)
    ] = ()
    ddp_backend: Literal["nccl", "gloo"] | None = None
    stall_timeout: Annotated[float, Field(ge=1, le=10**6)] = 600

    # Output
    output_dir: UserPath
    overwrite_output_dir: bool = False
    logging_steps: Interval = 500
    plot_loss: bool = False
    report_to: (
        Annotated[tuple[Literal["none", "tensorboard", "wandb"], ...], BeforeValidator(_split_commas)] | None
    ) = None
    run_name: str | None = None
    logging_dir: UserPath | None = None

    # Checkpoints
    save_strategy: Strategy = "steps"
    save_steps: Interval = 500
    save_total_limit: Count | None = None
    save_only_model: bool = False
    resume_from_checkpoint: Annotated[bool | UserPath | None, Field(union_mode="left_to_right")] = None
    max_skipped_steps: Count = 10

    # Evaluation
    do_eval: bool = False
    eval_strategy: Strategy = "no"
    eval_steps: Interval | None = None
    per_device_eval_batch_size: Count = 8
    load_best_model_at_end: bool = False
    metric_for_best_model: str = "loss"
    greater_is_better: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _inherit_from_cache(cls, given: dict[str, Any]) -> dict[str, Any]:
        """A cache that is named alone brings its own settings, so that the model is saved with them."""
        if given.get("dataset") or not isinstance(folder := given.get("tokenized_path"), str | Path):
            return given
        if not (path := expand_home(folder) / CACHE_DESCRIPTION).is_file():
            return given
        description: Any = read_json_object(path)
        stored = description.get("made_from", {}).get("settings", {})
        changed = (
            key for key in TOKENIZING_KEYS if key in stored and stored[key] != cls.model_fields[key].default
        )
        return {key: stored[key] for key in changed} | given

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if problem := next(self._contradictions(), None):
            raise ValueError(problem)
        return self

    def _contradictions(self) -> Iterator[str]:
        if not self.dataset and not self.reads_cache:
            yield "dataset is missing. Set it to names from dataset_info.json, or to paths of files"
        for kind in ("image", "video"):
            if (least := getattr(self, f"{kind}_min_pixels")) > (most := getattr(self, f"{kind}_max_pixels")):
                yield f"{kind}_min_pixels ({least}) is above {kind}_max_pixels ({most}). Change one of them"
        if self.precision == "fp32" and (self.bf16 or self.pure_bf16):
            switch = "pure_bf16" if self.pure_bf16 else "bf16"
            yield f"precision: fp32 contradicts {switch}: true. Remove one of them"
        if self.fp8 and self.precision in ("fp32", "bf16"):
            yield f"precision: {self.precision} contradicts fp8: true. Remove one of them"
        if self.finetuning_type == "freeze" and not self.freeze_trainable_layers:
            yield "freeze_trainable_layers is 0. Use n for the last n layers, or -n for the first"
        for key in ("warmup_steps", "logging_steps", "save_steps", "eval_steps", "val_size"):
            if (steps := getattr(self, key) or 0) > 1 and steps % 1:
                yield f"{key}: {steps} must be a whole number, or a share below 1"
        if self.adapter_name_or_path and self.finetuning_type != "lora":
            yield "adapter_name_or_path needs finetuning_type: lora. Merge it in with tigon export"
        if self.quantization_bit and (self.finetuning_type != "lora" or self.use_dora):
            yield "quantization_bit is for frozen weights. Set finetuning_type: lora, without DoRA"
        if self.train_from_scratch and self.finetuning_type != "full":
            yield "train_from_scratch needs finetuning_type: full"
        if self.val_size and self.eval_dataset:
            yield "val_size and eval_dataset both give data to evaluate on. Remove one of them"
        if self.interleave_probs and len(self.interleave_probs) != len(self.dataset):
            yield f"interleave_probs has {len(self.interleave_probs)} values for {len(self.dataset)} datasets"
        if self.pipeline_layers.count("auto") > 1:
            yield "pipeline_layers takes auto once, for all the stages that are not given, as in 10,auto,12"
        if self.pipeline_parallel_size not in ("auto", 1) and self.offload in ("activations", "all"):
            yield f"offload: {self.offload} does not work in a pipeline. Use optimizer, and recompute"
        if self.streaming and self.max_steps <= 0:
            yield "streaming cannot know the length of an epoch. Set max_steps"
        if self.streaming and 0 < self.val_size < 1:
            yield "streaming cannot hold out a share. Give val_size as a number of rows"
        if self.streaming and self.tokenized_path:
            yield "tokenized_path stores all the data, which streaming avoids. Remove one of them"
        yield from self._mock_contradictions()
        yield from self._generating_contradictions()
        yield from self._grpo_contradictions() if self.stage == "grpo" else ()

    def _generating_contradictions(self) -> Iterator[str]:
        if self.reward_weights and len(self.reward_weights) != len(self.reward_function):
            yield f"reward_weights needs a value for each of the {len(self.reward_function)} rewards"
        if len(set(self.reward_function)) < len(self.reward_function):
            yield "reward_function names a reward twice. Use reward_weights"
        if not self.generates:
            return
        cause = "stage: grpo" if self.stage == "grpo" else "predict_with_generate"
        if holds_hidden(self.reward_kwargs):
            yield "reward_kwargs comes from a saved config, which hides its text. Give its values again"
        if self.stage in ("pt", "dpo"):
            yield f"predict_with_generate needs stage sft, not {self.stage}. Use tigon generate"
        for key in ("pipeline_parallel_size", "tensor_parallel_size"):
            if getattr(self, key) not in ("auto", 1):
                yield f"{cause} decodes on whole layers, so {key} must be 1. The other sizes are free"
        if self.tokenized_path:
            yield f"{cause} needs the rows' answers, which tokenized_path does not store. Remove it"
        if self.is_mock:
            yield f"{cause} needs real prompts, and dataset is {MOCK}"
        if self.stage == "sft" and not (self.eval_dataset or self.val_size):
            yield "predict_with_generate needs data to evaluate on. Set eval_dataset or val_size"

    def _grpo_contradictions(self) -> Iterator[str]:
        if not self.reward_function:
            yield "stage: grpo needs reward_function. Use exact_match, boxed_math, format or file.py:name"
        if self.num_generations < 2:
            yield "num_generations is 1, but a prompt's completions are compared. Use 2 or more"
        if self.temperature < 1e-3:
            yield f"temperature is {self.temperature:g}, so a prompt's completions would be alike. Raise it"
        if (bounds := self.rollout_ratio_bounds) and not (len(bounds) == 2 and bounds[0] < 1 < bounds[1]):
            yield "rollout_ratio_bounds must be one number below 1 and one above, as in 0.6,1.6"

    def _mock_contradictions(self) -> Iterator[str]:
        if self.force_router_balance and not self.is_mock:
            own = self.dataset == (MOCK,) and own_mock(self.dataset_dir)
            taken = f", which here names your own data in {own}. Rename that" if own else ""
            yield f"force_router_balance is for benchmarks only, so it needs dataset: {MOCK}{taken}"
        names = (*self.dataset, *(self.eval_dataset or ()))
        if MOCK in names and len(names) > 1 and not own_mock(self.dataset_dir):
            yield f"{MOCK} does not mix with other data or with eval_dataset. val_size holds some of it out"
        for key in ("streaming", "tokenized_path") if self.is_mock else ():
            if getattr(self, key):
                yield f"dataset: {MOCK} is made as it is needed, so {key} does not apply. Remove it"
        if self.is_mock and self.stage == "dpo":
            yield f"dataset: {MOCK} has no pairs. Set stage to pt or sft"

    def split_global_batch(self, data_ranks: int) -> tuple[int, int] | None:
        """A micro-batch's units and a rank's micro-batches, if `global_batch_size` decides them."""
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
        """Every setting as JSON, without secrets, since checkpoints and dashboards are shared."""
        return without_secrets(self.model_dump(mode="json"))

    @property
    def is_mock(self) -> bool:
        return self.dataset == (MOCK,) and not own_mock(self.dataset_dir)

    @property
    def benchmark_marks(self) -> list[str]:
        """Why the run's losses and weights mean nothing, if so."""
        return ["mock data"] * self.is_mock + ["forced router balance"] * self.force_router_balance

    @property
    def step_precision(self) -> Precision:
        if self.pure_bf16:
            return "pure_bf16"
        return "bf16" if self.bf16 or self.narrow_format or self.precision == "bf16" else "fp32"

    @property
    def narrow_format(self) -> Literal["fp8", "mxfp8"] | None:
        """Of the products, if they are narrower than the weights."""
        return (
            "mxfp8" if self.precision == "mxfp8" else "fp8" if self.fp8 or self.precision == "fp8" else None
        )

    @property
    def method(self) -> Lora | LastLayers | None:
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
    def preference(self) -> Preference | None:
        if self.stage != "dpo":
            return None
        return Preference(
            self.pref_loss, self.pref_beta, self.pref_ftx, self.dpo_label_smoothing, self.simpo_gamma
        )

    @property
    def policy(self) -> Policy | None:
        if self.stage != "grpo":
            return None
        clips = self.clip_ratio_low, self.clip_ratio_high, self.clip_ratio_c or 0.0
        bounds = self.rollout_ratio_bounds
        return Policy(
            terms=PolicyTerms(
                *clips, self.kl_loss_coef, self.entropy_coeff, self.importance_sampling_level == "sequence"
            ),
            temperature=self.temperature,
            scales_rewards=self.scale_rewards,
            means_by_sequence=self.loss_agg_mode != "token-mean",
            mini_batches=self.num_mini_batches,
            iterations=self.num_iterations,
            correction=self.rollout_is or "none",
            correction_cap=self.rollout_is_threshold,
            normalizes_correction=self.rollout_is_batch_normalize,
            ratio_bounds=(bounds[0], bounds[1]) if bounds else None,
        )

    @property
    def needs_reference(self) -> bool:
        return compares(self.preference, self.policy)

    @property
    def evaluates(self) -> bool:
        """Data that is held out is evaluated at the end, unless `do_eval: false` says otherwise."""
        if self.do_eval or self.eval_strategy != "no":
            return True
        if "do_eval" in self.model_fields_set:
            return False
        if self.tokenized_path and self.reads_cache:
            return any(path.parent.name != "train" for path in self.tokenized_path.glob("*/state.json"))
        return bool(self.eval_dataset or self.val_size)

    @property
    def generates(self) -> bool:
        return self.stage == "grpo" or self.predict_with_generate

    @property
    def packs(self) -> bool:
        asked = self.stage == "pt" if self.packing is None else self.packing
        return self.stage in ("sft", "pt") and (asked or self.neat_packing)

    @property
    def reads_cache(self) -> bool:
        return bool(
            self.tokenized_path and self.tokenized_path.is_dir() and any(self.tokenized_path.iterdir())
        )

    @property
    def shuffle_seed(self) -> int | None:
        if self.disable_shuffling:
            return None
        return self.seed if self.data_seed is None else self.data_seed


class ExportConfig(BaseModel):
    model_config = TrainConfig.model_config

    model_name_or_path: Annotated[str, Field(min_length=1)]
    adapter_name_or_path: str | None = None
    allow_other_base: bool = False
    export_dir: UserPath
    export_size: Annotated[float, Field(gt=0, le=10**6)] = 5  # GB in a shard
    overwrite_output_dir: bool = False
