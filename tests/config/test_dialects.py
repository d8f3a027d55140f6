"""Other trainers' arguments: what they translate to, what is refused, and what the user is told."""

import dataclasses
import pickle
import re
import shlex
from pathlib import Path

import pytest
from transformers import Seq2SeqTrainingArguments

from support.launch_commands import arguments_of
from tigon.config.dialects.llamafactory import LLAMA_FACTORY
from tigon.config.dialects.rules import Renamed
from tigon.config.dialects.translation import DIALECTS
from tigon.config.load import config_from, read_config
from tigon.config.schema import TrainConfig
from tigon.config.unused_settings import find_unused_settings
from tigon.errors import TigonError

SWIFT = "--model org/Model --dataset a.json"
QWEN = "--model_name_or_path m --dataset_use a.json --output_dir out"
SERIES = "--model_id m --data_path a.json --output_dir out"
SERIES_LORA = f"{SERIES} --lora_enable True --lora_namespan_exclude lm_head embed_tokens"
OWN = "--model_name_or_path m --dataset a.json --output_dir out"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(command):
    first, *rest = shlex.split(command) if isinstance(command, str) else command
    return read_config(Path(first), rest)[0]


def assert_has(config, expected):
    """`expected` is written as Tigon's own overrides."""
    keys = [word.partition("=")[0] for word in shlex.split(expected)]
    wanted = read(f"{OWN} {expected}")
    assert {key: getattr(config, key) for key in keys} == {key: getattr(wanted, key) for key in keys}


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (
            SWIFT,
            "finetuning_type=lora learning_rate=1e-4 lora_alpha=32 lora_dropout=0.05 global_batch_size=16 "
            "lr_scheduler_type=cosine weight_decay=0.1 adam_beta2=0.95 bf16=true cutoff_len=262144 "
            "overlong_samples=skip image_max_pixels=16777216 output_dir=output/Model eval_strategy=no",
        ),
        (f"{SWIFT} --train_type full --torch_dtype float32", "learning_rate=1e-5 bf16=false"),
        (f"{SWIFT} --max_length 9 --freeze_vit false", "cutoff_len=9 freeze_vision_tower=false"),
        (f"{SWIFT} --max_length 9 cutoff_len=7 freeze_vision_tower=0", "cutoff_len=7 freeze_vision_tower=0"),
        (f"{SWIFT} --freeze_aligner false", "lora_target=all,linear_fc1,linear_fc2"),
        (f"{SWIFT} --target_modules q_proj v_proj", "lora_target=q_proj,v_proj"),
        (f"{SWIFT} --per_device_train_batch_size 3", "global_batch_size=18 per_device_train_batch_size=8"),
        (
            f"{SWIFT} --split_dataset_ratio 0.1 --save_steps 7",
            "val_size=0.1 eval_strategy=steps eval_steps=7",
        ),
        (f"{SWIFT} --split_dataset_ratio 0.1 --val_dataset b c", "val_size=0 eval_dataset=b,c"),
        (f"{SWIFT} --split_dataset_ratio 0.1 --save_strategy no", "val_size=0"),
        (f"{SWIFT} --dataset 'o/n:sub#5' hf::o/m --use_hf true", "'dataset=hf::o/n:sub#5,hf::o/m'"),
        (f"""{SWIFT} --columns '{{"text": "query"}}'""", "'columns={prompt: text}'"),
        (rf"{SWIFT} --system '[a]\nb' --loss_scale last_round", "'default_system=[a]\nb' mask_history=true"),
        (f"{SWIFT} --no_dataset_shuffle", "row_order=llamafactory disable_shuffling=false"),
        (f"""{SWIFT} --model_kwargs '{{"fps_max_frames": 12}}'""", "video_maxlen=12 box_format=tokens"),
        (f"{SWIFT} --ENV '{{QWENVL_BBOX_FORMAT: new, ROOT_IMAGE_DIR: a}}'", "box_format=list media_dir=a"),
        (f"sft {SWIFT} --template qwen3_vl", "stage=sft template=null"),
        (f"{SWIFT} --enable_thinking false", "enable_thinking=null"),
        (f"{SWIFT} --split_dataset_ratio 0.1 eval_dataset=b", "val_size=0 eval_strategy=steps"),
        (f"pt {SWIFT}", "stage=pt packing=false"),
        (f"rlhf {SWIFT} --beta 0.3 --rpo_alpha 1", "stage=dpo pref_beta=0.3 pref_ftx=1"),
        (f"rlhf {SWIFT} --rlhf_type simpo", "pref_loss=simpo pref_beta=2 simpo_gamma=1 pref_ftx=1"),
        (
            f"rlhf {SWIFT} --rlhf_type grpo --external_plugins p.py --reward_funcs a b --num_generations 4 "
            "--per_device_train_batch_size 8 --epsilon_high 0.28 --scale_rewards none --log_completions true",
            "stage=grpo reward_function=p.py:a,p.py:b global_batch_size=2 kl_loss_coef=0.04 temperature=0.9 "
            "clip_ratio_high=0.28 clip_ratio_c=null scale_rewards=false loss_agg_mode=seq-mean-token-mean",
        ),
        (
            f"{SWIFT} --tensor_model_parallel_size 2 --min_lr 1e-6 --decoder_last_pipeline_num_layers 3",
            "finetuning_type=full learning_rate=1e-5 tensor_parallel_size=2 global_batch_size=16 "
            "lr_scheduler_type=cosine_with_min_lr 'lr_scheduler_kwargs={min_lr: 1e-6}' "
            "pipeline_layers=auto,3",
        ),
        (
            f"{QWEN} --tune_mm_mlp True --mm_projector_lr 1e-3",
            "finetuning_type=full freeze_language_model=true freeze_multi_modal_projector=false "
            "merger_lr=1e-3 cutoff_len=512 image_max_pixels=451584 video_maxlen=8 video_max_pixels=100352",
        ),
        (f"{QWEN} --lora_enable True --lora_dropout 0", "lora_rank=64 lora_alpha=128 lora_dropout=0.05"),
        (
            SERIES,
            "finetuning_type=full freeze_vision_tower=false image_max_pixels=12845056 cutoff_len=262144",
        ),
        (f"{SERIES_LORA} --bits 4", "lora_rank=64 lora_alpha=16 quantization_bit=4 additional_target=visual"),
        (f"{SERIES} --dpo_loss ipo --beta 0.2", "stage=dpo pref_loss=ipo pref_beta=0.2 learning_rate=1e-6"),
        (
            f"{SERIES} --num_generations 2 --learning_rate 1e-3 reward_function=format",
            "stage=grpo per_device_train_batch_size=4 top_k=50 max_new_tokens=256 learning_rate=1e-3 "
            "reward_function=format",
        ),
        (
            f"{OWN} --pipeline_model_parallel_size 4 --expert_model_parallel_size 2 --use_swanlab "
            "--mixed_precision bf16_mixed --recompute_granularity full --evaluation_strategy epoch",
            "pipeline_parallel_size=4 expert_parallel_size=2 bf16=true report_to=swanlab eval_strategy=epoch",
        ),
    ],
)
def test_arguments_translate_with_their_trainers_defaults(command, expected):
    assert_has(read(command), expected)


