"""GPT-2 in every size, and distilgpt2. GenAI's builder has no GPT-2, so the configs export it with mobius."""

from olivepress import Recipe
from olivepress.cli import drive

RECIPE = Recipe(summary="GPT-2 in every size, and distilgpt2", model_types=("gpt2",), max_kl=0.15)

if __name__ == "__main__":
    drive(__file__)
