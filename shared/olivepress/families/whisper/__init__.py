"""Whisper. It is one graph from audio features to logits, until its last pass cuts it in two."""

from pathlib import Path
from typing import Any

from olivepress.basics.errors import UsageError
from olivepress.bundle import genai_config
from olivepress.interfaces.task import lazy
from olivepress.tasks.speech import SpeechFamily


class Whisper(SpeechFamily):
    recipe = "whisper"
    model_types = genai_types = ("whisper",)
    source_class = "WhisperForConditionalGeneration"
    settings_files = (genai_config.AUDIO_PROCESSOR, genai_config.GENERATION)
    searched_graphs = ("encoder", "decoder")

    require = lazy("export:require_whisper")
    export = lazy("export:export_whisper")
    search_inputs = lazy("search:WhisperInputs")
    load_source = lazy("source:WhisperSource")
    comparison = lazy("source:")

    def reserved_bytes(self, graph: Path) -> int:
        """At most: the tables of positions a second time, and each decoder layer's nodes and scales."""
        decoder = genai_config.read(graph.parent)["model"]["decoder"]
        return 25_000 + decoder["num_hidden_layers"] * (8000 + 28 * decoder["hidden_size"])

    def split_for_search(self, folder: Path) -> None:
        from olivepress.families.whisper.export import write_halves
        from olivepress.graph import io

        write_halves(folder / io.GRAPH_FILE, folder, on_cpu=False, save=io.save_in_place)

    def open(self, bundle: Path, provider: str | None, threads: int | None = None, **options: Any) -> Any:
        from olivepress.families.whisper.model import WhisperModel
        from olivepress.runtime.providers import load_best

        if options.get("context") is not None:
            raise UsageError("--context would have no effect: Whisper takes none.")
        return WhisperModel(bundle, load_best(bundle, provider, threads))

    def is_exact(self, bundle: Path) -> bool:
        from olivepress.bundle.contents import tensors_by_size
        from olivepress.families.whisper.thin import OFFSETS

        return super().is_exact(bundle) and not any(OFFSETS in str(tensor.name) for tensor in tensors_by_size(bundle))


FAMILY = Whisper()
