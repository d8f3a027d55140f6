from itertools import pairwise

import pytest
import torch

from tigon.ops.loss import softmax_stats
from tigon.reference.cases.loss import log_probs_case, random_labels

from .compare import BF16, EVERY_DTYPE, FP32, SHORT_DTYPES, assert_matches_plain


@EVERY_DTYPE
@pytest.mark.parametrize(
    ("tokens", "width", "vocabulary", "temperature", "chunk_rows"),
    [
        (0, 64, 203, 1.0, None),
        (1, 64, 512, 1.0, None),
        (127, 37, 13, 0.7, None),
        (129, 64, 5003, 2.0, 32),
        (2500, 24, 67, 0.5, None),
    ],
)
def test_log_probs_and_entropy_match_plain(device, dtype, tokens, width, vocabulary, temperature, chunk_rows):
    labels = random_labels(tokens, vocabulary, 0.3)
    case = log_probs_case(
        device, dtype, labels, width, vocabulary, temperature=temperature, chunk_rows=chunk_rows
    )
    assert_matches_plain(case)


@EVERY_DTYPE
def test_a_real_vocabulary_matches_plain(device, dtype):
    case = log_probs_case(device, dtype, random_labels(9, 151_936), 8, 151_936, temperature=0.7, chunk_rows=4)
    # Torch's own fp32 GEMM is 5e-5 off over so long a K. The head's gradient still checks every logit's.
    assert_matches_plain(case, ["hidden"] if dtype == FP32 else [])


@pytest.mark.parametrize("chunk_rows", [None, 100])
def test_a_head_that_fills_the_gpu_matches_plain(gpu_device, chunk_rows):
    labels = random_labels(257, 5003)
    assert_matches_plain(log_probs_case(gpu_device, BF16, labels, 768, 5003, chunk_rows=chunk_rows))


@pytest.mark.parametrize("frozen", ["hidden", "weight"])
def test_log_probs_with_one_input_frozen(device, frozen):
    assert_matches_plain(
        log_probs_case(device, BF16, random_labels(65, 203), 72, 203, chunk_rows=20), [frozen]
    )


@SHORT_DTYPES
def test_log_probs_under_autocast(device, dtype):
    case = log_probs_case(device, FP32, random_labels(65, 203), 72, 203, chunk_rows=20)
    assert assert_matches_plain(case, autocast=dtype)["log_probs"].dtype == FP32


@EVERY_DTYPE
def test_shards_of_the_vocabulary_merge_into_the_whole(device, dtype):
    edges, temperature = [0, 67, 128, 203], 0.7
    labels = random_labels(65, 203)
    labels[1:5] = torch.tensor([66, 67, 127, 128])
    tokens = labels.int().to(device)

    def merged(hidden, weight):
        shards = [softmax_stats(hidden, weight[a:b], tokens, a, temperature, 20) for a, b in pairwise(edges)]
        shard_lse, targets, expected = (torch.stack(column) for column in zip(*shards, strict=True))
        lse = shard_lse.logsumexp(0)
        entropy = lse - (shard_lse.softmax(0) * expected).sum(0)
        return {"log_probs": targets.sum(0) - lse, "entropy": entropy}

    case = log_probs_case(device, dtype, labels, 72, 203, temperature=temperature)
    case.ours = merged
    assert_matches_plain(case)
