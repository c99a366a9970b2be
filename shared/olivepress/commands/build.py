"""Build a bundle, prove it, and only then put it in place."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from olivepress.basics import cache, memory, ownership, staging
from olivepress.basics.checks import Check, require
from olivepress.basics.devices import CUDA, Device, device_named
from olivepress.basics.errors import OlivepressError, UsageError
from olivepress.basics.files import (
    cache_root,
    file_digest,
    files_in,
    key_of,
    overlap,
    read_json,
    remembered_digest,
    write_text,
    writing_to,
)
from olivepress.basics.layouts import readable
from olivepress.basics.progress import logged, say
from olivepress.basics.source import Source, local_revision
from olivepress.basics.toolchain import package_versions, toolchain_key
from olivepress.bundle import manifest
from olivepress.bundle.manifest import Manifest
from olivepress.recipes import RecipeFolder, load_recipe
from olivepress.workflow.given_models import source_of
from olivepress.workflow.plan import Plan, apply_flags, device_in, read_plan


@dataclass
class Built:
    path: Path
    manifest: Manifest
    was_up_to_date: bool


@dataclass
class _Request:
    recipe: RecipeFolder
    device: Device
    plan: Plan
    source: Source
    max_kl: float
    cache_key: str
    build_key: str
    reused: Manifest | None
    """That of the bundle whose graphs are kept."""


def build(
    recipe: str | Path,
    device: str | None = None,
    model: str | Path | None = None,
    output: str | Path | None = None,
    samples: str | Path | None = None,
    max_size: float | None = None,
    effort: str | None = None,
    max_kl: float | None = None,
    config_dir: str | Path | None = None,
    skip_export: bool = False,
) -> Built:
    """Build `recipe` into `output`, by default bundles/<recipe>/<device>. Raises OlivepressError on failure."""
    folder = load_recipe(recipe)
    target, configs = _device_and_configs(folder, device, config_dir)
    plan = read_plan(folder.config_paths(configs), target, None if model is None else str(model))
    if skip_export and (plan.task != "vision" or samples or max_size or effort):
        raise UsageError(
            "--skip-export keeps the graphs of a vision-language bundle. Nothing that shapes graphs goes with it."
        )
    apply_flags(plan, None if samples is None else Path(samples), max_size, effort)
    config, sample_files, given_kl = plan.main, plan.sample_files(), max_kl
    if max_kl is None:
        is_quick = any(step.get("effort") == "quick" for step in plan.quantizers())
        max_kl = folder.recipe.max_kl_uncalibrated if is_quick else folder.recipe.max_kl
    bundle = Path(output or Path("bundles", folder.name, target.name)).expanduser().resolve()

    with logged(f"build-{folder.name}-{target.name}-{key_of(str(bundle))[:6]}"):
        _validate(plan)
        source = source_of(config.source, config.revision)
        _refuse_overlap(bundle, [source.folder, cache_root(), *sample_files])
        cache_key = key_of(source.revision, toolchain_key())
        inputs = [*sorted(folder.path.glob("*.py")), *sorted(config.path.parent.glob("*.py"))]
        digests = [*map(file_digest, inputs), *map(remembered_digest, sample_files)]
        build_key = key_of(
            cache_key, source.name, folder.name, [own.content for own in plan.configs], max_kl, digests, skip_export
        )
        with staging.claim(bundle) as destination:
            existing = _replaceable(bundle)
            if skip_export:
                _require_reusable(bundle, existing, target)
                max_kl = given_kl or (existing.max_kl if existing else max_kl)
            elif existing and existing.build_key == build_key and existing.files.keys() <= files_in(bundle).keys():
                return Built(bundle, existing, was_up_to_date=True)
            request = _Request(
                folder, target, plan, source, max_kl, cache_key, build_key, existing if skip_export else None
            )
            return Built(bundle, _make(request, destination), was_up_to_date=False)


def _validate(plan: Plan) -> None:
    """Before any download. The outcome is remembered, so that an up-to-date build does not wait for Olive."""
    if not (note := cache_root() / "digests" / key_of(toolchain_key(), [own.content for own in plan.configs])).exists():
        from olivepress.workflow import runner

        for config in plan.configs:
            runner.validate(config)
        note.parent.mkdir(parents=True, exist_ok=True)
        note.touch()


def _device_and_configs(folder: RecipeFolder, device: str | None, config_dir: str | Path | None) -> tuple[Device, Path]:
    """`config_dir` is a path, or a folder of the recipe."""
    if config_dir is None:
        target = device_named(device or "cpu")
        return target, folder.config_path(target).parent
    given = Path(config_dir).expanduser().absolute()
    configs = given if (given / folder.recipe.config).is_file() else folder.path / config_dir
    target = device_in(configs / folder.recipe.config)
    if device is not None and device_named(device) is not target:
        raise UsageError(f"--device {device} contradicts {config_dir}, whose configs are for {target.name}.")
    return target, configs


def _require_reusable(bundle: Path, existing: Manifest | None, device: Device) -> None:
    if existing is None or not any(name.startswith("vision/") for name in existing.files):
        raise UsageError(f"--skip-export needs a vision-language bundle in {bundle}. Build it once without.")
    if existing.device != device.name:
        raise UsageError(f"The graphs in {bundle} are for {existing.device}, not {device.name}.")
    if changed := [name for name in manifest.changed_files(bundle, existing) if ".onnx" in name]:
        raise UsageError(f"{bundle / changed[0]} is missing. Build without --skip-export.")


def _refuse_overlap(bundle: Path, inputs: list[Path | None]) -> None:
    for path in inputs:
        if path is not None and overlap(bundle, path):
            raise UsageError(f"The output {bundle} overlaps {path}, which the build reads. Choose another --output.")


def _replaceable(bundle: Path) -> Manifest | None:
    ownership.require_replaceable(bundle, manifest.record_of(bundle), "--output")
    return manifest.read(bundle)


def _say_if_gpu_goes_unused(device: Device) -> None:
    if device is CUDA and shutil.which("nvidia-smi") and "onnxruntime-genai-cuda" not in package_versions():
        say(
            "No check will run on CUDA. For that: pip uninstall onnxruntime onnxruntime-genai && "
            'pip install "onnxruntime-gpu[cuda,cudnn]" onnxruntime-genai-cuda'
            + (", with NVIDIA's CUDA Toolkit" if os.name == "nt" else "")
        )


def _make(request: _Request, destination: staging.Destination) -> Manifest:
    bundle = destination.folder
    _say_if_gpu_goes_unused(request.device)
    say(f"Building {request.source.name} for {request.device.name}")
    # These take seconds to import, which a build that is up to date should not pay.
    from olivepress.bundle import card, report
    from olivepress.workflow import exports, runner, tasks

    plan = request.plan
    description = request.source.describe()
    request.recipe.require_model(read_json(description / "config.json"))
    exports.EXPORTERS[plan.exporter].require(description)
    if request.source.folder is None:
        say("Fetching the weights")
    checkpoint = readable(request.source.fetch())

    with destination.staged() as stage:
        if request.reused:
            with writing_to(bundle):
                tasks.reconfigure(plan, request.device, bundle, checkpoint, stage)
            notes, checks = request.reused.steps, [own for own in request.reused.checks if "export" in own.name]
        else:
            with runner.run_plan(plan, checkpoint, request.cache_key) as (folders, notes), writing_to(bundle):
                tasks.gather(plan, folders, checkpoint, stage)
            checks = [Check(**check) for step in notes.values() for check in step.pop("checks", [])]
        verdict = tasks.VERIFIERS[plan.task](stage, checkpoint, request.max_kl)
        checks += [*verdict.checks, *_size_checks(plan, verdict.figures)]
        _require_same_source(request)
        require(checks, "The new bundle was discarded, because it")
        with writing_to(bundle):
            terms = _finish(request, stage, verdict.figures)
        made = Manifest(
            source={"model": request.source.name, "revision": request.source.revision, **terms},
            recipe=request.recipe.name,
            device=request.device.name,
            build_key=request.build_key,
            packages=package_versions(),
            max_kl=request.max_kl,
            figures=verdict.figures,
            checks=checks,
            replies=verdict.replies,
            steps=notes,
        )
        with writing_to(bundle):
            report.write(stage, made)
            write_text(stage / card.FILE, card.render(stage, {"": made}))
            manifest.write(stage, made)
        # The user may have put something into the old bundle during the build.
        _replaceable(bundle)
    return made


def _require_same_source(request: _Request) -> None:
    """A training run may save over the checkpoint during the build. What was cached from it is then unsound too."""
    folder = request.source.folder
    if folder is not None and folder.is_dir() and local_revision(folder) != request.source.revision:
        with cache.entry("build", request.cache_key) as work:
            cache.remove(work)
        raise OlivepressError(f"{folder} changed during the build. Build it again.")


def _finish(request: _Request, stage: Path, figures: dict[str, Any]) -> dict[str, str]:
    """Add what a published bundle needs. Returns the source's licence."""
    from olivepress.bundle import extras
    from olivepress.runtime import footprint

    memory.release()
    figures["peak_megabytes"] = footprint.measure(stage, figures["provider"], figures["threads"])["peak_megabytes"]
    extras.drop_local_paths(stage)
    extras.describe_for_foundry(stage, request.source.name, request.device.name)
    return extras.add_licence(request.source.fetch(), stage)


def _size_checks(plan: Plan, figures: dict[str, Any]) -> list[Check]:
    limits = [step["max_size"] for step in plan.main.passes_of_type("QuantizeWeights") if step.get("max_size")]
    size = figures["megabytes"]
    return [Check("size", size <= limit, f"{size} MB (limit {limit:g})") for limit in limits]
