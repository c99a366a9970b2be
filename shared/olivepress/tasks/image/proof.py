"""Prove an image classifier's bundle against its source."""

import functools
import timeit
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
from PIL import Image

from olivepress.basics.checks import Check, Verdict
from olivepress.basics.errors import UsageError, nearest
from olivepress.basics.pictures import open_image
from olivepress.basics.progress import track
from olivepress.checks.accuracy import accuracy_figures, drop_check, lenient_drop
from olivepress.checks.proof import Proof, shown_replies
from olivepress.checks.settings import differences, settings_check
from olivepress.search.loss import RUINED, Reference
from olivepress.tasks.image import ImageFamily
from olivepress.tasks.image.model import Classifier, Preprocessing, class_logits
from olivepress.tasks.image.samples import require_images, scene
from olivepress.tasks.vision.pictures import HELD_OUT_SEED

_BUILT_IN = 48
# Width and height. Square pictures would hide a wrong resize.
_SHAPES = ((400, 300), (300, 400), (320, 320))
_TIMED_RUNS = 3
_MOST_DROP = 3
_EXACT = 1e-6
_LEAST_AGREEMENT = 0.85
# The share of the differences between pictures that may be lost. A model that ignores its picture loses all.
_MOST_LOST = 0.5
_FEWEST_FOR_SHARES = 8


class ImageProof(Proof):
    family: ImageFamily

    def record_source(self) -> None:
        self.stated = self.family.source_settings(self.checkpoint)
        own = self.stated.get("preprocessing")
        preprocessing = Preprocessing(**own) if own else Preprocessing.of(self.bundle)
        self.examples = require_images(self.samples or [])
        self.count = len(self.examples) or _BUILT_IN
        source = self.family.load_source(self.checkpoint)
        pictures = map(self._picture, track(range(self.count), "Running the source model"))
        self.wanted = [source(preprocessing.pixels(picture)[None]) for picture in pictures]
        pixels = preprocessing.pixels(self._picture(0))[None]
        self.source_rate = _TIMED_RUNS / timeit.timeit(lambda: source(pixels), number=_TIMED_RUNS)

    def _picture(self, index: int) -> Image.Image:
        if self.examples:
            return open_image(Path(str(self.examples[index].image)))
        return _built_in(index)

    def _outputs(self, model: Classifier, count: int) -> list[list[np.ndarray]]:
        pictures = map(self._picture, track(range(count), "Comparing outputs"))
        return [list(model.outputs(model.preprocessing.pixels(picture)).values()) for picture in pictures]

    def _fidelity(self, name: str, got: list[list[np.ndarray]], provider: str) -> tuple[Check, float]:
        reference = Reference(list(map(_named, self.wanted)))
        losses = [reference.loss(index, _named(outputs)) for index, outputs in enumerate(got)]
        loss = float(np.mean(losses))
        limit = _EXACT if self.kl_limit is None else self.max_kl
        if RUINED in losses:
            detail = "the outputs are infinite or NaN; does float16 overflow?"
        else:
            detail = f"{reference.measure} {loss:.4f} (limit {limit:g}) over {len(losses)} images"
        return Check(name, loss <= limit and RUINED not in losses, detail, provider), loss

    def check_float16(self, model: Classifier) -> list[Check]:
        return [self._fidelity("float16 arithmetic", self._outputs(model, 1), model.provider)[0]]

    def compare(self, model: Classifier) -> Verdict:
        checks = []
        if self.stated:
            faults = [*differences(asdict(model.preprocessing), self.stated.get("preprocessing", {}))]
            faults += differences({"labels": model.labels}, {"labels": self.stated.get("labels", model.labels)})
            checks.append(settings_check(" and ".join(self.stated), faults))
            if model.preprocessing.size != self.stated.get("preprocessing", {}).get("size", model.preprocessing.size):
                return Verdict(checks)
        got = self._outputs(model, self.count)
        check, loss = self._fidelity("fidelity", got, model.provider)
        checks.append(check)
        classes, source_classes = ([int(outputs[0].argmax()) for outputs in side] for side in (got, self.wanted))
        agreement = float(np.mean(np.equal(classes, source_classes)))
        if class_logits(self.wanted[0]) is not None and self.count >= _FEWEST_FOR_SHARES and loss < RUINED:
            ours, theirs = (np.array(list(map(class_logits, side))) for side in (got, self.wanted))
            checks += [_top_class_check(ours, theirs, model.provider), _picture_check(ours, theirs, model.provider)]
        figures = {
            "kl": round(loss, 5),
            "top1_agreement": round(agreement, 4),
            "images": self.count,
            **self.rates(model, rounds=1),
            "source_images_per_second": round(self.source_rate, 1),
        }
        labels = self.stated.get("labels", model.labels)
        right = {index: _class_of(row.reference, labels) for index, row in enumerate(self.examples) if row.reference}
        if right:
            marks = ([side[index] in allowed for index, allowed in right.items()] for side in (classes, source_classes))
            figures |= accuracy_figures(*marks)
            checks.append(drop_check(figures, lenient_drop(_MOST_DROP, len(right)), model.provider))
        names = [Path(str(example.image)).name for example in self.examples]
        names = names or [f"picture {index + 1}" for index in range(_BUILT_IN)]
        source_names = [labels[index] if index < len(labels) else str(index) for index in source_classes]
        return Verdict(checks, figures, shown_replies(names, list(map(model.label, classes)), source_names))


