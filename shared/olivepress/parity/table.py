"""The table of experiments as CSV, the tests between its rows, and their ranking."""

import csv
import io
import itertools
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from olivepress.basics.errors import OlivepressError
from olivepress.basics.files import parse_json
from olivepress.basics.samples import read_sample_text

Row = dict[str, Any]
PER_RUN = "top1_match_rate_per_run"
COLUMNS = (
    *("run_id", "experiment", "status", "top1_match_rate", "kl", "nan_rate", "latency_ms", "onnx_size_in_MB", "ran_on"),
    *(f"diff_{rank}_percentile" for rank in (50, 90, 95, 99)),
    *(PER_RUN, "nodes_in_fp32", "model_name", "inputs", "test_cases", "runs"),
)
STATS_COLUMNS = (
    *("run_id_1", "experiment_1", "top1_match_rate_1", "run_id_2", "experiment_2", "top1_match_rate_2"),
    *("U_statistic", "U_pvalue", "T_statistic", "T_pvalue", "paired_pvalue", "holm_pvalue", "winner"),
)
_SIGNIFICANT = 0.05


def as_csv(rows: Sequence[Row], columns: Sequence[str]) -> str:
    def cell(value: Any) -> Any:
        # A spreadsheet would run such a text as a formula.
        return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([columns, *([cell(row.get(column)) for column in columns] for row in rows)])
    return text.getvalue()


def read_rows(path: Path) -> list[Row]:
    """Ours, or those of ONNX Runtime's own parity tool."""
    text = read_sample_text(path)
    header = next(line for line in text.splitlines() if line.strip(" ,;\t"))
    delimiter = max(",;\t", key=lambda mark: len(next(csv.reader([header], delimiter=mark))))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter)
    lines = [(reader.line_num, cells) for cells in reader if "".join(cells).strip()]
    names = [name.strip().lower() for name in lines[0][1]]
    if missing := {"experiment", "top1_match_rate", PER_RUN} - set(names):
        raise OlivepressError(f"{path} is no table of experiments: it has no column {min(missing)}.")
    rows: list[Row] = []
    for number, cells in lines[1:]:
        try:
            rows.append(_parse(dict(zip(names, map(str.strip, cells), strict=False)), len(rows) + 1))
        except (ValueError, TypeError) as error:
            raise OlivepressError(f"{path}, line {number}: {error}") from None
    if not rows:
        raise OlivepressError(f"{path} holds no experiments.")
    return rows


def _parse(cells: dict[str, str], number: int) -> Row:
    def figure(text: str | None) -> float | None:
        value = float(text.replace(",", ".")) if text else np.nan
        return None if np.isnan(value) else value

    if not cells.get("experiment"):
        raise ValueError("the row names no experiment.")
    row: Row = {"run_id": cells.get("run_id") or number, "experiment": cells["experiment"]}
    row["ran_on"] = cells.get("ran_on", "")
    row["latency_ms"] = figure(next((text for name, text in cells.items() if "latency" in name), None))
    row |= {name: figure(cells.get(name.lower())) for name in ("top1_match_rate", "kl", "nan_rate", "onnx_size_in_MB")}
    row[PER_RUN] = list(map(float, parse_json(cells.get(PER_RUN) or "[]")))
    return row | {"status": cells.get("status") or ("failed" if row["top1_match_rate"] is None else "ok")}


def _succeeded(row: Row) -> bool:
    return row.get("top1_match_rate") is not None


def pairwise(rows: Sequence[Row]) -> list[Row]:
    """Run n of every experiment has the same inputs, so a win goes by the paired t test, after Holm's correction."""
    pairs: list[Row] = []
    with warnings.catch_warnings(action="ignore"):
        for first, second in itertools.combinations([row for row in rows if _succeeded(row) and row[PER_RUN]], 2):
            a, b = first[PER_RUN], second[PER_RUN]
            u, t = stats.mannwhitneyu(a, b), stats.ttest_ind(a, b)
            paired = stats.ttest_rel(a, b).pvalue if len(a) == len(b) else stats.ttest_ind(a, b, equal_var=False).pvalue
            named = [row[key] for row in (first, second) for key in ("run_id", "experiment", "top1_match_rate")]
            figures = map(float, (u.statistic, u.pvalue, t.statistic, t.pvalue, np.nan_to_num(paired, nan=1)))
            pair = dict(zip(STATS_COLUMNS, (*named, *figures), strict=False))
            pairs.append(pair | {"better": first if np.mean(a) > np.mean(b) else second})
    highest = 0.0
    for rank, pair in enumerate(sorted(pairs, key=lambda pair: pair["paired_pvalue"])):
        pair["holm_pvalue"] = highest = min(1.0, max(highest, (len(pairs) - rank) * pair["paired_pvalue"]))
        pair["winner"] = pair["better"]["run_id"] if highest < _SIGNIFICANT else None
    return pairs


def ranked(rows: Sequence[Row], pairs: Sequence[Row]) -> list[Row]:
    """Best first, with `wins` and `score`. Latency counts only if every row's is real."""
    timed = not any(mark in row.get("ran_on", "") for row in rows for mark in ("emulated", "software"))

    def scored(row: Row) -> Row:
        if not _succeeded(row):
            return row | {"wins": 0, "score": None}
        wins = sum(pair["better"] is row and pair["winner"] is not None for pair in pairs)
        latency = (row["latency_ms"] or 0) if timed else 0
        score = 1000 * row["top1_match_rate"] - 10 * latency - (row["onnx_size_in_MB"] or 0) / 100
        return row | {"wins": wins, "score": round(score, 3)}

    return sorted(map(scored, rows), key=lambda row: (row["score"] is None, -row["wins"], -(row["score"] or 0)))
