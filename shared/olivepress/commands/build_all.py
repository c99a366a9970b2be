"""Build many bundles, whatever becomes of each."""

import json
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

from olivepress.basics.errors import OlivepressError
from olivepress.basics.progress import say
from olivepress.recipes import load_recipe, recipe_paths


def build_all(
    recipes: Sequence[str] = (), device: str | None = None, effort: str | None = None
) -> list[dict[str, Any]]:
    """One row for each recipe and device. Each build has its own process, so not even a crash stops the rest."""
    rows = []
    for name in recipes or sorted(recipe_paths()):
        try:
            folder = load_recipe(name)
            takes_effort = any(
                "QuantizeWeights" in path.read_text("utf-8", "replace") for path in folder.path.glob("*/*.json")
            )
        except OlivepressError as error:
            rows.append({"recipe": name, "device": device, "result": "failed", "reason": str(error)})
            continue
        for own in [device] if device else [own.name for own in folder.devices]:
            rows.append(
                {
                    "recipe": folder.name,
                    "device": own,
                    **_build([name, "--device", own, *["--effort", str(effort)] * bool(effort and takes_effort)]),
                }
            )
    return rows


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
