"""Prove an image classifier's bundle against its source."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from olivepress.basics.checks import Check, Verdict
from olivepress.basics.errors import UsageError, nearest
from olivepress.basics.examples import Example
from olivepress.basics.progress import track
from olivepress.bundle import contents
from olivepress.methods.half_checks import load_checked
from olivepress.methods.image import source
from olivepress.methods.image.calibration import require_images
from olivepress.methods.image.pictures import scene
from olivepress.methods.search.loss import RUINED, Reference
from olivepress.methods.vision.pictures import HELD_OUT_SEED
from olivepress.runtime import sessions
from olivepress.runtime.classifier import Classifier, Preprocessing

_BUILT_IN, _SHOWN, _ACCURACY_MARGIN, _EXACT = 24, 3, 0.03, 1e-6


def verify_image(
    bundle: Path, checkpoint: Path, max_kl: float, samples: Sequence[Example] | None = None, provider: str | None = None
) -> Verdict:
    preprocessing, run_source = Preprocessing.of(bundle), source.load_source(checkpoint)
    images: list[Callable[[], np.ndarray]] = [
        partial(preprocessing.read, Path(str(own.image))) for own in require_images(samples or [])
    ]
    images = images or [partial(preprocessing.pixels, scene(HELD_OUT_SEED + at)) for at in range(_BUILT_IN)]
    wanted = [run_source(read()[None]) for read in track(images, "Running the source model")]
    start, pixels = time.perf_counter(), images[0]()[None]
    source_rate = len([run_source(pixels) for _ in range(3)]) / (time.perf_counter() - start)
    limit = _EXACT if contents.is_exact(bundle) else max_kl

    def compare(model: Classifier, name: str, count: int) -> tuple[Check, float, list[int]]:
        reference = Reference([dict(zip(model.session.outputs, own, strict=True)) for own in wanted])
        losses, tops = [], []
        for at, read in enumerate(track(images[:count], "Comparing outputs")):
            losses.append(reference.loss(at, outputs := model.outputs(read())))
            tops.append(int(outputs[model.session.outputs[0]].argmax()))
        kl, measure = float(np.mean(losses)), "KL" if reference.is_logits else "relative squared error"
        detail = f"{measure} {kl:.4f} (limit {limit:g}) over {len(losses)} images"
        detail = "the outputs are infinite or NaN; does float16 overflow?" if RUINED in losses else detail
        return Check(name, kl <= limit and RUINED not in losses, detail, model.provider), kl, tops

    def load(folder: Path, own: str | None) -> Classifier:
        return Classifier(folder, sessions.device_for(folder, own))

    model, checks = load_checked(bundle, provider, load, lambda slow: [compare(slow, "float16 arithmetic", 1)[0]])
    (check, kl, ours), theirs = compare(model, "fidelity", len(images)), [int(own[0].argmax()) for own in wanted]
    figures: dict[str, Any] = {
        "megabytes": round(contents.megabytes(bundle), 2),
        "kl": round(kl, 5),
        "top1_agreement": round(float(np.mean(np.equal(ours, theirs))), 4),
        "images": len(images),
        "images_per_second": round(model.rate(), 1),
        "source_images_per_second": round(source_rate, 1),
        "provider": model.provider,
        "threads": sessions.default_threads(),
    }
    checks.append(check)
    if known := {at: _class_of(own.reference, model.labels) for at, own in enumerate(samples or ()) if own.reference}:
        own, other = (
            round(float(np.mean([side[at] in right for at, right in known.items()])), 4) for side in (ours, theirs)
        )
        figures |= {"accuracy": own, "source_accuracy": other}
        detail = f"{own:.1%} of {len(known)} labels are right; the source has {other:.1%}"
        checks.append(Check("accuracy", own >= other - max(_ACCURACY_MARGIN, 1.5 / len(known)), detail, model.provider))
    names = dict(enumerate(model.labels))
    shown = [
        {
            "prompt": Path(str(samples[at].image)).name if samples else f"picture {at + 1}",
            "bundle": names.get(a, str(a)),
            "source": names.get(b, str(b)),
        }
        for at, (a, b) in enumerate(zip(ours[:_SHOWN], theirs, strict=False))
    ]
    return Verdict(checks, figures, shown)


def _class_of(label: str, labels: Sequence[str]) -> list[int]:
    """By its name, one of its names between commas, or its number. ImageNet has two cranes."""
    wanted, names = (
        label.strip().lower(),
        [[own.strip().lower() for own in (name, *name.split(","))] for name in labels],
    )
    if found := [at for at, own in enumerate(names) if wanted in own]:
        return found
    if wanted.isdecimal() and (not labels or int(wanted) < len(labels)):
        return [int(wanted)]
    raise UsageError(
        f"The model has no class {label!r}. {nearest(label, [own for each in names for own in each])}"[:300]
    )