def test_swift_reads_its_variables_and_keeps_its_batch_on_any_number_of_ranks(monkeypatch):
    for name, value in {"IMAGE_MAX_TOKEN_NUM": "1024", "VIDEO_MAX_TOKEN_NUM": "128", "NNODES": "1"}.items():
        monkeypatch.setenv(name, value)
    command = f"{SWIFT} --per_device_train_batch_size 2 --gradient_accumulation_steps 3"
    assert_has(read(command), "image_max_pixels=1048576 video_max_pixels=137625 global_batch_size=6")
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_RANK", "0")
    assert read(command).global_batch_size == 24  # torchrun has started the ranks.
    monkeypatch.setenv("TIGON_LAUNCHED", "1")
    assert read(command).global_batch_size == 6
    monkeypatch.setenv("NPROC_PER_NODE", "4")
    assert read(command).global_batch_size == 24


def test_a_swift_file_and_python_values_are_read_alike():
    Path("sft.yaml").write_text("model: m\ndataset: [a, b]\nfreeze_vit: false\nENV: {MAX_PIXELS: '50176'}")
    given = {"model": "m", "dataset": ["a", "b"], "freeze_vit": False, "ENV": {"MAX_PIXELS": 50176}}
    assert read("sft.yaml").public_settings() == config_from(given, "The config")[0].public_settings()
    assert_has(read("rlhf sft.yaml --seed 1"), "image_max_pixels=50176 stage=dpo seed=1")


def test_qwens_dataset_names_are_looked_up_without_running_its_code():
    (registry := Path("qwenvl/data/__init__.py")).parent.mkdir(parents=True)
    registry.write_text(
        'raise SystemExit\nA = {"annotation_path": f"a.json", "data_path": "pictures"}\n'
        'data_dict = {"a": A, "b": {"annotation_path": "b.json", "data_path": "others"}}'
    )
    assert_has(read(f"{QWEN} --dataset_use a%50,c.json"), "dataset=a.json%50,c.json media_dir=pictures")
    with pytest.raises(TigonError, match="in 2 folders"):
        read(f"{QWEN} --dataset_use a,b")


