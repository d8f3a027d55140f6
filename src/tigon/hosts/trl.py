"""TRL: extends its Liger switch, which reaches only the policy in `train`, to every forward pass of a job.

A stock reference model would be slow, and in bf16 it would differ from a policy with the same weights.
"""

from functools import wraps
from typing import Any


def adapt_trainers(module: Any) -> None:
    """Patches the base class of TRL's trainers to accelerate reference models, and before evaluation."""
    base = getattr(module, "_BaseTrainer", None) or module.BaseTrainer

    # A trainer shards its reference model as soon as it has built it, and ZeRO-3 cannot change after that.
    def set_attribute(self: Any, name: str, value: Any) -> None:
        super(base, self).__setattr__(name, value)
        if name in ("ref_model", "args") and _needs_accelerating(getattr(self, "ref_model", None), self):
            from tigon.liger.patching import apply_to_reference

            apply_to_reference(
                self.ref_model, getattr(self, "model", None), **(self.args.liger_kernel_config or {})
            )

    base.__setattr__ = set_attribute
    _accelerate_policy_before(base, "evaluate")


def adapt_precomputation(module: Any) -> None:
    """Patches a trainer that may compute reference log-probabilities while it is being built."""
    for trainer in vars(module).values():
        if isinstance(trainer, type) and "_precompute_ref_logps" in vars(trainer):
            _accelerate_policy_before(trainer, "_precompute_ref_logps")


def _accelerate_policy_before(trainer: Any, name: str) -> None:
    own = vars(trainer).get(name)

    @wraps(getattr(trainer, name))
    def method(self: Any, *positional: Any, **named: Any) -> Any:
        if _needs_accelerating(self.model, self):
            from transformers.integrations.liger import apply_liger_kernel

            apply_liger_kernel(self.model, self.args.liger_kernel_config)
        # This is looked up at each call, because other trainers mix in classes of their own.
        stock = getattr(super(trainer, self), name) if own is None else own.__get__(self)
        return stock(*positional, **named)

    setattr(trainer, name, method)


def _needs_accelerating(model: Any, trainer: Any) -> bool:
    is_switched_on = getattr(getattr(trainer, "args", None), "use_liger_kernel", False)
    if not is_switched_on or not hasattr(model, "modules"):
        return False
    from tigon.models.patch.modules import is_patched

    return not any(map(is_patched, model.modules()))
