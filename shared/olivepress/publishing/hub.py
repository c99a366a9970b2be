"""Put a bundle into its device's folder of a Hub repository, in one commit."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import huggingface_hub as hub

from olivepress.basics.devices import DEVICES
from olivepress.basics.errors import OlivepressError, UsageError, first_line
from olivepress.basics.files import scratch_folder
from olivepress.basics.progress import say
from olivepress.bundle import card, manifest
from olivepress.bundle.manifest import Manifest

_SEAL = "<!-- olivepress rewrites this card until someone edits it: {} -->\n"


@dataclass
class Remote:
    """What the repository holds now."""

    commit: str | None = None
    is_private: bool = True
    files: list[str] = field(default_factory=list)
    bundles: dict[str, Manifest] = field(default_factory=dict)
    card: str | None = None


@dataclass
class Commit:
    additions: dict[str, Path | bytes]
    deletions: list[str]


def _sealed(text: str) -> str:
    return text + _SEAL.format(hashlib.sha256(text.encode()).hexdigest()[:16])


def _is_ours(text: str) -> bool:
    """The card that the Hub itself makes for a new repository has metadata alone."""
    body = text[: text.rfind(_SEAL[:20])]
    return text == _sealed(body) or bool(re.fullmatch(r"\s*(---\n((?!---).*\n)*---\s*)?", text))


def look(repo: str) -> Remote:
    try:
        info = hub.HfApi().model_info(repo)
    except hub.errors.RepositoryNotFoundError:
        return Remote()
    remote = Remote(info.sha, bool(info.private), [file.rfilename for file in info.siblings or ()])
    with scratch_folder() as folder:
        for name in {card.FILE, *(f"{device.name}/{manifest.FILE}" for device in DEVICES)} & set(remote.files):
            hub.hf_hub_download(repo, name, revision=info.sha, local_dir=folder)
        remote.bundles = {device.name: own for device in DEVICES if (own := manifest.read(folder / device.name))}
        remote.card = (folder / card.FILE).read_text("utf-8", errors="replace") if card.FILE in remote.files else None
    return remote


def plan(
    bundle: Path, made: Manifest, files: Mapping[str, Path | bytes], repo: str, remote: Remote, public: bool
) -> Commit:
    if not remote.is_private and not public:
        raise UsageError(f"{repo} is public, so anyone would see this bundle. If that is meant, give --public.")
    for folder, other in remote.bundles.items():
        if folder != made.device and other.source["model"] != made.source["model"]:
            raise UsageError(
                f"{repo} holds {other.source['model']} for {folder}, and this bundle is {made.source['model']}."
            )
    additions = {f"{made.device}/{name}": content for name, content in files.items()}
    earlier = remote.bundles[made.device].files if made.device in remote.bundles else {}
    inside = [name.removeprefix(f"{made.device}/") for name in remote.files if name.startswith(f"{made.device}/")]
    # Notes and other variants that someone put into the folder are theirs.
    stale = [
        name for name in inside if name not in files and (name in earlier or (".onnx" in name and "/" not in name))
    ]
    if remote.card is None or _is_ours(remote.card):
        every = remote.bundles | {made.device: made}
        additions[card.FILE] = _sealed(
            card.render(bundle, {own.name: every[own.name] for own in DEVICES if own.name in every})
        ).encode()
    else:
        say(f"The card of {repo} was edited by hand, so it stays. This bundle's is {made.device}/{card.FILE}.")
    return Commit(additions, [f"{made.device}/{name}" for name in stale])


def send(repo: str, remote: Remote, commit: Commit, device: str, public: bool) -> str:
    """A new repository is private until its commit is whole. Returns the commit's address."""
    api = hub.HfApi()
    if remote.commit is None:
        api.create_repo(repo, private=True)
    operations: list[Any] = [hub.CommitOperationAdd(name, content) for name, content in commit.additions.items()]
    operations += [hub.CommitOperationDelete(name, is_folder=False) for name in commit.deletions]
    done = api.create_commit(
        repo, operations, commit_message=f"Publish the {device} bundle", parent_commit=remote.commit
    )
    if public and remote.is_private:
        api.update_repo_settings(repo, private=False)
    return str(done.commit_url)


def explain(repo: str, error: BaseException) -> OlivepressError:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403):
        return OlivepressError(
            f"The Hub refused the token for {repo}. Run `hf auth login` with one that may write there."
        )
    if status == 412:
        return OlivepressError(f"{repo} changed during the upload, so nothing was committed. Publish again.")
    return OlivepressError(f"Publishing to {repo} broke off: {first_line(error.__cause__ or error)}. Run it again.")
