"""The check of the kernels on an untested kind of GPU. The CPU stands in for that GPU."""

from unittest.mock import Mock

import pytest
import torch

from support.accelerated import pack
from support.chats import chat
from support.families import build
from tigon.config.step_settings import StepSettings
from tigon.doctor.first_run import verdict
from tigon.engine.step import TrainingStep
from tigon.errors import TigonError
from tigon.ops import first_run, library
from tigon.ops.first_run import PRECISIONS, Verdict, require_checked

CPU = torch.device("cpu")
run_checks = first_run._run_checks.__wrapped__
check = require_checked.__wrapped__  # A new process would not have the cache.


@pytest.fixture
def card(monkeypatch, tmp_path):
    """An untested card, whose checks give its `verdict` and are counted in its `runs`."""

    class Card:
        name, verdict, runs, library = "NVIDIA GeForce RTX 4090", Verdict(), 0, tmp_path / "library"

    def counted(*_):
        Card.runs += 1
        return Card.verdict

    Card.library.write_bytes(b"one build")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("TIGON_CHECK_KERNELS", raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: Card.name)
    monkeypatch.setattr(first_run, "_run_checks", counted)
    return Card


def test_a_pass_is_remembered_until_the_card_the_path_or_the_build_changes(card, monkeypatch):
    def runs_after_a_start_in_each_precision():
        for precision in PRECISIONS:
            check(CPU, card.library, precision)
        return card.runs

    assert runs_after_a_start_in_each_precision() == 1
    card.name = "NVIDIA B200"
    assert runs_after_a_start_in_each_precision() == 2
    monkeypatch.setenv("TIGON_KERNELS", "portable")
    assert runs_after_a_start_in_each_precision() == 3
    card.library.write_bytes(b"another build")
    assert runs_after_a_start_in_each_precision() == 4


def test_a_tested_card_is_not_checked_and_a_user_may_skip_the_check(card, monkeypatch):
    card.name = "NVIDIA H100 80GB HBM3"
    check(CPU, card.library, "bf16")
    card.name = "NVIDIA H20"
    monkeypatch.setenv("TIGON_CHECK_KERNELS", "0")
    check(CPU, card.library, "bf16")
    assert card.runs == 0


@pytest.mark.parametrize(
    ("portable_passes", "way_out"), [(True, "Set TIGON_KERNELS=portable"), (False, "Do not train")]
)
def test_a_failing_path_is_refused_every_time_with_the_way_out(card, portable_passes, way_out):
    card.verdict = Verdict({"bf16": ["library: attention in bf16: off"]}, portable_passes=portable_passes)
    for _ in range(2):
        with pytest.raises(TigonError, match=rf"(?s)RTX 4090.*attention in bf16: off.*{way_out}"):
            check(CPU, card.library, "bf16")


@pytest.mark.parametrize(("faulty", "sound"), [("fp8", "mxfp8"), ("mxfp8", "fp8")])
def test_a_fault_in_one_fp8_recipe_stops_only_that_recipe(card, faulty, sound):
    card.verdict = Verdict({faulty: ["portable: mlp: off"]})
    for precision in ("bf16", sound):
        check(CPU, card.library, precision)
    with pytest.raises(TigonError, match=rf"(?s)'s {faulty.upper()} kernels.*mlp: off.*Train in bf16"):
        check(CPU, card.library, faulty)


@pytest.mark.parametrize("recipe", [None, "fp8", "mxfp8"])
def test_a_step_asks_for_the_checks_of_its_own_precision(recipe, monkeypatch):
    asked = set()
    monkeypatch.setattr(library, "_gpu_among", lambda _: CPU)
    monkeypatch.setattr(library, "require_checked", lambda device, path, precision: asked.add(precision))
    monkeypatch.setattr(library.kernels, "__dict__", {})  # Each operator asks only at its first call.
    settings = StepSettings(precision="bf16", fp8=bool(recipe), fp8_recipe=recipe or "fp8")
    step = TrainingStep(build("llama", wide=True), settings, CPU)
    step.run([pack([chat(32)], step.model.config)])
    assert asked == {"bf16", recipe or "bf16"}


def test_a_broken_cudnn_or_home_folder_does_not_stop_a_run(card, monkeypatch):
    def raising(error):
        return Mock(side_effect=error)

    monkeypatch.setattr(torch.backends.cudnn, "version", raising(RuntimeError("incompatible")))
    for _ in range(2):
        check(CPU, card.library, "bf16")
    assert card.runs == 1
    monkeypatch.setattr(first_run, "cache_folder", raising(PermissionError()))
    check(CPU, card.library, "bf16")
    assert card.runs == 2


def test_checks_that_could_not_run_warn_and_are_tried_again(card):
    card.verdict = Verdict(obstacle="CUDA out of memory")
    for runs in (1, 2):
        with pytest.warns(UserWarning, match="out of memory"):
            check(CPU, card.library, "bf16")
        assert card.runs == runs


def test_the_first_operator_on_a_gpu_asks_for_the_check(monkeypatch):
    def refuse(device, path, precision):
        raise TigonError(f"refused on {device}")

    monkeypatch.setattr(library, "_gpu_among", lambda _: CPU)
    monkeypatch.setattr(library, "require_checked", refuse)
    operator = library._Kernels().kernel_path
    for _ in range(2):
        with pytest.raises(TigonError, match="refused on cpu"):
            operator(torch.empty(0))


@pytest.mark.slow
@pytest.mark.usefixtures("no_gpu")
def test_the_verdict_separates_fp8_and_tries_the_portable_path(plant):
    plant("""
        from tigon.reference import catalogue
        from tigon.reference.compare import MeasuredError
        def off_unless_portable(device):
            return [MeasuredError("y", "error", float(os.environ["TIGON_KERNELS"] != "portable"), 0.5)]
        catalogue.checks_for = lambda path: {"mlp": off_unless_portable, "mxfp8_mlp": lambda device: 1 / 0}
    """)
    assert Verdict(**verdict(None)) == Verdict(
        faults={
            "bf16": ["cpu: mlp: y: the error is 1, and 0.5 is allowed"],
            "mxfp8": ["cpu: mxfp8_mlp: ZeroDivisionError: division by zero"],
        },
        portable_passes=True,
    )


@pytest.mark.slow
def test_the_real_kernels_pass(device):
    assert run_checks(device, "test card") == Verdict()
