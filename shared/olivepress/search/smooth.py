"""The default search, by teacher-forced KL. It serves every scheme: dynamic int8, static int8 and float16."""

import contextlib
from collections.abc import Sequence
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
from olivepress.search.options import Limits
from olivepress.search.ranking import DEFAULT_GROWTH, Ranking, rank
from olivepress.search.workers import Workers

_OTHERS_SHOWN = 10


def mean_losses(workers: Workers, cases: Sequence[int], choices: Sequence[Sequence[int]]) -> list[float]:
    """For each set of lowered units."""
    answers = workers.ask(trials.losses, [{"lowered": list(own), "cases": list(cases)} for own in choices])
    return [float(np.mean(own)) for own in answers]


def allow_blocks(choices: Choices, alike: Sequence[Unit], size: int, limits: Limits) -> None:
    """For dynamic int8. A vocabulary's matrix is often both the most sensitive and far too large to spare."""
    choices.refine(BlockInt8(), alike, size * (DEFAULT_GROWTH if limits.max_growth is None else limits.max_growth))


def search_smoothly(
    workers: Workers, choices: Choices, free: Sequence[int], size: int, cases: int, limits: Limits
) -> tuple[Ranking, dict[str, Any]]:
    """On the first `cases` of those that were laid out. Also returns notes, whose `failure` names a missed limit."""

    def attempt(own: Choices) -> Ranking:
        def sparing(*spared: Sequence[int]) -> list[float]:
            return mean_losses(workers, range(cases), [own.switches(own.numbered(units)) for units in spared])

        return rank(
            own.priced(), free, size, partial(mean_losses, workers, range(min(cases, trials.SCREENED))), sparing, limits
        )

    found = attempt(choices)
    if (
        found.loss > limits.max_loss
        and choices.refined
        and (plain := attempt(replace(choices, refined={}))).loss < found.loss
    ):
        found, choices = plain, replace(choices, refined={})
    units = choices.priced()
    missed = (
        f"the KL is {found.loss:.3g}, above the limit of {limits.max_loss:g}" if found.loss > limits.max_loss else None
    )
    notes = {
        "failure": "the time ran out before the search was done" if found.ran_out_of_time else missed,
        "kl": found.loss,
        "curve": [[round((size + sum(units[at].cost for at in own)) / 1e6, 3), loss] for own, loss in found.curve],
        "sensitive": [
            {
                "nodes": units[at].names,
                "kl_alone": loss,
                "bytes": units[at].cost,
                "kept": None if at not in found.spared else "in blocks" if at in choices.refined else "in float32",
            }
            for at, loss in list(found.alone.items())[: len(found.spared) + _OTHERS_SHOWN]
        ],
    }
    curve = [(choices.numbered(own), loss) for own, loss in found.curve]
    return replace(found, spared=choices.numbered(found.spared), curve=curve), notes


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
    free = [at for at, unit in enumerate(choices.units) if not any(name in limits.fixed for name in unit.names)]
    with scratch_folder() as folder:
        trials.lay_out(model.clone(), choices, cases, CPU, folder)
        with contextlib.closing(Workers(folder, None, workers, scheduler)) as pool:
            found, notes = search_smoothly(pool, choices, free, size, len(cases), limits)
    lists = {
        "nodes_to_exclude": choices.names(found.spared),
        "nodes_in_blocks": choices.names(found.spared, finer=True),
    }
    return choices, found.spared, notes | lists | {"trials": pool.trials}
