"""The keys that set the batch, the optimizer, the precision and the parallel layout."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from tigon.config.keys.types import (
    COMMA_SEPARATED,
    Count,
    CountOrAuto,
    Fraction,
    Integer,
    NonNegative,
    Positive,
    Section,
)
from tigon.config.step_settings import OffloadSetting, RecomputeSetting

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
SchedulerArgument = Annotated[int | float | str, Field(union_mode="left_to_right")]


def _unless_all_auto(stages: tuple[object, ...]) -> tuple[object, ...]:
    return () if stages == ("auto",) else stages


class BatchKeys(Section):
    """Batch size and run length

    The guide is docs/training.md#batch-size.
    """

    per_device_train_batch_size: Count = 8
    """The samples, pairs or packed rows in a micro-batch."""
    gradient_accumulation_steps: Count = 1
    """The micro-batches in a step. An epoch's last step may have fewer."""
    micro_batch_size: CountOrAuto = "auto"
    """The samples, or under GRPO the completions, that actually run in one pass. `auto` lets the planner
    regroup a step's samples."""
    global_batch_size: Count | None = None
    """The samples, or under GRPO the prompts, in a step over all ranks. The accumulation is derived from
    it."""
    num_train_epochs: Annotated[float, Field(gt=0, le=10**9)] = 3.0
    """The passes over the data. It may be a fraction."""
    max_steps: Annotated[Integer, Field(ge=-1)] = -1
    """The number of steps. A positive value overrides `num_train_epochs`."""


class OptimizerKeys(Section):
    """Optimizer

    The optimizer is always AdamW.
    """

    learning_rate: NonNegative = 5e-5
    """The peak learning rate."""
    vision_lr: NonNegative | None = None
    """A separate peak learning rate for the vision tower."""
    merger_lr: NonNegative | None = None
    """A separate peak learning rate for the merger."""
    lr_scheduler_type: SchedulerName = "linear"
    """One of transformers' schedules: `linear`, `cosine`, `cosine_with_restarts`, `cosine_with_min_lr`,
    `cosine_warmup_with_min_lr`, `polynomial`, `constant`, `constant_with_warmup`, `inverse_sqrt` or
    `warmup_stable_decay`."""
    lr_scheduler_kwargs: dict[str, SchedulerArgument] | None = None
    """Arguments for that schedule, such as `{min_lr: 1e-6}`."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The fraction of the run that warms up."""
    warmup_steps: NonNegative = 0
    """The steps that warm up, or below 1 the fraction of the run. A positive value overrides
    `warmup_ratio`."""
    weight_decay: NonNegative = 0.0
    """The weight decay. It is not applied to norms, biases or Qwen3.5's decay rates."""
    adam_beta1: Fraction = 0.9
    """The decay rate of the first moment."""
    adam_beta2: Fraction = 0.999
    """The decay rate of the second moment."""
    adam_epsilon: Positive = 1e-8
    """The term that is added to the update's denominator."""
    max_grad_norm: NonNegative = 1.0
    """The norm to which gradients are clipped. 0 turns clipping off."""


class LossKeys(Section):
    """Loss"""

    label_smoothing_factor: Fraction = 0.0
    """Label smoothing for the cross-entropy loss."""
    use_dft_loss: bool = False
    """Weight each token's loss by its own probability (dynamic fine-tuning, DFT)."""
    moe_aux_loss_coef: NonNegative | None = None
    """The weight of the MoE routers' load-balancing loss."""
    force_router_balance: bool = False
    """For benchmarks on `dataset: mock` only: give every expert the same load. See docs/recipes.md."""


class DeviceKeys(Section):
    """Device, precision and memory

    The guides are docs/training.md#precision and docs/training.md#memory.
    """

    use_cpu: bool = False
    """Run on the CPU even if there is a GPU."""
    bf16: bool = False
    """Compute in bf16, with fp32 master weights."""
    pure_bf16: bool = False
    """Keep the weights and the optimizer state in bf16, with stochastic rounding."""
    fp8: bool = False
    """Run GEMMs in FP8 where it is faster, and the rest as under `bf16` or `pure_bf16`. See docs/fp8.md."""
    precision: Literal["auto", "fp32", "bf16", "fp8", "mxfp8"] = "auto"
    """`auto` follows the three switches above, and trains in fp32 if none is set. It may also be `fp32`,
    `bf16`, `fp8`, or `mxfp8`, which is the FP8 of Blackwell GPUs."""
    gradient_checkpointing: bool = False
    """On the CPU, this makes `recompute: auto` mean `layer`. On a GPU it has no effect, because `auto`
    recomputes whatever does not fit."""
    cuda_graphs: bool = True
    """Replay the layers of small micro-batches, and decoding steps, from CUDA graphs. Training uses none
    while anything is recomputed or offloaded."""
    share_prefixes: bool = True
    """Compute once what the samples of a micro-batch begin with alike, such as a prompt and its images."""
    full_determinism: bool = False
    """Make a run repeat bit for bit. Attention's backward pass is then slower."""
    recompute: RecomputeSetting = "auto"
    """What the backward pass recomputes. `auto` chooses for each layer and micro-batch; `none`, `mlp`,
    `products` or `layer` sets one level for all."""
    offload: OffloadSetting = "auto"
    """What is kept in host memory: `none`, `activations`, `optimizer` or `all`. `auto` offloads only when
    that is needed or faster."""


class ParallelKeys(Section):
    """Parallelism

    The planner chooses every size that is `auto`. The guide is docs/distributed.md.
    """

    expert_parallel_size: CountOrAuto = "auto"
    """The ranks over which the routed experts are spread (EP)."""
    context_parallel_size: CountOrAuto = "auto"
    """The ranks that split each micro-batch's tokens (CP)."""
    pipeline_parallel_size: CountOrAuto = "auto"
    """The ranks that split the layers (PP)."""
    tensor_parallel_size: CountOrAuto = "auto"
    """The ranks that split attention, dense MLPs and the vocabulary (TP)."""
    data_shard_size: CountOrAuto = "auto"
    """The ranks over which FSDP2 shards weights, gradients and optimizer state. 1 replicates them."""
    virtual_pipeline_size: CountOrAuto = "auto"
    """The interleaved stages on each pipeline rank (VP)."""
    pipeline_layers: Annotated[
        tuple[CountOrAuto, ...], COMMA_SEPARATED, AfterValidator(_unless_all_auto)
    ] = ()
    """The layers of each pipeline stage, which need not be equal. One `auto` shares out the rest evenly, as
    in `10,auto,12`. If unset, the planner chooses."""
    ddp_backend: Literal["nccl", "gloo"] | None = None
    """If unset, GPUs use `nccl` and the CPU uses `gloo`. `gloo` also lets processes share one GPU, for trials
    without a pipeline."""
    stall_timeout: Annotated[float, Field(ge=1, le=10**6)] = 600
    """The seconds without progress after which all ranks stop."""
