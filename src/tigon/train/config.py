"""The settings of a run. Names and defaults are LLaMA-Factory's wherever it has the same setting."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from tigon.data.files import expand_home
from tigon.train.settings import LastLayers, Lora, OffloadSetting, Precision, RecomputeSetting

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


def _split_commas(value: object) -> object:
    return [name.strip() for name in value.split(",") if name.strip()] if isinstance(value, str) else value


def _expand_exponent(value: object) -> object:
    """Lets a whole number be written as 1e6, which pydantic reads only as a float."""
    try:
        return float(value) if isinstance(value, str) and "e" in value.lower() else value
    except ValueError:
        return value


def _one_device(value: object) -> object:
    if str(value) not in ("auto", "1"):
        raise ValueError("training runs on one device for now. Use auto or 1")
    return 1


Whole = Annotated[int, BeforeValidator(_expand_exponent), Field(lt=2**63)]
Count = Annotated[Whole, Field(gt=0)]
Seed = Annotated[Whole, Field(ge=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Names = Annotated[tuple[str, ...], BeforeValidator(_split_commas)]
Interval = Annotated[float, Field(gt=0)]  # In steps, or below 1 a share of the run.
Strategy = Literal["no", "steps", "epoch"]
UserPath = Annotated[Path, AfterValidator(expand_home)]
ParallelSize = Annotated[int, BeforeValidator(_one_device)]
SchedulerArgument = Annotated[int | float | str, Field(union_mode="left_to_right")]


class TrainConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())

    # Model and method
    model_name_or_path: Annotated[str, Field(min_length=1)]
    stage: Literal["sft"] = "sft"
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
    freeze_trainable_layers: Whole = 2
    freeze_trainable_modules: Annotated[Names, Field(min_length=1)] = ("all",)
    freeze_extra_modules: Names | None = None

    # Data
    dataset: Annotated[Names, Field(min_length=1)]
    dataset_dir: UserPath = Path("data")
    media_dir: UserPath | None = None
    cutoff_len: Count = 2048
    max_samples: Count | None = None
    image_min_pixels: Annotated[Count, Field(le=8192 * 8192)] = 32 * 32
    image_max_pixels: Count = 768 * 768
    disable_shuffling: bool = False
    seed: Seed = 42
    data_seed: Seed | None = None
    dataloader_num_workers: Annotated[Whole, Field(ge=0)] = 0

    # Length of the run
    per_device_train_batch_size: Count = 8
    gradient_accumulation_steps: Count = 1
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
    moe_aux_loss_coef: NonNegative | None = None

    # Device, precision and memory
    use_cpu: bool = False
    bf16: bool = False
    pure_bf16: bool = False
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    gradient_checkpointing: bool = False
    cuda_graphs: bool = True
    full_determinism: bool = False
    recompute: RecomputeSetting = "auto"
    offload: OffloadSetting = "auto"
    expert_parallel_size: ParallelSize = 1
    context_parallel_size: ParallelSize = 1
    pipeline_parallel_size: ParallelSize = 1
    tensor_parallel_size: ParallelSize = 1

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

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.image_min_pixels > self.image_max_pixels:
            raise ValueError(
                f"image_min_pixels ({self.image_min_pixels}) is above image_max_pixels "
                f"({self.image_max_pixels}). Change one of them"
            )
        if self.precision == "fp32" and (self.bf16 or self.pure_bf16):
            switch = "pure_bf16" if self.pure_bf16 else "bf16"
            raise ValueError(f"precision: fp32 contradicts {switch}: true. Remove one of them")
        if self.finetuning_type == "freeze" and not self.freeze_trainable_layers:
            raise ValueError("freeze_trainable_layers is 0. Use n for the last n layers, or -n for the first")
        for key in ("warmup_steps", "logging_steps", "save_steps", "eval_steps"):
            if (steps := getattr(self, key) or 0) > 1 and steps % 1:
                raise ValueError(f"{key}: {steps} must be a whole number, or a share of the run below 1")
        return self

    @property
    def step_precision(self) -> Precision:
        if self.pure_bf16:
            return "pure_bf16"
        return "bf16" if self.bf16 or self.precision == "bf16" else "fp32"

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
    export_dir: UserPath
    export_size: Annotated[float, Field(gt=0, le=10**6)] = 5  # GB in a shard
    overwrite_output_dir: bool = False
