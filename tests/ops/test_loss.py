import pytest
import torch

from support.bounds import LOW_PRECISION_RATIO
from support.trace import OperatorTrace
from tigon import ops
from tigon.ops.library import kernels
from tigon.reference import plain
from tigon.reference.cases.loss import loss_case, random_labels
from tigon.reference.compare import differentiate, errors, leaves

from .compare import BF16, EVERY_DTYPE, FP32, SHORT_DTYPES, assert_matches_plain


@EVERY_DTYPE
@pytest.mark.parametrize(
    ("tokens", "width", "vocabulary", "ignored", "chunk_rows"),
    [
        (1, 64, 512, 0.0, None),
        (257, 64, 5003, 0.9, None),
        (127, 37, 13, 0.3, None),
        (129, 72, 1000, 0.0, 64),
        (128, 72, 1001, 0.0, 64),
        (2500, 24, 67, 0.1, None),
    ],
)
def test_loss_matches_plain(device, dtype, tokens, width, vocabulary, ignored, chunk_rows):
    labels = random_labels(tokens, vocabulary, ignored)
    assert_matches_plain(loss_case(device, dtype, labels, width, vocabulary, chunk_rows=chunk_rows))


@EVERY_DTYPE
def test_rows_too_long_for_shared_memory_match_plain(device, dtype):
    case = loss_case(device, dtype, random_labels(5, 151_936), 8, 151_936, chunk_rows=2)
    # Torch's own fp32 GEMM is 5e-5 off over so long a K. The head's gradient still checks every logit's.
    assert_matches_plain(case, ["hidden"] if dtype == FP32 else [])


@SHORT_DTYPES
# These heads have enough tiles for Hopper's wgrad GEMM, whose epilogue adds the partial sum and scales it.
@pytest.mark.parametrize(("width", "vocabulary"), [(768, 5003), (1024, 4219), (2560, 1403), (264, 151_936)])
@pytest.mark.parametrize("chunk_rows", [None, 100])
def test_a_head_that_fills_the_gpu_matches_plain(gpu_device, dtype, width, vocabulary, chunk_rows):
    labels = random_labels(257, vocabulary)
    assert_matches_plain(loss_case(gpu_device, dtype, labels, width, vocabulary, chunk_rows=chunk_rows))


@EVERY_DTYPE
@pytest.mark.parametrize(("weighted", "smoothing"), [(True, 0.0), (False, 0.1), (True, 0.3), (False, 1.0)])
def test_token_weights_and_label_smoothing_match_plain(device, dtype, weighted, smoothing):
    weights = torch.linspace(0, 2, 129, device=device)
    options = {"token_weights": weights if weighted else None, "label_smoothing": smoothing}
    assert_matches_plain(
        loss_case(device, dtype, random_labels(129, 203, 0.3), 72, 203, chunk_rows=50, **options)
    )


@SHORT_DTYPES
def test_loss_under_autocast(device, dtype):
    case = loss_case(device, FP32, random_labels(129, 203, 0.3), 72, 203, chunk_rows=50)
    assert assert_matches_plain(case, autocast=dtype)["loss"].dtype == FP32


@EVERY_DTYPE
@pytest.mark.parametrize("vocabulary", [13, 5003, 40_001])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_exact_logits_give_an_fp32_loss_and_the_first_largest_is_the_prediction(
    device, dtype, vocabulary, smoothing
):
    # Small integers make logits that every format holds exactly, with many ties.
    hidden, weight = (torch.randint(-1, 2, (rows, 8), device=device).to(dtype) for rows in (48, vocabulary))
    logits = hidden.double() @ weight.double().T
    first, last = logits.argmax(1), vocabulary - 1 - logits.flip(1).argmax(1)
    labels = torch.cat([first[:16], last[16:32], random_labels(16, vocabulary, 0.5).to(device)])
    targets = ops.select_targets(labels, vocabulary).to(device)

    loss, correct = ops.linear_cross_entropy(
        hidden, weight, targets, label_smoothing=smoothing, chunk_rows=20
    )
    expected = plain.cross_entropy(hidden.double(), weight.double(), labels, label_smoothing=smoothing)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert correct == (first == labels).sum()


def test_logits_too_large_for_a_bare_exponential(device):
    hidden = torch.tensor([[1.0], [-1.0]], device=device)
    weight = torch.tensor([[1000.0], [2000.0], [3000.0]], device=device)
    targets = ops.select_targets(torch.tensor([1, 0]), 3).to(device)
    assert [value.item() for value in ops.linear_cross_entropy(hidden, weight, targets)] == [1000, 1]


@EVERY_DTYPE
@pytest.mark.parametrize("tokens", [0, 9])
def test_no_labels_give_zero_loss_and_zero_gradients(device, dtype, tokens):
    results = assert_matches_plain(loss_case(device, dtype, torch.full((tokens,), -100), 64, 203))
    assert not any(result.any() for result in results.values())


