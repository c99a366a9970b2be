"""Size, KL and speed of a language model from olivepress and from its peers, measured in one run.

Builds are kept in benchmarks/work; delete a folder there to build it again. See docs/benchmarks.md.
"""

import argparse
import inspect
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import olivepress  # First, so that the runtimes load with their telemetry off.

# isort: split
import numpy as np
import peers
import torch
from scipy.special import log_softmax
from tabulate import tabulate

from olivepress.basics.devices import CPU
from olivepress.basics.files import read_json, read_text, write_json
from olivepress.basics.progress import logged, say
from olivepress.basics.source import find_source
from olivepress.bundle import report
from olivepress.checks import reference
from olivepress.runtime import providers
from olivepress.tasks.text import logits as fidelity
from olivepress.tasks.text.calibration import windows_from_samples
from olivepress.tasks.text.logits import Passage
from olivepress.tasks.text.model import TextModel
from olivepress.tasks.text.samples import held_out, read_samples

WORK = Path(__file__).parent / "work"
WINDOW = 512
OLIVE = "Olive's best"


def makers(options: argparse.Namespace, checkpoint: Path) -> dict[str, Callable[[Path], object]]:
    def ours(folder: Path, **flags: object) -> None:
        olivepress.build("llm", model=options.model, output=folder, **flags)

    def olive_best(folder: Path) -> None:
        tokenizer = reference.load_tokenizer(checkpoint)
        windows = windows_from_samples(read_samples(options.samples), tokenizer, 32, WINDOW, 0)
        peers.olive_best(checkpoint, folder, windows)

    found = {"olivepress default": ours, "olivepress quick": partial(ours, effort="quick")}
    for size in options.sizes:
        found[f"olivepress best {size:g}"] = partial(ours, effort="best", samples=options.samples, max_size=size)
    if read_json(checkpoint / "config.json")["model_type"] == "gpt2":
        return found | {"plain int4": partial(peers.plain_int4, checkpoint)}
    found["stock int4"] = partial(peers.stock_builder, checkpoint)
    found["k_quant_mixed"] = lambda folder: peers.stock_builder(checkpoint, folder, "algo_config=k_quant_mixed")
    return found | ({OLIVE: olive_best} if options.samples else {})


def passages(checkpoint: Path, text: Path | None) -> dict[str, list[Passage]]:
    tokenizer, model = reference.load_tokenizer(checkpoint), reference.load_exact(checkpoint)

    def windows(content: str, count: int) -> list[list[int]]:
        ids = tokenizer(content[:900_000], add_special_tokens=False, verbose=False).input_ids
        stride = max(1, (len(ids) - WINDOW) // count)
        return [ids[start : start + WINDOW] for start in range(0, count * stride, stride)]

    prose, *_, chat = held_out()
    kinds = {
        "text": windows(read_text(text), 8) if text else windows(prose, 1),
        "code": windows(inspect.getsource(argparse), 2),
    }
    if tokenizer.chat_template:
        kinds["chat"] = [reference.encode(tokenizer, chat)]
    return {
        kind: [Passage(ids, 0, reference.logits_at(model, ids, range(len(ids)))) for ids in own]
        for kind, own in kinds.items()
    }


def kl_through_genai(folder: Path, wanted: list[Passage]) -> float:
    return fidelity.distance(
        TextModel(folder, providers.load_on(folder, CPU)), wanted, f"KL of {folder.name}"
    ).kl.mean()


def kl_in_pytorch(model: torch.nn.Module, wanted: list[Passage]) -> float:
    source = log_softmax(np.concatenate([passage.logits for passage in wanted]), -1)
    got = log_softmax(np.concatenate([reference.logits_at(model, p.ids, range(len(p.ids))) for p in wanted]), -1)
    return (np.exp(source) * (source - got)).sum(-1).mean()


def draw(axes, rows: dict[str, dict]) -> None:
    best = sorted((row["MB"], row["KL text"]) for name, row in rows.items() if name.startswith("olivepress best"))
    if best:
        axes.plot(*zip(*best, strict=True), "o-", color=report.OURS, label="olivepress, --effort best")
    for name, row in rows.items():
        if not name.startswith("olivepress best"):
            point = row["MB"], row["KL text"]
            axes.plot(*point, "s", color=report.OURS if name.startswith("olivepress") else "grey")
            axes.annotate(name, point, xytext=(7, -3), textcoords="offset points")
    axes.margins(x=0.16, y=0.1)
    report.label_size_against_kl(axes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="to measure KL on; default: a short built-in text")
    parser.add_argument("--samples", type=Path, help="to calibrate `best` and Olive's pipeline on")
    parser.add_argument("--sizes", type=float, nargs="*", default=[89.9, 100.9], help="of the `best` builds")
    parser.add_argument("--only", nargs="+", default=[""], help="rows whose name holds one of these")
    parser.add_argument("--build-only", action="store_true")
    options = parser.parse_args()

    checkpoint, work = find_source(options.model).fetch(), WORK / Path(options.model).name
    chosen = {name: make for name, make in makers(options, checkpoint).items() if any(o in name for o in options.only)}
    rows = {}
    with logged("benchmark"):
        for name, make in chosen.items():
            if not (work / f"{name}.json").exists() or not (work / name).exists():
                say(f"== {name}")
                start = time.perf_counter()
                make(work / name)
                write_json(work / f"{name}.json", {"build s": round(time.perf_counter() - start)})
            rows[name] = read_json(work / f"{name}.json")
        if options.build_only:
            return
        wanted, bundles = passages(checkpoint, options.text), [name for name in rows if name != OLIVE]
        for name, row in rows.items():
            measure = partial(kl_through_genai, work / name)
            if name == OLIVE:
                model, row["MB"] = peers.load_olive_checkpoint(work / name)
                measure = partial(kl_in_pytorch, model)
            row |= {f"KL {kind}": round(float(measure(own)), 4) for kind, own in wanted.items()}
    for name, speed in zip(bundles, olivepress.bench(*(work / name for name in bundles), rounds=11), strict=True):
        short = {"MB": "megabytes", "loaded MB": "loaded_megabytes", "prefill": "prefill_tokens_per_second"}
        rows[name] |= {title: speed[key] for title, key in (short | {"decode": "decode_tokens_per_second"}).items()}
    print(tabulate([{"": name, **row} for name, row in rows.items()], "keys", "github"))
    (work / "size-against-kl.svg").write_text(report.svg(partial(draw, rows=rows), 4), encoding="utf-8")
    say(f"The plot is {work / 'size-against-kl.svg'}")


if __name__ == "__main__":
    main()
