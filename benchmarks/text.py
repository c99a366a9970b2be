"""Size, KL, accuracy, speed and build cost of a language model from olivepress and from its peers.

Builds and their figures are kept in benchmarks/work; delete a row's .json there to make it again. Speeds are always
measured afresh, in one run. See docs/benchmarks.md.
"""

import argparse
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import olivepress  # First, so that the runtimes load with their telemetry off.

# isort: split
import numpy as np
import peers
import quality
from cost import build_cost
from tabulate import tabulate

from olivepress.basics import memory
from olivepress.basics.files import read_json, write_json
from olivepress.basics.progress import logged, say
from olivepress.basics.source import find_source
from olivepress.bundle import contents, report
from olivepress.checks import reference
from olivepress.tasks.text.calibration import windows_from_samples
from olivepress.tasks.text.samples import read_samples

WORK = Path(__file__).parent / "work"
OLIVE = "Olive's best"
LLAMA_CPP = "llama.cpp"
TUNED = ("block_size=64", "prune_lm_head=true", "fuse_mlp_gate_up=true", "accuracy_level=4")


def makers(options: argparse.Namespace, checkpoint: Path) -> dict[str, Callable[[Path], object]]:
    """Our rows share a cache, so only the first shows the cost of a first build."""

    def ours(folder: Path, *flags: object) -> dict[str, float]:
        return build_cost(WORK / "caches" / folder.parent.name, folder, "llm", "--model", options.model, *flags)

    def olive_best(folder: Path) -> None:
        tokenizer = reference.load_tokenizer(checkpoint)
        windows = windows_from_samples(read_samples(options.samples), tokenizer, 32, quality.WINDOW, 0)
        peers.olive_best(checkpoint, folder, windows)

    found = {"olivepress default": ours, "olivepress quick": lambda folder: ours(folder, "--effort", "quick")}
    for size in options.sizes:
        found[f"olivepress {size:g}"] = lambda folder, size=size: ours(folder, "--max-size", size)
    for size in options.best:
        flags = ["--effort", "best", "--max-size", size, *(["--samples", options.samples] if options.samples else [])]
        found[f"olivepress best {size:g}"] = lambda folder, flags=flags: ours(folder, *flags)
    if read_json(checkpoint / "config.json")["model_type"] == "gpt2":
        return found | {"plain int4": partial(peers.plain_int4, checkpoint)}
    found["stock int4"] = partial(peers.stock_builder, checkpoint)
    found["tuned int4"] = lambda folder: peers.stock_builder(checkpoint, folder, *TUNED)
    found["k_quant_mixed"] = lambda folder: peers.stock_builder(checkpoint, folder, "algo_config=k_quant_mixed")
    for kind in ("IQ4_XS", "Q4_K_M") if options.llama_cpp and options.samples else ():
        found[f"{LLAMA_CPP} {kind}"] = partial(peers.llama_cpp, options.llama_cpp, checkpoint, options.samples, kind)
    return found | ({OLIVE: olive_best} if options.samples else {})


def opened(folder: Path) -> tuple[quality.InPyTorch | quality.InGenAI, float]:
    """With its MB."""
    if is_bundle(folder.name):
        return quality.InGenAI(folder), contents.megabytes(folder)
    model, size = peers.load_olive_checkpoint(folder) if folder.name == OLIVE else peers.load_gguf(folder)
    return quality.InPyTorch(model), size


def is_bundle(name: str) -> bool:
    return name != OLIVE and not name.startswith(LLAMA_CPP)


def source_logits(checkpoint: Path, paper: quality.Exam, work: Path) -> dict[str, np.ndarray]:
    if not (work / "source.json").exists():
        source = quality.InPyTorch(reference.load_exact(checkpoint))
        for kind, windows in paper.texts.items():
            np.save(work / f"source-{kind}.npy", np.stack(list(source.logits(windows))))
        write_json(work / "source.json", quality.accuracy(source, paper))
    return {kind: np.load(work / f"source-{kind}.npy", mmap_mode="r") for kind in paper.texts}


def draw(axes, rows: dict[str, dict]) -> None:
    sized = sorted((row["MB"], row["KL text"]) for name, row in rows.items() if re.match(r"olivepress \d", name))
    axes.plot(*zip(*sized, strict=True), "o-", color=report.OURS, label="olivepress with --max-size, and no data")
    for name, row in rows.items():
        if (point := (row["MB"], row["KL text"])) not in sized:
            axes.plot(*point, "s", color=report.OURS if name.startswith("olivepress") else "grey")
            axes.annotate(name, point, xytext=(7, -3), textcoords="offset points")
    axes.margins(x=0.2, y=0.15)
    report.label_size_against_kl(axes)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="to measure KL on; default: a short built-in text")
    parser.add_argument("--questions", type=Path, help='JSON Lines of {"prompt", "answer"}, to measure accuracy on')
    parser.add_argument("--every", type=int, default=1, help="ask only every so many questions")
    parser.add_argument("--samples", type=Path, help="to calibrate `best`, Olive's pipeline and llama.cpp on")
    parser.add_argument("--sizes", type=float, nargs="*", default=[86.5], help="of the builds with no data")
    parser.add_argument("--best", type=float, nargs="*", default=[89.9], help="sizes of the `best` builds")
    parser.add_argument("--llama-cpp", type=Path, help="its source folder; its programs must be on the PATH")
    parser.add_argument("--only", nargs="+", default=[""], help="rows whose name holds one of these")
    parser.add_argument("--rounds", type=int, default=5, help="of timing; 0 for none")
    return parser.parse_args()


def main() -> None:
    options = parse()
    checkpoint = find_source(options.model).fetch()
    work = WORK / Path(options.model).name
    work.mkdir(parents=True, exist_ok=True)
    chosen = {name: make for name, make in makers(options, checkpoint).items() if any(o in name for o in options.only)}
    paper = quality.exam(checkpoint, options.text, options.questions, options.every)
    rows = {}
    with logged("benchmark"):
        for name, make in chosen.items():
            say(f"== {name}")
            if not (saved := work / f"{name}.json").exists():
                start = time.perf_counter()
                cost = make(work / name)
                write_json(saved, cost or {"build s": round(time.perf_counter() - start)})
            if "MB" not in read_json(saved):
                source = source_logits(checkpoint, paper, work)
                model, size = opened(work / name)
                write_json(saved, {"MB": round(size, 1)} | quality.figures(model, paper, source) | read_json(saved))
                del model
                memory.release()
            rows[name] = read_json(saved)
    if bundles := list(filter(is_bundle, rows)) if options.rounds else []:
        speeds = olivepress.bench(*(work / name for name in bundles), rounds=options.rounds)
        for name, speed in zip(bundles, speeds, strict=True):
            rows[name] |= {part: speed[f"{part}_tokens_per_second"] for part in ("prefill", "decode")}
    table = rows | {"source": read_json(work / "source.json")}
    print(tabulate([{"": name, **row} for name, row in table.items()], "keys", "github"))
    (work / "size-against-kl.svg").write_text(report.svg(partial(draw, rows=rows), 4), encoding="utf-8")
    say(f"The plot is {work / 'size-against-kl.svg'}")


if __name__ == "__main__":
    main()
