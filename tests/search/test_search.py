"""The exclusion search on graphs whose faults are known."""

import json
import os
import signal
import subprocess
import sys
import time

import jiwer
import numpy as np
import onnx
import onnxruntime as ort
import pytest
import sacrebleu
from scipy.spatial import distance

import olivepress
from conftest import cli, snapshot
from graphs import save_chain
from olivepress import OlivepressError, UsageError
from olivepress.graph.int8 import round_channels
from olivepress.graph.lowering import Unit
from olivepress.search.metrics import Scores
from olivepress.search.two_stage import TwoStage
from olivepress.search.workers import Workers

PLANTED = (7, 101, 188)
NAMES = sorted(f"p{at}_node" for at in PLANTED)


def answer(found):
    return {key: found[key] for key in ("encoder_nodes_to_exclude", "curve", "sensitive", "held_out_kl")}


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    config = save_chain(tmp_path_factory.mktemp("planted"), 200, PLANTED)
    return config, olivepress.search(config, export_final=config.with_name("out"), workers=1)


def test_it_finds_exactly_the_planted_nodes(planted):
    config, found = planted
    assert sorted(found["encoder_nodes_to_exclude"]) == NAMES and found["trials"] < 70
    assert (
        json.loads(config.with_suffix(".results.jsonl").read_text())["encoder_nodes_to_exclude"]
        == found["encoder_nodes_to_exclude"]
    )
    x = np.random.default_rng(1).normal(size=(1, 32)).astype(np.float32) * (np.arange(32) > 0)
    want, got = (
        ort.InferenceSession(path).run(None, {"x": x})[0]
        for path in (config.with_name("chain.onnx"), *found["exports"])
    )
    assert np.linalg.norm(got - want) < 0.03 * np.linalg.norm(want)
    assert all(name in config.with_name("search.results.report.html").read_text() for name in NAMES)


@pytest.mark.slow
def test_a_killed_search_resumes_to_the_same_answer_on_more_workers(planted, tmp_path):
    config = save_chain(tmp_path, 200, PLANTED, quant_test_dir="trials")
    (tmp_path / "trials").mkdir()
    (tmp_path / "trials/mine.txt").write_text("mine")
    with subprocess.Popen(
        [sys.executable, "-m", "olivepress", "search", "-c", config], stderr=subprocess.DEVNULL
    ) as first:
        while not list(tmp_path.glob("trials/*/state.json")) and first.poll() is None:
            time.sleep(0.002)
        first.kill()
    result = cli("search", "-c", config, "--workers", 2, "--json")
    assert "Resuming after" in result.stderr and answer(json.loads(result.stdout)) == answer(planted[1])
    assert {path.name for path in snapshot(tmp_path / "trials")} == {"mine.txt", "state.json"}


@pytest.mark.slow
def test_a_dask_cluster_that_loses_a_worker_gives_the_same_answer(planted, tmp_path):
    from distributed import Client, LocalCluster

    config = save_chain(tmp_path, 200, PLANTED, quant_test_dir="trials")
    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as cluster, Client(cluster) as client:
        command = [
            sys.executable,
            "-m",
            "distributed.cli.dask_worker",
            cluster.scheduler_address,
            "--no-nanny",
            "--no-dashboard",
        ]
        command += ["--nthreads", "1", "--host", "127.0.0.1", "--local-directory", tmp_path]
        workers = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for _ in range(2)]
        try:
            client.wait_for_workers(2, timeout=60)
            command = [
                sys.executable,
                "-m",
                "olivepress",
                "search",
                "-c",
                config,
                "--json",
                "--scheduler",
                cluster.scheduler_address,
            ]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as search:
                while not list(tmp_path.glob("trials/*/state.json")) and search.poll() is None:
                    time.sleep(0.002)
                workers[0].kill()
                assert answer(json.loads(search.stdout.read())) == answer(planted[1])
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()


def die(folder):
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_crash_is_an_error_and_is_not_saved(tmp_path):
    workers = Workers(tmp_path, tmp_path / "state.json", 2)
    with pytest.raises(OlivepressError, match="crashed"):
        workers.ask(die, [{}])
    workers.close()
    assert not (tmp_path / "state.json").exists()


def test_a_limit_that_cannot_be_met_keeps_the_best_and_fails(tmp_path):
    result = cli(
        "search",
        "-c",
        save_chain(tmp_path, 30, (3, 9), max_nodes_to_exclude=1, max_kl=1e-4),
        "--export_final",
        tmp_path / "out",
    )
    found = json.loads((tmp_path / "search.results.jsonl").read_text())
    assert (
        result.returncode == 1
        and "above the limit" in found["failure"]
        and (tmp_path / "out/chain.quint8_dynamic_final.onnx").exists()
    )
    assert found["encoder_nodes_to_exclude"] in (["p3_node"], ["p9_node"])
    assert "time ran out" in olivepress.search(tmp_path / "search.json", max_seconds=1e-6)["failure"]


def test_the_cheaper_of_two_passing_candidates_wins(tmp_path):
    config = save_chain(tmp_path, 60, (3, 9))
    (_, none), (_, one), _ = olivepress.search(config)["curve"]
    assert len(olivepress.search(config, enough_kl=(none + one) / 2)["encoder_nodes_to_exclude"]) == 1


