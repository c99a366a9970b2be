"""The passes of T5, BART and Marian."""

from olivepress.families.seq2seq import FAMILY, GRAPHS
from olivepress.interfaces.passes import ExportPass, NoOptions, Pass, Step


class ExportSeq2Seq(ExportPass):
    """Hugging Face checkpoint to one float32 graph that is proven to match PyTorch."""

    family = FAMILY


class SplitSeq2Seq(Pass):
    """Cut the graph into an encoder and a decoder, and note the target device."""

    graphs = GRAPHS
    depends_on_device = True

    def run(self, step: Step, options: NoOptions) -> None:
        from olivepress.families.seq2seq.export import write_halves

        write_halves(step.graph, step.output, step.device)
