"""Finds a model's files: in a folder, in the Hugging Face cache, or by downloading them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from untuned.errors import ModelError

DESCRIPTION_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
)
SAFETENSORS_FILES = ("model*.safetensors", "model.safetensors.index.json")
# The names that architectures give their context length.
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "n_ctx")
_REFUSALS = (401, 403, 404)


def locate(name: str, patterns: Sequence[str], revision: str | None = None) -> Path:
    """A folder holding those of the model's files that match `patterns`.

    The cache is tried first, so a model that has been fetched once needs no network.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or folder.is_absolute() or name.startswith("."):
        raise ModelError(f"'{name}' is not a folder. Give the folder that holds config.json.")

    from huggingface_hub import errors, snapshot_download

    def snapshot(offline: bool) -> Path:
        wanted = list(patterns)
        found = snapshot_download(
            name, revision=revision, allow_patterns=wanted, local_files_only=offline
        )
        return Path(str(found))

    try:
        try:
            return snapshot(offline=True)
        except errors.LocalEntryNotFoundError:
            return snapshot(offline=False)
    except Exception as error:
        raise ModelError(f"Could not fetch '{name}': {explain(error, 'model')}") from error


def explain(error: Exception, kind: str) -> str:
    """Why a model or data set could not be fetched, and what to do about it."""
    from huggingface_hub import errors

    # The hub client wraps a refusal in "not in the cache".
    cause = error.__cause__ if isinstance(error.__cause__, errors.HfHubHTTPError) else error
    login = "run `hf auth login` or set HF_TOKEN."
    if isinstance(cause, errors.GatedRepoError):
        return f"it is gated. Accept its terms on its Hugging Face page, then {login}"
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"the {kind} has no such revision. Check its branches and tags."
    if isinstance(cause, errors.RemoteEntryNotFoundError):
        return f"the {kind} has no such file. Check the path."
    refused = isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in _REFUSALS
    if refused or isinstance(cause, errors.HFValidationError):
        return (
            f"it is not on this machine, and Hugging Face offers no such {kind}. Check the "
            f"spelling (owner/name); if it is private, {login}"
        )
    if isinstance(cause, OSError) and cause.errno and cause.strerror:
        return f"{cause.strerror}. Free some space, or set HF_HOME."
    return (
        "it is not fully downloaded, and Hugging Face cannot be reached. Check the network and "
        "HF_HUB_OFFLINE, or give a local path."
    )


def read_json(path: Path) -> Any:
    """One of a model's JSON files; empty where the model has none."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON ({error}). Restore or delete it.") from error


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """A model's description. Its weights are fetched only when asked for."""

    name: str
    folder: Path
    revision: str | None
    """The hub commit; None for a local folder."""
    config: dict[str, Any]

    @classmethod
    def open(cls, name: str, revision: str | None = None) -> "Checkpoint":
        folder = locate(name, DESCRIPTION_FILES, revision)
        commit = None if Path(name).expanduser().is_dir() else folder.name
        return cls(name, folder, commit, read_json(folder / "config.json"))

    def fetch(self, patterns: Sequence[str]) -> Path:
        """The folder, once it also holds the files that match `patterns`."""
        return locate(self.name, patterns, self.revision)

    def context(self, wanted: int | None) -> int:
        """The context length to use: the model's own, or a shorter one."""
        if not self.config:
            raise ModelError(f"'{self.name}' has no config.json. Give a Hugging Face checkpoint.")
        config = self.config.get("text_config") or self.config
        own: int | None = next((config[key] for key in _CONTEXT_KEYS if config.get(key)), None)
        if own and wanted and wanted > own:
            raise ModelError(
                f"'{self.name}' holds {own} tokens, not {wanted}. Lower --context or leave it out."
            )
        if chosen := wanted or own:
            return chosen
        raise ModelError(f"'{self.name}' does not state its context length. Give --context.")

    def end_ids(self) -> frozenset[int]:
        """The tokens that the model's configs name as ending a text."""
        ids: set[int] = set()
        for config in (self.config, read_json(self.folder / "generation_config.json")):
            named = config.get("eos_token_id")
            ids.update([named] if isinstance(named, int) else named or ())
        return frozenset(ids)
