"""Notices whether a job's model really goes through Tigon, and says so if it does not."""

import atexit
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from tigon.hosts.imports import after_import

RECEIPT = "TIGON_RUN_RECEIPT"  # names a file that any process creates once it has used the kernels

_SWITCHES = """\
Turn on your trainer's Liger switch:
  Trainer, TRL     use_liger_kernel=True
  LLaMA-Factory    enable_liger_kernel: true
  ms-swift         --use_liger_kernel true
  verl             actor_rollout_ref.model.use_liger=true
In code of your own, call tigon.accelerate(model)."""


def warn_unpatched(finding: str) -> None:
    rule = "!" * 80
    print(f"\n{rule}\nTIGON IS NOT IN USE: {finding}\n{_SWITCHES}\n{rule}\n", file=sys.stderr, flush=True)


def watch(receipt: str | None) -> None:
    """Judges at the first optimizer step, which every trainer takes, and long before its job ends."""
    is_judged = False

    def judge(*_: object) -> None:
        nonlocal is_judged
        if not is_judged and not _leave_receipt(receipt):
            warn_unpatched("this process has taken an optimizer step without Tigon's kernels.")
        is_judged = True

    def add_hook(module: Any) -> None:
        module.register_optimizer_step_post_hook(judge)

    after_import("torch.optim.optimizer", add_hook)
    atexit.register(_leave_receipt, receipt)


def _leave_receipt(receipt: str | None) -> bool:
    library = sys.modules.get("tigon.ops.library")
    if library is None or not library.have_layers_run():
        return False
    if receipt:
        with suppress(OSError):  # Its folder exists only on the machine that started the job.
            Path(receipt).touch()
    return True
