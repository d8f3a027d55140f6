"""verl's own workers score, update and save to the same values with `use_liger` on Tigon as with it off."""

import json
import re
import shutil
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForTokenClassification

from support.bounds import assert_tensors_as_accurate, assert_tensors_match
from support.families import MULTIMODAL, build, make_config
from support.hosts.environments import ROOT, environment
from support.hosts.hosted import assert_patched

# A job runs many cases, since starting verl takes longer than any of them.
pytestmark = pytest.mark.timeout(1500)

SCRIPTS = ROOT / "tests/hosts/scripts"
ON_CPU = {"VERL_USE_EXTERNAL_MODULES": "verl_cpu", "VERL_PLATFORM": "cpu", "VERL_ENGINE_DEVICE": "cuda"}
NO_PLUGINS = {"VERL_USE_EXTERNAL_PLUGINS": "none"}
AFTER_UPDATES = 1e-4  # assert_same_curve has the same tolerance.

COMMON = (
    "+model.override_config.attn_implementation=sdpa",
    "actor.ppo_micro_batch_size_per_gpu=1",
    "ref.log_prob_micro_batch_size_per_gpu=2",
    "rollout.log_prob_micro_batch_size_per_gpu=2",
    "rollout.temperature=0.7",
)
FSDP = (
    "actor.strategy=fsdp2",
    "actor.use_kl_loss=true",
    "actor.entropy_coeff=0.01",
    "actor.optim.lr=1e-3",
    "+actor.fsdp_config.mixed_precision.param_dtype=fp32",
    "+ref.fsdp_config.mixed_precision.param_dtype=fp32",
    "actor.fsdp_config.use_torch_compile=false",
    "ref.fsdp_config.use_torch_compile=false",
    # Otherwise the reference's weights are pinned, which takes a GPU.
    "ref.fsdp_config.forward_only=false",
    "+ref.optim._target_=verl.workers.config.FSDPOptimizerConfig",
)
LIGER, FUSED = "model.use_liger=true", "model.use_fused_kernels=true"
FSDP1, PADDED, LORA = "actor.strategy=fsdp", "model.use_remove_padding=false", "model.lora_rank=4"
ULYSSES = "actor.ulysses_sequence_parallel_size=2"
BF16 = tuple(f"{role}.fsdp_config.mixed_precision.param_dtype=bf16" for role in ("actor", "ref"))
MEGATRON = (
    "actor.megatron.tensor_model_parallel_size=4",
    "actor.megatron.pipeline_model_parallel_size=2",
    "actor.megatron.expert_model_parallel_size=8",
    "actor.megatron.optimizer_offload=true",
    "actor.use_dynamic_bsz=true",
    "actor.ppo_max_token_len_per_gpu=100",
    "rollout.log_prob_use_dynamic_bsz=true",
)
# The model has two heads, so Ulysses can use at most two ranks.
INSTEAD_OF_MEGATRON = (
    LIGER,
    "model.use_remove_padding=true",
    FUSED,
    "actor.strategy=fsdp2",
    "ref.strategy=fsdp2",
    "actor.fsdp_config.fsdp_size=-1",
    ULYSSES,
    "actor.fsdp_config.param_offload=false",
    "actor.fsdp_config.optimizer_offload=true",
    "actor.ppo_max_token_len_per_gpu=50",
)

# Name: the model, and what differs from COMMON and FSDP. None is fused, because under FSDP2 verl's own fused
# pass leaves an untied head's gradient unreduced between ranks.
STOCK = {
    "moe": ("moe",),
    "lora": ("moe", LORA),
    "llama": ("llama",),
    "qwen3": ("qwen3",),
    "qwen3_5": ("qwen3_5", PADDED),
    "dense": ("qwen3_vl",),
    "bf16": ("qwen3_vl", *BF16),
}
# Name: the stock case that it must equal, and what it adds.
ON_TIGON = {
    "logits": ("moe",),
    "fused": ("moe", FUSED),
    "padded-logits": ("moe", PADDED, "model.enable_gradient_checkpointing=false"),
    "padded-fused": ("moe", PADDED, FUSED),
    "fsdp1": ("moe", FSDP1, FUSED),
    "lora": ("lora", FUSED),
    "lora-fsdp1": ("lora", FSDP1),
    "ulysses": ("moe", ULYSSES, FUSED),
    "ulysses-logits-fsdp1": ("moe", ULYSSES, FSDP1),
    "ulysses-lora": ("lora", ULYSSES, FUSED),
    "ulysses-tied-text": (
        "llama",
        ULYSSES,
        FUSED,
        "actor.pad_to_length=true",
        "actor.fsdp_config.pad_to_length_bucket=7",
    ),
    "hybrid": ("qwen3_5", "model.use_remove_padding=true", FUSED),
    "ulysses-hybrid": ("qwen3_5", "model.use_remove_padding=true", ULYSSES),
    "instead-of-megatron": ("moe", *MEGATRON[-3:], *INSTEAD_OF_MEGATRON),
}


