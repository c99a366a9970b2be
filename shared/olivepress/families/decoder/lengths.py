"""Lengths at which a model's attention changes: a sliding window, a chunk, LongRoPE's original context."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tokenizers
import torch
import transformers

from olivepress.basics.errors import OlivepressError
from olivepress.checks import reference
from olivepress.tasks.text.logits import Passage

_SHORT_LENGTH = 32
_PROMPT, _STEPS = 3 * _SHORT_LENGTH, 4
_VOCABULARY = 288
# Some models leave RoPE out of every fourth layer, with no kind of its own for that.
_FEWEST_LAYERS = 4
_ORIGINAL = "original_max_position_embeddings"


def _declared(settings: Any, key: str) -> int | None:
    """A config.json may hold keys that its architecture ignores."""
    return getattr(settings, key) if hasattr(type(settings), key) else None


def turning_points(settings: Any) -> dict[str, int]:
    """Those inside the context, by their keys in the config."""
    lengths = {key: _declared(settings, key) for key in ("sliding_window", "attention_chunk_size")}
    if "sliding_attention" not in _layer_types(settings):
        del lengths["sliding_window"]
    rope = getattr(settings, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        lengths[_ORIGINAL] = rope[_ORIGINAL]
    context = getattr(settings, "max_position_embeddings", 0)
    return {key: length for key, length in lengths.items() if length and length < context}


def _layer_types(settings: Any) -> list[str]:
    """With no list, as in Mistral and Phi-3, a window holds for every layer."""
    return getattr(settings, "layer_types", None) or ["sliding_attention"] * settings.num_hidden_layers


def _layers_with_every_kind(settings: Any) -> int:
    kinds = _layer_types(settings)
    return max(kinds.index(kind) + 1 for kind in kinds)


def first_layers(settings: Any) -> int | None:
    """So many hold every kind of layer. None for a model with hardly more."""
    layers = max(_FEWEST_LAYERS, _layers_with_every_kind(settings))
    return layers if settings.num_hidden_layers > layers + 1 else None


def set_windows(graph_path: Path, settings: Any, layers: int | None = None) -> None:
    """Both exporters leave the window out for some architectures."""
    window = turning_points(settings).get("sliding_window")
    if window is None:
        return
    model = onnx.load(graph_path, load_external_data=False)
    attentions = [node for node in model.graph.node if node.op_type == "GroupQueryAttention"]
    for node, kind in zip(attentions, _layer_types(settings), strict=False):
        if kind == "sliding_attention" and len(attentions) == (layers or settings.num_hidden_layers):
            others = [attribute for attribute in node.attribute if attribute.name != "local_window_size"]
            del node.attribute[:]
            node.attribute.extend([*others, onnx.helper.make_attribute("local_window_size", window)])
    onnx.save(model, graph_path)


def save_miniature(settings: Any, folder: Path) -> tuple[Any, Passage]:
    """A few narrow, random layers of the same architecture, with short lengths. Returns its config and its logits.

    A prompt past the real lengths would take a 4B model minutes and gigabytes.
    """
    miniature = _scaled_down(settings)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        try:
            model = transformers.AutoModelForCausalLM.from_config(miniature, dtype=torch.float32)
        except (ValueError, RuntimeError) as error:
            raise OlivepressError(f"Its attention cannot be proven at long positions: {error}") from error
        for matrix in (weight for weight in model.parameters() if weight.ndim > 1):
            # At the usual small scale, attention is even and positions hardly matter.
            matrix.normal_(std=matrix.shape[-1] ** -0.5)
    model.save_pretrained(folder)
    tokens = ["<pad>", "<s>", "<|endoftext|>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    ids = np.random.default_rng(0).integers(3, _VOCABULARY, _PROMPT + _STEPS).tolist()
    logits = reference.logits_at(reference.load_exact(folder), ids, range(_PROMPT, len(ids)))
    return miniature, Passage(ids, _PROMPT, logits)


def _scaled_down(settings: Any) -> Any:
    miniature = copy.deepcopy(settings)
    head_size = getattr(settings, "head_dim", None) or settings.hidden_size // settings.num_attention_heads
    kinds = _layer_types(settings)
    layers = min(len(kinds), max(2, _layers_with_every_kind(settings)))
    changes = {
        "num_hidden_layers": layers,
        "layer_types": kinds[:layers],
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        # Gemma scales its embedding by the root of this, which exporters round.
        "hidden_size": 64 if _declared(settings, "head_dim") else 2 * head_size,
        "intermediate_size": 64,
        "moe_intermediate_size": 64,
        "vocab_size": _VOCABULARY,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    lengths = turning_points(settings)
    changes |= dict.fromkeys(lengths, _SHORT_LENGTH)
    if _ORIGINAL in lengths:
        miniature.rope_parameters[_ORIGINAL] = _SHORT_LENGTH
        changes["max_position_embeddings"] = 4 * _PROMPT
    miniature.update({key: value for key, value in changes.items() if getattr(settings, key, None) is not None})
    return miniature
