"""Send a bundle to the Hugging Face Hub, or into an archive."""

import re
from pathlib import Path
from typing import Any

from olivepress.basics.errors import UsageError
from olivepress.basics.progress import logged, say
from olivepress.commands.bundles import found_bundle
from olivepress.interfaces.family import Family


def publish(
    bundle: str | Path,
    repo: str | None = None,
    archive: str | Path | None = None,
    public: bool = False,
    dry_run: bool = False,
    recipe: str | Path | None = None,
) -> dict[str, Any]:
    """Returns the `target`, the `files` that go with their sizes, those `removed`, and those `exposed` by `public`."""
    from olivepress.publishing import archive as archives
    from olivepress.publishing import upload_plan

    folder = Path(bundle).expanduser()
    if (repo is None) == (archive is None) or (public and repo is None):
        raise UsageError("Give either --repo, with or without --public, or --archive.")
    if repo is not None and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo, re.ASCII):
        raise UsageError(f"{repo!r} is no repository id. Write OWNER/NAME.")
    with found_bundle(folder, recipe=recipe) as (_, family), logged("publish"):
        if archive is not None:
            archives.require_target(Path(archive).expanduser(), folder)
        made, files = upload_plan.prepare(folder, family)
        done: dict[str, Any] = {"target": str(repo or archive), "removed": [], "exposed": []}
        if repo is not None:
            files, done = _to_hub(folder, family, made, files, repo, public, dry_run)
        elif not dry_run:
            archives.write(files, Path(done["target"]).expanduser())
    sizes = {name: archives.size_of(content) for name, content in files.items()}
    return done | {"dry_run": dry_run, "public": public, "files": sizes}


def _to_hub(
    bundle: Path, family: Family, made: Any, files: Any, repo: str, public: bool, dry_run: bool
) -> tuple[Any, dict[str, Any]]:
    from olivepress.publishing import hub

    try:
        with hub.explained(repo):
            remote = hub.look(repo)
    except hub.Unreachable:
        if not dry_run:
            raise
        say(f"{repo} cannot be read from here, so this list takes it to be new.")
        remote = hub.Remote(repo)
    with hub.explained(repo):
        commit = hub.plan(bundle, family, made, files, remote, public)
        target = repo if dry_run else hub.send(remote, commit, made.device, public)
    return commit.additions, {"target": target, "removed": commit.deletions, "exposed": commit.exposed}
