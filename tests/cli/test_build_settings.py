"""What `pip install` hands to CMake."""

from pathlib import Path

import pytest
from scikit_build_core.settings.skbuild_read_settings import SettingsReader

PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"


@pytest.mark.parametrize(("name", "value"), [("TIGON_CUDA", "OFF"), ("TIGON_CUDA_ARCHITECTURES", "80;90")])
def test_a_variable_reaches_cmake_only_when_it_is_set(monkeypatch, name, value):
    def defined():
        return SettingsReader.from_file(PYPROJECT).settings.cmake.define.get(name)

    monkeypatch.delenv(name, raising=False)
    assert defined() is None
    monkeypatch.setenv(name, value)
    assert defined() == value
