"""One wheel, under the oldest and the newest torch, transformers and PEFT, with no optional package."""

import json

import pytest

from support.hosts.environments import ROOT, environment, package_folder
from support.hosts.version_checks import CHECKS

TOO_OLD = "transformers 4.57.6 is installed, but Tigon needs 5.3 or later"


@pytest.fixture(scope="module", params=["oldest", "newest"])
def outcomes(request, inputs, tmp_path_factory):
    """One process makes all the checks, since starting takes longer than most of them."""
    folder, path = tmp_path_factory.mktemp(request.param), {"PYTHONPATH": str(ROOT / "tests")}
    environment(request.param).run(
        "python", "-m", "support.hosts.version_checks", inputs, cwd=folder, settings=path
    )
    return json.loads((folder / "outcomes.json").read_text())


# The first of each environment installs it.
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("check", CHECKS)
def test_it_works(check, outcomes):
    assert outcomes[check] is None, outcomes[check]


@pytest.mark.parametrize(
    "command",
    [
        ("python", "-c", "import tigon; tigon.accelerate"),
        ("python", "-c", "import tigon.liger"),
        ("python", "-c", "import tigon.hosts.registries"),
        ("tigon", "demo"),
        ("tigon", "run", "--", "true"),
    ],
    ids=" ".join,
)
def test_transformers_4_is_named_with_the_fix(command, tmp_path):
    path = {"PYTHONPATH": str(package_folder("transformers==4.57.6"))}
    last_line = environment("oldest").run(*command, cwd=tmp_path, settings=path, status=1).splitlines()[-1]
    assert TOO_OLD in last_line and last_line.endswith("pip install 'transformers>=5.3,<6'")
