"""RoPE that differs between a model's kinds of layers. mobius gives all of OLMo 3's layers one table."""

from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
import transformers

from olivepress.graph import edit, io
from olivepress.graph.edit import Builder
from olivepress.graph.rotary_tables import COS, SIN, rotary_tables


def set_rope_by_layer(graph_path: Path, settings: Any) -> None:
    """With transformers' own frequencies. The weight file stays as it is."""
    kinds = getattr(settings, "layer_types", None) or []
    if not kinds or not set(kinds) <= (getattr(settings, "rope_parameters", None) or {}).keys():
        return
    model = io.load(graph_path)
    attentions = [node for node in model.graph if node.op_type == "GroupQueryAttention"]
    if len(attentions) != len(kinds) or not all(edit.attributes(node).get("do_rotary") for node in attentions):
        return
    with torch.device("meta"):
        rotary_class = type(transformers.AutoModel.from_config(settings).rotary_emb)
    rotary = rotary_class(settings)
    for kind in dict.fromkeys(kinds):
        frequencies = getattr(rotary, f"{kind}_inv_freq").numpy()
        amplitude = getattr(rotary, f"{kind}_attention_scaling")
        tables = rotary_tables(Builder(attentions[0], kind), frequencies, amplitude, settings.max_position_embeddings)
        for node in (node for node, own in zip(attentions, kinds, strict=True) if own == kind):
            node.replace_input_with(COS, tables[0])
            node.replace_input_with(SIN, tables[1])
    io.remove_unused(model)
    io.name_new_values(list(model.graph))
    io.name_nodes_apart(model.graph)
    ir.save(model, graph_path)
