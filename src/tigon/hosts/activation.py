"""What `tigon run` and the plug-ins do in each process of a job."""

from functools import cache
from importlib import import_module

from tigon.hosts import axolotl, llamafactory, swift, trl
from tigon.hosts.imports import after_import
from tigon.hosts.liger_names import answer_for_liger
from tigon.hosts.verl.hook import follow_verl


@cache
def activate() -> None:
    """From here on, the trainers' Liger switches select Tigon."""
    answer_for_liger()
    after_import("llamafactory.model.loader", llamafactory.adapt_loader)
    after_import(llamafactory.SEQUENCE_PARALLEL, llamafactory.guard_sequence_parallel)
    after_import("swift.trainers.mixin", swift.adapt_trainers)
    after_import("axolotl.loaders.model", axolotl.adapt_loader)
    after_import("axolotl.integrations.liger.plugin", axolotl.idle_liger_plugin)
    after_import("trl.trainer.base_trainer", trl.adapt_trainers)
    after_import("trl.trainer.dpo_trainer", trl.adapt_precomputation)
    after_import("trl.trainer.kto_trainer", trl.adapt_precomputation)
    follow_verl()
    after_import("transformers.modeling_utils", lambda _: import_module("tigon.hosts.registries"))
