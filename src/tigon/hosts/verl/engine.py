"""Makes one of verl's FSDP engines run its model on Tigon, where it would have called Liger."""

import sys
from collections.abc import Callable
from copy import copy
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from tigon.errors import TigonError
from tigon.hosts.verl.hook import print_once
from tigon.hosts.verl.ulysses import split_sequences
from tigon.models.families import checked_spec, lookup_spec, spec_of
from tigon.models.patch.accelerate import accelerate
from tigon.models.patch.adapters import is_lora
from tigon.models.patch.modules import accept_as_stock, is_patched
from tigon.models.patch.report import describe
from tigon.models.patch.trainer_ranks import ALWAYS_RUNS
from tigon.models.spec import base_model

# verl's forwards add log-probabilities, packed rows, a dummy image and Ulysses, all of which Tigon has.
_VERL_FORWARDS = "verl.models.transformers."


def adapt_engine(engine: Any) -> None:
    """Patches this engine instance alone. verl's own code still builds, wraps and trains the model."""
    build = engine._build_module
    if (reason := _unsupported_reason(engine.model_config)) is None:
        engine._build_module = partial(_build_without_liger, engine, build)
        engine._build_fsdp_module = partial(_accelerate_and_shard, engine, engine._build_fsdp_module)
    elif find_spec("liger_kernel"):
        print_once(f"Tigon leaves this model to Liger. {reason}")
        engine._build_module = partial(_build_with_liger, build, engine.model_config.hf_config)
    else:
        print_once(f"Tigon leaves this model to transformers, since Liger is not installed either. {reason}")
        engine._build_module = partial(_build_without_liger, engine, build)


def _unsupported_reason(settings: Any) -> str | None:
    try:
        spec = checked_spec(settings.hf_config)
    except TigonError as error:
        return str(error)
    if settings.model_type != "language_model":
        return f"It is a critic, with a value head, and Tigon takes only a {spec.head_class}."
    if spec.head_class not in settings.architectures:
        return f"It is a {settings.architectures[0]}, and Tigon takes only a {spec.head_class}."
    return None


def _build_without_liger(engine: Any, build: Callable[[], nn.Module]) -> nn.Module:
    settings = engine.model_config
    engine.model_config = copy(settings)
    vars(engine.model_config)["use_liger"] = False  # verl freezes its configs.
    try:
        return build()
    finally:
        engine.model_config = settings


def _build_with_liger(build: Callable[[], nn.Module], config: Any) -> nn.Module:
    """Builds a model with Liger, and then restores the family's classes.

    Liger patches them globally, and verl builds the actor from them after the critic.
    """
    if (spec := lookup_spec(config)) is None:
        return build()
    names = vars(sys.modules[getattr(transformers, spec.head_class).__module__])
    classes = {name: value for name, value in names.items() if isinstance(value, type)}
    try:
        return build()
    finally:
        names.update(classes)


def _accelerate_and_shard(engine: Any, shard: Callable[[nn.Module], nn.Module], model: Any) -> nn.Module:
    """Accelerates the model just before verl shards it, when its LoRA adapters are already in place."""
    accept_as_stock(_VERL_FORWARDS)
    accelerate(model)
    base = base_model(model)
    spec = spec_of(base)
    device = torch.device(engine.device_mesh.device_type)
    report = describe(base, spec, device)
    if spec.multimodal:
        # verl gives the tower zero gradients on text, not none, so momentum and decay still move it.
        vars(spec.tower_of(base))[ALWAYS_RUNS] = True
    if engine.ulysses_sequence_parallel_size > 1:
        split_sequences(engine, base, device)
        report.replaced["Ulysses"] = "Tigon's context parallelism, over verl's ranks"
    sharded = shard(model)
    _require_whole_blocks(model)
    if engine.engine_config.strategy == "fsdp" and report.replaced.pop("LoRA", None):
        report.skipped["LoRA"] = (
            "strategy=fsdp shards each factor alone, so it is called as it is; fsdp2 fuses it"
        )
    print_once(str(report))
    return sharded


def _require_whole_blocks(model: nn.Module) -> None:
    """Refuses a wrap policy that shards a module inside a layer.

    Tigon reads a layer's weights without calling those modules, so FSDP would never gather them.
    """
    for name, module in model.named_modules():
        inner = module.module if isinstance(module, FullyShardedDataParallel) else module
        is_sharded = inner is not module or hasattr(module, "unshard")
        is_projection = is_lora(inner) or hasattr(inner, "weight") or not list(inner.children())
        if is_sharded and not (inner is model or is_patched(inner) or is_projection):
            raise TigonError(
                f"fsdp_config.wrap_policy shards {name.replace('._fsdp_wrapped_module', '')} by itself, but "
                "Tigon fuses across it. Leave wrap_policy at its default, which shards whole layers."
            )
