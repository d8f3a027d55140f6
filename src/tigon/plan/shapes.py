"""The sizes of a model and of a micro-batch, as csrc/plan takes them. Its headers explain the fields."""

from collections.abc import Sequence
from operator import mul
from typing import Any, NamedTuple

from torch import nn

from tigon.metrics.flops import trains
from tigon.models.families import spec_of
from tigon.models.fp8 import marked_modules, shared_fp8
from tigon.models.patch.adapters import active_copy, saved_lora_ranks

_CHUNKED_DELTA_HEAD_SIZE = 128  # The delta rule runs on tensor cores only at this head size.


class StackShape(NamedTuple):
    """The sizes of the text layers or of the vision blocks."""

    blocks: int = 0
    width: int = 0
    query_width: int = 0
    key_width: int = 0
    heads: int = 0
    inner_width: int = 0
    is_gated: bool = False
    experts: int = 0
    top_k: int = 1
    gates_attention: bool = False
    has_qk_norm: bool = False
    shared_width: int = 0
    lora_ranks: int = 0
    recurrent_blocks: int = 0
    recurrent_key_width: int = 0
    recurrent_value_width: int = 0
    recurrent_head_size: int = 0
    recurrent_heads: int = 0
    delta_on_tensor_cores: bool = False
    mixer_in_fp8: bool = False
    mlp_in_fp8: bool = False
    last_mlp_in_bf16: bool = False
    saves_fp8_inputs: bool = False
    is_mxfp8: bool = False
    emulates_fp8: bool = False
    mlp_trains: bool = True


class ModelShape(NamedTuple):
    """The sizes of a model, or of a rank's part of it. csrc/plan adds a micro-batch to make a StepShape."""

    text: StackShape
    vision: StackShape
    element_bytes: int
    vocabulary: int
    head_trains: bool
    drops_unread_rows: bool
    patch_width: int
    mergers: int
    mergers_have_backward: bool
    kernel_path: str


class BatchShape(NamedTuple):
    """The amounts of work in a sample or a micro-batch."""

    tokens: int = 0
    attention_pairs: int = 0
    labelled: int = 0
    patches: int = 0
    patch_pairs: int = 0
    max_frame_patches: int = 0
    shared_tokens: int = 0

    @classmethod
    def of(
        cls, labelled: int, samples: Sequence[int], frames: Sequence[int], shared: Sequence[int] = ()
    ) -> "BatchShape":
        """`samples` holds each sample's number of tokens, and `frames` each frame's number of patches."""
        pairs, patch_pairs = sum(map(mul, samples, samples)), sum(map(mul, frames, frames))
        return cls(
            sum(samples), pairs // 2, labelled, sum(frames), patch_pairs, max(frames, default=0), sum(shared)
        )


def backward_blocks(model: Any) -> tuple[list[nn.Module], list[nn.Module]]:
    """Returns the text layers and the vision blocks that the backward pass goes through."""
    spec = spec_of(model)
    inputs = [spec.embedding_of(model), *([spec.tower_of(model)] if spec.multimodal else [])]
    return (
        _from_first_trained(spec.layers_of(model), inputs),
        _from_first_trained(spec.vision_blocks_of(model), spec.vision_embeddings_of(model)),
    )


