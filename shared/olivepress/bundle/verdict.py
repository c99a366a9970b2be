"""What a bundle's figures mean, in words."""

import math
from typing import TYPE_CHECKING

from olivepress.bundle.manifest import Manifest

if TYPE_CHECKING:
    from olivepress.interfaces.task import Task

_ASKED = {"built-in": "built-in questions", "samples": "of your questions that it was not calibrated on"}


def verdict_in_words(manifest: Manifest, task: Task) -> list[str]:
    figures = manifest.figures
    size = f"It passed all {len(manifest.checks)} checks. It takes {figures['megabytes']:.1f} MB"
    if original := figures.get("source_megabytes"):
        size += f", which is {figures['megabytes'] / original:.0%} of the source's {original:.1f} MB"
    # KL is the mean log ratio of the two probabilities, over what the source would choose.
    kept = math.exp(-figures["kl"])
    meaning = f"the source's choices keep {kept:.1%} of their probability, on average"
    sentences = [f"{size}.", f"A KL of {figures['kl']:.3g} means that {meaning}. {task.in_practice(figures)}"]
    if "answers" in figures:
        low, high = (100 * end for end in figures["accuracy_interval"])
        judgement = "a real loss" if high < 0 else "a real gain" if low > 0 else "within chance"
        sentences.append(
            f"On {figures['answers']} {_ASKED[figures['answered']]}, it gets {figures['accuracy']:.0%} right and the "
            f"source {figures['source_accuracy']:.0%}: {figures['answers_lost']} lost, {figures['answers_gained']} "
            f"gained. That is {judgement} ({low:+.0f} to {high:+.0f} points, with 95% confidence)."
        )
    return sentences
