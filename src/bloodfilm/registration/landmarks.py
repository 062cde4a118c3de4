"""The per-image registration data, stored so that matching needs no access to the image."""

from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import cv2
import msgspec
import numpy as np

from bloodfilm.domain.arrays import BoolArray, ComplexArray, FloatArray, IntArray, UInt8Array
from bloodfilm.registration.geometry import Footprint, Transform, to_complex
from bloodfilm.registration.patches import Patches, compute_patches, create_film_mask, find_film_outline

ILLUMINATION_KERNEL_PX = 21  # changes of brightness wider than this are the lamp's
SKETCH_CONTRAST = 40  # grey levels to one standard deviation of the sketch
SKETCH_MID_LEVEL = 128  # the sketch's value for a pixel as bright as those around it
RIM_INSET_PX = 3
MAX_CELL_COUNT = 12_000  # OpenCV samples at most 32,767 patches at once


class ImageRegion(Protocol):
    """A rectangle of an image, at the detector's input scale."""

    @property
    def box(self) -> tuple[int, int, int, int]:
        """Left, top, width and height, in the image's pixels."""

    @property
    def pixels(self) -> np.ndarray:
        """uint8 RGB, at about 0.4 µm per pixel."""


class _PackedLandmarks(msgspec.Struct, array_like=True):
    """Coordinates are in sketch pixels, and arrays are little-endian."""

    step: float  # image pixels to a pixel of the sketch
    origin: tuple[float, float]  # of the sketch's first pixel, in the image
    um_per_px: float
    sharpness: float
    outline: bytes  # of the film inside a rim; empty where there is none
    corners: tuple[int, int, int, int]
    cells: bytes
    white_cells: bytes
    white_diameters: bytes
    codes: bytes
    centres: bytes
    axes: bytes
    sketch: bytes


_DECODER = msgspec.msgpack.Decoder(_PackedLandmarks)


class Landmarks:
    """The bytes of `pack_landmarks`, unpacked as they are needed.

    The sketch is a grey picture of the film at about 0.8 µm per pixel, with the lighting evened out.
    """

    def __init__(self, data: bytes) -> None:
        self._packed = _DECODER.decode(data)
        self.codes = np.frombuffer(self._packed.codes, "<u8")

    @cached_property
    def patches(self) -> Patches:
        return Patches(self.codes, np.frombuffer(self._packed.centres, "<c8"), np.frombuffer(self._packed.axes, "<c8"))

    @property
    def cells(self) -> ComplexArray:
        return np.frombuffer(self._packed.cells, "<c8")

    @property
    def white_cells(self) -> ComplexArray:
        return np.frombuffer(self._packed.white_cells, "<c8")

    @property
    def white_diameters(self) -> FloatArray:
        return np.frombuffer(self._packed.white_diameters, "<f4")

    @property
    def outline(self) -> IntArray | None:
        return np.frombuffer(self._packed.outline, "<i4").reshape(-1, 1, 2) if self._packed.outline else None

    @property
    def to_image(self) -> Transform:
        """From the sketch's pixels to the image's."""
        return Transform(self._packed.step, complex(*self._packed.origin))

    def decode_sketch(self) -> UInt8Array:
        return cv2.imdecode(np.frombuffer(self._packed.sketch, np.uint8), cv2.IMREAD_GRAYSCALE)

    def compute_footprint(self) -> Footprint:
        left, top, right, bottom = self._packed.corners
        corners = to_complex(np.array([(left, top), (right, top), (right, bottom), (left, bottom)]))
        if self.outline is not None:
            corners = self.to_image(to_complex(self.outline[:, 0]))
        return Footprint.from_corners(corners, self._packed.um_per_px, self._packed.sharpness)


