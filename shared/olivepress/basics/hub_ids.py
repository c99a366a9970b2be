"""Tell a Hub id from a path, before anything is sent: the name of a private model is private too."""

import difflib
import re
from collections.abc import Iterable
from pathlib import Path

PREFIX = "hf://"
_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)+", re.ASCII)
_FILE_SUFFIXES = (".bin", ".ckpt", ".gguf", ".json", ".onnx", ".pt", ".pth", ".safetensors", ".tar", ".zip")
# Folders that people keep models in, and no publishers.
_USUAL_FOLDERS = ("bundles", "checkpoints", "data", "model", "models", "out", "output", "outputs", "runs")
_ALIKE = 0.8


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