@functools.cache
def _built_in(index: int) -> Image.Image:
    return scene(HELD_OUT_SEED + index).resize(_SHAPES[index % len(_SHAPES)])


def _named(outputs: list[np.ndarray]) -> dict[str, np.ndarray]:
    logits = class_logits(outputs)
    return {str(place): output for place, output in enumerate(outputs)} if logits is None else {"logits": logits}


def _top_class_check(ours: np.ndarray, theirs: np.ndarray, provider: str) -> Check:
    """On the half of the pictures that the source is surest of. Between near equals, any rounding may choose."""
    second, best = np.sort(theirs)[:, -2:].T if theirs.shape[1] > 1 else (theirs[:, 0], theirs[:, 0])
    surest = np.argsort(second - best, kind="stable")[: len(theirs) // 2]
    share = float(np.mean(ours[surest].argmax(1) == theirs[surest].argmax(1)))
    detail = f"the same on {share:.0%} of the {len(surest)} pictures that the source is surest of"
    return Check("top class", share >= _LEAST_AGREEMENT, f"{detail} (at least {_LEAST_AGREEMENT:.0%})", provider)


def _picture_check(ours: np.ndarray, theirs: np.ndarray, provider: str) -> Check:
    """A source that is unsure of every picture is close, by KL, to a model that ignores them."""
    got, want = (side - side.mean(0) - (side - side.mean(0)).mean(1, keepdims=True) for side in (ours, theirs))
    lost = float(np.linalg.norm(got - want) / (np.linalg.norm(want) + 1e-30))
    detail = f"the scores' changes from picture to picture are within {lost:.0%} of the source's"
    return Check("images matter", lost <= _MOST_LOST, f"{detail} (limit {_MOST_LOST:.0%})", provider)


def _class_of(label: str, labels: Sequence[str]) -> list[int]:
    """By its name, one of its names between commas, or its number. ImageNet has two cranes."""
    wanted = label.strip().lower()
    aliases = [[alias.strip().lower() for alias in (name, *name.split(","))] for name in labels]
    if classes := [index for index, names in enumerate(aliases) if wanted in names]:
        return classes
    if wanted.isdecimal() and (not labels or int(wanted) < len(labels)):
        return [int(wanted)]
    known = [name for names in aliases for name in names]
    raise UsageError(f"The model has no class {label!r}. {nearest(label, known)}"[:300])
