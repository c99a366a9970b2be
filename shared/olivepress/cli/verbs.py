"""Call the Python function of each verb, and print its result."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import olivepress
from olivepress.basics.errors import UsageError
from olivepress.basics.progress import say
from olivepress.commands.bundles import found_bundle
from olivepress.interfaces.task import Task

_COMMON_FLAGS = {"provider", "threads", "recipe"}
_FLIPS_SHOWN = 3


def _print_json(result: Any) -> None:
    print(json.dumps(result), flush=True)


def _print_table(rows: list[dict[str, Any]]) -> None:
    from tabulate import tabulate

    short = {"_tokens_per_second": " tok/s", "_seconds_per_second": " s/s", "megabytes": "MB", "_": " "}
    headers = {key: key for row in rows for key in row}
    for long, brief in short.items():
        headers = {key: title.replace(long, brief) for key, title in headers.items()}
    print(tabulate(rows, headers))


def _print_lines(lines: Mapping[str, str]) -> None:
    for label, text in lines.items():
        print(f"  {label:10}{text}")


def _print_figures(figures: dict[str, Any], task: Task) -> None:
    lines = {"size": f"{figures['megabytes']:.1f} MB", **task.summary(figures)}
    speed = lines.pop("speed")
    _print_lines(lines | {"speed": f"{speed} ({figures['provider']}, {figures['threads']} threads)"})


def list_recipes(as_json: bool) -> None:
    recipes = olivepress.list_recipes()
    if as_json:
        _print_json(recipes)
    else:
        _print_table([recipe | {"devices": " ".join(recipe["devices"])} for recipe in recipes])


def build(as_json: bool, **options: Any) -> None:
    built = olivepress.build(**options)
    made = built.manifest
    if as_json:
        _print_json({"bundle": str(built.path), "was_up_to_date": built.was_up_to_date, **asdict(made)})
        return
    print(f"{built.path} {'is up to date' if built.was_up_to_date else 'is ready'}")
    with found_bundle(built.path, recipe=options["recipe"]) as (_, family):
        _print_figures(made.figures, family.task)
        _print_lines(family.summary(made.steps))
    providers = " and ".join(sorted({check.provider for check in made.checks if check.provider}))
    _print_lines({"checks": f"all {len(made.checks)} passed, on {providers}; see report.html"})
    texts = (" ".join(made.replies[0][key].split()) for key in ("prompt", "bundle"))
    _print_lines(dict(zip(family.task.reply_labels, texts, strict=True)))


def run(as_json: bool, bundle: str, **options: Any) -> None:
    with found_bundle(bundle, options.get("provider"), options.get("recipe")) as (folder, family):
        task = family.task
        for flag in sorted(options.keys() - task.run_flags.keys() - _COMMON_FLAGS):
            raise UsageError(f"--{flag.replace('_', '-')} has no effect on {bundle}, which {task.purpose}.")
        task.run(folder, as_json, **options)


def verify(as_json: bool, bundle: str, **options: Any) -> int:
    with found_bundle(bundle, options.get("provider"), options.get("recipe")) as (folder, family):
        verdict = olivepress.verify(folder, **options)
    if as_json:
        _print_json({"passed": verdict.passed, **asdict(verdict)})
    else:
        for check in verdict.checks:
            print("ok    " if check.passed else "FAILED", check)
        if verdict.figures:
            _print_figures(verdict.figures, family.task)
        _print_flips(verdict.flips)
    return 0 if verdict.passed else 1


def _print_flips(flips: list[dict[str, str]]) -> None:
    for kind in ("lost", "gained"):
        for flip in [flip for flip in flips if flip["flip"] == kind][:_FLIPS_SHOWN]:
            prompt = flip["prompt"].strip().splitlines()[-1][-60:]
            replies = f"bundle {flip['bundle'][:40]!r}, source {flip['source'][:40]!r}"
            _print_lines({kind: f"{prompt!r} wants {flip['answer'][:40]!r}: {replies}"})


def bench(as_json: bool, bundles: list[str], **options: Any) -> None:
    (_print_json if as_json else _print_table)(olivepress.bench(*bundles, **options))


def quantize(as_json: bool, **options: Any) -> None:
    plan = olivepress.quantize(**options)
    if as_json:
        _print_json(plan)
        return
    print(f"{plan['graph']}: {plan['matmuls']} MatMuls and Gemms")
    for key in ("excluded", "direct", "foldable"):
        print(f"  {key:11}{plan[key]}")
    print(f"  skipped    {sum(plan['skipped'].values())}")
    for reason, count in plan["skipped"].items():
        print(f"    {count}: {reason}")
    print(f"  quantized  {plan['quantized']}")
    for name in plan["kept_for_other_uses"]:
        print(f"    {name} also stays in float, for another use")
    print(f"  bytes      {plan['bytes_before']:,} before, {plan['bytes_after']:,} after")


def search(as_json: bool, **options: Any) -> int:
    results = olivepress.search(**options)
    (_print_json if as_json else _print_search)(results)
    if results["failure"]:
        say(f"olivepress: the search failed, because {results['failure']}. The best candidate was kept.")
    return 1 if results["failure"] else 0


def _print_search(results: dict[str, Any]) -> None:
    rows = []
    for name in ("fp32", "quantized", "final"):
        trial = results[name]
        rows.append({"model": name, "megabytes": trial["megabytes"], "seconds": trial["seconds"], **trial["metrics"]})
    _print_table(rows)
    if kl := results.get("held_out_kl"):
        print("{} from fp32: {quantized:.3g} fully quantized, {final:.3g} final".format(results["loss"], **kl))
    for name in ("quantized", "fp32"):
        comparison = results["confirmation"][f"final_against_{name}"]
        text = "{difference:+.3g} ({interval[0]:+.3g} to {interval[1]:+.3g}), which is {verdict}".format(**comparison)
        print(f"{results['primary_metric']} against {name}: {text}")
    for key, names in results.items():
        if key.endswith("_to_exclude") or (key.endswith(("_in_blocks", "exports")) and names):
            print(f"{key.replace('_', ' ')}: {len(names)}", *names, sep="\n  ")
    print(f"See {results['report']}" if "report" in results else "")


def parity(as_json: bool, **options: Any) -> int:
    results = olivepress.parity(**options)
    (_print_json if as_json else _print_parity)(results)
    return int(all(row["score"] is None for row in results["rows"]))


def _print_parity(results: dict[str, Any]) -> None:
    columns = ("experiment", "wins", "top1_match_rate", "kl", "nan_rate", "latency_ms", "onnx_size_in_MB")
    rows = [
        {key: row.get(key) for key in columns} | {"ran_on": row.get("ran_on") or row["status"][:40]}
        for row in results["rows"]
    ]
    _print_table(rows)
    if "tensors" in results:
        overflowing = sum(tensor["overflows"] for tensor in results["tensors"])
        print(f"{overflowing} tensors overflow float16, and {len(results['tensors']) - overflowing} more come near it")
        kept = results["fewest_nodes_in_fp32"]
        print(f"The fewest nodes to keep in fp32: {len(kept)}", *kept[:20], sep="\n  ")
    print(f"See {results['report']}")


def trace(as_json: bool, plot: str = "trace.svg", **options: Any) -> None:
    rows = olivepress.trace(plot=plot, **options)
    if as_json:
        return _print_json(rows)
    _print_table(
        [
            {
                "worst": "*" * (4 - (row["worst"] or 4)),
                "layer": row["layer"][-56:],
                "operator": "+".join([row["operator"], *row["fused"]]),
                "scheme": row["scheme"],
                "scale": row["scale"] and f"{row['scale']:.3g}",
                "shape": "x".join(map(str, row["shape"])),
                "range": "{:.3g} to {:.3g}".format(*row["range"]),
                "clipped": f"{row['clipped']:.2%}",
                "dB alone": row["snr_alone_db"],
                "dB so far": row["snr_accumulated_db"],
            }
            for row in rows
        ]
    )
    return print(f"See {plot}")


def new(as_json: bool, **options: Any) -> None:
    folder = olivepress.new(**options)
    message = f"{folder} is ready. Build it: olivepress build {folder.name}"
    print(json.dumps({"recipe": str(folder)}) if as_json else message)


def publish(as_json: bool, **options: Any) -> None:
    done = olivepress.publish(**options)
    if as_json:
        return _print_json(done)
    print(
        *(f"{size:>14,}  {name}" for name, size in done["files"].items()),
        *(f"{'removed':>14}  {name}" for name in done["removed"]),
        *(f"{'also public':>14}  {name}" for name in done["exposed"]),
        sep="\n",
    )
    access = " (public)" if done["public"] else " (private)" if "repo" in options else ""
    return print(f"{'Would go' if done['dry_run'] else 'Published'} to {done['target']}{access}")


def build_all(as_json: bool, **options: Any) -> int:
    rows = olivepress.build_all(**options)
    columns = ("recipe", "device", "result", "seconds", "megabytes", "kl")
    if as_json:
        _print_json(rows)
    else:
        _print_table([{key: row.get(key) for key in columns} | {"reason": row.get("reason", "")[:70]} for row in rows])
    return int(any(row["result"] == "failed" for row in rows))


def package_config(as_json: bool) -> None:
    _print_json(olivepress.package_config())


def clean(as_json: bool) -> None:
    freed = round(olivepress.clean(), 1)
    print(json.dumps({"freed_megabytes": freed}) if as_json else f"Freed {freed} MB.")
