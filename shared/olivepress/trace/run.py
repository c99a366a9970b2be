"""From a bundle to its trace. The float source is made by the bundle's own recipe, less the passes that round."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from olivepress.basics.cache import scratch_folder
from olivepress.basics.devices import device_named
from olivepress.basics.errors import OlivepressError
from olivepress.basics.progress import track
from olivepress.basics.source import Source
from olivepress.bundle import genai_config, plain
from olivepress.bundle.manifest import Manifest
from olivepress.graph import io
from olivepress.graph.feeds import DECODER_IDS, Feeds, prompt_feeds
from olivepress.graph.tree import load_graph
from olivepress.interfaces.family import Family
from olivepress.interfaces.sources import cache_key, checkpoint_of
from olivepress.quantize import balance
from olivepress.search.inputs import checkpoint_beside, feeds_for_file
from olivepress.trace.measure import GraphTrace
from olivepress.workflow import runner
from olivepress.workflow.plan import apply_flags, read_plan


def trace_file(quantized: Path, source: Path, samples: Path | None, count: int) -> list[dict[str, Any]]:
    with scratch_folder() as folder:
        for name, path in (("source", source), ("quantized", quantized)):
            io.save_as_it_is(load_graph(path), folder / f"{name}.onnx")
        traced = GraphTrace(folder / "source.onnx", folder / "quantized.onnx")
        cases = feeds_for_file(folder / "source.onnx", checkpoint_beside(source), samples, count)[0]
        for case in track(cases, "Tracing"):
            traced.add(case, case)
        return _required(traced.rows())


def trace_bundle(
    bundle: Path, family: Family, made: Manifest, configs: list[Path], source: Source, samples: Path | None, count: int
) -> list[dict[str, Any]]:
    checkpoint = checkpoint_of(source)
    inputs = family.task.trace_inputs(bundle, checkpoint, count, samples)
    cases = [{name: np.asarray(data) for name, data in case.items()} for case in inputs]
    graphs = plain.graph_names(bundle)
    names = sorted(graphs, key=lambda name: (name.startswith("decoder"), name.startswith("embedding")))
    head_size = genai_config.head_size(bundle)
    with _float_twin(family, made, configs, source, checkpoint) as twin:
        traces = {name: GraphTrace(twin / name, bundle / name) for name in names}
        for case in track(cases, "Tracing"):
            theirs, ours = dict(case), dict(case)
            for trace in traces.values():
                their_feeds = _feeds_of(trace.source.graph, theirs, head_size)
                their_outputs, our_outputs = trace.add(their_feeds, _feeds_of(trace.quantized.graph, ours, head_size))
                theirs |= their_outputs
                ours |= our_outputs
        return _required([{"graph": name, **row} for name, trace in traces.items() for row in trace.rows()])


def _required(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if not rows:
        message = "No layer of the float model could be found again in the quantized one. Is it the source?"
        raise OlivepressError(message)
    return rows


@contextlib.contextmanager
def _float_twin(
    family: Family, manifest: Manifest, configs: list[Path], source: Source, checkpoint: Path
) -> Iterator[Path]:
    plan = read_plan(configs, device_named(manifest.device), str(checkpoint))
    apply_flags(plan, None, None, manifest.quantization.get("effort"))
    for config in plan.configs:
        for name, step in list(config.steps.items()):
            if our_pass := plan.pass_of(step):
                if our_pass.lossy:
                    del config.steps[name]
                for option in our_pass.lossy_options:
                    step.pop(option, None)
    with scratch_folder() as twin:
        with runner.run_plan(plan, family.task, checkpoint, cache_key(source)) as outcome:
            family.gather(outcome.folders, checkpoint, twin)
        if note := manifest.quantization.get(balance.NOTE):
            for name in plain.graph_names(twin):
                model = io.load(twin / name)
                balance.apply_to_graph(model.graph, note)
                io.save_as_it_is(model, twin / name)
        yield twin


def _feeds_of(graph: ir.Graph, known: Feeds, head_size: int) -> Feeds:
    """`known` has the first values, and the outputs of the earlier graphs."""
    given = {name.replace("present", "past"): array for name, array in known.items()}
    if DECODER_IDS in given and any(value.name == "encoder_attention_mask" for value in graph.inputs):
        given |= {"input_ids": given[DECODER_IDS], "encoder_attention_mask": np.ones_like(given["input_ids"])}
    for name in [str(value.name) for value in graph.inputs if value.name in given and len(value.shape or ()) == 2]:
        # GenAI drops the batch from the audio's features on their way to the embedding graph.
        given[name] = given[name].reshape(-1, given[name].shape[-1])
    return prompt_feeds(graph, given, head_size)
