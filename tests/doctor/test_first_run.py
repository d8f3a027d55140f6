"""The check of the kernels on an untested kind of GPU. The CPU stands in for that GPU."""

import pytest
import torch

from tigon.doctor.first_run import verdict
from tigon.errors import TigonError
from tigon.ops import first_run, library
from tigon.ops.first_run import Verdict, require_checked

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
    def runs_after_two_starts():
        for uses_fp8 in (False, True):
            check(CPU, card.library, uses_fp8=uses_fp8)
        return card.runs

    assert runs_after_two_starts() == 1
    card.name = "NVIDIA B200"
    assert runs_after_two_starts() == 2
    monkeypatch.setenv("TIGON_KERNELS", "portable")
    assert runs_after_two_starts() == 3
    card.library.write_bytes(b"another build")
    assert runs_after_two_starts() == 4


def test_a_tested_card_is_not_checked_and_a_user_may_skip_the_check(card, monkeypatch):
    card.name = "NVIDIA H100 80GB HBM3"
    check(CPU, card.library, uses_fp8=False)
    card.name = "NVIDIA H20"
    monkeypatch.setenv("TIGON_CHECK_KERNELS", "0")
    check(CPU, card.library, uses_fp8=False)
    assert card.runs == 0


@pytest.mark.parametrize(
    ("portable_passes", "way_out"), [(True, "Set TIGON_KERNELS=portable"), (False, "Do not train")]
)
def test_a_failing_path_is_refused_every_time_with_the_way_out(card, portable_passes, way_out):
    card.verdict = Verdict(faults=["library: attention in bf16: off"], portable_passes=portable_passes)
    for _ in range(2):
        with pytest.raises(TigonError, match=rf"(?s)RTX 4090.*attention in bf16: off.*{way_out}"):
            check(CPU, card.library, uses_fp8=False)


def test_a_fault_in_fp8_stops_only_fp8(card):
    card.verdict = Verdict(fp8_faults=["portable: fp8_mlp in bf16: off"])
    check(CPU, card.library, uses_fp8=False)
    with pytest.raises(TigonError, match=r"(?s)fp8_mlp.*Train in bf16"):
        check(CPU, card.library, uses_fp8=True)


def test_checks_that_could_not_run_warn_and_are_tried_again(card):
    card.verdict = Verdict(obstacle="CUDA out of memory")
    for runs in (1, 2):
        with pytest.warns(UserWarning, match="out of memory"):
            check(CPU, card.library, uses_fp8=False)
        assert card.runs == runs


def test_the_first_operator_on_a_gpu_asks_for_the_check(monkeypatch):
    def refuse(device, path, uses_fp8):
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
        catalogue.checks_for = lambda path: {"mlp": off_unless_portable, "fp8_mlp": lambda device: 1 / 0}
    """)
    assert Verdict(**verdict(None)) == Verdict(
        faults=["cpu: mlp: y: the error is 1, and 0.5 is allowed"],
        fp8_faults=["cpu: fp8_mlp: ZeroDivisionError: division by zero"],
        portable_passes=True,
    )


@pytest.mark.slow
def test_the_real_kernels_pass(device):
    assert run_checks(device, "test card") == Verdict()
