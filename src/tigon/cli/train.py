"""`tigon train`: checks the config, then trains in this process or launches one rank per GPU."""

from typing import TYPE_CHECKING

from tigon.cli.common import ConfigFile, Overrides, plain_console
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
    if is_rank():
        return _train_as_a_rank(settings, no_effect)
    if node_rank() == 0:
        preflight(settings)
    sources = sources_of(settings)

    import torch

    from tigon.parallel.launch import launch

    on_gpu = not settings.use_cpu and torch.cuda.is_available()
    if processes := processes_to_start(torch.cuda.device_count() if on_gpu else 1):
        return launch(["train", str(config), *(overrides or ())], processes, settings.stall_timeout)

    from tigon.train import run

    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    return run.train(settings, sources, no_effect, plain_console(), device)


def _train_as_a_rank(settings: "TrainConfig", no_effect: dict[str, str]) -> None:
    import torch

    from tigon.data.readers.sources import sources_of
    from tigon.parallel.process_group import join_job
    from tigon.train import run
    from tigon.train.preflight import preflight

    on_gpu = not settings.use_cpu and torch.cuda.is_available()
    with join_job(on_gpu, settings.ddp_backend, settings.stall_timeout) as (host_group, device):
        host_group.run_on_rank0(lambda: preflight(settings))
        sources = host_group.run_on_all(lambda: sources_of(settings))[host_group.rank]
        run.train(
            settings, sources, no_effect, plain_console(quiet=not host_group.is_rank0), device, host_group
        )
