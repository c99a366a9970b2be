"""Prove a vision-language bundle against its source: as a text model, and then with images."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnxruntime_genai as og
import torch
from PIL import Image

from olivepress.basics.checks import Check, Verdict
from olivepress.basics.errors import first_line
from olivepress.basics.pictures import open_image
from olivepress.basics.progress import doing, track
from olivepress.checks import fidelity
from olivepress.checks.accuracy import drop_check, lenient_drop
from olivepress.checks.proof import shown_replies
from olivepress.graph.feeds import EMBEDS_INPUT
from olivepress.tasks.text.answers import Asked, encode_question
from olivepress.tasks.text.model import TextModel
from olivepress.tasks.text.proof import TextProof
from olivepress.tasks.text.questions import Question
from olivepress.tasks.vision import pictures
from olivepress.tasks.vision.calibration import SHORT_SYSTEM, Preparer, preparer_for

_FLOAT16_TOKENS = 2
_MOST_DROP = 10
_PROMPT = "What is this a picture of?"
_ANSWER = "It shows a few things of different sizes, side by side, and"
# Relative errors of the features: float32 rounding, and 8 bits.
FEATURES_EXACT = 2e-3
_FEATURES_ALIKE = 0.2
_PIXEL_GAP = 0.02
_CHANGES_ALIKE = 0.5


class VisionProof(TextProof):
    def record_all(self) -> None:
        for question in self.samples or ():
            open_image(question.image)
        self.preparer = preparer_for(self.checkpoint)
        self.record_text(None)
        self.record_answers(self.samples or [])
        doing("Showing images to the source model")
        self.probes, self.small_probes = self.remembered(
            "images", lambda: (record(self.source, self.preparer), record(self.source, self.preparer, (2, 2)))
        )

    def encode(self, question: Question, model: TextModel | None = None) -> Asked:
        if question.image is None:
            return super().encode(question)
        image = open_image(question.image)
        inputs = self.preparer.inputs([image], question.prompt)
        asked = encode_question(question, self.tokenizer, inputs.pop("input_ids")[0].tolist())
        return replace(asked, extras=inputs, pixels=[model.images.pixels(image)] if model else [])

    def check_float16(self, model: TextModel) -> list[Check]:
        with_images = image_checks(model, self.small_probes, self.max_kl, _FLOAT16_TOKENS)[:2]
        renamed = [replace(check, name=f"float16 arithmetic, {check.name}") for check in with_images]
        return super().check_float16(model) + renamed

    def compare(self, model: TextModel) -> Verdict:
        verdict = super().compare(model)
        verdict.checks += image_checks(model, self.probes, self.kl_limit)
        verdict.checks += app_checks(model, self.probes[0], self.preparer.cell, self.preparer.longest_edge)
        return verdict

    def score(self, verdict: Verdict, model: TextModel) -> list[str]:
        answers = super().score(verdict, model)
        if self.samples:
            same = [ours.split() == theirs.split() for ours, theirs in zip(answers, self.source_answers, strict=True)]
            verdict.figures["same_reply"] = round(float(np.mean(same)), 4)
            if self.may_show_samples:
                verdict.replies = shown_replies([row.shown for row in self.samples], answers, self.source_answers)
            if self.max_drop is None and (count := verdict.figures.get("answers")):
                verdict.checks.append(drop_check(verdict.figures, lenient_drop(_MOST_DROP, count), model.provider))
        return answers


@dataclass
class Probe:
    """What the source makes of an image, with a fixed answer fed to it."""

    image: Image.Image
    ids: list[int]
    first: int
    pixels: np.ndarray
    features: np.ndarray
    logits: np.ndarray


@torch.inference_mode()
def record(model: Any, preparer: Preparer, cells: tuple[int, int] = (9, 7)) -> list[Probe]:
    """Two images of one size, which also needs no resizing."""
    size = (cells[0] * preparer.cell, cells[1] * preparer.cell)
    answer = preparer.tokenizer(_ANSWER, add_special_tokens=False).input_ids[:16]
    probes = []
    for kind in (0, 2):
        image = pictures.picture(pictures.HELD_OUT_SEED + kind, size)
        inputs = preparer.inputs([image], _PROMPT, SHORT_SYSTEM)
        ids = inputs["input_ids"][0].tolist() + answer
        logits = model(**inputs | {"input_ids": torch.tensor([ids])}, logits_to_keep=len(answer) + 1).logits[0]
        tensors = (inputs["pixel_values"][0], preparer.image_features(model, inputs), logits)
        probes.append(Probe(image, ids, len(ids) - len(answer) - 1, *(tensor.float().numpy() for tensor in tensors)))
    return probes


def image_checks(model: TextModel, probes: list[Probe], max_kl: float | None, limit: int | None = None) -> list[Check]:
    """Without `max_kl`, the bundle must match to within rounding. `limit` is of the tokens for each image."""
    errors = []
    logits = []
    for probe in track(probes, "Comparing what the images give"):
        generator = model.greedy(len(probe.ids) + 1)
        steps = model.logits_from(generator, probe.ids, probe.first, [model.images.pixels(probe.image)])
        rows = [next(steps)]
        features = generator.get_input(EMBEDS_INPUT)[0, np.equal(probe.ids[: probe.first + 1], model.images.token)]
        errors.append(np.linalg.norm(features - probe.features) / np.linalg.norm(probe.features))
        logits.append(np.array(rows + [next(steps) for _ in probe.logits[1:limit]]))
    source_logits = [probe.logits[:limit] for probe in probes]
    distance = fidelity.distance_of(zip(np.concatenate(source_logits), np.concatenate(logits), strict=True))
    error = np.max(errors)
    allowed = FEATURES_EXACT if max_kl is None else _FEATURES_ALIKE
    name = "export vision features" if max_kl is None else "vision features"
    return [
        Check(name, bool(error <= allowed), f"within {error:.2%} of PyTorch's (limit {allowed:.1%})", model.provider),
        fidelity.parity_or_kl_check(distance, max_kl, model.provider, " with an image"),
        _change_check(model, logits, source_logits),
    ]


def _change_check(model: TextModel, ours: list[np.ndarray], theirs: list[np.ndarray]) -> Check:
    """A bundle that ignores its image can still be close to the source, because the text decides so much."""
    changes = [(first - second) - (first - second).mean(1, keepdims=True) for first, second in (ours, theirs)]
    alike = float(np.vdot(*changes) / (np.prod(list(map(np.linalg.norm, changes))) + 1e-30))
    detail = f"another image changes the logits as it does the source's, with correlation {alike:.2f}"
    return Check("images matter", alike >= _CHANGES_ALIKE, f"{detail} (at least {_CHANGES_ALIKE})", model.provider)


def app_checks(model: TextModel, probe: Probe, cell: int, longest_edge: int) -> Iterator[Check]:
    """What an app gets from GenAI's own image processor."""
    processor = model.model.create_multimodal_processor()

    def prepared(image: Image.Image) -> og.NamedTensors:
        file = io.BytesIO()
        image.save(file, "png")
        return processor(f"{model.images.placeholder}Hello", images=og.Images.open_bytes(file.getvalue()))

    got = prepared(probe.image)["pixel_values"].as_numpy()[0]
    gap = np.abs(got - probe.pixels).max() if got.shape == probe.pixels.shape else np.inf
    detail = f"GenAI's pixels differ from transformers' by up to {gap:.1e} (limit {_PIXEL_GAP})"
    if _PIXEL_GAP < gap < np.inf and np.corrcoef(got[2].ravel(), probe.pixels[0].ravel())[0, 1] > 0.99:
        detail += "; red and blue are swapped"
    yield Check("colours", bool(gap <= _PIXEL_GAP), detail)
    # GenAI leaves a narrow image taller than transformers ever would.
    tall = prepared(probe.image.resize((cell, longest_edge + 2 * cell)))
    try:
        model.greedy(tall["input_ids"].as_numpy().size + 2).set_inputs(tall)
    except RuntimeError as error:
        yield Check("portraits", False, f"a tall image fails: {first_line(error)[:200]}", model.provider)
    else:
        yield Check("portraits", True, f"an image taller than {longest_edge} pixels runs", model.provider)
