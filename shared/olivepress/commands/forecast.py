"""What a build will take of time, memory and disk, said before it starts. The constants fit the benchmarks."""

import math
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from safetensors import safe_open

from olivepress.basics import cache, memory
from olivepress.basics.errors import OlivepressError
from olivepress.basics.files import cache_root
from olivepress.basics.source import safetensors_files, weight_bytes
from olivepress.quantize.options import QuantizeOptions
from olivepress.quantize.pipeline import DISTILLING, MEASURING, ROUNDING
from olivepress.quantize.program import WEIGHTS_PER_STAGE
from olivepress.runtime.processors import fast_dtype, on_heavy_device
from olivepress.workflow.config import WorkflowConfig
from olivepress.workflow.plan import Plan

CHECKING = "checks"
# Fixed seconds, and seconds for each billion weights, on a processor that multiplies float32 at the reference rate.
_REFERENCE_RATE = 190e9
_EXPORT = (7, 23)
_EDIT = (0.5, 11)
_ROUND = (18, 86)
_CHECK = (18, 217)
_MEASURE_A_WINDOW = (0.8, 25)
_DISTIL_A_WINDOW = (0.8, 30)
_BUILT_IN_WINDOWS = 16
# A graph beside the main one, such as one for images.
_OTHER_GRAPH = 0.15
_PROBE_SIDE = 1024
# Bytes for each weight. A pass's input and its output are on disk together, and a small model keeps them all.
_BUNDLE = 0.6
_HALVED_COPIES = 4
_FLOAT_COPIES = 8
_ALL_COPIES = 10
_IN_A_STAGE = 25
_MAPPED_SOURCE = 2.2
_LOADED_BUNDLE = 1.2
# Bytes.
_MOST_IN_ALL_COPIES = 1.5e9
_LIBRARIES = 1.2e9


@dataclass
class Forecast:
    phases: list[tuple[str, float]]
    """With their seconds."""
    memory: float
    least_memory: float
    """Without the mapped checkpoint, whose pages the system can drop."""
    disk: float
    bundle_disk: float

    def __str__(self) -> str:
        minutes = math.ceil(sum(seconds for _, seconds in self.phases) / 60)
        sizes = f"{self.memory / 1e9:.1f} GB of memory and {self.disk / 1e9:.1f} GB of disk"
        return f"From an empty cache, this takes about {minutes} min, {sizes}"


def forecast(plan: Plan, checkpoint: Path, only_checks: bool = False) -> Forecast:
    weights = count_weights(checkpoint)
    phases = _phases(plan, [] if only_checks else plan.configs, weights)
    calibrates = any(name == MEASURING and seconds for name, seconds in phases)
    stage = calibrates * _IN_A_STAGE * min(weights, WEIGHTS_PER_STAGE)
    copies = _HALVED_COPIES if plan.steps_to_halve(plan.main) else _FLOAT_COPIES
    return Forecast(
        phases,
        memory=_LIBRARIES + max(stage, _MAPPED_SOURCE * weights),
        least_memory=_LIBRARIES + max(stage / 2, _LOADED_BUNDLE * weights),
        disk=0 if only_checks else max(copies * weights, min(_ALL_COPIES * weights, _MOST_IN_ALL_COPIES)),
        bundle_disk=_BUNDLE * weights,
    )


def _phases(plan: Plan, configs: list[WorkflowConfig], weights: float) -> list[tuple[str, float]]:
    slowness = _REFERENCE_RATE / _rate(torch.device("cpu"), torch.float32)
    calibrating = _REFERENCE_RATE / on_heavy_device(lambda device: _rate(device, fast_dtype(device)))

    def seconds(cost: tuple[float, float], factor: float = slowness) -> float:
        # Only part of the work is products, and the rest gains less from a faster machine.
        return (cost[0] + cost[1] * weights / 1e9) * (0.8 * factor + 0.2 * slowness**0.5)

    phases = []
    for config in configs:
        share = 1 if config is plan.main else _OTHER_GRAPH
        for index, step in enumerate(config.steps.values()):
            ours = plan.pass_of(step)
            phases.append((ours.__name__ if ours else step["type"], share * seconds(_EDIT if index else _EXPORT)))
            if ours and ours.Options is QuantizeOptions:
                measured, distilled = _windows(step)
                phases += [
                    (MEASURING, share * measured * seconds(_MEASURE_A_WINDOW, calibrating)),
                    (ROUNDING, share * seconds(_ROUND)),
                    (DISTILLING, share * distilled * seconds(_DISTIL_A_WINDOW, calibrating)),
                ]
    return [*phases, (CHECKING, seconds(_CHECK))]


def _windows(step: dict[str, object]) -> tuple[int, int]:
    options = QuantizeOptions.model_validate({key: step[key] for key in QuantizeOptions.model_fields if key in step})
    measured, distilled = options.windows
    is_built_in = options.effort == "standard" and not options.samples
    return min(measured, _BUILT_IN_WINDOWS) if is_built_in else measured, distilled


def count_weights(checkpoint: Path) -> float:
    """Files of other kinds are taken to hold float32."""
    if shards := safetensors_files(checkpoint):
        files = [safe_open(shard, "pt") for shard in shards]
        return sum(math.prod(file.get_slice(name).get_shape()) for file in files for name in file.keys())  # noqa: SIM118
    return weight_bytes(checkpoint) / 4


def _rate(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second, in the best of a few products."""
    x = torch.ones(_PROBE_SIDE, _PROBE_SIDE, device=device, dtype=dtype)
    timings = []
    for _ in range(5):
        start = time.perf_counter()
        float((x @ x)[0, 0])
        timings.append(time.perf_counter() - start)
    return 2 * _PROBE_SIDE**3 / min(timings)


def require_room(needs: Forecast, stage: Path, cache_key: str) -> None:
    """What an earlier build of this model left in the cache counts as room."""
    installed = memory.limit() + psutil.swap_memory().total
    if needs.least_memory > installed:
        raise OlivepressError(
            f"This build needs about {needs.least_memory / 1e9:.1f} GB of memory, and there is {installed / 1e9:.1f}."
        )
    in_cache = needs.disk - cache.size_of_entry("build", cache_key)
    places = (
        (cache_root(), in_cache, "`olivepress clean`, or set OLIVEPRESS_CACHE"),
        (stage.parent, needs.bundle_disk, "another --output"),
    )
    for folder, needed, remedy in places:
        if needed > (free := shutil.disk_usage(folder).free):
            raise OlivepressError(
                f"This build needs about {needed / 1e9:.1f} GB of disk in {folder}, which has {free / 1e9:.1f}. "
                f"Try {remedy}."
            )
