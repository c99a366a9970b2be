"""What the first graphs of a bundle are fed in a trace, and how the later ones follow."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from olivepress.basics.clips import read_clips
from olivepress.basics.questions import read_questions
from olivepress.basics.samples import read_samples
from olivepress.bundle import plain
from olivepress.graph import io
from olivepress.graph.feeds import prompt_feeds
from olivepress.graph.seq2seq.assemble import DECODER_IDS
from olivepress.methods import probes, reference
from olivepress.methods.image.calibration import image_feeds
from olivepress.methods.seq2seq.source import teacher_forced
from olivepress.methods.speech.calibration import SpeechCalibration
from olivepress.methods.vision.calibration import ImageCalibration
from olivepress.runtime.sessions import Feeds

_TOKENS = 256


def first_values(bundle: Path, checkpoint: Path, samples: Path | None, count: int) -> list[Feeds]:
    task = plain.task_of(bundle)
    if task == "image":
        return image_feeds(bundle / io.GRAPH_FILE, count, samples)
    if task == "seq2seq":
        return teacher_forced(checkpoint, count, samples)
    if task == "text":
        tokenizer = reference.load_tokenizer(checkpoint)
        pieces = reference.cut_samples(read_samples(samples) if samples else probes.held_out()[:1], 4 * _TOKENS)
        encoded = (
            reference.encode(tokenizer, piece)[:_TOKENS] for piece in pieces[:: max(1, len(pieces) // count)][:count]
        )
        return [{"input_ids": np.array([ids])} for ids in encoded if ids]
    if task == "speech":
        windows = SpeechCalibration(checkpoint, samples).windows(
            min(count, len(read_clips(samples))) if samples else 2, seed=0
        )
    else:
        windows = list(
            ImageCalibration(checkpoint, samples).inputs(
                min(count, len(read_questions(samples))) if samples else 2, seed=0
            )
        )
    return [{name: np.asarray(x) for name, x in window.items()} for window in windows]


def in_running_order(names: Sequence[str]) -> list[str]:
    return sorted(names, key=lambda name: name.startswith("embedding") + 2 * name.startswith("decoder"))


def feeds_of(graph: ir.Graph, known: Feeds, head_size: int) -> Feeds:
    """`known` has the first values, and the outputs of the earlier graphs."""
    given = {name.replace("present", "past"): x for name, x in known.items()}
    if DECODER_IDS in given and any(value.name == "encoder_attention_mask" for value in graph.inputs):
        given |= {"input_ids": given[DECODER_IDS], "encoder_attention_mask": np.ones_like(given["input_ids"])}
    for value in (value for value in graph.inputs if value.name in given and len(value.shape or ()) == 2):
        # GenAI drops the batch from the audio's features on their way to the embedding graph.
        given[str(value.name)] = given[str(value.name)].reshape(-1, given[str(value.name)].shape[-1])
    return prompt_feeds(graph, given.pop("input_ids", np.zeros((1, 1))), head_size, **given)
