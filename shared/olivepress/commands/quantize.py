"""Quantize the weights of one graph in a folder, and copy the rest."""

import itertools
from pathlib import Path
from typing import Any

from olivepress.basics import ownership, staging
from olivepress.basics.errors import OlivepressError, UsageError, first_line, validated
from olivepress.basics.files import file_digest, files_in, writing_to
from olivepress.basics.progress import logged


def quantize(
    input_dir: str | Path,
    output_dir: str | Path | None = None,
    graph: str | Path | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    check: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Returns the plan. `options` are those of the QuantizeGraph pass."""
    from olivepress.graph.tree import Tree
    from olivepress.quantize.any_graph import allow_qdq, rewrite, summary, survey
    from olivepress.quantize.options import GraphOptions

    settings = validated(GraphOptions, options)
    tree = Tree(Path(input_dir).expanduser())
    name = tree.find(None if graph is None else Path(graph))
    if output_dir is None and not dry_run:
        raise UsageError("Give --output-dir, or --dry-run.")
    if output := output_dir is not None and Path(output_dir).expanduser().resolve():
        tree.refuse_overlap(output)
        _require_replaceable(output, overwrite)
    model, weight_files = tree.load(name)
    if settings.quant_format == "QDQ":
        allow_qdq(model)
    found = survey(model.graph, settings)
    plan = {"graph": name.as_posix(), **summary(model.graph, found, settings)}
    if dry_run or not output:
        return plan
    with logged("quantize"), staging.claim(output) as destination:
        with destination.staged() as stage, writing_to(output):
            rewrite(model, found, settings)
            tree.copy_rest(name, weight_files, stage)
            _save(model, stage / name)
            if check:
                _check(stage / name)
            record = {name: file_digest(path) for name, path in files_in(stage).items()}
            _require_replaceable(output, overwrite)
        ownership.remember(output, record)
    return plan


def _require_replaceable(output: Path, overwrite: bool) -> None:
    record = ownership.recorded(output)
    ownership.require_replaceable(output, record, "--output-dir")
    if not overwrite and any((output / name).exists() for name in record):
        raise UsageError(f"{output} holds an earlier output. --overwrite replaces it.")


def _save(model: Any, path: Path) -> None:
    import onnx_ir as ir

    names = (f"{path.name}.{number}.data" if number else f"{path.name}.data" for number in itertools.count())
    free = next(name for name in names if not path.with_name(name).exists())
    ir.save(model, path, format="protobuf", external_data=free, size_threshold_bytes=1024)


def _check(path: Path) -> None:
    import onnxruntime as ort

    try:
        ort.InferenceSession(path, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's own errors share no base class.
        raise OlivepressError(f"ONNX Runtime does not load the quantized graph: {first_line(error)}") from error
