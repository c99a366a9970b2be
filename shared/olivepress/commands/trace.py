"""Show where a quantized model's error comes from."""

from pathlib import Path
from typing import Any

from olivepress.basics.devices import device_named
from olivepress.basics.errors import UsageError
from olivepress.basics.progress import logged
from olivepress.bundle import manifest
from olivepress.commands.bundles import found_bundle, source_of_bundle
from olivepress.interfaces import registry
from olivepress.recipes import load_recipe

_MARKED = 3
_PLOTS = (".svg", ".png", ".pdf")


def trace(
    quantized: str | Path,
    samples: str | Path | None = None,
    model: str | Path | None = None,
    recipe: str | Path | None = None,
    cases: int = 8,
    plot: str | Path | None = None,
) -> list[dict[str, Any]]:
    """One row for each layer. `quantized` is a bundle, or an ONNX file whose float source is `model`."""
    from olivepress.trace.run import trace_bundle, trace_file

    if plot is not None and Path(plot).suffix.lower() not in _PLOTS:
        raise UsageError(f"The plot's name must end in {', '.join(_PLOTS)}.")
    given = None if samples is None else Path(samples).expanduser()
    with logged("trace"):
        if Path(quantized).suffix.lower() == ".onnx":
            if model is None or not (Path(quantized).is_file() and Path(model).is_file()):
                raise UsageError(f"{quantized} must be a graph, and --model the float ONNX file that it came from.")
            rows = trace_file(Path(quantized), Path(model), given, cases)
        else:
            with found_bundle(quantized, recipe=recipe) as (bundle, family):
                made = manifest.read(bundle)
                if made is None:
                    advice = "Give one of its graphs, and the float one as --model."
                    raise UsageError(f"olivepress did not build {bundle}. {advice}")
                folder = load_recipe(recipe or made.recipe)
                configs = folder.config_paths(folder.config_path(device_named(made.device)).parent)
                with registry.recipe_in_use(folder.path):
                    source = source_of_bundle(bundle, model)
                    rows = trace_bundle(bundle, family, made, configs, source, given, cases)
        worst = sorted(rows, key=lambda row: row["snr_alone_db"])[:_MARKED]
        rows = [row | {"worst": worst.index(row) + 1 if row in worst else None} for row in rows]
        if plot is not None:
            from olivepress.bundle import report

            report.write_trace(Path(plot), rows)
    return rows
