"""Activates Tigon in one process of another trainer's job. `tigon run` and the plug-ins call this."""

from functools import cache
from importlib import import_module

from tigon.hosts import axolotl, llamafactory, swift, trl
from tigon.hosts.import_hooks import after_import
from tigon.hosts.liger_shim import install_liger_shim
from tigon.hosts.verl.hook import hook_into_verl


@cache
def activate() -> None:
    """Installs the import hooks that make each trainer's Liger switch select Tigon."""
    install_liger_shim()
    after_import("llamafactory.model.loader", llamafactory.adapt_loader)
    after_import(llamafactory.SEQUENCE_PARALLEL, llamafactory.guard_sequence_parallel)
    after_import("swift.trainers.mixin", swift.adapt_trainers)
    after_import("axolotl.loaders.model", axolotl.adapt_loader)
    after_import("axolotl.integrations.liger.plugin", axolotl.disable_liger_plugin)
    after_import("trl.trainer.base_trainer", trl.adapt_trainers)
    after_import("trl.trainer.dpo_trainer", trl.adapt_precomputation)
    after_import("trl.trainer.kto_trainer", trl.adapt_precomputation)
    hook_into_verl()
    after_import("transformers.modeling_utils", lambda _: import_module("tigon.hosts.registries"))
