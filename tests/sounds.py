"""Audio files for tests."""

from fractions import Fraction

import av
import numpy as np
from scipy.signal import resample_poly

from olivepress.tasks.speech import audio
from olivepress.tasks.speech.samples import HELD_OUT, read_clips

CLIPS = read_clips(HELD_OUT)
CODECS = {".wav": "pcm_s16le", ".flac": "flac", ".mp3": "mp3", ".ogg": "libopus", ".m4a": "aac"}


def samples_of(path):
    return np.concatenate([window.samples for window in audio.windows(path)])


def write_audio(path, samples, rate=audio.RATE, layout="mono"):
    """`samples` are at 16 kHz. With several channels, they go into the last one only."""
    resampled = resample_poly(samples, *Fraction(rate, audio.RATE).as_integer_ratio())
    channels = np.zeros((len(resampled), av.AudioLayout(layout).nb_channels), np.float32)
    channels[:, -1] = resampled
    with av.open(str(path), "w") as container:
        stream = container.add_stream(CODECS[path.suffix.lower()], rate=rate, layout=layout)
        for start in range(0, len(channels), 4096):
            frame = av.AudioFrame.from_ndarray(channels[start : start + 4096].reshape(1, -1), "flt", layout)
            frame.sample_rate, frame.pts = rate, start
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path
