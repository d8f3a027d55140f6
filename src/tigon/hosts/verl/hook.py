"""Intercepts each engine that verl creates. The rest of Tigon is imported only if one asks for Liger."""

import os
import sys
from functools import cache
from typing import Any

from tigon.hosts.import_hooks import after_import
from tigon.hosts.liger_shim import remove_liger_shim
from tigon.hosts.usage_check import RECEIPT_VARIABLE

_FSDP_BACKENDS = ("fsdp", "fsdp2")


@cache
def hook_into_verl() -> None:
    """Installs the import hooks that patch verl's engine registry."""
    # Through the Liger shim, a model would be patched without its engine knowing, bypassing Ulysses.
    after_import("verl", lambda _: remove_liger_shim())
    after_import("verl.workers.engine.base", _patch_registry)


@cache
def print_once(text: str) -> None:
    """Prints a text once per job. It goes by the global rank, since under Ray every local rank is 0."""
    if os.environ.get("RANK", "0") == "0":
        print(text, file=sys.stderr, flush=True)


def _patch_registry(base: Any) -> None:
    stock = base.EngineRegistry.new.__func__

    def new(registry: type, model_type: str, backend: str, *positional: Any, **named: Any) -> Any:
        given = dict(zip(("model_config", "engine_config"), positional, strict=False)) | named
        model, engine_config = given.get("model_config"), given.get("engine_config")
        wants_liger = getattr(model, "use_liger", False)
        is_actor = model_type == "language_model" and not getattr(engine_config, "forward_only", True)
        # Scripts for the other engines leave `use_liger` off, so there `tigon run` counts as asking.
        if backend not in _FSDP_BACKENDS and is_actor and (wants_liger or RECEIPT_VARIABLE in os.environ):
            from tigon.hosts.verl.advice import fsdp2_advice

            print_once(fsdp2_advice(backend, engine_config, given["model_config"].hf_config))
        engine = stock(registry, model_type, backend, *positional, **named)
        if backend in _FSDP_BACKENDS and wants_liger:
            from tigon.hosts.verl.engine import adapt_engine

            adapt_engine(engine)
        return engine

    base.EngineRegistry.new = classmethod(new)
