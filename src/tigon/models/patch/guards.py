"""Refuses changes to a model that transformers would honour and Tigon's fused layers cannot.

`accelerate` runs these checks, and so does every call with transformers' arguments, because a model can
change at any time. The passes of `tigon train` skip them. None reads a tensor's values.
"""

from typing import Any

from torch import nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tigon.errors import TigonError
from tigon.models.families.requirements import SILU, require_full_causal_attention
from tigon.models.patch.adapters import active_copy
from tigon.models.patch.modules import (
    has_global_hooks,
    has_own_hooks,
    has_stock_forward,
    is_fusable,
    is_stock_function,
    overridden_method,
    packages_of,
)
from tigon.models.patch.transformers_compat import stock_names
from tigon.models.patch.wrappers import unwrapped_block
from tigon.models.spec import Mixer, MixerKind, ModelSpec

_plain_attention = {"transformers.", "tigon."}
_ROTARY_FUNCTIONS = ("rotate_half", "apply_rotary_pos_emb", "apply_rotary_pos_emb_vision")


def accept_attention(package: str) -> None:
    """Declares that a trainer's package, named with a final dot, registers only plain attention functions."""
    _plain_attention.add(package)


def check_text_stack(text: Any, spec: ModelSpec) -> None:
    """Checks the text stack's config, its embedding, and the functions that its layers would call."""
    require_full_causal_attention(text.config)
    check_attention_function(text.config)
    if name := overridden_method(text, "_deepstack_process"):
        raise _would_not_run(f"{type(text).__name__}.{name} has been replaced by code")
    for name in _ROTARY_FUNCTIONS:
        # Liger's and the Hub's kernels compute the same rotation.
        packages = (
            packages_of(function) if hasattr(function := stock_names(text).get(name), "__code__") else ()
        )
        if not all(each.startswith(("transformers.", "liger_kernel.", "kernels.")) for each in packages):
            raise _would_not_run(f"transformers' {name} has been replaced by code")
    if has_global_hooks():
        raise _would_not_run("There is a hook on all modules")
    embedding = getattr(text, spec.embedding)
    for name in ("max_norm", "scale_grad_by_freq"):
        if value := getattr(embedding, name, None):
            raise _unsupported(embedding, name, value)


def check_attention_function(config: Any) -> None:
    """Refuses an attention implementation that a third party has registered or replaced."""
    name = config._attn_implementation
    for registry in (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS):
        for package in packages_of(function) if (function := registry.get(name)) else ():
            if not package.startswith(tuple(_plain_attention)):
                raise TigonError(
                    f"{package[:-1]} has replaced the {name} attention, and Tigon's layers would not call "
                    "it. Use the stock model. If a trainer did this to split sequences between ranks, turn "
                    "sequence parallelism off, or use `tigon train` with context_parallel_size."
                )


def check_text_layer(layer: Any, spec: ModelSpec, mixer: Mixer) -> None:
    """Checks the parts of a text layer that its fused forward pass never calls."""
    _check_class(layer)
    block, mlp = _fused_block(layer, mixer.name), _fused_block(layer, spec.mlp.name)
    if spec.experts and spec.experts.shared and hasattr(mlp, spec.experts.shared):
        _fused_block(mlp, spec.experts.shared)
    if mixer.kind is MixerKind.DELTA_RULE:
        _check_linear_attention(block)
        return
    _check_dropout(block)
    for name, supported in (("sliding_window", None), ("is_causal", True)):
        if (value := getattr(block, name, supported)) != supported:
            raise _unsupported(block, name, value)
    is_gated = mixer.kind is MixerKind.GATED_ATTENTION
    query, key, _ = mixer.inputs
    _check_heads(block, query.name, block.config.num_attention_heads * (1 + is_gated))
    _check_heads(block, key.name, block.config.num_key_value_heads)
    if is_gated:
        q_norm, k_norm = (_inlined_module(block, name, *spec.norm.classes) for name in ("q_norm", "k_norm"))
        if q_norm.eps != k_norm.eps:
            raise TigonError(
                f"{type(block).__name__} has eps = {q_norm.eps} in q_norm and {k_norm.eps} in k_norm, but "
                "Tigon fuses the two into one kernel. Give them the same."
            )


