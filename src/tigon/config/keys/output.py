"""The keys that say what a run writes, and when it logs, saves and evaluates."""

from typing import Annotated, Literal

from pydantic import Field

from tigon.config.keys.types import COMMA_SEPARATED, Count, Positive, Section, UserPath

Strategy = Literal["no", "steps", "epoch"]


class OutputKeys(Section):
    """Output and logging

    The guide is docs/checkpoints.md.
    """

    output_dir: UserPath
    """The folder for the trained model, its checkpoints and its logs."""
    overwrite_output_dir: bool = False
    """Replace an earlier run in `output_dir`. Its model is removed once the new one is written, and files
    that Tigon did not write stay."""
    logging_steps: Positive = 500
    """The steps between log entries, or below 1 a fraction of the run. The last step is always logged."""
    plot_loss: bool = False
    """Plot the loss and the speed when the run ends or stops."""
    report_to: Annotated[tuple[Literal["none", "tensorboard", "wandb"], ...], COMMA_SEPARATED] | None = None
    """`tensorboard`, `wandb`, both, or `none`. Each needs the pip extra of the same name."""
    run_name: str | None = None
    """The run's name in Weights & Biases. If unset, it is the output folder's name."""
    logging_dir: UserPath | None = None
    """TensorBoard's folder. If unset, it is a folder in `output_dir/runs`."""


class CheckpointKeys(Section):
    """Checkpoints

    The guide is docs/checkpoints.md#starting-and-resuming.
    """

    save_strategy: Strategy = "steps"
    """Save a checkpoint by `steps` or at each `epoch`, and after the last step. `no` schedules none."""
    save_steps: Positive = 500
    """The steps between checkpoints, or below 1 a fraction of the run."""
    save_total_limit: Count | None = None
    """The number of checkpoints to keep. The best and the newest are always kept, and count towards it."""
    save_only_model: bool = False
    """Leave the training state out of checkpoints, which then cannot be resumed."""
    resume_from_checkpoint: Annotated[bool | UserPath | None, Field(union_mode="left_to_right")] = None
    """A checkpoint's folder, `true` for the last checkpoint in `output_dir`, or `false` never to resume. If
    unset, an unfinished run resumes."""
    max_skipped_steps: Count = 10
    """The run stops after this many steps in a row in which the gradient is not finite, or in which most
    rewards fail."""


class EvaluationKeys(Section):
    """Evaluation

    Evaluation needs `eval_dataset` or `val_size`. The guide is docs/checkpoints.md#evaluation.
    """

    do_eval: bool = False
    """Evaluate the final model. If the key is left out, that happens whenever there is evaluation data. Any
    `eval_strategy` but `no` implies it."""
    eval_strategy: Strategy = "no"
    """Evaluate during training by `steps` or at each `epoch`, and after the last step. `no` schedules
    none."""
    eval_steps: Positive | None = None
    """The steps between evaluations, or below 1 a fraction of the run. If unset, it is `logging_steps`."""
    per_device_eval_batch_size: Count = 8
    """The samples or pairs that are evaluated at a time."""
    load_best_model_at_end: bool = False
    """Make the best evaluated checkpoint the final model."""
    metric_for_best_model: str = "loss"
    """The evaluation metric that picks the best checkpoint, with or without `eval_`. Under GRPO the default
    is `reward`."""
    greater_is_better: bool | None = None
    """Whether that metric should be high. If unset, it is true for any name that does not end in `loss`."""
