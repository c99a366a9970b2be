"""The model under search: its graphs, its inputs for each sample, and how it arrives at an answer."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from olivepress.basics.devices import Device
from olivepress.graph import stages
from olivepress.runtime import decoding
from olivepress.runtime.audio import Window
from olivepress.runtime.encoder_decoder import BRANCH, EncoderDecoder, Wiring
from olivepress.runtime.seq2seq import TextRules, batches
from olivepress.runtime.sessions import Feeds, Session
from olivepress.runtime.whisper_tokens import WhisperTokens

SINGLE = "graph"
LANGUAGE = "language"
"""Among a clip's feeds: its language's code, or an empty one where that is to be detected."""


@dataclass
class _Listener:
    """Whisper's graphs on features that are already computed."""

    tokens: WhisperTokens
    model: EncoderDecoder
    feeds: Feeds

    def steps(self, clips: Sequence[np.ndarray]) -> Generator[np.ndarray, Sequence[int]]:
        return self.model.steps(self.feeds, self.tokens.start)


@dataclass
class Subject:
    """Small enough to send to a worker."""

    sources: list[Feeds]
    rules: TextRules | WhisperTokens | None
    """None for a single graph, whose answer is the top class of its first output."""
    use_cache: bool
    device: Device

    def open(self, graphs: Sequence[Path], threads: int | None = None) -> Any:
        sessions = [Session(path, self.device, threads, spin=path is graphs[-1]) for path in graphs]
        return EncoderDecoder(sessions[0], sessions[1], self.use_cache) if self.rules else sessions[0]

    def answers(self, model: Any, rows: Sequence[int], **extra: np.ndarray) -> list[list[int]]:
        if self.rules is None:
            outputs = (model.run(self.sources[at] | extra, model.outputs[:1])[model.outputs[0]] for at in rows)
            return [np.atleast_1d(own).argmax(-1).ravel().tolist() for own in outputs]
        found: dict[int, list[int]] = {}
        for places, feeds in batches([self.sources[at] for at in rows]):
            found |= zip(places, self._write(model, feeds | extra), strict=True)
        return [found[at] for at in range(len(rows))]

    def _write(self, model: EncoderDecoder, feeds: Feeds) -> list[list[int]]:
        if isinstance(self.rules, TextRules):
            return self.rules.write(model, feeds)
        assert self.rules is not None
        attempts = [
            decoding.Attempt(Window(np.zeros(0), 0), decoding.Language(code or None)) for (code,) in feeds[LANGUAGE]
        ]
        listener: Any = _Listener(self.rules, model, feeds)
        decoding.decode(listener, attempts)
        return [[*attempt.prompt, *attempt.written, self.rules.end] for attempt in attempts]


def teacher_forced(
    parts: Mapping[str, ir.Model], subject: Subject, answers: Sequence[list[int]], wired: Wiring | None
) -> tuple[ir.Model, list[Feeds]]:
    """One graph with names such as `decoder:logits`, and its feeds for reading each answer at once."""
    copies = {part: model.clone() for part, model in parts.items()}
    feeds: list[Mapping[str, Feeds]] = [{SINGLE: source} for source in subject.sources]
    links = {}
    if wired:
        graph = copies["decoder"].graph
        stages.take_branch(graph, BRANCH, False)
        graph.outputs[:] = [value for value in graph.outputs if value.name == wired.logits]
        graph.outputs[0].name = "logits"
        links = {f"decoder:{name}": f"encoder:{output}" for name, output in wired.from_encoder.items()}
        pairs = zip(subject.sources, answers, strict=True)
        feeds = [{"encoder": own, "decoder": wired.feeds(np.array([ids[:-1]]), 0, own)} for own, ids in pairs]
    named = [{f"{part}:{name}": x for part, own in case.items() for name, x in own.items()} for case in feeds]
    return stages.join(copies, links), named
