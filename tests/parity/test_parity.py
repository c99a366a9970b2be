"""float16 faults are caught and repaired without a GPU."""

import csv
import json

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx.reference import ReferenceEvaluator
from scipy import stats

import olivepress
from conftest import cli
from graphs import node, save_graph, save_overflowing
from olivepress import CheckFailed, UsageError
from olivepress.parity import experiments, table
from olivepress.parity.experiments import _measure
from olivepress.parity.run import RECOMMENDED
from tiny import save_overflowing_llama

SMALL = {"runs": 4, "test_cases": 4, "workers": 1}


def by_name(found):
    return {row["experiment"]: row for row in found["rows"]}


@pytest.mark.parametrize(
    ("kind", "overflowing", "fewest"),
    [
        ("layer norm", {"square", "variance"}, {"square_node", "variance_node", "deviation_node"}),
        ("residual", {"branch", "stream"}, {"branch_node", "stream_node", "normed_node"}),
        ("own cast", set(), set()),
    ],
)
def test_a_fault_is_caught_and_repaired(kind, overflowing, fewest, tmp_path):
    graph = save_overflowing(tmp_path / "model.onnx", kind)
    found = olivepress.parity(graph, tmp_path / "out.csv", export=tmp_path / "half.onnx", all=True, **SMALL)
    rows = by_name(found)
    assert {own["tensor"] for own in found["tensors"] if own["overflows"]} == overflowing
    assert set(found["fewest_nodes_in_fp32"]) == fewest
    assert (rows["fp16"]["top1_match_rate"] < 0.7) == bool(overflowing)
    assert rows["fp32"]["kl"] == 0 and 0 < rows[RECOMMENDED]["kl"] < 1e-4 and "only MatMul in fp16" in rows
    assert all(row["status"] == "ok" for row in rows.values())
    x = {"x": np.random.default_rng(5).normal(size=(3, 32)).astype(np.float32)}
    want, got = (ort.InferenceSession(path).run(None, x)[0] for path in (graph, tmp_path / "half.onnx"))
    assert np.abs(want - got).max() < 0.02


def test_a_llama_with_an_overflowing_mlp(tmp_path):
    found = olivepress.parity(save_overflowing_llama(tmp_path / "model"), tmp_path / "out.csv", **SMALL)
    rows = by_name(found)
    assert rows["fp16"]["nan_rate"] == 1 and rows["searched: fewest nodes in fp32"]["nan_rate"] == 0
    assert any("down_proj" in name for name in found["fewest_nodes_in_fp32"]) and rows[RECOMMENDED]["kl"] < 1e-3
    assert found["rows"][0]["nan_rate"] == 0 and found["rows"][0]["wins"] > 0


def test_verify_catches_an_overflow_without_a_gpu(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr("olivepress.runtime.providers.load_on_gpu", lambda *_: None)
    monkeypatch.setenv("OLIVEPRESS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("olivepress.graph.float16.SAFE_MAGNITUDE", float("inf"))
    with pytest.raises(CheckFailed, match="emulated float16 arithmetic"):
        olivepress.build(
            recipe, "cuda", model=save_overflowing_llama(tmp_path / "model"), output=tmp_path / "out", effort="standard"
        )


def test_a_failed_experiment_stays_in_the_table_and_a_table_is_kept(tmp_path, monkeypatch):
    measure, graph = _measure, save_overflowing(tmp_path / "=model.onnx", "own cast")
    monkeypatch.setattr(
        experiments, "_measure", lambda folder, own, *rest: 1 / 0 if own.weights_only else measure(folder, own, *rest)
    )
    found = olivepress.parity(graph, path := tmp_path / "out.csv", **SMALL)
    assert found["rows"][-1]["status"] == "failed: division by zero"
    assert {row["model_name"] for row in csv.DictReader(path.open())} == {"'=model.onnx"}
    before = path.read_bytes()
    with pytest.raises(UsageError, match="--overwrite"):
        olivepress.parity(graph, path, **SMALL)
    again = olivepress.parity(csv=path, skip_test=True)
    assert [row["experiment"] for row in again["rows"]] == [row["experiment"] for row in found["rows"]]
    assert path.read_bytes() == before


RUNS = {
    "good": [0.99, 0.97, 0.98, 1.0, 0.96, 0.99],
    "same, but slow": [0.99, 0.97, 0.98, 1.0, 0.96, 0.99],
    "a little worse each time": [0.98, 0.961, 0.969, 0.99, 0.95, 0.981],
}


@pytest.mark.parametrize("saved", [{}, {"delimiter": ";", "lineterminator": "\r\n\r\n"}])
def test_the_table_of_onnx_runtimes_tool_is_ranked(saved, tmp_path):
    latency = "average_latency(batch_size=8,sequence_length=1,past_sequence_length=32)"
    with (tmp_path / "old.csv").open("w", encoding="utf-8-sig", newline="") as file:
        rows = [
            [at, name, 1 + 9 * ("slow" in name), np.mean(own), 250, own] for at, (name, own) in enumerate(RUNS.items())
        ]
        csv.writer(file, **saved).writerows(
            [["run_id", "Experiment", latency, "top1_match_rate", "onnx_size_in_MB", table.PER_RUN], *rows]
        )
    found = json.loads(cli("parity", "--skip_test", "--csv", tmp_path / "old.csv", "--json").stdout)
    assert [(row["experiment"], row["wins"]) for row in found["rows"]] == list(zip(RUNS, (1, 1, 0), strict=True))
    assert found["rows"][0]["score"] == pytest.approx(1000 * np.mean(RUNS["good"]) - 10 - 2.5, abs=1e-3)
    identical, pair, _ = csv.DictReader((tmp_path / "old.stats.csv").open())
    a, b = RUNS["good"], RUNS["a little worse each time"]
    wanted = [*stats.mannwhitneyu(a, b), *stats.ttest_ind(a, b), 3 * stats.ttest_rel(a, b).pvalue]
    assert [
        float(pair[key]) for key in ("U_statistic", "U_pvalue", "T_statistic", "T_pvalue", "holm_pvalue")
    ] == pytest.approx(wanted)
    assert identical["winner"] == "" and float(pair["T_pvalue"]) > 0.05


def test_emulated_latency_does_not_rank():
    rows = [
        {
            "experiment": name,
            "top1_match_rate": 1.0,
            "latency_ms": ms,
            "onnx_size_in_MB": size,
            "ran_on": "cpu, emulated",
        }
        for name, ms, size in (("large", 1, 500), ("small", 900, 250))
    ]
    assert table.ranked(rows, [])[0]["experiment"] == "small"


@pytest.mark.parametrize("guard", ["Add", "Max"])
def test_an_epsilon_that_float16_cannot_hold_stays_in_float32(guard, tmp_path):
    nodes = [
        node("MatMul", "x first", "h"),
        node("Mul", "h h", "square"),
        node("ReduceMean", "square", "mean", axes=[1]),
    ]
    nodes += [node(guard, "mean tiny", "safe"), node("Sqrt", "safe", "root"), node("Div", "h root", "logits")]
    graph = save_graph(tmp_path / "model.onnx", nodes, {"first": np.eye(32), "tiny": 1e-16})
    olivepress.parity(graph, tmp_path / "out.csv", export=tmp_path / "half.onnx", **SMALL)
    half = ReferenceEvaluator(onnx.load(tmp_path / "half.onnx"))
    assert not half.run(None, {"x": np.zeros((1, 32), np.float32)})[0].any()
