"""Any decoder-only language model. Each device folder's text.json says what happens to it."""

from olivepress import Recipe
from olivepress.cli import drive

RECIPE = Recipe(summary="any decoder-only language model", max_kl=0.25)

if __name__ == "__main__":
    drive(__file__)
