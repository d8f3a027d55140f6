"""`accelerate`: gives a model's instances their Tigon forward passes. Classes and weights are kept."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from tigon.errors import TigonError
from tigon.models import head, layers, mixers, rotary, stacks, vision
from tigon.models.adapters import unwrapped
from tigon.models.families import Family, deepstack_mergers, family_of
from tigon.models.modules import has_stock_forward, is_linear, is_stock, patch
from tigon.models.passes import PASS, Arguments, needs_stock
from tigon.models.report import Report, describe

Forward = Callable[..., Any]


def accelerate(model: nn.Module) -> Report:
    """Runs a transformers model on Tigon's kernels, in place. Calling it again changes nothing.

    Raises TigonError, before changing anything, if the kernels cannot compute this model exactly.
    """
    if not isinstance(model, nn.Module) or not hasattr(model, "config"):
        raise TigonError(f"accelerate takes a transformers model, not a {type(model).__name__}.")
    if hasattr(model, "get_base_model"):
        model = model.get_base_model()  # type: ignore[operator]
    family = family_of(model.config)  # type: ignore[arg-type]
    if family.head_class not in (cls.__name__ for cls in type(model).__mro__):
        raise TigonError(f"accelerate takes a {family.head_class}, not a {type(model).__name__}.")
    for module, forward in _plan(model, family):
        patch(module, forward)
    model._replicate_for_data_parallel = _refuse_replicas  # type: ignore[method-assign]
    # Trainer otherwise divides again by the number of micro-batches, for the families that say they cannot.
    model.accepts_loss_kwargs = True  # type: ignore[assignment]
    return describe(model, family)


def _plan(model: Any, family: Family) -> list[tuple[nn.Module, Forward]]:
    text = model.get_submodule(family.text_stack)
    levels: list[tuple[nn.Module, Forward]] = [(text, stacks.text_stack)]
    # A forward pass of the user's own stays, and reaches Tigon through the levels below it.
    if has_stock_forward(model):
        levels.append((model, head.language_model))
    plan: list[tuple[nn.Module, Forward]] = [(text.rotary_emb, rotary.stock_tables)]
    text.rotary_emb.tigon_rotary = rotary.text_rotary(text.config, family)
    if type(text.embed_tokens) is nn.Embedding and is_stock(text.embed_tokens):
        plan.append((text.embed_tokens, stacks.token_embedding))
    if is_linear(model.lm_head):
        plan.append((model.lm_head, head.output_projection))
    for layer in text.layers:
        mixer = _mixer_of(layer, family)
        _require_blocks(
            layer,
            **{mixer.block: mixer.output},
            mlp="experts" if hasattr(layer.mlp, "experts") else "gate_proj",
        )
        for name in mixer.inlined:
            mixers.inlined_module(getattr(layer, mixer.block), name)
        if hasattr(layer.mlp, "shared_expert"):
            _require_blocks(layer.mlp, shared_expert="gate_proj")
        plan.append((layer, partial(layers.text_layer, mixer=mixer)))
        if hasattr(layer.mlp, "experts") and is_stock(bank := unwrapped(layer.mlp.experts)):
            plan.append((bank, layers.expert_bank))
    if family.multimodal:
        tower = model.model.visual
        tower.tigon_rotary = rotary.vision_rotary(tower.config)
        levels += [(model.model, stacks.multimodal_stack), (tower, vision.vision_tower)]
        for block in tower.blocks:
            _require_blocks(block, attn="qkv", mlp="linear_fc1")
            plan.append((block, vision.vision_block))
        plan += [
            (merger, vision.patch_merger)
            for merger in (tower.merger, *deepstack_mergers(tower))
            if is_stock(merger)
        ]
    plan += [(module, _Level(type(module), level)) for module, level in levels]
    for module, _ in plan:
        if not has_stock_forward(module):
            raise TigonError(
                f"A {type(module).__name__} has a forward pass of its own, which Tigon's would replace. "
                "Accelerate the stock model."
            )
    return plan


def _mixer_of(layer: nn.Module, family: Family) -> mixers.Mixer:
    if not family.is_hybrid:
        return mixers.ATTENTION
    return mixers.DELTA_RULE if hasattr(layer, mixers.DELTA_RULE.block) else mixers.GATED_ATTENTION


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


def _refuse_replicas() -> nn.Module:
    raise TigonError(
        "nn.DataParallel cannot copy an accelerated model. Start one process a GPU with torchrun, "
        "or set CUDA_VISIBLE_DEVICES to one GPU."
    )


@dataclass(frozen=True)
class _Level:
    """A level's forward pass under the stock signature, which trainers and `generate` read."""

    stock: type[nn.Module]
    run: Callable[[Any, Arguments], Any]

    @property
    def __signature__(self) -> inspect.Signature:
        return _signature(self.stock.forward)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, module: Any, /, *positional: Any, **named: Any) -> Any:
        arguments = dict(zip(list(self.__signature__.parameters)[1:], positional, strict=False)) | named
        if self.run is not vision.vision_tower and needs_stock(module, arguments):
            named.pop("skip_logits", None)
            return self.stock.forward(module, *positional, **named)
        output = self.run(module, arguments)
        as_dict = arguments.get("return_dict")
        as_dict = PASS in arguments or (module.config.return_dict if as_dict is None else as_dict)
        return output if as_dict else output.to_tuple()


@cache
def _signature(forward: Forward) -> inspect.Signature:
    return inspect.signature(forward)
