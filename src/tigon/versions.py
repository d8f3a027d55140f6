"""Refuses unsupported releases of torch, transformers and PEFT, before importing them can fail obscurely."""

import re
import sys
from importlib import metadata

from tigon.errors import TigonError

Release = tuple[int, ...]

# These are the first release that works and the first that does not. pyproject.toml has the same bounds.
SUPPORTED: dict[str, tuple[Release, Release | None]] = {
    "torch": ((2, 10), None),
    "transformers": ((5, 3), (6,)),
    "peft": ((0, 18), None),
}


def installed_version(name: str) -> str | None:
    """Returns a package's version, or None.

    An imported module is asked first, since a checkout on the path has no metadata.
    """
    try:
        return str(getattr(sys.modules.get(name), "__version__", None) or metadata.version(name))
    except metadata.PackageNotFoundError:
        return None


def release_of(version: str) -> Release:
    """Parses a version. Nightlies and NVIDIA's container builds count as the release that they lead to."""
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def require_supported(*names: str) -> None:
    """Checks the named packages, or else torch and transformers, without importing them."""
    problems, fixes = [], []
    for name in names or ("torch", "transformers"):
        first, end = SUPPORTED[name]
        if (found := installed_version(name)) is None:
            continue  # Importing it will say so plainly.
        if release_of(found) < first or (end and release_of(found) >= end):
            wanted = f"{_dotted(first)} or later" + (f", below {_dotted(end)}" if end else "")
            problems.append(f"{name} {found} is installed, but Tigon needs {wanted}.")
            fixes.append(f"'{name}>={_dotted(first)}" + (f",<{_dotted(end)}'" if end else "'"))
    if problems:
        raise TigonError(f"{' '.join(problems)} See docs/versions.md, or run: pip install {' '.join(fixes)}")


def _dotted(release: Release) -> str:
    return ".".join(map(str, release))
