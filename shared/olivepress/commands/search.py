"""Find the nodes that dynamic int8 must spare."""

from pathlib import Path
from typing import Any

from olivepress.basics.progress import logged


def search(
    config: str | Path | None = None,
    results: str | Path | None = None,
    export_final: str | Path | None = None,
    export_excluded: str | Path | None = None,
    **keys: Any,
) -> dict[str, Any]:
    """Returns the results, whose `failure` names a missed limit. `keys` add to the config's, or replace them."""
    from olivepress.search.run import read_config, run

    def path(given: str | Path | None) -> Path | None:
        return None if given is None else Path(given).expanduser()

    settings = read_config(path(config), keys)
    default = Path(config).with_suffix(".results.jsonl") if config and not export_excluded else None
    with logged("search"):
        return run(settings, path(results) or default, path(export_final), path(export_excluded))
