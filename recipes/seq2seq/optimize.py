"""T5, Flan-T5, BART and Marian. Each device folder's text.json says what happens to the model."""

from olivepress import Recipe
from olivepress.cli import drive

RECIPE = Recipe(
    summary="Text-to-text models: T5, Flan-T5, BART and Marian",
    model_types=("t5", "mt5", "bart", "marian"),
    max_kl=0.1,
)

if __name__ == "__main__":
    drive(__file__)
