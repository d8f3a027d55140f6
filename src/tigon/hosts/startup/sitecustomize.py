"""Python runs this as it starts, wherever `tigon run` has put this folder on PYTHONPATH."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path


def _run_shadowed_sitecustomize() -> None:
    here = str(Path(__file__).parent)
    spec = PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if entry != here])
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


def _activate() -> None:
    try:
        from tigon.hosts.activation import activate
        from tigon.hosts.usage_check import RECEIPT_VARIABLE, check_usage
    except ImportError:
        print(
            f"tigon run: Tigon is not installed for {sys.executable}, which runs without it.", file=sys.stderr
        )
        return
    activate()
    check_usage(os.environ.get(RECEIPT_VARIABLE))


_run_shadowed_sitecustomize()
_activate()
