"""The settings of `tigon generate`: the user's own, which override those that the model was trained with."""

from collections.abc import Sequence
from pathlib import Path

from tigon.checkpoint.adapter_stack import adapter_names
from tigon.checkpoint.prompt_settings import PROMPT_KEYS
from tigon.checkpoint.provenance import find_base
from tigon.checkpoint.saved_names import run_settings
from tigon.config.keys.objective import RewardKeys
from tigon.config.load import checked_config, read_overrides, read_settings
from tigon.config.schema import TrainConfig
from tigon.errors import TigonError
from tigon.rewards.builtin import BUILT_IN
from tigon.runtime.files import expand_home

# These come from the config of the run. StartingPoint finds the prompt settings in the model itself.
_INHERITED_KEYS = "cutoff_len max_new_tokens quantization_bit mask_history reward_function reward_weights"
_COMMAND_KEYS = """
    model_name_or_path adapter_name_or_path dataset dataset_dir media_dir max_samples max_bad_share
    allow_urls preprocessing_num_workers dataloader_num_workers rollout_batch_size use_cpu bf16 precision
    cuda_graphs seed allow_other_base columns ignore_columns
"""
_REWARD_KEYS = "reward_function reward_weights reward_kwargs reward_timeout reward_workers"
_SAMPLING_KEYS = "num_generations do_sample temperature top_p top_k repetition_penalty"
GENERATE_KEYS = frozenset(
    [*PROMPT_KEYS, *" ".join([_INHERITED_KEYS, _COMMAND_KEYS, _REWARD_KEYS, _SAMPLING_KEYS]).split()]
)


def read_generate_config(model: str, overrides: Sequence[str], *, has_prompt: bool) -> TrainConfig:
    """Returns the config for `model`, which names a model, an adapter or a config file.

    Training keys are ignored in a file, and refused on the command line.
    """
    if model.startswith("--"):
        raise TigonError("Name the model first: tigon generate MODEL --prompt TEXT.")
    given, path = read_overrides(overrides), expand_home(model)
    for key in given.keys() & TrainConfig.model_fields.keys() - GENERATE_KEYS:
        raise TigonError(f"{key} has no meaning for tigon generate. Remove it.")
    if has_prompt and "dataset" in given:
        raise TigonError("Give either --prompt or dataset, not both. --chat takes no dataset either.")
    for key in _only(given, _REWARD_KEYS) if has_prompt else ():
        raise TigonError(f"{key} is for a dataset, and --prompt is not scored. Remove it.")
    if path.is_file():
        written = read_settings(path)
        is_for_training = "output_dir" in written
        ignored = TrainConfig.model_fields.keys() - GENERATE_KEYS | {"infer_backend"}
        ignored |= set(_SAMPLING_KEYS.split() if is_for_training else ())
        inherited = {key: value for key, value in written.items() if key not in ignored}
        if is_for_training and not given.keys() & {"model_name_or_path", "adapter_name_or_path"}:
            inherited |= trained_model_keys(expand_home(str(written["output_dir"])), path)
    else:
        folder = expand_home((adapter_names(model) or [model])[-1])
        inherited = _only(trusted_settings(folder), _INHERITED_KEYS) | model_keys(model, folder)
    if "reward_function" in given:
        inherited = {
            key: value for key, value in inherited.items() if key not in ("reward_weights", "reward_kwargs")
        }
    settings = inherited | given
    if not has_prompt and not settings.get("dataset"):
        raise TigonError("Give a question as --prompt, or rows to score as dataset=FILE, or add --chat.")
    config = checked_config(
        settings | {"output_dir": "."} | ({"dataset": "--prompt"} if has_prompt else {}), model
    )
    samples = config.do_sample or ("temperature" in settings and "do_sample" not in settings)
    count = config.num_generations if "num_generations" in settings else 1
    truncates = (given if "do_sample" in settings else settings).keys() & {"top_p", "top_k"}
    if not samples and (count > 1 or truncates):
        raise TigonError(
            "num_generations, top_p and top_k need sampling. Set temperature, or do_sample=true."
        )
    return config.model_copy(update={"do_sample": samples, "num_generations": count})


def _only(settings: dict[str, object], keys: str) -> dict[str, object]:
    return {key: value for key, value in settings.items() if key in keys.split()}


def trained_model_keys(folder: Path, config: Path) -> dict[str, object]:
    """Returns the settings that name the model which the training config `config` has saved in `folder`."""
    if not any((folder / name).is_file() for name in ("config.json", "adapter_config.json")):
        raise TigonError(
            f"{config} trains into {folder}, which holds no model yet. Or give model_name_or_path."
        )
    return model_keys(str(folder), folder)


def model_keys(name: str, folder: Path) -> dict[str, object]:
    """Returns the settings that name the model, or the adapter and its base model, in `folder`."""
    if not (folder / "adapter_config.json").is_file():
        return {"model_name_or_path": name, "adapter_name_or_path": None}
    return {"model_name_or_path": find_base(folder), "adapter_name_or_path": name}


def trusted_settings(folder: Path) -> dict[str, object]:
    """Returns a model's saved settings. It may come from anyone, so they run no code and fetch no media."""
    saved = run_settings(folder)
    rewards = saved.get("reward_function")
    are_built_in = isinstance(rewards, list) and all(str(name) in BUILT_IN for name in rewards)
    dropped = {"allow_urls", *(() if are_built_in else RewardKeys.model_fields)}
    return {key: value for key, value in saved.items() if key not in dropped}
