"""Every command's flags."""

import argparse
from collections.abc import Callable
from typing import Any

import olivepress
from olivepress.cli import verbs
from olivepress.interfaces import registry
from olivepress.interfaces.task import positive

_RECIPE = "for a bundle whose family is in a recipe that is not under ./recipes"
_SAMPLES = "text, JSON Lines, or a folder of audio or images"


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="olivepress", description=olivepress.__doc__)
    commands = top.add_subparsers(required=True, metavar="COMMAND")

    def verb(name: str, command: Callable[..., int | None], summary: str, runs: bool = False) -> Callable[..., Any]:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(command=command)
        subparser.add_argument("--json", dest="as_json", action="store_true", help="print the result as JSON")
        if runs:
            subparser.add_argument("--provider", choices=["cpu", "cuda", "webgpu"], help="default: the bundle's")
            subparser.add_argument("--recipe", help=_RECIPE)
        return subparser.add_argument

    samples = {"metavar": "FILE", "help": _SAMPLES}
    max_kl = {"type": positive(float), "metavar": "NATS", "help": "fail above this KL divergence from the source"}
    max_drop = {"type": float, "metavar": "POINTS", "help": "fail if accuracy falls by more percentage points"}
    threads = {"type": positive(int), "metavar": "N", "help": "default: one for each core"}
    verb("list", verbs.list_recipes, "list the recipes")

    add = verb("build", verbs.build, "build a bundle and prove it against its source")
    add("recipe", help="a name from `olivepress list`, or a folder")
    add("--device", help="cpu_and_mobile (default; also cpu), cuda (also gpu) or webgpu")
    add("--model", "--model-path", metavar="ID_OR_PATH", help="a Hugging Face id or a folder; default: the recipe's")
    add("--config-dir", metavar="DIR", help="the folder of Olive configs; default: the device's")
    add("--skip-export", action="store_true", default=None, help="keep the graphs and rewrite only the configs")
    add("--output", "--models-dir", metavar="DIR", help="default: bundles/RECIPE/DEVICE")
    add("--samples", **samples)
    add("--max-size", type=positive(float), metavar="MB", help="make the best bundle that fits")
    add("--effort", choices=["quick", "standard", "best"], help="quick does not calibrate; best also distils")
    add("--max-kl", **max_kl)
    add("--max-drop", **max_drop)

    add = verb("run", verbs.run, "use a bundle; which flags apply depends on its task", runs=True)
    add("bundle")
    for name, keywords in {name: flag for task in registry.tasks() for name, flag in task.run_flags.items()}.items():
        add(f"--{name.replace('_', '-')}", **keywords)
    add("--threads", **threads)

    add = verb("verify", verbs.verify, "check a GenAI bundle, from any tool, against its source", runs=True)
    add("bundle")
    add("--model", metavar="ID_OR_PATH", help="the source; default: the one that the bundle names")
    add("--samples", **samples)
    add("--max-kl", **max_kl)
    add("--max-drop", **max_drop)

    add = verb("bench", verbs.bench, "time bundles side by side", runs=True)
    add("bundles", nargs="+", metavar="bundle")
    add("--model", metavar="ID_OR_PATH", help="their source, for KL and accuracy beside the speed")
    add("--samples", **samples)
    add("--rounds", type=positive(int), metavar="N", help="default: 5")
    add("--threads", **threads)

    add = verb("quantize", verbs.quantize, "quantize the weights of one graph in a folder, and copy the rest")
    switch: dict[str, Any] = {"action": argparse.BooleanOptionalAction, "help": "default: on"}
    add("--input-dir", required=True, metavar="DIR")
    add("--output-dir", metavar="DIR")
    add("--graph", "--text-core-path", metavar="PATH", help="default: text_core/asr_text_core.onnx, or the only graph")
    add("--bits", type=int, choices=[2, 4, 8], help="default: 4")
    add("--block-size", type=int, metavar="N", help="16, 32, 64, 128 (default) or 256")
    add("--accuracy-level", type=int, choices=range(5), help="4 computes in int8, which is fastest on a CPU")
    add("--quant-format", choices=["QOperator", "QDQ"], help="default: QOperator")
    add("--symmetric", **switch)
    add("--fold-transposed-weights", **switch)
    add("--exclude-pattern", dest="exclude_patterns", action="append", metavar="TEXT", help="part of a node's name")
    add("--exclude-node", dest="exclude_nodes", action="append", metavar="NAME")
    add("--include-node", dest="include_nodes", action="append", metavar="NAME", help="quantize only these")
    add("--overwrite", action="store_true", help="replace an earlier output of this command")
    add("--dry-run", action="store_true", help="only print the plan")
    add("--check", action="store_true", help="load the result in ONNX Runtime before it appears")

    def both(name: str) -> tuple[str, str]:
        return f"--{name}", f"--{name.replace('_', '-')}"

    def add_workers(add: Callable[..., Any]) -> None:
        add("--workers", type=positive(int), metavar="N", help="processes; default: one for each core")
        add("--scheduler", metavar="ADDRESS", help="run the trials on this Dask cluster")

    add = verb("search", verbs.search, "find the few nodes that dynamic int8 must spare")
    add("--config", "-c", required=True, metavar="FILE", help="JSON that names the model and the samples")
    add("--results", metavar="FILE", help="default: CONFIG.results.jsonl")
    add(*both("export_final"), metavar="DIR", help="write the quantized graphs here")
    add(*both("export_excluded"), metavar="RESULTS", help="skip the search, apply these lists, and compare")
    add("--resume", **switch | {"help": "go on from the saved trials of an equal search; default: the config's"})
    add_workers(add)

    add = verb("parity", verbs.parity, "rank float16 recipes, and find what must stay in float32")
    add(
        "-m",
        *both("model_name_or_path"),
        "--model",
        metavar="MODEL",
        help="a Hugging Face id, a folder or an ONNX file",
    )
    add("--recipe", help="take this recipe's model, unless -m names another")
    add("--csv", metavar="FILE", help="default: parity.csv")
    add(*both("test_cases"), type=positive(int), metavar="N", help="inputs in each run; default: 16 for text")
    add("--runs", type=positive(int), metavar="N", help="default: 10")
    add(*both("use_gpu"), action="store_true", help="true float16 on CUDA or WebGPU; default: emulated on the CPU")
    add("--all", action="store_true", help="add three sweeps over the op types")
    add(*both("skip_test"), action="store_true", help="only rank the table in --csv")
    add("--overwrite", action="store_true", help="replace an existing table or export")
    add("--verbose", action="store_true", help="show each experiment's nodes")
    add("--samples", **samples)
    add("--max-kl", **max_kl | {"help": "what the search must reach; default: 0.001"})
    add("--export", metavar="FILE", help="write the recommended float16 graph")
    add("-e", *both("use_external_data_format"), action="store_true", help="give the export a separate weight file")
    add_workers(add)

    add = verb("trace", verbs.trace, "show a quantized model's error layer by layer")
    add("quantized", metavar="MODEL", help="a bundle, or an ONNX file")
    add("--samples", **samples)
    add("--model", metavar="SOURCE", help="the float source; default: the one that the bundle names")
    add("--recipe", help="the one that built the bundle, if its name does not find it")
    add("--cases", type=positive(int), metavar="N", help="samples to use; default: 8")
    add("--plot", metavar="FILE", help="default: trace.svg")

    add = verb("new", verbs.new, "copy a recipe for another model, into recipes/NAME")
    add("name")
    add("--model", required=True, metavar="ID_OR_PATH")
    add("--from", dest="from_recipe", metavar="RECIPE", help="default: by the model's architecture")

    add = verb("publish", verbs.publish, "upload a bundle to the Hugging Face Hub, or archive it")
    add("bundle")
    add("--repo", metavar="OWNER/NAME")
    add("--archive", metavar="FILE", help=".zip, .tar or .tar.gz")
    add("--recipe", help=_RECIPE)
    add("--public", action="store_true", help="default: private")
    add("--dry-run", action="store_true", help="only list what would go")

    add = verb("build-all", verbs.build_all, "build every recipe for every device, and end with a table")
    add("recipes", nargs="*", metavar="recipe", help="default: all")
    add("--device", help="only this one")
    add("--effort", choices=["quick", "standard", "best"], help="for the recipes that take it")

    verb("package-config", verbs.package_config, "print the list of passes for `olive run --package-config`")
    verb("clean", verbs.clean, "delete cached exports and statistics")
    return top
