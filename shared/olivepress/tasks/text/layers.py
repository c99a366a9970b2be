"""Find the layer that is wrong, from the attention keys that GenAI shows of any bundle.

Rounding moves a layer's keys in no particular direction. A fault in the MLP or the attention before that layer moves
them the way that the source's move when that part is left out. So even a small part's fault stands out from the noise.
"""

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from olivepress.basics.checks import Check
from olivepress.tasks.text.model import TextModel

_TOKENS = 64
_FEWEST_TOKENS = 32
# Relative errors of attention keys. Rounding to 4 bits gives about 0.1, unrelated vectors 1.4.
_KEYS_ALIKE = 0.35
_KEYS_UNLIKE = 0.7
_MOST_MISSING = 0.4
_LEAST_OF_ERROR = 0.15
_PARTS = {
    "attention": ("self_attn", "attn", "attention", "linear_attn", "conv"),
    "MLP": ("mlp", "feed_forward", "block_sparse_moe"),
}


@dataclass
class Keys:
    ids: list[int]
    by_layer: dict[int, np.ndarray]
    """[heads, positions, size]. For a sliding window, transformers keeps only the last positions."""
    without: dict[tuple[int, str], np.ndarray]
    """By a layer and its part, how the next layer's keys move when that part gives nothing."""


def record_keys(model: Any, ids: list[int]) -> Keys:
    by_layer = {layer: keys[0] for layer, keys in _keys(model, [ids]).items()}
    layers = _layers(model)
    parts = [[_part(layer, names) for names in _PARTS.values()] for layer in layers]
    if len(ids) < _FEWEST_TOKENS or not layers or not all(map(all, parts)):
        return Keys(ids, by_layer, {})
    # Each layer gets five rows: the true stream thrice, twice of them with a part silenced, and then those two
    # outputs of the layer before.
    with contextlib.ExitStack() as hooks:
        for layer, its_parts in zip(layers, parts, strict=True):
            hooks.enter_context(
                layer.register_forward_pre_hook(lambda _, given: (given[0][[0, 0, 0, 1, 2]], *given[1:]))
            )
            for row, part in enumerate(its_parts, 1):
                hooks.enter_context(part.register_forward_hook(lambda _, __, made, row=row: _silence(made, row)))
        rows = _keys(model, [ids[:_TOKENS]] * 5)
    moved = {
        (layer - 1, part): keys[row] - keys[0]
        for layer, keys in rows.items()
        for row, part in enumerate(_PARTS, 3)
        if layer
    }
    return Keys(ids, by_layer, moved)


@torch.inference_mode()
def _keys(model: Any, rows: list[list[int]]) -> dict[int, np.ndarray]:
    cache = model(torch.tensor(rows), use_cache=True, logits_to_keep=1).get("cache")
    found = enumerate(getattr(layer, "keys", None) for layer in getattr(cache, "layers", []))
    return {layer: keys.float().numpy() for layer, keys in found if keys is not None and keys.ndim == 4}


def _layers(model: Any) -> list[Any]:
    count = model.config.get_text_config().num_hidden_layers
    lists = (module for module in model.get_decoder().children() if isinstance(module, torch.nn.ModuleList))
    return list(next((layers for layers in lists if len(layers) == count), []))


def _part(layer: Any, names: tuple[str, ...]) -> Any:
    return next((child for name, child in layer.named_children() if name in names), None)


def _silence(made: Any, row: int) -> None:
    (made[0] if isinstance(made, tuple) else made)[row] = 0


def key_checks(model: TextModel, source: Keys) -> list[Check]:
    """An exporter may lay keys out in its own way. Then they say nothing, and KL alone decides."""
    ours = _bundle_keys(model, source)
    errors = {}
    for layer, got in ours.items():
        want = source.by_layer[layer]
        errors[layer] = np.linalg.norm(got[:, -want.shape[1] :] - want, axis=(0, 2)) / np.linalg.norm(want, axis=(0, 2))
    first = next(iter(errors.values()), np.zeros(0))
    if len(first) < _FEWEST_TOKENS or not first[0] < _KEYS_ALIKE:
        return []
    checks = [_position_check(first, model.provider)] if 0 in errors else []
    if all(check.passed for check in checks):
        checks.append(_layer_check(errors, missing_shares(ours, source), model.provider))
    return checks


