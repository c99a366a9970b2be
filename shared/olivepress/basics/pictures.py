"""Open a user's image."""

from pathlib import Path

from PIL import Image, ImageOps

from olivepress.basics.errors import OlivepressError, UsageError, first_line

MAX_PIXELS = 80_000_000


def open_image(path: Path) -> Image.Image:
    """Upright and in RGB."""
    if not path.is_file():
        raise UsageError(f"There is no image {path}.")
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UsageError(f"{path} has {image.width} by {image.height} pixels, and the limit is 80 million.")
            upright = ImageOps.exif_transpose(image)
            # Converting would clip 16-bit grey to white.
            return (
                upright.convert("I").point(lambda level: level / 257) if upright.mode.startswith("I;16") else upright
            ).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise OlivepressError(f"{path} cannot be read as an image: {first_line(error)}") from None
