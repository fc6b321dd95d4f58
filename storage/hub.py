"""Pretrained models on disk. The network is used only for a model that is not there yet."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from .digest import digest
from .errors import BadInput

PATTERNS = ("*.json", "*.safetensors", "merges.txt", "vocab.txt")  # never pickled weights
WHOLE_MODEL = ("config.json", "*processor_config.json", "*.safetensors")


@dataclass(frozen=True)
class PinnedModel:
    """Enough for any machine to get exactly the same files."""

    name: str
    revision: str | None  # None for a folder
    files_digest: str


def _is_whole(folder: Path, needs: tuple[str, ...]) -> bool:
    return all(any(folder.glob(name)) for name in needs)


def model_folder(
    name: str, revision: str | None = None, download: bool = True, needs: tuple[str, ...] = WHOLE_MODEL
) -> Path:
    """`name` is a folder, a hub id, or a hub id with `@revision`. Raises FileNotFoundError if it may not download."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        repository, _, named_revision = name.partition("@")
        options: dict[str, Any] = {"revision": revision or named_revision or None, "allow_patterns": list(PATTERNS)}
        try:
            with suppress(LocalEntryNotFoundError):
                folder = Path(snapshot_download(repository, local_files_only=True, **options))
            if download and not _is_whole(folder, needs):
                folder = Path(snapshot_download(repository, **options))
        except Exception as error:  # the hub's client has many kinds, and those of its HTTP library
            cause = str(error).strip().partition("\n")[0]
            raise BadInput(f"{name}: is not a folder, and could not be downloaded: {cause}") from error
        if not download and not _is_whole(folder, needs):
            raise FileNotFoundError(name)
    if not _is_whole(folder, needs):
        lacking = next(pattern for pattern in needs if not any(folder.glob(pattern)))
        raise BadInput(f"{name}: has no {lacking}; a model needs {', '.join(needs)}")
    return folder


def weights_of(name: str) -> dict[str, Any]:
    """The tensors of a model that is one file."""
    from safetensors.torch import load_file

    return load_file(model_folder(name, needs=("model.safetensors",)) / "model.safetensors")


def pin_model(name: str, download: bool = True) -> PinnedModel:
    folder, hashes = model_folder(name, download=download), {}
    for path in (*folder.glob("config.json"), *folder.glob("*processor_config.json"), *folder.glob("*.safetensors")):
        with path.open("rb") as file:
            hashes[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    if Path(name).expanduser().is_dir():
        return PinnedModel(str(folder.resolve()), None, digest(hashes))
    return PinnedModel(name.partition("@")[0], folder.name, digest(hashes))
