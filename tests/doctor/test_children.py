"""Crashes and hangs, in real processes whose jobs need no torch."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tigon.doctor.children import REMAINING_CHECKS, Job, Outcome, run_each, run_together

pytestmark = pytest.mark.timed

SCRIPTED = """
    def act(log, action):
        if action == "raise":
            raise RuntimeError("planted\\nerror")
        if action == "crash":
            print("last words", flush=True)
            os.kill(os.getpid(), signal.SIGSEGV)
        if action == "hang":
            time.sleep(600)
        if action == "wait":
            with log.waiting():
                time.sleep(600)
        return action

    def run(log, actions, essential=False):
        for index, action in enumerate(actions):
            (log.require if essential else log.attempt)(f"step {index}", lambda: act(log, action))

    sys.modules["tigon.doctor.jobs.scripted"] = sys.modules["__main__"]
"""
LIMIT = 1.0


@pytest.fixture(autouse=True)
def _scripted_jobs_that_leave_no_process(plant):
    plant(SCRIPTED)
    before = psutil.Process().children()
    yield
    assert psutil.Process().children() == before


def job(*actions, **options):
    return Job("scripted", {"actions": actions, **options})


def test_the_steps_after_an_error_a_crash_and_a_hang_still_run():
    troubled, healthy = run_each([job("raise", "crash", "hang", "pass"), job("pass")], LIMIT)
    assert list(troubled.values()) == [
        Outcome(error="RuntimeError: planted error"),
        Outcome(error="the process died of SIGSEGV after saying: last words"),
        Outcome(error="no answer in 1 s"),
        Outcome("pass"),
    ]
    assert healthy == {"step 0": Outcome("pass")}


@pytest.mark.parametrize("action", ["raise", "crash", "hang"])
def test_nothing_follows_an_essential_step_that_fails(action):
    (outcomes,) = run_each([job(action, "pass", essential=True)], LIMIT)
    assert list(outcomes) == ["step 0"] and outcomes["step 0"].error


def test_a_job_that_always_crashes_is_given_up_and_says_so():
    (outcomes,) = run_each([job(*["crash"] * 9)], LIMIT)
    assert list(outcomes) == ["step 0", "step 1", "step 2", "step 3", REMAINING_CHECKS]
    assert "not run" in outcomes[REMAINING_CHECKS].error


@pytest.mark.parametrize(("code", "error"), [("", "No module named"), ("os.abort()", "died of SIGABRT")])
def test_a_job_that_cannot_start_is_reported(plant, code, error):
    plant(code)
    (outcomes,) = run_each([job("pass")], LIMIT)
    assert error in outcomes["start"].error


@pytest.mark.parametrize(
    ("actions", "blamed", "error"),
    [
        (("wait", "hang", "wait"), [1], "no answer"),
        (("wait", "wait", "wait"), [0, 1, 2], "no answer"),
        (("pass", "wait", "pass"), [1], "no answer"),
        (("wait", "wait", "crash"), [2], "SIGSEGV"),
        (("wait", "raise", "wait"), [1], "planted error"),
    ],
)
def test_the_rank_at_fault_is_named_and_not_those_that_wait_for_it(actions, blamed, error):
    _, rank_failure = run_together([job("pass", action, essential=True) for action in actions], LIMIT)
    assert (rank_failure.step, rank_failure.ranks) == ("step 1", blamed)
    assert error in rank_failure.error


def test_a_hung_child_dies_with_a_doctor_that_is_killed(tmp_path):
    child = (
        "import os, sys, time; from pathlib import Path; from tigon.doctor.worker import main;"
        f"run = lambda log: (Path({str(tmp_path)!r}, str(os.getpid())).touch(), time.sleep(600));"
        "sys.modules['tigon.doctor.jobs.hung'] = sys.modules['__main__']; main()"
    )
    program = (
        f"import sys; from tigon.doctor import children as c; c.WORKER = [sys.executable, '-c', {child!r}];"
        "c.run_each([c.Job('hung', {})], 600)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", program], env=environment) as doctor:
        while not (marks := list(tmp_path.iterdir())):
            assert doctor.poll() is None
            time.sleep(0.05)
        hung = psutil.Process(int(marks[0].name))
        doctor.send_signal(signal.SIGKILL)

    def is_alive():
        try:
            return hung.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 10
    while is_alive() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_alive()
