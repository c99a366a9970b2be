"""Choose the padding positions that a Whisper encoder must keep, and fit their offsets."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from scipy.ndimage import median_filter
from torch import Tensor

from olivepress.basics.divergence import mean_kl
from olivepress.basics.progress import doing
from olivepress.families.whisper import thin
from olivepress.families.whisper.assemble import POSITIONS, attentions
from olivepress.families.whisper.source import WhisperSource
from olivepress.graph import edit
from olivepress.graph.edit import operand
from olivepress.quantize.matrices import find_matrices
from olivepress.quantize.program import Program, Tensors, window_feeds
from olivepress.runtime.processors import best_device, fast_dtype
from olivepress.tasks.speech import audio
from olivepress.tasks.speech.calibration import written_windows
from olivepress.tasks.speech.decoding import Attempt, Language
from olivepress.tasks.speech.samples import CALIBRATION, read_clips

# Of the built-in clips: one short enough to show all the padding, and three to check the result on.
_FITTED = 1
_CHECKED = (3, 5, 8)
_NEIGHBOURHOOD = 101


@torch.no_grad()
def thin_padding(graph: ir.Graph, checkpoint: Path, sinks: int, stride: int) -> dict[str, Any]:
    """Edits `graph`. The notes have the KL that this alone causes."""
    fitted, *checked = (window_feeds(graph, window) for window in _windows(checkpoint))
    doing("Thinning the padding")
    whole = _program(graph)
    attention, streams = _observe(whole, fitted)
    before = _logits(whole, checked)
    counts = _choose(attention, sinks, stride)
    corrections = thin.thin_padding(graph, counts)
    thinned = _program(graph)
    kept = np.flatnonzero(counts)
    targets = {correction.lookup: (correction, stream) for correction, stream in zip(corrections, streams, strict=True)}
    for node, values in thinned.walk(fitted):
        if node in targets:
            correction, whole_stream = targets[node]
            thinned_stream = _sum(values, *correction.summands)[-len(kept) :]
            offsets = np.pad((whole_stream[kept.tolist()] - thinned_stream).numpy(), ((1, 0), (0, 0)))
            correction.table.const_value = ir.tensor(offsets, name=correction.table.name)
    return {"positions_kept": len(kept), "kl": round(mean_kl(before, _logits(thinned, checked)), 5)}


def _windows(checkpoint: Path) -> list[Tensors]:
    source = WhisperSource(checkpoint, fast_dtype(best_device()))
    clips = read_clips(CALIBRATION)
    windows = [next(audio.windows(clips[index].audio)) for index in (_FITTED, *_CHECKED)]
    return written_windows(source, [Attempt(window, Language("en")) for window in windows])


def _program(graph: ir.Graph) -> Program:
    return Program(graph, find_matrices(graph), best_device())


def _logits(program: Program, windows: list[Tensors]) -> np.ndarray:
    logits = []
    for feeds in windows:
        *_, (_, values) = program.walk(feeds)
        logits.append(values[program.output][0])
    return torch.cat(logits).cpu().numpy()


def _sum(values: Tensors, stream: ir.Value, branch: ir.Value) -> Tensor:
    return (values[stream.name or ""] + values[branch.name or ""])[0].cpu()


def _observe(program: Program, feeds: Tensors) -> tuple[np.ndarray, list[Tensor]]:
    """The attention that each position gets from speech and tokens, and the stream at the end of each layer."""
    self_attentions, cross_attentions = attentions(program.graph)
    ends = thin.layer_ends(program.graph)
    received = torch.zeros(POSITIONS)
    streams = []
    for node, values in program.walk(feeds):
        if node in ends:
            streams.append(_sum(values, operand(node, 0), operand(node, 1)))
        elif node in self_attentions or node in cross_attentions:
            heads = edit.attributes(node)["num_heads"]
            projected = (values[operand(node, slot).name or ""][0] for slot in (0, 1))
            query, key = (x.unflatten(1, (heads, -1)).transpose(0, 1) for x in projected)
            scores = query[:, : thin.FEWEST_DENSE * 2 // 3] @ key.mT * key.shape[-1] ** -0.5
            received += scores.softmax(-1).mean((0, 1)).cpu()
    return received.numpy(), streams


def _choose(attention: np.ndarray, sinks: int, stride: int) -> np.ndarray:
    """The positions that draw most attention count for themselves; of each run of others, a typical one for all."""
    padding = np.arange(thin.FEWEST_DENSE, POSITIONS - 1)
    prominence = attention / median_filter(attention, _NEIGHBOURHOOD).clip(min=1e-12)
    counts = np.zeros(POSITIONS, int)
    # The last position differs from all others: the convolutions see the edge there.
    counts[-1] = counts[padding[np.argsort(-prominence[padding])[:sinks]]] = 1
    others = padding[counts[padding] == 0]
    for run in np.split(others, range(stride, len(others), stride)):
        counts[run[np.argsort(prominence[run])[len(run) // 2]]] = len(run)
    return counts
