"""What one training step needs to know."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

Precision = Literal["fp32", "bf16", "pure_bf16"]
RecomputeSetting = Literal["auto", "none", "mlp", "products", "layer"]
OffloadSetting = Literal["auto", "none", "activations", "optimizer", "all"]


@dataclass(frozen=True)
class Lora:
    targets: tuple[str, ...] = ("all",)
    rank: int = 8
    alpha: float = 16
    dropout: float = 0.0
    rank_stabilized: bool = False
    dora: bool = False
    b_rate_factor: float = 1.0  # LoRA+
    whole_modules: tuple[str, ...] = ()  # Trained in full, and saved with the adapter.
    start: Path | None = None  # An adapter to go on from, which then decides all but the learning rates.
    base_bits: int | None = None  # of the frozen weights, if they are quantised
    start_is_in_reference: bool = True  # If not, the reference is the model under that adapter.


@dataclass(frozen=True)
class SftSettings:
    """The settings of the loss of `stage: sft`."""

    dft: bool = False  # Whether each token's loss is weighted by the token's own probability.


PreferenceLoss = Literal["sigmoid", "hinge", "ipo", "kto_pair", "orpo", "simpo"]


@dataclass(frozen=True)
class Preference:
    loss: PreferenceLoss = "sigmoid"
    beta: float = 0.1
    sft_weight: float = 0.0
    label_smoothing: float = 0.0
    simpo_gamma: float = 0.5

    @property
    def needs_reference(self) -> bool:
        return self.loss not in ("orpo", "simpo")


Correction = Literal["none", "token", "sequence"]


class PolicyTerms(NamedTuple):
    """As in csrc/kernels/policy/policy.h."""

    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float = 3.0  # 0 for none
    kl_weight: float = 0.0
    entropy_weight: float = 0.0
    by_sequence: bool = False  # GSPO's ratio


@dataclass(frozen=True)
class Policy:
    terms: PolicyTerms = PolicyTerms()  # noqa: RUF009
    temperature: float = 1.0
    scales_rewards: bool = True
    means_by_sequence: bool = False
    mini_batches: int = 1
    iterations: int = 1
    correction: Correction = "none"
    correction_cap: float = 2.0
    normalizes_correction: bool = False
    ratio_bounds: tuple[float, float] | None = (
        None  # on a token's probability in the rollout, over that in training
    )

    @property
    def needs_old(self) -> bool:
        """Whether all completions are scored before the first update. If not, its own pass serves."""
        return self.mini_batches * self.iterations > 1 or self.correction != "none" or bool(self.ratio_bounds)


def compares(preference: Preference | None, policy: Policy | None) -> bool:
    """Whether a reference model runs."""
    return bool((preference and preference.needs_reference) or (policy and policy.terms.kl_weight))


@dataclass(frozen=True)
class LastLayers:
    count: int = 2  # The first ones, if negative.
    modules: tuple[str, ...] = ("all",)
    extra_modules: tuple[str, ...] = ()


@dataclass(frozen=True)
class StepSettings:
    method: Lora | LastLayers | None = None  # None trains whole parts.
    preference: Preference | None = None
    policy: Policy | None = None
    dynamic_loss: bool = False
    precision: Precision = "bf16"
    fp8: bool = False  # for the products; `precision` still says how weights and the optimizer are held
    learning_rate: float = 5e-5
    vision_lr: float | None = None
    merger_lr: float | None = None
    weight_decay: float = 0.0
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_epsilon: float = 1e-8
    max_grad_norm: float = 1.0
    label_smoothing: float = 0.0
    moe_aux_loss_coef: float = 0.0
    freeze_vision_tower: bool = True
    freeze_multi_modal_projector: bool = True
    # The deepstack mergers belong to the tower, as in LLaMA-Factory, unless this moves them.
    deepstack_is_projector: bool = False
    freeze_language_model: bool = False
    recompute: RecomputeSetting = "auto"
    offload: OffloadSetting = "auto"
    prefers_host_optimizer: bool = False  # Under `auto`, even if all would fit without.
    cuda_graphs: bool = True
    deterministic: bool = False
    seed: int = 42

    @property
    def needs_reference(self) -> bool:
        return compares(self.preference, self.policy)

    @property
    def reference_has_adapter(self) -> bool:
        """Whether a reference that shares the model's frozen weights needs a frozen copy of the adapter."""
        lora = self.method
        return (
            self.needs_reference
            and isinstance(lora, Lora)
            and bool(lora.start)
            and lora.start_is_in_reference
        )
