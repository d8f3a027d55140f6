"""A model's fingerprint follows its weights, and not the way that they are stored."""

import json
import os

import pytest
import torch
from safetensors.torch import save_file

from tigon import TigonError
from tigon.checkpoint.fingerprint import fingerprint, model_fingerprint

EXPERTS = "model.layers.0.mlp.experts"


def weights(width=96, inner=80):
    torch.manual_seed(0)
    shapes = {
        "model.embed_tokens.weight": (1000, width),
        "model.norm.weight": (width,),
        "model.visual.blocks.0.attn.proj.weight": (8, 8),
        f"{EXPERTS}.gate_up_proj": (3, 2 * inner, width),
        f"{EXPERTS}.down_proj": (3, width, inner),
    }
    shapes |= {f"model.layers.{n}.self_attn.q_proj.weight": (512, width) for n in range(40)}
    return {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}


def transposed(tensors):
    return {name: t.mT if t.dim() == 3 else t for name, t in tensors.items()}


def split_experts(tensors):
    matrices = (*tensors[f"{EXPERTS}.gate_up_proj"].chunk(2, 1), tensors[f"{EXPERTS}.down_proj"])
    return {name: t for name, t in tensors.items() if t.dim() < 3} | {
        f"{EXPERTS}.{expert}.{part}_proj.weight": matrix
        for part, stacked in zip(("gate", "up", "down"), matrices, strict=True)
        for expert, matrix in enumerate(stacked)
    }


@pytest.fixture
def of(tmp_path_factory):
    def fingerprint_of(tensors, files=1):
        folder = tmp_path_factory.mktemp("model")
        file_of = {name: f"part-{n % files}.safetensors" for n, name in enumerate(tensors)}
        for file in set(file_of.values()):
            save_file(
                {n: t.contiguous().clone() for n, t in tensors.items() if file_of[n] == file}, folder / file
            )
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": file_of}))
        return model_fingerprint(folder)

    return fingerprint_of


@pytest.mark.parametrize(
    "sizes", [(96, 80), (96, 48), (64, 64)], ids=["oblong", "square gate", "square down"]
)
def test_the_same_weights_have_one_fingerprint_however_they_are_stored(of, sizes):
    tensors = weights(*sizes)
    forms = [
        transposed(tensors),
        split_experts(tensors),
        {name: t.float() for name, t in tensors.items()},
        tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]},
        {name.replace("model.layers", "model.language_model.layers"): t for name, t in tensors.items()},
    ]
    assert {of(tensors, files=7), *map(of, forms)} == {of(tensors)}


def test_a_change_to_any_one_tensor_or_expert_changes_it(of):
    tensors = split_experts(weights())
    changed = {of(tensors | {name: t * 1.01}) for name, t in tensors.items()}
    assert len(changed | {of(tensors)}) == len(tensors) + 1


def test_a_merged_adapter_that_rounding_mostly_hides_changes_it(of):
    tensors, name = weights(), "model.layers.7.self_attn.q_proj.weight"
    after = (tensors[name].float() + 1e-5 * torch.randn(512, 1) @ torch.randn(1, 96)).bfloat16()
    assert (after != tensors[name]).float().mean() < 0.01
    assert of(tensors | {name: after}) != of(tensors)


def write_sparse(path, shapes):
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * torch.Size(shape).numel()
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.truncate(file.write(len(text).to_bytes(8, "little") + text) + end)
    return end


def test_a_large_model_is_sampled(tmp_path, monkeypatch):
    shapes = {f"model.layers.{n}.mlp.up_proj.weight": [53_248, 16_384] for n in range(300)}
    size, counts, read = write_sparse(tmp_path / "model.safetensors", shapes), [], os.pread
    monkeypatch.setattr(os, "pread", lambda file, count, at: counts.append(count) or read(file, count, at))
    model_fingerprint(tmp_path)
    assert size > 500e9 and 0 < sum(counts) < 10e6


@pytest.mark.parametrize("kept", [0, 20, 200])
def test_a_damaged_file_is_named(tmp_path, kept):
    write_sparse(path := tmp_path / "model.safetensors", {"weight": [100, 100]})
    os.truncate(path, kept)
    with pytest.raises(TigonError, match=r"model\.safetensors is damaged"):
        fingerprint([path])


def test_stored_fingerprints_stay_valid(of):
    ramps = {name: (torch.arange(t.numel()) % 251).view(t.shape).bfloat16() for name, t in weights().items()}
    assert of(ramps) == "956b08dcc6d05cf7"
