"""Build a bundle, prove it, and only then put it in place."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from olivepress.basics import cache, memory, ownership, staging
from olivepress.basics.checks import Check, Verdict, require
from olivepress.basics.course import Course
from olivepress.basics.devices import CUDA, Device, device_named
from olivepress.basics.errors import OlivepressError, UsageError
from olivepress.basics.files import cache_root, files_in, key_of, overlap, write_text, writing_to
from olivepress.basics.licences import OF_ADAPTER
from olivepress.basics.progress import begin, following, logged, say
from olivepress.basics.source import Source
from olivepress.basics.toolchain import package_versions
from olivepress.bundle import manifest, plain
from olivepress.bundle.manifest import Manifest
from olivepress.commands.bundles import CALIBRATED_ON_QUESTIONS
from olivepress.interfaces import registry, sources
from olivepress.interfaces.family import Family
from olivepress.recipes import DRIVER, RecipeFolder, load_recipe
from olivepress.workflow.config import device_in

if TYPE_CHECKING:
    from olivepress.workflow.plan import Plan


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
    family: Family
    max_kl: float
    build_key: str
    samples: Sequence[Any]
    max_drop: float | None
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
    max_drop: float | None = None,
) -> Built:
    """Build `recipe` into `output`, by default bundles/<recipe>/<device>. Raises OlivepressError on failure."""
    from olivepress.workflow import plan as planning

    folder = load_recipe(recipe)
    target, configs = _device_and_configs(folder, device, config_dir)
    bundle = Path(output or Path("bundles", folder.name, target.name)).expanduser().resolve()
    if skip_export and (samples or max_size or effort):
        raise UsageError("--skip-export keeps a bundle's graphs. Nothing that shapes graphs goes with it.")
    with registry.recipe_in_use(folder.path), logged(f"build-{folder.name}-{target.name}-{key_of(str(bundle))[:6]}"):
        plan = planning.read_plan(folder.config_paths(configs), target, None if model is None else str(model))
        planning.apply_flags(plan, None if samples is None else Path(samples), max_size, effort)
        planning.validate(plan)
        contents = [config.content for config in plan.configs]
        source = sources.source_of(plan.main.source, plan.main.revision)
        family = plan.family(source)
        inputs = planning.named_files(contents, family.task)
        family.task.require_scoring(max_drop)
        given = plan.option("samples")
        rows = family.task.read_samples(Path(given)) if given else []
        _refuse_overlap(bundle, [source.folder, source.base.folder if source.base else None, cache_root(), *inputs])
        inputs += [folder.path / DRIVER, *registry.code_files(folder.path)]
        limit = folder.recipe.max_kl_uncalibrated if plan.option("effort") == "quick" else folder.recipe.max_kl
        limit = limit if max_kl is None else max_kl
        identity = [source.name, folder.name, contents, limit, skip_export, max_drop]
        build_key = key_of(sources.cache_key(source), planning.digest_of(inputs), identity)
        with staging.claim(bundle) as destination:
            existing = _replaceable(bundle)
            reused = _require_reusable(bundle, existing, target) if skip_export else None
            if reused:
                limit = max_kl or reused.max_kl
            elif existing and existing.build_key == build_key and existing.files.keys() <= files_in(bundle).keys():
                return Built(bundle, existing, was_up_to_date=True)
            request = _Request(folder, target, plan, source, family, limit, build_key, rows, max_drop, reused)
            cache.trim()
            try:
                return Built(bundle, _make(request, destination), was_up_to_date=False)
            finally:
                cache.trim()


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


def _require_reusable(bundle: Path, existing: Manifest | None, device: Device) -> Manifest:
    if existing is None:
        raise UsageError(f"--skip-export needs a bundle in {bundle}. Build it once without.")
    if existing.device != device.name:
        raise UsageError(f"The graphs in {bundle} are for {existing.device}, not {device.name}.")
    if missing := [name for name in existing.files if ".onnx" in name and not (bundle / name).exists()]:
        raise UsageError(f"{bundle / missing[0]} is missing. Build without --skip-export.")
    return existing


def _refuse_overlap(bundle: Path, inputs: list[Path | None]) -> None:
    for path in inputs:
        if path is not None and overlap(bundle, path):
            raise UsageError(f"The output {bundle} overlaps {path}, which the build reads. Choose another --output.")


def _replaceable(bundle: Path) -> Manifest | None:
    ownership.require_replaceable(bundle, manifest.record_of(bundle), "--output")
    return manifest.read(bundle)


def _make(request: _Request, destination: staging.Destination) -> Manifest:
    source = request.source
    family = request.family
    say(f"Building {source.name} for {request.device.name}")
    _say_if_gpu_goes_unused(request.device)
    request.recipe.require_model(source.config())
    family.require(source.describe())
    if source.base is None:  # An adapter may bring a tokenizer of its own.
        family.task.require_readable(source.describe())
    if source.folder is None:
        say("Fetching the weights")
    checkpoint = sources.checkpoint_of(source)
    # It imports PyTorch, which a refused model need not wait for.
    from olivepress.commands import forecast

    needs = forecast.forecast(request.plan, checkpoint, only_checks=bool(request.reused))
    with destination.staged() as stage, following(Course(needs.phases)):
        forecast.require_room(needs, stage, sources.cache_key(source))
        if not request.reused:
            say(str(needs))
        steps, configs, checks = _write_graphs(request, checkpoint, destination.folder, stage)
        begin(forecast.CHECKING)
        verdict = _prove(request, stage, checkpoint)
        checks += verdict.checks
        if (max_size := request.plan.option("max_size")) and verdict.figures:
            size = verdict.figures["megabytes"]
            checks.append(Check("size", size <= max_size, f"{size} MB (limit {max_size:g})"))
        _require_same_source(source)
        require(checks, "The new bundle was discarded, because it")
        made = Manifest(
            source=_named(source) | family.source_facts(source.config()),
            recipe=request.recipe.name,
            device=request.device.name,
            build_key=request.build_key,
            packages=package_versions(),
            max_kl=request.max_kl,
            figures=verdict.figures,
            checks=checks,
            replies=verdict.replies,
            steps=steps,
            family=family.name,
            configs=configs,
        )
        with writing_to(destination.folder):
            _describe(request, stage, made)
        # The user may have put something into the old bundle during the build.
        _replaceable(destination.folder)
    return made


def _prove(request: _Request, stage: Path, checkpoint: Path) -> Verdict:
    task = request.family.task
    questions = task.held_out(request.samples)
    if request.max_drop is not None and request.samples and not questions:
        say("No sample is a question that calibration left out, so --max-drop goes by the built-in questions")
    proof = task.proof(request.family, stage, checkpoint, request.max_kl, questions or None)
    proof.max_drop = request.max_drop
    proof.may_show_samples = False
    verdict = proof.run()
    if any(getattr(row, "is_scored", False) for row in request.samples):
        verdict.figures[CALIBRATED_ON_QUESTIONS] = True
    return verdict


def _named(source: Source) -> dict[str, str]:
    named = {"model": source.name, "revision": source.revision}
    return named | ({"base_model": source.base.name, "base_revision": source.base.revision} if source.base else {})


def _write_graphs(
    request: _Request, checkpoint: Path, bundle: Path, stage: Path
) -> tuple[dict[str, Any], dict[str, Any], list[Check]]:
    """Returns the passes' notes, the configs as they ran, and the checks of the export."""
    from olivepress.workflow import runner

    family = request.family
    if reused := request.reused:
        with writing_to(bundle):
            family.reconfigure(bundle, checkpoint, stage, request.device, request.plan.option("max_length"))
        return reused.steps, reused.configs, [check for check in reused.checks if "export" in check.name]
    cache_key = sources.cache_key(request.source)
    with runner.run_plan(request.plan, family.task, checkpoint, cache_key) as outcome, writing_to(bundle):
        family.gather(outcome.folders, checkpoint, stage)
        if plain.is_plain(stage):
            plain.write(stage, plain.read(stage) | {"device": request.device.name})
    checks = [Check(**check) for notes in outcome.notes.values() for check in notes.pop("checks", [])]
    return outcome.notes, outcome.configs, checks


