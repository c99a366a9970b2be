"""Export the three graphs of a Mistral 3 model in float32, and prove them against PyTorch."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import transformers

from olivepress.basics.cache import scratch_folder
from olivepress.basics.checks import Check, require
from olivepress.basics.devices import CPU
from olivepress.basics.errors import OlivepressError
from olivepress.basics.files import read_json
from olivepress.basics.progress import doing
from olivepress.bundle import genai_config
from olivepress.checks import reference
from olivepress.families.decoder.assemble import Rope, assemble, drop_image_input, lazy_weights
from olivepress.families.decoder.export import SHORT_POSITIONS, in_first_layers, prove_export
from olivepress.families.ministral.fp8 import is_fp8
from olivepress.families.ministral.settings import longest_side, source_config, write_settings
from olivepress.families.ministral.source import PixtralPreparer
from olivepress.graph import edit, io
from olivepress.graph.edit import Builder, operand
from olivepress.graph.embeddings import token_lookups
from olivepress.graph.feeds import Feeds
from olivepress.parity import repair
from olivepress.runtime.ranges import open_session
from olivepress.tasks.text.logits import record_logits
from olivepress.tasks.vision import pictures
from olivepress.tasks.vision.proof import FEATURES_EXACT

# A larger decoder is checked by its first layers and its head: whole, in float32, it would not fit in memory.
_MOST_LAYERS_CHECKED = 4
_LAYERS_CHECKED = 2


def require_ministral(checkpoint: Path) -> None:
    """Needs only the settings, so a model that cannot work is refused before its weights are downloaded."""
    config = read_json(checkpoint / "config.json")
    parts = (config, config.get("text_config", {}), config.get("vision_config", {}))
    kinds = [part.get("model_type") for part in parts]
    if kinds not in (["mistral3", "ministral3", "pixtral"], ["mistral3", "mistral", "pixtral"]):
        raise OlivepressError(f"{' with '.join(filter(None, kinds))} is not supported: this is for Ministral 3.")
    if config.get("quantization_config") and not is_fp8(checkpoint):
        raise OlivepressError("This checkpoint is already quantized. Build from the BF16 or the FP8 release.")
    PixtralPreparer(checkpoint)


def export_text(checkpoint: Path, folder: Path, halve: bool = False) -> list[Check]:
    text = source_config(checkpoint).text_config
    depth = text.num_hidden_layers
    layers = depth if depth <= _MOST_LAYERS_CHECKED else _LAYERS_CHECKED
    doing("Running the source model")
    expected = record_logits(checkpoint, window=SHORT_POSITIONS, layers=layers)
    bundle = folder / "check"
    _write_text_only_bundle(checkpoint, bundle, layers)
    checks = prove_export(bundle, expected)
    shutil.rmtree(bundle)
    doing("Exporting the decoder")
    io.save(_decoder(checkpoint, depth), folder / io.GRAPH_FILE, halve)
    write_settings(checkpoint, folder)
    return in_first_layers(checks, None if layers == depth else layers, depth)


def _decoder(checkpoint: Path, layers: int) -> ir.Model:
    config = source_config(checkpoint)
    text = config.text_config
    text.num_hidden_layers = layers
    rotary = transformers.models.ministral3.modeling_ministral3.Ministral3RotaryEmbedding(text)
    rope = Rope(rotary.inv_freq.numpy(), float(rotary.attention_scaling))
    return assemble(text, rope, config.image_token_id, lazy_weights(checkpoint))


def _write_text_only_bundle(checkpoint: Path, folder: Path, layers: int) -> None:
    """The decoder as a plain text model, which GenAI runs without the other two graphs."""
    folder.mkdir()
    model = _decoder(checkpoint, layers)
    drop_image_input(model.graph)
    io.save(model, folder / io.GRAPH_FILE)
    write_settings(checkpoint, folder, layers)
    config = genai_config.read(folder)
    config["model"]["type"] = "decoder"
    genai_config.sync_inputs(config["model"]["decoder"], model.graph)
    genai_config.write(folder, config)


def export_vision(checkpoint: Path, folder: Path) -> list[Check]:
    """Writes vision.onnx and embedding.onnx."""
    doing("Exporting the vision and embedding graphs with mobius")
    config = source_config(checkpoint)
    tower = config.vision_config
    for name, model in export_vision_with_mobius(checkpoint):
        if name == "vision":
            side = longest_side(checkpoint, config)
            head_size = tower.hidden_size // tower.num_attention_heads
            free_patch_positions(model.graph, side, head_size, tower.rope_parameters["rope_theta"])
        io.save(model, folder / f"{name}.onnx")
    del model
    preparer = PixtralPreparer(checkpoint)
    inputs = preparer.inputs([pictures.picture(pictures.HELD_OUT_SEED, (5 * preparer.cell, 8 * preparer.cell))], "")
    want = preparer.image_features(reference.load_exact(checkpoint, layers=1), inputs).numpy()
    session = open_session(ir.to_proto(io.load(folder / "vision.onnx")), ["image_features"], folder)
    got = session.run(None, {"pixel_values": inputs["pixel_values"].numpy()})[0]
    error = np.linalg.norm(got - want) / np.linalg.norm(want)
    detail = f"the features are within {error:.1e} of PyTorch's (limit {FEATURES_EXACT:.0e})"
    checks = [Check("export parity of the vision graph", bool(error <= FEATURES_EXACT), detail, CPU.provider)]
    require(checks, "The export")
    return checks


def export_vision_with_mobius(checkpoint: Path) -> Iterator[tuple[str, Any]]:
    """Olive's MobiusBuilder pass also writes a float decoder, whatever it is asked for, and loads every weight."""
    import mobius
    import torch
    from mobius._weight_loading import apply_weights

    weights = lazy_weights(checkpoint)
    package = mobius.build(str(checkpoint), dtype="f32", execution_provider="cpu", load_weights=False)
    for name, component in (("vision", "vision_encoder"), ("embedding", "embedding")):
        model = package.pop(component)
        empty = [key for key, value in model.graph.initializers.items() if value.const_value is None]
        readers = {key: weights.get(key.removeprefix(f"{component}.")) for key in empty}
        apply_weights(model, {key: torch.from_numpy(read()) for key, read in readers.items() if read})
        yield name, model


