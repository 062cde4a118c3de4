"""Augmented training samples of one cell, in its original stain or in a simulated lab's."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from bloodfilm.io.images.slide import estimate_background_color
from bloodfilm.training.bundled import clutter, corpus, cutouts, morphology, red_cells, stain

SIZE = 128
UM_PER_PX = 0.17
CENTRE = np.full(2, (corpus.SIZE - 1) / 2)
LOG_ZOOM = 0.28
# Per type, the chance of painted granules and the range of their coarseness.
GRANULE_PARAMETERS = {
    "immature_granulocyte": (0.4, 0.2, 1.0),
    "neutrophil": (0.3, 0.0, 0.55),
    "monocyte": (0.35, 0.0, 0.2),
    "lymphocyte": (0.04, 0.0, 0.2),
}
LYMPHOBLAST_PROBABILITY = 0.12  # applied to myeloblasts, with a nucleus diameter in this range
LYMPHOBLAST_NUCLEUS_UM = (8.5, 12.0)
CLIPPING_PROBABILITY = 0.2
SATURATION_PROBABILITY = 0.25
NUCLEOLI_PROBABILITY = 0.3
MONOBLAST_PROBABILITY = 0.15
THICK_BAND_PROBABILITY = 0.5
DEGRANULATION_PROBABILITY = 0.25
CROWDING_PROBABILITY = 0.12  # equal for every type, so that crowding does not predict the label
DEBRIS_PROBABILITY = 0.1
# In a thick area cells spread less: they are smaller and darker, with a narrower rim of cytoplasm.
THICK_AREA_PROBABILITY = 0.25
THICK_AREA_ZOOM = (0.6, 0.92)
THICK_AREA_DENSITY_GAIN = (1.1, 1.8)
# By type. An erythroblast's stage and a plasma cell's identity depend on the colour of the cytoplasm.
RECOLOUR_PROBABILITIES = {"erythroblast": 0.2, "plasma_cell": 0.2}
# Erlangen's cells are soft and low in contrast, and most of them are blasts. Other datasets' cells are therefore
# softened and Erlangen's sharpened, so that focus does not predict the label.
SOFT_FOCUS_PROBABILITY = 0.22
SOFT_FOCUS_SIGMA_PX = (0.9, 2.4)
SHARPENING_PROBABILITY = 0.5
# Blood has few early erythroblasts, so late ones are enlarged and their cytoplasm is stained deep blue.
EARLY_ERYTHROBLAST_PROBABILITY = 0.3
EARLY_ERYTHROBLAST_ZOOM = (1.0, 1.35)


@dataclass(frozen=True)
class AugmentedSample:
    pixels: np.ndarray  # (SIZE, SIZE, 3) uint8
    mask: np.ndarray  # (SIZE, SIZE, 2) uint8: cell and nucleus, 0 to 255


@dataclass(frozen=True)
class NegativeCrops:
    """Crops at the corpus's size and scale that hold no white cell at their centre."""

    false_positives: np.ndarray  # of the detector
    red_cells: np.ndarray
    parasites: np.ndarray


def sample_affine_matrix(centre: np.ndarray, zoom: float, rng: Generator, squash: float = 0.0) -> np.ndarray:
    """Return a random 2x3 rotation and reflection from corpus pixels to sample pixels, centred on `centre`."""
    angle = rng.uniform(0, 2 * np.pi)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * np.array(
        [rng.choice([-1, 1]), 1]
    )
    linear = (
        np.exp(rng.uniform(-squash, squash) * np.array([[1], [-1]])) * rotation * zoom * corpus.UM_PER_PX / UM_PER_PX
    )
    return np.column_stack([linear, (SIZE - 1) / 2 - linear @ centre])


def warp_image(image: np.ndarray, matrix: np.ndarray, method: int = cv2.INTER_LINEAR) -> np.ndarray:
    return cv2.warpAffine(image, matrix, (SIZE, SIZE), flags=method, borderMode=cv2.BORDER_REFLECT)


