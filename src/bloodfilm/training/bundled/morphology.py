"""Forms of white cells that the training sets lack, made by editing the cells that they have.

Edits take optical densities, (side, side, 3), and masks of the cell and its nucleus, (side, side, 2) from 0 to 255.
"""

import cv2
import numpy as np
from numpy.random import Generator

BASIC_DYE = np.array([1.0, 0.95, 0.3], np.float32)  # optical densities of deep blue cytoplasm


def blur_mask(mask: np.ndarray, sigma_px: float = 1.0) -> np.ndarray:
    """A mask as (side, side, 1) weights from 0 to 1."""
    return cv2.GaussianBlur(mask, (0, 0), sigma_px)[..., None] * np.float32(1 / 255)


def get_cytoplasm_mask(masks: np.ndarray) -> np.ndarray:
    return cv2.subtract(masks[..., 0], masks[..., 1])


def compute_masked_mean(density: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return np.array(cv2.mean(density, cv2.compare(mask, 127, cv2.CMP_GT))[:3], np.float32)


def generate_grains(side: int, radius_px: float, share: float, rng: Generator) -> np.ndarray:
    """Return (side, side, 1) weights of random grains that cover about `share` of the image."""
    count = round(share * side**2 / (np.pi * radius_px**2))
    seeds = np.zeros((side, side), np.float32)
    np.add.at(seeds, tuple(rng.integers(0, side, (2, count))), rng.uniform(0.3, 1.3, count))
    sigma_px = 0.75 * radius_px
    return np.minimum(cv2.GaussianBlur(seeds, (0, 0), sigma_px) * np.float32(2 * np.pi * sigma_px**2), 1)[..., None]


def add_granules(density: np.ndarray, masks: np.ndarray, coarseness: float, rng: Generator) -> np.ndarray:
    """Azurophilic granules: dust at a `coarseness` of 0, and at 1 as dark as a basophil's, but sparing the nucleus."""
    colour = compute_masked_mean(density, masks[..., 1]) * np.exp(
        rng.normal(0, 0.15, 3) + np.array([rng.uniform(0, 0.5), 0, 0])
    )
    radius_px = 0.7 + coarseness * rng.uniform(0.2, 1.1)
    depth = rng.uniform(0.25, 0.5) + 0.8 * coarseness
    where = blur_mask(get_cytoplasm_mask(masks)) + blur_mask(masks[..., 1]) * np.float32(rng.uniform(0, 0.35))
    return density + generate_grains(len(density), radius_px, rng.uniform(0.15, 0.7), rng) * where * np.float32(
        depth * colour
    )


def remove_granules(density: np.ndarray, masks: np.ndarray, rng: Generator) -> np.ndarray:
    """A basophil whose granules dissolved in the stain: most are gone, and they leave holes in pink cytoplasm."""
    ungrained = cv2.GaussianBlur(cv2.morphologyEx(density, cv2.MORPH_OPEN, np.ones((5, 5), np.uint8)), (0, 0), 1.0)
    cytoplasm = blur_mask(get_cytoplasm_mask(masks), 1.5)
    paled = ungrained * (1 - cytoplasm * np.float32(rng.uniform(0.1, 0.6)))
    holes = generate_grains(len(density), rng.uniform(1.2, 2.2), rng.uniform(0.3, 0.9), rng) * (0.25 + 0.6 * cytoplasm)
    kept = generate_grains(len(density), 2.5, rng.uniform(0, 0.3), rng)
    return density + blur_mask(masks[..., 0]) * (1 - kept) * (paled * (1 - holes) - density)


def darken_cytoplasm(density: np.ndarray, masks: np.ndarray, rng: Generator) -> np.ndarray:
    """Cytoplasm so rich in RNA that it is nearly as dark as the nucleus."""
    depth = compute_masked_mean(density, masks[..., 1]).mean() * rng.uniform(0.2, 0.7)
    return density + blur_mask(get_cytoplasm_mask(masks), 0.8) * np.float32(
        depth * BASIC_DYE * np.exp(rng.normal(0, 0.15, 3))
    )


def perturb_chromatin(density: np.ndarray, masks: np.ndarray, rng: Generator) -> np.ndarray:
    """The nucleus alone stained paler or darker, and its pattern fainter or bolder."""
    level = compute_masked_mean(density, masks[..., 1])
    gain = np.exp(rng.normal(0, 0.2) + rng.normal(0, 0.12, 3)).astype(np.float32)
    contrast = np.float32(np.exp(rng.normal(0, 0.3)))
    return density + blur_mask(masks[..., 1]) * ((level + contrast * (density - level)) * gain - density)


def add_nucleoli(density: np.ndarray, masks: np.ndarray, rng: Generator) -> np.ndarray:
    """A nucleus stained too deeply to show its chromatin, in which only a few nucleoli stay pale."""
    inner = np.argwhere(cv2.erode(masks[..., 1], None, iterations=7) > 127)
    spots = np.zeros(masks.shape[:2], np.uint8)
    for y, x in rng.permutation(inner)[: rng.integers(1, 5)].tolist():
        cv2.circle(spots, (x, y), int(rng.integers(2, 6)), [int(rng.integers(130, 256))], -1)
    deepened = density * (1 + blur_mask(masks[..., 0]) * np.float32(rng.uniform(0, 0.6)))
    return deepened * (1 - blur_mask(spots, 1.3) * np.float32(rng.uniform(0.15, 0.5)))


def _compute_signed_distance(mask: np.ndarray) -> np.ndarray:
    """Pixels from a mask's edge: negative inside it."""
    inside = cv2.compare(mask, 127, cv2.CMP_GT)
    return cv2.distanceTransform(~inside, cv2.DIST_L2, 3) - cv2.distanceTransform(inside, cv2.DIST_L2, 3)


def _remap_image(image: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Resample `image` by the (side, side, 2) x and y displacement field `shift`."""
    grid = np.indices(image.shape[:2], np.float32)[::-1].transpose(1, 2, 0)
    return cv2.remap(image, grid + shift, None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)


def scale_cytoplasm(pixels: np.ndarray, masks: np.ndarray, factor: float) -> tuple[np.ndarray, np.ndarray]:
    """Return `pixels` and `masks` with the cytoplasm width scaled by `factor` and the nucleus unchanged."""
    if not (masks[..., 1] > 127).any():  # every distance would be infinite
        return pixels, masks
    distance = cv2.GaussianBlur(_compute_signed_distance(masks[..., 1]), (0, 0), 2.0)
    outwards = cv2.GaussianBlur(np.dstack(np.gradient(distance)[::-1]), (0, 0), 2.0)
    widest = float(distance[masks[..., 0] > 127].max(initial=0))
    shift = outwards * (np.clip(distance, 0, widest * factor) * np.float32(1 / factor - 1))[..., None]
    return _remap_image(pixels, shift), _remap_image(masks, shift)


def thicken_nucleus(pixels: np.ndarray, masks: np.ndarray, growth_px: float) -> tuple[np.ndarray, np.ndarray]:
    """Return `pixels` and `masks` with the nucleus dilated by about `growth_px` and the cell outline unchanged."""
    slope = np.dstack(np.gradient(blur_mask(masks[..., 1], 4.0)[..., 0])[::-1])
    shift = slope * np.float32(10 * growth_px) * blur_mask(cv2.erode(masks[..., 0], None, iterations=2), 2.0)
    return _remap_image(pixels, shift), _remap_image(masks, shift)


def add_neighbours(density: np.ndarray, cell: np.ndarray, rng: Generator) -> np.ndarray:
    """Turned copies of the cell, whose (side, side) mask is `cell`, packed round it as in a leukaemic film."""
    side = len(density)
    width_px = 2 * np.sqrt(np.count_nonzero(cell > 127) / np.pi)
    free = 1 - blur_mask(cv2.dilate(cell, None), 0.8)
    packed = density
    first = rng.uniform(0, 2 * np.pi)
    for position in rng.choice(6, rng.integers(1, 5), replace=False):
        angle = first + position * np.pi / 3 + rng.normal(0, 0.12)
        zoom = rng.uniform(0.85, 1.25)
        matrix = cv2.getRotationMatrix2D((side / 2, side / 2), rng.uniform(0, 360), zoom)
        matrix[:, 2] += np.array([np.cos(angle), np.sin(angle)]) * width_px * (1 + zoom) / 2 * rng.uniform(0.92, 1.15)
        cover = blur_mask(cv2.warpAffine(cell, matrix, (side, side)), 0.8) * free
        packed = packed + cover * (cv2.warpAffine(density, matrix, (side, side)) - packed)
    return packed


def add_debris(density: np.ndarray, masks: np.ndarray, rng: Generator) -> np.ndarray:
    """Specks of the nucleus's colour on the glass round the cell, as broken cells leave them."""
    specks = generate_grains(len(density), rng.uniform(0.8, 2.2), rng.uniform(0.01, 0.12), rng) * (
        1 - blur_mask(masks[..., 0])
    )
    return density + specks * compute_masked_mean(density, masks[..., 1]) * np.float32(rng.uniform(0.3, 0.9))
