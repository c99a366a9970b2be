"""Image classifiers from transformers, timm, PyTorch or ONNX. Each device folder's image.json says what happens."""

from olivepress import Recipe
from olivepress.cli import drive

RECIPE = Recipe(summary="Image classifiers, such as ResNet", config="image.json", max_kl=0.2)

if __name__ == "__main__":
    drive(__file__)
