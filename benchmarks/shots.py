"""Overlapping shots and videos, cut from stills so that every cell's true position is known."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import av
import cv2
import numpy as np

from bloodfilm.registration.geometry import Transform

CORNERS = np.array([-1 - 1j, 1 - 1j, 1 + 1j, -1 + 1j]) / 2
GLASS = 225
SHUTTER = 0.15  # of the time between frames: 1/200 s


@dataclass(frozen=True)
class Shot:
    pixels: np.ndarray
    to_field: Transform


def simulate_shot(field: np.ndarray, um_per_px: float, rng: np.random.Generator) -> Shot:
    """45 to 70% of the field's width, anywhere in it and at any angle, with its own zoom, focus, exposure and noise."""
    height, width = field.shape[:2]
    while True:
        span = rng.uniform(0.45, 0.7) * width * np.array([1, 0.75])
        direction = np.exp(1j * rng.uniform(0, 2 * np.pi))
        corners = (CORNERS.real * span[0] + 1j * CORNERS.imag * span[1]) * direction
        slack = np.array([width - np.ptp(corners.real), height - np.ptp(corners.imag)])
        if slack.min() >= 0:
            break
    centre = complex(*(np.array([width, height]) / 2 + slack * rng.uniform(-0.5, 0.5, 2)))
    zoom = np.exp(rng.uniform(np.log(0.7), np.log(1.4)))
    to_field = Transform(direction / zoom, centre + corners[0])
    size = (span * zoom).astype(int).tolist()
    light = cv2.warpAffine(field, to_field.to_matrix(), size, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
    light = cv2.GaussianBlur(light.astype(np.float32), (0, 0), rng.uniform(0.01, 0.5) * zoom / um_per_px)
    light *= (rng.uniform(0.7, 1.15) * rng.uniform(0.95, 1.05, 3)).astype(np.float32)
    light += 2 * rng.standard_normal((*light.shape[:2], 1), np.float32)
    return Shot(np.clip(light, 0, 255).astype(np.uint8), to_field)


@dataclass(frozen=True)
class Pose:
    """Where the stage is, in frame widths from the strip's start, and how far out of focus, in pixels at 1080p."""

    position: float
    defocus_px: float = 0


def _interpolate_poses(start: float, end: float, frames: int) -> list[Pose]:
    eased = (1 - np.cos(np.linspace(0, np.pi, frames))) / 2
    return [Pose(position) for position in start + (end - start) * eased]


def make_steady_pan(fields: int) -> list[Pose]:
    """One field a second."""
    return [Pose(position) for position in np.linspace(0, fields - 1, 30 * (fields - 1))]


def make_restless_pan(fields: int) -> list[Pose]:
    """Pauses with refocusing, blurred jumps between them, and then a second pass over the last three fields."""
    poses = []
    for field in range(fields):
        poses += [Pose(field, 9 * abs(step)) for step in np.linspace(-1, 0.3, 12)] + [Pose(field)] * 5
        if field < fields - 1:
            poses += _interpolate_poses(field, field + 1, 6 if field % 2 else 20)
    return poses + _interpolate_poses(fields - 1, max(fields - 4, 0), 75)


def _add_eyepiece_rim(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Darkens all outside a shaking circle, a little wider than the frame is high."""
    height, width = image.shape[:2]
    centre = (np.array([width, height]) / 2 + rng.normal(0, height / 100, 2)) / 8
    light = cv2.circle(np.full((height // 8, width // 8), 12, np.uint8), centre.astype(int), height // 13, 255, -1)
    light = cv2.resize(cv2.blur(light, (3, 3)), (width, height))
    return cv2.multiply(image, cv2.merge([light] * 3), scale=1 / 255)


def compute_left_edges(poses: list[Pose], fields: int, width: int, has_rim: bool) -> np.ndarray:
    """Each frame's left edge on the strip. A rim would hide the strip's ends, so the stage then goes further."""
    margin_px = width // 4 if has_rim else 0
    shares = np.array([pose.position for pose in poses]) / (fields - 1)
    return (shares * ((fields - 1) * width + 2 * margin_px)).round().astype(int) - margin_px


def render_pan(fields: list[np.ndarray], poses: list[Pose], has_rim: bool = False) -> Iterator[np.ndarray]:
    """The frames of a pan over fields of one size laid side by side, with motion blur and a trembling hand."""
    rng = np.random.default_rng(0)
    height, width = fields[0].shape[:2]
    tremor_px = height // 200
    borders = [tremor_px] * 2 + [width] * 2
    strip = cv2.copyMakeBorder(np.hstack(fields), *borders, cv2.BORDER_CONSTANT, value=(GLASS,) * 3)
    lefts = width + compute_left_edges(poses, len(fields), width, has_rim)
    for pose, left, step in zip(poses, lefts, np.abs(np.diff(lefts, prepend=lefts[0])), strict=True):
        top = rng.integers(2 * tremor_px + 1)
        defocus_px = 2 * round(pose.defocus_px * height / 1080)
        smear = (max(defocus_px, round(step * SHUTTER)) | 1, defocus_px | 1)
        image = cv2.blur(strip[top : top + height, left : left + width], smear)
        yield _add_eyepiece_rim(image, rng) if has_rim else image


def write_video(path: Path, images: Iterable[np.ndarray], size: tuple[int, int]) -> None:
    """H.264 at 30 frames a second and a phone's 16 Mbit/s."""
    with av.open(str(path), "w") as container:
        encoder = (stream := container.add_stream("libx264", rate=30, options={"preset": "superfast"})).codec_context
        encoder.width, encoder.height = size
        encoder.bit_rate = 16_000_000
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
        container.mux(stream.encode())
