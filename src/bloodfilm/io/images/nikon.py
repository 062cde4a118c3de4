"""Nikon ND2 files, through the nd2 library."""

from functools import partial
from pathlib import Path

import nd2
import numpy as np

from bloodfilm.domain.arrays import UInt8Array
from bloodfilm.domain.errors import UnreadableImageError
from bloodfilm.io.images import layout
from bloodfilm.io.images.layout import PlaneStack, UntiledPlane, get_primary_index, get_rgb_order


def _decode_plane(path: Path, index: int, channel_order: list[int]) -> UInt8Array:
    with nd2.ND2File(path) as file:
        frame = file.read_frame(index)
        if not file.is_rgb:
            frame = np.moveaxis(frame, 0, 2)
        elif frame.ndim == 4:
            frame = frame[0]
        return frame[..., channel_order]  # a copy, which outlives the mapped file


def _get_channel_order(file: nd2.ND2File) -> list[int]:
    if file.is_rgb:
        return [0, 1, 2] if file.is_legacy else [2, 1, 0]  # JPEG 2000 in a legacy file, else raw BGR samples
    channels = [entry.channel for entry in file.metadata.channels or ()]
    return get_rgb_order(
        [get_primary_index(channel.name, (channel.color.r, channel.color.g, channel.color.b)) for channel in channels]
    )


def read_stacks(path: Path) -> list[PlaneStack]:
    with nd2.ND2File(path) as file:
        channel_order = _get_channel_order(file)
        voxel_um = file.voxel_size()
        sizes = {axis: size for axis, size in file.sizes.items() if axis not in "XYCS"}
        if not {"X", "Y"} <= file.sizes.keys():
            raise UnreadableImageError("it holds no image")
        return [
            PlaneStack(
                [
                    UntiledPlane(partial(_decode_plane, path, layout.to_flat_index(position, sizes), channel_order))
                    for position in stack
                ],
                file.sizes["X"],
                file.sizes["Y"],
                pixel_um=(voxel_um.x, voxel_um.y),
                bits=file.attributes.bitsPerComponentSignificant,
            )
            for stack in layout.iter_stacks(sizes)
        ]
