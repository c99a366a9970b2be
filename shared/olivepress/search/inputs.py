"""Turn users' samples into a graph's inputs, run the graphs on them, and turn their answers into text."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from olivepress.basics.devices import Device
from olivepress.basics.errors import OlivepressError, UsageError
from olivepress.basics.files import read_json
from olivepress.basics.progress import track
from olivepress.basics.samples import CHARACTERS_PER_TOKEN, Example, read_examples
from olivepress.bundle import tokenizer
from olivepress.bundle.generation import generation_settings, task_prefixes
from olivepress.graph import io, stages
from olivepress.graph.feeds import Feeds, empty_cache, token_feeds
from olivepress.interfaces import registry
from olivepress.runtime.encoder_decoder import BRANCH, EncoderDecoder, TextRules, Wiring, batches, cache_key
from olivepress.runtime.sessions import Session
from olivepress.search.options import Metric

_LONGEST_TEXT = 2048
_LONGEST_VECTOR = 4096
SINGLE = "graph"


class Inputs:
    """`graph` takes the samples. `checkpoint` has the tokenizer and settings, where the samples need them."""

    decoded_metric: Metric = "bleu"
    """The default for an encoder and a decoder."""

    def __init__(
        self, graph: ir.Graph, checkpoint: Path | None, most_tokens: int = 128, task: str | None = None
    ) -> None:
        self._graph = graph
        self._checkpoint = checkpoint
        self.wanted = [value for value in graph.inputs if not value.is_initializer()]
        self.most_tokens = most_tokens
        self.config = _config_of(checkpoint)
        self.prefix = task_prefixes(checkpoint).get(task or "", "") if checkpoint and self.config else ""

    @property
    def checkpoint(self) -> Path:
        if self._checkpoint is None:
            raise UsageError("These samples need the model's tokenizer and config.json. Name their folder.")
        return self._checkpoint

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return tokenizer.plain_tokenizer(self.checkpoint)

    @functools.cached_property
    def writer(self) -> Writer:
        """For an encoder and a decoder."""
        longest = self.config.get("max_position_embeddings", self.most_tokens + 1) - 1
        return TextRules(generation_settings(self.checkpoint), min(self.most_tokens, longest))

    def feeds(self, examples: Sequence[Example]) -> list[Feeds]:
        cases = []
        for number, example in enumerate(examples, 1):
            try:
                cases.append(self.feeds_of(example))
            except (ValueError, TypeError, OSError) as error:
                raise OlivepressError(f"Sample {number}: {error}") from None
        return cases

    def feeds_of(self, example: Example) -> Feeds:
        if example.tensors:
            return self.fitted(dict(np.load(example.tensors)))
        if example.file:
            offers = (task.example_feeds(example, self._graph, self._checkpoint) for task in registry.tasks())
            if (given := next(filter(None, offers), None)) is None:
                raise ValueError(f"this model takes no such file as {example.file.name}.")
            return self.fitted(given)
        if isinstance(example.input, str):
            return self.fitted(token_feeds(np.array([self._encode(example.input)])))
        return self.fitted(example.input if isinstance(example.input, dict) else {self.wanted[0].name: example.input})

    def _encode(self, text: str) -> list[int]:
        longest = min(self.config.get("max_position_embeddings", _LONGEST_TEXT), _LONGEST_TEXT)
        if len(text) > CHARACTERS_PER_TOKEN * longest:
            raise ValueError(f"it has {len(text)} characters, which is more than {longest} tokens.")
        ids = self._tokenizer[0](text if text.startswith(self.prefix) else self.prefix + text)
        if not 0 < len(ids) <= longest:
            raise ValueError(f"it has {len(ids)} tokens, and the model takes 1 to {longest}.")
        return list(ids)

    def fitted(self, given: Mapping[Any, Any]) -> Feeds:
        """In the graph's types, with a batch, and with empty caches."""
        feeds = {}
        for value in self.wanted:
            assert value.name and value.dtype
            sizes = [size if isinstance(size, int) else None for size in value.shape or ()]
            if value.name not in given and "past" not in value.name:
                raise ValueError(f"it gives nothing for the graph's input {value.name}.")
            data = np.asarray(given[value.name] if value.name in given else empty_cache(sizes), value.dtype.numpy())
            feeds[value.name] = data = data[None] if data.ndim == len(sizes) - 1 else data
            fits = all(size in (None, actual) for size, actual in zip(sizes, data.shape, strict=False))
            if value.shape is not None and not (fits and data.ndim == len(sizes)):
                raise ValueError(f"its shape is {list(data.shape)}, and the input {value.name} takes {value.shape}.")
        return feeds

    def text(self, answer: list[int], is_decoded: bool) -> str:
        return self.normalized(self._tokenizer[1](self.words(answer))) if is_decoded else " ".join(map(str, answer))

    def comparable(self, reference: str, is_decoded: bool) -> str:
        """A class is compared by its number."""
        if is_decoded:
            return self.normalized(reference)
        labels = self.config.get("id2label", {})
        return next((str(number) for number, name in labels.items() if name.lower() == reference.lower()), reference)

    def words(self, answer: list[int]) -> list[int]:
        return answer[1:]

    def normalized(self, text: str) -> str:
        return text.strip()