def test_changed_samples_do_not_reuse_the_state(tmp_path):
    first = olivepress.search(config := save_chain(tmp_path, 20, (3,)))
    (tmp_path / "samples.jsonl").write_text(f"{json.dumps({'input': [0] + [2.0] * 31})}\n" * 16)
    assert olivepress.search(config)["curve"] != first["curve"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"strategy_stage_1": "best"}, "Did you mean 'strategy_stage1'"),
        ({"candidate_op_types": ["Matmul"]}, "Did you mean 'MatMul'"),
        ({"metrics": ["meteor"]}, "metrics.0"),
        ({"graph": "other.onnx"}, "no graph"),
        ({"task": "translaton"}, "Did you mean 'translation'"),
    ],
)
def test_a_mistake_in_the_config_is_named(keys, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        olivepress.search(save_chain(tmp_path, 4, **keys))


def test_results_replace_nothing_but_results(tmp_path):
    config = save_chain(tmp_path, 4)
    with pytest.raises(UsageError, match="no results"):
        olivepress.search(config, results=tmp_path / "samples.jsonl")
    (tmp_path / "saved.json").write_text(json.dumps({"encoder_nodes_to_exclude": ["p1_nod"]}, indent=2))
    with pytest.raises(UsageError, match="Did you mean 'p1_node'"):
        olivepress.search(config, export_excluded=tmp_path / "saved.json")


HARM = [3, 0, 1, 0, 0, 5, 0, -1]
UNITS = [Unit([f"n{at}"], ["MatMul" if at < 4 else "Gather"], 1) for at in range(8)]


@pytest.mark.parametrize("at_once", [1, 3])
@pytest.mark.parametrize(
    ("first", "target", "second", "cap", "spared"),
    [
        ("first", 0, "relaxed", None, [0, 2]),
        ("first", 0, "strict", None, [0, 1, 2, 3]),
        ("percent", 0.4, "relaxed", None, [0, 2]),
        ("percent", 0.9, "relaxed", None, [0, 2, 5]),
        ("percent", 0.9, "strict", None, [0, 1, 2, 3, 4, 5, 6]),
        ("percent", 0.9, "relaxed", 2, [0, 5]),
        ("best", 0, "relaxed", None, [0, 2]),
    ],
)
def test_two_stages_on_a_known_score(first, target, second, cap, spared, at_once):
    def score(choices):
        return [sum(HARM[unit] for unit in own) for own in choices]

    search = TwoStage(UNITS, score, first, target, second, ["MatMul", "Gather"], cap, at_once)
    assert search.search({"graph": list(range(8))})[0] == spared


def test_metrics_match_their_libraries_and_noise_is_called_noise():
    wanted = [f"the cat number {at} sat on the mat today" for at in range(20)]
    worse, mixed = [text.replace("cat", "dog") for text in wanted], [wanted[0].replace("cat", "dog"), *wanted[1:]]
    assert Scores("wer", wanted, worse).value == pytest.approx(jiwer.wer(wanted, worse), abs=1e-6)
    assert Scores("bleu", wanted, worse).value == pytest.approx(sacrebleu.corpus_bleu(worse, [wanted]).score, abs=1e-5)
    verdicts = [
        Scores("wer", wanted, own).against(Scores("wer", wanted, wanted))["verdict"] for own in (worse, mixed, wanted)
    ]
    assert verdicts == ["worse", "noise", "noise"]


def test_signed_weights_cannot_saturate_without_vnni():
    codes = round_channels(np.random.default_rng(0).normal(size=(200, 64)), True, guard_pairs=True)[0].astype(int)
    assert 255 * np.abs(codes[:, 1:] + codes[:, :-1]).max() < 2**15 and np.abs(codes).max() > 100


def test_the_notes_follow_a_choice_that_the_task_metric_made(tmp_path, monkeypatch):
    verdict = {"difference": 1.0, "interval": [0.5, 1.5], "p": 0.0, "verdict": "better"}
    monkeypatch.setattr(Scores, "against", lambda *_: verdict)
    config = save_chain(tmp_path, 12, (3,), max_kl=1e-4)
    found = olivepress.search(config, workers=1)
    assert found["encoder_nodes_to_exclude"] == [] and not any(node["kept"] for node in found["sensitive"])
    assert found["kl"] == found["curve"][0][1] > 1e-4 and "above the limit" in found["failure"]


def test_an_embedding_is_scored_by_cosine(tmp_path):
    config = save_chain(tmp_path, 12, (3,))
    model = onnx.load(tmp_path / "chain.onnx")
    model.graph.node[-1].output[0] = model.graph.output[0].name = "sentence_embedding"
    onnx.save(model, tmp_path / "chain.onnx")
    found = olivepress.search(config, export_final=tmp_path / "out", workers=1)
    rows = np.array([json.loads(line)["input"] for line in (tmp_path / "samples.jsonl").open()], np.float32)
    sessions = map(ort.InferenceSession, (tmp_path / "chain.onnx", *found["exports"]))
    want, got = ([session.run(None, {"x": row[None]})[0][0] for row in rows] for session in sessions)
    cosine = 1 - np.mean(list(map(distance.cosine, want, got, strict=False)))
    assert found["final"]["metrics"] == {"cosine": pytest.approx(cosine, abs=2e-6)}
    report = config.with_name("search.results.report.html").read_text("utf-8")
    assert "relative squared error" in report and "KL" not in report and f"<h1>{tmp_path.name}/chain.onnx" in report


@pytest.mark.parametrize("empty", ["", " ", [], {}])
def test_an_empty_input_is_refused(empty, tmp_path):
    config = save_chain(tmp_path, 2)
    (tmp_path / "samples.jsonl").write_text(json.dumps({"input": empty}))
    with pytest.raises(OlivepressError, match="line 1: its input is empty"):
        olivepress.search(config)
