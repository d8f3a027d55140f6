from functools import partial

import pytest
import torch

from support.devices import ONE_GPU_PATH, TUNED
from tigon import ops
from tigon.errors import TigonError
from tigon.ops.sinks import GradientBuffer, collecting
from tigon.reference.catalogue import SMALL
from tigon.reference.compare import differentiate, leaves

from ..compare import BF16

ON_THE_GPU = pytest.mark.parametrize("device", [TUNED], indirect=True)


def _ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def _attend(width, tokens=4, heads=2, kv_heads=1, rotation=None):
    qkv = torch.ones(4, width)
    boundaries = ops.Boundaries.from_lengths([tokens]).to(qkv.device)
    return ops.attention(qkv, boundaries, heads=heads, kv_heads=kv_heads, causal=True, rotation=rotation)


def _experts(chosen=(4, 2), weights=(4, 2), gate_up=(3, 10, 8), down=(3, 8, 5), dtype=torch.int32):
    return ops.experts(torch.ones(4, 8), _ints(*chosen).to(dtype), *map(torch.ones, (weights, gate_up, down)))


def _head(function, hidden=(4, 8), weight=(11, 8), **options):
    hidden, weight = torch.ones(hidden), torch.ones(weight)
    return function(hidden, weight, ops.select_targets(torch.arange(4), 11).to(hidden.device), **options)


_loss = partial(_head, ops.linear_cross_entropy)

# Each entry has what the message must say, and a call that makes its tensors on the default device.
MISTAKES = {
    "norm_weight": (
        r"weight has shape \[7\].* 8 ",
        lambda: ops.rms_norm(torch.ones(4, 8), torch.ones(7), 1e-6),
    ),
    "norm_bias": (
        r"bias has shape \[9\].* 8 ",
        lambda: ops.layer_norm(torch.ones(4, 8), torch.ones(8), torch.ones(9), 1e-6),
    ),
    "norm_delta": (
        r"delta has shape \[5, 8\].* 4 rows",
        lambda: ops.add_rms_norm(torch.ones(4, 8), torch.ones(5, 8), torch.ones(8), 1e-6),
    ),
    "no_width": (r"x has shape \[4, 0\]", lambda: ops.rms_norm(torch.ones(4, 0), torch.ones(0), 1e-6)),
    "integers": ("x is Int.*float32", lambda: ops.activation(_ints(4, 8), "swiglu")),
    "odd_gate": ("x is 7 wide", lambda: ops.activation(torch.ones(4, 7), "swiglu")),
    "unknown_activation": ("'relu'.*swiglu", lambda: ops.activation(torch.ones(4, 8), "relu")),
    "no_activation": ("none", lambda: ops.activation(torch.ones(4, 8), "none")),
    "linear_in_features": (
        r"weight has shape \[3, 9\].* 8 ",
        lambda: ops.linear(torch.ones(4, 8), [ops.Segment(torch.ones(3, 9))]),
    ),
    "linear_bias": (
        r"bias has shape \[4\].* 3 ",
        lambda: ops.linear(torch.ones(4, 8), [ops.Segment(torch.ones(3, 8), torch.ones(4))]),
    ),
    "linear_residual": (
        r"residual has shape \[4, 8\].* 3 ",
        lambda: ops.linear(torch.ones(4, 8), [ops.Segment(torch.ones(3, 8))], residual=torch.ones(4, 8)),
    ),
    "no_segments": ("each weight needs five tensors", lambda: ops.linear(torch.ones(4, 8), [])),
    "negative_length": ("-2 tokens", lambda: ops.Boundaries.from_lengths([3, -2])),
    "token_count": (r"\[4, 32\].* 5 tokens", lambda: _attend(32, tokens=5)),
    "uneven_groups": ("3 query heads.* 2 KV heads", lambda: _attend(56, heads=3, kv_heads=2)),
    "qkv_width": ("qkv is 33 wide", lambda: _attend(33)),
    "qkv_without_width": (r"\[4, 0\]", lambda: _attend(0)),
    "huge_heads": ("1056 wide.* 256", lambda: _attend(4 * 264)),
    "head_dim": ("head dimension is 6", lambda: _attend(24, rotation=ops.Rotation(torch.ones(4, 6)))),
    "table_rows": (r"table has shape \[3, 8\]", lambda: _attend(32, rotation=ops.Rotation(torch.ones(3, 8)))),
    "rounded_table": (
        "table is bfloat16.*float32",
        lambda: _attend(32, rotation=ops.Rotation(torch.ones(4, 8, dtype=BF16))),
    ),
    "one_norm": ("both weights", lambda: _attend(32, rotation=ops.Rotation(torch.ones(4, 8), torch.ones(8)))),
    "long_positions": (
        "positions is Long.*Int",
        lambda: ops.rotary_table(_ints(3, 4).long(), torch.ones(4), _ints(4)),
    ),
    "axis_count": (
        r"axis has shape \[5\].* 4 ",
        lambda: ops.rotary_table(_ints(3, 4), torch.ones(4), _ints(5)),
    ),
    "long_index": ("index is Long.*Int", lambda: ops.gather_rows(torch.ones(4, 8), _ints(3).long())),
    "index_rank": ("index has 3 dimensions", lambda: ops.gather_rows(torch.ones(4, 8), _ints(3, 2, 2))),
    "gather_weights": (
        r"weights has shape \[3\].* 6 ",
        lambda: ops.gather_rows(torch.ones(4, 8), _ints(3, 2), weights=torch.ones(3)),
    ),
    "top_k_too_large": ("top_k is 9.* 8 ", lambda: ops.route(torch.ones(4, 8), 9, normalize=True)),
    "top_k_zero": ("top_k is 0", lambda: ops.route(torch.ones(4, 8), 0, normalize=True)),
    "long_choices": ("chosen experts is Long.*Int", lambda: _experts(dtype=torch.int64)),
    "choice_count": (r"chosen experts has shape \[5, 2\]", lambda: _experts(chosen=(5, 2))),
    "routing_weights": (r"routing weights has shape \[4, 3\]", lambda: _experts(weights=(4, 3))),
    "transposed_experts": (r"gate_up has shape \[3, 8, 10\]", lambda: _experts(gate_up=(3, 8, 10))),
    "expert_count": (r"down has shape \[2, 8, 5\]", lambda: _experts(down=(2, 8, 5))),
    "too_many_experts": ("1025 experts", lambda: _experts(gate_up=(1025, 10, 8), down=(1025, 8, 5))),
    "label_too_large": ("Label 11 .* 11", lambda: ops.select_targets(torch.tensor([3, 11]), 11)),
    "negative_label": ("Label -1 .*-100", lambda: ops.select_targets(torch.tensor([-100, -1]), 11)),
    "float_labels": ("labels is Float.*Long", lambda: ops.select_targets(torch.ones(4), 11)),
    "label_count": ("4 labels for 5 hidden", lambda: _loss(hidden=(5, 8))),
    "other_vocabulary": ("10 rows.* 11", lambda: _loss(weight=(10, 8))),
    "head_in_features": (r"weight has shape \[11, 9\]", lambda: _loss(weight=(11, 9))),
    "token_weights": ("3 values for 4 labels", lambda: _loss(token_weights=torch.ones(3))),
    "smoothing": ("smoothing is 1.5", lambda: _loss(label_smoothing=1.5)),
    "chunk_rows": ("chunk_rows is -1", lambda: _loss(chunk_rows=-1)),
    "temperature": ("temperature is 0", lambda: _head(ops.linear_log_probs, temperature=0.0)),
}