@pytest.fixture(scope="module")
def models(inputs, tmp_path_factory):
    """Returns the models' folders by name, all with the tokenizer of `inputs`."""
    folder, moe = tmp_path_factory.mktemp("models"), inputs / "model"
    made = {name: build(name, tied=name == "llama") for name in ("llama", "qwen3", "qwen3_vl", "qwen3_5")}
    made["one-key"] = build("qwen3_5", linear_num_key_heads=1)
    made["scorer"] = AutoModelForTokenClassification.from_config(make_config("qwen3"))
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    made["mistral"] = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("mistral", vocab_size=512, num_hidden_layers=1, **sizes)
    )
    markers = {
        key: value for key, value in vars(AutoConfig.from_pretrained(moe)).items() if "_token_id" in key
    }
    for name, model in made.items():
        is_multimodal = model.config.model_type in MULTIMODAL
        unwanted = ("config.json", "*.safetensors", *(() if is_multimodal else ("*processor*",)))
        shutil.copytree(moe, folder / name, ignore=shutil.ignore_patterns(*unwanted))
        model.config.update(markers if is_multimodal else {})
        model.save_pretrained(folder / name)
    return {name: folder / name for name in made} | {"moe": moe}


@pytest.fixture(scope="module")
def case(models):
    def case(model, *overrides, action="train", base=FSDP, outer=()):
        named = (f"model.path={models[model]}", *COMMON, *base, *overrides)
        return action, [*outer, *(re.sub(r"^\+?", r"\g<0>actor_rollout_ref.", each) for each in named)]

    return case


