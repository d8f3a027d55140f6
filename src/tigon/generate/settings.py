"""The settings of `tigon generate`: the user's, over those with which the model was trained."""

from collections.abc import Sequence
from pathlib import Path

from tigon.checkpoint.adapter_stack import adapter_names
from tigon.checkpoint.prompt_settings import PROMPT_KEYS, run_settings
from tigon.checkpoint.provenance import find_base
from tigon.config.load import checked_config, read_overrides, read_settings
from tigon.config.schema import TrainConfig
from tigon.errors import TigonError
from tigon.rewards.builtin import BUILT_IN
from tigon.runtime.files import expand_home

# These come from the config of the run. StartingPoint finds the prompt settings in the model itself.
_INHERITED = "cutoff_len max_new_tokens quantization_bit mask_history"
_OWN = """
    model_name_or_path adapter_name_or_path dataset dataset_dir media_dir max_samples max_bad_share
    allow_urls preprocessing_num_workers dataloader_num_workers rollout_batch_size use_cpu bf16 precision
    cuda_graphs seed allow_other_base columns ignore_columns
"""
_REWARDS = "reward_function reward_weights reward_kwargs reward_timeout reward_workers"
_SAMPLING = "num_generations do_sample temperature top_p top_k"
GENERATE_KEYS = frozenset([*PROMPT_KEYS, *f"{_INHERITED} {_OWN} {_REWARDS} {_SAMPLING}".split()])


def read_generate_config(model: str, overrides: Sequence[str], *, has_prompt: bool) -> TrainConfig:
    """A file's keys for training are passed over. On the command line they are refused."""
    if model.startswith("--"):
        raise TigonError("Name the model first: tigon generate MODEL --prompt TEXT.")
    given, path = read_overrides(overrides), expand_home(model)
    for key in given.keys() & TrainConfig.model_fields.keys() - GENERATE_KEYS:
        raise TigonError(f"{key} has no meaning for tigon generate. Remove it.")
    if has_prompt and "dataset" in given:
        raise TigonError("Give either --prompt or dataset, not both.")
    for key in _only(given, _REWARDS) if has_prompt else ():
        raise TigonError(f"{key} is for a dataset, and --prompt is not scored. Remove it.")
    if path.is_file():
        written = read_settings(path)
        is_for_training = "output_dir" in written
        passed_over = TrainConfig.model_fields.keys() - GENERATE_KEYS | {"infer_backend"}
        passed_over |= set(_SAMPLING.split() if is_for_training else ())
        known = {key: value for key, value in written.items() if key not in passed_over}
        if is_for_training and not given.keys() & {"model_name_or_path", "adapter_name_or_path"}:
            known |= _trained(expand_home(str(written["output_dir"])), path)
    else:
        folder = expand_home((adapter_names(model) or [model])[-1])
        known = _stored(folder) | _named(model, folder)
    if "reward_function" in given:
        known = {key: value for key, value in known.items() if key not in ("reward_weights", "reward_kwargs")}
    settings = known | given
    if not has_prompt and not settings.get("dataset"):
        raise TigonError("Give a question as --prompt, or rows to score as dataset=FILE.")
    config = checked_config(
        settings | {"output_dir": "."} | ({"dataset": "--prompt"} if has_prompt else {}), model
    )
    samples = config.do_sample or ("temperature" in settings and "do_sample" not in settings)
    count = config.num_generations if "num_generations" in settings else 1
    narrows = (given if "do_sample" in settings else settings).keys() & {"top_p", "top_k"}
    if not samples and (count > 1 or narrows):
        raise TigonError(
            "num_generations, top_p and top_k need sampling. Set temperature, or do_sample=true."
        )
    return config.model_copy(update={"do_sample": samples, "num_generations": count})


def _only(settings: dict[str, object], keys: str) -> dict[str, object]:
    return {key: value for key, value in settings.items() if key in keys.split()}


def _trained(folder: Path, config: Path) -> dict[str, object]:
    if not any((folder / name).is_file() for name in ("config.json", "adapter_config.json")):
        raise TigonError(
            f"{config} trains into {folder}, which holds no model yet. Or give model_name_or_path."
        )
    return _named(str(folder), folder)


def _named(name: str, folder: Path) -> dict[str, object]:
    if not (folder / "adapter_config.json").is_file():
        return {"model_name_or_path": name, "adapter_name_or_path": None}
    return {"model_name_or_path": find_base(folder), "adapter_name_or_path": name}


def _stored(folder: Path) -> dict[str, object]:
    """No code that a model's folder names is run."""
    stored = run_settings(folder)
    rewards = stored.get("reward_function")
    are_built_in = isinstance(rewards, list) and all(str(name) in BUILT_IN for name in rewards)
    return _only(stored, _INHERITED + " reward_function reward_weights" * are_built_in)
