"""The files of generated text in an output folder."""

from tigon.config.schema import TrainConfig

COMPLETIONS_FILE = "completions.jsonl"
PREDICTIONS_FILE = "generated_predictions.jsonl"


def generated_files(config: TrainConfig) -> set[str]:
    """Returns the names of those that this run writes."""
    is_written = {
        COMPLETIONS_FILE: config.stage == "grpo" and config.log_completions > 0,
        PREDICTIONS_FILE: config.generates and config.evaluates,
    }
    return {name for name, written in is_written.items() if written}
