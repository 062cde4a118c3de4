"""Random captions, panels and scale bars, drawn onto an image as camera software would."""

import string
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import cv2
import matplotlib
import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont

from bloodfilm.domain.arrays import FloatArray, UInt8Array

MIN_CONTRAST = 18  # grey levels between the ink and the film, in the channel that differs most
_PURE_COLORS = ((0, 0, 0), (255, 255, 255), (255, 0, 0), (0, 0, 255), (255, 255, 0), (0, 255, 0), (255, 128, 0))
_ALPHABETS = (string.ascii_lowercase + "aeeiionrst", "абвгдежзиклмнопрстуфхя", "αβγδεζηθικλμνοπρστφω")
_FONT_PATTERNS = ("DejaVuSans[.-]*", "DejaVuSansMono*", "DejaVuSerif[.-]*", "STIXGeneral*", "cm[brst]*10.ttf")


@dataclass(frozen=True)
class Overlay:
    text: str  # empty for a scale bar or ideographs
    ink: UInt8Array  # (height, width) coverage of the image by the strokes
    region: UInt8Array  # its coverage by the rotated rectangle that encloses the overlay
    transform: FloatArray  # (2, 3), from that rectangle, upright, to the image
    size: tuple[int, int]  # the rectangle's width and height


def list_training_fonts() -> list[Path]:
    """Return the text fonts that Matplotlib installs."""
    directory = Path(matplotlib.get_data_path(), "fonts", "ttf")
    return sorted(path for pattern in _FONT_PATTERNS for path in directory.glob(pattern) if "cmsy" not in path.name)


@cache
def _load_font(path: Path, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)


def _sample_word(rng: Generator, alphabet: str) -> str:
    if rng.random() < 0.35:
        return "".join(rng.choice(list(string.digits * 2 + "-/:."), rng.integers(3, 11)))
    word = "".join(rng.choice(list(alphabet), rng.integers(3, 10)))
    return (word, word.title(), word.title() + ",", word.upper())[rng.integers(4)]


