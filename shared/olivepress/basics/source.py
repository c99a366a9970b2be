"""The checkpoint that a bundle is made from: find it, pin its version, fetch it."""

import difflib
import glob
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from olivepress.basics.errors import OlivepressError, UsageError, first_line
from olivepress.basics.files import key_of, read_json, remembered_digest, writing_to
from olivepress.basics.licences import LICENCE_PATTERNS, is_licence_file

_DESCRIPTIONS = ["*.json", "*.txt", "*.jinja", "*.model", "*.spm", "*.tiktoken"]
GIVEN_GRAPH = "source.onnx"
"""Stands for the weights where the user gave an ONNX file or a PyTorch module."""
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_ADAPTER = "adapter_config.json"
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_SECONDS_TO_ANSWER = 10
PREFIX = "hf://"
_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)+", re.ASCII)
_FILE_SUFFIXES = (".bin", ".ckpt", ".gguf", ".json", ".onnx", ".pt", ".pth", ".safetensors", ".tar", ".zip")
# Folders that people keep models in, and no publishers.
_USUAL_FOLDERS = ("bundles", "checkpoints", "data", "model", "models", "out", "output", "outputs", "runs")
_ALIKE = 0.8
_GGUF = (
    "is in GGUF, the format of llama.cpp. Give the transformers checkpoint that it was made from, "
    "which its model card names as the base model."
)


@dataclass(frozen=True)
class Source:
    name: str
    """A Hub id, or a folder's own name without its path."""
    revision: str
    """The Hub commit, or a digest of the folder's contents."""
    folder: Path | None = None
    base: Source | None = field(default=None, kw_only=True)
    """Of an adapter that comes alone."""

    def config(self) -> dict[str, Any]:
        return read_json(self.describe() / "config.json")

    def has_changed(self) -> bool:
        if self.base and self.base.has_changed():
            return True
        return self.folder is not None and local_revision(self.folder) != self.revision

    def describe(self) -> Path:
        """A folder with the configuration and tokenizer, which are enough to tell whether a build can work."""
        if self.base:
            return self.base.describe()
        folder = self.folder or self._download(_DESCRIPTIONS)
        if not (folder / "config.json").is_file():
            raise OlivepressError(f"{self.folder or self.name} has no config.json, so it is no transformers model.")
        read_json(folder / "config.json")
        return folder

    def fetch(self) -> Path:
        """Of the weight files, only those that transformers would load."""
        if self.base:
            return self.base.fetch()
        if self.folder and (self.folder / GIVEN_GRAPH).is_file():
            return self.folder
        for name in _WEIGHTS:
            folder = self.folder or self._download([*_DESCRIPTIONS, name])
            if weights := _named_weights(folder, name):
                if not self.folder and weights != [folder / name]:
                    self._download([glob.escape(shard.name) for shard in weights])
                _check_weights(weights)
                return folder
        if "gguf" in self.name.lower() or any(folder.glob("*.gguf")):
            raise OlivepressError(f"{self.folder or self.name} {_GGUF}")
        raise OlivepressError(f"{self.folder or self.name} has no model.safetensors or pytorch_model.bin.")

    def fetch_adapter(self) -> Path | None:
        """The folder of the adapter, if there is one."""
        folder = self.folder or self._download([*_DESCRIPTIONS, *_ADAPTER_WEIGHTS])
        if not (folder / _ADAPTER).is_file():
            return None
        if not adapter_weights(folder):
            raise OlivepressError(f"{self.folder or self.name} has an {_ADAPTER}, but no {_ADAPTER_WEIGHTS[0]}.")
        _check_weights(adapter_weights(folder))
        return folder

    def _download(self, patterns: list[str]) -> Path:
        import huggingface_hub as hub
        from huggingface_hub import constants, errors

        wanted = [*patterns, "README.md", *LICENCE_PATTERNS]
        try:
            with writing_to(Path(constants.HF_HUB_CACHE)):
                folder = hub.snapshot_download(
                    self.name, revision=self.revision, allow_patterns=wanted, ignore_patterns="*/*"
                )
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
            raise explain(self.name, error) from error
        return Path(folder)


def _named_weights(folder: Path, name: str) -> list[Path]:
    """The file of this name, or else the shards that its index lists."""
    index = folder / f"{name}.index.json"
    if (folder / name).is_file():
        return [folder / name]
    shards = read_json(index).get("weight_map", {}).values() if index.is_file() else ()
    return sorted({folder / Path(shard).name for shard in shards})


def weight_files(checkpoint: Path) -> list[Path]:
    return next(filter(None, (_named_weights(checkpoint, name) for name in _WEIGHTS)), [])


def weight_bytes(checkpoint: Path) -> int:
    """Of its weight files, or else of the graph that it was given as."""
    return sum(path.stat().st_size for path in weight_files(checkpoint) or checkpoint.glob(f"{GIVEN_GRAPH}*"))


def safetensors_files(checkpoint: Path) -> list[Path]:
    return _named_weights(checkpoint, _WEIGHTS[0])


def adapter_weights(folder: Path) -> list[Path]:
    return [folder / name for name in _ADAPTER_WEIGHTS if (folder / name).is_file()]


