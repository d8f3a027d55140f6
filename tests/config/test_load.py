import re
from pathlib import Path

import pytest

from tigon.config.load import read_config
from tigon.config.unused_settings import find_unused_settings
from tigon.errors import TigonError

REPOSITORY = Path(__file__).parents[2]
MINIMAL = "model_name_or_path: model\nfinetuning_type: full\ndataset: chats\noutput_dir: out\n"


@pytest.fixture
def read(tmp_path):
    def build(*overrides, text=MINIMAL, **file_options):
        (tmp_path / "run.yaml").write_text(text, **file_options)
        return read_config(tmp_path / "run.yaml", overrides)

    return build


def test_values_are_read_by_their_keys_type_not_by_yamls_guess(read):
    text = (
        MINIMAL.replace("out\n", "2025-01-31\n")
        + "learning_rate: 1e-4\nseed: 010\nmax_samples: 1e3\nbf16: yes"
    )
    config, _ = read(text=text, encoding="utf-8-sig", newline="\r\n")
    assert (config.learning_rate, config.seed, config.max_samples, config.bf16) == (1e-4, 10, 1000, True)
    assert config.output_dir == Path("2025-01-31")


@pytest.mark.parametrize("names", ["a,b", "a, b,", "[a, b]"])
def test_a_list_is_written_with_commas_or_as_yaml(read, names):
    assert read(f"dataset={names}")[0].dataset == ("a", "b")


def test_quoted_text_is_never_null(read):
    assert read(text=MINIMAL + 'default_system: ""')[0].default_system == ""
    assert read('default_system=""')[0].default_system == read("--default_system", "")[0].default_system == ""
    assert read(text=MINIMAL + "default_system:")[0].default_system is None


@pytest.mark.parametrize("unset", ["None", "none", "false"])
def test_a_name_that_is_spelled_as_unset_names_no_folder(read, unset):
    assert read(f"tokenized_path={unset}")[0].tokenized_path is None
    assert read(text=MINIMAL + f"tokenized_path: {unset}")[0].tokenized_path is None
    assert read(text=MINIMAL + f"tokenized_path: '{unset}'")[0].tokenized_path == Path(unset)


def test_keys_that_only_save_memory_or_are_off_are_accepted(read):
    off = "use_galore=false galore_rank=8 shift_attn=no early_stopping_steps=null use_something_new=false"
    _, no_effect = read("use_unsloth_gc=true", "eval_accumulation_steps=1", *off.split())
    assert list(no_effect) == ["use_unsloth_gc", "eval_accumulation_steps", "galore_rank"]


@pytest.mark.parametrize(
    ("overrides", "evaluates"),
    [("seed=1", False), ("eval_dataset=a", True), ("val_size=2", True), ("val_size=2 do_eval=false", False)],
)
def test_data_that_is_held_out_is_evaluated(read, overrides, evaluates):
    assert read(*overrides.split())[0].evaluates == evaluates


def test_secrets_are_neither_kept_nor_shown(read):
    grpo = ("stage=grpo", "reward_function=exact_match")
    given = "reward_kwargs={judge: {auth: [sk-1]}, api_key: 1234, max_tokens: 9}"
    public = read(*grpo, given, "run_name=https://me:sk-1@host/a")[0].public_settings()
    assert public["reward_kwargs"] == {
        "judge": {"auth": ["<hidden>"]},
        "api_key": "<hidden>",
        "max_tokens": 9,
    }
    assert public["run_name"] == "https://<hidden>@host/a"
    for mistake in ("reward_kwargs=sk-1", "reward_kwargs={a: sk-1", "hf_hub_token=sk-1"):
        with pytest.raises(TigonError) as refusal:
            read(*grpo, mistake)
        assert "sk-1" not in str(refusal.value)
    with pytest.raises(TigonError, match="Give its values again"):
        read(*grpo, "reward_kwargs={api_key: <hidden>}")


def test_tokens_and_prompts_keep_their_brackets(read):
    config, _ = read("--add_tokens", "[SEG],[X]", 'add_special_tokens=["a,b"]', "default_system={a}: [b]")
    assert (config.add_tokens, config.add_special_tokens) == (("[SEG]", "[X]"), ("a,b",))
    assert config.default_system == "{a}: [b]"


def test_overrides_win(read):
    overrides = (
        "seed=2",
        "seed=3",
        "vision_lr=null",
        "lr_scheduler_kwargs={min_lr: 1e-6}",
        "output_dir=a=b #c",
    )
    config, _ = read(*overrides, text=MINIMAL + "seed: 1\nvision_lr: 0.1")
    assert (config.seed, config.vision_lr, config.lr_scheduler_kwargs) == (3, None, {"min_lr": 1e-6})
    assert config.output_dir == Path("a=b #c")


