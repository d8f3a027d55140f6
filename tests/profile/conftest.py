"""Fixtures that profile a small, healthy run."""

import pytest

from support.profiles import read_profile, write_config, write_inputs
from tigon.cli.profile import profile


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.fixture
def tigon_profile(inputs, tmp_path):
    """Profiles the healthy run with these changes, into tmp_path/"profile"; returns the profile."""

    def run(*, compare=False, steps=3, **settings):
        config = write_config(inputs, tmp_path, **settings)
        profile(config, output=tmp_path / "profile", steps=steps, compare=compare)
        return read_profile(tmp_path / "profile")

    return run
