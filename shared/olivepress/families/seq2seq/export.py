"""Export T5, BART or Marian in float32, and prove the export against PyTorch."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
import transformers

from olivepress.basics.checks import Check, require
from olivepress.basics.devices import CPU, Device
from olivepress.basics.errors import OlivepressError
from olivepress.basics.files import read_json, write_json
from olivepress.basics.progress import doing
from olivepress.bundle import genai_config, plain
from olivepress.bundle.generation import generation_settings
from olivepress.checks import fidelity, reference
from olivepress.families.seq2seq import FAMILY, GRAPHS, T5_TYPES
from olivepress.families.seq2seq.assemble import ACTIVATIONS, CROSS_ATTENTIONS, assemble
from olivepress.graph import edit, io
from olivepress.graph.feeds import DECODER_IDS
from olivepress.graph.layers import PAST, PRESENT
from olivepress.tasks.seq2seq.model import Seq2SeqBundle
from olivepress.tasks.seq2seq.proof import CHECKED_TOKENS, held_out, logit_distance, record

# T5 has no limit of its own, and its attention takes memory by the square of the length.
_LONGEST_INPUT = 2048


def require_seq2seq(checkpoint: Path) -> None:
    """Needs only config.json, so a model that cannot work is refused before its weights are downloaded."""
    kind = read_json(checkpoint / "config.json").get("model_type")
    if kind not in FAMILY.model_types:
        raise OlivepressError(f"The model type {kind!r} is not supported: this is for {', '.join(FAMILY.model_types)}.")
    config = transformers.AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)
    activation = getattr(config, "dense_act_fn", None) or config.activation_function
    if activation not in ACTIVATIONS:
        raise OlivepressError(f"The activation {activation} is not supported.")
    if getattr(config, "encoder_attention_heads", 0) != getattr(config, "decoder_attention_heads", 0):
        raise OlivepressError("An encoder and a decoder with different numbers of heads are not supported.")


def export_seq2seq(checkpoint: Path, folder: Path) -> list[Check]:
    doing("Exporting")
    model = reference.load_model(checkpoint, torch.float32)
    tokenizer = reference.load_tokenizer(checkpoint)
    weights = {name.removeprefix("model."): weight.numpy for name, weight in model.state_dict().items()}
    if model.config.model_type in T5_TYPES:
        weights |= {f"{side}.position_bias": partial(_position_bias, getattr(model, side)) for side in GRAPHS}
        # mT5 has no such setting, and never scales.
        model.config.scale_decoder_outputs = getattr(model.config, "scale_decoder_outputs", False)
    io.save(assemble(model.config, weights), folder / io.GRAPH_FILE)
    tokenizer.save_pretrained(folder)
    write_json(folder / genai_config.GENERATION, generation_settings(checkpoint))
    context = getattr(model.config, "max_position_embeddings", _LONGEST_INPUT)
    plain.write(folder, {"task": "seq2seq", "context_length": context})

    # The halves are only for the check, and read the whole graph's weights where they are.
    halves = write_halves(folder / io.GRAPH_FILE, folder, CPU, io.save_in_place)
    bundle = Seq2SeqBundle(folder, CPU)
    expected = record(model, tokenizer, held_out(checkpoint)[:3], CHECKED_TOKENS // 4)
    checks = [fidelity.parity_check("export parity", logit_distance(bundle, expected), CPU.provider)]
    require(checks, "The export")
    del bundle
    for half in halves:
        half.unlink()
    return checks


@torch.no_grad()
def _position_bias(stack: Any) -> np.ndarray:
    """What the middle query adds for each key."""
    limit = stack.config.relative_attention_max_distance
    return stack.block[0].layer[0].SelfAttention.compute_bias(2 * limit + 1, 2 * limit + 1)[0, :, limit].numpy()


def write_halves(
    whole: Path, folder: Path, device: Device, save: Callable[[ir.Model, Path], None] = io.save
) -> list[Path]:
    paths = [folder / f"{name}.onnx" for name in GRAPHS]
    for path, keep in zip(paths, (keep_encoder, keep_decoder), strict=True):
        model = io.load(whole)
        keep(model)
        save(model, path)
    plain.write(folder, plain.read(whole.parent) | {"device": device.name, "graphs": [path.name for path in paths]})
    return paths


def _cross_caches(graph: ir.Graph, pattern: str) -> Iterator[ir.Value]:
    """The keys and values that pass from the encoder to the decoder. Names and types them."""
    attentions = [node for node in graph if node.op_type == "MultiHeadAttention"]
    cross_attentions = [node for node in attentions if str(node.name).split("/")[0].endswith(CROSS_ATTENTIONS)]
    cache = graph.outputs[-1].shape
    assert cache is not None
    for layer, node in enumerate(cross_attentions):
        for position, kind in enumerate(("key", "value"), 1):
            value = edit.operand(node, position)
            name = pattern.format(kind, "cross", layer)
            yield edit.declare(value, name, value.dtype or ir.DataType.FLOAT, "batch", cache[1], "source", cache[3])  # type: ignore[arg-type]


def keep_encoder(model: ir.Model) -> None:
    model.graph.outputs[:] = list(_cross_caches(model.graph, PRESENT))
    io.remove_unused(model, inputs_too=True)


def keep_decoder(model: ir.Model) -> None:
    graph = model.graph
    for value in list(_cross_caches(graph, PAST)):
        graph.inputs.append(ir.Value(name=value.name, type=value.type, shape=value.shape))
        value.replace_all_uses_with(graph.inputs[-1])
    io.remove_unused(model, inputs_too=True)
    renamed = {"attention_mask": "encoder_attention_mask", DECODER_IDS: "input_ids"}
    for value in graph.inputs:
        value.name = renamed.get(str(value.name), value.name)
