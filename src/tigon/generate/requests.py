"""The inputs and outputs of the decoder."""

from dataclasses import dataclass

from torch import Tensor

from tigon.models.batch import Sample
from tigon.ops.decoding import Sampling
from tigon.plan.decoding import MAX_ROWS


@dataclass(frozen=True)
class GenerationParams:
    """How all the prompts of one call are completed."""

    max_new_tokens: int
    stop_tokens: tuple[int, ...] = ()
    sampling: Sampling = Sampling()  # noqa: RUF009
    generations: int = 1  # The number of completions of each prompt, which together form its group.
    max_slots: int = MAX_ROWS  # The most sequences to decode at once.
    records_routes: bool = False  # Whether to return each token's experts, for training to replay.
    repetition_penalty: float = 1.0  # The completions' log-probabilities include it.


@dataclass(frozen=True)
class Prompt:
    """A tokenised prompt with its media."""

    sample: Sample
    # With a completion's index in its group, this decides every sampled token, whatever else is in the batch.
    seed: tuple[int, ...]


@dataclass(frozen=True)
class Completion:
    """One generated sequence, in host memory."""

    tokens: Tensor  # int32, including the stop token if there is one
    log_probs: Tensor
    is_stopped: bool  # False if it was cut at `max_new_tokens`.
    # The chosen experts, as int16 [tokens, layers, top_k]. The first tensor covers the prefill, which is all
    # of the prompt but its last token. The second covers the decode steps.
    routes: tuple[Tensor, Tensor] | None = None