class CellAugmenter:
    """Draws samples of a corpus's cells. `masks` is (n, 240, 240) with 0 background, 1 cytoplasm, 2 nucleus."""

    def __init__(
        self, cells: corpus.Corpus, masks: np.ndarray, labs: list[np.ndarray], negatives: NegativeCrops
    ) -> None:
        self.cells = cells
        self.masks = masks
        self.labs = labs
        self.negatives = negatives
        self.datasets = cells.table.dataset.to_numpy()
        self.types = cells.table.cell_type.to_numpy()
        self.subtypes = cells.table.subtype.to_numpy()

    def _transform_cell(
        self, row: int, zoom: float, shift_um: float, rng: Generator, squash: float = 0.0
    ) -> AugmentedSample:
        labels = np.asarray(self.masks[row])
        moments = cv2.moments(labels, binaryImage=True)
        centre = np.array([moments["m10"], moments["m01"]]) / moments["m00"] if moments["m00"] else CENTRE
        matrix = sample_affine_matrix(centre + rng.normal(0, shift_um / corpus.UM_PER_PX, 2), zoom, rng, squash)
        pixels = warp_image(self.cells.pixels[row], matrix, cv2.INTER_CUBIC if rng.random() < 0.6 else cv2.INTER_LINEAR)
        planes = [cv2.warpAffine(cv2.compare(labels, level, cv2.CMP_GT), matrix, (SIZE, SIZE)) for level in (0, 1)]
        return AugmentedSample(pixels, cv2.merge(planes))

    def sample_original(self, row: int, rng: Generator) -> AugmentedSample:
        """Keep the colour and size, so that every attribute label stays valid."""
        return self._transform_cell(row, np.exp(rng.normal(0, 0.03)), 0.45, rng)

    def _sample_background(
        self, row: int, target: np.ndarray, zoom: float, rng: Generator, neighbour_probability: float
    ) -> np.ndarray:
        """Return the densities of crop `row`'s red cells, with its white cell adjacent at `neighbour_probability`."""
        if rng.random() < neighbour_probability:
            angle = rng.uniform(0, 2 * np.pi)
            offset = np.array([np.cos(angle), np.sin(angle)]) * rng.uniform(9, 14) / corpus.UM_PER_PX
        else:
            offset = rng.choice([-1, 1], 2) * rng.uniform(0.9, 1.0, 2) * CENTRE
        return self._restain(
            warp_image(self.cells.pixels[row], sample_affine_matrix(CENTRE + offset, zoom, rng)), row, target
        )

    def _restain(self, pixels: np.ndarray, row: int, target: np.ndarray, saturation: float = 1.0) -> np.ndarray:
        source_stain = self.cells.stains[row]
        if saturation != 1:
            pixels = stain.boost_saturation(pixels, source_stain[0], saturation)
            source_stain = corpus.estimate_stain(pixels)
        return cv2.transform(
            corpus.to_optical_density(pixels, source_stain[0]), stain.compute_transfer_matrix(source_stain[1:], target)
        )

    def _sample_saturation(self, row: int, rng: Generator) -> float:
        """Simulate the channel clipping of Munich's camera in other datasets, since restaining cannot remove it."""
        return rng.uniform(1.4, 2.3) if self.datasets[row] != "munich" and rng.random() < CLIPPING_PROBABILITY else 1.0

    def _sample_host_row(self, rng: Generator) -> int:
        lab = self.labs[rng.integers(len(self.labs))]
        return int(lab[rng.integers(len(lab))])

    def _simulate_lymphoblast(self, row: int, nucleus_px: int, rng: Generator) -> AugmentedSample:
        """Shrink a myeloblast and narrow its cytoplasm."""
        width_um = 2 * np.sqrt(nucleus_px / np.pi) * corpus.UM_PER_PX
        sample = self._transform_cell(row, min(1.1, rng.uniform(*LYMPHOBLAST_NUCLEUS_UM) / width_um), 0.7, rng, 0.06)
        return AugmentedSample(*morphology.scale_cytoplasm(sample.pixels, sample.mask, rng.uniform(0.25, 0.6)))

    def _deform_cell(self, row: int, zoom: float, rng: Generator) -> AugmentedSample:
        """Deform several types, so that resampling artefacts do not predict the label."""
        sample = self._transform_cell(row, zoom, 0.7, rng, squash=0.06)
        if not sample.mask[..., 1].any():
            return sample
        if self.subtypes[row] == "band" and rng.random() < THICK_BAND_PROBABILITY:
            return AugmentedSample(*morphology.thicken_nucleus(sample.pixels, sample.mask, rng.uniform(1, 3.5)))
        if self.types[row] == "blast" and rng.random() < MONOBLAST_PROBABILITY:
            return AugmentedSample(*morphology.scale_cytoplasm(sample.pixels, sample.mask, rng.uniform(1.2, 1.9)))
        if self.types[row] in ("lymphocyte", "monocyte", "immature_granulocyte") and rng.random() < 0.25:
            return AugmentedSample(*morphology.scale_cytoplasm(sample.pixels, sample.mask, rng.uniform(0.6, 1.2)))
        return sample

    def _edit_texture(self, density: np.ndarray, mask: np.ndarray, row: int, rng: Generator) -> np.ndarray:
        probability, min_coarseness, max_coarseness = GRANULE_PARAMETERS.get(self.types[row], (0, 0, 0))
        if rng.random() < probability:
            density = morphology.add_granules(density, mask, rng.uniform(min_coarseness, max_coarseness), rng)
        if self.types[row] == "basophil" and rng.random() < DEGRANULATION_PROBABILITY:
            density = morphology.remove_granules(density, mask, rng)
        if self.types[row] == "blast" and rng.random() < NUCLEOLI_PROBABILITY:
            density = morphology.add_nucleoli(density, mask, rng)
        return morphology.perturb_chromatin(density, mask, rng) if rng.random() < 0.4 else density

    def _paste_on_host(
        self, host: int, density: np.ndarray, cell: np.ndarray, target: np.ndarray, zoom: float, rng: Generator
    ) -> np.ndarray:
        """Composite the cell onto the red cells of crop `host`."""
        backdrop = self._sample_background(
            host, target, zoom * np.exp(rng.normal(0, 0.13)), rng, neighbour_probability=0.3
        )
        if rng.random() < 0.25:  # lysed or absent red cells
            backdrop *= rng.uniform(0, 0.3)
        alpha = morphology.blur_mask(cv2.dilate(cell, None, iterations=int(rng.integers(0, 3))), 0.8)
        return backdrop + alpha * (density - backdrop)

    def sample_restained(self, row: int, rng: Generator) -> AugmentedSample:
        """Simulate another stain and camera. Cells with a mask may also be deformed and pasted onto another crop."""
        is_cutout = self.datasets[row] in cutouts.DATASETS
        is_thick = rng.random() < THICK_AREA_PROBABILITY
        zoom = rng.uniform(*THICK_AREA_ZOOM) if is_thick else np.exp(rng.triangular(-LOG_ZOOM, 0, LOG_ZOOM))
        is_early_erythroblast = self._is_late_erythroblast(row) and rng.random() < EARLY_ERYTHROBLAST_PROBABILITY
        zoom *= rng.uniform(*EARLY_ERYTHROBLAST_ZOOM) if is_early_erythroblast else 1
        nucleus_px = int(np.count_nonzero(self.masks[row] == 2))
        lymphoblast = self.subtypes[row] == "myeloblast" and nucleus_px and rng.random() < LYMPHOBLAST_PROBABILITY
        sample = self._simulate_lymphoblast(row, nucleus_px, rng) if lymphoblast else self._deform_cell(row, zoom, rng)
        if is_thick and rng.random() < 0.5:
            sample = AugmentedSample(*morphology.scale_cytoplasm(sample.pixels, sample.mask, rng.uniform(0.55, 0.9)))
        host = self._sample_host_row(rng)
        target = stain.perturb_stain(self.cells.stains[host if is_cutout or rng.random() < 0.8 else row, 1:], rng)
        target *= rng.uniform(*THICK_AREA_DENSITY_GAIN) if is_thick else 1
        density = self._restain(sample.pixels, row, target, self._sample_saturation(row, rng))
        outlined = sample.mask.any()
        if is_early_erythroblast or (lymphoblast and rng.random() < 0.6):
            density = morphology.darken_cytoplasm(density, sample.mask, rng)
        elif outlined and rng.random() < RECOLOUR_PROBABILITIES.get(self.types[row], 0.55):
            density = stain.recolour_cytoplasm(density, sample.mask, target[1], rng)
        if nucleus_px:
            density = self._edit_texture(density, sample.mask, row, rng)
        if rng.random() < 0.3:
            density = stain.distort_colours(density, rng)
        if outlined and (lymphoblast or is_cutout or rng.random() < 0.7):
            density = self._paste_on_host(host, density, sample.mask[..., 0], target, max(zoom, 0.9), rng)
        if nucleus_px and rng.random() < CROWDING_PROBABILITY:
            density = morphology.add_neighbours(density, sample.mask[..., 0], rng)
        if nucleus_px and rng.random() < DEBRIS_PROBABILITY:
            density = morphology.add_debris(density, sample.mask, rng)
        if outlined and rng.random() < (0.45 if is_thick else 0.12):
            density = density + stain.generate_rim_and_plasma(sample.mask[..., 0], rng)
        return _render_sample(self._alter_focus(density, row, rng), sample.mask, rng)

    def _is_late_erythroblast(self, row: int) -> bool:
        """Whether the cell is an erythroblast from blood, which has no stage label to contradict."""
        return self.types[row] == "erythroblast" and not self.subtypes[row]

    def _alter_focus(self, density: np.ndarray, row: int, rng: Generator) -> np.ndarray:
        is_soft = self.datasets[row] == "erlangen"
        if rng.random() >= (SHARPENING_PROBABILITY if is_soft else SOFT_FOCUS_PROBABILITY):
            return density
        blurred = cv2.GaussianBlur(density, (0, 0), rng.uniform(*SOFT_FOCUS_SIGMA_PX))
        return density + np.float32(rng.uniform(0.5, 2)) * (density - blurred) if is_soft else blurred

    def _sample_red_cell(self, rng: Generator) -> np.ndarray:
        """Densities of a red cell and its neighbours, often as dark and purple as a nucleus."""
        zoom = np.exp(rng.normal(0.1, 0.15))
        density = _sample_crop_density(self.negatives.red_cells, zoom, rng)
        cell = red_cells.make_disc(SIZE, np.full(2, SIZE / 2), 4.0 * zoom / UM_PER_PX)
        inside = density[cell[..., 0] > 0]
        cell_density = np.maximum(inside[inside[:, 1] >= np.median(inside[:, 1])].mean(axis=0), 0.03)
        nucleus, red_cell = stain.perturb_stain(self.cells.stains[self._sample_host_row(rng), 1:], rng)
        target = red_cell + (nucleus - red_cell) * rng.uniform(0, 1)
        if rng.random() < 0.5:
            density = red_cells.alter_pallor(density, cell_density[1], rng)
        grey = density @ (cell_density / (cell_density @ cell_density))
        density = (density + grey[..., None] * (target - cell_density)).astype(np.float32)
        edit = rng.choice(3, p=[0.35, 0.35, 0.3])
        return (
            (red_cells.add_creases, red_cells.add_parasite)[edit](density, cell, UM_PER_PX, rng)
            if edit < 2
            else density
        )

    def _sample_red_cell_stack(self, rng: Generator) -> np.ndarray:
        """Densities of stacked red cells, often under dirt."""
        host = self._sample_host_row(rng)
        target = stain.perturb_stain(self.cells.stains[host, 1:], rng)
        zoom = rng.uniform(0.9, 1.4)
        density = np.sum(
            [self._sample_background(host, target, zoom, rng, 0) for _ in range(rng.integers(1, 3))], axis=0
        )
        if rng.random() < 0.5:
            clutter.add_dirt(density, UM_PER_PX, rng, position=np.full(2, SIZE / 2))
        return density

    def sample_negative(self, rng: Generator) -> AugmentedSample:
        """Sample a detector false positive: a red cell, a parasite, stacked red cells, dirt or a non-blood image."""
        empty = np.zeros((SIZE, SIZE, 2), np.uint8)
        kind = rng.choice(["red cell", "false alarm", "parasite", "heap", "not blood"], p=[0.52, 0.1, 0.22, 0.12, 0.04])
        if kind == "not blood":
            return _truncate_at_image_edge(
                AugmentedSample(stain.simulate_camera(clutter.generate_non_blood_image(SIZE, rng), rng), empty), rng
            )
        if kind == "red cell" and len(self.negatives.red_cells):
            return _render_sample(self._sample_red_cell(rng), empty, rng)
        crops = self.negatives.parasites if kind == "parasite" else self.negatives.false_positives
        if kind in ("false alarm", "parasite") and len(crops):
            density = _sample_crop_density(crops, np.exp(rng.normal(0, 0.15)), rng)
            return _render_sample(density * np.float32(np.exp(rng.normal(0, 0.2))), empty, rng)
        return _render_sample(self._sample_red_cell_stack(rng), empty, rng)


