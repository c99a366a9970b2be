"""Send a bundle to the Hugging Face Hub, or into an archive."""

import re
from pathlib import Path
from typing import Any

from olivepress.basics.errors import OlivepressError, UsageError
from olivepress.basics.progress import logged, say


def publish(
    bundle: str | Path,
    repo: str | None = None,
    archive: str | Path | None = None,
    public: bool = False,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Returns the `files` that go with their sizes, those `removed`, and where they went."""
    from olivepress.publishing import archive as archives
    from olivepress.publishing import shipment

    folder = Path(bundle).expanduser()
    if (repo is None) == (archive is None) or (public and repo is None):
        raise UsageError("Give either --repo, with or without --public, or --archive.")
    if repo is not None and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo, re.ASCII):
        raise UsageError(f"{repo!r} is no repository id. Write OWNER/NAME.")
    with logged("publish"):
        if archive is not None:
            archives.require_target(Path(archive).expanduser(), folder)
        made, files = shipment.prepare(folder)
        removed, target = list[str](), str(repo or archive)
        if repo is not None:
            files, removed, target = _to_hub(folder, made, files, repo, public, dry_run)
        elif not dry_run:
            archives.write(files, Path(target).expanduser())
    sizes = {name: archives.size_of(content) for name, content in files.items()}
    return {"target": target, "dry_run": dry_run, "public": public, "files": sizes, "removed": removed}


def _to_hub(bundle: Path, made: Any, files: Any, repo: str, public: bool, dry_run: bool) -> tuple[Any, list[str], str]:
    from olivepress.publishing import hub

    try:
        remote = hub.look(repo)
    except Exception as error:  # Each HTTP library has its own errors for a network that is down.
        if not dry_run or isinstance(error, OlivepressError):
            raise error if isinstance(error, OlivepressError) else hub.explain(repo, error) from error
        say(f"{repo} cannot be read from here, so this list takes it to be new.")
        remote = hub.Remote()
    commit = hub.plan(bundle, made, files, repo, remote, public)
    try:
        return (
            commit.additions,
            commit.deletions,
            repo if dry_run else hub.send(repo, remote, commit, made.device, public),
        )
    except Exception as error:
        raise hub.explain(repo, error) from error
