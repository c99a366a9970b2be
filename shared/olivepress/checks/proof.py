"""The course of every task's checks: record the source, load the bundle, and compare."""

import difflib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from olivepress.basics import cache, memory
from olivepress.basics.checks import Check, Verdict
from olivepress.basics.devices import CPU
from olivepress.basics.files import copy_plain, files_in, key_of
from olivepress.basics.source import local_revision, weight_bytes
from olivepress.basics.toolchain import toolchain_key
from olivepress.bundle import contents, plain
from olivepress.graph import io
from olivepress.graph.float16 import HALF, emulate
from olivepress.interfaces.family import Family
from olivepress.runtime.ranges import value_types
from olivepress.runtime.sessions import default_threads, is_software

_REPLIES_SHOWN = 5
_SECONDS_OF_TIMING = 3


@dataclass
class Proof:
    """A task writes `record_source`, `check_float16` and `compare`."""

    family: Family
    bundle: Path
    checkpoint: Path
    max_kl: float
    samples: Sequence[Any] | None = None
    max_drop: float | None = None
    """In percentage points of accuracy."""
    may_show_samples: bool = True
    """Not in a build, whose replies go into files that are published."""

    def record_source(self) -> None:
        """Keep what the source does, so that it never shares the memory with the bundle."""
        raise NotImplementedError

    def check_float16(self, model: Any) -> list[Check]:
        """On very little input: a software adapter writes about a token a second."""
        raise NotImplementedError

    def compare(self, model: Any) -> Verdict:
        raise NotImplementedError

    def remembered[Record](self, name: str, record: Callable[[], Record]) -> Record:
        """What the source does on built-in inputs, which is the same for every size and device."""
        key = key_of(local_revision(self.checkpoint), toolchain_key(), self.family.source_class, name)
        return cache.remembered("source", key, record)

    def open(self, folder: Path, provider: str | None) -> Any:
        return self.family.open(folder, provider)

    @property
    def kl_limit(self) -> float | None:
        """None for a bundle that must match to within rounding."""
        return None if self.family.is_exact(self.bundle) else self.max_kl

    def rates(self, model: Any, rounds: int = 3) -> dict[str, float]:
        task = self.family.task
        deadline = time.monotonic() + _SECONDS_OF_TIMING
        timings = [task.rates(model)]
        while len(timings) < rounds and time.monotonic() < deadline:
            timings.append(task.rates(model))
        medians = np.median(timings, axis=0)
        return dict(zip(task.rate_names, medians.round(1).tolist(), strict=True))

    def run(self, provider: str | None = None) -> Verdict:
        self.record_source()
        memory.release()
        return self.judge(provider)

    def judge(self, provider: str | None = None) -> Verdict:
        """Once the source is recorded, `bundle` may be set to one after another."""
        model, checks = self._load(provider)
        verdict = self.compare(model)
        verdict.checks[:0] = checks
        if verdict.figures:
            size = {"megabytes": round(contents.megabytes(self.bundle), 2)}
            size["source_megabytes"] = round(weight_bytes(self.checkpoint) / 1e6, 2)
            verdict.figures = size | verdict.figures | {"provider": model.provider, "threads": default_threads()}
        return verdict

    def _load(self, provider: str | None) -> tuple[Any, list[Check]]:
        """The model for all other checks, and those of float16 arithmetic if that model does not show it."""
        model = self.open(self.bundle, provider)
        if is_software(model.provider) and provider is None:
            checks = self.check_float16(model)
        elif model.provider == CPU.provider and _computes_in_half(self.bundle):
            del model
            with cache.scratch_folder() as folder:
                _write_emulated(self.bundle, folder)
                emulated = self.check_float16(self.open(folder, CPU.provider))
            checks = [replace(check, name=f"emulated {check.name}") for check in emulated]
        else:
            return model, []
        return self.open(self.bundle, CPU.provider), checks


def shown_replies(prompts: Sequence[str], ours: Sequence[str], theirs: Sequence[str]) -> list[dict[str, str]]:
    """The first, and then those that differ most."""
    rows = zip(prompts, ours, theirs, strict=True)
    first, *others = ({"prompt": prompt, "bundle": reply, "source": original} for prompt, reply, original in rows)
    others.sort(key=lambda row: difflib.SequenceMatcher(a=row["bundle"].split(), b=row["source"].split()).ratio())
    return [first, *others][:_REPLIES_SHOWN]


def _computes_in_half(bundle: Path) -> bool:
    graphs = [io.load(bundle / name).graph for name in plain.graph_names(bundle)]
    casts = [node.attributes.get_int("to") for graph in graphs for node in graph if node.op_type == "Cast"]
    return HALF in casts or any(value.dtype == HALF for graph in graphs for value in (*graph.inputs, *graph.outputs))


def _write_emulated(bundle: Path, folder: Path) -> None:
    heavy = contents.model_files(bundle)
    for name, path in files_in(bundle).items():
        if name not in heavy:
            copy_plain(path, folder / name)
    for name in plain.graph_names(bundle):
        model = io.load(bundle / name)
        emulate(model.graph, value_types(model))
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        io.save(model, folder / name)
