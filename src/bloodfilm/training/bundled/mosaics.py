"""Training mosaics for the detector: real films, tiled and restained, with pasted white cells and camera noise."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from bloodfilm.detection.maps import RED, WHITE
from bloodfilm.domain import geometry
from bloodfilm.training.bundled import boxed, clutter, corpus, stain

SIZE = 128
GLASS = np.full(3, boxed.GLASS_LEVEL)


@dataclass
class Mosaic:
    pixels: np.ndarray  # densities while it is built, then uint8
    cells: np.ndarray  # (n, 6): box, kind, score


def _clip_boxes(cells: np.ndarray, window: np.ndarray) -> np.ndarray:
    """Clip boxes to `window`. Drop slivers, and zero the score of cells that are mostly outside."""
    cut = cells.copy()
    cut[:, :4] = np.clip(cells[:, :4], np.tile(window[:2], 2), np.tile(window[2:], 2))
    visible_fraction = geometry.compute_areas(cut) / np.maximum(geometry.compute_areas(cells), 1e-6)
    cut[visible_fraction < np.where(cells[:, 4] == RED, 0.5, 0.35), 5] = 0
    return cut[visible_fraction > 0.1]


def _sample_patch(image: boxed.BoxedImage, width: int, height: int, zoom: float, rng: Generator) -> Mosaic:
    """A random part of an image, mirrored and transposed at random, at most `width` by `height` after zooming."""
    pixels = image.pixels
    boxes = image.detections.boxes
    size = np.array(pixels.shape[1::-1])
    target_size = np.maximum(1, np.minimum([width, height], size.min() * zoom * rng.uniform(0.8, 1, 2)).astype(int))
    if transposed := rng.random() < 0.5:
        target_size = target_size[::-1]
    side = np.clip((target_size / zoom).round().astype(int), 1, size)
    corner = rng.integers(0, size - side + 1)
    if (white := boxes[image.detections.kinds == WHITE]).size and rng.random() < 0.5:
        near = geometry.compute_centers(white[rng.integers(len(white))]) - side * rng.uniform(0.05, 0.95, 2)
        corner = np.clip(near.astype(int), 0, size - side)
    pixels = pixels[corner[1] : corner[1] + side[1], corner[0] : corner[0] + side[0]]
    pixels = cv2.resize(pixels, target_size.tolist(), interpolation=cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC)
    cells = np.column_stack(
        [(boxes - np.tile(corner, 2)) * np.tile(target_size / side, 2), image.detections.kinds, image.detections.scores]
    )
    cells = _clip_boxes(cells, np.array([0, 0, *target_size]))
    for axis in (0, 1):
        if rng.random() < 0.5:
            pixels = np.flip(pixels, 1 - axis)
            cells[:, [axis, axis + 2]] = target_size[axis] - cells[:, [axis + 2, axis]]
    return Mosaic(pixels.transpose(1, 0, 2), cells[:, [1, 0, 3, 2, 4, 5]]) if transposed else Mosaic(pixels, cells)


def _tile_patches(lab: list[boxed.BoxedImage], um_per_px: float, rng: Generator) -> Mosaic:
    pixels = np.full((SIZE, SIZE, 3), boxed.GLASS_LEVEL, np.uint8)
    cells: list[np.ndarray] = [np.zeros((0, 6))]
    is_single_crop = rng.random() < 0.3 and um_per_px < 0.7  # a crop, and the padding around it
    top = 0
    while top < SIZE - 4:
        left = 0
        height = SIZE - top
        while left < SIZE - 4:
            patch = _sample_patch(lab[rng.integers(len(lab))], SIZE - left, height, boxed.UM_PER_PX / um_per_px, rng)
            rows, columns = patch.pixels.shape[:2]
            pixels[top : top + rows, left : left + columns] = patch.pixels
            cells.append(patch.cells + np.array([left, top, left, top, 0, 0]))
            left, height = left + columns, height if left else rows
            if is_single_crop:
                return Mosaic(pixels, cells[-1])
        top += height
    return Mosaic(pixels, np.concatenate(cells))


def _overlay_transpose(mosaic: Mosaic, rng: Generator) -> Mosaic:
    """A thick film: the mosaic laid over its own transpose. Stacked red cells are as dark as a nucleus."""
    density = (mosaic.pixels + mosaic.pixels.transpose(1, 0, 2)) * np.float32(rng.uniform(0.7, 1))
    cells = np.vstack([mosaic.cells, mosaic.cells[:, [1, 0, 3, 2, 4, 5]]])
    cells[(geometry.compute_iou(cells[:, :4], cells[:, :4]) > 0.4).sum(axis=1) > 1, 5] = 0
    return Mosaic(np.ascontiguousarray(density), cells)


class MosaicSampler:
    def __init__(
        self,
        labs: dict[str, list[boxed.BoxedImage]],
        cells: corpus.Corpus,
        masks: np.ndarray,
        excluded_names: set[str],
        published_weight: float = 2,
    ) -> None:
        self.labs = list(labs.values())
        self.cells = cells
        self.masks = masks
        weight = np.array(
            [len(lab) ** 0.3 * (published_weight if name.startswith("txl") else 1) for name, lab in labs.items()]
        )
        self.probabilities = weight / weight.sum()
        self.stains = [np.median([self._estimate_stain(image) for image in lab[:40]], axis=0) for lab in self.labs]
        table = boxed.select_usable_cells(cells, masks, excluded_names)
        self.donors = [
            (group.index.to_numpy(), boxed.get_object_kind(str(name))) for name, group in table.groupby("cell_type")
        ]
        self.hosts = [group.index.to_numpy() for _, group in table[table.cell_type != "platelet"].groupby("dataset")]

    @staticmethod
    def _estimate_stain(image: boxed.BoxedImage) -> np.ndarray:
        """Densities of the darkest pixels, which are nuclei where there are any, and of red cells."""
        density = corpus.to_optical_density(image.pixels, GLASS).reshape(-1, 3)
        order = np.argsort(density[:, 1])
        nucleus = (
            density[order[-500:]].mean(axis=0) if (image.detections.kinds == WHITE).any() else np.array([0.9, 1.4, 0.5])
        )
        return np.stack([nucleus, density[order[len(order) * 7 // 10 : len(order) * 85 // 100]].mean(axis=0)])

    def _paste(self, mosaic: Mosaic, target: np.ndarray, um_per_px: float, rng: Generator, kinds: list) -> None:
        """Add one outlined cell, often touching a white cell that is there already."""
        rows, kind = kinds[rng.integers(len(kinds))]
        row = int(rows[rng.integers(len(rows))])
        small = rng.uniform(0.65, 1) if kind != WHITE else 1  # platelets that get a crop of their own are large ones
        left, top, right, bottom = boxed.compute_mask_box(self.masks[row]).astype(int)
        window = np.s_[max(top - 3, 0) : bottom + 3, max(left - 3, 0) : right + 3]
        mask = cv2.compare(np.asarray(self.masks[row][window]), 0, cv2.CMP_GT)
        zoom = corpus.UM_PER_PX / um_per_px * np.exp(rng.normal(0, 0.08)) * small
        size = [max(2, round(side * zoom)) for side in mask.shape[::-1]]
        turns = int(rng.integers(4))
        alpha, pixels = (
            np.rot90(cv2.resize(image, size, interpolation=cv2.INTER_AREA), turns)
            for image in (cv2.dilate(mask, None), np.asarray(self.cells.pixels[row][window]))
        )
        half = np.array(alpha.shape[::-1]) / 2
        centre = rng.uniform(0, SIZE, 2)
        white = mosaic.cells[mosaic.cells[:, 4] == WHITE, :4]
        if not len(mosaic.cells):
            centre = rng.uniform(0.15, 0.7, 2) * SIZE
        elif len(white) and kind == WHITE and rng.random() < 0.55:
            neighbour = white[rng.integers(len(white))]
            angle = rng.uniform(0, 2 * np.pi)
            reach = (half + (neighbour[2:] - neighbour[:2]) / 2 - 3 * zoom) * rng.uniform(0.85, 1.05)
            centre = geometry.compute_centers(neighbour) + reach * [np.cos(angle), np.sin(angle)]
        x, y = (centre - half).round().astype(int)
        new = np.array([[x + 3 * zoom, y + 3 * zoom, *(np.array([x, y]) + 2 * half - 3 * zoom), kind, 1]])
        part = mosaic.pixels[max(y, 0) : max(y + alpha.shape[0], 0), max(x, 0) : max(x + alpha.shape[1], 0)]
        if not part.size or (geometry.compute_overlap_ratio(new[:, :4], white) > 0.25).any():
            return
        inside = np.s_[max(-y, 0) : max(-y, 0) + part.shape[0], max(-x, 0) : max(-x, 0) + part.shape[1]]
        source_stain = self.cells.stains[row]
        density = (
            corpus.to_optical_density(pixels[inside], source_stain[0])
            @ stain.compute_transfer_matrix(source_stain[1:], target).T
        )
        part += alpha[inside][..., None] / np.float32(255) * (density - part)
        hidden = geometry.compute_intersection_areas(mosaic.cells[:, :4], new[:, :4])[:, 0] / np.maximum(
            geometry.compute_areas(mosaic.cells), 1e-6
        )
        mosaic.cells[(hidden > 0.45) & (mosaic.cells[:, 4] != WHITE), 5] = 0
        mosaic.cells = np.vstack([mosaic.cells[hidden < 0.85], _clip_boxes(new, np.array([0, 0, SIZE, SIZE]))])

    def sample_mosaic(self, um_per_px: float, rng: Generator) -> Mosaic:
        lab = rng.choice(len(self.labs), p=self.probabilities)
        mosaic = _tile_patches(self.labs[lab], um_per_px, rng)
        if rng.random() < 0.2:
            return mosaic
        hosts = self.hosts[rng.integers(len(self.hosts))]
        target = stain.perturb_stain(
            self.cells.stains[rng.choice(hosts), 1:] if rng.random() < 0.6 else self.stains[lab], rng
        )
        mosaic.pixels = cv2.transform(
            corpus.to_optical_density(mosaic.pixels, GLASS), stain.compute_transfer_matrix(self.stains[lab], target)
        )
        count = int(rng.choice([0, 1, 2, 4, 9], p=[0.35, 0.25, 0.15, 0.15, 0.1]))
        kinds = self.donors
        if rng.random() < 0.3 and not (mosaic.cells[:, 4] == WHITE).any():
            mosaic = _overlay_transpose(mosaic, rng)
        elif rng.random() < 0.08:  # no red cells: the white cell is the only ruler
            mosaic = Mosaic(mosaic.pixels * np.float32(rng.uniform(0, 0.05)), np.zeros((0, 6)))
            count = max(1, count // 3)
            kinds = [donor for donor in kinds if donor[1] == WHITE]
        elif rng.random() < 0.3:  # leukaemia: one type over and over
            kinds = [kinds[rng.integers(len(kinds))]]
        for _ in range(count if um_per_px > 0.1 else 0):
            self._paste(mosaic, target, um_per_px, rng, kinds)
        for _ in range(rng.choice([0, 2], p=[0.7, 0.3]) if um_per_px > 0.1 else 0):
            self._paste(mosaic, target, um_per_px, rng, [donor for donor in self.donors if donor[1] != WHITE])
        for _ in range(rng.choice([0, 1, 3], p=[0.7, 0.2, 0.1]) if um_per_px > 0.1 else 0):
            clutter.add_dirt(mosaic.pixels, um_per_px, rng)
        mosaic.pixels = stain.render_densities(mosaic.pixels, rng)
        illumination = clutter.add_eyepiece_defects(mosaic.pixels, rng)
        x, y = np.clip(geometry.compute_centers(mosaic.cells[:, :4]).astype(int), 0, SIZE - 1).T
        mosaic.cells[illumination[y, x] < 0.6, 5] = 0
        return Mosaic(stain.simulate_camera(mosaic.pixels, rng, 0.5), mosaic.cells[illumination[y, x] > 0.05])
