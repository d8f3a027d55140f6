"""`accelerate`: gives a model's instances their Tigon forward passes. Classes and weights are kept."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal

import torch
from torch import nn

from tigon.errors import TigonError
from tigon.models import head, layers, mixers, rotary, stacks, vision
from tigon.models.fp8 import mark_fp8, unmark_fp8
from tigon.models.passes import Arguments, returns_dict
from tigon.models.patch import guards, trainer_ranks
from tigon.models.patch.adapters import unwrapped
from tigon.models.patch.fallback import needs_stock
from tigon.models.patch.modules import (
    has_stock_forward,
    is_linear,
    is_patched,
    is_stock,
    is_wrapped_since,
    patch,
    unpatch,
)
from tigon.models.patch.report import Report, describe, fp8_coverage
from tigon.models.patch.wrappers import beneath_mixed_precision, unwrapped_block
from tigon.models.spec import Family, deepstack_mergers, family_of
from tigon.ops.fp8 import require_fp8

Forward = Callable[..., Any]


def accelerate(
    model: nn.Module, *, keep_logits: bool | None = None, precision: Literal["auto", "fp8"] | None = None
) -> Report:
    """Runs a transformers model on Tigon's kernels, in place. Calling it again changes nothing.

    With `keep_logits`, a training call with labels returns logits too, for trainers that read them.
    With `precision` "fp8", the text layers' products run in FP8; "auto" is the model's own dtype again.
    Raises TigonError, before changing anything, if the kernels cannot compute this model exactly.
    """
    if not isinstance(model, nn.Module) or not hasattr(model, "config"):
        raise TigonError(f"accelerate takes a transformers model, not a {type(model).__name__}.")
    if hasattr(model, "get_base_model"):
        model = model.get_base_model()  # type: ignore[operator]
    family = family_of(model.config)  # type: ignore[arg-type]
    if family.head_class not in (cls.__name__ for cls in type(model).__mro__):
        raise TigonError(f"accelerate takes a {family.head_class}, not a {type(model).__name__}.")
    if precision not in (None, "auto", "fp8"):
        raise TigonError(
            f'precision is {precision!r}. Give "fp8", or "auto" for the dtype that the model has.'
        )
    if precision == "fp8":
        _require_use_for_fp8(model, family)
    with beneath_mixed_precision(model):
        plan = _plan(model, family)
        trainer_ranks.require_no_zero_hooks(blocks := _fused_blocks(model, family))
        for module, forward in plan:
            patch(module, forward)
    for block in blocks:
        trainer_ranks.gather_whole(block)
    model._replicate_for_data_parallel = _refuse_replicas  # type: ignore[method-assign]
    if keep_logits is not None:
        vars(model)[head.KEEPS_LOGITS] = keep_logits
    if precision == "fp8":
        mark_fp8(model.get_submodule(f"{family.text_stack}.layers"))
    elif precision == "auto":
        unmark_fp8(model)
    return describe(model, family)


def restore(model: nn.Module) -> None:
    """Undoes `accelerate`. A model that is not accelerated stays as it is."""
    if not isinstance(model, nn.Module):
        raise TigonError(f"restore takes a transformers model, not a {type(model).__name__}.")
    patched = [module for module in model.modules() if is_patched(module)]
    for module in filter(is_wrapped_since, patched):
        raise TigonError(
            f"The forward pass of a {type(module).__name__} has been wrapped since it was accelerated. "
            "Unwrap it first, as with accelerator.unwrap_model(model, keep_fp32_wrapper=False)."
        )
    for module in patched:
        unpatch(module)
    unmark_fp8(model)
    for module in model.modules():
        trainer_ranks.gather_as_before(module)
        if vars(module).get("_replicate_for_data_parallel") is _refuse_replicas:
            del module._replicate_for_data_parallel
        for name in ("tigon_rotary", head.KEEPS_LOGITS):
            vars(module).pop(name, None)


def _require_use_for_fp8(model: Any, family: Family) -> None:
    require_fp8(model.device)
    if not (coverage := fp8_coverage(model, family)).in_fp8:
        raise TigonError(
            f"No product would run in FP8: it cannot serve the {coverage.exceptions()}. Use bf16."
        )


def _fused_blocks(model: Any, family: Family) -> list[nn.Module]:
    blocks = list(model.get_submodule(family.text_stack).layers)
    if family.multimodal:
        tower = model.model.visual
        blocks += [*tower.blocks, tower.merger, *deepstack_mergers(tower)]
    return blocks


def _plan(model: Any, family: Family) -> list[tuple[nn.Module, Forward]]:
    text = model.get_submodule(family.text_stack)
    levels: list[tuple[nn.Module, Forward]] = [(text, stacks.text_stack)]
    # A forward pass of the user's own stays, and reaches Tigon through the levels below it.
    if has_stock_forward(model):
        levels.append((model, head.language_model))
    guards.check_text_stack(text)
    plan: list[tuple[nn.Module, Forward]] = []
    if has_stock_forward(text.rotary_emb):
        plan.append((text.rotary_emb, rotary.stock_tables))
    if type(text.embed_tokens) is nn.Embedding and is_stock(text.embed_tokens):
        plan.append((text.embed_tokens, stacks.token_embedding))
    if is_linear(model.lm_head):
        plan.append((model.lm_head, head.output_projection))
    for layer in map(unwrapped_block, text.layers):
        mixer = _mixer_of(layer, family)
        guards.check_text_layer(layer, mixer.block)
        plan.append((layer, partial(layers.text_layer, mixer=mixer)))
        if hasattr(layer.mlp, "experts") and is_stock(bank := unwrapped(layer.mlp.experts)):
            plan.append((bank, layers.expert_bank))
    if family.multimodal:
        tower = model.model.visual
        levels += [(model.model, stacks.multimodal_stack), (tower, vision.vision_tower)]
        if type(convolution := tower.patch_embed.proj) is nn.Conv3d and is_stock(convolution):
            plan.append((convolution, vision.patch_projection))
        for block in map(unwrapped_block, tower.blocks):
            guards.check_vision_block(block)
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
    text.rotary_emb.tigon_rotary = rotary.text_rotary(text.config, family)
    if family.multimodal:
        tower.tigon_rotary = rotary.vision_rotary(tower.config)
    return plan


def _mixer_of(layer: nn.Module, family: Family) -> mixers.Mixer:
    if not family.is_hybrid:
        return mixers.ATTENTION
    return mixers.DELTA_RULE if hasattr(layer, mixers.DELTA_RULE.block) else mixers.GATED_ATTENTION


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
        if needs_stock(module, arguments):
            named.pop("skip_logits", None)
            if asked := [name for name in head.EXTRA_ARGUMENTS if named.pop(name, None)]:
                raise TigonError(
                    f"{asked[0]} needs the fused loss, which a cache, output_attentions, a custom loss "
                    "or a hook on a whole stack turns off."
                )
            return self.stock.forward(module, *positional, **named)
        output = self.run(module, arguments)
        return output if returns_dict(module, arguments) else output.to_tuple()


@cache
def _signature(forward: Forward) -> inspect.Signature:
    return inspect.signature(forward)
