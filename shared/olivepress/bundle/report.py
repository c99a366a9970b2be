"""report.html: one page, with its plots inside it."""

import io
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from olivepress.basics.files import write_text
from olivepress.basics.ownership import output_file, write_output
from olivepress.bundle import contents
from olivepress.bundle.manifest import Manifest
from olivepress.bundle.verdict import verdict_in_words

if TYPE_CHECKING:
    from olivepress.interfaces.task import Task

FILE = "report.html"
OURS = "#556b2f"
_TENSORS_SHOWN = 8
_SMALLEST_SHOWN = 10_000


def write(bundle: Path, manifest: Manifest, task: Task) -> None:
    quantized = manifest.quantization
    tensors = contents.tensors_by_size(bundle)
    floats = [tensor for tensor in tensors if tensor.dtype.is_floating_point() and ".scales" not in str(tensor.name)]
    worth_showing = max(_SMALLEST_SHOWN, manifest.figures["megabytes"] * 1e6 / 1000)
    page = render(
        "bundle",
        made=manifest,
        task=task,
        matrices=quantized.get("matrices", []),
        curve=quantized.get("curve") and Markup(svg(lambda axes: _draw_curve(axes, quantized, manifest.figures))),
        bits=quantized and Markup(svg(lambda axes: _draw_bits(axes, quantized["matrices"]))),
        unquantized=[tensor for tensor in floats if tensor.nbytes >= worth_showing][:_TENSORS_SHOWN],
        verdict=verdict_in_words(manifest, task),
    )
    write_text(bundle / FILE, page)


def render(page: str, **values: Any) -> str:
    pages = jinja2.PackageLoader(__package__, "pages")
    environment = jinja2.Environment(loader=pages, autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.get_template(f"{page}.html.jinja").render(**values)


def write_search(path: Path, results: dict[str, Any]) -> Path:
    def draw(axes: Axes) -> None:
        if "curve" in results:
            axes.plot(*zip(*results["curve"], strict=True), "o-", color=OURS)
            axes.set(xlabel="MB", ylabel=f"{results['loss']} from float32", ylim=(0, None))
        else:
            metric = results["primary_metric"]
            names = ("quantized", "final", "fp32")
            points = [(results[name]["megabytes"], results[name]["metrics"][metric], name) for name in names]
            _scatter(axes, points, metric)

    write_output(path, render("search", made=results, plot=Markup(svg(draw))))
    return path


def write_parity(path: Path, results: dict[str, Any]) -> None:
    def draw(axes: Axes) -> None:
        key = "kl" if any(row.get("kl") for row in results["rows"]) else "top1_match_rate"
        sound = [row for row in results["rows"] if row.get(key) is not None and not row.get("nan_rate")]
        points = [(row["onnx_size_in_MB"] or 0, row[key], row["run_id"]) for row in sound]
        _scatter(axes, points, "KL from float32" if key == "kl" else "top-1 match rate")
        if key == "kl":
            axes.set_yscale("symlog", linthresh=1e-7)

    write_output(path, render("parity", made=results, plot=Markup(svg(draw, 4))))


def _scatter(axes: Axes, points: list[tuple[float, float, Any]], measure: str) -> None:
    """Points that would hide one another share a label."""
    labels: dict[tuple[float, float], list[str]] = {}
    for size, value, name in points:
        labels.setdefault((float(f"{size:.3g}"), float(f"{value:.3g}")), []).append(str(name))
    for place, names in labels.items():
        axes.plot(*place, "o", color=OURS)
        axes.annotate(", ".join(names), place, xytext=(6, 2), textcoords="offset points", parse_math=False)
    axes.set(xlabel="MB", ylabel=measure)
    axes.grid(alpha=0.3)


def svg(draw: Callable[[Axes], None], height: float = 3.2) -> str:
    figure = Figure((8, height), layout="constrained")
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    draw(axes)
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "olivepress"}):
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def label_size_against_kl(axes: Axes) -> None:
    axes.set(xlabel="MB", ylabel="KL from the source, in nats", yscale="log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set(major_formatter=FormatStrFormatter("%g"), minor_formatter=NullFormatter())
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)


def _draw_curve(axes: Axes, quantized: dict[str, Any], figures: dict[str, Any]) -> None:
    sizes, predicted = zip(*quantized["curve"], strict=True)
    scale = figures["kl"] / quantized["predicted_kl"]
    axes.plot(sizes, [kl * scale for kl in predicted], "--", color="grey", label="with --max-size, estimated")
    axes.plot(figures["megabytes"], figures["kl"], "o", color=OURS, markersize=9, label="this bundle, measured")
    label_size_against_kl(axes)


def _draw_bits(axes: Axes, matrices: list[dict[str, Any]]) -> None:
    axes.bar(range(len(matrices)), [matrix["bits_per_weight"] for matrix in matrices], color=OURS)
    axes.set(xlabel="matrix, from the first layer to the output head", ylabel="bits per weight, with scales")


def write_trace(path: Path, rows: list[dict[str, Any]]) -> None:
    figure = Figure((10, 4), layout="constrained")
    axes = figure.add_subplot()
    # An exact layer would flatten all the others.
    alone, accumulated = ([min(row[f"snr_{kind}_db"], 80) for row in rows] for kind in ("alone", "accumulated"))
    axes.bar(range(len(rows)), alone, color=["firebrick" if row["worst"] else OURS for row in rows])
    axes.plot(accumulated, color="black")
    worst_rows = sorted((row for row in rows if row["worst"]), key=lambda row: row["worst"])
    worst = ", ".join(row["layer"] for row in worst_rows)
    axes.set(xlabel="layer, from first to last: alone as bars, accumulated as a line", ylabel="signal to noise, in dB")
    axes.set_title(textwrap.fill(f"Worst alone: {worst}", 130), loc="left", fontsize=9, parse_math=False)
    with output_file(path) as new:
        figure.savefig(new)
