"""An environment for each file of tests/hosts/requirements, with the one wheel of Tigon installed in it."""

import contextlib
import hashlib
import os
import signal
import subprocess
import sys
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
_HOME = ROOT / "build/hosts" / os.environ.get("PYTEST_XDIST_WORKER", "")
_LIGER = "liger-kernel==0.8.2"
_SETTINGS = {
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
    "WANDB_MODE": "disabled",
}


def _uv(*arguments):
    program = max(ROOT.glob("build/uv-*/bin/uv"))
    # pyproject.toml would otherwise hold every host to the versions of the lock file.
    done = subprocess.run([program, "--no-config", *arguments], capture_output=True, text=True, cwd=_HOME)
    assert not done.returncode, done.stderr


@cache
def _wheel():
    """Packs the library that `make setup` built."""
    settings = ("-C", "wheel.cmake=false", "-C", "sdist.include=src/tigon/libtigon.so")
    where = ("--python", sys.executable, "--out-dir", _HOME / "wheel", "--clear")
    _uv("build", "--wheel", "--no-build-isolation", *settings, *where, ROOT)
    return next((_HOME / "wheel").glob("*.whl"))


@cache
def package_folder(pin):
    """One package without its dependencies, for PYTHONPATH."""
    _HOME.mkdir(parents=True, exist_ok=True)
    if not any((folder := _HOME / pin).glob("*.dist-info")):
        _uv("pip", "install", "--python", sys.executable, "--no-deps", "--target", folder, pin)
    return folder


class Environment:
    def __init__(self, name):
        self.folder = _HOME / name
        self.python = self.folder / "bin/python"
        _HOME.mkdir(parents=True, exist_ok=True)
        requirements, stamp = ROOT / f"tests/hosts/requirements/{name}.txt", self.folder / "installed"
        wanted = hashlib.sha256(
            requirements.read_bytes() + (ROOT / "pyproject.toml").read_bytes()
        ).hexdigest()
        install = ("pip", "install", "--python", self.python)
        if not stamp.exists() or stamp.read_text() != wanted:
            _uv("venv", "--clear", "--python", sys.executable, self.folder)
            # Resolved together, so that a bound of Tigon's that shuts a host out fails here.
            _uv(*install, "--requirements", requirements, _wheel())
            stamp.write_text(wanted)
        else:
            _uv(*install, "--no-deps", "--reinstall", _wheel())

    def run(self, *command, cwd, tigon=False, liger=False, settings=None, status=0, seconds=500):
        """All that it printed. `tigon` puts `tigon run` before it, and `liger` installs Liger."""
        variables = {name: value for name, value in os.environ.items() if name[:6] != "PYTHON"} | _SETTINGS
        variables |= {"PATH": f"{self.folder / 'bin'}:{os.environ['PATH']}", "HF_HOME": str(cwd / "hf_home")}
        variables |= ({"PYTHONPATH": str(package_folder(_LIGER))} if liger else {}) | (settings or {})
        log = cwd / "output.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [*(("tigon", "run", "--") if tigon else ()), *map(str, command)],
                cwd=cwd,
                env=variables,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            process.terminate()  # Launchers start their ranks in sessions of their own, and stop those.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(40)
            raise AssertionError(f"It hangs:\n{log.read_text()[-8000:]}") from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        assert process.returncode == status, log.read_text()[-8000:]
        return log.read_text()


environment = cache(Environment)
