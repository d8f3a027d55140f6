"""What an objective declares, and what its loss gives the training step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from tigon.config.schema import TrainConfig
from tigon.data.form import DataForm
from tigon.errors import TigonError
from tigon.models.batch import PackedBatch
from tigon.models.passes import PassContext, PassInputs, PassOutputs
from tigon.objectives.custom import REFERENCE, CustomLoss

# Returns a context that yields the reference model. Under LoRA that is the trained model itself, with its
# adapters disabled or swapped for as long as the context is open.
ReferenceModel = Callable[[], AbstractContextManager[Any]]

Packing = Literal["never", "on_request", "by_default"]
_LOSS_TERMS = ("label_smoothing_factor", "use_dft_loss", "pref_ftx", "dpo_label_smoothing")


class LossOutput(NamedTuple):
    """One micro-batch's contribution to the means of a step."""

    loss: Tensor
    accuracy: Tensor
    metrics: dict[str, Tensor]

    @staticmethod
    def zeros(device: torch.device) -> "LossOutput":
        loss, accuracy = torch.zeros(2, device=device)
        return LossOutput(loss, accuracy, {})

    def plus(self, other: "LossOutput", weight: float = 1.0) -> "LossOutput":
        """Returns `self + weight * other`. No gradient flows back to `other`."""

        def added(ours: Tensor, theirs: Tensor) -> Tensor:
            return ours.add(theirs.detach(), alpha=weight)

        metrics = {k: added(self.metrics.get(k, v.new_zeros(())), v) for k, v in other.metrics.items()}
        return LossOutput(
            added(self.loss, other.loss), added(self.accuracy, other.accuracy), {**self.metrics, **metrics}
        )


# The training step also reads the outputs of the pass: the routers' loads, and what the next stage receives.
LossAndOutputs = tuple[LossOutput, PassOutputs]


class Loss(Protocol):
    """Runs the model on a micro-batch and returns what the step minimises."""

    def count(self, batch: PackedBatch) -> int:
        """Returns how many of the things that the loss averages over, such as tokens, `batch` holds."""

    def compute(self, model: Any, inputs: PassInputs, context: PassContext, total: int) -> LossAndOutputs:
        """Returns the micro-batch's sums divided by `total`, which is `count` summed over the whole step.

        The losses of the ranks that share the micro-batch add up to that. In a pipeline, every stage but
        the last returns zeros.
        """


@dataclass(frozen=True)
class Objective(ABC):
    """One value of the `stage` key: everything that the rest of Tigon needs to know about it.

    A subclass's fields are the settings of its loss. It holds no tensors, so it is cheap to make and may be
    asked before any weights are loaded.
    """

    custom_loss: CustomLoss | None = field(default=None, kw_only=True)  # It replaces the objective's own.

    stage: ClassVar[str]
    data_form: ClassVar[DataForm]
    # Whether several samples are packed into rows of `cutoff_len` tokens, which a batch size then counts.
    packing: ClassVar[Packing] = "never"
    # Whether a step samples completions of its prompts and trains on those. A batch size then counts prompts.
    rolls_out: ClassVar[bool] = False
    # Whether `Loss.count` counts tokens, as opposed to samples or pairs.
    averages_over_tokens: ClassVar[bool] = True
    # LoRA's dropout is turned off where two passes over the same tokens must agree.
    allows_dropout: ClassVar[bool] = True
    # The evaluation metric that ranks checkpoints while `metric_for_best_model` has its default, `loss`.
    best_metric: ClassVar[str] = "loss"

    @classmethod
    @abstractmethod
    def from_config(cls, config: TrainConfig) -> Self:
        """Reads the objective's settings from its config keys."""

    @abstractmethod
    def build_loss(self, reference: ReferenceModel | None) -> Loss:
        """Returns the loss. `reference` is given if and only if the objective `needs_reference`."""

    @property
    def needs_reference(self) -> bool:
        """Whether the loss compares the model with a frozen reference model."""
        return False

    @property
    def forward_passes(self) -> int:
        """The number of forward passes in one `Loss.compute`. A pipeline sends the activations of each."""
        return 1 + self.needs_reference

    @property
    def no_grad_passes(self) -> int:
        """The number of forward passes that a step runs over each sample beside the one that trains."""
        return self.forward_passes - 1

    @property
    def needs_log_probs(self) -> bool:
        """Whether the loss reads each label's log-probability, in place of the fused cross-entropy."""
        return True

    @property
    def depends_on_micro_batching(self) -> bool:
        """Whether the loss changes if the same samples are split into other micro-batches."""
        return False

    @property
    def metrics(self) -> Sequence[str]:
        """The keys of `LossOutput.metrics`, which are logged beside the loss."""
        return ()

    @property
    def reports_token_accuracy(self) -> bool:
        """Whether evaluation reports `LossOutput.accuracy`, as the share of labels predicted correctly."""
        return False

    def with_loss(self, loss: CustomLoss, config: TrainConfig) -> Self:
        """Returns the objective with a user's loss in place of its own, or refuses a loss that cannot be."""
        if self.rolls_out:
            raise TigonError(f"stage: {self.stage} has its own loss. Say what to learn with reward_function.")
        if REFERENCE in loss.keywords and not self.needs_reference:
            raise TigonError(
                f"loss takes {REFERENCE}, but this run has no reference model. Stage dpo has one, unless "
                "pref_loss is orpo or simpo."
            )
        if key := next((key for key in _LOSS_TERMS if getattr(config, key)), None):
            raise TigonError(f"{key} changes the built-in loss, which `loss` replaces. Remove one of them.")
        return replace(self, custom_loss=loss)

    def packs(self, config: TrainConfig) -> bool:
        """Returns whether a run with this config packs its samples."""
        asked = self.packing == "by_default" if config.packing is None else config.packing
        return self.packing != "never" and (asked or config.neat_packing)
