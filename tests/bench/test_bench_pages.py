"""The benchmarks of several questions about a page, and of one reply, on tiny models."""

import pytest

from tigon.bench import generation, questions
from tigon.bench.workloads import Turn


def test_questions_give_one_gradient_with_sharing_and_without(monkeypatch, shrink, bench_lines):
    monkeypatch.setattr(questions, "ARCHITECTURE", shrink(questions.ARCHITECTURE))
    monkeypatch.setattr(questions, "QUESTION", Turn((8, 9), prompt=5, answer=4))
    shared, whole = bench_lines("sft-page", "--steps", 1)
    assert (shared["setting"], whole["setting"]) == (None, "share_prefixes: False")
    assert shared["grad_norm"] == pytest.approx(whole["grad_norm"], rel=0.02)


def test_a_reply_is_timed_on_each_base(monkeypatch, shrink, bench_lines):
    monkeypatch.setattr(generation, "ARCHITECTURE", shrink(generation.ARCHITECTURE))
    monkeypatch.setattr(generation, "PROMPT", Turn((2, 3), prompt=5, answer=0))
    monkeypatch.setattr(generation, "NEW_TOKENS", 3)
    lines = bench_lines("generate")
    assert [(line["bits"], line["adapter"]) for line in lines] == [
        (16, False),
        (16, True),
        (8, True),
        (4, True),
    ]
    assert all(line["tokens_per_second"] > 0 for line in lines)
