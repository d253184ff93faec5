"""Synthetic images, as float32 of (height, width, 3) from 0 to 1.

Photographs have sharp edges at every scale and a spectrum that falls with frequency; documents have thin
marks on a plain ground. Some kinds are for fitting, and the others show whether the fit holds beyond them.
"""

import math
from collections.abc import Callable

import numpy as np

Painter = Callable[[np.random.Generator, int, int], np.ndarray]
_LEAVES, _SMALLEST_RADIUS = 400, 3.0
_STROKE_POINTS = 40


def _colours(rng: np.random.Generator, count: int) -> np.ndarray:
    """Colours of one scene, which differ more in brightness than in hue."""
    brightness = rng.uniform(0.05, 0.95, (count, 1))
    hues = rng.normal(0, rng.uniform(0.04, 0.25), (count, 3)) + rng.normal(0, 0.06, 3)
    return np.asarray(brightness + hues, np.float32)


def _field(rng: np.random.Generator, height: int, width: int, slope: float) -> np.ndarray:
    """Noise of unit variance whose amplitude falls as frequency to the power ``slope``."""
    squares = (np.fft.fftfreq(height)[:, None] ** 2 + np.fft.rfftfreq(width) ** 2).astype(np.float32)
    squares[0, 0] = np.inf
    white = (rng.random((*squares.shape, 2), np.float32) - 0.5).view(np.complex64)[..., 0]
    field = np.fft.irfft2(white * squares ** (-slope / 2), (height, width))
    return np.asarray(field / (field.std() or 1), np.float32)


def _photographed(rng: np.random.Generator, image: np.ndarray) -> np.ndarray:
    """Adds a lens's blur and a sensor's noise."""
    blur = rng.uniform(0, 0.25)
    for axis in (0, 1):
        image = (1 - 2 * blur) * image + blur * (np.roll(image, 1, axis) + np.roll(image, -1, axis))
    noise = rng.standard_normal((*image.shape[:2], 1), np.float32) * rng.uniform(0, 0.02)
    return np.asarray((image + noise).clip(0, 1), np.float32)


def _sizes(rng: np.random.Generator, count: int, largest: float) -> np.ndarray:
    """Radii from a power law, largest first."""
    least = _SMALLEST_RADIUS / max(largest, _SMALLEST_RADIUS)
    return np.sort(_SMALLEST_RADIUS / rng.uniform(least, 1, count))[::-1]


def leaves(rng: np.random.Generator, height: int, width: int) -> np.ndarray:
    """The "dead leaves" model: flat discs that cover one another."""
    colours = _colours(rng, min(_LEAVES, 2 * max(height, width)))
    image = np.tile(colours[-1], (height, width, 1))
    ys, xs = np.arange(height)[:, None], np.arange(width)
    for radius, colour in zip(_sizes(rng, len(colours), max(height, width) / 2), colours, strict=True):
        y, x = rng.uniform(0, height), rng.uniform(0, width)
        rows, columns = (slice(max(0, int(at - radius)), int(at + radius) + 2) for at in (y, x))
        image[rows, columns][(ys[rows] - y) ** 2 + (xs[columns] - x) ** 2 < radius**2] = colour
    return _photographed(rng, image)


def _surface(rng: np.random.Generator, height: int, width: int) -> np.ndarray:
    """A texture: shading, grain or wavy stripes."""
    texture = _field(rng, height, width, rng.uniform(0.3, 1.8))
    if rng.random() < 0.3:
        angle, frequency = rng.uniform(0, np.pi), 2 ** rng.uniform(-3, 0.5)
        along = np.arange(height)[:, None] * np.sin(angle) + np.arange(width) * np.cos(angle)
        texture = np.sin(frequency * along + 3 * _field(rng, height, width, 2.5))
    return np.asarray(texture[..., None] * 2 ** rng.uniform(-5.5, -2), np.float32)


