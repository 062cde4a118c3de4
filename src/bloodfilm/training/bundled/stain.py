"""Other labs' stains and cameras, simulated."""

import cv2
import numpy as np
from numpy.random import Generator

EOSIN = np.array([0.12, 0.55, 0.4])  # optical densities of an orange pink


def compute_transfer_matrix(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The 3x3 map that takes two densities (nucleus, red cell) close to the target's, and is otherwise a gain.

    The ridge keeps it tame where a lab's nuclei and red cells have nearly one colour.
    """
    gain = np.linalg.norm(target[0]) / max(float(np.linalg.norm(source[0])), 0.2)
    ridge = 0.012 * float(np.sum(source**2)) + 1e-3
    left = source.T @ source + ridge * np.eye(3)
    return np.linalg.solve(left, source.T @ target + ridge * gain * np.eye(3)).T.astype(np.float32)


def perturb_stain(stain: np.ndarray, rng: Generator) -> np.ndarray:
    """Return a random perturbation of the (nucleus, red cell) optical densities `stain`."""
    return stain * np.exp(rng.normal(0, 0.13, (2, 3)) + rng.normal(0, 0.17, (2, 1)))


def recolour_cytoplasm(density: np.ndarray, mask: np.ndarray, red_cell: np.ndarray, rng: Generator) -> np.ndarray:
    """Stains differ most in cytoplasm: it can be all but colourless, or take the hue of the red cells, or grey.

    An even wash of dye makes it darker without granules, as rapid stains do to neutrophils.
    """
    cytoplasm = cv2.GaussianBlur(cv2.subtract(mask[..., 0], mask[..., 1]), (0, 0), 1.2)[..., None] * np.float32(1 / 255)
    gain = np.exp(rng.triangular(-1.15, 0, 0.85) + rng.normal(0, 0.08, 3))
    hue = np.abs(red_cell) + 0.02 if rng.random() < 0.5 else np.ones(3)
    faded = rng.uniform(0, 0.85) * (rng.random() < 0.45)
    matrix = gain[:, None] * ((1 - faded) * np.eye(3) + faded * (hue / hue.sum())[:, None])
    dye = (red_cell if rng.random() < 0.5 else EOSIN) * np.exp(rng.normal(0, 0.3, 3))
    wash = dye * rng.uniform(0, 0.8) * (rng.random() < 0.3)
    return density + cytoplasm * (cv2.transform(density, np.column_stack([matrix, wash]).astype(np.float32)) - density)


def generate_rim_and_plasma(cell: np.ndarray, rng: Generator) -> np.ndarray:
    """Densities to add for a film that is thick or still wet: a dark rim round the cell, and stained plasma."""
    inside = cv2.GaussianBlur(cell, (0, 0), rng.uniform(1, 2.5))[..., None] * np.float32(1 / 255)
    rim = 4 * inside * (1 - inside) * np.float32(rng.uniform(0, 0.4) * np.exp(rng.normal(0, 0.2, 3)))
    return rim + (1 - inside) * np.float32(np.abs(rng.normal(0, 0.17, 3)))


def distort_colours(density: np.ndarray, rng: Generator) -> np.ndarray:
    """A smooth, random, non-linear change of colour that leaves glass alone, as a camera's colour rendering is."""
    waves = np.sin(cv2.transform(density, rng.normal(0, 2.2, (3, 3)).astype(np.float32)))
    return density + cv2.transform(waves, rng.normal(0, 0.045, (3, 3)).astype(np.float32))


def render_densities(density: np.ndarray, rng: Generator) -> np.ndarray:
    """Optical densities to uint8 RGB, under a random stain mixture, tone curve and lamp."""
    mixture = np.eye(3) + rng.normal(0, 0.14 if rng.random() < 0.2 else 0.05, (3, 3))
    saturation = rng.uniform(0.1, 2.0) if rng.random() < 0.1 else np.exp(rng.normal(0.03, 0.25))
    density = cv2.transform(density, (saturation * mixture + (1 - saturation) * mixture.mean(axis=0)).astype("f4"))
    light = cv2.convertScaleAbs(cv2.exp(-density), alpha=200)
    level = np.linspace(0, 255 / 200, 256)[:, None]
    bend = rng.uniform(-0.09, 0.09) + rng.normal(0, 0.015, 3)
    level = level + bend * np.sin(2 * np.pi * np.minimum(level, 1)) * 0.8 + rng.normal(0, 0.05) * np.sin(np.pi * level)
    veil = rng.uniform(-0.08, 0.2) if rng.random() < 0.4 else 0.0
    lamp = rng.uniform(150, 270) * np.exp(-np.abs(rng.normal(0, 0.13, 3)))
    if rng.random() < 0.06:  # one channel nearly lost, as under a yellow lamp
        lamp[2] *= rng.uniform(0.5, 0.8)
    return cv2.LUT(light, np.clip((level * (1 - veil) + veil) * lamp, 0, 255).astype(np.uint8)[None])


def boost_saturation(pixels: np.ndarray, glass: np.ndarray, saturation: float) -> np.ndarray:
    """Scale the saturation, clipping the green channel of nuclei as some cameras do."""
    mixture = saturation * np.eye(3) + (1 - saturation) / 3
    balance = np.maximum(glass, 1)
    return cv2.transform(pixels, balance[:, None] * mixture / balance)


def _blur(image: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), sigma)


def simulate_camera(image: np.ndarray, rng: Generator, strength: float = 1.0) -> np.ndarray:
    """Soft optics, coarse pixels, a phone's denoising and sharpening, noise and JPEG."""
    size = image.shape[1::-1]
    if rng.random() < 0.4:
        image = _blur(image, 0.3 + strength * rng.uniform(0, 1.2) ** 2)
    if rng.random() < 0.3:
        zoom = 1 / (1 + strength * rng.uniform(0.3, 2.2))
        image = cv2.resize(cv2.resize(image, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA), size)
    if rng.random() < 0.3:
        noise = rng.standard_normal((*image.shape[:2], rng.choice([1, 3])), np.float32) * rng.uniform(1, 8)
        image = np.clip(image + noise, 0, 255).astype(np.uint8)
    if rng.random() < 0.08 * strength:
        image = cv2.medianBlur(image, 3)
    if rng.random() < 0.4:
        amount = rng.uniform(0.3, 1.8) * strength
        grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
        detail = (grey.astype(np.float32) - _blur(grey, rng.uniform(0.8, 3.0))) * amount
        image = np.clip(image + detail[..., None], 0, 255).astype(np.uint8)
    if rng.random() < 0.35:
        quality = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(40, 96))]
        image = cv2.imdecode(cv2.imencode(".jpg", image[..., ::-1], quality)[1], cv2.IMREAD_COLOR)[..., ::-1]
    return np.ascontiguousarray(image)