def test_a_padding_row_adds_nothing(device):
    case = loss_case(device, FP32, torch.tensor([3, -100, 7]), 64, 203)
    everything = torch.arange(3, dtype=torch.int32)
    targets = ops.Targets(ops.Selection(everything, everything), torch.tensor([3, -1, 7]).int(), 203).to(
        device
    )
    case.ours = lambda hidden, weight: {"loss": ops.linear_cross_entropy(hidden, weight, targets).loss}
    assert not assert_matches_plain(case)["grad_hidden"][1].any()


@pytest.mark.parametrize("frozen", ["hidden", "weight"])
@pytest.mark.parametrize("chunk_rows", [None, 50])
def test_loss_with_one_input_frozen(device, frozen, chunk_rows):
    case = loss_case(device, BF16, random_labels(129, 203, 0.3), 72, 203, chunk_rows=chunk_rows)
    assert_matches_plain(case, [frozen])


def _shapes_allocated(case, frozen=()):
    with OperatorTrace() as trace:
        differentiate(case.ours, leaves(case, frozen))
    return trace.allocated


@pytest.mark.parametrize("chunk_rows", [None, 8])
def test_a_frozen_head_allocates_no_gradient(device, chunk_rows):
    case = loss_case(device, BF16, random_labels(257, 5003, 0.9), 64, 5003, chunk_rows=chunk_rows)
    assert (5003, 64) in _shapes_allocated(case)
    assert not [shape for shape in _shapes_allocated(case, ["weight"]) if max(shape, default=0) >= 5003]


def test_only_labelled_rows_are_projected(device):
    labels = random_labels(257, 5003, 0.9)
    case = loss_case(device, BF16, labels, 64, 5003)
    case.inputs["hidden"][(labels < 0).to(device)] = torch.nan
    logits = [shape for shape in _shapes_allocated(case) if len(shape) == 2 and shape[1] >= 5003]
    assert logits == [((labels >= 0).sum(), 5008)]
    assert all(result.isfinite().all() for result in differentiate(case.ours, leaves(case)).values())


def test_only_one_chunk_of_logits_is_allocated(device):
    # With label smoothing, every device runs the operator that returns its buffer, which the trace then sees.
    case = loss_case(device, BF16, random_labels(257, 5003), 64, 5003, chunk_rows=100, label_smoothing=0.1)
    assert [shape for shape in _shapes_allocated(case) if len(shape) == 2 and shape[1] >= 5003] == [
        (100, 5008)
    ]


def test_evaluation_gives_the_same_loss_and_makes_no_gradients(device):
    case = loss_case(device, BF16, random_labels(129, 203), 72, 203, chunk_rows=50)
    with torch.no_grad(), OperatorTrace() as trace:
        loss = case.ours(**leaves(case))["loss"]
    assert loss == case.ours(**leaves(case))["loss"]
    assert not {(129, 72), (203, 72)} & set(trace.allocated)


def test_a_second_backward_pass_gives_the_same_gradients(device):
    case = loss_case(device, BF16, random_labels(129, 203), 72, 203, chunk_rows=50)
    inputs = leaves(case)
    loss = 0.75 * case.ours(**inputs)["loss"]
    first, second = (torch.autograd.grad(loss, list(inputs.values()), retain_graph=True) for _ in range(2))
    torch.testing.assert_close(second, first, rtol=0, atol=0)


def _assert_chunks_add_no_error(device, width, vocabulary):
    labels = random_labels(4096, vocabulary)
    whole, chunked = (
        loss_case(device, BF16, labels, width, vocabulary, chunk_rows=rows) for rows in (4096, 16)
    )
    exact = differentiate(whole.plain, leaves(whole, dtype=torch.float64))
    one, many = (differentiate(case.ours, leaves(whole)) for case in (whole, chunked))

    def growth(name):
        return errors(many[name], exact[name])[0] / errors(one[name], exact[name])[0]

    # Only the order of fp32 sums differs. Adding 256 chunks up in bf16 would multiply the error.
    assert growth("grad_weight") <= 1.05
    # Torch's GEMM may use split-K for a short chunk, and round the partial sums.
    assert growth("grad_hidden") <= LOW_PRECISION_RATIO
    assert many["loss"].item() == pytest.approx(one["loss"].item(), rel=1e-5)


def test_many_chunks_give_no_more_error_than_one(device):
    _assert_chunks_add_no_error(device, 64, 203)


def test_many_chunks_of_a_large_head_give_no_more_error_than_one(gpu_device):
    _assert_chunks_add_no_error(gpu_device, 768, 5003)


def test_a_target_past_the_head_gives_nan_rather_than_a_stray_read(device):
    hidden, weight = loss_case(device, FP32, random_labels(2, 13), 8, 13).inputs.values()
    tokens = torch.tensor([12, 13], dtype=torch.int32, device=device)
    results, *_ = kernels.cross_entropy_forward(
        hidden, weight, None, tokens, None, 0.0, 8, False, False, False
    )
    assert results[:, 0].isnan().tolist() == [False, True]
