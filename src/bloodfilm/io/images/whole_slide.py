"""Scanner vendor formats, through OpenSlide. Label and macro images are never read."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import openslide

from bloodfilm.domain.arrays import UInt8Array
from bloodfilm.domain.errors import UnreadableImageError
from bloodfilm.io.images.layout import PlaneStack


class _OpenSlidePlane:
    def __init__(self, file: openslide.OpenSlide) -> None:
        self._file = file
        self.downsamples: Sequence[float] = file.level_downsamples

    def read_block(self, level: int, left: int, top: int, width: int, height: int) -> UInt8Array:
        downsample = self.downsamples[level]
        return np.asarray(
            self._file.read_region((round(left * downsample), round(top * downsample)), level, (width, height))
        )


def detect_vendor(path: Path) -> str | None:
    """OpenSlide's name for the format, or None if it does not know it."""
    return openslide.OpenSlide.detect_format(path)


def read_stacks(path: Path) -> list[PlaneStack]:
    try:
        file = openslide.OpenSlide(path)
    except openslide.OpenSlideError as error:
        raise UnreadableImageError(
            f"truncated, damaged or unsupported slide ({error}): "
            "copy it again with all its files, or export it as tiled TIFF in the scanner's viewer"
        ) from error
    properties = file.properties
    width_um = float(properties.get("openslide.mpp-x", 0))
    height_um = float(properties.get("openslide.mpp-y", width_um))
    stack = PlaneStack(
        [_OpenSlidePlane(file)],
        *file.dimensions,
        is_slide=True,
        pixel_um=(width_um, height_um),
        profile=profile.tobytes() if (profile := file.color_profile) else None,  # OpenSlide applies none
        origin=(int(properties.get("openslide.bounds-x", 0)), int(properties.get("openslide.bounds-y", 0))),
    )
    return [stack]
