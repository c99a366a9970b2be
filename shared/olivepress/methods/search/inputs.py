"""Turn users' samples into a graph's inputs, and its answers into text."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from olivepress.basics.clips import read_clips
from olivepress.basics.errors import OlivepressError, UsageError
from olivepress.basics.examples import Example, read_examples
from olivepress.basics.files import read_json
from olivepress.basics.samples import CHARACTERS_PER_TOKEN
from olivepress.bundle import tokenizer
from olivepress.bundle.seq2seq_files import generation_settings, task_prefixes
from olivepress.graph import io
from olivepress.methods.search.subjects import LANGUAGE
from olivepress.methods.speech import CALIBRATION
from olivepress.runtime import audio
from olivepress.runtime.encoder_decoder import cache_key
from olivepress.runtime.seq2seq import TextRules, source_of
from olivepress.runtime.sessions import Feeds, Session
from olivepress.runtime.whisper_tokens import WhisperTokens

_LONGEST_TEXT = 2048


class Inputs:
    """`graph` takes the samples. `checkpoint` has the tokenizer and settings, where the samples need them."""

    def __init__(
        self, graph: ir.Graph, checkpoint: Path | None, most_tokens: int = 128, task: str | None = None
    ) -> None:
        self.wanted = [value for value in graph.inputs if not value.is_initializer()]
        self._checkpoint, self._most_tokens = checkpoint, most_tokens
        self.config = (
            read_json(checkpoint / "config.json") if checkpoint and (checkpoint / "config.json").exists() else {}
        )
        self.prefix = task_prefixes(checkpoint).get(task or "", "") if checkpoint and self.config else ""
        self.is_speech = self.config.get("model_type") == "whisper"

    @property
    def checkpoint(self) -> Path:
        if self._checkpoint is None:
            raise UsageError("These samples need the model's tokenizer and config.json. Name their folder.")
        return self._checkpoint

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return tokenizer.plain_tokenizer(self.checkpoint)

    @functools.cached_property
    def rules(self) -> TextRules | WhisperTokens:
        """For an encoder and a decoder."""
        if not self.is_speech:
            longest = self.config.get("max_position_embeddings", self._most_tokens + 1) - 1
            return TextRules(generation_settings(self.checkpoint), min(self._most_tokens, longest))
        from olivepress.bundle import whisper_files
        from olivepress.methods import reference

        special, settings = (
            reference.load_tokenizer(self.checkpoint).get_added_vocab(),
            whisper_files.generation_settings(self.checkpoint),
        )
        longest = min(self.config.get("max_target_positions", 448), self._most_tokens + 4)
        return WhisperTokens(special, self.config["vocab_size"], settings, longest)

    def feeds(self, examples: Sequence[Example]) -> list[Feeds]:
        found = []
        for number, example in enumerate(examples, 1):
            try:
                found.append(self._fitted(self._raw(example)))
            except (ValueError, TypeError, OSError) as error:
                raise OlivepressError(f"Sample {number}: {error}") from None
        return found

    def _raw(self, example: Example) -> dict[str, Any]:
        first = str(self.wanted[0].name)
        if example.audio:
            return self._heard(first, example.audio, example.language)
        if example.image:
            from olivepress.runtime.classifier import Preprocessing

            return {first: Preprocessing.of(self._checkpoint, self.wanted[0].shape).read(example.image)[None]}
        if example.tensors:
            return dict(np.load(example.tensors))
        if not isinstance(example.input, str):
            return example.input if isinstance(example.input, dict) else {first: example.input}
        if len(example.input) > CHARACTERS_PER_TOKEN * _LONGEST_TEXT:
            raise ValueError(f"it has {len(example.input)} characters, which is more than {_LONGEST_TEXT} tokens.")
        ids = self._tokenizer[0](
            example.input if example.input.startswith(self.prefix) else self.prefix + example.input
        )
        if (
            not 0
            < len(ids)
            <= (longest := min(self.config.get("max_position_embeddings", _LONGEST_TEXT), _LONGEST_TEXT))
        ):
            raise ValueError(f"it has {len(ids)} tokens, and the model takes 1 to {longest}.")
        return source_of(ids) | {"token_type_ids": [[0] * len(ids)], "position_ids": [list(range(len(ids)))]}

    def _heard(self, name: str, path: Path, language: str | None) -> dict[str, Any]:
        import transformers

        if not self.is_speech:
            raise ValueError("audio is for Whisper, and this model is another.")
        window = next(windows := audio.windows(path))
        if next(windows, None):
            raise ValueError(f"{path} is longer than the 30 seconds that one sample may have.")
        extractor, rules = transformers.WhisperFeatureExtractor(self.config.get("num_mel_bins", 80)), self.rules
        assert isinstance(rules, WhisperTokens)
        features = extractor([window.samples], sampling_rate=audio.RATE, return_tensors="np").input_features
        return {name: features, LANGUAGE: np.array([[rules.language_code(language) or ""]], object)}

    def _fitted(self, given: dict[str, Any]) -> Feeds:
        feeds = {LANGUAGE: given[LANGUAGE]} if self.is_speech and LANGUAGE in given else {}
        for value in self.wanted:
            assert value.name and value.dtype
            sizes = [size if isinstance(size, int) else None for size in value.shape or ()]
            if value.name not in given and "past" in value.name:
                given[value.name] = np.zeros([1, *(size or 0 for size in sizes[1:])])
            if value.name not in given:
                raise ValueError(f"it gives nothing for the graph's input {value.name}.")
            data = np.asarray(given[value.name], value.dtype.numpy())
            feeds[value.name] = data = data[None] if data.ndim == len(sizes) - 1 else data
            fits = data.ndim == len(sizes) and all(
                size in (None, own) for size, own in zip(sizes, data.shape, strict=True)
            )
            if value.shape is not None and not fits:
                raise ValueError(f"its shape is {list(data.shape)}, and the input {value.name} takes {value.shape}.")
        return feeds

    def text(self, answer: list[int], is_decoded: bool) -> str:
        if not is_decoded:
            return " ".join(map(str, answer))
        words = (
            [token for token in answer if token < self.rules.end]
            if isinstance(self.rules, WhisperTokens)
            else answer[1:]
        )
        return self.comparable(self._tokenizer[1](words), is_decoded)

    def comparable(self, text: str, is_decoded: bool) -> str:
        """Transcripts are compared without case and punctuation, and a class by its number."""
        if not is_decoded:
            return next(
                (str(at) for at, name in self.config.get("id2label", {}).items() if name.lower() == text.lower()), text
            )
        return self._scorer.normalized(text, "en" if text.isascii() else "other") if self.is_speech else text.strip()

    @functools.cached_property
    def _scorer(self) -> Any:
        from olivepress.methods.speech.error_rates import Scorer

        return Scorer(self.checkpoint)


def checkpoint_beside(graph: Path) -> Path | None:
    """Exporters save the tokenizer and settings beside the graph, or above a folder `onnx`."""
    folders = [graph.parent, *[graph.parent.parent] * (graph.parent.name == "onnx")]
    return next((folder for folder in folders if (folder / "config.json").is_file()), None)


def feeds_for_file(path: Path, checkpoint: Path | None, samples: Path | None, count: int) -> tuple[list[Feeds], str]:
    """Up to `count` for a user's graph, and what they are."""
    inputs, rng = Inputs(io.load(path).graph, checkpoint), np.random.default_rng(0)
    if samples:
        examples, kind = read_examples(samples), "samples"
        examples = [examples[at] for at in rng.permutation(len(examples))[:count]]
    elif checkpoint and (checkpoint / tokenizer.MODEL).exists() and any(v.name == "input_ids" for v in inputs.wanted):
        words, kind = " ".join(str(clip.text) for clip in read_clips(CALIBRATION)).split(), "built-in text"
        examples = [Example(" ".join(words[at : at + 24])) for at in rng.integers(len(words) - 24, size=count)]
    else:
        needed, kind = [value for value in inputs.wanted if "past" not in str(value.name)], "random numbers"
        examples = [Example({value.name: _random(value, rng) for value in needed}) for _ in range(count)]
    return half_cached(path, inputs.feeds(examples)), kind


