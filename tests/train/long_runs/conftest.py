import pytest

from support.runs import Runs, write_inputs


@pytest.fixture(scope="session")
def run_inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.fixture
def runs(run_inputs, tmp_path, monkeypatch, request):
    """On the test's `device`, if it has one."""
    device = request.getfixturevalue("device") if "device" in request.fixturenames else None
    return Runs(run_inputs, tmp_path, monkeypatch, device)
