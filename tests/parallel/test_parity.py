"""Five steps on text, images and video give one process's losses, gradients and weights."""

from dataclasses import replace

import pytest

from support.accelerated import samples_of
from support.chats import chat, forking_chats
from support.parallel.divided import Case, alone, as_a_rank, assert_same_training, mixed_steps
from tigon.checkpoint.hub import read_model_config
from tigon.config.step_settings import LastLayers, Lora
from tigon.models.prefixes import pack_for_training
from tigon.objectives.dpo import Dpo
from tigon.objectives.sft import Sft

LORA = {"method": Lora(("all", "experts"), rank=4), "learning_rate": 1e-2}
DPO = {"objective": Dpo(sft_weight=0.1)}
TIED = {"tied": True}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 8}
DEEP = {"num_hidden_layers": 9}
PROJECTOR = {"freeze_language_model": True, "freeze_vision_tower": True}
OTHER_SHAPE = {"num_hidden_layers": 6, "hidden_size": 32, "num_experts": 4, **HEADS}


def with_reference(layout, family="qwen3_vl_moe", **model):
    steps, reference = mixed_steps(family, pairs=True)[1:2], Case({}, family, model=model)
    return Case(layout, settings=DPO, steps=steps, evaluates=False, reference=reference)


def one_dimension(size):
    return {
        "replicated": Case({}),
        "sharded": Case({"shard": size}),
        "experts": Case({"expert": size}),
        "context": Case({"context": size}, model={"num_attention_heads": 8}),
        "pipeline": Case({"pipeline": size}, model=DEEP),
        "tensor": Case({"tensor": size}, model=HEADS),
    }


