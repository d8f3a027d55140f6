"""Sees each engine that verl makes. Until one asks for Liger, no more of Tigon is imported."""

import os
import sys
from functools import cache
from typing import Any

from tigon.hosts.imports import after_import
from tigon.hosts.liger_names import stop_answering_for_liger
from tigon.hosts.watch import RECEIPT

_ON_TRANSFORMERS = ("fsdp", "fsdp2")


@cache
def follow_verl() -> None:
    # Liger's names would patch a model behind the engine's back, and so bypass its sequence parallelism.
    after_import("verl", lambda _: stop_answering_for_liger())
    after_import("verl.workers.engine.base", _watch_registry)


@cache
def say(text: str) -> None:
    """Once for the job. Under Ray every worker's local rank is 0."""
    if os.environ.get("RANK", "0") == "0":
        print(text, file=sys.stderr, flush=True)


def _watch_registry(base: Any) -> None:
    stock = base.EngineRegistry.new.__func__

    def new(registry: type, model_type: str, backend: str, *positional: Any, **named: Any) -> Any:
        given = dict(zip(("model_config", "engine_config"), positional, strict=False)) | named
        model, layout = given.get("model_config"), given.get("engine_config")
        wants_liger = getattr(model, "use_liger", False)
        is_actor = model_type == "language_model" and not getattr(layout, "forward_only", True)
        # Scripts for the other engines leave `use_liger` off, so there `tigon run` counts as asking.
        if backend not in _ON_TRANSFORMERS and is_actor and (wants_liger or RECEIPT in os.environ):
            from tigon.hosts.verl.advice import advice

            say(advice(backend, layout, given["model_config"].hf_config))
        engine = stock(registry, model_type, backend, *positional, **named)
        if backend in _ON_TRANSFORMERS and wants_liger:
            from tigon.hosts.verl.engine import take_over

            take_over(engine)
        return engine

    base.EngineRegistry.new = classmethod(new)