def _render_ideographs(rng: Generator, size: int, count: int) -> UInt8Array:
    """Return squares of random strokes. They stand in for Chinese characters, which none of the fonts has."""
    ink = np.zeros((size, count * size), np.uint8)
    for index in np.repeat(np.arange(count), rng.integers(5, 12, count)):
        ends = rng.uniform(0.05, 0.88, (2, 2))
        if (axis := rng.choice(3, p=(0.35, 0.45, 0.2))) < 2:
            ends[1, axis] = ends[0, axis]
        cv2.line(ink, *((ends + np.array([index, 0])) * size).astype(int).tolist(), 255, size // 22 + 1, cv2.LINE_AA)
    return ink


def _render_text(rng: Generator, font_path: Path, size: int, word_count: int) -> tuple[str, UInt8Array]:
    """Return one random line of text and its ink coverage, cropped to its glyphs."""
    alphabet = _ALPHABETS[rng.choice(3, p=(0.88, 0.08, 0.04)) if font_path.name.startswith("DejaVu") else 0]
    text = " ".join(_sample_word(rng, alphabet) for _ in range(word_count))
    shape = (3 * size, (len(text) + 2) * size)
    if (style := rng.random()) < 0.07 and size >= 12:
        text, ink = "", _render_ideographs(rng, size, len(text) // 3 + 2)
    elif style < 0.2:
        weight = int(rng.choice((300, 400, 700)))
        origin = (size // 2, 2 * size)
        ink = cv2.putText(np.zeros(shape, np.uint8), text, origin, 255, cv2.FontFace("sans"), size, weight)[1]
    else:
        image = Image.new("L", shape[::-1])
        draw = ImageDraw.Draw(image)
        draw.fontmode = "1" if size > 9 and rng.random() < 0.15 else "L"
        draw.text((size // 2, size // 2), text, 255, _load_font(font_path, size))
        ink = np.asarray(image)
    x, y, width, height = cv2.boundingRect(ink)
    return text, ink[y : y + height, x : x + width]


def _render_bar(rng: Generator, size: int) -> UInt8Array:
    thickness = max(1, round(size * rng.uniform(0.08, 0.45)))
    ink = np.zeros((thickness * (3 if rng.random() < 0.3 else 1), round(size * rng.uniform(4, 9))), np.uint8)
    ink[:, :thickness] = ink[:, -thickness:] = ink[(len(ink) - thickness) // 2 :][:thickness] = 255
    return ink


def _distort(ink: UInt8Array, rng: Generator) -> UInt8Array:
    """Bend the strokes and the baseline, as in handwriting."""
    height, width = ink.shape
    offsets = rng.normal(0, 0.05 * height, (3, max(2, 3 * width // height), 2)).astype(np.float32)
    grid = np.indices(ink.shape, np.float32)[::-1].transpose(1, 2, 0)
    return cv2.remap(ink, grid + cv2.resize(offsets, (width, height), interpolation=cv2.INTER_CUBIC), None, 1)


def _sample_ink(rng: Generator, background: FloatArray) -> tuple[FloatArray, float]:
    """Return a colour and an opacity that can be seen on the RGB `background`."""
    while True:
        options = (_PURE_COLORS[rng.integers(len(_PURE_COLORS))], rng.uniform(0, 255, 3), [rng.uniform(0, 255)] * 3)
        color = np.array((*options, (255, 255, 255))[rng.choice(4, p=(0.42, 0.17, 0.26, 0.15))], np.float32)
        opacity = 1.0 if rng.random() < 0.7 else rng.uniform(0.25, 0.9)
        if opacity * np.abs(color - background).max() >= MIN_CONTRAST:
            return color, opacity


def _sample_layers(
    rng: Generator, ink: UInt8Array, margin: int, background: FloatArray
) -> list[tuple[UInt8Array, FloatArray, float]]:
    """Return the coverage, colour and opacity of each layer: a panel, an outline or a shadow, and then the ink."""
    style = rng.choice(("plain", "panel", "outline", "shadow"), p=(0.7, 0.14, 0.09, 0.07))
    if style == "plain":
        return [(ink, *_sample_ink(rng, background))]
    color, opacity = _sample_ink(rng, background)
    if style == "panel":
        backing = np.full_like(ink, 255)
    elif style == "outline":
        backing = cv2.dilate(ink, np.ones((3 + margin // 6 * 2,) * 2, np.uint8))
    else:
        backing = np.roll(ink, 1 + margin // 4, (0, 1))
    return [(backing, color, opacity), (ink, _sample_ink(rng, background + opacity * (color - background))[0], 1.0)]


def draw_overlay(
    image: UInt8Array,
    rng: Generator,
    fonts: Sequence[Path],
    size: int,
    is_bar: bool = False,
    is_whole: bool = False,
    background: FloatArray | None = None,
) -> Overlay:
    """Draw one line of text or one scale bar onto the (height, width, 3) `image`, in place.

    Args:
        fonts: TrueType files, of which one is chosen.
        size: The font size in pixels.
        is_whole: Keep the centre in the middle half of `image`. Otherwise the border may cut off much of the overlay.
        background: The RGB colour on which the ink must be visible; by default the mean under the overlay.
    """
    font = fonts[int(rng.integers(len(fonts)))]
    text, ink = ("", _render_bar(rng, size)) if is_bar else _render_text(rng, font, size, int(rng.integers(1, 4)))
    margin = 2 + round(size * 0.15)
    ink = cv2.copyMakeBorder(ink, *[margin] * 4, cv2.BORDER_CONSTANT)
    if not is_bar and rng.random() < 0.12:
        ink = _distort(ink, rng)
    if size > 13 and rng.random() < 0.25:  # the photo was enlarged afterwards
        ink = cv2.GaussianBlur(ink, (0, 0), rng.uniform(0.02, 0.055) * size)
    angle = (0, 90 * rng.integers(1, 4), 0 if is_bar else rng.uniform(-90, 90))[rng.choice(3, p=(0.64, 0.14, 0.22))]
    shape = image.shape[1::-1]
    centre = (rng.uniform(*((0.25, 0.75) if is_whole else (0.03, 0.97)), 2) * shape).astype(int)
    transform = cv2.getRotationMatrix2D((ink.shape[1] // 2, len(ink) // 2), float(angle), 1)
    transform[:, 2] += centre - (ink.shape[1] // 2, len(ink) // 2)
    region = cv2.warpAffine(np.full_like(ink, 255), transform, shape)
    background = np.array(cv2.mean(image, region)[:3], np.float32) if background is None else background
    layers = [(ink, *_sample_ink(rng, background))] if is_bar else _sample_layers(rng, ink, margin, background)
    x, y, width, height = cv2.boundingRect(region)
    window = np.s_[y : y + height, x : x + width]
    for layer, color, opacity in layers:
        coverage = cv2.warpAffine(layer, transform, shape)
        weights = coverage[window][..., None] * np.float32(opacity / 255)
        image[window] = image[window] + weights * (color - image[window]) + 0.5
    return Overlay(text, coverage, region, transform, (ink.shape[1], len(ink)))
