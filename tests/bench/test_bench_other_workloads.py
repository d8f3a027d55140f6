"""The workloads `photos`, `quantized`, `convergence` and `predictions`, scaled down."""

from dataclasses import replace
from functools import partial

import pytest

from support.data.media import media_encoder, noise
from support.families import make_config
from tigon.bench import convergence, photos, predictions, quantized
from tigon.bench.workloads import Case, Turn
from tigon.errors import TigonError
from tigon.plan.cluster import hypothetical_cluster
from tigon.runtime.gpus import find_gpu


def test_every_method_from_a_photo_to_patches_is_timed(tmp_path, bench_lines, monkeypatch):
    media_encoder(tmp_path, {"image_processor_type": "Qwen2VLImageProcessor"})
    make_config("qwen3_vl").save_pretrained(tmp_path)
    noise(1000, 700).save(photo := tmp_path / "a.jpg")
    monkeypatch.setattr(photos, "time_photo", partial(photos.time_photo, rounds=1))
    lines = bench_lines("photos", "--model", tmp_path, "--photo", photo)
    assert len({line["method"] for line in lines}) == 6 and min(line["milliseconds"] for line in lines) > 0


def test_each_quantised_base_is_timed(small_workloads, bench_lines, monkeypatch):
    monkeypatch.setattr(quantized, "WORKLOADS", small_workloads)
    monkeypatch.setattr(quantized, "SAMPLE", (Turn((2, 2), prompt=3, answer=9),))
    lines = bench_lines("quantized", "--steps", 1)
    assert [(line["bits"], line["allowed_gib"]) for line in lines] == [(4, 23), (8, 44), (16, None)]
    assert len({line["loss"] for line in lines}) == 3


def test_convergence_trains_in_both_precisions(tmp_path, bench_lines, monkeypatch):
    small = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}
    monkeypatch.setattr(convergence, "MODELS", {"dense": convergence.MODELS["dense"] | small})
    monkeypatch.setattr(convergence, "SAMPLE_TOKENS", 8)
    (text := tmp_path / "text.txt").write_text("".join(f"{n} and {n % 7}.\n" for n in range(40)))
    lines = bench_lines("convergence", "--text", text, "--held-out", text, "--steps", 2, "--seed", 4)
    assert [(line["precision"], line["seed"]) for line in lines] == [("bf16", 4), ("fp8", 4)]
    assert lines[1]["held_out_loss"] == pytest.approx(lines[0]["held_out_loss"], rel=0.01)


def test_predictions_stand_beside_measurements(small_workloads, bench_lines, monkeypatch):
    workload = replace(small_workloads["llama-1b"], micro_batches_per_step=1)
    monkeypatch.setitem(predictions.FITTED, "llama-1b", Case(workload))
    monkeypatch.setattr(predictions, "local_cluster", lambda *_: hypothetical_cluster(find_gpu("h100"), 1))
    monkeypatch.setattr(predictions, "_LEAST_SECONDS", 0.0)
    (line,) = bench_lines("predictions", "--setting", "llama-1b")
    assert line["setting"] == "llama-1b" and min(line["predicted_seconds"], line["measured_seconds"]) > 0
    with pytest.raises(TigonError, match="Unknown setting 'llama'"):
        bench_lines("predictions", "--setting", "llama")
