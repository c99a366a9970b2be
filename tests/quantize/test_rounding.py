import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from olivepress.graph import io
from olivepress.graph.nbits import HELPER_SHIFTS, Format, replace_with_blocks
from olivepress.quantize import covariance as covariances
from olivepress.quantize import feedback, rounding
from olivepress.quantize.allocation import Menu, measure_losses, within_size
from olivepress.quantize.grid import choose_scales, dequantize, round_to_nearest
from olivepress.quantize.statistics import Sensitivity, _fisher_probe

TOKENS = 7000
seeded = settings(derandomize=True, deadline=None, max_examples=25, database=None)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def dense(blocks, columns):
    codes, scales, zeros = map(torch.from_numpy, (blocks.codes, blocks.scales, blocks.zeros))
    return dequantize(codes, scales.float(), zeros, blocks.format, columns)


def nearest(weight, fmt):
    return round_to_nearest(weight, fmt, torch.ones(weight.shape[1]))[0]


def covariance(size):
    basis = torch.linalg.qr(torch.randn(size, size))[0]
    return basis * torch.logspace(0, -2.5, size) @ basis.T


def loss(error, sensitivity):
    return float((sensitivity.rows @ error @ sensitivity.columns * error).sum() / 2)


formats = st.one_of(
    st.builds(
        Format, st.just(4), st.sampled_from([32, 64, 128, 256]), st.sampled_from([0, *HELPER_SHIFTS]), st.booleans()
    ),
    st.builds(Format, st.just(8), st.sampled_from([32, 128]), st.just(0), st.booleans()),
)


@seeded
@given(st.lists(formats, min_size=1, max_size=3))
def test_onnxruntime_reads_what_was_written(tmp_path_factory, chosen):
    columns, rows = 144, 24 * len(chosen)
    parts = [nearest(torch.randn(24, columns), fmt) for fmt in chosen]
    weight = torch.cat([dense(part, columns) for part in parts]).numpy()
    x, ids = ir.val("x", ir.DataType.FLOAT, [1, 3, columns]), ir.val("ids", ir.DataType.INT64, [1, rows])
    table = ir.val("table", const_value=ir.tensor(weight))
    nodes = [ir.node("Gather", [table, ids]), ir.node("MatMul", [x, table])]
    outputs = [node.outputs[0] for node in nodes]
    for name, output in zip("ab", outputs, strict=True):
        output.name, output.dtype = name, ir.DataType.FLOAT
    graph = ir.Graph([x, ids], outputs, nodes=nodes, initializers=[table], opset_imports={"": 21})
    replace_with_blocks("w", parts, columns, nodes[1], nodes[0])
    path = tmp_path_factory.mktemp("nbits") / "model.onnx"
    io.save(ir.Model(graph, ir_version=10), path)
    inputs = torch.randn(1, 3, columns).numpy()
    looked_up, product = ort.InferenceSession(path).run(None, {"x": inputs, "ids": np.arange(rows)[None]})
    np.testing.assert_allclose(looked_up[0], weight, atol=1e-5)
    assert np.linalg.norm(product - inputs @ weight.T) < 0.02 * np.linalg.norm(product)
    stored = sum(v.const_value.nbytes for name, v in graph.initializers.items() if name.startswith("w."))
    assert stored == sum(24 * fmt.row_bytes(columns) for fmt in chosen)


@pytest.mark.parametrize("group", HELPER_SHIFTS)
def test_a_helper_code_is_worth_its_bits(group):
    weight = torch.randn(64, 1152)
    plain, helped = ((dense(nearest(weight, Format(4, 128, g)), 1152) - weight).square().mean() for g in (0, group))
    assert plain / helped > 0.85 * 4 ** (4 / group)


def test_one_sided_rounding_is_gptq(monkeypatch):
    """Against the published algorithm, which works with the inverse Hessian."""
    monkeypatch.setattr(feedback, "_MOST_DAMPING", 0.0)
    monkeypatch.setattr(feedback, "_LONGEST_COLUMN_RUN", 1)
    weight, hessian, fmt = torch.randn(20, 96), covariance(96), Format(4, 32)
    got = dense(rounding.round_matrix(weight, fmt, Sensitivity(hessian, torch.ones(20), TOKENS)), 96)
    step = choose_scales(weight, fmt, feedback.column_feedback(hessian, 0).cost)[0].repeat_interleave(32, 1).double()
    remaining, inverse, want = weight.double(), hessian.double().inverse(), torch.zeros(20, 96)
    for j in hessian.diagonal().argsort(descending=True):
        want[:, j] = (remaining[:, j] / step[:, j]).round().clamp(-8, 7) * step[:, j]
        remaining -= torch.outer((remaining[:, j] - want[:, j]) / inverse[j, j], inverse[j])
        inverse -= torch.outer(inverse[:, j], inverse[j]) / inverse[j, j]
    assert torch.isclose(got, want).float().mean() > 0.97


