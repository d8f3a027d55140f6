"""Checks that another trainer's job really runs Tigon's kernels, and warns loudly if it does not."""

import atexit
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from tigon.hosts.import_hooks import after_import

# This variable names a file that a process creates once it has used the kernels.
RECEIPT_VARIABLE = "TIGON_RUN_RECEIPT"

_SWITCHES = """\
Turn on your trainer's Liger switch:
  Trainer, TRL     use_liger_kernel=True
  LLaMA-Factory    enable_liger_kernel: true
  ms-swift         --use_liger_kernel true
  verl             actor_rollout_ref.model.use_liger=true
In code of your own, call tigon.accelerate(model)."""


def warn_unpatched(finding: str) -> None:
    """Prints what was found, and how to turn Tigon on in each trainer."""
    rule = "!" * 80
    print(f"\n{rule}\nTIGON IS NOT IN USE: {finding}\n{_SWITCHES}\n{rule}\n", file=sys.stderr, flush=True)


def check_usage(receipt: str | None) -> None:
    """Checks at the first optimizer step, which every trainer takes long before its job ends."""
    is_checked = False

    def check(*_: object) -> None:
        nonlocal is_checked
        if not is_checked and not _leave_receipt(receipt):
            warn_unpatched("this process has taken an optimizer step without Tigon's kernels.")
        is_checked = True

    def add_hook(module: Any) -> None:
        module.register_optimizer_step_post_hook(check)

    after_import("torch.optim.optimizer", add_hook)
    atexit.register(_leave_receipt, receipt)


def _leave_receipt(receipt: str | None) -> bool:
    library = sys.modules.get("tigon.ops.library")
    if library is None or not library.have_layers_run():
        return False
    if receipt:
        with suppress(OSError):  # The receipt's folder exists only on the node that started the job.
            Path(receipt).touch()
    return True
