"""The operators of a decoding step, which has one new token in each row. None has a gradient."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple, cast

from torch import Tensor

from tigon.ops.attention import Rotation
from tigon.ops.experts import Choices
from tigon.ops.library import kernels
from tigon.ops.segments import Adapter, Segment, flatten


class Field(IntEnum):
    """The rows of the sequences' state, as in csrc/kernels/sample/sample.h."""

    PROMPT_START = 0
    PROMPT_LENGTH = 1
    OWN_START = 2
    DRAWN = 3
    LIVE = 4
    TOKEN = 5
    POSITION = 6
    SEED_LOW = 7
    SEED_HIGH = 8


class Cached(NamedTuple):
    state: Tensor  # int32 [fields, rows]
    cache: Tensor  # one layer's [k | v], to which each live row's new token is added
    longest: int  # that a sequence may become


class Sampling(NamedTuple):
    temperature: float = 1.0  # 0 is greedy.
    top_k: int = 0
    top_p: float = 1.0


Serve = Callable[[Tensor, Choices, Tensor | None], Tensor]  # on tokens, their choices and the residual


def attention_step(
    qkv: Tensor,
    past: Cached,
    *,
    heads: int,
    kv_heads: int,
    rotation: Rotation,
    scale: float,
    is_gated: bool = False,
) -> Tensor:
    """As `attention` or `gated_attention` for each sequence's last token. An idle row gives zeros."""
    table, q_norm, k_norm, eps = rotation
    operator = kernels.gated_attention_step if is_gated else kernels.attention_step
    return cast(Tensor, operator(qkv, table, [q_norm, k_norm], *past, heads, kv_heads, eps, scale))


def experts_step(
    gate_up: Tensor,
    down: Tensor,
    adapters: tuple[Adapter | None, Adapter | None],
    all_experts: int,
    x: Tensor,
    choices: Choices,
    residual: Tensor | None,
) -> Tensor:
    """As `experts`. The banks may hold only some of `all_experts`."""
    parameters, lora = flatten([Segment(gate_up, None, adapters[0]), Segment(down, None, adapters[1])])
    return cast(Tensor, kernels.experts_step(x, residual, *choices[:3], all_experts, parameters, lora))


def sample(
    logits: Tensor, state: Tensor, how: Sampling, stops: Tensor, tokens: Tensor, log_probs: Tensor
) -> None:
    """Draws each live row's next token into its place in `tokens` and `log_probs`, and moves `state` on."""
    kernels.sample(logits, state, stops, *how, tokens, log_probs)
