"""Sizes a decoder's batch and KV cache to the free memory, with the model in csrc/plan/decoding.h."""

import json
from typing import Literal, NamedTuple

from tigon.ops.library import kernels
from tigon.plan.fields import encode
from tigon.plan.shapes import ModelShape

MAX_ROWS = 256  # Beyond this the GEMMs are compute-bound, so more rows at once gain little.
PREFILL_TOKENS = 8192  # In one pass, unless a single prompt has more.


class DecodeRequest(NamedTuple):
    """What one rank has to decode."""

    prompts: int
    generations: int  # For each prompt.
    prompt_tokens: int  # In all prompts together.
    max_prompt_tokens: int
    max_new_tokens: int
    max_rows: int
    prefill_tokens: int
    expert_ranks: int


class DecodePlan(NamedTuple):
    """How many sequences are decoded at once, how many prompts the KV cache holds, and their memory."""

    rows: int
    prompt_slots: int
    bytes: int


def max_rows(requested: int | Literal["auto"]) -> int:
    """Returns the most sequences to decode at once, given the `rollout_batch_size` key."""
    return MAX_ROWS if requested == "auto" else requested


def plan_decoding(model: ModelShape, request: DecodeRequest, memory_budget: int) -> DecodePlan:
    """Returns the plan with the most rows that fits the budget, or else with one row."""
    return DecodePlan(**json.loads(kernels.plan_decoding(encode(model), encode(request), memory_budget)))
