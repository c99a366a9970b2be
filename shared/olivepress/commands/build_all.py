"""Build many bundles, whatever becomes of each."""

import contextlib
import json
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

from olivepress.basics.devices import device_named
from olivepress.basics.errors import OlivepressError
from olivepress.basics.progress import say
from olivepress.interfaces import registry
from olivepress.recipes import RecipeFolder, load_recipe, recipe_paths


def build_all(
    recipes: Sequence[str] = (), device: str | None = None, effort: str | None = None
) -> list[dict[str, Any]]:
    """One row for each recipe and device. Each build has its own process, so not even a crash stops the rest."""
    rows = []
    for name in recipes or sorted(recipe_paths()):
        try:
            folder = load_recipe(name)
        except OlivepressError as error:
            rows.append({"recipe": name, "device": device, "result": "failed", "reason": str(error)})
            continue
        for target in [device] if device else [target.name for target in folder.devices]:
            flags = ["--effort", effort] if effort and _takes_effort(folder, target) else []
            rows.append({"recipe": folder.name, "device": target, **_build([name, "--device", target, *flags])})
    return rows


def _takes_effort(folder: RecipeFolder, device_name: str) -> bool:
    from olivepress.workflow.plan import read_plan

    # The build itself says what is wrong with a config.
    with contextlib.suppress(OlivepressError), registry.recipe_in_use(folder.path):
        device = device_named(device_name)
        plan = read_plan(folder.config_paths(folder.path / device.name), device, None)
        return bool(plan.steps_with("effort", plan.main))
    return False


def _build(arguments: list[str]) -> dict[str, Any]:
    start, command, reason = (
        time.perf_counter(),
        [sys.executable, "-m", "olivepress", "build", "--json", *arguments],
        "",
    )
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8", errors="replace"
    ) as child:
        made = None
        for line in child.stdout or ():
            if line.startswith('{"bundle"'):
                made = json.loads(line)
            else:
                say(line.rstrip())
                reason = line.removeprefix("olivepress: ").strip() if line.startswith("olivepress: ") else reason
    seconds = round(time.perf_counter() - start)
    if child.returncode or made is None:
        return {"result": "failed", "seconds": seconds, "reason": reason or f"exit status {child.returncode}"}
    figures = {key: made["figures"][key] for key in ("megabytes", "kl")}
    return {"result": "up to date" if made["was_up_to_date"] else "built", "seconds": seconds, **figures}