class MirroredLandmarks(Landmarks):
    """The landmarks of an image's mirror image. `to_image` still leads to the pixels of the image itself."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        _, top, _, bottom = self._packed.corners
        self._last_row = round((bottom - top) / self._packed.step)  # any row will do; the sketch is padded or cut to it
        self._flip = Transform(1, 1j * self._last_row, is_mirrored=True)
        self.patches = super().patches.mirror(self._flip)
        self.codes = self.patches.codes

    @property
    def cells(self) -> ComplexArray:
        return self._flip(super().cells)

    @property
    def white_cells(self) -> ComplexArray:
        return self._flip(super().white_cells)

    @property
    def outline(self) -> np.ndarray | None:
        outline = super().outline
        return None if outline is None else (outline * (1, -1) + (0, self._last_row)).astype(np.int32)

    @property
    def to_image(self) -> Transform:
        return self._flip.compose(super().to_image)

    def decode_sketch(self) -> UInt8Array:
        sketch = super().decode_sketch()
        return sketch[np.arange(self._last_row, -1, -1).clip(max=len(sketch) - 1)]


def _stitch_views(views: Sequence[ImageRegion]) -> tuple[UInt8Array, tuple[int, int, int, int]]:
    """Return the views as one image, and its left, top, right and bottom in the source image."""
    left = min(view.box[0] for view in views)
    top = min(view.box[1] for view in views)
    right = max(view.box[0] + view.box[2] for view in views)
    bottom = max(view.box[1] + view.box[3] for view in views)
    if len(views) == 1:
        return views[0].pixels, (left, top, right, bottom)
    zoom = views[0].pixels.shape[1] / views[0].box[2]
    image = np.zeros((round((bottom - top) * zoom), round((right - left) * zoom), 3), np.uint8)
    for view in views:
        x, y, width, height = view.box
        rows = slice(round((y - top) * zoom), round((y + height - top) * zoom))
        columns = slice(round((x - left) * zoom), round((x + width - left) * zoom))
        image[rows, columns] = cv2.resize(view.pixels, image[rows, columns].shape[1::-1])
    return image, (left, top, right, bottom)


def _compute_sketch(green: UInt8Array, mask: UInt8Array | None) -> UInt8Array:
    """Each pixel's brightness against that around it, at a standard contrast."""
    intensity = green.astype(np.float32)
    size = (ILLUMINATION_KERNEL_PX, ILLUMINATION_KERNEL_PX)
    if mask is None:
        local_mean = cv2.blur(intensity, size)
    else:
        weights = (mask > 0).astype(np.float32)
        local_mean = np.where(mask, cv2.blur(intensity * weights, size) / (cv2.blur(weights, size) + 1e-6), intensity)
    relative = (intensity - local_mean) / (local_mean + 8)
    deviation = cv2.meanStdDev(relative, mask=mask)[1].item()
    return cv2.addWeighted(
        relative, SKETCH_CONTRAST / max(deviation, 0.01), relative, 0, SKETCH_MID_LEVEL, dtype=cv2.CV_8U
    )


def _compute_sharpness(green: UInt8Array, small_green: UInt8Array, mask: UInt8Array | None) -> float:
    """The strength of the finest detail, against the picture's contrast."""
    detail = cv2.Laplacian(green, cv2.CV_16S)[::2, ::2]
    contrast = cv2.meanStdDev(small_green, mask=mask)[1].item()
    return cv2.meanStdDev(detail, mask=mask)[1].item() / (contrast + 1)


def pack_landmarks(views: Sequence[ImageRegion], boxes: FloatArray, is_white: BoolArray, um_per_px: float) -> bytes:
    """Pack what matching needs to know of one photo, crop or frame.

    Args:
        views: The finder's views that cover the image.
        boxes: (n, 4) left, top, right and bottom of its red cells, platelets and white cells, in the image's pixels.
        is_white: (n,) which of them are white cells.
        um_per_px: The image's scale, measured or guessed.

    Returns:
        A few kilobytes for `overlaps.find_overlaps`; empty for an image without views or cells.

    Example:
        pack_landmarks([view], found.boxes, found.kinds == maps.WHITE, scale.um_per_px)
    """
    if not views or not len(boxes):
        return b""
    image, corners = _stitch_views(views)
    green = cv2.extractChannel(image, 1)
    small_green = cv2.pyrDown(green)
    outline = find_film_outline(np.maximum(image[::2, ::2, 0], image[::2, ::2, 2]))
    mask = None if outline is None else create_film_mask(outline, small_green.shape, RIM_INSET_PX)
    sketch = _compute_sketch(small_green, mask)
    step = 2 * (corners[2] - corners[0]) / image.shape[1]
    origin = complex(corners[0] + step / 4, corners[1] + step / 4)

    order = np.argsort(boxes[:MAX_CELL_COUNT, 1], kind="stable")
    ends = boxes[order].astype(np.float32).view(np.complex64)
    cells = (ends[:, 0] + ends[:, 1] - 2 * origin) / (2 * step)
    is_sorted_white = is_white[order]
    white_diameters = np.abs(ends[is_sorted_white, 1] - ends[is_sorted_white, 0]) / (step * 2**0.5)
    patches = compute_patches(sketch, cells)
    packed = _PackedLandmarks(
        step=step,
        origin=(origin.real, origin.imag),
        um_per_px=float(um_per_px),
        sharpness=_compute_sharpness(green, small_green, mask),
        outline=b"" if outline is None else outline.astype("<i4").tobytes(),
        corners=corners,
        cells=cells.astype("<c8").tobytes(),
        white_cells=cells[is_sorted_white].astype("<c8").tobytes(),
        white_diameters=white_diameters.astype("<f4").tobytes(),
        codes=patches.codes.astype("<u8").tobytes(),
        centres=patches.centres.astype("<c8").tobytes(),
        axes=patches.axes.astype("<c8").tobytes(),
        sketch=cv2.imencode(".jpg", sketch, [cv2.IMWRITE_JPEG_QUALITY, 75])[1].tobytes(),
    )
    return msgspec.msgpack.encode(packed)