def check_vision_block(block: Any) -> None:
    """Checks the parts of a vision block that its fused forward pass never calls."""
    _check_class(block)
    _check_dropout(_fused_block(block, "attn"))
    _fused_block(block, "mlp")


def require_no_arguments(block: nn.Module, positional: tuple[Any, ...], named: dict[str, Any]) -> None:
    """Tigon gives a fused block only its input, so anything else was added by a hook or a wrapper."""
    if positional or named:
        raise TigonError(
            f"A hook or a wrapper passes {next(iter(named), 'more arguments')} to a {type(block).__name__}, "
            "which Tigon's fused layer would not read. Pass it to the model, or use the stock model."
        )


def _check_class(module: nn.Module) -> None:
    if not is_stock_function(type(module).forward):
        raise _would_not_run(f"{type(module).__name__} has a forward pass of its own")


def _fused_block(owner: nn.Module, name: str) -> Any:
    """Returns a block that a fused layer reaches into, after checking that nothing around it is bypassed."""
    wrapper = getattr(owner, name, None)
    block, title = unwrapped_block(wrapper), f"{type(owner).__name__}.{name}"
    if block is None or stock_names(owner).get(type(block).__name__) is not type(block):
        raise TigonError(
            f"{title} is a {type(block).__name__}, not transformers' own block for this family. "
            "Accelerate the stock model, and wrap or shard whole layers or single projections."
        )
    if not has_stock_forward(block):
        raise _would_not_run(f"{title} has a forward pass of its own")
    if has_own_hooks(block) or (isinstance(wrapper, nn.Module) and has_own_hooks(wrapper)):
        raise TigonError(
            f"{title} has a hook, which would not run, because Tigon fuses across that block. Put the hook "
            "on the layer or on a projection."
        )
    return block


def _check_linear_attention(block: Any) -> None:
    convolution = _inlined_module(block, "conv1d", "Conv1d")
    if convolution.bias is not None:
        raise _unsupported(convolution, "bias", "a parameter")
    for module in (block, _inlined_module(block, "norm", "RMSNormGated")):
        if (activation := getattr(module, "activation", "silu")) not in SILU:
            raise _unsupported(module, "activation", activation)


def _inlined_module(block: Any, name: str, *classes: str) -> Any:
    """Returns a module whose weights a kernel reads, after checking that it is the stock one."""
    module = active_copy(getattr(block, name))
    if not is_fusable(module) or not type(module).__name__.endswith(classes):
        raise TigonError(
            f"{type(block).__name__}.{name} has a hook, a wrapper or another class, which would not run, "
            "because Tigon fuses it into one kernel. Put that on the layer or on a projection."
        )
    return module


def _check_dropout(attention: Any) -> None:
    if attention.training and attention.attention_dropout:
        raise _unsupported(attention, "attention_dropout", attention.attention_dropout)


def _check_heads(attention: Any, name: str, heads: int) -> None:
    """transformers counts a layer's heads from its projections, and Tigon takes them from the config."""
    expected = heads * attention.head_dim
    if (width := getattr(getattr(attention, name), "out_features", expected)) != expected:
        raise TigonError(
            f"{type(attention).__name__}.{name} has {width} outputs, but the heads in the model's config "
            f"need {expected}. Make the config agree with the layers."
        )


def _unsupported(module: nn.Module, name: str, value: object) -> TigonError:
    return TigonError(
        f"{type(module).__name__}.{name} is {value}, which Tigon's kernels do not compute. Undo that "
        "change, or use the stock model, which tigon.restore(model) brings back."
    )


def _would_not_run(change: str) -> TigonError:
    return TigonError(
        f"{change}, which would not run, because Tigon fuses across it. Turn off what put it there, or "
        "train without Tigon."
    )
