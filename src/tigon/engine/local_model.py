"""Opens a model, adapts it, and reduces it to the part that this rank holds.

A single process loads the whole model and casts it in place. On several ranks, the model is created without
weight storage and sharded, and each rank then loads only its own shards.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from tigon.checkpoint.load import cast_weights, load_model, unmaterialized_model
from tigon.checkpoint.quantize import fill_and_pack, load_base, mark_weights, require_fused
from tigon.checkpoint.reader import Checkpoint
from tigon.config.step_settings import Lora, StepSettings
from tigon.engine.numerics import compute_dtype, has_master_weights
from tigon.errors import SharedError, TigonError
from tigon.finetune.lora import Adapters, add_adapters, quantization_of, whole_weights
from tigon.finetune.param_groups import ParameterGroup
from tigon.models.families import spec_of
from tigon.models.fp8 import weights_in_fp8
from tigon.models.patch.accelerate import accelerate
from tigon.models.patch.adapters import is_lora
from tigon.models.patch.report import Report
from tigon.models.quantized import bits_of
from tigon.objectives.registry import objective_of
from tigon.ops.fp8.recipes import ALIGNMENT, Recipe
from tigon.ops.sinks import GradientBuffer
from tigon.optim.state_size import state_dtype
from tigon.parallel.gradients import GradientReducer
from tigon.parallel.mesh import Mesh
from tigon.parallel.placement import Placement
from tigon.parallel.sharding import Sharding
from tigon.parallel.shards import Shard, whole_shards

# A model that is loaded already, or a checkpoint and the config to build its model from.
ModelSource = PreTrainedModel | tuple[Checkpoint, PreTrainedConfig]


class OpenedModel(NamedTuple):
    """A stock transformers model, and the checkpoint with those of its weights that are yet to be read."""

    module: PreTrainedModel
    checkpoint: Checkpoint | None = None


@dataclass(frozen=True)
class LocalModel:
    """What this rank holds of the model that trains."""

    stages: Mapping[int, range]  # The layers of each pipeline stage that runs here.
    sharding: Sharding  # It has no units if no weight is sharded.
    reducer: GradientReducer  # It has no buckets in a single process.
    shards: Callable[[], Mapping[str, Shard]]  # This rank's part of every parameter, by name.
    trained: Mapping[str, Tensor]  # The tensors that the optimizer updates, by their parameters' names.
    gradients: Sequence[GradientBuffer] | None  # The reducer's buffers. None leaves them to the optimizer.
    initial_masters: dict[Tensor, Tensor]  # The loaded values, where they are finer than the weights.


def config_of(source: ModelSource) -> PreTrainedConfig:
    """The transformers config of a model, whether or not it is loaded."""
    return source[1] if isinstance(source, tuple) else source.config


def open_model(source: ModelSource, settings: StepSettings, mesh: Mesh) -> OpenedModel:
    """Builds the model that trains. On several ranks, it reads only what PEFT needs to add its adapters."""
    if not isinstance(source, tuple):
        return OpenedModel(source)
    (checkpoint, config), method, device = source, settings.method, mesh.device
    if not mesh.is_distributed:
        return OpenedModel(load_base(checkpoint, config, device, *quantization_of(method)))
    lora = method if isinstance(method, Lora) else None
    if lora and lora.dora:  # DoRA measures the norm of every weight that it adapts.
        module = load_model(checkpoint, config, device)
    else:
        module = unmaterialized_model(checkpoint, config, device, whole_weights(lora) if lora else ())
    mark_weights(module, *quantization_of(method))
    return OpenedModel(module, checkpoint)


def adapt_model(model: PreTrainedModel, settings: StepSettings, mesh: Mesh) -> tuple[Adapters | None, Report]:
    """Adds any LoRA adapters to the whole model, and replaces its modules' forward passes with Tigon's."""
    adapters = add_adapters(model, settings.method, settings) if isinstance(settings.method, Lora) else None
    if adapters and not objective_of(settings).allows_dropout:
        adapters.stop_dropout()
    report = accelerate(model.train(), precision=settings.fp8_recipe if settings.fp8 else "auto")
    if any(map(bits_of, model.parameters())):
        require_fused(report)
    _require_splittable(model, report.skipped, mesh)
    if adapters:
        assert adapters.names  # This caches them. They are found by address, which sharding changes.
    return adapters, report


def place_model(
    model: OpenedModel, groups: Sequence[ParameterGroup], settings: StepSettings, mesh: Mesh
) -> LocalModel:
    """Gives the model this rank's weights, in the dtype that it computes with."""
    if mesh.is_distributed:
        return _place_shards(model, settings, mesh)
    module, dtype, has_masters = model.module, compute_dtype(settings), has_master_weights(settings)
    trained = {name: p for group in groups if group.trains for name, p in group.parameters.items()}
    loaded = {p: p.data for p in trained.values() if has_masters and p.dtype != dtype}
    cast_weights(module, dtype, has_masters)
    return LocalModel(
        stages={0: range(len(spec_of(module).layers_of(module)))},
        sharding=Sharding(module, dtype, mesh.device),
        reducer=GradientReducer((), dtype, None),
        shards=partial(whole_shards, module),
        trained=trained,
        gradients=None,
        initial_masters={p: values for p, values in loaded.items() if p.dtype != values.dtype},
    )


