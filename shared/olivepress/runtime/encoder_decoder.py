"""Step through an encoder and a decoder in plain ONNX, from any exporter. Their wiring is read from the graphs."""

import re
from collections.abc import Generator, Mapping, Sequence

import numpy as np

from olivepress.basics.errors import OlivepressError
from olivepress.runtime.sessions import Feeds, Session

BRANCH = "use_cache_branch"
Shapes = Mapping[str, Sequence[object]]


def cache_key(name: str) -> tuple[str, ...]:
    """What `past_key_values.0.decoder.key` and `present.0.decoder.key` have in common."""
    return tuple(sorted(re.findall(r"\d+|[a-z]+", re.sub("key_values|past|present|new", "", name.lower()))))


class Wiring:
    def __init__(self, encoder_outputs: Sequence[str], inputs: Shapes, outputs: Sequence[str]) -> None:
        """`inputs` and `outputs` are the decoder's."""
        self.logits = next((name for name in outputs if "logits" in name), outputs[0])
        self._shapes = {name: [size if isinstance(size, int) else None for size in own] for name, own in inputs.items()}
        caches = {cache_key(name): name for name in inputs if "past" in name and len(inputs[name]) > 2}

        def feeding(names: Sequence[str]) -> dict[str, str]:
            return {caches[cache_key(name)]: name for name in names if cache_key(name) in caches}

        self.from_encoder, self.from_itself = feeding(encoder_outputs), feeding(outputs)
        self.from_encoder |= {name: encoder_outputs[0] for name in inputs if re.search("hidden|encoder_output", name)}
        fed = {*self.from_encoder, *self.from_itself, *self.feeds(np.zeros((1, 1)), 0, {"attention_mask": np.ones(1)})}
        if unknown := [name for name in inputs if name not in fed]:
            raise OlivepressError(f"It is not clear what to feed the decoder's input {unknown[0]}.")
        if not self.from_encoder:
            raise OlivepressError("The decoder takes nothing from the encoder. Use Optimum's merged decoder.")

    def feeds(self, ids: np.ndarray, cached: int, source: Feeds) -> Feeds:
        """All but what the encoder computes. With nothing cached, that includes the empty caches."""
        (batch, length), mask = ids.shape, np.ones((len(ids), cached + ids.shape[1]), np.int64)
        places, padding = np.arange(cached, cached + length), source.get("attention_mask", mask)
        known = {
            **dict.fromkeys(("input_ids", "decoder_input_ids"), ids),
            "encoder_attention_mask": padding,
            "attention_mask": mask if "encoder_attention_mask" in self._shapes else padding,
            "decoder_attention_mask": mask,
            "cache_position": places,
            "position_ids": np.tile(places, (batch, 1)),
            BRANCH: np.array([cached > 0]),
        }
        for name in () if cached else self.from_itself:
            known[name] = np.zeros([batch, *(size or 0 for size in self._shapes[name][1:])], np.float32)
        return {name: value for name, value in known.items() if name in self._shapes}


class EncoderDecoder:
    def __init__(self, encoder: Session, decoder: Session, use_cache: bool = True) -> None:
        self.encoder, self.decoder = encoder, decoder
        shapes = {name: value.shape for name, value in decoder.inputs.items() if name != "switches"}
        self.wiring = Wiring(encoder.outputs, shapes, decoder.outputs)
        self._use_cache = use_cache and bool(self.wiring.from_itself)

    def steps(self, source: Feeds, start: int) -> Generator[np.ndarray, Sequence[int]]:
        """Yields the logits of each row, and takes the token that each continues with."""
        wiring, encoded = self.wiring, self.encoder.run(source)
        state = source | {name: encoded[output] for name, output in wiring.from_encoder.items()}
        ids, cached = np.full((len(encoded[self.encoder.outputs[0]]), 1), start), 0
        while True:
            result = self.decoder.run(state | wiring.feeds(ids[:, cached:], cached, source))
            if self._use_cache:
                # After its first step, a merged decoder returns empty stand-ins for the encoder's keys and values.
                state |= {past: result[now] for past, now in wiring.from_itself.items() if result[now].size}
                cached = ids.shape[1]
            chosen = yield result[wiring.logits][:, -1].astype(np.float32)
            ids = np.column_stack([ids, chosen])
