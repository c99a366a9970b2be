"""olivepress.json: where a bundle came from, what is in it, and what was measured."""

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from olivepress.basics.checks import Check
from olivepress.basics.errors import OlivepressError
from olivepress.basics.files import file_digest, files_in, read_json, write_json

FILE = "olivepress.json"
FORMAT_VERSION = 1


@dataclass
class Manifest:
    source: dict[str, str]
    recipe: str
    device: str
    build_key: str
    packages: dict[str, str]
    max_kl: float
    figures: dict[str, Any]
    checks: list[Check]
    replies: list[dict[str, str]]
    steps: dict[str, Any]
    """What each pass noted."""
    files: dict[str, dict[str, Any]] = field(default_factory=dict)
    family: str = ""
    configs: dict[str, Any] = field(default_factory=dict)
    """As they ran, by their stems."""

    @property
    def quantization(self) -> dict[str, Any]:
        """The notes on the main graph's matrices. An earlier config's steps have its stem before their names."""
        return next((notes for name, notes in self.steps.items() if "matrices" in notes and "." not in name), {})


def write(bundle: Path, manifest: Manifest) -> None:
    manifest.files = {
        name: {"bytes": path.stat().st_size, "sha256": file_digest(path)}
        for name, path in files_in(bundle).items()
        if name != FILE
    }
    write_json(bundle / FILE, {"format_version": FORMAT_VERSION, **asdict(manifest)})


def read(bundle: Path) -> Manifest | None:
    """None for a folder that olivepress did not make."""
    if not (bundle / FILE).is_file():
        return None
    stored = read_json(bundle / FILE)
    if stored.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise OlivepressError(f"{bundle / FILE} has format {stored['format_version']}. Upgrade olivepress to read it.")
    stored = {"family": "", "configs": {}} | stored
    try:
        known = {entry.name: stored[entry.name] for entry in fields(Manifest)}
    except KeyError as error:
        raise OlivepressError(f"{bundle / FILE} is not a whole manifest: it lacks {error}.") from None
    known["checks"] = [Check(**check) for check in stored["checks"]]
    return Manifest(**known)


def origin(bundle: Path) -> dict[str, Any]:
    """Its `recipe` and `family`. A bundle runs whatever state its manifest is in."""
    try:
        stored = read_json(bundle / FILE)
    except OlivepressError, OSError:
        return {}
    return {key: stored.get(key) for key in ("recipe", "family")}


def changed_files(bundle: Path, manifest: Manifest) -> list[str]:
    return [
        name
        for name, recorded in manifest.files.items()
        if not (bundle / name).is_file() or file_digest(bundle / name) != recorded["sha256"]
    ]


def record_of(folder: Path) -> dict[str, str]:
    """The digest of each file that the manifest in this folder shows to be ours, the manifest included."""
    if (manifest := read(folder)) is None:
        return {}
    return {name: entry["sha256"] for name, entry in manifest.files.items()} | {FILE: file_digest(folder / FILE)}
