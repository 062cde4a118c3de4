"""Perceptual hashes that identify the images in a model's training data."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import cv2
import numpy as np

from bloodfilm.domain.arrays import BoolArray, UInt8Array
from bloodfilm.inference.card import TRAINING_IMAGES
from bloodfilm.inference.model import Model
from bloodfilm.io.images import photo

MAX_HAMMING_DISTANCE = 2
_THUMBNAIL_PX = 32
_FREQUENCIES = slice(3, 11)  # lower ones only encode a dark centre, which every crop has


def compute_image_hash(pixels: UInt8Array) -> int:
    """64 bits from an RGB image, which hardly change when it is resized or saved in another format."""
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY).astype(np.float32)
    thumbnail = cv2.resize(grey, (_THUMBNAIL_PX, _THUMBNAIL_PX), interpolation=cv2.INTER_AREA)
    signs = cv2.dct(thumbnail)[_FREQUENCIES, _FREQUENCIES] > 0
    return int.from_bytes(np.packbits(signs).tobytes())


def hash_files(paths: Iterable[Path]) -> list[int]:
    return [compute_image_hash(photo.read_photo(path).pixels) for path in paths]


def add_training_images(model: Model, digests: Iterable[int]) -> Model:
    """A copy of `model` whose training images also include `digests`."""
    added = np.fromiter(digests, np.uint64)
    earlier = model.load_array(TRAINING_IMAGES)
    return model.copy_with({TRAINING_IMAGES: np.unique(added) if earlier is None else np.union1d(earlier, added)})


def match_training_images(model: Model, digests: Sequence[int]) -> BoolArray | None:
    """Per digest, whether the model learnt from that image. None if the model does not list its images."""
    known = model.load_array(TRAINING_IMAGES)
    if known is None:
        return None
    distances = (np.bitwise_count(known ^ np.uint64(image_hash)).min(initial=64) for image_hash in digests)
    return np.fromiter(distances, int) <= MAX_HAMMING_DISTANCE
