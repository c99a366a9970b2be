"""The files that leave the machine: those of the manifest, once they are known to be sound and to leak nothing."""

import json
import re
from pathlib import Path

from olivepress.basics.errors import CheckFailed, UsageError
from olivepress.basics.files import cache_root
from olivepress.basics.licences import resembles_licence_file
from olivepress.bundle import card, manifest
from olivepress.bundle.manifest import Manifest
from olivepress.interfaces.family import Family

# Weights and vocabularies hold any bytes by chance.
_NOT_SEARCHED = (".data", "tokenizer.json", "vocab.json", ".spm")
_TOKEN = rb"\bhf_[A-Za-z0-9]{30,}"


def prepare(bundle: Path, family: Family) -> tuple[Manifest, dict[str, Path | bytes]]:
    """By their names in the bundle."""
    if (made := manifest.read(bundle)) is None:
        raise UsageError(f"{bundle} has no {manifest.FILE}. Only what olivepress built and checked can be published.")
    for name in made.files:
        if not (bundle / name).resolve().is_relative_to(bundle.resolve()):
            raise CheckFailed(f"{bundle} is not published, because {name} lies outside it.")
        if resembles_licence_file(name):
            raise CheckFailed(f"{bundle} is not published, because {name} may be no licence. Build it again.")
    if changed := manifest.changed_files(bundle, made):
        raise CheckFailed(
            f"{bundle} is not published, because {changed[0]} has changed since the build. Build it again."
        )
    if not made.checks or (failed := [check for check in made.checks if not check.passed]):
        reason = f"a check failed: {failed[0]}" if made.checks else "it has no checks"
        raise CheckFailed(f"{bundle} is not published, because {reason}.")
    files: dict[str, Path | bytes] = {name: bundle / name for name in (*made.files, manifest.FILE)}
    _refuse_leaks(bundle, [name for name in files if not name.endswith(_NOT_SEARCHED)])
    files.setdefault(card.FILE, card.render(bundle, {"": made}, family).encode())
    return made, dict(sorted(files.items()))


def _refuse_leaks(bundle: Path, names: list[str]) -> None:
    private = (Path.home(), cache_root(), bundle.resolve().parent)
    prefixes = {f"{folder}{folder.anchor[-1]}" for folder in private if len(folder.parts) > 1}
    spellings = {text.encode() for prefix in prefixes for text in (prefix, json.dumps(prefix)[1:-1])}
    pattern = re.compile(b"|".join([_TOKEN, *(rb"(?<![\w./-])" + re.escape(spelling) for spelling in spellings)]))
    for name in names:
        if found := pattern.search((bundle / name).read_bytes()):
            kind = "an access token" if found[0].startswith(b"hf_") else f"the local path {found[0].decode()}"
            raise CheckFailed(f"{bundle} is not published, because {name} holds {kind}.")
