"""Turns an image file into the pixel values that a model was trained on."""

import base64
import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from lowbit.bundle.task import ImageRecipe
from lowbit.errors import InvalidInputError

MAX_PIXELS = 64_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
"""Pillow reads more, but some of those run other programs."""

_MOST_RESIZED_CROPS = 16


def pixel_values(recipe: ImageRecipe, image: bytes | str | Path, name: str) -> np.ndarray:
    """float32 of (3, height, width). ``image`` is a file's bytes, a ``data:`` URL or a path."""
    cropped = _resize_and_crop(_decode(_read(image, name), name), recipe)
    scaled = (np.asarray(cropped) * recipe.scale).astype(np.float32)
    mean, std = np.array(recipe.mean, np.float32), np.array(recipe.std, np.float32)
    return np.ascontiguousarray(((scaled - mean) / std).transpose(2, 0, 1))


def _read(image: bytes | str | Path, name: str) -> bytes:
    if isinstance(image, bytes):
        return image
    if isinstance(image, Path):
        try:
            return image.read_bytes()
        except (OSError, ValueError) as error:
            raise InvalidInputError(
                f"{name} cannot be read ({error}); pass an image's path or bytes."
            ) from error
    head, _, data = image.partition(",")
    try:
        if head.lower().endswith(";base64"):
            return base64.b64decode("".join(data.split()), validate=True)
    except ValueError:
        pass
    raise InvalidInputError(
        f"{name} is not valid base64; write data:image/jpeg;base64,DATA with the file in base64 as DATA."
    )


def _decode(data: bytes, name: str) -> Image.Image:
    """The upright image in RGB. Its size is checked from the header, before any pixel is decoded."""
    too_large = f"{name} has more than the limit of {MAX_PIXELS} pixels; scale it down."
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise InvalidInputError(too_large)
        ImageOps.exif_transpose(image, in_place=True)
        return _to_rgb(image, name)
    except (InvalidInputError, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InvalidInputError(too_large) from None
    except UnidentifiedImageError:
        raise InvalidInputError(
            f"{name} is not an image in one of the formats {', '.join(FORMATS)}."
        ) from None
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise InvalidInputError(f"{name} is damaged or cut short ({error}); send the whole file.") from error


def _to_rgb(image: Image.Image, name: str) -> Image.Image:
    if image.mode in ("I", "F"):
        raise InvalidInputError(
            f"{name} has 32-bit pixels, whose range is unknown; save it with 8 or 16 bits."
        )
    if image.mode.startswith("I;16"):  # Pillow's own conversion would clip nearly everything to white.
        values = np.asarray(image)
        grey = (values >> 8).astype(np.uint8)
        grey[values == image.info.get("transparency", -1)] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:  # The colour under a transparent pixel is arbitrary.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image.load()
    return image if image.mode == "RGB" else image.convert("RGB")


def _resize_and_crop(image: Image.Image, recipe: ImageRecipe) -> Image.Image:
    if isinstance(recipe.resize, int):
        width, height = (int(recipe.resize * side / min(image.size)) for side in image.size)
    else:
        height, width = recipe.resize
    crop_height, crop_width = recipe.crop
    rounded = round if recipe.crop_rounding == "even" else int
    left, top = rounded((width - crop_width) / 2), rounded((height - crop_height) / 2)
    right, bottom = left + crop_width, top + crop_height
    resampling = Image.Resampling[recipe.resampling.upper()]
    if width * height <= _MOST_RESIZED_CROPS * crop_width * crop_height:
        return image.resize((width, height), resampling).crop((left, top, right, bottom))
    # Enlarging the whole of a thin strip could take gigabytes, so only the part that is kept is resized.
    x, y = image.width / width, image.height / height
    return image.resize((crop_width, crop_height), resampling, (left * x, top * y, right * x, bottom * y))
