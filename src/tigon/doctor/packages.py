"""Checks the installed packages against the versions that Tigon declares."""

import platform
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

from tigon.doctor.findings import Finding

_PROJECT = Path(__file__).parents[3] / "pyproject.toml"
_SHOWN = ("torch", "transformers", "peft")


def requirements() -> list[Requirement]:
    """Returns Tigon's requirements, without extras.

    A checkout's pyproject.toml is preferred, since the installed metadata may be old or absent.
    """
    project = (
        tomllib.loads(_PROJECT.read_text(encoding="utf-8")).get("project", {}) if _PROJECT.is_file() else {}
    )
    lines = project["dependencies"] if project.get("name") == "tigon" else metadata.requires("tigon") or []
    return [
        each for each in map(Requirement, lines) if not each.marker or each.marker.evaluate({"extra": ""})
    ]


def _installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def check_versions() -> Finding:
    """Checks that every requirement is installed in a supported version."""
    needed = requirements()
    found = {each.name: _installed(each.name) for each in needed}
    figures = {"python": platform.python_version(), "tigon": _installed("tigon"), **found}
    unmet = [
        each
        for each in needed
        # Nightlies and NVIDIA's containers number themselves as pre-releases of what they lead to.
        if not (version := found[each.name]) or not each.specifier.contains(_release_of(version))
    ]
    if not unmet:
        shown = ", ".join(f"{name} {figures[name]}" for name in ("python", "tigon", *_SHOWN) if figures[name])
        return Finding("versions", "ok", shown, figures=figures)
    detail = "; ".join(
        f"{each.name} is {found[each.name] or 'not installed'}, but must be {each.specifier}"
        for each in unmet
    )
    fix = "pip install " + " ".join(f"'{each}'" for each in unmet)
    return Finding("versions", "failed", detail, fix, figures=figures)


def _release_of(version: str) -> str:
    try:
        return Version(version).base_version
    except InvalidVersion:
        return "0"
