"""Every system takes the same step, and one that fails costs only its own row."""

import weakref
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

from tigon.bench import liger
from tigon.bench.optional import import_peer
from tigon.bench.results import DOES_NOT_FIT
from tigon.bench.steps.compare import compare, losses_agree
from tigon.bench.steps.measure import measure
from tigon.bench.steps.precompile import warm_up_runs
from tigon.bench.systems import SYSTEMS, Setting
from tigon.bench.systems.stock import Stock
from tigon.bench.workloads import Case, count_tokens, shortened
from tigon.errors import TigonError
from tigon.runtime.timing import release_memory

CPU = torch.device("cpu")


class StockIn(Stock):
    """Stock transformers in given settings. `hook` sees each trainer's arguments first."""

    def __init__(self, *settings, hook=lambda model, setting: None):
        self._settings, self._hook = list(settings), hook

    def settings(self, case):
        return self._settings

    def trainer(self, model, case, setting, device):
        self._hook(model, setting)
        return super().trainer(model, case, setting, device)


def assert_same_step(result, reference):
    assert result.error is None and reference.error is None
    assert losses_agree(result.loss, reference.loss)
    assert result.grad_norm == pytest.approx(reference.grad_norm, rel=2**-6)  # Two bf16 roundings.


@pytest.mark.slow
@pytest.mark.parametrize(("fresh_shapes", "precision"), [(False, "pure_bf16"), (True, "bf16")])
def test_tigon_and_transformers_take_the_same_step(small_workload, fresh_shapes, precision):
    # The two systems draw different dropout masks.
    lora = small_workload.lora and replace(small_workload.lora, dropout=0.0)
    case = Case(replace(small_workload, lora=lora), fresh_shapes, precision, steps=1)
    ours = measure(SYSTEMS["tigon"], case, CPU)
    assert_same_step(ours, measure(SYSTEMS["transformers"], case, CPU))
    assert ours.tokens_per_second > 0 and 0 < ours.share_of_limit < 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["moe-full", "vl-dense", "llama-1b"])
def test_inside_trainer_they_take_the_step_of_their_own_loops(name, small_workloads):
    case = Case(small_workloads[name], steps=1)
    reference = measure(SYSTEMS["tigon"], case, CPU)
    for system in ("tigon", "transformers"):
        in_trainer = measure(
            SYSTEMS[system], replace(case, outer_trainer="Trainer"), CPU, profile=system == "tigon"
        )
        assert_same_step(in_trainer, reference)
        assert bool(in_trainer.profile and in_trainer.profile.kernels) == (system == "tigon")
        assert in_trainer.host == "Trainer" and in_trainer.tokens_per_second > 0


def test_a_short_step_is_one_sample_of_256_tokens(small_workload):
    assert count_tokens(Case(shortened(small_workload)).step_shapes()[0]) == 256


def test_padding_and_checkpointing_do_not_change_the_step(small_workloads):
    case = Case(small_workloads["vl-dense"], steps=1)
    padded = measure(StockIn(Setting(checkpointing=True)), case, CPU)
    assert_same_step(padded, measure(StockIn(Setting(one_sample_at_a_time=True)), case, CPU))


def test_compiled_peer_does_not_recompile_for_fresh_shapes(small_workloads):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    case = Case(small_workloads["llama-1b"], fresh_shapes=True, steps=1)
    with torch.compiler.set_stance(force_backend=backend):
        compiled = measure(SYSTEMS["torch.compile"], case, CPU)
    assert_same_step(compiled, measure(SYSTEMS["transformers"], case, CPU))
    assert len(graphs) == 2  # One for all layers, and one for the loss.


# The other workloads have the same kinds of layers as these, and tracing one takes up to a minute.
@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama-1b", "vl-dense", "moe-full", "moe-lora-experts", "hybrid-moe"])
def test_a_warm_up_run_traces_the_layers_of_the_whole_model(small_workloads, name):
    def graphs_of(case):
        graphs = set()

        def backend(graph, inputs):
            if "cross_entropy" not in graph.code:  # The loss depends on the vocabulary.
                graphs.add((graph.code, *(value.shape for value in inputs if torch.is_tensor(value))))
            return graph

        with torch.compiler.set_stance(force_backend=backend):
            assert measure(SYSTEMS["torch.compile"], case, CPU).error is None
        return graphs

    case = Case(small_workloads[name], steps=1)
    [(_, short)] = warm_up_runs(["tigon", "torch.compile"], [case])
    assert graphs_of(short) == graphs_of(case) != set()


