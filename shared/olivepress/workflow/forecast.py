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
from olivepress.basics.source import GIVEN_GRAPH, safetensors_files, weight_files
from olivepress.interfaces.task import Task
from olivepress.quantize.options import QuantizeOptions
from olivepress.quantize.pipeline import DISTILLING, MEASURING, ROUNDING
from olivepress.quantize.program import WEIGHTS_PER_STAGE, fast_dtype, heavy_device
from olivepress.workflow.config import WorkflowConfig
from olivepress.workflow.plan import Plan

CHECKING = "checks"
# Fixed seconds, and seconds for each billion weights, on a processor that multiplies float32 at the reference rate.
_REFERENCE_RATE = 140e9
_EXPORT = (12, 25)
_EDIT = (0.5, 15)
_ROUND = (12, 100)
_CHECK = (15, 190)
_MEASURE_A_WINDOW = (0.7, 25)
_DISTIL_A_WINDOW = (0.5, 30)
_BUILT_IN_WINDOWS = 16
# Bytes for each weight.
_BUNDLE = 0.6
_HALVED_COPIES = 4
_FLOAT_COPIES = 8
_IN_A_STAGE = 15
_IN_THE_CHECKS = 2.2
_LIBRARIES = 1.2e9
_PROBE_SIDE = 1024


@dataclass
class Forecast:
    phases: list[tuple[str, float]]
    """With their seconds."""
    memory: float
    cache_disk: float
    bundle_disk: float

    def __str__(self) -> str:
        minutes = math.ceil(sum(seconds for _, seconds in self.phases) / 60)
        disk = self.cache_disk + self.bundle_disk
        return (
            f"From an empty cache, this takes about {minutes} min, "
            f"{self.memory / 1e9:.1f} GB of memory and {disk / 1e9:.1f} GB of disk"
        )


def forecast(plan: Plan, task: Task, checkpoint: Path, only_checks: bool = False) -> Forecast:
    weights = count_weights(checkpoint)
    slowness = _REFERENCE_RATE / _rate(torch.device("cpu"), torch.float32)
    device = heavy_device()
    calibrating = _REFERENCE_RATE / _rate(device, fast_dtype(device))

    def seconds(cost: tuple[float, float], factor: float = slowness) -> float:
        # Only part of the work is products, and the rest gains less from a faster machine.
        return cost[0] + cost[1] * weights / 1e9 * task.build_cost * (0.8 * factor + 0.2 * slowness**0.5)

    phases = []
    for config in [] if only_checks else plan.configs:
        # The other graphs, such as one for images, are far smaller than the main one.
        share = 1 if config is plan.main else 0.15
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
    phases.append((CHECKING, seconds(_CHECK)))
    calibrates = any(name == MEASURING and expected for name, expected in phases)
    in_memory = max(calibrates * _IN_A_STAGE * min(weights, WEIGHTS_PER_STAGE), _IN_THE_CHECKS * weights)
    return Forecast(
        phases, _LIBRARIES + in_memory, (not only_checks) * weights * _copies(plan, plan.main), weights * _BUNDLE
    )


def _windows(step: dict[str, object]) -> tuple[int, int]:
    options = QuantizeOptions.model_validate({key: step[key] for key in QuantizeOptions.model_fields if key in step})
    measured, distilled = options.windows
    is_built_in = options.effort == "standard" and not options.samples
    return min(measured, _BUILT_IN_WINDOWS) if is_built_in else measured, distilled


def _copies(plan: Plan, config: WorkflowConfig) -> float:
    """A pass's input and its output are on disk together."""
    return _HALVED_COPIES if plan.steps_to_halve(config) else _FLOAT_COPIES


def count_weights(checkpoint: Path) -> float:
    """Files of other kinds are taken to hold float32."""
    if shards := safetensors_files(checkpoint):
        files = [safe_open(shard, "pt") for shard in shards]
        return sum(math.prod(file.get_slice(name).get_shape()) for file in files for name in file.keys())  # noqa: SIM118
    return sum(path.stat().st_size for path in weight_files(checkpoint) or checkpoint.glob(f"{GIVEN_GRAPH}*")) / 4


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
    if needs.memory > installed:
        raise OlivepressError(
            f"This build needs about {needs.memory / 1e9:.1f} GB of memory, and there is {installed / 1e9:.1f}."
        )
    in_cache = max(0, needs.cache_disk - cache.size_of_entry("build", cache_key))
    is_shared = cache_root().stat().st_dev == stage.stat().st_dev
    places = (
        (cache_root(), in_cache + is_shared * needs.bundle_disk, "`olivepress clean`, or set OLIVEPRESS_CACHE"),
        (stage.parent, needs.bundle_disk, "another --output"),
    )
    for folder, needed, remedy in places:
        if needed > (free := shutil.disk_usage(folder).free):
            raise OlivepressError(
                f"This build needs about {needed / 1e9:.1f} GB of disk in {folder}, which has {free / 1e9:.1f}. "
                f"Try {remedy}."
            )
