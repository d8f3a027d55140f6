"""The DPO workloads, scaled down."""

from dataclasses import replace

import pytest
import torch

from tigon.bench.dpo import DPO_WORKLOADS
from tigon.bench.workloads import Turn


@pytest.fixture
def small_dpo(monkeypatch, shrink):
    for name, workload in DPO_WORKLOADS.items():
        prompt = Turn(workload.prompt.image and (2, 3), prompt=8, answer=0)
        small = replace(workload, architecture=shrink(workload.architecture), prompt=prompt, reply=24)
        monkeypatch.setitem(DPO_WORKLOADS, name, small)


def test_the_workloads_have_their_published_sizes():
    sizes = {name: (w.pairs, w.prompt.tokens, w.reply) for name, w in DPO_WORKLOADS.items()}
    assert sizes == {"dpo": (4, 256, 768), "dpo-page": (8, 32 * 40 + 2 + 126, 128)}


def test_a_pair_shares_its_prompt_and_image(small_dpo):
    chosen, rejected, *_ = samples = DPO_WORKLOADS["dpo-page"].draw_samples()
    assert sum(len(sample.input_ids) for sample in samples) == DPO_WORKLOADS["dpo-page"].tokens
    assert torch.equal(chosen.input_ids[:-24], rejected.input_ids[:-24])
    assert torch.equal(chosen.pixel_values, rejected.pixel_values)
    assert not torch.equal(chosen.labels, rejected.labels)


def test_trl_and_tigon_are_timed_on_the_same_gradient(small_dpo, bench_lines):
    pytest.importorskip("trl")
    ours, *others = bench_lines("dpo", "--peers", "--steps", 1)
    assert [line["system"] for line in others] == ["tigon", "tigon", "trl", "trl"]
    assert [line["grad_norm"] for line in others] == pytest.approx([ours["grad_norm"]] * 4, rel=2e-2)
    assert all(line["tokens_per_second"] > 0 for line in (ours, *others))


def test_pages_train_and_a_peer_that_cannot_run_them_says_so(small_dpo, bench_lines, tigon_bench):
    line, _ = bench_lines("dpo-page", "--steps", 1)
    assert line["tokens_per_second"] > 0 and line["grad_norm"] > 0
    result = tigon_bench("dpo-page", "--system", "trl")
    assert result.exit_code == 0 and "TRL is timed only on full tuning" in result.stdout
