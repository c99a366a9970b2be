"""Audio in, a transcript out."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from olivepress.basics.errors import UsageError
from olivepress.interfaces.family import Family
from olivepress.interfaces.task import Calibration, Figures, Task, lazy, positive

if TYPE_CHECKING:
    import torch

    from olivepress.tasks.speech.calibration import SpeechSource
    from olivepress.tasks.speech.proof import Comparison

_EXERCISED_SECONDS = 10
_EXERCISED_TOKENS = 8


class Speech(Task):
    purpose = "transcribes speech. Give it --audio FILE"
    other_names = ("automatic-speech-recognition", "speech2seq-lm", "asr")
    api = ("transcribe", "transcripts", "write_transcripts")
    run_flags: ClassVar = {
        "audio": {"nargs": "+", "action": "extend", "metavar": "FILE", "help": "transcribe these"},
        "language": {"metavar": "CODE", "help": "such as en or de; default: detected for each file"},
        "context": {"metavar": "TEXT", "help": "names and terms that the audio may hold, if the model takes them"},
        "translate": {"action": "store_true", "default": None, "help": "into English"},
        "timestamps": {"action": "store_true", "default": None, "help": "time each phrase"},
        "format": {"type": str.lower, "choices": ["text", "json", "srt", "vtt"], "help": "default: text"},
        "output_dir": {"metavar": "DIR", "help": "write one transcript for each file here"},
        "batch_size": {"type": positive(int), "metavar": "N", "help": "windows at once; default: by the model's size"},
    }
    rate_names = ("audio_seconds_per_second",)
    pipeline_tag = "automatic-speech-recognition"
    checked_on = "clips of synthetic speech"
    exercised_by = "transcribes a clip"
    figure_titles: ClassVar = {
        "same_top_token": "Same top token",
        "wer": "Word error rate",
        "source_wer": "The source's word error rate",
        "audio_seconds_per_second": "Seconds of audio a second",
    }
    reply_labels = ("said", "heard")

    read_samples = lazy("samples:read_clips")
    proof = lazy("proof:SpeechProof")

    def calibration(self, graph: Path, checkpoint: Path, samples: Path | None) -> Calibration:
        from olivepress.tasks.speech.calibration import SpeechCalibration

        return SpeechCalibration(checkpoint, samples)

    def trace_inputs(self, bundle: Path, checkpoint: Path, count: int, samples: Path | None) -> Sequence[Any]:
        count = min(count, len(self.read_samples(samples))) if samples else 2
        return self.calibration(bundle, checkpoint, samples).windows(count, seed=0)

    def built_in_text(self) -> str:
        from olivepress.tasks.speech.samples import CALIBRATION

        return " ".join(str(clip.text) for clip in self.read_samples(CALIBRATION))

    def run(self, bundle: Path, as_json: bool, **options: Any) -> None:
        from olivepress.tasks.speech.api import write_transcripts

        if "audio" not in options:
            raise UsageError(f"{bundle} {self.purpose}.")
        if as_json and options.setdefault("format", "json") != "json":
            raise UsageError(f"--json contradicts --format {options['format']}.")
        for text in write_transcripts(bundle, **options):
            print(text, end="", flush=True)

    def rates(self, model: Any) -> Sequence[float]:
        from olivepress.tasks.speech.samples import HELD_OUT
        from olivepress.tasks.speech.transcriber import Transcriber

        paths = [clip.audio for clip in self.read_samples(HELD_OUT)]
        return [Transcriber(model, batch_size=1).timed(paths, ["en"] * len(paths))[1]]

    def exercise(self, model: Any) -> None:
        import numpy as np

        from olivepress.tasks.speech.audio import RATE

        steps = model.steps([np.random.default_rng(0).uniform(-0.1, 0.1, _EXERCISED_SECONDS * RATE).astype(np.float32)])
        next(steps)
        for _ in range(_EXERCISED_TOKENS):
            steps.send([100])

    def summary(self, figures: Figures) -> dict[str, str]:
        return {
            "fidelity": "KL {kl}, same top token {same_top_token:.0%}".format(**figures),
            "words": "WER {wer:.2%}, CER {cer:.2%} (source: {source_wer:.2%}, {source_cer:.2%})".format(**figures),
            "speed": f"{figures['audio_seconds_per_second']:.0f} s of audio a second",
        }

    def headlines(self, figures: Figures) -> list[tuple[str, str]]:
        return [
            (f"{figures['same_top_token']:.0%}", "same top token"),
            (f"{figures['wer']:.1%}", f"WER; source {figures['source_wer']:.1%}"),
            (f"{figures['audio_seconds_per_second']:.0f}", "s of audio a second"),
        ]

    def in_practice(self, figures: Figures) -> str:
        return "It gets {wer:.1%} of the words wrong, and the source {source_wer:.1%}.".format(**figures)

    def measured_over(self, figures: Figures) -> str:
        return f"{figures['tokens_compared']} tokens of built-in synthetic speech"


TASK = Speech()


class SpeechFamily(Family):
    """Its source and its bundles are both a Listener. `open` takes the options `context` and `batch_size`."""

    task = TASK
    comparison: Comparison

    def load_source(self, checkpoint: Path, dtype: torch.dtype) -> SpeechSource:
        raise NotImplementedError
