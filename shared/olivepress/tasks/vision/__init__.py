"""Text and images in, text out."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from olivepress.interfaces.family import Family
from olivepress.interfaces.task import Task, lazy
from olivepress.tasks.image import IMAGE_FLAG
from olivepress.tasks.text import Text

if TYPE_CHECKING:
    from olivepress.graph.feeds import Feeds
    from olivepress.tasks.vision.calibration import Preparer


class Vision(Text):
    api = ()
    run_flags: ClassVar = {**Text.run_flags, "image": IMAGE_FLAG}
    pipeline_tag = "image-text-to-text"
    exercised_by = "writes a reply to text"

    read_samples = lazy("samples:read_questions")
    calibration = lazy("calibration:calibration_for")
    proof = lazy("proof:VisionProof")

    def sample_feeds(self, graph: Path, checkpoint: Path, count: int, samples: Path | None) -> list[Feeds]:
        from olivepress.runtime.ranges import input_names

        if "input_ids" in input_names(graph):
            return super().sample_feeds(graph, checkpoint, count, samples)
        return Task.sample_feeds(self, graph, checkpoint, count, samples)

    def range_feeds(self, graph: Path, checkpoint: Path) -> list[Feeds]:
        from olivepress.runtime.ranges import feeds_of_windows, input_names
        from olivepress.tasks.vision.calibration import MixedCalibration

        if "input_ids" not in input_names(graph):
            return Task.range_feeds(self, graph, checkpoint)
        calibration = self.calibration(graph, checkpoint, None)
        windows = calibration.with_images(1, seed=0) if isinstance(calibration, MixedCalibration) else []
        return super().range_feeds(graph, checkpoint) + feeds_of_windows(graph, windows)

    def trace_inputs(self, bundle: Path, checkpoint: Path, count: int, samples: Path | None) -> Sequence[Any]:
        from olivepress.tasks.vision.calibration import ImageCalibration

        calibration = ImageCalibration(checkpoint, samples)
        return list(calibration.inputs(min(count, len(calibration.questions)) or 2, seed=0))


TASK = Vision()


class VisionFamily(Family):
    """Its `open` gives a TextModel with `images`."""

    task = TASK

    def preparer(self, checkpoint: Path) -> Preparer:
        raise NotImplementedError