@pytest.mark.parametrize("fmt", [Format(4, 128), Format(4, 128, 9), Format(4, 64, 3, False)], ids=str)
def test_each_side_lowers_the_loss_and_the_forecast_holds(fmt):
    weight, both = torch.randn(100, 288), Sensitivity(covariance(288), covariance(100), TOKENS)
    columns_only = Sensitivity(both.columns, both.rows.diagonal(), TOKENS)
    rounded = nearest(weight, fmt), *(rounding.round_matrix(weight, fmt, known) for known in (columns_only, both))
    plain, one_sided, two_sided = (loss(dense(blocks, 288) - weight, both) for blocks in rounded)
    assert two_sided < 0.8 * one_sided < 0.5 * plain
    assert 0.4 < two_sided / measure_losses(weight, [fmt], both)[0] < 1.2


@pytest.mark.parametrize("fmt", [Format(4, 32), Format(4, 32, 4), Format(8, 32, 0, False)], ids=str)
def test_dead_rows_and_channels_survive(fmt):
    weight, hessian = torch.randn(16, 64), covariance(64)
    weight[3], weight[:, :32], hessian[40], hessian[:, 40] = 0, 0, 0, 0
    error = dense(rounding.round_matrix(weight, fmt, Sensitivity(hessian, covariance(16), TOKENS)), 64) - weight
    assert error.norm() < 0.25 * weight.norm()


def test_rows_cancel_errors_where_only_the_diagonal_of_the_columns_is_known():
    weight = torch.randn(100, 288)
    loudness = torch.rand(288) + 0.1
    rows = covariance(100)
    fmt = Format(4, 128, 9)
    rounded = nearest(weight, fmt), rounding.round_matrix(weight, fmt, Sensitivity(loudness, rows, TOKENS))
    plain, coupled = (loss(dense(blocks, 288) - weight, Sensitivity(loudness.diag(), rows, 0)) for blocks in rounded)
    assert coupled < 0.8 * plain


def test_a_covariance_from_few_tokens_does_no_harm_on_new_ones():
    """The inputs are independent, so all that the few tokens show of their coupling is noise."""
    weight = torch.randn(64, 512)
    tokens = torch.randn(400, 512)
    fmt = Format(4, 128)
    blocks = rounding.round_matrix(weight, fmt, Sensitivity(tokens.T @ tokens, torch.ones(64), len(tokens)))
    fed_back, plain = ((dense(rounded, 512) - weight).square().sum() for rounded in (blocks, nearest(weight, fmt)))
    assert fed_back < 1.1 * plain


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_stored_covariance_is_that_of_numpy(dtype):
    x = (torch.randn(300, 600) @ torch.randn(600, 600) * torch.logspace(-6, 6, 600)).to(dtype)
    weights = torch.rand(300)
    total = torch.zeros(600, 600)
    covariances.add_tokens(total, x, weights, weights)
    got = covariances.unpacked(covariances.packed(total), total.diagonal())
    weighted = x.double().numpy() * weights.numpy()[:, None]
    want = weighted.T @ weighted
    assert np.abs((got.numpy() - want) / np.sqrt(np.outer(want.diagonal(), want.diagonal()))).max() < 0.01


def test_probes_have_the_covariance_of_the_fisher_matrix():
    logits = torch.randn(6)
    probes, p = _fisher_probe(logits.expand(1, 40_000, 6), seed=0)[0], logits.softmax(0)
    torch.testing.assert_close(probes.T @ probes / len(probes), p.diag() - p.outer(p), atol=4e-3, rtol=0)


@seeded
@given(st.integers(0, 1000), st.floats(1, 2))
def test_allocation_fits_and_is_near_the_best_possible(seed, ratio):
    rng, steps = np.random.default_rng(seed), np.array([4, 4.5, 5, 6, 8])
    menus = [Menu([], np.zeros((5, 1), int), steps * 2 * rng.integers(5, 20), np.zeros(5)) for _ in range(30)]
    losses = [rng.lognormal() * 4.0**-steps for _ in menus]
    budget = int(ratio * sum(menu.size[0] for menu in menus))
    chosen = within_size(menus, losses, budget)
    best = np.zeros(budget + 1)
    for menu, own in zip(menus, losses, strict=True):
        best = np.min([np.r_[[np.inf] * int(s), best[: -int(s)]] + x for s, x in zip(menu.size, own, strict=True)], 0)
    assert sum(menu.size[plan] for menu, plan in zip(menus, chosen, strict=True)) <= budget
    assert sum(own[plan] for own, plan in zip(losses, chosen, strict=True)) <= 1.08 * best[-1]
