"""The default parity sweep from an empty cache, beside one experiment that exports and tests afresh."""

import argparse
import os
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

from olivepress.basics.files import empty_folder

WORK = Path(__file__).parent / "work" / "parity"


def afresh(model):
    from olivepress.basics.source import find_source
    from olivepress.families.decoder import FAMILY
    from olivepress.interfaces.sources import exported
    from olivepress.parity.experiments import Experiment, record_reference, run_experiment

    folder, checkpoint = exported(find_source(model))
    graph = folder / "model.onnx"
    record_reference(graph.parent, FAMILY.task.sample_feeds(graph, checkpoint, 160, None))
    assert run_experiment(graph.parent, asdict(Experiment("fp16")), 10, "cpu")["status"] == "ok"


def seconds(*command):
    start, cache = time.perf_counter(), {"OLIVEPRESS_CACHE": str(empty_folder(WORK / "cache").absolute())}
    subprocess.run([sys.executable, *command], check=True, env=os.environ | cache)
    return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--afresh", action="store_true", help=argparse.SUPPRESS)
    if (arguments := parser.parse_args()).afresh:
        afresh(arguments.model)
    else:
        sweep = seconds("-m", "olivepress", "parity", "-m", arguments.model, "--csv", WORK / "table.csv", "--overwrite")
        count = len((WORK / "table.csv").read_text().splitlines()) - 1
        print(f"sweep: {sweep:.0f} s, {sweep / count:.0f} s for each of {count} experiments")
        print(f"one afresh: {seconds(__file__, '--afresh', '--model', arguments.model):.0f} s")
