"""The findings on machines that CI does not have, from the reports that child processes would give there."""

import ctypes
import sys
from types import SimpleNamespace

import pytest

from tigon.doctor import checks, machine, packages, ranks
from tigon.doctor.children import Outcome, RankFailure
from tigon.doctor.jobs.driver import query_driver

H100 = "NVIDIA H100 80GB HBM3"
DRIVER = {"release": "580.65", "cuda": "13.0", "status": 0, "error": "", "gpus": 2}
TORCH = {"version": "2.11.0", "cuda": "13.0", "gpus": 2, "error": ""}


def card(name=H100, capability=(9, 0), free_gib=78.5, tflops=680, copy_gb_s=2900, path="hopper"):
    facts = {"name": name, "capability": capability, "memory_gib": 79.1, "free_gib": free_gib}
    steps = {"device": facts, "path": path, "speed": {"tflops": tflops, "copy_gb_s": copy_gb_s}}
    return {
        step: Outcome(value) for step, value in (steps | {"portable: mlp": [], "hopper: mlp": []}).items()
    }


class Machine:
    """Two healthy H100s, until a test changes something."""

    def __init__(self):
        self.driver, self.torch, self.has_cuda = dict(DRIVER), dict(TORCH), True
        self.cards = {0: card(), 1: card(), None: {"device": Outcome(None)}}
        self.gb_s, self.gradients, self.rank_failure = 330, {}, None
        self.jobs = []

    def run_each(self, jobs, limit):
        self.jobs += jobs
        loaded = {"torch": Outcome(self.torch), "library": Outcome({"has_cuda": self.has_cuda})}
        answers = {"driver": {"driver": Outcome(self.driver)}, "library": loaded}
        return [answers.get(job.module) or self.cards[job.arguments["gpu"]] for job in jobs]

    def run_together(self, jobs, limit):
        self.jobs += jobs
        link = Outcome({"wrong": 0, "gb_s": self.gb_s})
        gradients = Outcome({"alone": 1e-6, "summed": 1e-6, "same": True} | self.gradients)
        steps = {} if self.rank_failure else {"all-reduce": link, "all-to-all": link, "gradients": gradients}
        return [steps] * len(jobs), self.rank_failure

    def problems(self):
        return [each for each in checks.run_checks(60) if each.status in ("warning", "failed")]

    def assert_one(self, check, status, detail, fix, gpus=()):
        (found,) = [each for each in self.problems() if each.check == check]
        assert (found.status, found.gpus) == (status, gpus)
        assert detail in found.detail and fix in found.fix

    def arguments(self, module, name):
        return [job.arguments[name] for job in self.jobs if job.module == module]


@pytest.fixture
def pc(monkeypatch, tmp_path):
    pc = Machine()
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(checks, "run_each", pc.run_each)
    monkeypatch.setattr(ranks, "run_together", pc.run_together)
    monkeypatch.setattr(machine, "_PCI_DEVICES", tmp_path)
    give_shared_memory(monkeypatch, 8192)
    return pc


def give_shared_memory(monkeypatch, mib):
    monkeypatch.setattr(machine.shutil, "disk_usage", lambda _: SimpleNamespace(free=mib * 2**20))


def test_healthy_gpus_share_their_rows_and_each_gets_a_rank(pc):
    findings = list(checks.run_checks(60))
    assert {each.status for each in findings} == {"ok"}
    assert [each.gpus for each in findings if each.check in ("gpu", "kernels")] == [(0, 1), (0, 1)]
    assert pc.arguments("rank", "gpu") == pc.arguments("rank", "rank") == [0, 1]


@pytest.mark.parametrize(
    ("vendor", "status", "fix"), [("0x10de", "failed", "--gpus all"), ("0x1002", "warning", "A100")]
)
def test_no_driver_fails_only_beside_an_nvidia_card(pc, tmp_path, vendor, status, fix):
    (tmp_path / "slot").mkdir()
    (tmp_path / "slot/vendor").write_text(f"{vendor}\n")
    (tmp_path / "slot/class").write_text("0x030200\n")
    pc.driver, pc.torch["gpus"] = None, 0
    pc.assert_one("driver", status, "NVIDIA GPU", fix)
    assert pc.arguments("rank", "gpu") == [None, None]


