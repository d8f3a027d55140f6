"""The message for a release outside the supported range. tests/hosts/test_versions.py runs real ones."""

import sys
from types import SimpleNamespace

import pytest

from tigon import TigonError
from tigon.doctor.packages import requirements
from tigon.versions import SUPPORTED, release_of, require_supported


@pytest.fixture
def pretend(monkeypatch):
    def install(**versions):
        for name, version in versions.items():
            monkeypatch.setitem(sys.modules, name, SimpleNamespace(__version__=version))

    return install


def test_the_range_is_the_one_that_the_package_declares():
    declared = {
        each.name: {bound.operator: release_of(bound.version) for bound in each.specifier}
        for each in requirements()
        if each.name in SUPPORTED
    }
    assert {name: (bounds[">="], bounds.get("<")) for name, bounds in declared.items()} == SUPPORTED


def test_both_old_releases_are_named_with_one_fix(pretend):
    pretend(torch="2.8.0+cu128", transformers="4.57.1")
    fix = "pip install 'torch>=2.10' 'transformers>=5.3,<6'"
    with pytest.raises(TigonError, match=rf"^torch 2.8.0\+cu128 is .* transformers 4.57.1 is .*{fix}$"):
        require_supported()


@pytest.mark.parametrize("transformers", ["5.2.9", "6.0.0.dev0", "6.1.0"])
def test_a_prerelease_counts_as_its_release(transformers, pretend):
    pretend(torch="2.10.0a0+b4e4ee81d3.nv25.12", transformers=transformers)
    with pytest.raises(TigonError, match=f"^transformers {transformers} is installed"):
        require_supported()
