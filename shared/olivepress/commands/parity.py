"""Compare mixed-precision recipes for a model."""

from pathlib import Path
from typing import Any

from olivepress.basics.devices import CPU
from olivepress.basics.errors import UsageError
from olivepress.basics.progress import logged
from olivepress.recipes import load_recipe
from olivepress.workflow.config import read_config


def parity(
    model_name_or_path: str | Path | None = None,
    csv: str | Path = "parity.csv",
    test_cases: int | None = None,
    runs: int = 10,
    use_gpu: bool = False,
    all: bool = False,
    use_external_data_format: bool = False,
    skip_test: bool = False,
    overwrite: bool = False,
    verbose: bool = False,
    samples: str | Path | None = None,
    max_kl: float = 0.001,
    export: str | Path | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    recipe: str | Path | None = None,
) -> dict[str, Any]:
    """Returns the ranked `rows`, the `tensors` near float16's limit, and the `fewest_nodes_in_fp32`."""
    if recipe is not None and model_name_or_path is None:
        model_name_or_path = read_config(load_recipe(recipe).config_path(CPU), CPU).model
    table_path = Path(csv).expanduser()
    target = None if export is None else Path(export).expanduser()
    if skip_test and (export or samples):
        raise UsageError("--skip_test only ranks a table, so --export and --samples would have no effect.")
    if not skip_test and model_name_or_path is None:
        raise UsageError("Name a model with -m, or rank an existing table with --skip_test.")
    if runs < 1 or (test_cases is not None and test_cases < 1) or max_kl <= 0:
        raise UsageError("runs, test_cases and max_kl must be positive.")
    inputs = [Path(given).resolve() for given in (model_name_or_path, samples) if given]
    for path in filter(None, () if skip_test else (table_path, target)):
        if path.is_dir() or path.resolve() in inputs:
            raise UsageError(f"{path} is a folder or an input, so it cannot be written to.")
        if path.exists() and not overwrite:
            raise UsageError(f"{path} exists. Replace it with --overwrite, or choose another name.")
    from olivepress.parity import table
    from olivepress.parity.run import Sweep, conclude, gpu, measure

    with logged("parity"):
        if skip_test:
            return conclude({"rows": table.read_rows(table_path), "model": table_path.name}, table_path, False)
        sweep = Sweep(runs, gpu() if use_gpu else CPU, all, max_kl, workers, scheduler, verbose)
        given = None if samples is None else Path(samples).expanduser()
        found = measure(str(model_name_or_path), sweep, test_cases, given, target, use_external_data_format)
        return conclude(found, table_path, True)
