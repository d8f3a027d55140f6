"""`tigon train`: checks the config, then trains in this process or launches one rank per GPU."""

from collections.abc import Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from tigon.cli.common import ConfigFile, Overrides
from tigon.runtime.environment import is_rank, node_rank, processes_to_start

if TYPE_CHECKING:
    from tigon.config.schema import TrainConfig


def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train a model on chats, text, preferences or rewards.

    Example: tigon train sft.yaml learning_rate=1e-5
    """
    from tigon.config.load import read_config
    from tigon.data.readers.sources import sources_of
    from tigon.train.preflight import preflight

    settings, no_effect = read_config(config, overrides or ())
    if not is_rank():  # These checks fail within a second, where importing torch takes several.
        if node_rank() == 0:
            preflight(settings)
        sources_of(settings)
    if launch_ranks(["train", str(config), *(overrides or ())], settings):
        return

    from tigon.train.ranks import leave_job
    from tigon.train.trainer import Trainer

    with closing(Trainer((settings, no_effect))) as trainer:
        trainer.train()
    leave_job()


def launch_ranks(arguments: Sequence[str], settings: "TrainConfig") -> bool:
    """Runs the command once for each GPU if there are several, and returns whether it did."""
    if is_rank():
        return False

    import torch

    from tigon.parallel.launch import launch

    on_gpu = not settings.use_cpu and torch.cuda.is_available()
    if processes := processes_to_start(torch.cuda.device_count() if on_gpu else 1):
        launch(arguments, processes, settings.stall_timeout)
    return bool(processes)
