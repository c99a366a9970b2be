"""Find the values that float16 cannot hold, and the fewest nodes to keep in float32."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from olivepress.basics.errors import OlivepressError
from olivepress.basics.progress import doing
from olivepress.graph import float16, io
from olivepress.graph.edit import label
from olivepress.graph.feeds import Feeds
from olivepress.graph.float16 import EmulatedFloat16
from olivepress.runtime.ranges import peaks_by_case
from olivepress.search.options import Limits
from olivepress.search.smooth import search_graph

_SEARCHED_CASES = 16


@dataclass
class Scan:
    peaks: dict[str, float]
    """Of every float32 value."""
    kept: list[str]
    """The nodes that touch one near float16's limit, or an epsilon below it."""
    hardest_first: list[Feeds]
    makers: dict[str, str]
    """The node behind each value, whose own name may say nothing."""

    def tensors(self) -> list[dict[str, Any]]:
        near = {name: peak for name, peak in self.peaks.items() if not peak < float16.SAFE_MAGNITUDE}
        return [
            {
                "tensor": name,
                "node": self.makers.get(name, ""),
                "peak": peak if math.isfinite(peak) else None,
                "overflows": not peak <= float16.LARGEST,
            }
            for name, peak in sorted(near.items(), key=lambda pair: -pair[1])
        ]


def scan(graph: Path, cases: Sequence[Feeds]) -> Scan:
    doing("Looking for values that would overflow float16")
    by_case = peaks_by_case(graph, cases)
    peaks = {name: float(case_peaks.max()) for name, case_peaks in by_case.items()}
    overflows = np.sum([case_peaks > float16.LARGEST for case_peaks in by_case.values()], axis=0)
    hardest_first = [cases[index] for index in np.argsort(-overflows, kind="stable")]
    nodes = io.load(graph).graph
    makers = {str(output.name): label(node) for node in nodes for output in node.outputs}
    kept = list(dict.fromkeys(float16.near_overflow(nodes, peaks) + float16.near_underflow(nodes, peaks)))
    return Scan(peaks, kept, hardest_first, makers)


def fewest_to_keep(graph: Path, ranges: Scan, already: Sequence[str], max_kl: float, **workers: Any) -> dict[str, Any]:
    """The search's notes. The nodes in `already` stay in float32 in any case."""
    model = io.load(graph)
    nodes = set(map(label, float16.convertible(model.graph, ranges.peaks))) - set(already)
    if not nodes:
        return {"nodes_to_exclude": [], "failure": None}
    limits = Limits(max_growth=math.inf, max_loss=max_kl, enough=max_kl)
    cases = ranges.hardest_first[:_SEARCHED_CASES]
    return search_graph(model, EmulatedFloat16(nodes, ranges.peaks), cases, limits, **workers)[2]


def convert(graph: ir.Graph, found: Scan, kept: Sequence[str]) -> None:
    float16.convert_to_float16(graph, found.peaks, set(kept))
    for output in graph.outputs:
        if str(output.name).startswith("present") and output.dtype == float16.FULL:
            raise OlivepressError(f"The attention behind {output.name} overflows float16. Build without float16.")
