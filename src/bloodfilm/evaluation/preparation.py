"""Preparing a labelled image for inference: its scale, any degradation, and its cell's location."""

import zlib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import cv2
import numpy as np

from bloodfilm.detection.scale import estimate_scale
from bloodfilm.domain import geometry
from bloodfilm.domain.arrays import UInt8Array
from bloodfilm.domain.cells import Cell
from bloodfilm.domain.errors import BloodfilmError, UnreadableImageError
from bloodfilm.evaluation import training_images
from bloodfilm.evaluation.labels.examples import Example
from bloodfilm.inference.model import Model
from bloodfilm.interchange.annotations.masks import paint_outline
from bloodfilm.io.images import photo
from bloodfilm.io.images.slide import Photo, check_scale, resize
from bloodfilm.services.observation import single_cell
from bloodfilm.white_cells.classification import classify_without_context
from bloodfilm.white_cells.observation import ModelOutput

_RANGES = {"blur": (0, 50), "resolution": (0.05, 1), "noise": (0, 128), "jpeg": (1, 100)}


@dataclass(frozen=True)
class Degradation:
    """Applied to the whole image, in this order."""

    blur: float = 0  # the Gaussian's sigma, in pixels
    resolution: float = 1
    noise: float = 0  # standard deviation, in levels of 255
    jpeg: int | None = None

    def __post_init__(self) -> None:
        for name, (minimum, maximum) in _RANGES.items():
            if (value := getattr(self, name)) is not None and not minimum <= value <= maximum:
                raise BloodfilmError(f"{name} must be from {minimum} to {maximum}, not {value}")

    def apply(self, pixels: UInt8Array, seed: int) -> UInt8Array:
        if self.blur:
            pixels = cv2.GaussianBlur(pixels, (0, 0), self.blur)
        if self.resolution != 1:
            pixels = resize(pixels, *(max(16, round(side * self.resolution)) for side in pixels.shape[1::-1]))
        if self.noise:
            noise = np.random.default_rng(seed).standard_normal(pixels.shape, np.float32)
            pixels = np.clip(pixels + self.noise * noise + 0.5, 0, 255).astype(np.uint8)
        return photo.from_jpeg(photo.to_jpeg(pixels, self.jpeg)) if self.jpeg else pixels


@dataclass(frozen=True)
class PredictionOptions:
    um_per_px: float | None = None
    thorough: bool = False  # test-time augmentation with four views
    degradation: Degradation = field(default_factory=Degradation)
    # An optional cache of cell locations, for several models that share one detector.
    centres: dict[tuple, single_cell.CentralCell] | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        check_scale(self.um_per_px)


@dataclass(frozen=True)
class LocatedCell:
    """An image as the model receives it, and its cell's location."""

    image: Photo
    centre: single_cell.CentralCell
    digests: tuple[int, ...] = ()  # of the image, and of the file that a stored crop was cut from


@dataclass(frozen=True)
class ClassifiedCell:
    """A model's output for one cell."""

    cell: Cell
    output: ModelOutput
    pixels: UInt8Array  # the crop that the model saw
    outline: bytes | None

    def to_image_mask(self, image: Photo) -> np.ndarray:
        """The model's outlines as a mask of the whole image."""
        mask = np.zeros((image.height, image.width), np.uint8)
        if self.outline:
            paint_outline(mask, geometry.unpack_outline(self.outline))
        return mask


def _load_image(example: Example) -> Photo:
    if example.stored:
        pixels = photo.from_jpeg(example.stored.jpeg)
        return Photo(pixels, example.stored_um / len(pixels))
    return photo.read_photo(Path(example.path or ""))


def _degrade_image(image: Photo, example: Example, degradation: Degradation) -> Photo:
    if degradation == Degradation():
        return image
    pixels = degradation.apply(image.pixels, zlib.crc32(example.name.encode()))
    return Photo(pixels, example.stored_um / len(pixels) if example.stored else None)


def _hash_example(example: Example, original: Photo) -> tuple[int, ...]:
    digests = [training_images.compute_image_hash(original.pixels)]
    if example.stored and example.path:
        with suppress(UnreadableImageError):  # an analysis outlives its files
            digests += training_images.hash_files([example.path])
    return tuple(digests)


def _locate_centre(example: Example, image: Photo, model: Model, options: PredictionOptions) -> single_cell.CentralCell:
    if example.stored and image.um_per_px:  # centred on its cell already
        box = (image.width * 0.02, image.height * 0.02, image.width * 0.98, image.height * 0.98)
        return single_cell.CentralCell(box, image.um_per_px, True, True)
    cache = {} if options.centres is None else options.centres
    key = (example.path, options.um_per_px, options.degradation)
    if key not in cache:
        given = options.um_per_px and options.um_per_px / options.degradation.resolution
        centre = single_cell.locate_central_cell(image, model, estimate_scale(image, model.detector, given))
        cache[key] = replace(centre, view=None)
    return cache[key]


def locate_example(example: Example, model: Model, options: PredictionOptions) -> LocatedCell:
    original = _load_image(example)
    image = _degrade_image(original, example, options.degradation)
    return LocatedCell(image, _locate_centre(example, image, model, options), _hash_example(example, original))


def classify_located_cell(located: LocatedCell, model: Model, thorough: bool = False) -> ClassifiedCell:
    described = single_cell.classify_central_cell(located.image, model, located.centre, thorough)
    cell = next(classify_without_context(model.card, [described.detection]).records())
    return ClassifiedCell(cell, described.output, described.pixels, described.detection.crop.outline)
