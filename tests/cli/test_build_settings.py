"""What `pip install` hands to CMake, and what CMake chooses on each kind of machine."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from scikit_build_core.settings.skbuild_read_settings import SettingsReader

ROOT = Path(__file__).parents[2]
PYPROJECT = ROOT / "pyproject.toml"
ALL = "80;86;89;90;100;120"


@pytest.mark.parametrize(("name", "value"), [("TIGON_CUDA", "OFF"), ("TIGON_CUDA_ARCHITECTURES", "80;90")])
def test_a_variable_reaches_cmake_only_when_it_is_set(monkeypatch, name, value):
    def defined():
        return SettingsReader.from_file(PYPROJECT).settings.cmake.define.get(name)

    monkeypatch.delenv(name, raising=False)
    assert defined() is None
    monkeypatch.setenv(name, value)
    assert defined() == value


def test_make_and_pip_build_with_the_same_packages():
    project = tomllib.loads(PYPROJECT.read_text())
    for_make = {each for each in project["dependency-groups"]["build"] if isinstance(each, str)}
    for_make |= {pin for pin in project["tool"]["uv"]["constraint-dependencies"] if pin.startswith("torch=")}
    assert for_make == set(project["build-system"]["requires"])


class Machine:
    """A folder of stand-ins for nvidia-smi and nvcc, in which the functions of cuda_choices.cmake run."""

    def __init__(self, folder, gpus=(), driver="13.0", packaged="13.0", toolkit="11.8"):
        self.folder = folder
        if gpus:
            listing = "".join(f"echo {gpu};" for gpu in gpus)
            self._program("bin/nvidia-smi", f'[ $# = 0 ] && echo "CUDA Version: {driver}" || {{ {listing} }}')
        (folder / "nvidia/cu13").mkdir(parents=True)
        if packaged:
            self._program("nvidia/cu13/bin/nvcc", f"echo release {packaged},")
        self._program("toolkit/bin/nvcc", f"echo release {toolkit},")

    def _program(self, name, commands):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{commands}\n")
        path.chmod(0o755)

    def choose(self, what, architectures=""):
        """Returns the choice, or the error's text."""
        script = self.folder / "choose.cmake"
        script.write_text(
            f"""cmake_minimum_required(VERSION 3.26)
            set(Python_EXECUTABLE "{sys.executable}")
            set(TIGON_CUDA_ARCHITECTURES "{architectures}")
            include("{ROOT}/cmake/python_packages.cmake")
            include("{ROOT}/cmake/cuda_choices.cmake")
            choose_{what}(choice)
            file(WRITE "{self.folder}/choice" "${{choice}}")"""
        )
        paths = {"PATH": self.folder / "bin", "CUDA_HOME": self.folder / "toolkit", "PYTHONPATH": self.folder}
        command = [Path(sys.executable).with_name("cmake"), "-P", script]
        done = subprocess.run(command, env=paths, capture_output=True, text=True)
        if done.returncode:
            return " ".join(done.stderr.split())
        return (self.folder / "choice").read_text().removeprefix(f"{self.folder}/")


@pytest.mark.parametrize(
    ("gpus", "setting", "expected"),
    [
        ((), "", ALL),
        (("7.5",), "", ALL),
        (("9.0", "7.5", "8.6", "9.0"), "", "86;90"),
        (("12.1", "10.3"), "", "100;120"),
        (("9.0",), "all", ALL),
        (("9.0",), "120;80", "80;120"),
    ],
)
def test_architectures_are_the_named_ones_or_the_machines_or_all(tmp_path, gpus, setting, expected):
    assert Machine(tmp_path, gpus).choose("architectures", setting) == expected


@pytest.mark.parametrize("setting", ["9.0", "75"])
def test_an_unusable_architecture_is_refused(tmp_path, setting):
    assert f"TIGON_CUDA_ARCHITECTURES has '{setting}'" in Machine(tmp_path).choose("architectures", setting)


@pytest.mark.parametrize(
    ("machine", "setting", "expected"),
    [
        ({"toolkit": "13.1"}, "", "nvidia/cu13/bin/nvcc"),
        ({"gpus": ["9.0"], "toolkit": "12.8"}, "", "nvidia/cu13/bin/nvcc"),
        ({"gpus": ["9.0"], "driver": "12.4", "toolkit": "12.8"}, "", "toolkit/bin/nvcc"),
        ({"gpus": ["9.0"], "driver": "12.4"}, "100", "nvidia/cu13/bin/nvcc"),
        ({"packaged": None, "toolkit": "12.8"}, "", "toolkit/bin/nvcc"),
    ],
)
def test_the_packaged_nvcc_comes_first_if_the_driver_suits_it(tmp_path, machine, setting, expected):
    assert Machine(tmp_path, **machine).choose("nvcc", setting) == expected


@pytest.mark.parametrize(
    ("machine", "error"),
    [({"gpus": ["9.0"], "driver": "12.4"}, "driver stops at CUDA 12"), ({"packaged": None}, "Found no nvcc")],
)
def test_the_build_fails_without_a_suitable_nvcc(tmp_path, machine, error):
    assert error in Machine(tmp_path, **machine).choose("nvcc")