def _sample_crop_density(crops: np.ndarray, zoom: float, rng: Generator) -> np.ndarray:
    """The densities of one of the crops, turned and a little off centre."""
    pixels = warp_image(
        crops[rng.integers(len(crops))], sample_affine_matrix(CENTRE + rng.normal(0, 4, 2), zoom, rng), cv2.INTER_CUBIC
    )
    return corpus.to_optical_density(pixels, np.array(estimate_background_color(pixels)))


def _render_sample(density: np.ndarray, mask: np.ndarray, rng: Generator) -> AugmentedSample:
    pixels = stain.render_densities(density, rng)
    if rng.random() < SATURATION_PROBABILITY:
        pixels = stain.boost_saturation(pixels, np.array(estimate_background_color(pixels)), rng.uniform(1.2, 2.0))
    return _truncate_at_image_edge(AugmentedSample(stain.simulate_camera(pixels, rng), mask), rng)


def _truncate_at_image_edge(sample: AugmentedSample, rng: Generator) -> AugmentedSample:
    """Randomly simulate an image border near the cell, padded as `crop` pads it."""
    if rng.random() < 0.85:
        return sample
    tight = rng.random() < 0.6
    margins = rng.integers(4, 24, 4) if tight else rng.integers(5, 44) * np.eye(4, dtype=int)[rng.integers(4)]
    inside = np.zeros((SIZE, SIZE, 1), bool)
    window = np.s_[margins[0] : SIZE - margins[1], margins[2] : SIZE - margins[3]]
    inside[window] = True
    glass = np.array(estimate_background_color(sample.pixels[window]), np.uint8)
    return AugmentedSample(np.where(inside, sample.pixels, glass), sample.mask * inside)
