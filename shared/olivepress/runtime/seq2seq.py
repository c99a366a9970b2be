"""Greedy text-to-text decoding in batches, by the rules of a checkpoint's generation_config.json."""

import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from olivepress.basics.devices import Device
from olivepress.basics.errors import OlivepressError, UsageError
from olivepress.basics.files import read_json
from olivepress.basics.samples import require_prompt
from olivepress.bundle import genai_config, plain, tokenizer
from olivepress.runtime.encoder_decoder import EncoderDecoder
from olivepress.runtime.sessions import Feeds, Session

BATCH = 16


def batches(sources: Sequence[Feeds]) -> Iterator[tuple[list[int], Feeds]]:
    """Rows of like length, padded with zeros, and their places in `sources`."""
    order = sorted(range(len(sources)), key=lambda at: next(iter(sources[at].values())).shape[-1])
    for rows in (order[start : start + BATCH] for start in range(0, len(order), BATCH)):
        feeds = {}
        for name, longest in sources[rows[-1]].items():
            feeds[name] = np.zeros((len(rows), *longest.shape[1:]), longest.dtype)
            for slot, at in zip(feeds[name], rows, strict=True):
                slot[..., : sources[at][name].shape[-1]] = sources[at][name][0]
        yield rows, feeds


def source_of(ids: Sequence[int]) -> Feeds:
    return {"input_ids": np.array([ids], np.int64), "attention_mask": np.ones((1, len(ids)), np.int64)}


class TextRules:
    def __init__(self, settings: Mapping[str, Any], most_tokens: int) -> None:
        self.settings, self.most_tokens = {key: own for key, own in settings.items() if own is not None}, most_tokens
        start = self.settings.get("decoder_start_token_id", self.settings.get("bos_token_id"))
        if start is None or "eos_token_id" not in self.settings:
            raise OlivepressError("The checkpoint names no decoder_start_token_id, or no eos_token_id.")
        self.start, self.stops = int(start), np.ravel(self.settings["eos_token_id"]).tolist()

    def choose(self, logits: np.ndarray, ids: list[int]) -> int:
        """`ids` begin with the start token."""
        get = self.settings.get
        if len(ids) == self.most_tokens and "forced_eos_token_id" in self.settings:
            return int(np.min(self.settings["forced_eos_token_id"]))
        if len(ids) == 1 and "forced_bos_token_id" in self.settings:
            return int(self.settings["forced_bos_token_id"])
        if (penalty := get("repetition_penalty", 1)) != 1:
            logits[ids] = np.where(logits[ids] < 0, logits[ids] * penalty, logits[ids] / penalty)
        size = get("no_repeat_ngram_size", 0)
        banned = [ids[at : at + size] for at in range(len(ids) - size + 1) if size] + get("bad_words_ids", [])
        logits[[run[-1] for run in banned if ids[len(ids) - len(run) + 1 :] == run[:-1]]] = -np.inf
        logits[get("suppress_tokens", []) + self.stops * (len(ids) < get("min_length", 0))] = -np.inf
        return int(logits.argmax())

    def steps(self, model: EncoderDecoder, feeds: Feeds) -> Iterator[list[list[int]]]:
        """Yields the rows after each token."""
        steps = model.steps(feeds, self.start)
        logits = next(steps)
        if not np.isfinite(logits).all():
            raise OlivepressError("The model's logits are infinite or NaN; does float16 overflow?")
        rows, live = [[self.start] for _ in logits], list(range(len(logits)))
        for count in range(1, self.most_tokens + 1):
            for at in live:
                rows[at].append(self.choose(logits[at], rows[at]))
            yield rows
            if not (live := [at for at in live if rows[at][-1] not in self.stops]) or count == self.most_tokens:
                return
            logits = steps.send([row[-1] for row in rows])

    def write(self, model: EncoderDecoder, feeds: Feeds) -> list[list[int]]:
        """Each row from its start token to its stop token."""
        return list(self.steps(model, feeds))[-1]


class Seq2SeqBundle:
    """Answers each prompt on its own."""

    def __init__(self, bundle: Path, device: Device, threads: int | None = None, max_new_tokens: int = 256) -> None:
        self._longest, self.provider = plain.read(bundle)["context_length"], device.provider
        self.rules = TextRules(read_json(bundle / genai_config.GENERATION), min(max_new_tokens, self._longest - 1))
        self.encode, self.decode = tokenizer.plain_tokenizer(bundle)
        encoder, decoder = (bundle / name for name in plain.graph_names(bundle))
        self.model = EncoderDecoder(Session(encoder, device, threads, spin=False), Session(decoder, device, threads))
        self.last: dict[str, Any] = {}
        """The latest reply, with its token counts and why it ended."""

    def stream(self, prompt: str, images: Sequence[str | Path] = ()) -> Iterator[str]:
        if images or not prompt.strip():
            raise UsageError("This is a text model, so it takes no images." if images else "The prompt is empty.")
        require_prompt(prompt, self._longest)
        if len(ids := self.encode(prompt)) > self._longest:
            raise UsageError(f"The prompt has {len(ids)} tokens, and the model takes {self._longest}.")
        shown, start = "", time.perf_counter()
        for (row,) in self.rules.steps(self.model, source_of(ids)):
            # Half a character decodes as a replacement mark, which the next token may take back.
            if piece := self.decode(row[1:]).rstrip("\ufffd")[len(shown) :]:
                shown += piece
                yield piece
        self.last = {
            "text": shown,
            "ended_by": "stop token"
            if row[-1] in self.rules.stops and len(row) <= self.rules.most_tokens
            else "length",
            "prompt_tokens": len(ids),
            "new_tokens": len(row) - 1,
            "seconds": round(time.perf_counter() - start, 3),
            "provider": self.provider,
        }

    def token_rates(self) -> tuple[float, float]:
        """Tokens a second while reading a prompt, and while writing."""
        prompt, new, start = min(256, self._longest), min(128, self._longest - 1), time.perf_counter()
        next(steps := self.model.steps(source_of([5 + at % 50 for at in range(prompt)]), self.rules.start))
        first = time.perf_counter()
        for _ in range(new):
            steps.send([5])
        return prompt / (first - start), new / (time.perf_counter() - first)
