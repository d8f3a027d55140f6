"""The implementations of an operator benchmark do the same work, and are timed on equal terms."""

import time

import pytest
import torch
from torch.nn.attention import SDPBackend
from torch.utils.flop_counter import FlopCounterMode

from tigon.bench.operators import adamw, attention, delta, experts, loss, norm
from tigon.bench.operators.problem import Implementation, Problem
from tigon.bench.operators.timing import time_problem
from tigon.bench.results import DOES_NOT_FIT

CPU = torch.device("cpu")
LOSS = loss.problem(32, width=64, vocabulary=256, device=CPU)
EXPERTS = experts.problem(32, experts=4, top_k=2, width=64, expert_width=32, device=CPU)
DELTA = delta.problem(delta.Shape((70, 5), key_heads=2, heads=4), CPU)
NORMS = [
    norm.problem(variant, rows=16, width=64, backward=backward, device=CPU)
    for variant in (norm.RMS_NORM, norm.ADD_RMS_NORM, norm.LAYER_NORM)
    for backward in (False, True)
]


def set_up(problem, name):
    torch.manual_seed(0)
    return next(
        implementation for implementation in problem.implementations if implementation.name == name
    ).set_up()


def assert_same_in_bf16(ours, theirs):
    ours, theirs = ([value] if torch.is_tensor(value) else value for value in (ours, theirs))
    for actual, expected in zip(ours, theirs, strict=True):
        assert (actual.float() - expected.float()).norm() < 2e-2 * expected.float().norm()


@pytest.mark.parametrize(
    ("problem", "baseline"),
    [
        (LOSS, "torch"),
        (EXPERTS, "transformers"),
        (DELTA, "transformers"),
        *((problem, "torch") for problem in NORMS),
    ],
    ids=lambda value: getattr(value, "operator", value),
)
def test_ours_and_the_baseline_compute_the_same_at_every_call(problem, baseline):
    ours, expected = set_up(problem, "tigon"), set_up(problem, baseline)()
    for _ in range(2):
        assert_same_in_bf16(ours(), expected)


@pytest.mark.parametrize("problem", [LOSS, NORMS[3]], ids=lambda problem: problem.operator)
def test_compiled_implementations_can_be_called_again(problem):
    with torch.compiler.set_stance(force_backend="aot_eager"):
        compiled, expected = set_up(problem, "torch.compile"), set_up(problem, "torch")()
        for _ in range(2):
            assert_same_in_bf16(compiled(), expected)


@pytest.mark.parametrize(
    ("problem", "floor"),
    [(LOSS, "three bare GEMMs"), (EXPERTS, "six bare GEMMs")],
    ids=["loss", "experts"],
)
def test_a_floor_does_exactly_the_necessary_flops(problem, floor):
    call = set_up(problem, floor)
    with FlopCounterMode(display=False) as counter:
        call()
    assert counter.get_total_flops() == problem.flops


@pytest.mark.parametrize("causal", [True, False])
def test_attention_implementations_differentiate_inputs_of_one_size(causal):
    shape = attention.Shape(2, 16, heads=4, kv_heads=2, head_dim=32, causal=causal)
    problem = attention.problem(shape, CPU)
    for call in (set_up(problem, "tigon"), attention.batched(shape, CPU, SDPBackend.MATH)):
        assert sum(gradient.nbytes for gradient in call()) == problem.input_bytes


@pytest.mark.parametrize("master_weights", [False, True])
def test_adamw_is_reported_as_a_rate_of_bytes(master_weights):
    problem = adamw.problem([(64, 64), (64,)], master_weights, CPU)
    results = time_problem(problem, CPU)
    assert [(result.system, result.error) for result in results] == [("tigon", None), ("torch", None)]
    for result in results:
        assert result.terabytes_per_second * 1e9 * result.milliseconds == pytest.approx(problem.bytes_moved)


@pytest.mark.timed
def test_implementations_take_turns_and_a_failure_costs_one_row():
    order = []

    def sleeper(name, seconds):
        return Implementation(name, lambda: lambda: (order.append(name), time.sleep(seconds)))

    def too_large():
        raise torch.OutOfMemoryError

    implementations = [
        sleeper("short", 0.001),
        Implementation("large", lambda: too_large),
        sleeper("long", 0.02),
        Implementation("peer", too_large, peer=True),
    ]
    short, large, long = time_problem(Problem("sleep", "", implementations, input_bytes=1), CPU)

    assert 1 <= short.milliseconds < 20 <= long.milliseconds
    assert (large.error, large.milliseconds) == (DOES_NOT_FIT, None)
    assert sorted(order[-4:]) == ["long", "long", "short", "short"]
    assert order[-4:] == order[-4:][::-1]
