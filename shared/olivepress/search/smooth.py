"""The default search, by teacher-forced KL. It serves every scheme: dynamic int8, static int8 and float16."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from olivepress.basics.cache import scratch_folder
from olivepress.basics.devices import CPU
from olivepress.basics.errors import OlivepressError
from olivepress.graph.feeds import Feeds
from olivepress.graph.int8 import BlockInt8, DynamicInt8
from olivepress.graph.io import constant_bytes
from olivepress.graph.lowering import Scheme, Unit, find_units
from olivepress.search import trials
from olivepress.search.choices import Choices
from olivepress.search.loss import KL, measure_for
from olivepress.search.options import Limits
from olivepress.search.ranking import Ranking, rank
from olivepress.search.workers import Workers

_OTHERS_SHOWN = 10


def mean_losses(workers: Workers, cases: Sequence[int], choices: Sequence[Sequence[int]]) -> list[float]:
    """For each set of lowered units."""
    answers = workers.ask(trials.losses, [{"lowered": list(lowered), "cases": list(cases)} for lowered in choices])
    return [float(np.mean(losses)) for losses in answers]


def allow_blocks(choices: Choices, alike: Sequence[Unit], size: int, limits: Limits) -> None:
    """For dynamic int8. A vocabulary's matrix is often both the most sensitive and far too large to spare."""
    choices.refine(BlockInt8(), alike, limits.room(size))


def search_smoothly(
    workers: Workers, choices: Choices, free: Sequence[int], size: int, cases: int, limits: Limits, measure: str = KL
) -> tuple[Ranking, Callable[[Sequence[int]], dict[str, Any]]]:
    """On the first `cases` of those that were laid out.

    Also returns what writes the notes on the ranking's choice, or on another of its curve.
    """
    screen = partial(mean_losses, workers, range(min(cases, trials.SCREENED)))

    def attempt(among: Choices) -> Ranking:
        def sparing(*spared: Sequence[int]) -> list[float]:
            return mean_losses(workers, range(cases), [among.switches(among.numbered(units)) for units in spared])

        return rank(among.priced(), free, size, screen, sparing, limits)

    ranking = attempt(choices)
    if ranking.loss > limits.max_loss and choices.refined:
        unrefined = replace(choices, refined={})
        if (retry := attempt(unrefined)).loss < ranking.loss:
            ranking, choices = retry, unrefined
    units = choices.priced()
    by_megabytes = [
        [round((size + sum(units[unit].cost for unit in spared)) / 1e6, 3), loss] for spared, loss in ranking.curve
    ]

    def notes(chosen: Sequence[int]) -> dict[str, Any]:
        """`failure` names a missed limit."""
        points = [(ranking.spared, ranking.loss), *ranking.curve]
        spared, loss = next(point for point in points if set(choices.numbered(point[0])) == set(chosen))
        failure = None
        if ranking.ran_out_of_time:
            failure = "the time ran out before the search was done"
        elif loss > limits.max_loss:
            failure = f"the {measure} is {loss:.3g}, above the limit of {limits.max_loss:g}"
        kept = {unit: "in blocks" if unit in choices.refined else "in float32" for unit in spared}
        sensitive = [
            {"nodes": units[unit].names, "kl_alone": alone, "bytes": units[unit].cost, "kept": kept.get(unit)}
            for unit, alone in list(ranking.alone.items())[: len(ranking.spared) + _OTHERS_SHOWN]
        ]
        return {"failure": failure, "loss": measure, "kl": loss, "curve": by_megabytes, "sensitive": sensitive}

    curve = [(choices.numbered(spared), loss) for spared, loss in ranking.curve]
    return replace(ranking, spared=choices.numbered(ranking.spared), curve=curve), notes


def search_graph(
    model: ir.Model,
    scheme: Scheme,
    cases: list[Feeds],
    limits: Limits,
    workers: int | None = None,
    scheduler: str | None = None,
    finer: Scheme | None = None,
) -> tuple[Choices, list[int], dict[str, Any]]:
    """For one graph that needs no decoding. Returns the choice among the choices, and notes."""
    choices = Choices(scheme, find_units(model.graph, scheme))
    if not choices.units:
        raise OlivepressError("The graph has no float32 node whose precision could be lowered.")
    size = max(1, constant_bytes(model.graph) - sum(unit.cost for unit in choices.units))
    if isinstance(scheme, DynamicInt8):
        allow_blocks(choices, find_units(model.graph, BlockInt8()), size, limits)
    elif finer is not None:
        choices.refine(finer, find_units(model.graph, finer), 0)
    free = [index for index, unit in enumerate(choices.units) if not any(name in limits.fixed for name in unit.names)]
    with scratch_folder() as folder:
        trials.lay_out(model.clone(), choices, cases, CPU, folder)
        with contextlib.closing(Workers(folder, None, workers, scheduler)) as pool:
            measure = measure_for(str(output.name) for output in model.graph.outputs)
            ranking, notes_on = search_smoothly(pool, choices, free, size, len(cases), limits, measure)
    notes = notes_on(ranking.spared)
    notes["nodes_to_exclude"] = choices.names(ranking.spared)
    notes["nodes_in_blocks"] = choices.names(ranking.spared, finer=True)
    return choices, ranking.spared, notes | {"trials": pool.trials}