def _describe(request: _Request, stage: Path, made: Manifest) -> None:
    """Add what a published bundle needs."""
    from olivepress.bundle import card, report
    from olivepress.bundle.contents import add_licence, describe_for_foundry, drop_local_paths
    from olivepress.checks import footprint

    memory.release()
    measured = footprint.measure(stage, made.figures["provider"], made.figures["threads"])
    made.figures["peak_megabytes"] = measured["peak_megabytes"]
    drop_local_paths(stage)
    describe_for_foundry(stage, request.source.name, made.device, request.family.task.takes_prompts)
    made.source |= add_licence(request.source.fetch(), stage)
    if request.source.base and (adapter := request.source.fetch_adapter()):
        made.source |= {f"adapter_{key}": terms for key, terms in add_licence(adapter, stage, OF_ADAPTER).items()}
    report.write(stage, made, request.family.task)
    write_text(stage / card.FILE, card.render(stage, {"": made}, request.family))
    manifest.write(stage, made)


def _require_same_source(source: Source) -> None:
    """A training run may save over the checkpoint during the build. What was cached from it is then unsound too."""
    if source.has_changed():
        with cache.entry("build", sources.cache_key(source)) as work:
            cache.remove(work)
        raise OlivepressError(f"{source.folder} changed during the build. Build it again.")


def _say_if_gpu_goes_unused(device: Device) -> None:
    if device is CUDA and shutil.which("nvidia-smi") and "onnxruntime-genai-cuda" not in package_versions():
        say(
            "No check will run on CUDA. For that: pip uninstall onnxruntime onnxruntime-genai && "
            'pip install "onnxruntime-gpu[cuda,cudnn]" onnxruntime-genai-cuda'
            + (", with NVIDIA's CUDA Toolkit" if os.name == "nt" else "")
        )
