"""Check any bundle against its source."""

from pathlib import Path

from olivepress.basics.checks import Check, Verdict
from olivepress.basics.errors import OlivepressError
from olivepress.basics.progress import logged
from olivepress.bundle import manifest
from olivepress.commands.bundles import found_bundle, source_of_bundle, unseen_samples
from olivepress.interfaces.sources import checkpoint_of


def verify(
    bundle: str | Path,
    model: str | Path | None = None,
    samples: str | Path | None = None,
    max_kl: float | None = None,
    provider: str | None = None,
    recipe: str | Path | None = None,
    max_drop: float | None = None,
) -> Verdict:
    """Every check with its outcome; see `passed`. `model` names the source where the bundle does not."""
    from olivepress.bundle import contents
    from olivepress.checks.limits import default_max_kl

    with found_bundle(bundle, provider, recipe) as (folder, family), logged("verify"):
        family.task.require_scoring(max_drop)
        rows = unseen_samples([folder], family.task, samples)
        recorded = manifest.read(folder)
        source = source_of_bundle(folder, model)
        try:
            contents.require_whole(folder)
        except OlivepressError as error:
            return Verdict([Check("files", False, str(error))])
        if max_kl is None:
            max_kl = recorded.max_kl if recorded else default_max_kl(folder, family.task.max_kl)
        proof = family.task.proof(family, folder, checkpoint_of(source), max_kl, rows)
        proof.max_drop = max_drop
        verdict = proof.run(provider)
    changed = manifest.changed_files(folder, recorded) if recorded else []
    detail = f"changed since the build: {', '.join(changed)}" if changed else "all graphs and weights are whole"
    verdict.checks.insert(0, Check("files", not changed, detail))
    return verdict
