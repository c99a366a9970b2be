"""Qwen3-ASR's passes."""

from olivepress.families.qwen3_asr import FAMILY, GRAPHS
from olivepress.interfaces.passes import ExportPass, NoOptions, Pass, Step


class ExportQwen3Asr(ExportPass):
    """Hugging Face checkpoint to one float32 graph, from features to logits, that is proven to match PyTorch."""

    family = FAMILY


class SplitQwen3Asr(Pass):
    """Cut the graph into GenAI's speech, embedding and decoder graphs, and set the target device."""

    graphs = GRAPHS
    depends_on_device = True

    def run(self, step: Step, options: NoOptions) -> None:
        from olivepress.families.qwen3_asr.export import write_parts

        write_parts(step.graph, step.checkpoint, step.output, step.device)
