"""A model and a micro-batch as the planner takes them. Fields follow csrc/plan's structs, in order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from tigon.models.fp8 import marked_modules
from tigon.models.patch.adapters import active_copy
from tigon.models.spec import deepstack_mergers, head_size


class StackShape(NamedTuple):
    blocks: int = 0
    width: int = 0
    query_width: int = 0
    key_width: int = 0
    heads: int = 0
    inner_width: int = 0
    is_gated: bool = False
    experts: int = 0
    top_k: int = 1
    rows: int = 0
    attended_pairs: int = 0
    guest_rows: int = 0
    pooled_rows: int = 0
    gates_attention: bool = False
    shared_width: int = 0
    recurrent_blocks: int = 0
    recurrent_key_width: int = 0
    recurrent_value_width: int = 0
    recurrent_head_size: int = 0
    recurs_on_tensor_cores: bool = False
    is_fp8: bool = False
    keeps_codes: bool = False


class Load(NamedTuple):
    tokens: int = 0
    pairs: int = 0
    labelled: int = 0
    patches: int = 0
    patch_pairs: int = 0
    longest_frame: int = 0

    @classmethod
    def of(cls, labelled: int, samples: Sequence[int], frames: Sequence[int]) -> "Load":
        pairs, patch_pairs = (sum(length * length for length in each) for each in (samples, frames))
        return cls(sum(samples), pairs // 2, labelled, sum(frames), patch_pairs, max(frames, default=0))


def text_of(model: Any) -> Any:
    return getattr(model.model, "language_model", model.model)


def reached_blocks(model: Any) -> tuple[list[nn.Module], list[nn.Module]]:
    """The text layers and the vision blocks that the backward pass goes through."""
    text, tower = text_of(model), getattr(model.model, "visual", None)
    if tower is None:
        return _reached(text.layers, [text.embed_tokens]), []
    blocks = _reached(tower.blocks, [tower.patch_embed, tower.pos_embed])
    return _reached(text.layers, [text.embed_tokens, tower]), blocks


def model_shape(
    model: Any, layers: Sequence[Any], vision_blocks: int, *, is_fp32: bool, on_hopper: bool
) -> list[int]:
    """A StepShape with no rows."""
    text, tower = text_of(model), getattr(model.model, "visual", None)
    is_tuned = on_hopper and not is_fp32
    fields = [
        *_text_shape(text.config, layers, is_tuned),
        *(_vision_shape(tower.config, vision_blocks) if tower else StackShape()),
        4 if is_fp32 else 2,
        text.config.vocab_size,
        0,
        0,
        active_copy(model.lm_head).weight.requires_grad,
        tower.patch_embed.proj.weight.shape[1:].numel() if tower else 0,
        1 + len(deepstack_mergers(tower)) if tower else 0,
        is_tuned,
        1,
    ]
    return list(map(int, fields))


def _trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _reached(stack: Sequence[nn.Module], before: Sequence[nn.Module]) -> list[nn.Module]:
    """The blocks that the backward pass goes through."""
    blocks = list(stack)
    if any(map(_trains, before)):
        return blocks
    return next((blocks[index:] for index, block in enumerate(blocks) if _trains(block)), [])


def _text_shape(config: Any, layers: Sequence[Any], is_tuned: bool) -> StackShape:
    heads, size, experts = config.num_attention_heads, head_size(config), getattr(config, "num_experts", 0)
    recurrent = [layer.linear_attn for layer in layers if hasattr(layer, "linear_attn")]
    in_fp8 = [module for layer in layers for module in marked_modules(layer)]
    shape = StackShape(
        len(layers),
        config.hidden_size,
        heads * size,
        config.num_key_value_heads * size,
        heads,
        config.moe_intermediate_size if experts else config.intermediate_size,
        is_gated=True,
        experts=experts,
        top_k=config.num_experts_per_tok if experts else 1,
        gates_attention=hasattr(config, "linear_num_key_heads"),
        shared_width=getattr(config, "shared_expert_intermediate_size", 0),
        is_fp8=bool(in_fp8),
        keeps_codes=any(map(_trains, in_fp8)),
    )
    if not recurrent:
        return shape
    block = recurrent[0]
    return shape._replace(
        recurrent_blocks=len(recurrent),
        recurrent_key_width=block.key_dim,
        recurrent_value_width=block.value_dim,
        recurrent_head_size=block.head_k_dim,
        recurs_on_tensor_cores=is_tuned and block.head_k_dim == block.head_v_dim == 128,
    )


def _vision_shape(config: Any, blocks: int) -> StackShape:
    width = config.hidden_size
    return StackShape(blocks, width, width, width, config.num_heads, config.intermediate_size)