def find_source(model: str, revision: str | None = None) -> Source:
    source, described = _locate(model, revision)
    if (described / "config.json").is_file():
        return source
    settings = read_json(described / _ADAPTER)
    name = str(settings.get("base_model_name_or_path") or "")
    try:
        base, described = _locate(name, settings.get("revision")) if name else (None, described)
    except OlivepressError as error:
        raise UsageError(f"{model} is an adapter, and the base in its {_ADAPTER} is not found. {error}") from error
    if not (described / "config.json").is_file():
        raise UsageError(f"{model} is an adapter. Set base_model_name_or_path in its {_ADAPTER} to a whole model.")
    return replace(source, base=base)


def _locate(model: str, revision: str | None) -> tuple[Source, Path]:
    """With a folder that holds its config, or its adapter's."""
    folder = Path(model).expanduser()
    if (folder / "config.json").is_file() or (folder / _ADAPTER).is_file():
        if revision:
            raise UsageError(f"A revision has no effect on the local folder {model}.")
        return Source(Path(os.path.abspath(folder)).name, local_revision(folder), folder.resolve()), folder
    if model.lower().endswith(".gguf") or (folder.is_dir() and any(folder.glob("*.gguf"))):
        raise UsageError(f"{model} {_GGUF}")
    name = hub_id(model)
    if name is None or name.count("/") > 1:
        hint = "" if folder.exists() else f" For a model on the Hub, write {PREFIX}OWNER/NAME."
        raise UsageError(f"{model} is not a folder with a config.json.{hint}")
    snapshot = _pin(name, revision)
    return Source(name, snapshot.name), snapshot


def local_revision(folder: Path) -> str:
    paths = {path for pattern in (*_DESCRIPTIONS, "README.md", f"{GIVEN_GRAPH}*") for path in folder.glob(pattern)}
    paths |= {*weight_files(folder), *adapter_weights(folder)}
    paths |= {path for path in folder.iterdir() if is_licence_file(path.name)}
    return f"local-{key_of([(path.name, remembered_digest(path)) for path in sorted(paths) if path.is_file()])}"


def _pin(name: str, revision: str | None) -> Path:
    """Ask the Hub which commit is meant, and return that snapshot's folder. Offline, the last answer stands."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    failures: list[Exception] = []
    for file in ("config.json", _ADAPTER):
        try:
            return Path(hub.hf_hub_download(name, file, revision=revision, etag_timeout=_SECONDS_TO_ANSWER)).parent
        except errors.EntryNotFoundError as error:
            failures.append(error)
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            failures.append(error)
            break
    raise explain(name, failures[0]) from failures[0]


def explain(name: str, error: Exception) -> OlivepressError:
    from huggingface_hub import errors

    login = "then run `hf auth login` or set HF_TOKEN."
    if isinstance(error, errors.GatedRepoError):
        return OlivepressError(f"{name} is gated. Accept its terms at https://huggingface.co/{name}, {login}")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return OlivepressError(f"There is no model {name!r}, here or on the Hub. If it is private, get access, {login}")
    if isinstance(error, errors.RevisionNotFoundError):
        return OlivepressError(f"{name} has no such revision.")
    if isinstance(error, errors.RemoteEntryNotFoundError) and "gguf" in name.lower():
        return OlivepressError(f"{name} {_GGUF}")
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return OlivepressError(f"{name} has no config.json, so it is no transformers model.")
    return OlivepressError(f"Could not download {name}: {first_line(error.__cause__ or error)}")


def _check_weights(paths: list[Path]) -> None:
    import safetensors

    for path in paths:
        if not path.is_file():
            raise OlivepressError(f"{path} is missing, and the checkpoint's index lists it.")
        refuse_lfs_pointer(path)
        if path.suffix == ".safetensors":
            try:
                safetensors.safe_open(path, "numpy")
            except safetensors.SafetensorError as error:
                raise OlivepressError(f"{path} is damaged or cut short: {first_line(error)}") from None


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(200)
    if start.startswith(b"version https://git-lfs"):
        size = start.split()[-1].decode(errors="replace")
        raise OlivepressError(f"{path} is a Git LFS pointer, not the {size} bytes it stands for. Run `git lfs pull`.")


def hub_id(text: str, homes: Iterable[Path] = (Path(),)) -> str | None:
    """None for what is a path in one of `homes`, or may be a mistyped one. PREFIX settles any doubt."""
    if text.startswith(PREFIX):
        return text.removeprefix(PREFIX)
    if not _ID.fullmatch(text) or text.lower().endswith(_FILE_SUFFIXES):
        return None
    owner, name = text.split("/")[:2]
    folders = list(_USUAL_FOLDERS)
    for home in homes:
        if (home / owner / name).exists():
            return None
        folders += [path.name.lower() for path in home.glob("*/")]
    may_be_path = difflib.get_close_matches(owner.lower(), folders, cutoff=_ALIKE)
    return text if not may_be_path or _was_downloaded(owner, name) else None


def _was_downloaded(owner: str, name: str) -> bool:
    from huggingface_hub import constants

    return any(Path(constants.HF_HUB_CACHE, f"models--{owner}--{name}").glob("snapshots/*"))
