"""An image in, its class out."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from olivepress.basics.errors import UsageError
from olivepress.basics.samples import Example, read_examples
from olivepress.interfaces.family import Family
from olivepress.interfaces.task import Figures, Task, lazy, positive

if TYPE_CHECKING:
    import onnx_ir as ir

    from olivepress.graph.feeds import Feeds
    from olivepress.tasks.image.model import Scorer

IMAGE_FLAG = {"nargs": "+", "action": "extend", "metavar": "FILE", "help": "classify these, or show them with a prompt"}


class Image(Task):
    purpose = "classifies images. Give it --image FILE"
    other_names = ("image-classification",)
    api = ("classify",)
    run_flags: ClassVar = {
        "image": IMAGE_FLAG,
        "top": {"type": positive(int), "metavar": "N", "help": "classes to show; default: 5"},
    }
    rate_names = ("images_per_second",)
    max_kl = 0.2
    pipeline_tag = "image-classification"
    checked_on = "drawn pictures"
    reply_labels = ("picture", "class")
    exercised_by = "classifies a picture"
    figure_titles: ClassVar = {"top1_agreement": "Same top class", "images_per_second": "Images a second"}

    proof = lazy("proof:ImageProof")

    def read_samples(self, path: Path) -> Sequence[Any]:
        return read_examples(path)

    def sample_feeds(self, graph: Path, checkpoint: Path, count: int, samples: Path | None) -> list[Feeds]:
        from olivepress.tasks.image.samples import image_feeds

        return image_feeds(graph, count, samples)

    def trace_inputs(self, bundle: Path, checkpoint: Path, count: int, samples: Path | None) -> Sequence[Feeds]:
        return self.sample_feeds(bundle / "model.onnx", checkpoint, count, samples)

    def example_feeds(self, example: Example, graph: ir.Graph, checkpoint: Path | None) -> dict[str, Any] | None:
        if example.image is None:
            return None
        from olivepress.tasks.image.model import Preprocessing

        pixels = next(value for value in graph.inputs if not value.is_initializer())
        return {str(pixels.name): Preprocessing.of(checkpoint, pixels.shape).read(example.image)[None]}

    def run(self, bundle: Path, as_json: bool, **options: Any) -> None:
        from olivepress.tasks.image.api import classify

        if "image" not in options:
            raise UsageError(f"{bundle} {self.purpose}.")
        for result in classify(bundle, *options.pop("image"), **options):
            lines = [result["image"], *("{probability:8.1%}  {label}".format(**row) for row in result["classes"])]
            print(json.dumps(result) if as_json else "\n".join(lines), flush=True)

    def rates(self, model: Any) -> Sequence[float]:
        return [model.rate()]

    def summary(self, figures: Figures) -> dict[str, str]:
        from olivepress.checks.accuracy import in_words

        lines = {"fidelity": "KL {kl}, top-1 agreement {top1_agreement:.1%}".format(**figures)}
        if "accuracy" in figures:
            lines["answers"] = in_words(figures)
        rate = figures["images_per_second"]
        source_rate = figures["source_images_per_second"]
        slower = ", which is slower" if rate < source_rate else ""
        return lines | {"speed": f"{rate:.0f} images/s{slower}; the source has {source_rate:.0f}"}

    def headlines(self, figures: Figures) -> list[tuple[str, str]]:
        speed = f"images a second; source {figures['source_images_per_second']:.0f}"
        return [(f"{figures['top1_agreement']:.0%}", "same top class"), (f"{figures['images_per_second']:.0f}", speed)]

    def in_practice(self, figures: Figures) -> str:
        return "Its top class is the source's for {top1_agreement:.0%} of the drawn pictures.".format(**figures)

    def measured_over(self, figures: Figures) -> str:
        return f"{figures['images']} built-in pictures"


TASK = Image()


class ImageFamily(Family):
    task = TASK

    def load_source(self, checkpoint: Path) -> Scorer:
        raise NotImplementedError

    def source_settings(self, checkpoint: Path) -> dict[str, Any]:
        """What the checkpoint states of `preprocessing` and `labels`, as inference.json holds them."""
        return {}

    def open(self, bundle: Path, provider: str | None, threads: int | None = None, **options: Any) -> Any:
        from olivepress.runtime.sessions import device_for
        from olivepress.tasks.image.model import Classifier

        return Classifier(bundle, device_for(bundle, provider), threads)
