"""Speak the texts of the built-in speech manifests. Needs `pip install piper-tts soundfile soxr scipy huggingface_hub`.

Three voices are made to sound like many: each clip gets its own pitch, pace, room, noise and loudness.
"""

import json
from pathlib import Path

import numpy as np
import soundfile
import soxr
from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig
from scipy import signal

FOLDER = Path(__file__).parents[1] / "shared/olivepress/tasks/speech/clips"
VOICES = (
    "en_US/john/medium/en_US-john-medium",
    "en_GB/cori/high/en_GB-cori-high",
    "en_US/ljspeech/medium/en_US-ljspeech-medium",
)
RATE = 16000


def load_voice(name: str) -> PiperVoice:
    return PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", f"en/{name}.onnx{end}") for end in ("", ".json")))


def speak(voice: PiperVoice, text: str, language: str, rng: np.random.Generator) -> np.ndarray:
    voice.config.espeak_voice = language
    pieces = []
    for sentence in voice.synthesize(text, SynthesisConfig(length_scale=rng.uniform(0.95, 1.15))):
        pieces += [np.zeros(rng.integers(1000, 9000), np.float32), sentence.audio_float_array]
    return soxr.resample(np.concatenate(pieces), voice.config.sample_rate * rng.uniform(0.93, 1.08), RATE)


def record(speech: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    echo = rng.standard_normal(RATE // 4) * np.exp(-np.arange(RATE // 4) / rng.uniform(200, 900))
    echo *= rng.uniform(0, 0.3) / np.linalg.norm(echo)
    echo[0] = 1
    heard = signal.fftconvolve(speech, echo)
    noise = signal.lfilter([1], [1, -rng.uniform(0, 0.98)], rng.standard_normal(len(heard)))
    heard += noise * heard.std() / noise.std() * 10 ** -rng.uniform(1.1, 2.6)
    return heard / np.abs(heard).max() * rng.uniform(0.1, 0.9)


if __name__ == "__main__":
    voices, random = list(map(load_voice, VOICES)), np.random.default_rng(0)
    for manifest in sorted(FOLDER.glob("*.jsonl")):
        for at, row in enumerate(map(json.loads, manifest.read_text(encoding="utf-8").splitlines())):
            clip = record(speak(voices[at % len(voices)], row["text"], row["language"], random), random)
            (FOLDER / row["audio"]).parent.mkdir(exist_ok=True)
            soundfile.write(FOLDER / row["audio"], clip, RATE, format="OGG", subtype="OPUS", compression_level=0.95)