@ONE_GPU_PATH
@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_message_names_the_value(device, mistake):
    message, call = MISTAKES[mistake]
    with device, pytest.raises(TigonError, match=message):
        call()


@ONE_GPU_PATH
@pytest.mark.parametrize("name", SMALL)
def test_fp64_is_refused(device, name):
    case = SMALL[name](device, torch.float64)
    with pytest.raises(TigonError, match=r"is Double\. Use float32"):
        case.ours(**case.inputs)


@ON_THE_GPU
@pytest.mark.parametrize("name", [name for name in SMALL if name != "activation"])
def test_an_input_left_on_the_cpu_is_refused(device, name):
    case = SMALL[name](device, BF16)
    last = list(case.inputs)[-1]
    with pytest.raises(TigonError, match=r"on cpu.*on cuda:0|on cuda:0.*on cpu"):
        case.ours(**case.inputs | {last: case.inputs[last].cpu()})


@ON_THE_GPU
@pytest.mark.parametrize("width", [4097, 32776])
def test_rows_too_wide_for_the_gpu_norm_are_refused(device, width):
    with device, pytest.raises(TigonError, match=f"rows of {width} are too wide"):
        ops.rms_norm(torch.ones(2, width), torch.ones(width), 1e-6)


@ON_THE_GPU
def test_an_unknown_kernel_choice_is_refused(device, monkeypatch):
    monkeypatch.setenv("TIGON_KERNELS", "fast")
    with pytest.raises(TigonError, match=r"'fast'.*portable"):
        ops.activation(torch.ones(2, 8, device=device), "swiglu")


@ONE_GPU_PATH
def test_a_gradient_buffer_of_another_shape_is_refused(device):
    case = SMALL["rms_norm"](device, BF16)
    inputs = leaves(case)
    buffer = GradientBuffer(torch.zeros(71, device=device))
    with collecting([(inputs["weight"], buffer)]), pytest.raises(TigonError, match=r"sink has shape \[71\]"):
        differentiate(case.ours, inputs)


def test_a_second_derivative_is_refused():
    x = torch.ones(2, 8, requires_grad=True)
    (gradient,) = torch.autograd.grad(ops.activation(x, "swiglu").square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()


def _copy_more_than_any_memory(device):
    one = torch.ones(1, 1, device=device)
    ops.rms_norm(one.expand(2**40, 256), torch.ones(256, device=device), 1e-6)


@ON_THE_GPU
def test_running_out_of_memory_inside_torch_is_named(device):
    for _ in range(2):
        with pytest.raises(torch.OutOfMemoryError, match="norm_forward: cuda:0 is out of memory"):
            _copy_more_than_any_memory(device)


def test_a_failure_on_the_cpu_is_not_put_down_to_a_gpus_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "memory_stats", lambda *_: {"num_ooms": 2**30})
    with pytest.raises(RuntimeError, match="API call failed"):
        _copy_more_than_any_memory("cpu")