def _random(value: ir.Value, rng: np.random.Generator) -> np.ndarray:
    shape = [size if isinstance(size, int) else 16 if at else 1 for at, size in enumerate(value.shape or ())]
    if value.dtype is not None and value.dtype.is_floating_point():
        return rng.standard_normal(shape)
    if value.name == "position_ids":
        return np.broadcast_to(np.arange(shape[-1]), shape)
    return rng.integers(100, size=shape) if value.name == "input_ids" else np.full(shape, "mask" in str(value.name))


def half_cached(path: Path, cases: list[Feeds]) -> list[Feeds]:
    """For a decoder, about every other prompt becomes one token after the float32 cache of the rest."""
    if "input_ids" not in cases[0] or not any("past" in name for name in cases[0]):
        return cases
    session, found = Session(path), []
    pasts = {cache_key(name): name for name in session.inputs if "past" in name}
    for case, is_cached in zip(cases, np.random.default_rng(0).permutation(len(cases)) % 2, strict=True):
        if is_cached and (length := case["input_ids"].shape[1]) > 1:
            along = [name for name in ("input_ids", "position_ids", "inputs_embeds") if name in case]
            earlier = {name: case[name][:, : length - 1] for name in (*along, "attention_mask") if name in case}
            outputs = session.run(case | earlier)
            cache = {pasts[cache_key(name)]: x for name, x in outputs.items() if cache_key(name) in pasts}
            case = case | cache | {name: case[name][:, -1:] for name in along}
        found.append(case)
    return found