def shard_and_load(model: OpenedModel, settings: StepSettings, mesh: Mesh) -> Placement:
    """Cuts a model down to this rank's shards, and reads from its checkpoint those that it lacks."""
    module, checkpoint = model
    load = partial(fill_and_pack, checkpoint, module) if checkpoint else lambda shards: None
    return Placement(module, mesh, compute_dtype(settings), has_master_weights(settings), load)


def _place_shards(model: OpenedModel, settings: StepSettings, mesh: Mesh) -> LocalModel:
    module, placement = model.module, shard_and_load(model, settings, mesh)
    if settings.fp8:
        _require_fp8_alignment(module, mesh, settings.fp8_recipe)
    # Stochastic rounding is seeded by position, so tied copies round alike only if they come first in the
    # optimizers at both ends of the pipeline.
    parameters = sorted(
        (each for each in placement.parameters if each.parameter.requires_grad),
        key=lambda each: not each.is_tied,
    )
    tied_group = (
        mesh.new_tied_embedding_group() if module.config.tie_word_embeddings and mesh.pipeline else None
    )
    dtype = state_dtype(compute_dtype(settings), has_master_weights(settings))
    reducer = GradientReducer(parameters, dtype, tied_group)
    reducer.watch(spec_of(module).layers_of(module))
    trained = {each.name: each.values for each in parameters if each.values.numel()}
    return LocalModel(
        stages=placement.stages,
        sharding=placement.sharding,
        reducer=reducer,
        shards=lambda: placement.shards,
        trained=trained,
        gradients=[reducer.buffers[name] for name in trained],
        initial_masters=placement.initial_masters,
    )


def _require_splittable(model: PreTrainedModel, unfused: Mapping[str, object], mesh: Mesh) -> None:
    """Refuses a layout that would split the weights of a module that needs them whole."""
    layout = mesh.layout
    if unfused and max(layout.tensor, layout.expert, layout.shard) > 1:
        raise TigonError(
            f"{next(iter(unfused))} is not fused, and so needs its weights whole. Set "
            "tensor_parallel_size, expert_parallel_size and data_shard_size to 1."
        )
    if layout.tensor > 1 and is_lora(spec_of(model).head_of(model)):
        raise TigonError("tensor_parallel_size cannot split an adapted lm_head. Take it out of lora_target.")


def _require_fp8_alignment(model: PreTrainedModel, mesh: Mesh, recipe: Recipe) -> None:
    weights = weights_in_fp8(model)
    sides = {side for p in weights if p.dim() == 2 for side in p.shape if side % ALIGNMENT[recipe]}
    if misaligned := set().union(*mesh.host_group.gather(sides)):
        raise SharedError(
            f"tensor_parallel_size: {mesh.layout.tensor} cuts a weight's side to {min(misaligned)}, "
            f"but {recipe.upper()} needs multiples of {ALIGNMENT[recipe]}. Lower it, or use bf16."
        )
