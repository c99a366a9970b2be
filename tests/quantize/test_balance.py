"""Gated neurons are evened out without changing the model."""

import pytest
import torch

from olivepress.families.decoder.edits import fuse_projections
from olivepress.graph import io
from olivepress.graph.nbits import Format
from olivepress.quantize import balance
from olivepress.quantize.grid import dequantize, round_to_nearest
from olivepress.quantize.matrices import find_matrices
from olivepress.quantize.program import FloatWeights, Program, window_feeds

CPU = torch.device("cpu")


def logits_of(graph, matrices):
    program = Program(graph, matrices, CPU)
    feeds = window_feeds(graph, {"input_ids": torch.arange(20, 50)[None]}, 16)
    return program.run(program.stages[0], feeds, FloatWeights(CPU, torch.float32))["logits"]


@pytest.mark.parametrize("is_fused", [False, True])
def test_factors_leave_the_logits_as_they_are(is_fused, exported):
    graph = io.load(exported() / "model.onnx").graph
    if is_fused:
        fuse_projections(graph)
    matrices = find_matrices(graph)
    want = logits_of(graph, matrices)
    readers = list(balance.gated_pairs(matrices))
    assert ["down_proj" in reader.name for reader in readers] == [True, True]
    plain = readers[0].read(CPU)
    note = {reader.name: balance.as_text(torch.linspace(0.5, 16, reader.columns)) for reader in readers}

    balance.apply(matrices, note, CPU)
    torch.testing.assert_close(readers[0].read(CPU)[:, -1], 16 * plain[:, -1])
    torch.testing.assert_close(logits_of(graph, matrices), want, atol=1e-4, rtol=0)

    balance.apply_to_graph(graph, note)
    afresh = find_matrices(graph)
    torch.testing.assert_close(afresh[matrices.index(readers[0])].read(CPU)[:, -1], 16 * plain[:, -1])
    torch.testing.assert_close(logits_of(graph, afresh), want, atol=1e-4, rtol=0)


def test_an_mlp_with_no_gate_is_left_alone(exported):
    assert not balance.gated_pairs(find_matrices(io.load(exported("gpt2") / "model.onnx").graph))


def test_loud_neurons_are_rounded_more_finely():
    torch.manual_seed(0)
    weight = torch.randn(256, 512)
    loudness = torch.ones(512).index_fill(0, torch.arange(0, 512, 64), 1000)
    fmt = Format(4, 128)

    def loss(factors):
        blocks = round_to_nearest(weight * factors, fmt, loudness / factors**2)[0]
        rounded = dequantize(*map(torch.from_numpy, (blocks.codes, blocks.scales, blocks.zeros)), fmt, 512) / factors
        return ((rounded - weight).square() @ loudness).sum()

    assert loss(balance.best_factors(weight, loudness)) < 0.6 * loss(torch.ones(512))
