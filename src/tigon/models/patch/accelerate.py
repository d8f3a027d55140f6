"""`accelerate` gives a model's modules Tigon's forward passes. Classes and weights are kept."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal

import torch
from torch import nn

from tigon.errors import TigonError
from tigon.models import head, layers, moe, rotary, stacks, vision
from tigon.models.binding import Bindings
from tigon.models.families import checked_spec, has_head_class
from tigon.models.fp8 import mark_fp8, unmark_fp8
from tigon.models.fp8_gain import unmark_slower
from tigon.models.passes import Arguments
from tigon.models.patch import guards, trainer_ranks
from tigon.models.patch.adapters import unwrapped
from tigon.models.patch.fallback import Level, needs_stock
from tigon.models.patch.module_walks import use_flat_walks, use_stock_walks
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
from tigon.models.patch.stock_call import returns_dict
from tigon.models.patch.wrappers import beneath_mixed_precision, unwrapped_block
from tigon.models.spec import ModelSpec, base_model
from tigon.ops.fp8.recipes import Recipe
from tigon.ops.fp8.state import require_fp8

Forward = Callable[..., Any]

_LEVEL_FORWARDS: dict[Level, Callable[[Any, ModelSpec, Arguments], Any]] = {
    Level.MODEL: head.language_model,
    Level.MULTIMODAL: stacks.multimodal_stack,
    Level.TEXT: stacks.text_stack,
    Level.TOWER: vision.vision_tower,
}


def accelerate(
    model: nn.Module,
    *,
    keep_logits: bool | None = None,
    precision: Literal["auto", "fp8", "mxfp8"] | None = None,
    micro_batch_tokens: int | None = None,
) -> Report:
    """Runs a transformers model on Tigon's kernels, in place. Calling it again changes nothing.

    With `keep_logits`, a training call with labels returns logits too, for trainers that read them.
    With `precision` "fp8" or "mxfp8", the text layers' GEMMs run in FP8; "auto" is the model's dtype again.
    Given `micro_batch_tokens` too, the parts that FP8 would slow down at that size stay in bf16.
    Raises TigonError, before changing anything, if the kernels cannot compute this model exactly.
    """
    if not isinstance(model, nn.Module) or not hasattr(model, "config"):
        raise TigonError(f"accelerate takes a transformers model, not a {type(model).__name__}.")
    model = base_model(model)
    spec = checked_spec(model.config)
    if not has_head_class(spec, model):
        raise TigonError(f"accelerate takes a {spec.head_class}, not a {type(model).__name__}.")
    if precision not in (None, "auto", "fp8", "mxfp8"):
        raise TigonError(
            f'precision is {precision!r}. Give "fp8", "mxfp8", or "auto" for the dtype that the model has.'
        )
    recipe = None if precision == "auto" else precision
    if micro_batch_tokens is not None and not (recipe and micro_batch_tokens > 0):
        raise TigonError(
            f"micro_batch_tokens is {micro_batch_tokens}. It must be positive, and needs an FP8 precision."
        )
    if recipe:
        _require_use_for_fp8(model, spec, recipe)
    with beneath_mixed_precision(model):
        patches = _patches(model, spec)
        trainer_ranks.require_no_zero_hooks(blocks := _fused_blocks(model, spec))
        for module, forward in patches:
            patch(module, forward)
    for block in blocks:
        trainer_ranks.mark_zero3_leaf(block)
    model._replicate_for_data_parallel = _refuse_replicas
    use_flat_walks(model)
    if keep_logits is not None:
        vars(model)[head.KEEPS_LOGITS] = keep_logits
    if recipe:
        mark_fp8(model, spec, recipe)
    elif precision == "auto":
        unmark_fp8(model)
    report = describe(model, spec)
    if micro_batch_tokens is None:
        return report
    unmark = partial(unmark_slower, model, spec, micro_batch_tokens, has_copies=False)
    return report.with_slower_in_fp8(unmark(experts=True) + unmark(experts=False), micro_batch_tokens)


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
        trainer_ranks.unmark_zero3_leaf(module)
        use_stock_walks(module)
        if vars(module).get("_replicate_for_data_parallel") is _refuse_replicas:
            del module._replicate_for_data_parallel
        for name in ("tigon_rotary", head.KEEPS_LOGITS):
            vars(module).pop(name, None)


def _require_use_for_fp8(model: Any, spec: ModelSpec, recipe: Recipe) -> None:
    require_fp8(model.device)
    if not (coverage := fp8_coverage(model, spec, recipe, model.device)).in_fp8:
        raise TigonError(f"No GEMM would run in FP8: it cannot serve the {coverage.exceptions()}. Use bf16.")


def _fused_blocks(model: Any, spec: ModelSpec) -> list[nn.Module]:
    return [*spec.layers_of(model), *spec.vision_blocks_of(model), *spec.mergers_of(model)]


def _patches(model: Any, spec: ModelSpec) -> list[tuple[nn.Module, Forward]]:
    """Each module to patch, with its new forward pass. Raises if the model cannot be accelerated."""
    text, tower = spec.text_of(model), spec.tower_of(model)
    levels = [(text, Level.TEXT)]
    # A user's own forward pass stays, and reaches Tigon through the levels below it.
    if has_stock_forward(model):
        levels.append((model, Level.MODEL))
    patches = list(_text_patches(model, spec))
    if tower is not None:
        levels += [(getattr(model, spec.backbone), Level.MULTIMODAL), (tower, Level.TOWER)]
        patches += _vision_patches(model, spec)
    patches += [(module, _LevelForward(type(module), level, spec)) for module, level in levels]
    for module, _ in patches:
        if not has_stock_forward(module):
            raise TigonError(
                f"A {type(module).__name__} has a forward pass of its own, which Tigon's would replace. "
                "Accelerate the stock model."
            )
    text.rotary_emb.tigon_rotary = rotary.text_rotary(text.config, spec)
    if tower is not None:
        tower.tigon_rotary = rotary.vision_rotary(tower.config)
    return patches


def _text_patches(model: Any, spec: ModelSpec) -> Iterator[tuple[nn.Module, Forward]]:
    text = spec.text_of(model)
    guards.check_text_stack(text, spec)
    if has_stock_forward(text.rotary_emb):
        yield text.rotary_emb, rotary.stock_tables
    if type(embedding := spec.embedding_of(model)) is nn.Embedding and is_stock(embedding):
        yield embedding, stacks.token_embedding
    if is_linear(output := spec.head_of(model)):
        yield output, head.output_projection
    for layer in map(unwrapped_block, spec.layers_of(model)):
        mixer = spec.mixer_of(layer)
        guards.check_text_layer(layer, spec, mixer)
        yield layer, partial(layers.text_layer, spec=spec, mixer=mixer, bindings=Bindings())
        if (experts := unwrapped(spec.experts_of(layer))) is not None and is_stock(experts):
            yield experts, moe.routed_experts


def _vision_patches(model: Any, spec: ModelSpec) -> Iterator[tuple[nn.Module, Forward]]:
    patch_embedding, _ = spec.vision_embeddings_of(model)
    if type(convolution := patch_embedding.proj) is nn.Conv3d and is_stock(convolution):
        yield convolution, vision.patch_projection
    for block in map(unwrapped_block, spec.vision_blocks_of(model)):
        guards.check_vision_block(block)
        yield block, partial(vision.vision_block, bindings=Bindings())
    for merger in filter(is_stock, spec.mergers_of(model)):
        yield merger, vision.patch_merger


def _refuse_replicas() -> nn.Module:
    raise TigonError(
        "nn.DataParallel cannot copy an accelerated model. Start one process a GPU with torchrun, "
        "or set CUDA_VISIBLE_DEVICES to one GPU."
    )


@dataclass(frozen=True)
class _LevelForward:
    """A level's forward pass under the stock signature, which trainers and `generate` read."""

    stock: type[nn.Module]
    level: Level
    spec: ModelSpec

    @property
    def __signature__(self) -> inspect.Signature:
        return _signature(self.stock.forward)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, module: Any, /, *positional: Any, **named: Any) -> Any:
        arguments = dict(zip(list(self.__signature__.parameters)[1:], positional, strict=False)) | named
        if needs_stock(module, self.level, self.spec, arguments):
            named.pop("skip_logits", None)
            if asked := [name for name in head.EXTRA_ARGUMENTS if named.pop(name, None)]:
                raise TigonError(
                    f"{asked[0]} needs the fused loss, which a cache, output_attentions, a custom loss "
                    "or a hook on a whole stack turns off."
                )
            return self.stock.forward(module, *positional, **named)
        output = _LEVEL_FORWARDS[self.level](module, self.spec, arguments)
        return output if returns_dict(module, arguments) else output.to_tuple()


@cache
def _signature(forward: Forward) -> inspect.Signature:
    return inspect.signature(forward)
