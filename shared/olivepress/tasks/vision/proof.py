"""Prove a vision-language bundle against its source: as a text model, and then with images."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnxruntime_genai as og
import torch
from PIL import Image

from olivepress.basics.checks import Check, Verdict
from olivepress.basics.errors import first_line
from olivepress.basics.pictures import open_image
from olivepress.basics.progress import say, track
from olivepress.checks import fidelity, reference
from olivepress.checks.proof import shown_replies
from olivepress.graph.feeds import EMBEDS_INPUT
from olivepress.tasks.text.conversation import Conversation
from olivepress.tasks.text.model import TextModel
from olivepress.tasks.text.proof import TextProof
from olivepress.tasks.vision import pictures
from olivepress.tasks.vision.calibration import SHORT_SYSTEM, Preparer, greedy_reply, preparer_for
from olivepress.tasks.vision.samples import Question, accuracy

_ANSWER_TOKENS = 32
_FLOAT16_TOKENS = 2
_ACCURACY_MARGIN = 0.1
_PROMPT = "What is this a picture of?"
_ANSWER = "It shows a few things of different sizes, side by side, and"
# Relative errors of the features: float32 rounding, and 8 bits.
FEATURES_EXACT = 2e-3
_FEATURES_ALIKE = 0.2
_PIXEL_GAP = 0.02
_CHANGES_ALIKE = 0.5


class VisionProof(TextProof):
    def record_source(self) -> None:
        for question in self.samples or ():
            open_image(question.image)
        self.record_text(None)
        say("Showing images to the source model")
        self.preparer = preparer_for(self.checkpoint)
        exact = reference.load_exact(self.checkpoint)
        self.probes = record(exact, self.preparer)
        self.small_probes = record(exact, self.preparer, (2, 2))
        del exact
        self.source_answers = self._ask_source(self.samples) if self.samples else []

    def _ask_source(self, questions: Sequence[Question]) -> list[str]:
        model = reference.load_model(self.checkpoint, "auto")
        answers = []
        for question in track(questions, "Asking the source model"):
            inputs = self.preparer.inputs([open_image(question.image)], question.prompt)
            reply = greedy_reply(model, inputs, _ANSWER_TOKENS, self.stops)
            answers.append(self.tokenizer.decode(reply, skip_special_tokens=True))
        return answers

    def check_float16(self, model: TextModel) -> list[Check]:
        with_images = image_checks(model, self.small_probes, self.max_kl, _FLOAT16_TOKENS)[:2]
        renamed = [replace(check, name=f"float16 arithmetic, {check.name}") for check in with_images]
        return super().check_float16(model) + renamed

    def compare(self, model: TextModel) -> Verdict:
        verdict = super().compare(model)
        verdict.checks += image_checks(model, self.probes, self.kl_limit)
        verdict.checks += app_checks(model, self.probes[0], self.preparer.cell, self.preparer.longest_edge)
        if self.samples:
            self._score(verdict, model, self.samples)
        return verdict

    def _score(self, verdict: Verdict, model: TextModel, questions: Sequence[Question]) -> None:
        answers = []
        for question in track(questions, "Asking the bundle"):
            conversation = Conversation(model, None, _ANSWER_TOKENS, do_sample=False)
            answers.append("".join(conversation.stream(question.prompt, [question.image])))
        same = sum(ours.split() == theirs.split() for ours, theirs in zip(answers, self.source_answers, strict=True))
        share = accuracy(questions, answers)
        source_share = accuracy(questions, self.source_answers)
        verdict.figures |= {"accuracy": share, "source_accuracy": source_share}
        verdict.figures["same_reply"] = round(same / len(answers), 4)
        verdict.replies = shown_replies([question.prompt for question in questions], answers, self.source_answers)
        if share is not None and source_share is not None:
            count = sum(bool(question.answer) for question in questions)
            detail = f"{share:.1%} of {count} answers are right; the source has {source_share:.1%}"
            # With few questions, one answer alone is more than the margin.
            margin = max(_ACCURACY_MARGIN, 1.5 / count)
            verdict.checks.append(Check("accuracy", share >= source_share - margin, detail, model.provider))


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
