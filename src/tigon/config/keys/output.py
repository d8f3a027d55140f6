"""The keys that say what a run writes, and when it logs, saves and evaluates."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from tigon.config.keys.types import COMMA_SEPARATED, Count, NonNegative, Positive, Section, UserPath

Strategy = Literal["no", "steps", "epoch"]
Service = Literal[
    "none",
    "tensorboard",
    "wandb",
    "mlflow",
    "swanlab",
    "azure_ml",
    "clearml",
    "codecarbon",
    "comet_ml",
    "dagshub",
    "dvclive",
    "flyte",
    "kubeflow",
    "neptune",
    "trackio",
]
MetricName = Literal["cer", "box_iou", "rouge", "exact_match", "boxed_math"]


class OutputKeys(Section):
    """Output and logging

    The guide is docs/checkpoints.md.
    """

    output_dir: UserPath
    """The folder for the trained model, its checkpoints and its logs."""
    overwrite_output_dir: bool = False
    """Replace an earlier run in `output_dir`. Its model is removed once the new one is written, and files
    that Tigon did not write stay."""
    logging_steps: Positive | None = None
    """The steps between log entries, or below 1 a fraction of the run. The last step is always logged. If
    unset, a long run has 100 to 250 entries, but they are at most 500 steps apart."""
    plot_loss: bool = False
    """Plot the loss and the speed when the run ends or stops."""
    report_to: Annotated[tuple[Service, ...], COMMA_SEPARATED] | None = None
    """`none`, or any of `tensorboard`, `wandb`, `mlflow`, `swanlab`, `azure_ml`, `clearml`, `codecarbon`,
    `comet_ml`, `dagshub`, `dvclive`, `flyte`, `kubeflow`, `neptune` and `trackio`. Each needs its package."""
    run_name: str | None = None
    """The run's name in the tracking services. If unset, it is the output folder's name."""
    logging_dir: UserPath | None = None
    """TensorBoard's folder. If unset, it is a folder in `output_dir/runs`."""


class HubKeys(Section):
    """Uploading

    `tigon export` reads these keys too. The guide is docs/serving.md#uploading.
    """

    push_to_hub: bool = False
    """Upload the final model and its model card to the Hugging Face hub. Checkpoints, logs and predictions
    are never uploaded."""
    hub_model_id: str | None = None
    """The repository, as `owner/name`, or as `name` in your own account. If unset, it is the folder's
    name."""
    hub_private_repo: bool | None = None
    """If unset, a new repository is private, and an existing one stays as it is. `false` makes a new one
    public, and `true` refuses an existing one that is public."""
    hub_revision: str | None = None
    """The branch to upload to, which is created if needed. If unset, it is the main branch."""
    hub_token: Annotated[str | None, Field(repr=False)] = None
    """The access token, which is never saved or shown. If unset, it is `HF_TOKEN`, or the one from
    `hf auth login`."""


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

    Evaluation needs `eval_dataset` or `val_size`. The guide is docs/evaluation.md.
    """

    do_eval: bool = False
    """Evaluate the final model. If the key is left out, that happens whenever there is evaluation data. Any
    `eval_strategy` but `no` implies it."""
    eval_strategy: Strategy = "no"
    """Evaluate during training by `steps` or at each `epoch`, and after the last step. `no` schedules
    none."""
    eval_steps: Positive | None = None
    """The steps between evaluations, or below 1 a fraction of the run. If unset, it is `logging_steps`, or
    else 500."""
    eval_on_start: bool = False
    """Also evaluate before the first step."""
    eval_metrics: Annotated[tuple[MetricName, ...], COMMA_SEPARATED] = ()
    """What to score generated replies by: any of `cer`, `box_iou`, `rouge`, `exact_match` and `boxed_math`.
    It implies `predict_with_generate`."""
    per_device_eval_batch_size: Count = 8
    """The samples or pairs that are evaluated at a time."""
    load_best_model_at_end: bool = False
    """Make the best evaluated checkpoint the final model."""
    metric_for_best_model: str = "loss"
    """The evaluation metric that picks the best checkpoint, with or without `eval_`. Under GRPO the default
    is `reward`."""
    greater_is_better: bool | None = None
    """Whether that metric should be high. If unset, it is true unless the name ends in `loss` or `cer`."""
    early_stopping_patience: Count | None = None
    """End the run after this many evaluations in a row in which `metric_for_best_model` has not improved."""
    early_stopping_threshold: NonNegative = 0.0
    """For early stopping, the metric must beat its best value by more than this to count as improved."""

    @model_validator(mode="before")
    @classmethod
    def _generate_for_metrics(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {"predict_with_generate": True} | given if given.get("eval_metrics") else given
