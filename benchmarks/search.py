"""The exclusion search: its time beside plain trials and NNCF, and what it gains on samples that it never saw."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from onnxruntime.quantization import QuantType, quantize_dynamic

import olivepress
from olivepress.basics.devices import CPU
from olivepress.basics.files import empty_folder
from olivepress.basics.samples import read_examples
from olivepress.basics.source import find_source
from olivepress.graph import io
from olivepress.graph.tree import load_graph
from olivepress.runtime.sessions import Session
from olivepress.search import run as search_config
from olivepress.search.inputs import Subject, inputs_for, teacher_forced
from olivepress.search.loss import Reference
from olivepress.search.run import find_checkpoint, find_graphs

WORK = Path(__file__).parent / "work" / "search"


def subject_of(config, graphs, samples):
    checkpoint = find_checkpoint(config, graphs)
    inputs = inputs_for(load_graph(graphs["encoder"]).graph, checkpoint, config.max_generation_length, config.task)
    return Subject(inputs.feeds(read_examples(samples)), inputs.writer, True, CPU)


def plain_trial(subject, graphs):
    """Quantize both parts with ONNX Runtime's tool, open them, and decode."""
    start, paths = time.perf_counter(), [WORK / f"plain-{part}.onnx" for part in graphs]
    for source, path in zip(graphs.values(), paths, strict=True):
        quantize_dynamic(source, path, weight_type=QuantType.QUInt8, extra_options={"EnableSubgraph": True})
    subject.answers(subject.open(paths), range(len(subject.sources)))
    return time.perf_counter() - start, paths


def unseen_kl(subject, graphs, candidates):
    model = subject.open(list(graphs.values()))
    answers = subject.answers(model, range(len(subject.sources)))

    def logits(paths):
        joined, cases = teacher_forced(
            dict(zip(graphs, map(load_graph, paths), strict=True)), subject, answers, model.wiring
        )
        io.save(joined, WORK / io.GRAPH_FILE)
        return map(Session(WORK / io.GRAPH_FILE).run, cases)

    reference = Reference(list(logits(graphs.values())))
    for name, paths in candidates.items():
        kl = np.mean([reference.loss(at, own) for at, own in enumerate(logits(paths))])
        print(f"{name}: {sum(path.stat().st_size for path in paths) / 1e6:.1f} MB, KL {kl:.4f}", flush=True)


def nncf_seconds(python, subject, graphs, patience):
    answers = subject.answers(subject.open(list(graphs.values())), range(len(subject.sources)))
    pairs = [(source["input_ids"].tolist(), [ids[:-1]]) for source, ids in zip(subject.sources, answers, strict=True)]
    (WORK / "pairs.json").write_text(json.dumps(pairs))
    command = [python, Path(__file__).with_name("nncf_run.py"), graphs["encoder"].parent, WORK / "pairs.json"]
    try:
        return subprocess.run(
            command, check=True, stdout=subprocess.PIPE, text=True, timeout=patience
        ).stdout.splitlines()[-1]
    except subprocess.TimeoutExpired:
        return f"more than {patience:.0f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="a search's config")
    parser.add_argument("unseen", type=Path, help="other samples of the same kind")
    parser.add_argument("--nncf", metavar="PYTHON", help="one that has NNCF; needs Optimum's export in onnx_dir")
    arguments = parser.parse_args()
    config, exports = search_config.read_config(arguments.config, {}), {}
    empty_folder(WORK).joinpath("none.json").write_text('{"encoder_nodes_to_exclude": []}')
    command = ["search", "-c", arguments.config, "--results", WORK / "results.jsonl", "--export_final", WORK / "final"]
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "olivepress", *command, "--no-resume"], check=True)
    print(f"search: {(seconds := time.perf_counter() - start):.0f} s", flush=True)
    if not (graphs := find_graphs(config)):
        from olivepress.search.run import exported_graphs

        graphs = exported_graphs(find_source(config.model_dir))
    searched = subject_of(config, graphs, config.samples_jsonl)
    if config.onnx_dir:
        trial, exports["quantize_dynamic"] = plain_trial(searched, graphs)
        print(f"one plain trial: {trial:.1f} s, so the search costs {seconds / trial:.1f}", flush=True)
    exports["full int8"] = list(
        map(Path, olivepress.search(arguments.config, export_excluded=WORK / "none.json")["exports"])
    )
    exports["final"] = list(map(Path, json.loads((WORK / "results.jsonl").read_text())["exports"]))
    unseen_kl(subject_of(config, graphs, arguments.unseen), graphs, exports)
    if arguments.nncf:
        print(f"NNCF: {nncf_seconds(arguments.nncf, searched, graphs, 6 * seconds)} s")
