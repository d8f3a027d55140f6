"""Hides the differences between the supported releases of transformers."""

import sys
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast

from tigon.errors import TigonError
from tigon.models.spec import has_recurrent_layers
from tigon.versions import release_of


def has_field(output: Any, name: str) -> bool:
    return any(field.name == name for field in fields(output))


CACHE = "cache" if has_field(BaseModelOutputWithPast, "cache") else "past_key_values"  # the field of outputs
# Earlier multimodal models add the balance loss only if the call itself asks for the routers' logits.
MULTIMODAL_BALANCE_FOLLOWS_CONFIG = release_of(transformers.__version__) >= (5, 18)
_FORGETS_RECURRENT_STATE = release_of(transformers.__version__) < (5, 7)
_ROUTERS_GIVE_PROBABILITIES = release_of(transformers.__version__) < (5, 6)


def call_router(router: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The router's logits, the weights of its choices, and those choices.

    Older releases give probabilities. A logarithm undoes their softmax up to a shift, which the next ignores.
    """
    scores, weights, chosen = router(hidden)
    if _ROUTERS_GIVE_PROBABILITIES:
        scores = scores.clamp_min(torch.finfo(scores.dtype).tiny).log()
    return scores, weights, chosen


def vision_rotary_of(tower: Any) -> Any:
    """The tower's rotary embedding. Later releases name it as the text stack's is named."""
    return getattr(tower, "rotary_pos_emb", None) or tower.rotary_emb


def given_cache(arguments: Mapping[str, Any]) -> Any:
    """The call's KV cache. Releases that name the argument `cache` still take the older name."""
    cache = arguments.get(CACHE)
    return arguments.get("past_key_values") if cache is None else cache


def cache_class(module: Any) -> Any:
    """The class of the family's dynamic KV cache. Before 5.5, Qwen3.5 has one of its own."""
    return stock_names(module).get(f"{_prefix(module)}DynamicCache", DynamicCache)


def can_fill(cache: Any, module: Any) -> bool:
    """Whether Tigon can fill this cache, which must be an empty dynamic one.

    A cache that assisted decoding will roll back needs the states after every token, not just the last.
    """
    is_rolled_back = any(getattr(layer, "record_past", False) for layer in getattr(cache, "layers", ()))
    return type(cache) is cache_class(module) and not is_rolled_back and not cache.get_seq_length()


def require_kept_state(module: Any, cache: Any, tokens: int) -> None:
    """Older releases start Qwen3.5's recurrence anew when a filled cache is given several tokens."""
    if (
        _FORGETS_RECURRENT_STATE
        and has_recurrent_layers(module.config)
        and tokens > 1
        and cache.get_seq_length()
    ):
        raise TigonError(
            f"transformers {transformers.__version__} forgets Qwen3.5's recurrent state when a cache is "
            "given several tokens at once. Give one at a time, or install transformers 5.7 or later."
        )


def store_states(cache: Any, layer: int, tails: Tensor, states: Tensor, width: int) -> None:
    """Caches a recurrent layer's last convolution inputs and its states, after `width` tokens."""
    if isinstance(cache, DynamicCache):
        cache.update_conv_state(tails, layer, conv_kernel_size=tails.shape[-1])
        cache.update_recurrent_state(states, layer)
        # The cache counted only the tails as seen tokens, and decoding numbers positions from that count.
        if (seen := getattr(cache.layers[layer], "cumulative_length_linear", None)) is not None:
            seen.fill_(width)
    else:
        cache.conv_states[layer], cache.recurrent_states[layer] = tails, states


def stock_output(module: Any, suffix: str) -> Any:
    """The output class that a multimodal family has beside its models, by the end of its name."""
    names = stock_names(module)
    owners = (_prefix(module), "MultimodalMoe", "Multimodal", "")
    candidates = (f"{owner}{base}{suffix}" for owner in owners for base in ("", "Base"))
    return names[next(name for name in candidates if name in names)]


def _prefix(module: Any) -> str:
    return type(module.config).__name__.removesuffix("Config").removesuffix("Text")


def stock_names(module: Any) -> dict[str, Any]:
    """The globals of the file in which transformers defines this module's family."""
    stock = next(cls for cls in type(module).__mro__ if cls.__module__.startswith("transformers.models."))
    return vars(sys.modules[stock.__module__])