CASES = {
    2: one_dimension(2)
    | {
        "sharded tied dense": Case({"shard": 2}, "qwen3_vl", model=TIED),
        "sharded, reduced once": Case({"shard": 2}, model=TIED, keeps_model_gathered=True),
        "sharded lora": Case({"shard": 2}, settings=LORA, model=TIED),
        "sharded, projector alone": Case({"shard": 2}, settings=PROJECTOR, keeps_model_gathered=True),
        "sharded, optimizer on the host": Case({"shard": 2}, settings={"offload": "optimizer"}),
        "sharded, layers in pairs": Case({"shard": 2}, "qwen3_moe", model={"num_hidden_layers": 25}),
        "sharded dpo": Case({"shard": 2}, settings=DPO, model=TIED),
        "replicated dora": Case({}, "qwen3", settings={"method": Lora(dora=True)}),
        "experts stored apart": Case({"expert": 2}, "qwen3_moe", chunks=3),
        "experts, projector alone": Case({"expert": 2}, settings=PROJECTOR),
        "experts, first GEMM recomputed": Case({"expert": 2}, settings={"recompute": "mlp"}, chunks=4),
        "context dpo": Case({"context": 2}, settings=DPO | {"recompute": "products"}, chunks=2),
        "tensor dense tied": Case({"tensor": 2}, "qwen3_vl", {"label_smoothing": 0.1}, TIED, chunks=3),
        "tensor, odd vocabulary": Case(
            {"tensor": 2}, "llama", model={"vocab_size": 515, "pad_token_id": 300}
        ),
        "tensor lora": Case(
            {"tensor": 2}, "qwen3_vl", {"method": Lora(whole_modules=("embed_tokens", "lm_head"))}
        ),
        "tensor dft": Case({"tensor": 2}, "qwen3", {"objective": Sft(dft=True)}),
        "pipeline tied": Case({"pipeline": 2}, "qwen3_vl", model=TIED),
        "pipeline dpo": Case({"pipeline": 2}, settings=DPO),
        "pipeline, last layer alone": Case({"pipeline": 2}, "llama", {"method": LastLayers(1)}),
        "pipeline, projector alone": Case({"pipeline": 2}, settings=PROJECTOR),
        "sharded, reference of another shape": with_reference({"shard": 2}, **OTHER_SHAPE),
        "tensor, reference of another shape": with_reference({"tensor": 2}, **OTHER_SHAPE),
        "experts, reference of another shape": with_reference(
            {"expert": 2}, **OTHER_SHAPE | {"num_experts": 8}, num_experts_per_tok=3
        ),
        "experts, shallow dense reference": with_reference({"expert": 2}, "qwen3_vl", num_hidden_layers=2),
        "pipeline, dense reference": with_reference({"pipeline": 2}, "qwen3_vl", tied=True, **HEADS),
        "qwen3.5 sharded": Case({"shard": 2}, "qwen3_5_moe"),
        "qwen3.5 context, sharded dpo": Case({"context": 2, "shard": 2}, "qwen3_5", DPO),
        "qwen3.5 tensor dense": Case({"tensor": 2}, "qwen3_5_text", {"recompute": "products"}, chunks=2),
        "qwen3.5 tensor lora": Case({"tensor": 2}, "qwen3_5_moe_text", LORA),
        "uneven interleaved": Case({"pipeline": 2, "virtual": 2, "stage_layers": (1, None, 4)}, model=DEEP),
    },
    4: one_dimension(4)
    | {
        "hsdp": Case({"shard": 2}),
        "experts and shards": Case({"expert": 2, "shard": 4}),
        "experts and shards, recomputed": Case({"expert": 2, "shard": 4}, settings={"recompute": "layer"}),
        "experts and shards, lora": Case({"expert": 2, "shard": 4}, settings=LORA),
        "experts on two nodes": Case({"expert": 4, "node": 2}, settings={"recompute": "products"}),
        "experts on two nodes, all kept": Case({"expert": 4, "node": 2}),
        "pipeline and experts": Case({"pipeline": 2, "expert": 2}),
        "interleaved shards": Case({"pipeline": 2, "virtual": 2, "shard": 2}, model=TIED),
        "interleaved shards, reduced once": Case(
            {"pipeline": 2, "virtual": 2, "shard": 2}, keeps_model_gathered=True
        ),
        "context and experts": Case({"context": 2, "expert": 4, "shard": 4}),
        "context and tensor": Case({"context": 2, "tensor": 2}, settings=DPO | LORA, chunks=2),
        "qwen3.5 context and tensor": Case({"context": 2, "tensor": 2}, "qwen3_5_moe"),
        "qwen3.5 context and experts": Case(
            {"context": 4, "expert": 4}, "qwen3_5_moe", {"recompute": "layer"}
        ),
        "tensor and shards": Case({"tensor": 2, "shard": 2}, settings={"recompute": "layer"}),
    },
    8: one_dimension(8)
    | {
        "experts and shards": Case({"expert": 4, "shard": 8}),
        "experts on two nodes, hsdp": Case({"expert": 8, "shard": 4, "node": 4}),
        "pipeline and experts": Case({"pipeline": 2, "virtual": 2, "expert": 4, "shard": 4}),
        "pipeline and hsdp, one tied end copied": Case(
            {"pipeline": 2, "shard": 2}, "qwen3", {"method": Lora(whole_modules=("lm_head",))}, TIED
        ),
        "context and experts": Case({"context": 4, "expert": 8}),
        "tensor, pipeline and experts": Case(
            {"tensor": 2, "pipeline": 2, "virtual": 2, "expert": 4, "shard": 2}
        ),
        "qwen3.5 tensor, pipeline and experts": Case(
            {"tensor": 2, "pipeline": 2, "virtual": 2, "expert": 4, "shard": 2}, "qwen3_5_moe"
        ),
        "tensor, pipeline and experts, lora": Case({"tensor": 2, "pipeline": 2, "expert": 4}, settings=LORA),
    },
}


@pytest.mark.slow
@pytest.mark.parametrize(("size", "name"), [(size, name) for size, cases in CASES.items() for name in cases])
def test_a_layout_trains_as_one_process_does(size, name, pool, tmp_path):
    case = CASES[size][name]
    folder = case.save(tmp_path)
    assert_same_training(pool(size).run(as_a_rank, case, folder), alone(case, folder))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "family"),
    [
        ({"context": 2}, "qwen3_5_moe"),
        ({"tensor": 2}, "qwen3_vl_moe"),
        ({"expert": 2}, "qwen3_vl_moe"),
        ({"pipeline": 2}, "qwen3_vl_moe"),
    ],
    ids=str,
)
def test_a_layout_that_shares_prefixes_trains_as_whole_samples_do(layout, family, pool, tmp_path):
    forking = [*forking_chats(family, text=81), chat(3)]
    case = Case(layout, family, steps=[[forking, forking[3:4]]], evaluates=False)
    folder = case.save(tmp_path)
    batch = pack_for_training(samples_of(forking), read_model_config(folder))
    assert batch.rows < batch.tokens and batch.rows % 2  # Ranks that divide the rows must pad them.
    whole = alone(replace(case, settings={"share_prefixes": False}), folder)
    assert_same_training(pool(2).run(as_a_rank, case, folder), whole)