def halve(graph: Path, cases: Sequence[Feeds]) -> list[str]:
    """Convert a graph to float16 where it lies. Returns the nodes that stay in float32."""
    scan = repair.scan(graph, cases)
    model = io.load(graph)
    repair.convert(model.graph, scan, scan.kept)
    with scratch_folder() as scratch:
        io.save(model, scratch / graph.name)
        for file in scratch.iterdir():
            shutil.move(file, graph.with_name(file.name))
    return scan.kept


def free_patch_positions(graph: ir.Graph, longest_side: int, head_size: int, base: float) -> None:
    """One table for rows and one for columns, each of `longest_side` patches."""
    rows, columns = (node.outputs[0] for node in graph if node.op_type == "Range")
    frequencies = 1 / np.float32(base) ** (np.arange(0, head_size, 2, dtype=np.float32) / head_size)
    angles = np.arange(longest_side, dtype=np.float32)[:, None] * frequencies
    for name, function in (("cos_cache", np.cos), ("sin_cache", np.sin)):
        (lookup,) = (node for node in graph if node.op_type == "Gather" and name in str(operand(node, 0).name))
        build = Builder(lookup, f"patch_{name}")
        shape = build.op("Concat", build.op("Shape", rows), build.op("Shape", columns), build.integers([1]), axis=0)
        halves = []
        for axis, positions in enumerate((rows, columns)):
            half = build.op("Gather", build.constant(function(angles[:, axis::2])), positions)
            halves.append(build.op("Expand", build.op("Unsqueeze", half, build.integers([1 - axis])), shape))
        grid = build.op("Concat", *halves, axis=-1)
        edit.replace(lookup, build.op("Reshape", grid, build.integers([1, -1, head_size // 2])))


def drop_token_table(graph: ir.Graph) -> None:
    """Text positions become zeros, which a decoder that looks tokens up on its own never reads."""
    lookups = token_lookups(graph)
    if not lookups:
        raise OlivepressError("The graph has no token table to drop.")
    for lookup in lookups:
        zero = np.zeros(1, edit.tensor_of(operand(lookup, 0)).dtype.numpy())
        lookup.outputs[0].replace_all_uses_with(Builder(lookup).constant(zero))