def _config_of(checkpoint: Path | None) -> dict[str, Any]:
    return read_json(checkpoint / "config.json") if checkpoint and (checkpoint / "config.json").exists() else {}


def inputs_for(graph: ir.Graph, checkpoint: Path | None, most_tokens: int = 128, task: str | None = None) -> Inputs:
    """Of the kind that the checkpoint's family has."""
    given = graph, checkpoint, most_tokens, task
    return registry.family_for(_config_of(checkpoint)).search_inputs(*given) or Inputs(*given)


def checkpoint_beside(graph: Path) -> Path | None:
    """Exporters save the tokenizer and settings beside the graph, or above a folder `onnx`."""
    folders = [graph.parent, graph.parent.parent] if graph.parent.name == "onnx" else [graph.parent]
    return next((folder for folder in folders if (folder / "config.json").is_file()), None)


def feeds_for_file(path: Path, checkpoint: Path | None, samples: Path | None, count: int) -> tuple[list[Feeds], str]:
    """Up to `count` for a user's graph, and what they are."""
    inputs = inputs_for(io.load(path).graph, checkpoint)
    rng = np.random.default_rng(0)
    takes_tokens = any(value.name == "input_ids" for value in inputs.wanted)
    if samples:
        kind = "samples"
        examples = read_examples(samples)
        examples = [examples[index] for index in rng.permutation(len(examples))[:count]]
    elif checkpoint and (checkpoint / tokenizer.MODEL).exists() and takes_tokens:
        kind = "built-in text"
        words = " ".join(task.built_in_text() for task in registry.tasks()).split()
        examples = [Example(" ".join(words[start : start + 24])) for start in rng.integers(len(words) - 24, size=count)]
    else:
        kind = "random numbers"
        needed = [value for value in inputs.wanted if "past" not in str(value.name)]
        examples = [Example({value.name: _random(value, rng) for value in needed}) for _ in range(count)]
    return half_cached(path, inputs.feeds(examples)), kind


def _random(value: ir.Value, rng: np.random.Generator) -> np.ndarray:
    shape = [size if isinstance(size, int) else 16 if axis else 1 for axis, size in enumerate(value.shape or ())]
    if value.dtype is not None and value.dtype.is_floating_point():
        return rng.standard_normal(shape)
    if value.name == "position_ids":
        return np.broadcast_to(np.arange(shape[-1]), shape)
    return rng.integers(100, size=shape) if value.name == "input_ids" else np.full(shape, "mask" in str(value.name))