def blobs(rng: np.random.Generator, height: int, width: int) -> np.ndarray:
    """Textured regions with irregular outlines."""
    colours = _colours(rng, int(rng.integers(3, 9)))
    image = colours[0] + _surface(rng, height, width)
    for colour in colours[1:]:
        inside = _field(rng, height, width, rng.uniform(1.4, 2.6)) > rng.uniform(0.3, 1.5)
        image[inside] = colour + _surface(rng, height, width)[inside]
    return _photographed(rng, image)


def polygons(rng: np.random.Generator, height: int, width: int) -> np.ndarray:
    """Textured boards and bars at all angles, as in a built scene."""
    colours, surfaces = (
        _colours(rng, int(rng.integers(12, 60))),
        [_surface(rng, height, width) for _ in range(4)],
    )
    shown = np.zeros((height, width), np.intp)
    ys, xs = np.arange(height, dtype=np.float32)[:, None], np.arange(width, dtype=np.float32)
    for index in range(1, len(colours)):
        y, x, angle = ys - rng.uniform(0, height), xs - rng.uniform(0, width), rng.uniform(0, np.pi)
        length = max(height, width) * 0.6 / math.sqrt(index)
        along, across = x * math.cos(angle) + y * math.sin(angle), y * math.cos(angle) - x * math.sin(angle)
        shown[(np.abs(along) < length) & (np.abs(across) < length * 2 ** rng.uniform(-5, 0))] = index
    return _photographed(rng, colours[shown] + np.choose(shown[..., None] % len(surfaces), surfaces))


def _glyph(rng: np.random.Generator, height: int, width: int, weight: float) -> np.ndarray:
    """How much ink each pixel has, for a few bars and arcs in a box."""
    t, points = np.linspace(0, 1, _STROKE_POINTS), []
    for _ in range(rng.integers(1, 4)):
        if rng.random() < 0.6:
            start, end = rng.integers(0, 3, (2, 2, 1)) / 2
            points.append(start + (end - start) * t)
        else:
            angles = rng.integers(4) * np.pi / 2 + t * rng.uniform(np.pi, 2 * np.pi)
            points.append(0.5 + 0.5 * np.stack([np.sin(angles), np.cos(angles)]))
    ys, xs = (0.15 + 0.7 * np.concatenate(points, axis=1)) * [[height], [width]]
    squares = (np.arange(height)[:, None, None] - ys) ** 2 + (np.arange(width)[:, None] - xs) ** 2
    return np.asarray((weight * height + 0.5 - np.sqrt(squares.min(axis=2))).clip(0, 1), np.float32)


def writing(rng: np.random.Generator, height: int, width: int) -> np.ndarray:
    """Lines of letter-like marks on paper. A wide strip holds one line."""
    is_strip = width >= 2 * height or height <= 48
    tall = max(1, int(height * rng.uniform(0.6, 0.9) if is_strip else rng.uniform(12, 40)))
    wide, weight = max(1, min(width, int(tall * rng.uniform(0.55, 0.9)))), rng.uniform(0.035, 0.07)
    alphabet = [_glyph(rng, tall, wide, weight) for _ in range(16)]
    ink = np.zeros((height, width, 1), np.float32)
    for top in range((height - tall) // 2 if is_strip else 0, height - tall + 1, tall * 3 // 2 + 1):
        for left in range(0, width - wide + 1, wide):
            if rng.random() < 0.85:
                ink[top : top + tall, left : left + wide, 0] = alphabet[rng.integers(len(alphabet))]
    paper, pen = rng.uniform(0.75, 1) + rng.normal(0, 0.03, 3), rng.uniform(0, 0.3, 3)
    paper, pen = (pen, paper) if rng.random() < 0.2 else (paper, pen)
    return _photographed(rng, paper + ink * (pen - paper))


def collage(rng: np.random.Generator, height: int, width: int) -> np.ndarray:
    """Textured regions that are partly covered by discs."""
    inside = _field(rng, height, width, 2.2)[..., None] > 0.5
    return np.where(inside, leaves(rng, height, width), blobs(rng, height, width))
