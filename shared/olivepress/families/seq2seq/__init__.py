"""T5, BART and Marian, as plain ONNX."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from olivepress.basics.devices import CPU
from olivepress.bundle import genai_config
from olivepress.interfaces.family import Family
from olivepress.interfaces.task import lazy
from olivepress.tasks.seq2seq import TASK

T5_TYPES = ("t5", "mt5")
GRAPHS = ("encoder", "decoder")


class Seq2Seq(Family):
    task = TASK
    recipe = "seq2seq"
    model_types = (*T5_TYPES, "bart", "marian")
    ownerless_ids = ("t5-small", "t5-base", "t5-large", "t5-3b", "t5-11b")
    source_class = "AutoModelForSeq2SeqLM"
    # The last four are Marian's tokenizer.
    settings_files = (genai_config.GENERATION, "source.spm", "target.spm", "vocab.json", "target_vocab.json")
    searched_graphs = GRAPHS

    require = lazy("export:require_seq2seq")
    export = lazy("export:export_seq2seq")

    def takes(self, config: Mapping[str, Any]) -> bool:
        return bool(config.get("is_encoder_decoder"))

    def split_for_search(self, folder: Path) -> None:
        from olivepress.families.seq2seq.export import write_halves
        from olivepress.graph import io

        write_halves(folder / io.GRAPH_FILE, folder, CPU, io.save_in_place)

    def open(self, bundle: Path, provider: str | None, threads: int | None = None, **options: Any) -> Any:
        from olivepress.runtime.sessions import device_for
        from olivepress.tasks.seq2seq.model import Seq2SeqBundle

        return Seq2SeqBundle(bundle, device_for(bundle, provider), threads)


FAMILY = Seq2Seq()
