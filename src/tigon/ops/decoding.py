"""The operators of a decoding step, which has one new token in each row. None has a gradient."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple, cast

from torch import Tensor

from tigon.ops.attention import Rotation
from tigon.ops.experts import Choices
from tigon.ops.library import kernels
from tigon.ops.segments import Adapter, Segment, flatten


class StateField(IntEnum):
    """The rows of the decoding state, as in csrc/kernels/sample/sample.h."""

    PROMPT_START = 0
    PROMPT_LENGTH = 1
    GENERATED_START = 2
    GENERATED = 3
    ACTIVE = 4
    TOKEN = 5
    POSITION = 6
    SEED_LOW = 7
    SEED_HIGH = 8


class KvCache(NamedTuple):
    """One layer's KV cache, with the decoding state that locates each sequence in it."""

    state: Tensor  # int32 [fields, rows]
    cache: Tensor  # [k | v], to which each active row's new token is appended
    max_seqlen: int  # the greatest length that a sequence may reach
    # These two are hints for speed. Every `group_size` adjacent rows probably have the same prompt.
    max_prompt_length: int = 0
    group_size: int = 1


class Sampling(NamedTuple):
    temperature: float = 1.0  # 0 is greedy.
    top_k: int = 0
    top_p: float = 1.0


# Its arguments are the tokens, their routing choices and the residual.
RunExperts = Callable[[Tensor, Choices, Tensor | None], Tensor]


def attention_step(
    qkv: Tensor,
    kv_cache: KvCache,
    *,
    heads: int,
    kv_heads: int,
    rotation: Rotation,
    scale: float,
    is_gated: bool = False,
) -> Tensor:
    """Runs `attention` or `gated_attention` for each sequence's last token. An inactive row gives zeros."""
    table, q_norm, k_norm, eps = rotation
    operator = kernels.gated_attention_step if is_gated else kernels.attention_step
    return cast(Tensor, operator(qkv, table, [q_norm, k_norm], *kv_cache, heads, kv_heads, eps, scale))


def experts_step(
    gate_up: Tensor,
    down: Tensor,
    adapters: tuple[Adapter | None, Adapter | None],
    all_experts: int,
    x: Tensor,
    choices: Choices,
    residual: Tensor | None,
) -> Tensor:
    """Runs `experts` for a decoding step. The weights may hold only some of `all_experts`."""
    parameters, lora = flatten([Segment(gate_up, None, adapters[0]), Segment(down, None, adapters[1])])
    return cast(Tensor, kernels.experts_step(x, residual, *choices[:3], all_experts, parameters, lora))


def sample(
    logits: Tensor, state: Tensor, sampling: Sampling, stop_tokens: Tensor, tokens: Tensor, log_probs: Tensor
) -> None:
    """Samples each active row's next token into `tokens` and `log_probs`, and advances `state`."""
    kernels.sample(logits, state, stop_tokens, *sampling, tokens, log_probs)
