import pytest
import torch

from support.devices import ONE_GPU_PATH
from tigon import ops
from tigon.reference.cases.gather import gather_case, select_case
from tigon.reference.inputs import normal

from .compare import BF16, EVERY_DTYPE, FP32, SHORT_DTYPES, assert_matches_plain

pytestmark = ONE_GPU_PATH

SHAPES = pytest.mark.parametrize(
    ("rows", "height", "width"), [(0, 5, 64), (1, 300, 2048), (127, 50, 1152), (129, 200, 37), (3001, 7, 24)]
)
BASES = pytest.mark.parametrize("adds", [False, True], ids=["alone", "base"])


@EVERY_DTYPE
@SHAPES
@BASES
@pytest.mark.parametrize("fan_in", [None, 4], ids=["lookup", "interpolated"])
def test_gather_matches_plain(device, dtype, rows, height, width, adds, fan_in):
    assert_matches_plain(gather_case(device, dtype, rows, height, width, fan_in=fan_in, adds=adds))


@EVERY_DTYPE
@SHAPES
@BASES
def test_select_matches_plain(device, dtype, rows, height, width, adds):
    assert_matches_plain(select_case(device, dtype, rows, height, width, adds=adds))


@SHORT_DTYPES
def test_16_bit_rows_join_an_fp32_base(device, dtype):
    case = select_case(device, dtype, 40, 12, 64, adds=True)
    case.inputs["base"] = normal(device, FP32, 40, 64)
    results = assert_matches_plain(case)
    assert (results["y"].dtype, results["grad_source"].dtype) == (FP32, dtype)


def test_selecting_from_no_rows_leaves_the_base(device):
    base = normal(device, BF16, 6, 64)
    nowhere = torch.full((6,), -1, dtype=torch.int32, device=device)
    assert torch.equal(ops.select_rows(base[:0], ops.Selection(nowhere, nowhere[:0]), base), base)


def test_a_frequent_row_sums_its_gradient_in_fp32(device):
    table = normal(device, BF16, 3, 64).requires_grad_()
    ops.gather_rows(table, torch.ones(1024, dtype=torch.int32, device=device)).sum().backward()
    # A sum accumulated in bf16 would stop at 256.
    assert table.grad.tolist() == [[0.0] * 64, [1024.0] * 64, [0.0] * 64]


def test_the_frozen_row_is_read_but_gets_no_gradient(device):
    table = normal(device, FP32, 4, 8).requires_grad_()
    index = torch.tensor([2, 0, 2, 3, 3], dtype=torch.int32, device=device)
    rows = ops.gather_rows(table, index, frozen_row=2)
    rows.sum().backward()
    assert torch.equal(rows, table[index])
    assert table.grad[:, 0].tolist() == [1, 0, 0, 2]


def test_an_index_past_the_table_gives_nan_in_that_row_only(device):
    table = normal(device, BF16, 4, 8)
    rows = ops.gather_rows(table, torch.tensor([1, 4, 2**31 - 1, 3], dtype=torch.int32, device=device))
    assert rows[1:3].isnan().all()
    assert torch.equal(rows[::3], table[1::2])
