"""The driver of `tigon bench`: it checks a request, and hands each workload to the suite that measures it.

This module does not import torch, so that `--help` and a bad request are answered at once.
"""

import importlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tigon.bench.options import Options
from tigon.bench.results import COMPILED, LIGER_FLA, LIGER_SONICMOE, OURS, TRL, UNSLOTH, Result
from tigon.bench.workloads import WORKLOADS
from tigon.errors import TigonError

ALL_OPERATORS = "operators"
MIN_TIMED_STEPS = 5
IN_TRAINER = (OURS, "transformers", "liger")  # These systems can be timed inside Trainer.


@dataclass(frozen=True)
class Suite:
    """Workloads that are measured in the same way, by `run(names, options, device)` of one module."""

    title: str
    module: str
    workloads: tuple[str, ...]
    flags: tuple[str, ...] = ()  # These are the optional flags that the suite reads.
    required_flags: tuple[str, ...] = ()
    systems: tuple[str, ...] = ()
    needs_gpu: bool = True


TRAINING_STEPS = Suite(
    "training steps",
    "steps.suite",
    tuple(WORKLOADS),
    (
        *("--peers", "--system", "--profile", "--fp8", "--fresh-shapes", "--both-shapes", "--master-weights"),
        *("--precompile", "--in-trainer", "--zero3", "--short", "--held-sms", "--ranks", "--config"),
        "--expert-load",
    ),
    systems=(*IN_TRAINER, COMPILED, UNSLOTH, LIGER_SONICMOE, LIGER_FLA),
)
OPERATORS = Suite(
    "single operators",
    "operators.catalogue",
    ("loss", "experts", "expert-shapes", "attention", "delta", "norm", "adamw"),
    ("--peers",),
)
GRPO = Suite(
    "GRPO",
    "grpo.suite",
    ("grpo-dense", "grpo-moe-lora", "grpo-moe-lora-spread", "grpo-moe-rank", "grpo-page"),
    ("--peers", "--system", "--profile"),
    systems=(OURS, TRL),
)
DPO = Suite("DPO", "dpo", ("dpo", "dpo-page"), ("--peers", "--system"), systems=(OURS, TRL))

# Training steps come first: their workers need the whole GPU, before this process has a CUDA context.
SUITES = (
    TRAINING_STEPS,
    OPERATORS,
    GRPO,
    DPO,
    Suite("questions about the same pages", "questions", ("sft-page",)),
    Suite("generation", "generation", ("generate",), ("--profile",)),
    Suite("LoRA on a quantised base", "quantized", ("quantized",), ("--samples", "--profile")),
    Suite("the planner's accuracy", "predictions", ("predictions",), ("--setting", "--fp8")),
    Suite("FP8's accuracy", "convergence", ("convergence",), ("--seed",), ("--text", "--held-out")),
    Suite("image preprocessing", "photos", ("photos",), (), ("--model", "--photo"), needs_gpu=False),
)

Selection = dict[Suite, list[str]]


def run_benchmarks(names: Sequence[str], options: Options) -> Iterator[Result]:
    """Checks the request, and then yields each result as soon as it is known."""
    selection = _select(names)
    _check_training_options(selection, options)
    _check_flags(selection, options)

    import torch

    from tigon.bench.device import require_gpu

    cpu = torch.device("cpu")
    gpu = require_gpu() if any(suite.needs_gpu for suite in selection) else cpu
    for suite, workloads in selection.items():
        module = importlib.import_module(f"tigon.bench.{suite.module}")
        yield from module.run(workloads, options, gpu if suite.needs_gpu else cpu)


def _select(names: Sequence[str]) -> Selection:
    """Groups the names by suite, in the order of `SUITES`."""
    known = [*(name for suite in SUITES for name in suite.workloads), ALL_OPERATORS]
    if unknown := [name for name in names if name not in known]:
        raise TigonError(f"Unknown workload {unknown[0]!r}. Choose from {', '.join(known)}.")
    if not names:
        raise TigonError(f"Name a workload. Choose from {', '.join(known)}.")
    if ALL_OPERATORS in names:
        names = [*OPERATORS.workloads, *names]
    grouped = {suite: [name for name in dict.fromkeys(names) if name in suite.workloads] for suite in SUITES}
    return {suite: workloads for suite, workloads in grouped.items() if workloads}


def _check_flags(selection: Selection, options: Options) -> None:
    """Refuses a missing flag, and a flag or a system that none of the selected workloads has."""
    given = options.flags()
    taken = dict.fromkeys(flag for suite in selection for flag in (*suite.required_flags, *suite.flags))
    if unused := [flag for flag in given if flag not in (*taken, "--steps")]:
        raise TigonError(f"These workloads take only {', '.join(taken)} and --json. Drop {unused[0]}.")
    for suite, workloads in selection.items():
        if missing := [flag for flag in suite.required_flags if flag not in given]:
            raise TigonError(f"{workloads[0]} needs {' and '.join(missing)}.")
    systems = dict.fromkeys(name for suite in selection for name in suite.systems)
    if unknown := [name for name in options.system or () if name not in systems]:
        raise TigonError(f"Unknown system {unknown[0]!r}. Choose from {', '.join(systems)}.")


def _check_training_options(selection: Selection, options: Options) -> None:
    """Refuses the options of training steps that exclude each other."""
    systems = set(options.system or ())
    if (options.overrides or options.config) and not options.ranks:
        raise TigonError("A config and its keys apply only with --ranks.")
    has_peers = options.peers or systems or options.precompile
    if options.ranks and (has_peers or list(selection) != [TRAINING_STEPS]):
        raise TigonError("--ranks times Tigon's training steps. Name those, and no other workloads or peers.")
    if options.fp8 and (options.peers or systems - {OURS} or options.ranks):
        raise TigonError(
            "--fp8 compares Tigon with itself. Drop the peers, or with --ranks, give precision=fp8."
        )
    if (options.in_trainer or options.zero3) and (options.ranks or systems - {*IN_TRAINER}):
        raise TigonError(f"Inside Trainer, there is no --ranks, and no system but {', '.join(IN_TRAINER)}.")
    if options.expert_load and not options.ranks:
        raise TigonError("--expert-load applies only with --ranks.")
    if options.held_sms and (options.in_trainer or options.zero3):
        raise TigonError("Inside Trainer, there is no --held-sms.")
    if TRAINING_STEPS in selection and options.steps and options.steps < MIN_TIMED_STEPS:
        raise TigonError(f"--steps is {options.steps}, but a median needs at least {MIN_TIMED_STEPS}.")
