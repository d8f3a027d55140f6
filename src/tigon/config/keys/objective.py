"""The keys of DPO and GRPO, and of the generation and rewards that GRPO and evaluation share."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue

from tigon.config.keys.types import (
    COMMA_SEPARATED,
    Count,
    CountOrAuto,
    Integer,
    Names,
    NonNegative,
    Positive,
    Section,
)
from tigon.config.step_settings import Correction, PreferenceLoss


class DpoKeys(Section):
    """DPO

    These keys apply under `stage: dpo`. The guide is docs/dpo.md.
    """

    pref_loss: PreferenceLoss = "sigmoid"
    """The preference loss: `sigmoid`, `hinge`, `ipo` or `kto_pair`, or `orpo` or `simpo`, which need no
    reference model."""
    pref_beta: Positive = 0.1
    """The loss's beta."""
    pref_ftx: NonNegative = 0.0
    """The weight of an added SFT loss on the chosen reply."""
    dpo_label_smoothing: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """Label smoothing for the `sigmoid` loss, up to 0.5."""
    simpo_gamma: float = 0.5
    """The target margin of the `simpo` loss."""


class ReferenceKeys(Section):
    """Reference model

    DPO uses a reference model, and so does GRPO with `kl_loss_coef`. The guide is
    docs/dpo.md#the-reference-model.
    """

    ref_model: str | None = None
    """A model or an adapter. If unset, the reference is the model as the run starts, including any
    `adapter_name_or_path`."""
    ref_model_adapters: str | None = None
    """Adapters to merge into `ref_model`, or else into `model_name_or_path`, to make the reference."""


class GenerationKeys(Section):
    """Generation

    These keys apply to GRPO's rollouts and to evaluation by generating. The guide is docs/generating.md.
    """

    max_new_tokens: Annotated[Count, Field(le=2**20)] = 512
    """The most tokens in a completion."""
    temperature: Annotated[NonNegative, Field(le=1e6)] = 1.0
    """The sampling temperature."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample only from the likeliest tokens that add up to this probability. It applies after `top_k`."""
    top_k: Annotated[Integer, Field(ge=-1)] = 0
    """Sample only from this many of the likeliest tokens. 0 and -1 mean all of them."""
    repetition_penalty: Annotated[float, Field(ge=1e-3, le=1e3)] = 1.0
    """Divides the positive logits, and multiplies the negative ones, of every token that is already in the
    prompt or the completion, as in transformers. 1 is none. GRPO refuses any other value."""
    rollout_batch_size: CountOrAuto = "auto"
    """The most sequences that a rank decodes at once. `auto` means 256. Fewer run if memory is short."""
    predict_with_generate: bool = False
    """Under `stage: sft`, each evaluation also generates the last reply of every held-out chat, and scores
    it."""
    do_sample: bool = False
    """Sample in evaluation and in `tigon generate`, instead of decoding greedily. Rollouts always sample."""


class RewardKeys(Section):
    """Rewards

    The guide is docs/grpo.md#rewards.
    """

    reward_function: Names = ()
    """One or more of `exact_match`, `boxed_math`, `format`, `cer`, `rouge`, `box_iou` and `file.py:function`.
    GRPO requires it. Elsewhere completions are scored by `exact_match` if it and `eval_metrics` are unset."""
    reward_weights: Annotated[tuple[float, ...], COMMA_SEPARATED] | None = None
    """Each reward's weight in their sum. If unset, every weight is 1."""
    reward_kwargs: dict[str, JsonValue] | None = None
    """Extra keyword arguments for your reward functions, as any JSON values. Text among them is treated as
    secret, so it is never printed or saved."""
    reward_timeout: Annotated[Positive, Field(le=10**6)] = 60.0
    """The seconds that one call of a reward function may take."""
    reward_workers: Annotated[Count, Field(le=256)] = 4
    """The worker processes for each of your reward functions, on each rank."""


class GrpoKeys(Section):
    """GRPO

    These keys apply under `stage: grpo`. The guide is docs/grpo.md.
    """

    num_generations: Annotated[Count, Field(le=4096)] = 8
    """The completions to sample for each prompt. In `tigon generate` the default is 1."""
    num_mini_batches: Annotated[Count, Field(le=4096)] = 1
    """A step's prompts are split into this many optimizer updates."""
    num_iterations: Annotated[Count, Field(le=4096)] = 1
    """How many times all of a step's updates are made, on the same completions."""
    scale_rewards: bool = True
    """The advantage is (reward - group mean) / (the group's sample standard deviation + 1e-6). If false, it
    is only the difference."""
    clip_ratio_low: Annotated[float, Field(gt=0, le=1)] = 0.2
    """The probability ratio is clipped from below at 1 minus this."""
    clip_ratio_high: Positive = 0.2
    """The probability ratio is clipped from above at 1 plus this."""
    clip_ratio_c: Annotated[float, Field(gt=1)] | None = 3.0
    """The dual clip, which bounds the ratio where the advantage is negative. `null` turns it off."""
    kl_loss_coef: NonNegative = 0.0
    """The weight of the KL penalty, by the k3 estimator. A reference model exists only if this is set."""
    entropy_coeff: float = 0.0
    """The weight of an entropy bonus."""
    loss_agg_mode: Literal["token-mean", "seq-mean-token-mean"] = "token-mean"
    """`token-mean` averages over a mini-batch's tokens, on all ranks. `seq-mean-token-mean` averages within
    each completion first."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """`token` gives each token its own ratio. `sequence` gives it the geometric mean of its completion's
    ratios (GSPO)."""
    rollout_is: Correction | None = None
    """Importance sampling, for each `token` or each `sequence`: the policy loss is weighted by the training
    pass's probability over the rollout's. `none` turns it off."""
    rollout_is_threshold: Positive = 2.0
    """The cap on that importance weight."""
    rollout_is_batch_normalize: bool = False
    """Divide the capped importance weight by its mean over the step."""
    rollout_ratio_bounds: Annotated[tuple[NonNegative, ...], COMMA_SEPARATED] | None = None
    """Two bounds, such as `0.6,1.6`. A token is dropped from the loss if its rollout probability over its
    training probability lies outside them, as with verl's `token_k1`."""
    replay_routing: bool = False
    """Training passes use the experts that the rollout chose. The reference model chooses its own."""
    log_completions: Annotated[Integer, Field(ge=0)] = 1
    """How many of rank 0's groups are written to `completions.jsonl` at each logged step."""
