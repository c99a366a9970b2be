"""Step through an encoder and a decoder in plain ONNX, from any exporter. Their wiring is read from the graphs."""

import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from olivepress.basics.errors import OlivepressError
from olivepress.graph.feeds import DECODER_IDS, Feeds, empty_cache, token_feeds
from olivepress.runtime.sessions import Session

BRANCH = "use_cache_branch"
Shapes = Mapping[str, Sequence[object]]
BATCH = 16


def cache_key(name: str) -> tuple[str, ...]:
    """What `past_key_values.0.decoder.key` and `present.0.decoder.key` have in common."""
    return tuple(sorted(re.findall(r"\d+|[a-z]+", re.sub("key_values|past|present|new", "", name.lower()))))


class Wiring:
    def __init__(self, encoder_outputs: Sequence[str], inputs: Shapes, outputs: Sequence[str]) -> None:
        """`inputs` and `outputs` are the decoder's."""
        self.logits = next((name for name in outputs if "logits" in name), outputs[0])
        self._shapes = {name: [size if isinstance(size, int) else None for size in inputs[name]] for name in inputs}
        caches = {cache_key(name): name for name in inputs if "past" in name and len(inputs[name]) > 2}

        def feeding(names: Sequence[str]) -> dict[str, str]:
            return {caches[cache_key(name)]: name for name in names if cache_key(name) in caches}

        self.from_itself = feeding(outputs)
        self.from_encoder = feeding(encoder_outputs)
        self.from_encoder |= {name: encoder_outputs[0] for name in inputs if re.search("hidden|encoder_output", name)}
        fed = {*self.from_encoder, *self.from_itself, *self.feeds(np.zeros((1, 1)), 0, {"attention_mask": np.ones(1)})}
        if unknown := [name for name in inputs if name not in fed]:
            raise OlivepressError(f"It is not clear what to feed the decoder's input {unknown[0]}.")
        if not self.from_encoder:
            raise OlivepressError("The decoder takes nothing from the encoder. Use Optimum's merged decoder.")

    def feeds(self, ids: np.ndarray, cached: int, source: Feeds) -> Feeds:
        """All but what the encoder computes. With nothing cached, that includes the empty caches."""
        known = token_feeds(ids, cached)
        mask = known["attention_mask"]
        padding = source.get("attention_mask", mask)
        known |= {
            DECODER_IDS: ids,
            "encoder_attention_mask": padding,
            "attention_mask": mask if "encoder_attention_mask" in self._shapes else padding,
            "decoder_attention_mask": mask,
            BRANCH: np.array([cached > 0]),
        }
        if not cached:
            known |= {name: empty_cache([None, *self._shapes[name][1:]], len(ids)) for name in self.from_itself}
        return {name: value for name, value in known.items() if name in self._shapes}


class EncoderDecoder:
    def __init__(self, encoder: Session, decoder: Session, use_cache: bool = True) -> None:
        self.encoder, self.decoder = encoder, decoder
        shapes = {name: value.shape for name, value in decoder.inputs.items() if name != "switches"}
        self.wiring = Wiring(encoder.outputs, shapes, decoder.outputs)
        self._use_cache = use_cache and bool(self.wiring.from_itself)

    def steps(self, source: Feeds, start: int) -> Generator[np.ndarray, Sequence[int]]:
        """Yields the logits of each row, and takes the token that each continues with."""
        wiring = self.wiring
        encoded = self.encoder.run(source)
        state = source | {name: encoded[output] for name, output in wiring.from_encoder.items()}
        ids = np.full((len(encoded[self.encoder.outputs[0]]), 1), start)
        cached = 0
        while True:
            result = self.decoder.run(state | wiring.feeds(ids[:, cached:], cached, source))
            if self._use_cache:
                # After its first step, a merged decoder returns empty stand-ins for the encoder's keys and values.
                state |= {past: result[now] for past, now in wiring.from_itself.items() if result[now].size}
                cached = ids.shape[1]
            chosen = yield result[wiring.logits][:, -1].astype(np.float32)
            ids = np.column_stack([ids, chosen])


def batches(sources: Sequence[Feeds]) -> Iterator[tuple[list[int], Feeds]]:
    """Rows of like length, padded with zeros, and their places in `sources`."""
    order = sorted(range(len(sources)), key=lambda index: next(iter(sources[index].values())).shape[-1])
    for rows in (order[start : start + BATCH] for start in range(0, len(order), BATCH)):
        feeds = {}
        for name, longest in sources[rows[-1]].items():
            feeds[name] = np.zeros((len(rows), *longest.shape[1:]), longest.dtype)
            for slot, index in zip(feeds[name], rows, strict=True):
                slot[..., : sources[index][name].shape[-1]] = sources[index][name][0]
        yield rows, feeds


def source_of(ids: Sequence[int]) -> Feeds:
    return {"input_ids": np.array([ids], np.int64), "attention_mask": np.ones((1, len(ids)), np.int64)}


class TextRules:
    def __init__(self, settings: Mapping[str, Any], most_tokens: int) -> None:
        self.settings = {key: value for key, value in settings.items() if value is not None}
        self.most_tokens = most_tokens
        start = self.settings.get("decoder_start_token_id", self.settings.get("bos_token_id"))
        if start is None or "eos_token_id" not in self.settings:
            raise OlivepressError("The checkpoint names no decoder_start_token_id, or no eos_token_id.")
        self.start = int(start)
        self.stops = np.ravel(self.settings["eos_token_id"]).tolist()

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
        ngrams = [ids[start : start + size] for start in range(len(ids) - size + 1)] if size else []
        banned = ngrams + get("bad_words_ids", [])
        logits[[run[-1] for run in banned if ids[len(ids) - len(run) + 1 :] == run[:-1]]] = -np.inf
        logits[get("suppress_tokens", [])] = -np.inf
        if len(ids) < get("min_length", 0):
            logits[self.stops] = -np.inf
        return int(logits.argmax())

    def steps(self, model: EncoderDecoder, feeds: Feeds) -> Iterator[list[list[int]]]:
        """Yields the rows after each token."""
        steps = model.steps(feeds, self.start)
        logits = next(steps)
        if not np.isfinite(logits).all():
            raise OlivepressError("The model's logits are infinite or NaN; does float16 overflow?")
        rows = [[self.start] for _ in logits]
        live = list(range(len(logits)))
        for count in range(1, self.most_tokens + 1):
            for index in live:
                rows[index].append(self.choose(logits[index], rows[index]))
            yield rows
            live = [index for index in live if rows[index][-1] not in self.stops]
            if not live or count == self.most_tokens:
                return
            logits = steps.send([row[-1] for row in rows])

    def generate_options(self, feeds: Feeds) -> dict[str, Any]:
        """With which transformers writes the same."""
        return {"do_sample": False, "max_new_tokens": self.most_tokens}

    def write(self, model: EncoderDecoder, feeds: Feeds) -> list[list[int]]:
        """Each row from its start token to its stop token."""
        return list(self.steps(model, feeds))[-1]
