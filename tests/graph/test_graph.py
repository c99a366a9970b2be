"""Every graph edit is held to ONNX Runtime's result before the edit, or to PyTorch."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch

from olivepress.checks import reference
from olivepress.families.decoder.edits import fuse_projections, keep_last_token
from olivepress.graph import embeddings, io, rotate
from olivepress.graph.feeds import prompt_feeds
from olivepress.graph.rotary_tables import compute_rotary_tables
from olivepress.quantize import program as programs
from olivepress.quantize.matrices import find_matrices
from olivepress.quantize.program import FloatWeights, Program
from tiny import ARCHITECTURES

IDS = np.random.default_rng(0).integers(3, 500, (2, 80))
CPU = torch.device("cpu")


def logits(model, folder, **feeds):
    io.save(model, folder / "model.onnx")
    return ort.InferenceSession(folder / "model.onnx").run(
        ["logits"], prompt_feeds(model.graph, {"input_ids": IDS}, 16) | feeds
    )[0]


def source_logits(checkpoint):
    return reference.load_exact(checkpoint)(torch.from_numpy(IDS)).logits.detach().numpy()


def prepare(graph):
    rng = np.random.default_rng(0)
    embeddings.share_tied_table(graph)
    embeddings.whiten_tied_table(graph, rng)
    rotated = rotate.rotate_residual_stream(graph, rng)
    rotate.rotate_value_heads(graph, rng)
    fuse_projections(graph)
    compute_rotary_tables(graph)
    return rotated


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_rotation_is_exact_or_left_out(kind, exported, checkpoint, tmp_path):
    model = io.load(exported(kind) / "model.onnx")
    scales_branches_by_channel = kind in ("gemma2", "gemma3_text", "olmo2")
    assert prepare(model.graph) != scales_branches_by_channel
    np.testing.assert_allclose(logits(model, tmp_path), source_logits(checkpoint(kind)), atol=2e-4)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_the_pytorch_program_matches_transformers(kind, exported, checkpoint, monkeypatch):
    monkeypatch.setattr(programs, "WEIGHTS_PER_STAGE", 30_000)
    graph = io.load(exported(kind) / "model.onnx").graph
    prepare(graph)
    program = Program(graph, find_matrices(graph), CPU)
    values = {name: torch.from_numpy(data) for name, data in prompt_feeds(graph, {"input_ids": IDS}, 16).items()}
    for stage in program.stages:
        values = program.run(stage, values, FloatWeights(CPU, torch.float32))
    assert len(program.stages) > 2
    np.testing.assert_allclose(values["logits"], source_logits(checkpoint(kind)), atol=2e-4)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_last_token_logits_respect_padding(kind, exported, checkpoint, tmp_path):
    model, mask = io.load(exported(kind) / "model.onnx"), np.ones_like(IDS)
    mask[1, 50:] = 0
    keep_last_token(model.graph)
    want = source_logits(checkpoint(kind))[[0, 1], [79, 49], None]
    np.testing.assert_allclose(logits(model, tmp_path, attention_mask=mask), want, atol=2e-4)


def test_rotary_tables_are_no_longer_stored(exported, tmp_path):
    model = io.load(exported() / "model.onnx")
    assert "cos_cache" in model.graph.initializers
    compute_rotary_tables(model.graph)
    io.remove_unused(model)
    assert "cos_cache" not in model.graph.initializers


def test_an_irregular_rotary_table_is_kept(exported):
    graph = io.load(exported() / "model.onnx").graph
    table = graph.initializers["cos_cache"].const_value.numpy().copy()
    table[300:] *= 0.9
    graph.initializers["cos_cache"].const_value = ir.tensor(table)
    compute_rotary_tables(graph)
    assert graph.initializers["cos_cache"].uses()


def test_unused_initializers_go_from_subgraphs_too(tmp_path):
    text = """<ir_version: 10, opset_import: ["" : 21]>
    g (bool c) => (float[1] y) <float[1] outer = {1}, float[1] spare = {2}> {
        y = If (c) <
            then_branch = a () => (float[1] p) <float[1] inner = {3}, float[1] unused = {4}> { p = Add(outer, inner) },
            else_branch = b () => (float[1] q) { q = Identity(outer) }>
    }"""
    io.save(ir.from_proto(onnx.parser.parse_model(text)), tmp_path / "m.onnx")
    assert {name for graph in io.load(tmp_path / "m.onnx").graphs() for name in graph.initializers} == {
        "outer",
        "inner",
    }
    assert ort.InferenceSession(tmp_path / "m.onnx").run(None, {"c": np.array(True)})[0] == 4
