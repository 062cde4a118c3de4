"""Leica LIF and LOF files, through liffile."""

from functools import partial
from pathlib import Path
from typing import cast

import liffile
import numpy as np

from bloodfilm.domain.arrays import UInt8Array
from bloodfilm.domain.errors import UnreadableImageError
from bloodfilm.io.images import layout
from bloodfilm.io.images.layout import (
    PlaneStack,
    UntiledPlane,
    get_primary_index,
    get_rgb_order,
    is_auxiliary_image_name,
)


def _decode_plane(
    path: Path, index: int, position: layout.AxisPosition, channels: list[layout.AxisPosition]
) -> UInt8Array:
    with liffile.LifFile(path) as file:
        image = cast(liffile.LifImage, file.images[index])
        return np.dstack([image.frame(**position, **channel) for channel in channels])  # ty: ignore[invalid-argument-type]


def _select_rgb_channels(image: liffile.LifImageABC) -> list[layout.AxisPosition]:
    if "S" in image.sizes:
        return [{}]
    nodes = image.xml_element.findall("./Data/Image/ImageDescription/Channels/ChannelDescription")
    nodes.sort(key=lambda node: int(node.get("BytesInc", 0)))
    return [
        {"C": channel} for channel in get_rgb_order([get_primary_index(node.get("LUTName"), None) for node in nodes])
    ]


def _read_pixel_size_um(image: liffile.LifImageABC) -> tuple[float, float] | None:
    if not {"X", "Y"} <= image.coords.keys():
        return None
    width_m, height_m = (abs(float(image.coords[axis][1] - image.coords[axis][0])) for axis in "XY")
    return 1e6 * width_m, 1e6 * height_m


def _list_stacks(path: Path, index: int, image: liffile.LifImageABC) -> list[PlaneStack]:
    size = image.sizes["X"], image.sizes["Y"]
    try:
        channels = _select_rgb_channels(image)
    except UnreadableImageError as error:
        return [PlaneStack([], *size, error=str(error))]
    stack_sizes = {
        axis: count for axis, count in image.sizes.items() if axis not in ("XYS" if "S" in image.sizes else "XYC")
    }
    return [
        PlaneStack(
            [UntiledPlane(partial(_decode_plane, path, index, position, channels)) for position in stack],
            *size,
            pixel_um=_read_pixel_size_um(image),
        )
        for stack in layout.iter_stacks(stack_sizes)
    ]


def read_stacks(path: Path) -> list[PlaneStack]:
    with liffile.LifFile(path) as file:
        film_images = [
            (index, image)
            for index, image in enumerate(file.images)
            if {"X", "Y"} <= image.sizes.keys() and not is_auxiliary_image_name(image.name)
        ]
        if not film_images:
            raise UnreadableImageError("it holds no image but a label or an overview, which is never read")
        return [stack for index, image in film_images for stack in _list_stacks(path, index, image)]
