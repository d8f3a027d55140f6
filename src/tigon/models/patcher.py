"""`accelerate`: gives a model's instances their Tigon forward passes. Classes and weights are kept."""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from types import MethodType
from typing import Any

from torch import nn

from tigon.errors import TigonError
from tigon.models import head, layers, rotary, stacks, vision
from tigon.models.families import Family, family_of
from tigon.models.parts import PATCHED, is_linear, is_patched, is_stock
from tigon.models.passes import Arguments, needs_stock
from tigon.models.report import Report, describe

Forward = Callable[..., Any]


def accelerate(model: nn.Module) -> Report:
    """Runs a transformers model on Tigon's kernels, in place. Calling it again changes nothing.

    Raises TigonError, before changing anything, if the kernels cannot compute this model exactly.
    """
    if not isinstance(model, nn.Module) or not hasattr(model, "config"):
        raise TigonError(f"accelerate takes a transformers model, not a {type(model).__name__}.")
    family = family_of(model.config)  # type: ignore[arg-type]
    if family.head_class not in (cls.__name__ for cls in type(model).__mro__):
        raise TigonError(f"accelerate takes a {family.head_class}, not a {type(model).__name__}.")
    for module, forward in _plan(model, family):
        if not is_patched(module):
            # Hooks from the accelerate package keep the real forward under this name.
            setattr(
                module,
                "_old_forward" if "_old_forward" in vars(module) else "forward",
                MethodType(forward, module),
            )
            setattr(module, PATCHED, True)
    # Trainer otherwise divides again by the number of micro-batches, for the families that say they cannot.
    model.accepts_loss_kwargs = True  # type: ignore[assignment]
    return describe(model, family)


def _plan(model: Any, family: Family) -> list[tuple[nn.Module, Forward]]:
    text = model.get_submodule(family.text_stack)
    levels: list[tuple[nn.Module, Forward]] = [(model, head.language_model), (text, stacks.text_stack)]
    plan: list[tuple[nn.Module, Forward]] = [(text.rotary_emb, rotary.stock_tables)]
    text.rotary_emb.tigon_rotary = rotary.text_rotary(text.config, multimodal=family.multimodal)
    if type(text.embed_tokens) is nn.Embedding and is_stock(text.embed_tokens):
        plan.append((text.embed_tokens, stacks.token_embedding))
    if is_linear(model.lm_head):
        plan.append((model.lm_head, head.output_projection))
    for layer in text.layers:
        _require_blocks(
            layer, self_attn="q_proj", mlp="experts" if hasattr(layer.mlp, "experts") else "gate_proj"
        )
        plan.append((layer, layers.text_layer))
        if hasattr(layer.mlp, "experts"):
            # Qwen3-VL-MoE always normalises, whatever its config says.
            layer.mlp.tigon_routing = (
                text.config.num_experts_per_tok,
                family.multimodal or text.config.norm_topk_prob,
            )
            if is_stock(layer.mlp.experts):
                plan.append((layer.mlp.experts, layers.expert_bank))
    if family.multimodal:
        tower = model.model.visual
        tower.tigon_rotary = rotary.vision_rotary(tower.config)
        levels += [(model.model, stacks.multimodal_stack), (tower, vision.vision_tower)]
        for block in tower.blocks:
            _require_blocks(block, attn="qkv", mlp="linear_fc1")
            plan.append((block, vision.vision_block))
        plan += [
            (merger, vision.patch_merger)
            for merger in (tower.merger, *tower.deepstack_merger_list)
            if is_stock(merger)
        ]
    return plan + [(module, _with_stock_signature(type(module).forward, level)) for module, level in levels]


def _require_blocks(layer: nn.Module, **parts: str) -> None:
    """A layer's forward pass reaches into these blocks, so it would bypass anything wrapped around them."""
    for name, part in parts.items():
        block = getattr(layer, name, None)
        if (
            block is None
            or not hasattr(block, part)
            or not type(block).__module__.startswith("transformers.models.")
        ):
            raise TigonError(
                f"{type(layer).__name__}.{name} is a {type(block).__name__}, not transformers' own block. "
                "Accelerate the stock model, and wrap or shard whole layers or single projections."
            )


@cache
def _with_stock_signature(stock: Forward, level: Callable[[Any, Arguments], Any]) -> Forward:
    """Trainers and `generate` read a forward's signature to choose what to pass."""
    names = list(inspect.signature(stock).parameters)[1:]

    @wraps(stock)
    def forward(self: Any, *positional: Any, **named: Any) -> Any:
        arguments = dict(zip(names, positional, strict=False)) | named
        if level is not vision.vision_tower and needs_stock(self, arguments):
            named.pop("skip_logits", None)
            return type(self).forward(self, *positional, **named)
        output = level(self, arguments)
        return output.to_tuple() if arguments.get("return_dict") is False else output

    return forward
