"""The frozen model that DPO and GRPO's KL term compare the trained model with."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

from torch import nn
from transformers import PreTrainedModel

from tigon.checkpoint.load import cast_weights, load_model, unmaterialized_model
from tigon.config.step_settings import StepSettings
from tigon.engine.local_model import ModelSource, OpenedModel, shard_and_load
from tigon.engine.numerics import compute_dtype, has_master_weights
from tigon.finetune.lora import Adapters, FrozenAdapters
from tigon.metrics.flops import trains
from tigon.models.families import spec_of
from tigon.models.patch.accelerate import accelerate
from tigon.objectives.base import ReferenceModel
from tigon.parallel.mesh import Mesh


class FrozenReference:
    """The `given` model, or by default the trained model as it starts.

    With LoRA, that default shares the trained model's frozen weights. Any other reference has weights of its
    own, which are laid out over the ranks as the trained model's are. It must be made before the trained
    model is cast or sharded.
    """

    def __init__(
        self,
        given: OpenedModel | None,
        trained: OpenedModel,
        adapters: Adapters | None,
        settings: StepSettings,
        mesh: Mesh,
    ) -> None:
        self._settings = settings
        self._is_given = given is not None
        self._frozen_adapters: FrozenAdapters | None = None
        self.separate: PreTrainedModel | None = None  # the reference, if it has weights of its own
        self.borrow: ReferenceModel
        if given or not adapters:
            separate = given or _copy_of(trained, mesh)
            self.separate = separate.module
            self.borrow = partial(nullcontext, _freeze(separate, settings, mesh))
        elif settings.reference_has_adapter:
            self._frozen_adapters = FrozenAdapters(trained.module)
            self.borrow = self._frozen_adapters.in_place
        else:
            self.borrow = adapters.disabled

    @property
    def copy(self) -> PreTrainedModel | None:
        """The reference, if it is a separate copy of the trained model's starting weights."""
        return None if self._is_given else self.separate

    def snapshot_adapters(self) -> int:
        """Copies the initial adapter if the reference includes it, and returns the bytes that this takes.

        The adapter must have this rank's shape and dtype, and no checkpoint may have been restored into it.
        """
        return self._frozen_adapters.capture(compute_dtype(self._settings)) if self._frozen_adapters else 0


def frozen_towers(model: PreTrainedModel, reference: FrozenReference | None) -> list[nn.Module]:
    """Returns the vision towers whose blocks give the same results in every pass of a step."""
    spec = spec_of(model)
    parts = nn.ModuleList([*spec.vision_embeddings_of(model), *spec.vision_blocks_of(model)])
    # A reference may run without an adapter, even one that does not train.
    is_adapted = any(type(module).__module__.startswith("peft.") for module in parts.modules())
    if not parts or trains(parts) or is_adapted:
        return []
    return [spec.tower_of(each) for each in (model, reference and reference.copy) if each is not None]


def open_reference(source: ModelSource, mesh: Mesh) -> OpenedModel:
    """Builds a separate reference model. It is never quantised."""
    if not isinstance(source, tuple):
        return OpenedModel(source)
    if mesh.is_distributed:
        return OpenedModel(unmaterialized_model(*source, mesh.device), source[0])
    return OpenedModel(load_model(*source, mesh.device))


def _copy_of(trained: OpenedModel, mesh: Mesh) -> OpenedModel:
    if trained.checkpoint:
        return open_reference((trained.checkpoint, trained.module.config), mesh)
    return OpenedModel(copy.deepcopy(trained.module))


def _freeze(reference: OpenedModel, settings: StepSettings, mesh: Mesh) -> Callable[..., object]:
    module: PreTrainedModel = reference.module.to(mesh.device).requires_grad_(False).eval()
    accelerate(module, precision=settings.fp8_recipe if settings.fp8 else "auto")
    if not mesh.is_distributed:
        cast_weights(module, compute_dtype(settings), has_master_weights(settings))
        return module
    sharding = shard_and_load(reference, settings, mesh).sharding
    return lambda **arguments: sharding.run(partial(module, **arguments))
