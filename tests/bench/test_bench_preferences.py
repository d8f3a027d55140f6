import pytest
import torch

from tigon.bench.architectures import LLAMA_3_2_1B
from tigon.bench.preferences import compare, draw_pairs


def test_trl_and_tigon_are_timed_on_the_same_gradient():
    pytest.importorskip("trl")
    small = LLAMA_3_2_1B | {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 96}
    small |= {"num_hidden_layers": 2, "bos_token_id": 1, "eos_token_id": 2}

    ours, *peers = dict(compare(small, draw_pairs(256, 2, 8, 24), torch.device("cpu"), steps=1)).values()

    assert [peer.grad_norm for peer in peers] == pytest.approx([ours.grad_norm] * 4, rel=2e-2)
    assert all(figures.tokens_per_second > 0 for figures in (ours, *peers))
