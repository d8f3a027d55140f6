"""Finds the weights that a run starts from and compares with, and checks adapters against their bases."""

from dataclasses import dataclass
from functools import partial

import torch
from transformers import PreTrainedConfig

from tigon.checkpoint.adapter_stack import adapter_names, checked_stack
from tigon.checkpoint.hub import WEIGHT_FILES, find_model
from tigon.checkpoint.merge import merged
from tigon.checkpoint.provenance import BaseRecord
from tigon.checkpoint.reader import Checkpoint
from tigon.checkpoint.reference_model import Reference, first_release_fingerprint, reference_weights
from tigon.checkpoint.starting_point import StartingPoint
from tigon.config.schema import TrainConfig
from tigon.errors import SharedError
from tigon.runtime.files import expand_home
from tigon.runtime.host_group import HostGroup
from tigon.train.resume import BASE, FIRST_RELEASE_REFERENCE, REFERENCE


@dataclass(frozen=True)
class StartingWeights:
    """The checkpoints that a run loads, none of which has been read yet."""

    source: Checkpoint  # Every adapter but the one that trains is merged in.
    base: BaseRecord | None  # It describes `source`. Random weights have none.
    reference: tuple[Checkpoint, PreTrainedConfig] | None  # This is None unless it is loaded separately.
    fingerprints: dict[str, str | None]  # A resumed run must have the same ones.


def starting_weights(
    config: TrainConfig,
    start: StartingPoint,
    reference: Reference | None,
    reference_config: PreTrainedConfig | None,
    device: torch.device,
    host_group: HostGroup,
    resumes_first_release: bool,
) -> StartingWeights:
    """Resolves the model's and the reference's adapters. Only rank 0 reads the weights' fingerprints."""
    check = partial(checked_stack, output_dir=config.output_dir, allow_other_base=config.allow_other_base)
    source, names = start.weights(device), adapter_names(config.adapter_name_or_path)
    base = reference_stack = separate_reference = None
    if not config.train_from_scratch:
        base = reference_stack = host_group.run_on_rank0(partial(check, config.model_name_or_path, names))
        if names:
            base = base.model_copy(update={"adapters": base.adapters[:-1]})
        _require_outside_output(base, config)
        source = merged(source, start.model_config, base.adapters)
    if reference and reference_config:
        find_model(reference.model, WEIGHT_FILES, "ref_model")  # All ranks download at the same time.
        reference_stack = host_group.run_on_rank0(
            partial(check, reference.model, reference.adapters, key="ref_model_adapters")
        )
        _require_outside_output(reference_stack, config)
        separate_reference = reference_weights(reference_stack, reference_config), reference_config
    elif reference and len(reference.adapters) < len(names):
        reference_stack = base

    fingerprints: dict[str, str | None] = {BASE: _describe(base) or "random weights", REFERENCE: None}
    if reference:
        fingerprints[REFERENCE] = _describe(reference_stack) or f"random weights of seed {config.seed}"
    if reference and resumes_first_release:
        # No reference of that release had an adapter.
        fingerprints[FIRST_RELEASE_REFERENCE] = (
            f"a model with {reference_stack.adapters[-1].name}"
            if reference_stack and reference_stack.adapters
            else first_release_fingerprint(separate_reference[0] if separate_reference else source)
        )
    return StartingWeights(source, base, separate_reference, fingerprints)


def _describe(stack: BaseRecord | None) -> str | None:
    return "+".join(each.fingerprint for each in (stack.model, *stack.adapters)) if stack else None


def _require_outside_output(stack: BaseRecord, config: TrainConfig) -> None:
    """Refuses an adapter in `output_dir`.

    One that was found through another adapter's record has not been through the config's checks.
    """
    output = config.output_dir.resolve()
    for adapter in stack.adapters:
        folder = expand_home(adapter.name)
        if folder == output or (folder.parent == output and folder.name.startswith("checkpoint-")):
            raise SharedError(
                f"output_dir: {config.output_dir} holds the adapter {adapter.name}, which this run and its "
                "result need. Choose another folder."
            )