def _bundle_keys(model: TextModel, source: Keys) -> dict[int, np.ndarray]:
    ids = source.ids
    decoder = model.config["model"]["decoder"]
    pattern = decoder.get("outputs", {}).get("present_key_names")
    if pattern is None or "sliding_window" in decoder:
        return {}
    generator = model.greedy(len(ids) + 1)
    next(model.logits_from(generator, ids, len(ids) - 1))
    found = {}
    for layer, want in source.by_layer.items():
        got = generator.get_output(pattern % layer)[0, :, : len(ids)] if layer < decoder["num_hidden_layers"] else None
        if got is None or got.shape != (len(want), len(ids), want.shape[2]) or got.dtype.kind != "f":
            return {}
        found[layer] = got.astype(np.float32)
    return found


def _position_check(errors: np.ndarray, provider: str) -> Check:
    """The first layer's keys depend on token and position alone, and position 0 is not rotated at all."""
    early = np.median(errors[:4])
    late = np.median(errors[-16:])
    holds = bool(late <= 2 * early + 0.03)
    detail = f"first-layer keys are off by {early:.0%} at the start and {late:.0%} at position {len(errors)}"
    return Check(
        "position encoding", holds, detail + ("" if holds else "; the RoPE base or scaling is wrong"), provider
    )


def missing_shares(ours: dict[int, np.ndarray], source: Keys) -> dict[tuple[int, str], float]:
    """How much of each part's effect the bundle lacks: 1 where it is dead, 0 where it is only rounded."""
    shares: dict[tuple[int, str], float] = {}
    for layer in sorted({layer for layer, _ in source.without}):
        want = source.by_layer[layer + 1]
        moves = [source.without[layer, part] for part in _PARTS]
        # The positions that both records hold, but the first, whose values are far larger than the others'.
        end = min(len(source.ids), _TOKENS)
        start = max(1, len(source.ids) - want.shape[1], end - moves[0].shape[1])
        if end - start < _FEWEST_TOKENS // 2:
            continue
        error = ours[layer + 1][:, start:end] - want[:, start - len(source.ids) :][:, : end - start]
        directions = np.stack([move[:, start - end :].ravel() for move in moves], 1)
        fitted = np.linalg.lstsq(directions, error.ravel())[0]
        # A part that does next to nothing fits any noise with a large share.
        is_told = np.abs(fitted) * np.linalg.norm(directions, axis=0) > _LEAST_OF_ERROR * np.linalg.norm(error)
        shares |= {(layer, part): float(share) for part, share in zip(_PARTS, fitted * is_told, strict=True)}
    return shares


def _layer_check(errors: dict[int, np.ndarray], missing: dict[tuple[int, str], float], provider: str) -> Check:
    medians = {layer: float(np.median(error)) for layer, error in errors.items()}
    for layer, median in medians.items():
        shares = {part: missing.get((layer - 1, part), 0) for part in _PARTS}
        part = max(shares, key=lambda part: abs(shares[part]))
        if not abs(shares[part]) < _MOST_MISSING:
            detail = f"the {part} of layer {layer - 1} has {1 - shares[part]:z.0%} of its effect in the source"
            return Check("weights", False, detail, provider)
        if not median < _KEYS_UNLIKE:
            detail = f"keys are off by {median:.0%} in layer {layer}; weights there or just before are wrong"
            return Check("weights", False, detail, provider)
    detail = f"attention keys are within {max(medians.values()):.0%} of the source's in all {len(medians)} layers"
    if missing:
        detail += f", and no MLP's or attention's effect is off by {_MOST_MISSING:.0%}"
    return Check("weights", True, detail, provider)
