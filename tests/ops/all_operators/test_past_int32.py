"""Small cases, placed after 2^31 elements of zeros. A 32-bit offset would miss them."""

import pytest
import torch
import torch.nn.functional as F

from support.devices import PORTABLE, TUNED
from tigon import ops
from tigon.ops.library import kernels
from tigon.reference import plain
from tigon.reference.cases.attention import attention_case
from tigon.reference.cases.dense import activation_case, linear_case, norm_case
from tigon.reference.cases.experts import experts_case, random_choices
from tigon.reference.cases.loss import log_probs_case, loss_case, random_labels
from tigon.reference.compare import Case
from tigon.reference.inputs import normal

from ..compare import BF16, assert_matches_plain

pytestmark = pytest.mark.usefixtures("much_memory")
ON_THE_GPU = pytest.mark.parametrize("device", [TUNED], indirect=True)

ELEMENTS = 2**31
WIDTH = 2048
FRONT_ROWS = ELEMENTS // WIDTH
ROWS = 129
VOCABULARY = 151_936


def _behind(count, x, value=0):
    return F.pad(x, (0, 0) * (x.dim() - 1) + (count, 0), value=value)


def _last_rows(results):
    return {name: result[-ROWS:].clone() for name, result in results.items()}


ROW_WISE = {
    "swiglu": lambda *where: activation_case(*where, ROWS, WIDTH, "swiglu"),
    "add_rms_norm": lambda *where: norm_case(*where, ROWS, WIDTH, adds=True),
    "layer_norm": lambda *where: norm_case(*where, ROWS, WIDTH, centered=True, bias=True),
    "bias_and_residual": lambda *where: linear_case(*where, ROWS, 64, (WIDTH,), biases=[0], adds=True),
}


@ON_THE_GPU
@pytest.mark.parametrize("name", ROW_WISE)
def test_last_rows_match_plain(device, name):
    small = ROW_WISE[name](device, BF16)

    def ours(**inputs):
        rows = {key: _behind(FRONT_ROWS, x) for key, x in inputs.items() if key not in small.parameters}
        return _last_rows(small.ours(**inputs | rows))

    assert_matches_plain(Case(ours, small.plain, small.inputs))


@ON_THE_GPU
def test_last_rows_gather_from_the_end_of_a_table(device):
    index = torch.randint(50, (ROWS,), dtype=torch.int32).to(device)

    def ours(table):
        rows = ops.gather_rows(_behind(FRONT_ROWS, table), _behind(FRONT_ROWS, index + FRONT_ROWS, -1))
        return _last_rows({"y": rows})

    inputs = {"table": normal(device, BF16, 50, WIDTH)}
    assert_matches_plain(Case(ours, lambda table: {"y": plain.gather_rows(table, index)}, inputs))


@pytest.mark.parametrize("device", [TUNED, PORTABLE], indirect=True)
def test_last_sequence_of_attention_matches_plain(device):
    heads = WIDTH // 128
    boundaries = ops.Boundaries.from_lengths([256] * (FRONT_ROWS // 256) + [ROWS]).to(device)
    small = attention_case(device, BF16, [ROWS], heads, 2, 128)

    def ours(q, k, v):
        qkv = _behind(FRONT_ROWS, torch.cat([q, k, v], 1).flatten(1))
        return _last_rows({"out": ops.attention(qkv, boundaries, heads=heads, kv_heads=2, causal=True)})

    assert_matches_plain(Case(ours, small.plain, small.inputs))


@pytest.mark.parametrize("form", ["loss", "log_probs"])
def test_last_rows_of_one_chunk_of_logits_match_plain(gpu_device, form):
    front = ELEMENTS // VOCABULARY + 1
    labels = random_labels(ROWS, VOCABULARY)
    targets = ops.select_targets(_behind(front, labels), VOCABULARY).to(gpu_device)
    whole = {"chunk_rows": front + ROWS}

    def loss(hidden, weight):
        token_weights = _behind(front, torch.ones(ROWS, device=gpu_device))
        result = ops.linear_cross_entropy(
            _behind(front, hidden), weight, targets, token_weights=token_weights, **whole
        )
        return {"loss": result.loss}

    def log_probs(hidden, weight):
        return _last_rows(ops.linear_log_probs(_behind(front, hidden), weight, targets, **whole)._asdict())

    ours, build = (loss, loss_case) if form == "loss" else (log_probs, log_probs_case)
    small = build(gpu_device, BF16, labels, 64, VOCABULARY)
    assert_matches_plain(Case(ours, small.plain, small.inputs))


def test_last_routed_rows_match_plain(gpu_device):
    # Earlier tokens fill the first two experts, whose rows come first.
    chosen = random_choices(ROWS, 3, 2).to(gpu_device) + 2
    front = FRONT_ROWS // 2
    all_chosen = torch.cat([torch.arange(2, device=gpu_device).int().expand(front, 2), chosen])
    small = experts_case(gpu_device, BF16, chosen, 5, WIDTH, WIDTH // 2)

    def ours(x, weights, gate_up, down):
        return _last_rows(
            {"y": ops.experts(_behind(front, x), all_chosen, _behind(front, weights), gate_up, down)}
        )

    assert_matches_plain(Case(ours, small.plain, small.inputs))


def test_last_experts_of_large_weights_match_plain(gpu_device):
    chosen = random_choices(ROWS, 3, 2).to(gpu_device)
    front = ELEMENTS // WIDTH**2
    small = experts_case(gpu_device, BF16, chosen, 3, WIDTH, WIDTH // 2)

    def ours(x, weights, gate_up, down):
        return {"y": ops.experts(x, chosen + front, weights, _behind(front, gate_up), _behind(front, down))}

    assert_matches_plain(Case(ours, small.plain, small.inputs))


@ON_THE_GPU
def test_last_elements_of_a_parameter_are_measured_and_updated(device):
    tail = normal(device, BF16, 40_003)
    gradient = _behind(ELEMENTS, tail)
    parameter, first, second = (
        torch.ones_like(gradient),
        torch.zeros_like(gradient),
        torch.zeros_like(gradient),
    )
    steps = torch.zeros(1, dtype=torch.int32, device=device)

    norm = kernels.gradient_norm([gradient])
    state = ([tensor] for tensor in (parameter, gradient, first, second))
    kernels.adamw_step(norm, *state, [], steps, [0], [0.25], [0.0], [1], 0.9, 0.99, 1e-12, 0.0)

    exact = tail.double()
    assert norm.item() == pytest.approx(exact.norm().item(), rel=1e-5)
    assert [bound.item() for bound in parameter[:ELEMENTS].aminmax()] == [1, 1]
    # Stochastic rounding may pick the farther neighbour, a whole step of the format away.
    torch.testing.assert_close(
        [tensor[ELEMENTS:].double() for tensor in (parameter, first, second)],
        [1 - 0.25 * exact.sign(), 0.1 * exact, 0.01 * exact.square()],
        rtol=torch.finfo(BF16).eps,
        atol=0,
    )
