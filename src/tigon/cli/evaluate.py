"""`tigon eval`."""

import json
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from tigon.cli.common import Overrides
from tigon.cli.train import launch_ranks


def evaluate(
    model: Annotated[
        str,
        typer.Argument(
            help="A run's folder, its YAML config or one of its checkpoints, or any model or adapter."
        ),
    ],
    overrides: Overrides = None,
    output: Annotated[
        Path | None, typer.Option(help="Write every prediction to this new JSON Lines file.")
    ] = None,
) -> None:
    """Score a model on held-out data, and print the metrics as JSON.

    Example: tigon eval saves/ocr eval_dataset=receipts.jsonl,signs.jsonl eval_metrics=cer
    """
    from tigon.train.eval_settings import read_eval_config

    settings = read_eval_config(model, overrides or (), generates=output is not None)
    arguments = ["eval", model, *(overrides or ()), *(["--output", str(output)] if output else [])]
    if launch_ranks(arguments, settings):
        return

    from tigon.metrics.history import for_json
    from tigon.rl.reward_failures import require_rewards
    from tigon.runtime.environment import is_rank, variable
    from tigon.train.ranks import leave_job
    from tigon.train.trainer import Trainer

    with closing(Trainer((settings, {}))) as trainer:
        metrics = trainer.evaluate(output)
    leave_job()
    if not (is_rank() and variable("RANK")):
        print(json.dumps(for_json(metrics), indent=2, ensure_ascii=False))
        require_rewards([{"reward_failures": metrics.get("eval_reward_failures")}])