def test_liger_warms_up_on_each_workload_once(small_workloads):
    cases = [Case(workload, fresh) for workload in small_workloads.values() for fresh in (False, True)]
    assert sorted(case.workload.name for _, case in warm_up_runs(["liger"], cases)) == sorted(small_workloads)


@pytest.mark.slow
def test_a_warm_up_run_that_fails_costs_no_result(small_workloads, monkeypatch):
    case = Case(small_workloads["llama-1b"], steps=1)
    monkeypatch.setattr("tigon.bench.steps.compare.warm_up_runs", lambda systems, cases: [("unknown", case)])
    [result] = compare(["transformers"], [case], CPU, precompile=True)
    assert result.error is None


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="Liger's kernels need a GPU")
@pytest.mark.skipif(find_spec("liger_kernel") is None, reason="liger-kernel is not installed")
def test_liger_takes_the_same_step(small_workloads):
    cases = [Case(small_workloads["llama-1b"], steps=1)]
    assert_same_step(*compare(["liger", "transformers"], cases, torch.device("cuda", 0)))


@pytest.mark.parametrize(
    ("system", "needs"), [("unsloth", "LoRA"), ("liger+sonicmoe", "experts"), ("liger+fla", "the delta rule")]
)
def test_a_specialised_peer_refuses_other_workloads(small_workloads, system, needs):
    assert measure(SYSTEMS[system], Case(small_workloads["llama-1b"]), CPU).error.endswith(f"with {needs}")


def test_a_missing_peer_is_named():
    with pytest.raises(TigonError, match="pip install some-peer"):
        import_peer("tigon_has_no_such_peer.kernels", "some-peer")


@pytest.mark.parametrize("rows", [256, 4096, 8192, 32768])
def test_liger_is_asked_for_large_loss_chunks(rows):
    vocabulary, width = 151936, 2048
    constant = liger.loss_chunking(rows, torch.empty(vocabulary, width, device="meta"))
    chunks = -(-vocabulary // (constant * width))
    assert rows / chunks == min(rows, 4096)


def test_running_out_of_memory_frees_the_model_and_retries_with_checkpointing(small_workloads):
    weights = []

    def fit_only_with_checkpointing(model, setting):
        assert all(weight() is None for weight in weights)
        weights.append(weakref.ref(model.lm_head.weight))
        if not setting.checkpointing:
            raise torch.OutOfMemoryError

    system = StockIn(Setting(), hook=fit_only_with_checkpointing)
    result = measure(system, Case(small_workloads["llama-1b"], steps=1), CPU)
    assert result.error is None and "checkpointing" in result.setting


def test_tigon_keeps_nothing_of_a_model_for_the_next_case(small_workloads, monkeypatch):
    system, weights = SYSTEMS["tigon"], []
    trainer = system.trainer

    def watch(model, *arguments):
        weights.extend(map(weakref.ref, model.parameters()))
        return trainer(model, *arguments)

    monkeypatch.setattr(system, "trainer", watch)
    assert measure(system, Case(small_workloads["moe-full"], steps=1), CPU).error is None
    release_memory(CPU)
    assert weights and all(weight() is None for weight in weights)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("error", "message"),
    [(torch.OutOfMemoryError(), DOES_NOT_FIT), (ValueError("bad shape\nmore"), "ValueError: bad shape")],
)
def test_a_failure_is_reported_and_loses_to_a_setting_that_works(small_workloads, error, message):
    def fail_on_batches(model, setting):
        if not setting.one_sample_at_a_time:
            raise error

    case = Case(small_workloads["llama-1b"], steps=1)
    failed = measure(StockIn(Setting(), hook=fail_on_batches), case, CPU)
    assert (failed.error, failed.tokens_per_second) == (message, None)
    both = StockIn(Setting(), Setting(one_sample_at_a_time=True), hook=fail_on_batches)
    assert "one sample" in measure(both, case, CPU).setting


@pytest.mark.slow
def test_systems_run_in_their_own_processes_with_tigon_first(small_workloads, capfd):
    cases = [Case(small_workloads["llama-1b"], fresh, steps=1) for fresh in (False, True)]
    results = list(compare(["transformers", "tigon"], cases, CPU, profile=True))

    assert [(result.system, result.fresh_shapes, result.loss_agrees) for result in results] == [
        ("tigon", False, None),
        ("tigon", True, None),
        ("transformers", False, True),
        ("transformers", True, True),
    ]
    assert all(result.profile.kernels for result in results)
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize(
    ("theirs", "agrees"), [(12.341, True), (12.35, False), (float("nan"), False), (None, None)]
)
def test_losses_must_agree_closely(theirs, agrees):
    assert losses_agree(theirs, 12.34) is agrees
