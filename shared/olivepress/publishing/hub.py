"""Put a bundle into its device's folder of a Hub repository, in one commit."""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors

from olivepress.basics import ownership
from olivepress.basics.cache import scratch_folder
from olivepress.basics.devices import DEVICES
from olivepress.basics.errors import OlivepressError, UsageError, first_line
from olivepress.basics.files import file_digest
from olivepress.basics.progress import say
from olivepress.bundle import card, manifest
from olivepress.bundle.manifest import Manifest
from olivepress.interfaces.family import Family

_SEAL = "<!-- olivepress rewrites this card until someone edits it: {} -->\n"
_COMMIT_TITLE = "Publish the {} bundle"
# What the Hub itself puts into a new repository.
_FIRST_COMMIT = "initial commit"
_ATTRIBUTES = ".gitattributes"


@dataclass
class Remote:
    """What the repository holds now."""

    repo: str
    commit: str | None = None
    is_private: bool = True
    digests: dict[str, str | None] = field(default_factory=dict)
    """Of every file. None until it is needed, where the Hub does not state it."""
    bundles: dict[str, Manifest] = field(default_factory=dict)
    record: dict[str, str] = field(default_factory=dict)
    """What the manifests and the card's seal show that we wrote."""

    def download(self, name: str, folder: Path) -> Path:
        path = Path(hub.hf_hub_download(self.repo, name, revision=self.commit, local_dir=folder))
        self.digests[name] = file_digest(path)
        return path

    def digest_of(self, name: str) -> str | None:
        if self.digests[name] is None:
            with scratch_folder() as folder:
                self.download(name, folder)
        return self.digests[name]

    def not_ours(self, names: Iterable[str]) -> dict[str, str]:
        return ownership.not_ours([name for name in names if name in self.digests], self.record, self.digest_of)


@dataclass
class Commit:
    additions: dict[str, Path | bytes]
    deletions: list[str]
    exposed: list[str]
    """Files that are already there, and become public with these."""


def _sealed(text: str) -> str:
    return text + _SEAL.format(hashlib.sha256(text.encode()).hexdigest()[:16])


def look(repo: str) -> Remote:
    try:
        info = hub.HfApi().model_info(repo, files_metadata=True)
    except errors.RepositoryNotFoundError:
        return Remote(repo)
    digests = {file.rfilename: file.lfs.sha256 if file.lfs else None for file in info.siblings or ()}
    remote = Remote(repo, info.sha, bool(info.private), digests)
    with scratch_folder() as folder:
        for device in (device.name for device in DEVICES if f"{device.name}/{manifest.FILE}" in digests):
            home = remote.download(f"{device}/{manifest.FILE}", folder).parent
            if made := manifest.read(home):
                remote.bundles[device] = made
                remote.record |= {f"{device}/{name}": digest for name, digest in manifest.record_of(home).items()}
        if card.FILE in digests:
            text = remote.download(card.FILE, folder).read_bytes().decode(errors="replace")
            if text == _sealed(text[: text.rfind(_SEAL[:20])]):
                remote.record[card.FILE] = str(digests[card.FILE])
    return remote


def plan(
    bundle: Path, family: Family, made: Manifest, files: Mapping[str, Path | bytes], remote: Remote, public: bool
) -> Commit:
    repo = remote.repo
    if not remote.is_private and not public:
        raise UsageError(f"{repo} is public, so anyone would see this bundle. If that is meant, give --public.")
    for device, other in remote.bundles.items():
        if other.source["model"] != made.source["model"]:
            raise UsageError(
                f"{repo} holds {other.source['model']} for {device}, and this bundle is {made.source['model']}. "
                "Publish it to another repository, or first delete that folder there."
            )
    additions = {f"{made.device}/{name}": content for name, content in files.items()}
    for name, reason in remote.not_ours(additions).items():
        content = additions[name]
        digest = hashlib.sha256(content).hexdigest() if isinstance(content, bytes) else file_digest(content)
        if remote.digest_of(name) != digest:
            raise UsageError(f"{repo} holds {name}, which {reason}. Move or delete it there, or choose another --repo.")
    earlier = {name for name in remote.digests if name.startswith(f"{made.device}/")} - additions.keys()
    deletions = sorted(earlier - remote.not_ours(earlier).keys())
    if remote.not_ours([card.FILE]):
        say(f"The card of {repo} is its owner's, so it stays. This bundle's is {made.device}/{card.FILE}.")
    else:
        every = remote.bundles | {made.device: made}
        in_order = {device.name: every[device.name] for device in DEVICES if device.name in every}
        additions[card.FILE] = _sealed(card.render(bundle, in_order, family)).encode()
    if (old := remote.bundles.get(made.device)) and old.source["revision"] != made.source["revision"]:
        say(f"This replaces revision {old.source['revision']} of {old.source['model']} in {repo}/{made.device}.")
    exposed = []
    if public and remote.is_private and remote.commit is not None:
        _require_nothing_private(remote)
        exposed = sorted(remote.digests.keys() - {*additions, *deletions, _ATTRIBUTES})
    return Commit(additions, deletions, exposed)


def _require_nothing_private(remote: Remote) -> None:
    """A public repository also shows its history, branches and pull requests."""
    found = sorted(remote.not_ours(remote.digests.keys() - {_ATTRIBUTES}))
    if not found:
        api = hub.HfApi()
        titles = {_FIRST_COMMIT, *(_COMMIT_TITLE.format(device.name) for device in DEVICES)}
        commits = api.list_repo_commits(remote.repo)
        refs = api.list_repo_refs(remote.repo, include_pull_requests=True)
        on_main = {commit.commit_id for commit in commits}
        found = [f"the commit {commit.title!r}" for commit in commits if commit.title not in titles]
        pointers = (*refs.branches, *refs.tags, *(refs.pull_requests or ()))
        found += [ref.ref for ref in pointers if ref.target_commit not in on_main]
    if found:
        listed = "".join(f"\n  {name}" for name in found)
        raise UsageError(
            f"{remote.repo} is private, and --public would also expose what olivepress did not put there:{listed}\n"
            "Publish to a new repository, or make this one public in its settings on the Hub first."
        )


def send(remote: Remote, commit: Commit, device: str, public: bool) -> str:
    """A new repository is private until its commit is whole. Returns the commit's address."""
    api = hub.HfApi()
    repo = remote.repo
    if remote.commit is None:
        api.create_repo(repo, private=True)
    operations: list[Any] = [hub.CommitOperationAdd(name, content) for name, content in commit.additions.items()]
    operations += [hub.CommitOperationDelete(name, is_folder=False) for name in commit.deletions]
    done = api.create_commit(repo, operations, commit_message=_COMMIT_TITLE.format(device), parent_commit=remote.commit)
    if public and remote.is_private:
        api.update_repo_settings(repo, private=False)
    return str(done.commit_url)


class Unreachable(OlivepressError):
    """The Hub refused a request, or did not answer."""


@contextlib.contextmanager
def explained(repo: str) -> Iterator[None]:
    try:
        yield
    except OlivepressError:
        raise
    except Exception as error:  # Each HTTP library has its own errors for a network that is down.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403):
            message = f"The Hub refused the token for {repo}. Run `hf auth login` with one that may write there."
        elif status == 412:
            message = f"{repo} changed during the upload, so nothing was committed. Publish again."
        else:
            message = f"Publishing to {repo} broke off: {first_line(error.__cause__ or error)}. Run it again."
        raise Unreachable(message) from error