@pytest.fixture(scope="module")
def run(inputs, tmp_path_factory):
    def run(cases, *, ranks, settings=None, **options):
        folder, rows = tmp_path_factory.mktemp("job"), json.loads((inputs / "rows.json").read_text())
        # In a last mini-batch of text alone, verl's blank image keeps the tower's weights moving.
        texts = [row for row in rows if not row["images"]]
        (folder / "rows.json").write_text(json.dumps(rows + (texts * 2)[:4]))
        (folder / "cases.json").write_text(json.dumps(cases))
        output = environment("verl").run(
            *("torchrun", f"--nproc-per-node={ranks}", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"),
            *("--local-addr=127.0.0.1", SCRIPTS / "verl_ranks.py", "cases.json", "rows.json"),
            cwd=folder,
            settings=ON_CPU | (settings or {}),
            seconds=900,
            **options,
        )
        return SimpleNamespace(output=output, cases={n: torch.load(folder / f"{n}.pt") for n in cases})

    return run


@pytest.fixture(scope="module")
def stock(run, case):
    return run({name: case(*given) for name, given in STOCK.items()}, ranks=2, settings=NO_PLUGINS).cases


@pytest.fixture(scope="module")
def plugged_in(run, case):
    """Two ranks with the entry point alone, and no Liger."""
    megatron = {"action": "fail", "base": MEGATRON, "outer": ["model_engine=megatron"]}
    cases = {"megatron-off": case("moe", **megatron), "off": case("moe")}
    cases |= {name: case(*STOCK[like], LIGER, *added) for name, (like, *added) in ON_TIGON.items()}
    cases["bf16"] = case(*STOCK["bf16"], LIGER, FUSED)
    cases["bf16-fsdp1"] = case(*STOCK["bf16"], LIGER, FUSED, FSDP1)
    cases["by-size"] = case(
        "moe", LIGER, FSDP1, "actor.fsdp_config.wrap_policy.min_num_params=9000", action="fail"
    )
    by_class = "+actor.fsdp_config.wrap_policy.transformer_layer_cls_to_wrap=[Qwen3MLP]"
    cases["by-class"] = case("qwen3", LIGER, by_class, action="fail")
    cases["unsplittable"] = case("one-key", LIGER, ULYSSES, action="fail")
    cases |= {name: case("moe", LIGER, **megatron) for name in ("megatron", "megatron-again")}
    return run(cases, ranks=2)


@pytest.fixture(scope="module")
def alone(run, case, models):
    """One rank, with models that Tigon does not take before one that it does."""

    @cache
    def alone(way, liger):
        critic = [
            f"critic.model.path={models['qwen3']}",
            "critic.model.use_liger=true",
            "critic.ppo_micro_batch_size_per_gpu=1",
        ]
        cases = {
            "megatron": case("moe", action="fail", base=MEGATRON, outer=["model_engine=megatron"]),
            "moe": case("moe", LIGER, FUSED),
            "critic": case("qwen3", action="make_critic", outer=critic),
            "mistral": case("mistral", LIGER, action="build"),
            "scorer": case("scorer", LIGER, action="build"),
            "qwen3": case("qwen3", LIGER, FUSED),
        }
        is_run = way == "tigon run"
        return run(cases, ranks=1, tigon=is_run, liger=liger, settings=NO_PLUGINS if is_run else None)

    return alone


def assert_same(ours, theirs):
    assert ours["kernels"] == ["tigon"] and theirs["kernels"] == []
    first = ("log_probs", "entropy", "reference after")
    assert_tensors_match(*({name: each["metrics"][name] for name in first} for each in (ours, theirs)))
    assert_tensors_match(ours["metrics"], theirs["metrics"], AFTER_UPDATES)
    assert_tensors_match(ours["saved"], theirs["saved"], AFTER_UPDATES)


def test_the_update_is_large_enough_to_tell(stock):
    for metrics in (each["metrics"] for each in stock.values()):
        assert (metrics["log_probs after"] - metrics["log_probs"]).norm() > 1e-3 * metrics["log_probs"].norm()


@pytest.mark.parametrize("name", ON_TIGON)
def test_two_ranks_reach_the_stock_values(plugged_in, stock, name):
    assert_same(plugged_in.cases[name], stock[ON_TIGON[name][0]])


@pytest.mark.parametrize("name", ["bf16", "bf16-fsdp1"])
def test_mixed_precision_is_as_accurate_as_stock(plugged_in, stock, name):
    results = (plugged_in.cases[name], stock["bf16"], stock["dense"])
    assert results[0]["kernels"] == ["tigon"]
    by_token = ("log_probs", "entropy", "log_probs after")
    assert_tensors_as_accurate(*({key: each["metrics"][key] for key in by_token} for each in results))


def test_with_the_switch_off_nothing_changes_or_loads(plugged_in, stock):
    off = plugged_in.cases["off"]
    assert off["kernels"] == [] and "tigon.hosts.verl.plugin" in off["imported"]
    assert all(name.startswith(("tigon.hosts", "tigon.errors")) for name in off["imported"])
    assert_tensors_match(off["saved"], stock["moe"]["saved"], bound=0)


def test_the_report_tells_what_is_fused(plugged_in):
    assert_patched(plugged_in.output)
    for line in ("replaced Ulysses", "replaced LoRA", "skipped LoRA: strategy=fsdp shards"):
        assert line in plugged_in.output


@pytest.mark.parametrize("name", ["by-size", "by-class"])
def test_sharding_within_a_layer_is_refused(plugged_in, name):
    assert plugged_in.cases[name]["error"].startswith("TigonError: fsdp_config.wrap_policy shards model.")


def test_heads_that_ulysses_cannot_divide_are_refused(plugged_in):
    assert plugged_in.cases["unsplittable"]["error"].startswith(
        "TigonError: ulysses_sequence_parallel_size is 2"
    )


def test_ulysses_beside_data_parallelism(run, case, stock):
    assert_same(run({"both": case("moe", LIGER, FUSED, ULYSSES)}, ranks=4).cases["both"], stock["moe"])


def test_megatron_is_told_once_what_to_use_instead(plugged_in):
    assert plugged_in.cases["megatron"]["error"] == plugged_in.cases["megatron-off"]["error"]
    _, advice = plugged_in.output.split("Tigon does not apply under verl's megatron engine")
    assert tuple(re.findall(r"^  actor_rollout_ref\.(\S+)", advice, re.MULTILINE)) == INSTEAD_OF_MEGATRON
    assert "tensor (4) and context (1)" in advice and "pipeline (2) and expert (8)" in advice


@pytest.mark.parametrize(("way", "liger"), [("entry point", True), ("tigon run", True), ("tigon run", False)])
class TestWays:
    def test_one_rank_reaches_the_stock_values(self, alone, stock, way, liger):
        job = alone(way, liger)
        assert_patched(job.output)
        assert_same(job.cases["moe"], stock["moe"])

    def test_other_models_keep_liger_and_are_told(self, alone, way, liger):
        job = alone(way, liger)
        assert job.cases["critic"]["engine"] == "FSDPEngineWithValueHead"
        for name in ("mistral", "scorer"):
            assert job.cases[name]["kernels"] == (["liger_kernel"] if liger else [])
        keeper = "Liger" if liger else "transformers"
        for reason in ("It is a critic", "not support mistral", "It is a Qwen3ForTokenClassification"):
            assert re.search(f"Tigon leaves this model to {keeper}.*{reason}", job.output)

    def test_liger_on_another_model_of_the_family_leaves_the_actor_to_tigon(self, alone, stock, way, liger):
        assert_same(alone(way, liger).cases["qwen3"], stock["qwen3"])

    def test_megatron_without_the_switch_is_told_only_under_tigon_run(self, alone, way, liger):
        assert ("Tigon does not apply" in alone(way, liger).output) == (way == "tigon run")
