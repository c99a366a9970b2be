"""The cnn recipe beside float32, PyTorch and ONNX Runtime's quantize_static, on photographs."""

import argparse
import statistics
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from onnxruntime import quantization
from scipy.special import log_softmax
from tabulate import tabulate

import olivepress
from olivepress.basics.samples import read_examples
from olivepress.basics.source import find_source
from olivepress.families.cnn.source import load_module
from olivepress.runtime.sessions import Session
from olivepress.tasks.image.model import Preprocessing

WORK = Path(__file__).parent / "work" / "cnn"
PEERS = {
    "quantize_static, default": {},
    "quantize_static, u8 per channel": {"activation_type": quantization.QuantType.QUInt8, "per_channel": True},
    "quantize_static, u8 QOperator": {
        "activation_type": quantization.QuantType.QUInt8,
        "quant_format": quantization.QuantFormat.QOperator,
    },
}


def pixels_of(folder, preprocessing):
    return [preprocessing.read(example.image)[None] for example in read_examples(folder)]


def milliseconds(runners, pixels):
    """They take turns, and pause, since idle threads spin for a while."""
    times = {name: [] for name in runners}
    for _ in range(9):
        for name, run in runners.items():
            time.sleep(0.2)
            run(pixels)
            start = time.perf_counter()
            for _ in range(10):
                run(pixels)
            times[name].append(100 * (time.perf_counter() - start))
    return {name: statistics.median(own) for name, own in times.items()}


def compare(model, photographs, calibration):
    home = WORK / Path(model).name
    ours = {"olivepress, no data": None, "olivepress, photographs": calibration}
    graphs = {
        name: olivepress.build("cnn", model=model, samples=samples, output=home / f"ours{at}").path / "model.onnx"
        for at, (name, samples) in enumerate(ours.items())
    }
    preprocessing, module = Preprocessing.of(home / "ours0"), load_module(find_source(model).fetch())
    seen, unseen = pixels_of(calibration, preprocessing), pixels_of(photographs, preprocessing)
    graphs["float32"] = home / "float32.onnx"
    torch.onnx.export(
        module,
        torch.tensor(seen[0]),
        graphs["float32"],
        input_names=["pixel_values"],
        external_data=False,
        verbose=False,
    )
    for at, (name, options) in enumerate(PEERS.items()):
        feeds, graphs[name] = iter([*({"pixel_values": x} for x in seen), None]), home / f"peer{at}.onnx"
        quantization.quantize_static(
            graphs["float32"], graphs[name], SimpleNamespace(get_next=feeds.__next__), **options
        )
    sessions = {name: Session(path) for name, path in graphs.items()}
    runners = {name: lambda x, own=own: own.runtime.run(None, {"pixel_values": x})[0] for name, own in sessions.items()}
    logits = {name: log_softmax(np.concatenate(list(map(run, unseen))), -1) for name, run in runners.items()}
    want, times = (
        logits["float32"],
        milliseconds(runners | {"PyTorch": lambda x: module(torch.from_numpy(x))}, unseen[0]),
    )
    rows = [
        (
            name,
            sum(own.stat().st_size for own in path.parent.glob(f"{path.name}*")) / 1e6,
            (np.exp(want) * (want - logits[name])).sum(-1).mean(),
            np.mean(want.argmax(-1) == logits[name].argmax(-1)),
            times[name],
        )
        for name, path in graphs.items()
    ]
    print(
        tabulate(
            [*rows, ("PyTorch", None, None, None, times["PyTorch"])],
            [model, "MB", "KL", "Top-1 agreement", "ms"],
            floatfmt=".4g",
        )
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path, help="a folder to measure on")
    parser.add_argument("calibration", type=Path, help="a folder of others")
    parser.add_argument("--models", nargs="+", default=["timm/resnet18.a1_in1k", "microsoft/resnet-50"])
    arguments = parser.parse_args()
    for name in arguments.models:
        compare(name, arguments.photographs, arguments.calibration)
