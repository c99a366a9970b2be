"""Whisper. It is one graph from audio features to logits, until its last pass cuts it in two."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from olivepress.basics.checks import Check
from olivepress.basics.errors import UsageError
from olivepress.bundle import genai_config
from olivepress.tasks.speech import SpeechFamily

if TYPE_CHECKING:
    import torch

    from olivepress.search.inputs import Inputs
    from olivepress.tasks.speech.calibration import SpeechSource
    from olivepress.tasks.speech.proof import Comparison


class Whisper(SpeechFamily):
    recipe = "whisper"
    model_types = genai_types = ("whisper",)
    source_class = "WhisperForConditionalGeneration"
    settings_files = (genai_config.AUDIO_PROCESSOR, genai_config.GENERATION)
    searched_graphs = ("encoder", "decoder")

    def require(self, checkpoint: Path) -> None:
        from olivepress.families.whisper.export import require_whisper

        require_whisper(checkpoint)

    def export(self, checkpoint: Path, folder: Path) -> list[Check]:
        from olivepress.families.whisper.export import export_whisper

        return export_whisper(checkpoint, folder)

    def reserved_bytes(self, graph: Path) -> int:
        """At most: the tables of positions a second time, and each decoder layer's nodes and scales."""
        decoder = genai_config.read(graph.parent)["model"]["decoder"]
        return 25_000 + decoder["num_hidden_layers"] * (8000 + 28 * decoder["hidden_size"])

    def split_for_search(self, folder: Path) -> None:
        from olivepress.families.whisper.export import write_halves
        from olivepress.graph import io

        write_halves(folder / io.GRAPH_FILE, folder, on_cpu=False, save=io.save_in_place)

    def search_inputs(self) -> type[Inputs]:
        from olivepress.families.whisper.search import WhisperInputs

        return WhisperInputs

    def load_source(self, checkpoint: Path, dtype: torch.dtype) -> SpeechSource:
        from olivepress.families.whisper.source import WhisperSource

        return WhisperSource(checkpoint, dtype)

    def comparison(self) -> Comparison:
        from olivepress.families.whisper import source

        return source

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
