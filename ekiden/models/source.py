"""From a model's name to a local folder of its files."""

import json
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)

from ekiden.core.errors import EkidenError

_SUPPORTED = (
    "Ekiden serves Llama, Qwen2, Qwen3 and Qwen3.5 checkpoints in safetensors, from a folder or from a "
    "Hugging Face name such as HuggingFaceTB/SmolLM2-135M-Instruct."
)
_DESCRIPTION_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
]
_WEIGHT_INDEX = "model.safetensors.index.json"
_WEIGHT_FILES = ["*.safetensors", _WEIGHT_INDEX]
# Repositories often hold the same weights again, in a subfolder or in their maker's own layout.
_SECOND_COPIES = ["*/*", "consolidated*"]


def fetch(model: str, *, weights: bool) -> Path:
    """The folder with a model's config, tokenizer and template, and its weights if asked.

    A model that is already in the Hugging Face cache is found without the network.
    """
    folder = Path(model).expanduser()
    if not (model and folder.is_dir()):
        if model.startswith(("/", ".", "~")):
            raise EkidenError(f"There is no model folder at {folder}. {_SUPPORTED}")
        folder = _from_hub(model, weights)
    if missing := _missing(folder, weights):
        raise EkidenError(f"The model {model} has no {missing}. {_SUPPORTED}")
    return folder.absolute()


def _from_hub(name: str, weights: bool) -> Path:
    constants.HF_HUB_DISABLE_TELEMETRY = True
    patterns = _DESCRIPTION_FILES + (_WEIGHT_FILES if weights else [])

    def snapshot(*, offline: bool) -> Path:
        return Path(
            snapshot_download(
                name, allow_patterns=patterns, ignore_patterns=_SECOND_COPIES, local_files_only=offline
            )
        )

    try:
        with suppress(LocalEntryNotFoundError):
            cached = snapshot(offline=True)
            if not _missing(cached, weights):
                return cached
        return snapshot(offline=False)
    except GatedRepoError as error:
        raise EkidenError(
            f"The model {name} is gated. Accept its terms on its Hugging Face page, then set HF_TOKEN. "
            f"{_SUPPORTED}"
        ) from error
    except (RepositoryNotFoundError, HFValidationError) as error:
        raise EkidenError(
            f"The model {name!r} is neither a folder nor a Hugging Face model (a private one needs "
            f"HF_TOKEN). {_SUPPORTED}"
        ) from error
    except OSError as error:
        raise EkidenError(
            f"The model {name!r} is not a folder, and could not be downloaded: "
            f"{error.__cause__ or error}\n{_SUPPORTED}"
        ) from error


def _missing(folder: Path, weights: bool) -> str | None:
    """The first thing that the folder needs and lacks."""
    if not weights:
        # A folder that `tokenizer:` names need not describe a model.
        described = any((folder / name).is_file() for name in ("config.json", "tokenizer_config.json"))
        return None if described else "config.json"
    if not (folder / "config.json").is_file():
        return "config.json"
    if not any(folder.glob("*.safetensors")):
        return "safetensors weights"
    return next((shard for shard in listed_shards(folder) or [] if not (folder / shard).is_file()), None)


def listed_shards(folder: Path) -> list[str] | None:
    """The files that the index of weights names, if there is an index."""
    index = folder / _WEIGHT_INDEX
    if not index.is_file():
        return None
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError) as error:
        raise EkidenError(f"{index} is not a valid index of weights: {error!r}") from error
