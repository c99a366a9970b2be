"""Prove an image classifier's bundle against its source."""

import timeit
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from olivepress.basics.checks import Check, Verdict
from olivepress.basics.errors import UsageError, nearest
from olivepress.basics.progress import track
from olivepress.checks.proof import REPLIES_SHOWN, Proof, shown_replies
from olivepress.search.loss import RUINED, Reference
from olivepress.tasks.image import ImageFamily
from olivepress.tasks.image.model import Classifier, Preprocessing
from olivepress.tasks.image.samples import require_images, scene
from olivepress.tasks.vision.pictures import HELD_OUT_SEED

_BUILT_IN = 24
_TIMED_RUNS = 3
_ACCURACY_MARGIN = 0.03
_EXACT = 1e-6


class ImageProof(Proof):
    family: ImageFamily

    def record_source(self) -> None:
        preprocessing = Preprocessing.of(self.bundle)
        self.examples = require_images(self.samples or [])
        self.readers: list[Callable[[], np.ndarray]] = [
            partial(preprocessing.read, Path(str(example.image))) for example in self.examples
        ] or [partial(preprocessing.pixels, scene(HELD_OUT_SEED + index)) for index in range(_BUILT_IN)]
        source = self.family.load_source(self.checkpoint)
        self.wanted = [source(read()[None]) for read in track(self.readers, "Running the source model")]
        pixels = self.readers[0]()[None]
        self.source_rate = _TIMED_RUNS / timeit.timeit(lambda: source(pixels), number=_TIMED_RUNS)

    def _measure(self, model: Classifier, name: str, count: int) -> tuple[Check, float, list[int]]:
        """Also returns the mean loss and each image's top class."""
        reference = Reference([dict(zip(model.session.outputs, outputs, strict=True)) for outputs in self.wanted])
        losses = []
        classes = []
        for index, read in enumerate(track(self.readers[:count], "Comparing outputs")):
            outputs = model.outputs(read())
            losses.append(reference.loss(index, outputs))
            classes.append(int(outputs[model.session.outputs[0]].argmax()))
        loss = float(np.mean(losses))
        limit = _EXACT if self.kl_limit is None else self.max_kl
        if RUINED in losses:
            detail = "the outputs are infinite or NaN; does float16 overflow?"
        else:
            measure = "KL" if reference.is_logits else "relative squared error"
            detail = f"{measure} {loss:.4f} (limit {limit:g}) over {len(losses)} images"
        return Check(name, loss <= limit and RUINED not in losses, detail, model.provider), loss, classes

    def check_float16(self, model: Classifier) -> list[Check]:
        return [self._measure(model, "float16 arithmetic", 1)[0]]

    def compare(self, model: Classifier) -> Verdict:
        check, loss, classes = self._measure(model, "fidelity", len(self.readers))
        checks = [check]
        source_classes = [int(outputs[0].argmax()) for outputs in self.wanted]
        figures = {
            "kl": round(loss, 5),
            "top1_agreement": round(float(np.mean(np.equal(classes, source_classes))), 4),
            "images": len(classes),
            **self.rates(model, rounds=1),
            "source_images_per_second": round(self.source_rate, 1),
        }
        right = {
            index: _class_of(row.reference, model.labels) for index, row in enumerate(self.examples) if row.reference
        }
        if right:
            share, source_share = (
                round(float(np.mean([side[index] in allowed for index, allowed in right.items()])), 4)
                for side in (classes, source_classes)
            )
            figures |= {"accuracy": share, "source_accuracy": source_share}
            detail = f"{share:.1%} of {len(right)} labels are right; the source has {source_share:.1%}"
            margin = max(_ACCURACY_MARGIN, 1.5 / len(right))
            checks.append(Check("accuracy", share >= source_share - margin, detail, model.provider))
        names = [Path(str(example.image)).name for example in self.examples]
        names = names or [f"picture {index + 1}" for index in range(_BUILT_IN)]
        ours, theirs = (list(map(model.label, side)) for side in (classes, source_classes))
        return Verdict(checks, figures, shown_replies(names[:REPLIES_SHOWN], ours, theirs))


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
