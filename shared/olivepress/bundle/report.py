"""report.html: one page, with its plots inside it."""

import io
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from olivepress.bundle import contents
from olivepress.bundle.manifest import Manifest

FILE = "report.html"
OURS = "#556b2f"
_TENSORS_SHOWN = 8


def write(bundle: Path, made: Manifest) -> None:
    quantized = made.steps.get("QuantizeWeights", {})
    template = resources.files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
    tensors = contents.tensors_by_size(bundle)
    page = jinja2.Template(template, autoescape=True, undefined=jinja2.StrictUndefined).render(
        made=made,
        matrices=quantized.get("matrices", []),
        curve=quantized.get("curve") and Markup(svg(lambda axes: _draw_curve(axes, quantized, made.figures))),
        bits=quantized and Markup(svg(lambda axes: _draw_bits(axes, quantized["matrices"]))),
        largest=tensors[:_TENSORS_SHOWN],
        unquantized=[t for t in tensors if t.dtype.is_floating_point() and ".scales" not in str(t.name)][
            :_TENSORS_SHOWN
        ],
    )
    (bundle / FILE).write_text(page, encoding="utf-8")


def svg(draw: Callable[[Axes], None], height: float = 3.2) -> str:
    figure, text = Figure((8, height), layout="constrained"), io.StringIO()
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    draw(axes)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "olivepress"}):
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def label_size_against_kl(axes: Axes) -> None:
    axes.set(xlabel="MB", ylabel="KL from the source, in nats", yscale="log")
    axes.yaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5)),
        major_formatter=FormatStrFormatter("%g"),
        minor_formatter=NullFormatter(),
    )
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
