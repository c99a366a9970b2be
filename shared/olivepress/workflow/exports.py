"""Each kind of model's float32 export, kept in the cache for the commands that need no Olive."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from olivepress.basics import cache
from olivepress.basics.devices import CPU
from olivepress.basics.errors import OlivepressError
from olivepress.basics.files import key_of, read_json
from olivepress.basics.layouts import readable
from olivepress.basics.source import Source
from olivepress.basics.toolchain import toolchain_key
from olivepress.graph import io
from olivepress.workflow import (
    export,
    export_classifier,
    export_ministral,
    export_qwen3_asr,
    export_seq2seq,
    export_whisper,
)
from olivepress.workflow.plan import exporter_for


@dataclass(frozen=True)
class Exporter:
    require: Callable[[Path], None]
    """Refuses a checkpoint by its settings."""
    write: Callable[[Path, Path], Any]


# By the name of the pass.
EXPORTERS = {
    "ExportDecoder": Exporter(export.require_decoder, export.export_decoder),
    "ExportWhisper": Exporter(export_whisper.require_whisper, export_whisper.export_whisper),
    "ExportQwen3Asr": Exporter(export_qwen3_asr.require_qwen3_asr, export_qwen3_asr.export_qwen3_asr),
    "ExportMinistralDecoder": Exporter(export_ministral.require_ministral, export_ministral.export_text),
    "ExportSeq2Seq": Exporter(export_seq2seq.require_seq2seq, export_seq2seq.export_seq2seq),
    "ExportClassifier": Exporter(export_classifier.require_classifier, export_classifier.export_classifier),
}


def _exporter(source: Source) -> str:
    name = exporter_for(read_json(source.describe() / "config.json"))
    EXPORTERS[name].require(source.describe())
    return name


def exported(source: Source) -> tuple[Path, Path]:
    """The one graph that ends in logits, and the checkpoint."""
    name, checkpoint = _exporter(source), readable(source.fetch())

    def write(folder: Path) -> None:
        EXPORTERS[name].write(checkpoint, folder)
        if name == "ExportWhisper":
            export_whisper.write_halves(folder / io.GRAPH_FILE, folder, on_cpu=False, save=io.save_in_place)
        elif name == "ExportSeq2Seq":
            export_seq2seq.write_halves(folder / io.GRAPH_FILE, folder, CPU, io.save_in_place)

    return cache.made_once("export", key_of(source.revision, toolchain_key()), write) / io.GRAPH_FILE, checkpoint


def exported_halves(source: Source) -> dict[str, Path]:
    """By part. A model that is not an encoder and a decoder has the one part `graph`."""
    if (name := _exporter(source)) in ("ExportWhisper", "ExportSeq2Seq"):
        return {part: exported(source)[0].with_name(f"{part}.onnx") for part in export_seq2seq.GRAPHS}
    if name != "ExportClassifier":
        raise OlivepressError(
            "The search exports T5, BART, Marian, Whisper and image classifiers. Give others as ONNX."
        )
    return {"graph": exported(source)[0]}