@pytest.mark.parametrize(
    ("overrides", "precision"),
    [
        ((), "fp32"),
        (("bf16=true",), "bf16"),
        (("precision=bf16",), "bf16"),
        (("bf16=true", "pure_bf16=true"), "pure_bf16"),
    ],
)
def test_precision_follows_its_switches(read, overrides, precision):
    assert read(*overrides)[0].step_precision == precision


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("learning_rte=1", "unknown key 'learning_rte'. Did you mean learning_rate?"),
        ("learning_rate=fast", "learning_rate: fast: must be a valid number"),
        ("learning_rate=nan", "learning_rate: nan: must be a finite number"),
        ("learning_rate=", "learning_rate has no value"),
        ("cutoff_len=0", "cutoff_len: 0: must be greater than 0"),
        ("cutoff_len=true", "cutoff_len: true: must be a valid integer"),
        ("logging_steps=2.5", "must be a whole number"),
        ("num_train_epochs=1e300", "num_train_epochs: 1e300: must be less than"),
        ("image_min_pixels=1e12 image_max_pixels=1e12", "image_min_pixels: 1e12: must be less than"),
        ("stage=ppo", "stage: ppo is not supported. Use 'sft', 'pt', 'dpo' or 'grpo'"),
        ("streaming=true", "Set max_steps"),
        ("val_size=1 eval_dataset=more", "Remove one of them"),
        ("interleave_probs=0.5,0.2,0.3", "has 3 values for"),
        ("adapter_name_or_path=a finetuning_type=full", "needs finetuning_type: lora"),
        ("use_galore=true", "use_galore: true: the GaLore optimizer is not supported yet"),
        ("freeze_vit=false", "freeze_vit is an argument of ms-swift"),
        ("enable_thinkin=false", "Did you mean enable_thinking?"),
        ("finetuning_type=oft", "finetuning_type: oft is not supported. Use 'lora', 'full' or 'freeze'"),
        ("finetuning_type=freeze freeze_trainable_layers=0", "freeze_trainable_layers is 0"),
        ("lora_dropout=1", "lora_dropout: 1: must be less than 1"),
        ("recompute=true", "Use 'auto', 'none', 'mlp', 'products' or 'layer'"),
        ("tensor_parallel_size=0", "auto, or a whole number from 1"),
        ("precision=fp32 bf16=true", "contradicts bf16"),
        ("image_max_pixels=10", "is above image_max_pixels (10)"),
        ("fp16=true", "fp16: true: fp16 training is not supported yet. Remove the key and set bf16"),
        ("optim=sgd", "other than AdamW"),
        ("seed 1", "Write it as key=value or --key value"),
    ],
)
def test_a_bad_setting_is_named_with_the_fix(read, overrides, message):
    with pytest.raises(TigonError, match=re.escape(message)):
        read(*overrides.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "one `key: value` setting"),
        (MINIMAL + "dataset: more", "line 5: dataset is set twice"),
        (MINIMAL + "seed: 1: 2", "line 5: not valid YAML"),
        ("seed:\xa01\n" + MINIMAL, r"not valid YAML .*'seed:\\xa01"),
        (MINIMAL + "seed: &loop [*loop]", "nested this deeply"),
    ],
)
def test_a_bad_file_is_named_with_the_line(read, text, message):
    with pytest.raises(TigonError, match=f"run.yaml.*{message}"):
        read(text=text)


def test_flags_are_overrides(read):
    config, _ = read(
        "--cutoff-len", "9", "--bf16", "seed=3", "--max_steps", "-1", "--lora_rank=4", "--packing"
    )
    assert (config.cutoff_len, config.bf16, config.seed, config.lora_rank, config.packing) == (
        9,
        True,
        3,
        4,
        True,
    )


def test_every_mistake_is_reported_at_once(read):
    with pytest.raises(TigonError, match=r"(?s)'sed'.*fp16.*cutoff_len"):
        read("sed=1", "fp16=true", "cutoff_len=-1")


def test_harmless_keys_are_accepted_and_reported(read):
    _, no_effect = read("ddp_timeout=9", "packing=false", "eval_strategy=no", "expert_parallel_size=auto")
    assert no_effect == {"ddp_timeout": "a run that is stuck ends after stall_timeout"}


def test_settings_that_this_run_cannot_use_are_reported(read):
    config, _ = read(
        "vision_lr=1e-6", "moe_aux_loss_coef=0.1", "gradient_checkpointing=true", "recompute=none"
    )
    assert find_unused_settings(config, multimodal=True, has_experts=True, on_gpu=True) == {
        "vision_lr": "freeze_vision_tower is true",
        "gradient_checkpointing": "recompute is none",
    }
    unused = find_unused_settings(config, multimodal=False, has_experts=False, on_gpu=True)
    assert (unused["vision_lr"], unused["moe_aux_loss_coef"]) == (
        "the model reads only text",
        "the model has no experts",
    )


def test_llamafactory_configs_are_read_as_they_are(shared):
    config, no_effect = read_config(shared / "data/llamafactory/examples/train_full/qwen3vl_full_sft.yaml")
    assert config.dataset == ("mllm_demo", "identity", "alpaca_en_demo")
    assert {"deepspeed", "trust_remote_code"} <= no_effect.keys()
    assert read_config(shared / "data/users/vl-8b-zero3.yaml")[0].vision_lr == 2e-6
    assert read_config(shared / "data/users/moe-30b-zero3.yaml", ["packing=false"])[0].gradient_checkpointing


@pytest.mark.parametrize(
    "example", sorted((REPOSITORY / "examples").glob("*.yaml")), ids=lambda path: path.name
)
def test_the_examples_are_valid_and_set_no_unused_key(example):
    config, no_effect = read_config(example)
    assert not no_effect
    assert not find_unused_settings(config, multimodal=True, has_experts=True, on_gpu=True)
