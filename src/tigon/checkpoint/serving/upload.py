"""Uploads a result to the Hugging Face hub."""

import glob
import shlex
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi

from tigon.checkpoint.hub import SIDE_FILES, WEIGHT_FILES, first_line
from tigon.checkpoint.provenance import BASE_FILE
from tigon.checkpoint.saved_names import CARD_FILE, CARD_FILES, TRAINER_STATE_FILE
from tigon.config.keys.output import HubKeys
from tigon.config.secrets import HIDDEN
from tigon.errors import TigonError
from tigon.finetune.lora import CONFIG_FILE, WEIGHT_FILE
from tigon.runtime import heartbeat

# An earlier upload's files of these names would be loaded in place of the new ones, or together with them.
_REPLACED = (*WEIGHT_FILES, *SIDE_FILES, CONFIG_FILE, WEIGHT_FILE, BASE_FILE)


@dataclass(frozen=True)
class Repo:
    """A repository that exists and can be written to. It holds no token, since ranks exchange it."""

    id: str
    revision: str | None

    @property
    def name(self) -> str:
        return self.id.rpartition("/")[2]

    def upload(self, keys: HubKeys, folder: Path, model_files: Collection[str]) -> str:
        """Uploads the files of a model in one commit, and returns the line to show to the user."""
        api = _client(keys)
        # The trainer's state names the folder of its best checkpoint, and the card has its figures.
        names = sorted(set(model_files) - {TRAINER_STATE_FILE})
        retry = ["hf", "upload", self.id, str(folder), *(f"--include={name}" for name in names)]
        retry += [f"--revision={self.revision}"] if self.revision else []
        advice = f"The model is saved in {folder}. To try again, run: {shlex.join(retry)}"
        with _explaining(f"upload to {self.id}", advice, api), heartbeat.beating_on_io():
            api.upload_folder(
                repo_id=self.id,
                folder_path=folder,
                revision=self.revision,
                commit_message="Upload a model trained with Tigon",
                allow_patterns=list(map(glob.escape, names)),
                delete_patterns=[*_REPLACED, *set(CARD_FILES).intersection(names)],
            )
        return f"Uploaded to {api.endpoint}/{self.id}"


def open_repo(keys: HubKeys, folder: Path) -> Repo | None:
    """Creates or finds the repository, if the keys ask for an upload, so that a bad token fails early."""
    if not keys.push_to_hub:
        return None
    api, name = _client(keys), keys.hub_model_id or folder.resolve().name
    advice = "Check hub_model_id and the connection, and log in with a token that may write: `hf auth login`."
    with _explaining(f"write to {name}", advice, api):
        repo_id = api.create_repo(name, private=keys.hub_private_repo is not False, exist_ok=True).repo_id
        # `exist_ok` also accepts a repository that can only be read. Announcing a small file sends nothing.
        api.preupload_lfs_files(repo_id, [CommitOperationAdd(CARD_FILE, b"#")])
        is_exposed = keys.hub_private_repo and not api.model_info(repo_id).private
        if keys.hub_revision and not is_exposed:
            api.create_branch(repo_id, branch=keys.hub_revision, exist_ok=True)
    if is_exposed:
        raise TigonError(
            f"hub_private_repo is true, but {repo_id} exists and is public. Make it private on the hub, or "
            "choose another hub_model_id."
        )
    return Repo(repo_id, keys.hub_revision)


def _client(keys: HubKeys) -> HfApi:
    return HfApi(token=keys.hub_token, library_name="tigon")


@contextmanager
def _explaining(action: str, advice: str, api: HfApi) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's client lets its HTTP library's own errors through.
        cause = getattr(error, "server_message", None) or first_line(error)
        if isinstance(api.token, str) and (token := api.token.strip()):
            cause = cause.replace(token, HIDDEN)  # An error about a malformed header quotes it.
        raise TigonError(f"push_to_hub: cannot {action} ({cause}). {advice}") from None