@pytest.mark.parametrize(("status", "fix"), [(803, "Reboot after"), (802, "fabricmanager"), (999, "dmesg")])
def test_a_driver_that_does_not_start(pc, monkeypatch, status, fix):
    def fill(value):
        return lambda *arguments: setattr(arguments[-1].contents, "value", value)

    driver = SimpleNamespace(
        cuDriverGetVersion=fill(12080), cuInit=lambda _: status, cuGetErrorName=fill(b"BAD")
    )
    monkeypatch.setattr(ctypes, "CDLL", lambda _: driver)
    pc.driver, pc.torch["gpus"] = query_driver(), 0
    assert pc.driver["cuda"] == "12.8"
    pc.assert_one("driver", "failed", f"BAD ({status})", fix)


def test_a_gpu_number_that_does_not_exist(pc, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    pc.driver |= {"status": 100, "gpus": 0}
    pc.torch["gpus"] = 0
    pc.assert_one("driver", "failed", "'7' hides every GPU", "nvidia-smi -L")


def test_a_cpu_only_torch_beside_a_gpu(pc):
    pc.torch |= {"cuda": None, "gpus": 0}
    pc.assert_one("torch", "failed", "the CPU only", "torch for CUDA 13.0 or earlier")


def test_a_cpu_only_library_beside_a_gpu(pc):
    pc.has_cuda = False
    pc.assert_one("library", "failed", "the CPU only", "TIGON_CUDA=ON")
    assert pc.arguments("device", "has_kernels") == [False, False]


def test_a_driver_too_old_for_torch(pc):
    pc.driver["cuda"], pc.torch["gpus"] = "12.8", 0
    pc.assert_one("torch", "failed", "the driver stops at CUDA 12.8", "driver to 580")


def test_a_driver_too_old_for_the_library(pc):
    refusal = Outcome(error="This build of Tigon uses CUDA 13, which needs a newer NVIDIA driver")
    pc.cards = {gpu: {"device": card()["device"], "path": refusal} for gpu in (0, 1)}
    pc.assert_one("kernels", "failed", "CUDA 13", "Update the driver", (0, 1))
    assert pc.arguments("rank", "has_kernels") == [False, False]


@pytest.mark.parametrize(
    ("outcomes", "detail", "fix"),
    [
        ({"device": card("Tesla T4", (7, 5))["device"]}, "Tigon needs sm_80", "CUDA_VISIBLE_DEVICES"),
        ({"start": Outcome(error="CUDA error: out of memory")}, "cannot be opened", "Stop the other"),
    ],
)
def test_an_unusable_gpu_is_named_and_left_out(pc, outcomes, detail, fix):
    pc.cards[0] = outcomes
    pc.assert_one("gpu", "failed", detail, fix, (0,))
    assert pc.arguments("rank", "gpu") == [1]


@pytest.mark.parametrize(
    ("change", "check", "status", "detail", "fix"),
    [
        ({"free_gib": 20}, "gpu", "warning", "59 GiB are already in use", "Stop the processes"),
        ({"path": "portable"}, "gpu", "warning", "tuned kernels off", "Unset TIGON_KERNELS"),
        ({"tflops": 300}, "speed", "failed", "43% and 97%", "power limit"),
        ({"copy_gb_s": 2000}, "speed", "warning", "96% and 67%", "power limit"),
        ({"tflops": 560}, "speed", "warning", "18% behind the best", "cooling"),
    ],
)
def test_one_gpu_that_is_busy_or_throttled(pc, change, check, status, detail, fix):
    pc.cards[1] = card(**change)
    pc.assert_one(check, status, detail, fix, (1,))


@pytest.mark.parametrize("name", [f"{H100} MIG 1g.10gb", "NVIDIA Z9"])
def test_a_slice_or_an_unknown_card_is_not_called_slow(pc, name):
    pc.cards, pc.gb_s = {gpu: card(name, tflops=90, copy_gb_s=300) for gpu in (0, 1)}, 5
    assert pc.problems() == []


@pytest.mark.parametrize(
    ("gpus", "step", "outcome", "fix"),
    [
        ((1,), "hopper: mlp", Outcome(["y: off"]), "suspect this card"),
        ((0, 1), "hopper: mlp", Outcome(["y: off"]), "TIGON_KERNELS=portable"),
        ((0, 1), "portable: mlp", Outcome(["y: off"]), "Do not train"),
        ((0, 1), "portable: mlp", Outcome(error="CUDA: no kernel image is available"), "ARCHITECTURES"),
    ],
)
def test_the_fix_for_a_wrong_kernel_depends_on_where_else_it_is_wrong(pc, gpus, step, outcome, fix):
    for gpu in gpus:
        pc.cards[gpu][step] = outcome
    pc.assert_one("kernels", "failed", step, fix, gpus)


@pytest.mark.parametrize(
    ("name", "gb_s", "status"),
    [(H100, 150, "warning"), (H100, 20, "failed"), ("NVIDIA A100 80GB PCIe", 20, "warning")],
)
def test_slow_links(pc, name, gb_s, status):
    pc.cards, pc.gb_s = {gpu: card(name) for gpu in (0, 1)}, gb_s
    pc.assert_one("all-reduce", status, f"{gb_s}.0 GB/s among 2 GPUs", "nvidia-smi topo")


@pytest.mark.parametrize(
    ("change", "detail"), [({"summed": 0.1}, "0.1 from one"), ({"same": False}, "another sum")]
)
def test_gradients_that_are_corrupted_between_gpus(pc, change, detail):
    pc.gradients = change
    pc.assert_one("gradients", "failed", detail, "NCCL_P2P_DISABLE")


@pytest.mark.parametrize(
    ("step", "error", "fix"),
    [
        ("joining", "no answer in 60 s", "NCCL_P2P_DISABLE"),
        ("joining", "Error while creating shared memory segment /dev/shm/nccl-x", "--shm-size"),
        ("imports", "operator torchvision::nms does not exist", "made for this torch"),
    ],
)
def test_ranks_that_fail(pc, step, error, fix):
    pc.rank_failure = RankFailure(step, [0, 1], error)
    pc.assert_one(step, "failed", error, fix)


@pytest.mark.parametrize(("gpus", "status"), [(2, "failed"), (1, "warning")])
def test_dockers_shared_memory_is_too_little(pc, monkeypatch, gpus, status):
    give_shared_memory(monkeypatch, 64)
    pc.driver["gpus"] = pc.torch["gpus"] = gpus
    pc.assert_one("/dev/shm", status, "64 MiB free", "--shm-size")


def give_versions(monkeypatch, **versions):
    installed = packages._installed
    monkeypatch.setattr(packages, "_installed", lambda name: versions.get(name, installed(name)))


@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("torch", "2.9.1+cu128"),
        ("transformers", "4.57.0"),
        ("transformers", "6.0.0"),
        ("peft", "0.17"),
        ("peft", None),
    ],
)
def test_a_version_outside_the_projects_range(pc, monkeypatch, name, version):
    give_versions(monkeypatch, **{name: version})
    pc.assert_one("versions", "failed", f"{name} is {version or 'not installed'}", f"pip install '{name}")


def test_nightly_builds_pass(pc, monkeypatch):
    give_versions(monkeypatch, torch="2.10.0a0+b558c98.nv25.11", transformers="5.18.0.dev0")
    assert pc.problems() == []


def test_an_installed_copy_reads_its_metadata_and_leaves_extras_out(monkeypatch, tmp_path):
    monkeypatch.setattr(packages, "_PROJECT", tmp_path / "pyproject.toml")
    monkeypatch.setattr(packages.metadata, "requires", lambda _: ["torch>=2.10", 'trl>=1; extra == "peers"'])
    assert list(map(str, packages.requirements())) == ["torch>=2.10"]


def test_the_doctors_own_broken_dependency_stops_only_its_check(pc, monkeypatch):
    monkeypatch.setitem(sys.modules, "tigon.doctor.packages", None)
    pc.assert_one("versions", "failed", "ModuleNotFoundError", "install Tigon again")
    assert pc.arguments("rank", "gpu") == [0, 1]
