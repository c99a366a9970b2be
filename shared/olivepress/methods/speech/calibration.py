"""The clips to calibrate on, each with what the source model writes for it."""

from collections.abc import Sequence
from pathlib import Path

import torch

from olivepress.basics import clips as clip_files
from olivepress.basics.clips import read_clips
from olivepress.basics.errors import OlivepressError
from olivepress.basics.files import read_json
from olivepress.basics.progress import track
from olivepress.methods.quantize.program import Tensors, best_device, fast_dtype
from olivepress.methods.speech import CALIBRATION
from olivepress.methods.speech.qwen import QwenSource
from olivepress.methods.speech.source import SourceModel
from olivepress.methods.speech.windows import in_turns
from olivepress.runtime.decoding import Attempt, decode


def load_source(checkpoint: Path, dtype: torch.dtype = torch.float32) -> SourceModel | QwenSource:
    is_qwen = read_json(checkpoint / "config.json").get("model_type") == "qwen3_asr"
    return (QwenSource if is_qwen else SourceModel)(checkpoint, dtype)


class SpeechCalibration:
    """The model's own transcripts are used, not the samples' texts: they have its spelling and its timestamps."""

    def __init__(self, checkpoint: Path, samples: Path | None) -> None:
        self.checkpoint, self.clips = checkpoint, read_clips(samples) if samples else []
        self.description = "samples" if samples else "built-in speech"
        self.identity = clip_files.digest(self.clips)

    def windows(self, count: int, seed: int) -> list[Tensors]:
        """The user's audio comes first, and the built-in speech makes up the count."""
        source = load_source(self.checkpoint, fast_dtype(best_device()))
        own = in_turns(self.clips, seed, count)
        if self.clips and not own:
            raise OlivepressError("The samples hold only silence.")
        pool, attempts = own + in_turns(read_clips(CALIBRATION), seed, count - len(own)), []
        for at in range(count):
            # A clip that comes round again is written in another way.
            (clip, window), way = pool[at % len(pool)], at % len(pool) + at // len(pool)
            is_known = clip in self.clips or (
                source.tokens.is_multilingual and clip.language in source.tokens.languages
            )
            attempts.append(
                source.attempt(window, source.tokens.language_code(clip.language if is_known else None), way)
            )
        return written_windows(source, attempts)


def written_windows(source: SourceModel | QwenSource, attempts: Sequence[Attempt]) -> list[Tensors]:
    for at in track(range(0, len(attempts), source.batch_size), "Transcribing with the source model"):
        decode(source, attempts[at : at + source.batch_size])
    return list(map(source.window, attempts))
