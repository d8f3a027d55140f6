"""`tigon run` is a transparent parent, and its children find Tigon under Liger's names."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

from support.hosts.hosted import UNPATCHED

RUN = [sys.executable, "-m", "tigon", "run", "--"]


def python(code, *arguments, **options):
    command = [*RUN, sys.executable, "-c", textwrap.dedent(code), *arguments]
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_arguments_input_and_status_pass_through():
    code = "import sys; print(sys.argv[1:], input()); sys.exit(3)"
    done = python(code, "--help", "a b", "--", "-x", input="typed")
    assert (done.returncode, done.stdout, done.stderr) == (3, "['--help', 'a b', '--', '-x'] typed\n", "")


def test_a_command_that_cannot_start_is_named():
    done = subprocess.run([*RUN, "no-such-trainer"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (
        1,
        "error: Cannot start no-such-trainer: No such file or directory.\n",
    )


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_signals_reach_the_command(number):
    code = (
        f"import signal, time; signal.signal({number:d}, signal.SIG_DFL); print(flush=True); time.sleep(60)"
    )
    with subprocess.Popen(
        [*RUN, sys.executable, "-c", code], stdout=subprocess.PIPE, start_new_session=True
    ) as job:
        job.stdout.readline()
        job.send_signal(number)
        assert job.wait(20) == 128 + number


def test_the_environment_is_left_as_the_user_set_it(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("OWN = 'ran'")
    given = {name: value for name, value in os.environ.items() if "ALLOC_CONF" not in name}
    given["PYTHONPATH"] = os.pathsep.join(filter(None, (str(tmp_path), given.get("PYTHONPATH"))))
    code = """
        import os, sys, sitecustomize
        print(sitecustomize.OWN, "torch" in sys.modules, any("ALLOC_CONF" in name for name in os.environ))
    """
    assert python(code, env=given).stdout == "ran False False\n"


def test_liger_is_found_in_grandchildren_and_an_unpatched_job_is_warned():
    code = """
        import subprocess, sys
        check = "import importlib.metadata as m, liger_kernel.transformers; print(m.version('liger-kernel'))"
        subprocess.run([sys.executable, "-c", check], check=True)
    """
    done = python(code)
    assert (done.returncode, done.stdout) == (0, "0.8.2\n")
    assert UNPATCHED in done.stderr and "use_liger_kernel" in done.stderr


@pytest.mark.slow
def test_a_missing_liger_name_fails_on_use_and_an_unpatched_step_warns_at_once():
    done = python("""
        import torch
        from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss
        optimizer = torch.optim.SGD([torch.zeros(1)])
        optimizer.step(), optimizer.step()
        LigerFusedLinearJSDLoss(beta=0.1)
    """)
    assert done.stderr.count(UNPATCHED) == 1
    assert "TigonError: This job uses Liger's LigerFusedLinearJSDLoss" in done.stderr


def test_removing_the_shim_uncovers_the_real_liger(tmp_path):
    (tmp_path / "liger_kernel.py").write_text("__version__ = 'real'")
    code = """
        import liger_kernel as ours
        from tigon.hosts.liger_shim import remove_liger_shim
        remove_liger_shim()
        import liger_kernel as theirs
        print(ours.__version__, theirs.__version__)
    """
    assert python(code, cwd=tmp_path).stdout == "0.8.2 real\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "first",
    [
        "from liger_kernel.transformers import apply_liger_kernel_to_llama",
        "from tigon import accelerate",
        "import tigon.hosts.registries",
    ],
)
def test_tigon_may_be_imported_before_transformers(first):
    done = python(f"{first}; import transformers; print('tigon' in transformers.AttentionInterface())")
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr


@pytest.mark.slow
def test_importing_transformers_loads_nothing_of_tigon_that_imports_transformers_back():
    done = python("""
        import sys, transformers.modeling_utils
        print(*sorted({name.split(".")[1] for name in sys.modules if name.startswith("tigon.")}))
    """)
    assert done.stdout == "errors hosts versions\n"
