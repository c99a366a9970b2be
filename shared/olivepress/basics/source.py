"""The checkpoint that a bundle is made from: find it, pin its version, fetch it."""

import fnmatch
import os
from dataclasses import dataclass
from pathlib import Path

from olivepress.basics.errors import OlivepressError, UsageError, first_line
from olivepress.basics.files import key_of, read_json, remembered_digest

_DESCRIPTIONS = ["*.json", "*.txt", "*.jinja", "*.model", "*.spm", "*.tiktoken"]
GIVEN_GRAPH = "source.onnx"
"""Stands for the weights where the user gave an ONNX file or a PyTorch module."""
_WEIGHTS = (["model*.safetensors"], ["pytorch_model*.bin"], [f"{GIVEN_GRAPH}*"])
_TERMS = [
    "README.md",
    *(
        f"{spell(name)}*"
        for name in ("license", "licence", "notice", "copying", "use_policy")
        for spell in (str.upper, str.title, str.lower)
    ),
]
_SECONDS_TO_ANSWER = 10


@dataclass(frozen=True)
class Source:
    name: str
    """A Hub id, or a folder's own name without its path."""
    revision: str
    """The Hub commit, or a digest of the folder's contents."""
    folder: Path | None = None

    def describe(self) -> Path:
        """A folder with the configuration and tokenizer, which are enough to tell whether a build can work."""
        folder = self.folder or self._download(_DESCRIPTIONS)
        if not (folder / "config.json").is_file():
            raise OlivepressError(f"{self.folder or self.name} has no config.json, so it is no transformers model.")
        read_json(folder / "config.json")
        return folder

    def fetch(self) -> Path:
        for patterns in _WEIGHTS:
            folder = self.folder or self._download(_DESCRIPTIONS + patterns)
            weights = [path for pattern in patterns for path in folder.glob(pattern)]
            if weights:
                _check_weights(weights)
                return folder
        raise OlivepressError(f"{self.folder or self.name} has no model.safetensors or pytorch_model.bin.")

    def _download(self, patterns: list[str]) -> Path:
        import huggingface_hub as hub

        try:
            folder = hub.snapshot_download(
                self.name, revision=self.revision, allow_patterns=patterns + _TERMS, ignore_patterns="*/*"
            )
        except (hub.errors.HfHubHTTPError, hub.errors.LocalEntryNotFoundError) as error:
            raise explain(self.name, error) from error
        return Path(folder)


def is_licence_file(name: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in _TERMS[1:])


def find_source(model: str, revision: str | None = None) -> Source:
    folder = Path(model).expanduser()
    if (folder / "config.json").is_file():
        if revision:
            raise UsageError(f"A revision has no effect on the local folder {model}.")
        patterns = _DESCRIPTIONS + _TERMS + [pattern for kind in _WEIGHTS for pattern in kind]
        paths = [
            path
            for path in sorted(folder.iterdir())
            if path.is_file() and any(fnmatch.fnmatch(path.name, p) for p in patterns)
        ]
        digest = key_of([(path.name, remembered_digest(path)) for path in paths])
        return Source(Path(os.path.abspath(folder)).name, f"local-{digest}", folder.resolve())
    if folder.is_absolute() or model.startswith(".") or model.count("/") > 1 or ("/" in model and folder.exists()):
        raise UsageError(f"{model} is not a folder with a config.json.")
    return Source(*_pin(model, revision))


def _pin(name: str, revision: str | None) -> tuple[str, str]:
    """Ask the Hub which commit is meant. Offline, the last answer stands."""
    import huggingface_hub as hub

    try:
        config = hub.hf_hub_download(name, "config.json", revision=revision, etag_timeout=_SECONDS_TO_ANSWER)
    except (hub.errors.HfHubHTTPError, hub.errors.EntryNotFoundError, hub.errors.HFValidationError) as error:
        raise explain(name, error) from error
    return name, Path(config).parent.name


def explain(name: str, error: Exception) -> OlivepressError:
    from huggingface_hub import errors

    login = "then run `hf auth login` or set HF_TOKEN."
    if isinstance(error, errors.GatedRepoError):
        return OlivepressError(f"{name} is gated. Accept its terms at https://huggingface.co/{name}, {login}")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return OlivepressError(f"There is no model {name!r}, here or on the Hub. If it is private, get access, {login}")
    if isinstance(error, errors.RevisionNotFoundError):
        return OlivepressError(f"{name} has no such revision.")
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return OlivepressError(f"{name} has no config.json, so it is no transformers model.")
    return OlivepressError(f"Could not download {name}: {first_line(error.__cause__ or error)}")


def _check_weights(paths: list[Path]) -> None:
    import safetensors

    for path in paths:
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
