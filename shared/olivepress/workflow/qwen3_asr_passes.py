"""The passes that only Qwen3-ASR needs."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from olivepress.workflow.base_passes import FolderPass, NoOptions, Notes, graph_of
from olivepress.workflow.export_qwen3_asr import GRAPHS, export_qwen3_asr, write_parts


class ExportQwen3Asr(FolderPass):
    """Hugging Face checkpoint to one float32 graph, from features to logits, that is proven to match PyTorch."""

    def write(self, model: Any, checkpoint: Path, folder: Path, options: NoOptions) -> Notes:
        return {"checks": list(map(asdict, export_qwen3_asr(checkpoint, folder)))}


class SplitQwen3Asr(FolderPass):
    """Cut the graph into GenAI's speech, embedding and decoder graphs, and set the target device."""

    graphs, depends_on_device = GRAPHS, True

    def write(self, model: Any, checkpoint: Path, folder: Path, options: NoOptions) -> None:
        write_parts(graph_of(model), checkpoint, folder, self.device)