def model_shape(
    model: Any,
    layers: Sequence[Any] | None = None,
    vision_blocks: int | None = None,
    *,
    is_fp32: bool,
    kernel_path: str,
    emulates_fp8: bool = False,
    drops_unread_rows: bool = False,
) -> ModelShape:
    """Returns the shape of the model with these text layers and this many vision blocks, by default all."""
    spec = spec_of(model)
    vision, patch_width = StackShape(), 0
    if config := spec.vision_config(model.config):
        width, blocks = config.hidden_size, config.depth if vision_blocks is None else vision_blocks
        vision = StackShape(blocks, width, width, width, config.num_heads, config.intermediate_size)
        vision = vision._replace(lora_ranks=_lora_ranks(spec.vision_blocks_of(model)))
        patch_width = config.in_channels * config.temporal_patch_size * config.patch_size**2
    text = _text_shape(model, spec.layers_of(model) if layers is None else layers, is_fp32)
    if (text.mixer_in_fp8 or text.mlp_in_fp8) and (fp8 := shared_fp8(model)):
        # Only one kernel path has grouped GEMMs in each recipe.
        has_grouped_gemms = kernel_path == ("library" if fp8.recipe == "mxfp8" else "hopper")
        text = text._replace(
            is_mxfp8=fp8.recipe == "mxfp8",
            emulates_fp8=emulates_fp8,
            mlp_in_fp8=text.mlp_in_fp8 and (not text.experts or emulates_fp8 or has_grouped_gemms),
        )
    return ModelShape(
        text=text,
        vision=vision,
        element_bytes=4 if is_fp32 else 2,
        vocabulary=spec.dims(model.config).vocab_size,
        head_trains=active_copy(spec.head_of(model)).weight.requires_grad,
        drops_unread_rows=drops_unread_rows,
        patch_width=patch_width,
        mergers=len(spec.mergers_of(model)),
        mergers_have_backward=spec.multimodal and trains(spec.tower_of(model)),
        # In fp32 every path runs the same kernels, and the CPU is planned as the portable path is.
        kernel_path="portable" if is_fp32 or kernel_path == "cpu" else kernel_path,
    )


def _from_first_trained(stack: Sequence[nn.Module], inputs: Sequence[nn.Module]) -> list[nn.Module]:
    """Returns the blocks from the first that trains on, or all of them if one of their inputs trains."""
    blocks = list(stack)
    if any(map(trains, inputs)):
        return blocks
    return next((blocks[index:] for index, block in enumerate(blocks) if trains(block)), [])


def _lora_ranks(blocks: Sequence[nn.Module]) -> int:
    """Returns the width of the low-rank activations that a block saves, on average."""
    ranks = sum(saved_lora_ranks(module) for block in blocks for module in block.modules())
    return ranks // max(1, len(blocks))


def _text_shape(model: Any, layers: Sequence[Any], is_fp32: bool) -> StackShape:
    spec = spec_of(model)
    dims = spec.dims(model.config)
    recurrent = [mixer for mixer in map(spec.linear_attention_of, layers) if mixer is not None]
    in_fp8 = [module for layer in layers for module in marked_modules(layer)]
    in_mlps = [module for layer in layers for module in marked_modules(spec.mlp_of(layer))]
    shape = StackShape(
        blocks=len(layers),
        width=dims.hidden_size,
        query_width=dims.heads * dims.head_dim,
        key_width=dims.kv_heads * dims.head_dim,
        heads=dims.heads,
        inner_width=dims.mlp_width,
        is_gated=True,
        experts=dims.experts,
        top_k=dims.top_k or 1,
        gates_attention=spec.has_gated_attention,
        has_qk_norm=spec.has_qk_norm,
        shared_width=dims.shared_expert_width,
        lora_ranks=_lora_ranks(layers),
        mixer_in_fp8=len(in_fp8) > len(in_mlps),
        # A shared expert's projections are within the MLP too.
        mlp_in_fp8=any(not dims.experts or type(module) is not nn.Linear for module in in_mlps),
        last_mlp_in_bf16=not any(marked_modules(spec.mlp_of(layer)) for layer in layers[-1:]),
        saves_fp8_inputs=any(map(trains, in_fp8)),
        mlp_trains=any(trains(spec.mlp_of(layer)) for layer in layers),
    )
    if not recurrent:
        return shape
    mixer = recurrent[0]
    has_chunked_size = mixer.head_k_dim == mixer.head_v_dim == _CHUNKED_DELTA_HEAD_SIZE
    return shape._replace(
        recurrent_blocks=len(recurrent),
        recurrent_key_width=mixer.key_dim,
        recurrent_value_width=mixer.value_dim,
        recurrent_head_size=mixer.head_k_dim,
        recurrent_heads=mixer.num_v_heads,
        delta_on_tensor_cores=has_chunked_size and not is_fp32,
    )
