"""The model under search: its graphs, its inputs for each sample, and how it arrives at an answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from olivepress.basics.devices import Device
from olivepress.basics.progress import track
from olivepress.graph import stages
from olivepress.graph.feeds import Feeds
from olivepress.runtime.encoder_decoder import BRANCH, EncoderDecoder, Wiring, batches
from olivepress.runtime.sessions import Session

SINGLE = "graph"


class Writer(Protocol):
    """How an encoder and a decoder arrive at their answers."""

    def write(self, model: EncoderDecoder, feeds: Feeds) -> list[list[int]]: ...

    def generate_options(self, feeds: Feeds) -> dict[str, Any]:
        """With which transformers writes the same."""


@dataclass
class Subject:
    """Small enough to send to a worker."""

    sources: list[Feeds]
    writer: Writer | None
    """None for a single graph, whose answer is the top class of its first output."""
    use_cache: bool
    device: Device

    def open(self, graphs: Sequence[Path], threads: int | None = None) -> Any:
        sessions = [Session(path, self.device, threads, spin=path is graphs[-1]) for path in graphs]
        return EncoderDecoder(sessions[0], sessions[1], self.use_cache) if self.writer else sessions[0]

    def answers(self, model: Any, rows: Sequence[int], **extra: np.ndarray) -> list[list[int]]:
        if self.writer is None:
            outputs = (model.run(self.sources[at] | extra, model.outputs[:1])[model.outputs[0]] for at in rows)
            return [np.atleast_1d(own).argmax(-1).ravel().tolist() for own in outputs]
        found: dict[int, list[int]] = {}
        for places, feeds in batches([self.sources[at] for at in rows]):
            found |= zip(places, self.writer.write(model, feeds | extra), strict=True)
        return [found[at] for at in range(len(rows))]

    def source_answers(self, checkpoint: Path) -> list[list[int]]:
        """By transformers' own greedy search."""
        import torch

        from olivepress.checks import reference

        assert self.writer is not None
        model = reference.load_model(checkpoint, torch.float32)
        answers = []
        for feeds in track(self.sources, "Running the source model"):
            first = torch.from_numpy(next(iter(feeds.values())))
            result = model.generate(
                first, num_beams=1, return_dict_in_generate=True, **self.writer.generate_options(feeds)
            )
            answers.append(result.sequences[0].tolist())
        return answers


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
