"""The exclusion search as a pass, and the passes that only text-to-text models need."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import Field

from olivepress.basics.errors import CheckFailed, UsageError
from olivepress.bundle import plain
from olivepress.graph import io
from olivepress.methods.graph_inputs import sample_feeds
from olivepress.methods.image.static import StaticOptions
from olivepress.methods.search.options import SearchOptions
from olivepress.methods.search.smooth import search_graph
from olivepress.workflow.base_passes import Files, FolderPass, NoOptions, Notes, graph_of
from olivepress.workflow.export_seq2seq import GRAPHS, export_seq2seq, write_halves
from olivepress.workflow.image_passes import write_static


class ExclusionSearch(FolderPass):
    """Dynamic int8 for all nodes but the few that it would harm most. For an image classifier, static int8."""

    class Options(SearchOptions):
        samples: str | None = Field(None, description="What to search on. By default none is needed.")
        cases: int = Field(24, gt=0, description="How many samples are used.")

    def write(self, model: Any, checkpoint: Path, folder: Path, options: Options) -> Notes:
        files, scheme = Files(graph_of(model), checkpoint, folder), options.scheme()
        if plain.is_plain(files.graph.parent) and plain.task_of(files.graph.parent) == "image":
            return write_static(files.graph, folder, _as_static(options))
        loaded, samples = io.load(files.graph), Path(options.samples) if options.samples else None
        cases = sample_feeds(files.graph, checkpoint, options.cases, samples)
        choices, choice, notes = search_graph(
            loaded, scheme, cases, options.limits(), options.workers, options.scheduler
        )
        if failure := notes.pop("failure"):
            raise CheckFailed(f"The exclusion search failed: {failure}.")
        choices.apply(loaded, choice)
        io.save(loaded, folder / io.GRAPH_FILE)
        return notes


def _as_static(options: ExclusionSearch.Options) -> StaticOptions:
    if options.quant_type != "quint8":
        raise UsageError("quant_type has no effect on an image classifier, whose weights are always signed.")
    shared = options.model_dump(include=set(StaticOptions.model_fields))
    shared["enough_kl"] = options.enough_kl or 0
    return StaticOptions(**shared, weights="per_channel" if options.per_channel else "per_tensor")


class ExportSeq2Seq(FolderPass):
    """T5, BART or Marian to one float32 graph that is proven to match PyTorch."""

    def write(self, model: Any, checkpoint: Path, folder: Path, options: NoOptions) -> Notes:
        return {"checks": list(map(asdict, export_seq2seq(checkpoint, folder)))}


class SplitSeq2Seq(FolderPass):
    """Cut the graph into an encoder and a decoder, and note the target device."""

    graphs, depends_on_device = GRAPHS, True

    def write(self, model: Any, checkpoint: Path, folder: Path, options: NoOptions) -> None:
        write_halves(graph_of(model), folder, self.device)
