import pytest
import torch

from tigon import ops
from tigon.reference import plain
from tigon.reference.cases.attention import attention_case, long_attention_case, rope_settings, rotation_case
from tigon.reference.compare import compare_with_plain, differentiate, leaves
from tigon.reference.inputs import normal
from tigon.reference.poison import poisoned_memory

from ..compare import EVERY_DTYPE, FP32, assert_accurate, assert_matches_plain, assert_within_bounds

RAGGED = [0, 1, 129, 0, 2, 37, 0]
# A head dimension of 72 or 80 is read four elements at a time. With a QK-norm it leaves some lanes
# inactive, as 96 does.
KINDS = {
    "qwen3": {"heads": 8, "kv_heads": 2, "head_dim": 128, "rope": "text", "norms": True},
    "llama": {"heads": 6, "kv_heads": 2, "head_dim": 64, "rope": "text"},
    "vision_72": {"heads": 3, "kv_heads": 3, "head_dim": 72, "rope": "vision", "causal": False},
    "vision_64": {"heads": 2, "kv_heads": 2, "head_dim": 64, "rope": "vision", "causal": False},
    "norm_72": {"heads": 3, "kv_heads": 1, "head_dim": 72, "rope": "text", "norms": True},
    "norm_96_full": {
        "heads": 2,
        "kv_heads": 1,
        "head_dim": 96,
        "rope": "text",
        "norms": True,
        "causal": False,
    },
    "norm_16": {"heads": 4, "kv_heads": 2, "head_dim": 16, "rope": "text", "norms": True},
    "norm_256": {"heads": 2, "kv_heads": 1, "head_dim": 256, "rope": "text", "norms": True},
    "unrotated": {"heads": 4, "kv_heads": 1, "head_dim": 64, "scale": 0.2},
}


@EVERY_DTYPE
@pytest.mark.parametrize("kind", KINDS)
def test_ragged_sequences_match_plain(device, dtype, kind):
    assert_matches_plain(attention_case(device, dtype, RAGGED, **KINDS[kind]))


@EVERY_DTYPE
@pytest.mark.parametrize("kind", ["qwen3", "vision_72"])
@pytest.mark.parametrize("lengths", [[0], [0, 0], [257], [3, 9] * 200], ids=["none", "empty", "long", "many"])
def test_other_packings_match_plain(device, dtype, kind, lengths):
    assert_matches_plain(attention_case(device, dtype, lengths, **KINDS[kind]))


@EVERY_DTYPE
@pytest.mark.parametrize("kind", ["qwen3", "llama", "norm_72", "norm_256"])
def test_sequences_that_share_prefixes_match_plain(device, dtype, kind):
    # The third and the last have no query of their own, and the fourth continues two others.
    lengths, prefixes = [300, 330, 270, 400, 0, 65, 66, 64], [0, 129, 270, 256, 0, 0, 63, 64]
    assert_matches_plain(attention_case(device, dtype, lengths, prefixes=prefixes, **KINDS[kind]))


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_long_shared_prefixes_match_plain_when_key_blocks_finish_in_any_order(gpu_device, head_dim):
    lengths, prefixes = [1400, 1401, 1337, 2100], [0, 1273, 1273, 1]
    case = long_attention_case(gpu_device, torch.bfloat16, lengths, head_dim, causal=True, prefixes=prefixes)
    assert_within_bounds(compare_with_plain(case, differentiate(case.ours, leaves(case))))


@EVERY_DTYPE
@pytest.mark.parametrize("samples", [1, 5])
def test_a_single_token_returns_its_own_value(device, dtype, samples):
    case = attention_case(device, dtype, [1] * samples, **KINDS["llama"])
    with poisoned_memory():
        ours = differentiate(case.ours, leaves(case))
    exact = differentiate(case.plain, leaves(case, dtype=torch.float64))
    torch.testing.assert_close(ours["out"], case.inputs["v"].repeat_interleave(3, 1).flatten(1))
    # The gradients of q and k are zero, so their error can be measured only together with that of v.
    stock = differentiate(case.plain, leaves(case))
    joined = ({"grad": torch.cat([run[f"grad_{name}"] for name in "qkv"], 1)} for run in (ours, stock, exact))
    assert_accurate(*joined, dtype)


@EVERY_DTYPE
@pytest.mark.parametrize("causal", [True, False])
def test_a_sequence_does_not_attend_to_its_neighbours(device, dtype, causal):
    case = attention_case(device, dtype, [5, 70, 9], **KINDS["qwen3"], causal=causal)
    before = case.ours(**case.inputs)["out"]
    for name in "qkv":
        case.inputs[name][:5].normal_()
        case.inputs[name][75:].normal_()
    after = case.ours(**case.inputs)["out"]
    assert torch.equal(after[5:75], before[5:75])
    assert not torch.equal(after[:5], before[:5])


def test_large_scores_do_not_overflow_the_softmax(device):
    qkv = torch.full((4, 3 * 64), 8.0, device=device)
    qkv[:, 128:] = normal(device, FP32, 4, 64)
    out = ops.attention(qkv, ops.Boundaries.from_lengths([4]).to(device), heads=1, kv_heads=1, causal=False)
    # Every score is 512, whose spacing in fp32 is 6e-5.
    torch.testing.assert_close(out, qkv[:, 128:].mean(0).expand(4, -1), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("kind", "head_dim"), [("text", 128), ("vision", 72)])
@pytest.mark.parametrize("tokens", [0, 1, 1025])
def test_each_frequency_follows_its_own_axis(device, kind, head_dim, tokens):
    settings = rope_settings(device, kind, tokens, head_dim)
    angle = plain.angles(*settings).double()
    expected = 1.25 * torch.cat([angle.cos(), angle.sin()], 1)
    torch.testing.assert_close(ops.rotary_table(*settings, 1.25), expected.float(), rtol=0, atol=1e-6)


@EVERY_DTYPE
@pytest.mark.parametrize("head_dim", [64, 72, 128])
@pytest.mark.parametrize("norms", [False, True], ids=["bare", "normed"])
def test_rope_alone_matches_plain(device, dtype, head_dim, norms):
    assert_matches_plain(rotation_case(device, dtype, head_dim, norms=norms))
