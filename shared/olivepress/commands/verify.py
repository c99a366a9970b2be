"""Check any GenAI bundle against its source."""

from pathlib import Path

from olivepress.basics.checks import Check, Verdict
from olivepress.basics.errors import OlivepressError, UsageError
from olivepress.basics.layouts import readable
from olivepress.basics.progress import logged
from olivepress.basics.source import Source
from olivepress.bundle import manifest, plain
from olivepress.bundle.manifest import Manifest
from olivepress.publishing.fetch import local_bundle
from olivepress.workflow.config import read_config
from olivepress.workflow.given_models import source_of
from olivepress.workflow.plan import READERS, device_in

# For bundles from other tools. Plain int4 rounding of a small model reaches 0.35, and a broken graph several nats.
DEFAULT_MAX_KL = 0.5


def verify(
    bundle: str | Path,
    model: str | Path | None = None,
    samples: str | Path | None = None,
    max_kl: float | None = None,
    provider: str | None = None,
) -> Verdict:
    """Every check with its outcome; see `passed`. `model` names the source where the bundle does not."""
    from olivepress.bundle import contents
    from olivepress.workflow.tasks import VERIFIERS

    task = plain.task_of(folder := local_bundle(bundle, provider))
    given = None if samples is None else READERS[task](Path(samples))
    recorded = manifest.read(folder)
    with logged("verify"):
        source = source_of_bundle(folder, recorded, model)
        try:
            contents.require_whole(folder)
        except OlivepressError as error:
            return Verdict([Check("files", False, str(error))])
        limit = max_kl if max_kl is not None else recorded.max_kl if recorded else DEFAULT_MAX_KL
        verdict = VERIFIERS[task](folder, readable(source.fetch()), limit, given, provider)
    changed = manifest.changed_files(folder, recorded) if recorded else []
    detail = f"changed since the build: {', '.join(changed)}" if changed else "all graphs and weights are whole"
    verdict.checks.insert(0, Check("files", not changed, detail))
    return verdict


def source_of_bundle(folder: Path, recorded: Manifest | None, model: str | Path | None) -> Source:
    if model is not None:
        if (path := Path(model)).suffix.lower() == ".json" and path.is_file():
            return source_of(read_config(path, device_in(path)).source)
        return source_of(str(model))
    if recorded is None:
        raise UsageError(f"{folder} has no {manifest.FILE}, so name its source with --model.")
    name, revision = recorded.source["model"], recorded.source["revision"]
    if revision.startswith("local-"):
        raise UsageError(f"{folder} was built from {name}, which is not on the Hub. Give its path with --model.")
    return Source(name, revision)