def test_the_translation_is_told_and_its_defaults_are_not_called_unused():
    config = read(f"{SWIFT} --max_length 9 --tuner_type full --vit_lr 1e-6 --hub_token sk-1")
    *lines, defaults = pickle.loads(pickle.dumps(config)).translation.lines  # Ranks exchange the config.
    assert "max_length: 9 -> cutoff_len: 9, overlong_samples: skip" in lines
    assert defaults.startswith("its defaults -> ") and "weight_decay: 0.1" in defaults
    assert "sk-1" not in str([*lines, defaults, repr(config)])
    unused = find_unused_settings(config, multimodal=True, has_experts=False, on_gpu=True)
    assert unused.keys() == {"vision_lr", "hub_token"}
    assert read(OWN).translation is None


@pytest.mark.parametrize("name", ["swift", "megatron", "qwen", "series_lora"])
def test_the_translated_settings_mean_the_same_as_tigons_own(name):
    config = read(arguments_of(name))
    again, _ = config_from(config.model_dump(mode="json", exclude_unset=True), "The saved config")
    assert again.public_settings() == config.public_settings()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{SWIFT} --tuner_type adalora", "tuner_type: adalora is not supported. Use 'lora' or 'full'."),
        (f"{SWIFT} --torch_dtype float16", "torch_dtype: float16 is not supported"),
        (f"{SWIFT} --max_length long", "max_length: long: must be a valid integer"),
        (f"{SWIFT} --vit_lr -1", "It comes from vit_lr."),
        (
            f"{SWIFT} --eval_use_evalscope true --eval_dataset gsm8k",
            "EvalScope is not supported yet. Give held-out data as val_dataset",
        ),
        (f"{SWIFT} --dataset org/name#5", "reading from ModelScope is not supported yet"),
        (f"{SWIFT} --push_to_hub true", "uploading to ModelScope is not supported yet"),
        (f"{SWIFT} --report_to swanlab --swanlab_mode local", "SWANLAB_MODE"),
        (f"{SWIFT} --packing true", "Set max_length"),
        (f"{SWIFT} --loss_scale hermes", "loss_scale: hermes is not supported"),
        (f"rlhf {SWIFT} --rlhf_type kto", "rlhf_type: kto is not supported"),
        (f"rlhf {SWIFT} --rlhf_type grpo --reward_funcs accuracy", "built-in reward accuracy"),
        (f"{QWEN} --data_packing True", "packed beforehand"),
        (f"{SERIES} --lora_enable True", "an adapter on the embedding"),
        (f"{SERIES} --num_labels 2", "classification is not supported yet"),
        (
            "--model m --dataset a --finetuning_type full",
            "Write model_name_or_path, or set dialect: ms-swift",
        ),
        ("--model m --train_dataset a", "v1 config format"),
        (f"{OWN} dialect=other", "Use one of llama-factory, ms-swift"),
        (f"{OWN} --vit_lr 1e-6", "vit_lr is an argument of ms-swift, but these settings are read as"),
        (f"{OWN} --max_length 9", "Set cutoff_len to limit samples"),
    ],
)
def test_what_cannot_be_translated_is_refused_by_name(command, message):
    with pytest.raises(TigonError, match=re.escape(message)):
        read(command)


@pytest.mark.parametrize(
    ("key", "suggestion"),
    [
        *{"lerning_rate": "learning_rate", "warmup_step": "warmup_steps", "cutofflen": "cutoff_len"}.items(),
        *dict.fromkeys(
            ("min_new_tokens", "adam_beta3", "freeze_vit", "max_epochs", "lora_r", "top_a")
        ).items(),
        *dict.fromkeys(("image_max_tokens", "eval_max_samples", "disable_thinking", "min_steps")).items(),
    ],
)
def test_only_a_misspelling_gets_a_suggestion(key, suggestion):
    with pytest.raises(TigonError) as refusal:
        read(f"{OWN} {key}=1")
    assert re.findall(r"Did you mean (\w+)", str(refusal.value)) == [suggestion] * bool(suggestion)
    assert "Remove" not in str(refusal.value)


@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.name)
def test_each_argument_has_one_meaning_and_none_of_trainers_is_missing(dialect):
    own = TrainConfig.model_fields.keys()
    targets = {rule.key for rule in dialect.rules.values() if isinstance(rule, Renamed)}
    assert targets | dialect.defaults.keys() <= own
    assert own & dialect.rules.keys() <= (set() if dialect is LLAMA_FACTORY else {"template"})
    trainers = {field.name for field in dataclasses.fields(Seq2SeqTrainingArguments) if field.init}
    assert not trainers - own - dialect.arguments