def half_cached(path: Path, cases: list[Feeds]) -> list[Feeds]:
    """For a decoder, about every other prompt becomes one token after the float32 cache of the rest."""
    if "input_ids" not in cases[0] or not any("past" in name for name in cases[0]):
        return cases
    session = Session(path)
    pasts = {cache_key(name): name for name in session.inputs if "past" in name}

    def cached(case: Feeds) -> Feeds:
        length = case["input_ids"].shape[1]
        along = [name for name in ("input_ids", "position_ids", "inputs_embeds") if name in case]
        earlier = {name: case[name][:, : length - 1] for name in (*along, "attention_mask") if name in case}
        outputs = session.run(case | earlier)
        cache = {pasts[cache_key(name)]: array for name, array in outputs.items() if cache_key(name) in pasts}
        return case | cache | {name: case[name][:, -1:] for name in along}

    draws = zip(cases, np.random.default_rng(0).permutation(len(cases)) % 2, strict=True)
    return [cached(case) if is_cached and case["input_ids"].shape[1] > 1 else case for case, is_cached in draws]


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
    gives_vectors: bool = False
    """Then a single graph's answer is its first output, or an even sample of that."""

    def open(self, graphs: Sequence[Path], threads: int | None = None) -> Any:
        sessions = [Session(path, self.device, threads, spin=path is graphs[-1]) for path in graphs]
        return EncoderDecoder(sessions[0], sessions[1], self.use_cache) if self.writer else sessions[0]

    def answers(self, model: Any, rows: Sequence[int], **extra: np.ndarray) -> list[list[Any]]:
        sources = [self.sources[row] for row in rows]
        if self.writer is None:
            outputs = (model.run(feeds | extra, model.outputs[:1])[model.outputs[0]] for feeds in sources)
            if self.gives_vectors:
                return [_thinned(vector.ravel()).tolist() for vector in outputs]
            return [np.atleast_1d(scores).argmax(-1).ravel().tolist() for scores in outputs]
        written: dict[int, list[int]] = {}
        for places, feeds in batches(sources):
            written |= zip(places, self.writer.write(model, feeds | extra), strict=True)
        return [written[place] for place in range(len(rows))]

    def source_answers(self, checkpoint: Path) -> list[list[int]]:
        """By transformers' own greedy search."""
        import torch

        from olivepress.checks import reference

        assert self.writer is not None
        model = reference.load_model(checkpoint, torch.float32)
        answers = []
        for feeds in track(self.sources, "Running the source model"):
            first = torch.from_numpy(next(iter(feeds.values())))
            options = self.writer.generate_options(feeds)
            result = model.generate(first, num_beams=1, return_dict_in_generate=True, **options)
            answers.append(result.sequences[0].tolist())
        return answers


def _thinned(vector: np.ndarray) -> np.ndarray:
    if len(vector) <= _LONGEST_VECTOR:
        return vector
    return vector[np.random.default_rng(0).choice(len(vector), _LONGEST_VECTOR, replace=False)]


def teacher_forced(
    parts: Mapping[str, ir.Model], subject: Subject, answers: Sequence[list[int]], wired: Wiring | None
) -> tuple[ir.Model, list[Feeds]]:
    """One graph with names such as `decoder:logits`, and its feeds for reading each answer at once."""
    copies = {part: model.clone() for part, model in parts.items()}
    cases = [{SINGLE: source} for source in subject.sources]
    links = {}
    if wired:
        graph = copies["decoder"].graph
        stages.take_branch(graph, BRANCH, False)
        graph.outputs[:] = [value for value in graph.outputs if value.name == wired.logits]
        graph.outputs[0].name = "logits"
        links = {f"decoder:{name}": f"encoder:{output}" for name, output in wired.from_encoder.items()}
        pairs = zip(subject.sources, answers, strict=True)
        cases = [{"encoder": source, "decoder": wired.feeds(np.array([ids[:-1]]), 0, source)} for source, ids in pairs]
    named = [{f"{part}:{name}": feeds[name] for part, feeds in case.items() for name in feeds} for case in cases]
    return stages.join(copies, links), named
