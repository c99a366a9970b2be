"""The exclusion search as a pass."""

from pathlib import Path

from pydantic import Field

from olivepress.basics.errors import CheckFailed
from olivepress.interfaces.passes import Notes, Pass, Step
from olivepress.search.options import SearchOptions


class ExclusionSearch(Pass):
    """Int8 for all nodes but the few that it would harm most. It is dynamic, unless the family has its own kind."""

    cpu_only = lossy = True

    class Options(SearchOptions):
        samples: str | None = Field(None, description="What to search on. By default none is needed.")
        cases: int = Field(24, gt=0, description="How many samples are used.")

    def run(self, step: Step, options: Options) -> Notes:
        from olivepress.graph import io
        from olivepress.search.smooth import search_graph

        if (notes := step.family.search_int8(step.graph, step.output, options)) is not None:
            return notes
        model = io.load(step.graph)
        samples = Path(options.samples) if options.samples else None
        cases = step.family.task.sample_feeds(step.graph, step.checkpoint, options.cases, samples)
        choices, choice, notes = search_graph(
            model, options.scheme(), cases, options.limits(), options.workers, options.scheduler
        )
        if failure := notes.pop("failure"):
            raise CheckFailed(f"The exclusion search failed: {failure}.")
        choices.apply(model, choice)
        io.save(model, step.output / io.GRAPH_FILE)
        return notes
