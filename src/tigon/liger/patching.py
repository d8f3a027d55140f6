"""Liger's switches, turned into calls of `accelerate`."""

import os
import sys
from collections.abc import Mapping
from typing import Any, Protocol

import transformers
from torch import nn

from tigon.errors import TigonError
from tigon.models.families import SPECS, checked_spec, model_type_of, spec_of
from tigon.models.fp8 import shared_fp8
from tigon.models.fp8_gain import unmark_as_in
from tigon.models.patch.accelerate import accelerate

_BLOCK_SWITCHES = ("rope", "rms_norm", "swiglu")
_LOSS_SWITCHES = ("cross_entropy", "fused_linear_cross_entropy")
_printed: set[str] = set()


class Apply(Protocol):
    """The signature of Liger's `apply_liger_kernel_to_` functions."""

    def __call__(
        self,
        rope: bool = True,
        cross_entropy: bool = False,
        fused_linear_cross_entropy: bool = True,
        rms_norm: bool = True,
        swiglu: bool = True,
        model: nn.Module | None = None,
    ) -> None: ...


def apply_to_instance(model: Any, **switches: Any) -> None:
    """Accelerates one model. Unlike Liger's function, this raises for an unsupported family."""
    checked_spec(model.config)
    if _is_any_on(switches):
        # Liger reads `cross_entropy` alone as a conflict, where it can only mean that logits are wanted.
        fuses_loss = switches.get("fused_linear_cross_entropy", not switches.get("cross_entropy"))
        _print_once(str(accelerate(model, keep_logits=not fuses_loss)))


def apply_to_reference(model: Any, policy: Any = None, **switches: Any) -> None:
    """Accelerates a reference model if its family is supported. It keeps its logits, which trainers read."""
    model_type = model_type_of(model)
    if model_type not in SPECS:
        _print_once(f"Tigon leaves the reference model as it is, because it does not support {model_type}")
    elif _is_any_on(switches):
        fp8 = shared_fp8(policy) if isinstance(policy, nn.Module) else None
        accelerate(model, keep_logits=True, precision=fp8.recipe if fp8 else None)
        if fp8:
            unmark_as_in(model, policy)
        _print_once("Tigon runs the reference model too")


def apply_to_type(model_type: str, **switches: Any) -> None:
    """Accelerates every model of this type that is built from now on, in its text-only form too."""
    for spec in filter(None, (spec_of(model_type), SPECS.get(f"{model_type}_text"))):
        _apply_when_built(getattr(transformers, spec.head_class), switches)


def _apply_when_built(head_class: Any, switches: Mapping[str, Any]) -> None:
    def post_init(self: Any) -> None:
        super(head_class, self).post_init()
        apply_to_instance(self, **switches)

    head_class.post_init = post_init


def _is_any_on(switches: Mapping[str, Any]) -> bool:
    off = [name for name in _BLOCK_SWITCHES if not switches.get(name, True)]
    fuses_loss = switches.get("cross_entropy") or switches.get("fused_linear_cross_entropy", True)
    if len(off) == len(_BLOCK_SWITCHES) and not fuses_loss:
        _print_once("Tigon leaves this model as it is, because every one of Liger's switches is off")
        return False
    unknown = [name for name in switches if name not in (*_BLOCK_SWITCHES, *_LOSS_SWITCHES)]
    if unused := ", ".join(f"{name}={switches[name]}" for name in (*off, *unknown)):
        _print_once(f"Tigon fuses whole layers, so these of Liger's switches have no effect: {unused}")
    return True


def _print_once(text: str) -> None:
    """Prints once on each node, since trainers patch on every rank, and some more than once."""
    if text not in _printed and os.environ.get("LOCAL_RANK", "0") in ("0", "-1"):
        print(text, file=sys.stderr, flush=True)
    _printed.add(text)


def _applier(model_type: str) -> Apply:
    def apply(
        rope: bool = True,
        cross_entropy: bool = False,
        fused_linear_cross_entropy: bool = True,
        rms_norm: bool = True,
        swiglu: bool = True,
        model: nn.Module | None = None,
    ) -> None:
        """Accelerates `model`, or without one, every model of this family that is built from now on."""
        if cross_entropy and fused_linear_cross_entropy:
            raise TigonError("cross_entropy and fused_linear_cross_entropy cannot both be True.")
        switches = {"rope": rope, "rms_norm": rms_norm, "swiglu": swiglu, "cross_entropy": cross_entropy}
        switches["fused_linear_cross_entropy"] = fused_linear_cross_entropy
        if model is None:
            apply_to_type(model_type, **switches)
        else:
            apply_to_instance(model, **switches)

    apply.__name__ = apply.__qualname__ = f"apply_liger_kernel_to_{model_type}"
    return apply


APPLIERS = {model_type: _applier(model_type) for model_type in SPECS}
