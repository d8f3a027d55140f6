"""Imports the peers' packages, which Tigon does not depend on."""

import importlib
import importlib.util
from typing import Any

from tigon.errors import TigonError


def import_peer(module: str, distribution: str) -> Any:
    """Imports `module`, or names the distribution that would provide it."""
    if importlib.util.find_spec(module.partition(".")[0]) is None:
        raise TigonError(f"not installed; run `pip install {distribution}`")
    return importlib.import_module(module)
