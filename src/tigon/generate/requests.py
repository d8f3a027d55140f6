"""What the decoder is asked, and what it answers."""

from dataclasses import dataclass

from torch import Tensor

from tigon.models.batch import Sample
from tigon.ops.decoding import Sampling
from tigon.plan.decoding import MOST_ROWS


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    stops: tuple[int, ...] = ()
    sampling: Sampling = Sampling()  # noqa: RUF009
    generations: int = 1  # for each prompt
    most_rows: int = MOST_ROWS
    records_routes: bool = False


@dataclass(frozen=True)
class Prompt:
    sample: Sample
    seed: tuple[int, ...]  # With a completion's number in its group, it decides every draw.


@dataclass(frozen=True)
class Completion:
    """On the host."""

    tokens: Tensor  # int32, with the stop token if it reached one
    log_probs: Tensor
    is_stopped: bool
    # The experts that were chosen, int16 [tokens, layers, top_k]: for all of the prompt but its last token,
    # and from there for all but the completion's last.
    routes: tuple[Tensor, Tensor] | None = None
