"""Qwen3-ASR in either checkpoint layout. Each device folder's speech.json says what happens to it."""

from olivepress import Recipe
from olivepress.cli import drive

RECIPE = Recipe(
    summary="Qwen3-ASR speech recognition",
    config="speech.json",
    model_types=("qwen3_asr",),
    max_kl=0.15,
    max_kl_uncalibrated=0.3,
)

if __name__ == "__main__":
    drive(__file__)
