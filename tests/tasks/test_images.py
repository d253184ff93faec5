"""Image files as users have them, and the recipes that prepare them."""

import base64
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from lowbit.bundle.task import ImageRecipe
from lowbit.compiler.frontend.importers.image_recipe import timm_recipe, transformers_recipe
from lowbit.compiler.frontend.importers.repository import Repository
from lowbit.errors import InvalidInputError
from lowbit.tasks.images import pixel_values
from support.repositories import image_file, random_pixels, write_json

PIXELS = random_pixels(0)
GREY = PIXELS[..., 0]


def prepared(file, resize=(8, 8), crop=(8, 8), **more):
    """As (height, width, 3), from 0 to 255."""
    plain = {"resampling": "bilinear", "scale": 1, "mean": (0, 0, 0), "std": (1, 1, 1)}
    return pixel_values(ImageRecipe(resize=resize, crop=crop, **plain | more), file, "Input 0").transpose(
        1, 2, 0
    )


def declaring(width, height):
    """A PNG whose header states this size."""
    file = image_file(PIXELS)
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


def test_every_way_to_store_a_picture_gives_its_pixels(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # stored turned a quarter anticlockwise
    cmyk = Image.frombytes("CMYK", (8, 8), np.dstack([255 - PIXELS, 0 * GREY]).tobytes())
    palette = Image.frombytes("P", (8, 8), bytes(range(64)))
    palette.putpalette(PIXELS.tobytes())
    (tmp_path / "a.bmp").write_bytes(image_file(PIXELS, "BMP"))
    for file in (
        image_file(np.rot90(PIXELS), exif=exif),
        image_file(cmyk, "TIFF"),
        image_file(palette, "GIF"),
        image_file(np.dstack([PIXELS, 0 * GREY + 255]), "WEBP", lossless=True),
        "data:image/png;base64," + base64.encodebytes(image_file(PIXELS)).decode(),
        tmp_path / "a.bmp",
    ):
        np.testing.assert_array_equal(prepared(file), PIXELS)
    for grey in (GREY, GREY.astype(np.uint16) * 257):
        np.testing.assert_array_equal(prepared(image_file(grey)), np.dstack([GREY] * 3))


def test_transparent_pixels_are_white():
    alpha = (GREY > 127).astype(np.uint8) * 255
    expected = np.where(alpha[..., None], PIXELS, 255)
    np.testing.assert_array_equal(prepared(image_file(np.dstack([PIXELS, alpha]))), expected)


def test_the_crop_is_central_and_rounded_as_its_library_does():
    wide = random_pixels(1, 8, 15)
    np.testing.assert_array_equal(prepared(image_file(wide), resize=8), wide[:, 3:11])
    np.testing.assert_array_equal(prepared(image_file(wide), resize=8, crop_rounding="even"), wide[:, 4:12])


def test_a_thin_strip_is_not_enlarged_whole():
    strip = np.zeros((1, 3_000_000, 3), np.uint8)
    strip[:, 1_499_990:1_500_010] = 200
    assert (prepared(image_file(strip), resize=256, crop=(224, 224)) == 200).all()


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (declaring(32_000, 32_000), "more than the limit of 64000000 pixels"),
        (declaring(8_001, 8_000), "more than the limit of 64000000 pixels"),
        (image_file(random_pixels(2, 64, 64), "JPEG")[:-900], "damaged or cut short"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not an image in one of the formats JPEG"),
        (image_file(GREY.astype(np.float32), "TIFF"), "32-bit pixels"),
        ("data:image/png;base64,@@", "not valid base64"),
    ],
    ids=lambda value: "file" if isinstance(value, bytes) else value,
)
def test_a_bad_image_is_refused_by_name(file, message):
    with pytest.raises(InvalidInputError, match=f"^Input 0 .*{message}"):
        prepared(file)


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({"size": 224}, ((224, 224), (224, 224), "bilinear")),
        ({"feature_extractor_type": "ConvNextFeatureExtractor", "size": 224}, (256, (224, 224), "bicubic")),
        (
            {"image_processor_type": "ConvNextImageProcessor", "size": 384},
            ((384, 384), (384, 384), "bicubic"),
        ),
        (
            {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 256}},
            (256, (224, 224), "bicubic"),
        ),
        ({"size": {"height": 32, "width": 64}, "resample": 1}, ((32, 64), (32, 64), "lanczos")),
    ],
)
def test_each_processor_has_its_own_sizes_and_filter(stated, expected, tmp_path):
    write_json(tmp_path / "preprocessor_config.json", stated)
    recipe = transformers_recipe(Repository(tmp_path), "", "vit")
    assert (recipe.resize, recipe.crop, recipe.resampling) == expected


def test_timm_resizes_by_its_crop_pct(tmp_path):
    recipe = timm_recipe(Repository(tmp_path), {"input_size": [3, 224, 224], "crop_pct": 0.95})
    assert (recipe.resize, recipe.crop, recipe.crop_rounding) == (235, (224, 224), "even")
