"""Outlines for the corpus, as (n, 240, 240) labels: 0 background, 1 cytoplasm, 2 nucleus. All 0 means unknown."""

from pathlib import Path

import cv2
import numpy as np
import torch

from bloodfilm.io.images.slide import Photo, compute_square_window, extract_crop
from bloodfilm.training.bundled import augment, corpus, cutouts, sam
from bloodfilm.training.bundled.describer import WhiteCellClassifier
from bloodfilm.training.files import read_rgb

BATCH_SIZE = 16
MIN_CUTOUT_IOU = 0.75
SAM_CELLS_PER_TYPE = {"pbc": 150, "jhu": 130, "munich": 160, "raabin": 110, "mll_marrow": 50}


def _make_label_image(cell: np.ndarray, cells: corpus.Corpus, row: int) -> np.ndarray:
    density = corpus.to_optical_density(cells.pixels[row], cells.stains[row, 0])
    return cell.astype(np.uint8) + sam.segment_nucleus(cell, density, cells.table.cell_type[row])


def segment_with_sam(cells: corpus.Corpus, data_directory: Path) -> np.ndarray:
    """BCISC's published outlines, and SAM's for a sample of every lab and type."""
    masks = np.zeros(cells.pixels.shape[:3], np.uint8)
    table = cells.table[(cells.table.split == "train") & ~cells.table.cell_type.isin(["artefact", "other"])]
    for row, path in table.path[table.dataset == "bcisc"].items():
        published_mask = read_rgb((data_directory / path.replace("/images/", "/masks/")).with_suffix(".png"))
        published_mask = np.pad(published_mask, ((64, 64), (64, 64), (0, 0)))  # or the crop would continue it as glass
        cell = corpus.crop_centre(published_mask, corpus.SCALES["bcisc"])[..., 0] > 127
        if cell.sum() > 500 and sam.compute_solidity(cell) > 0.88:  # some masks hold two cells
            masks[row] = _make_label_image(cell, cells, row)
    table = table.sample(frac=1, random_state=0)
    rows = table.index[table.groupby(["dataset", "cell_type"]).cumcount() < table.dataset.map(SAM_CELLS_PER_TYPE)]
    segmenter = sam.SamSegmenter()
    for start in range(0, len(rows), sam.GRID**2):
        batch_rows = rows[start : start + sam.GRID**2]
        densities = [corpus.to_optical_density(cells.pixels[row], cells.stains[row, 0]) for row in batch_rows]
        for row, cell in zip(
            batch_rows, segmenter.segment_cells(densities, list(table.cell_type[batch_rows])), strict=True
        ):
            if cell is not None:
                masks[row] = _make_label_image(cell, cells, row)
    return masks


@torch.no_grad()
@torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported())
def segment_with_classifier(net: WhiteCellClassifier, cells: corpus.Corpus, known: np.ndarray) -> np.ndarray:
    """Complete `known` with the classifier's masks, where they are confident and inside the crop."""
    masks = np.array(known)
    rows = np.flatnonzero((cells.table.split == "train") & ~corpus.is_outlined(known))
    left, top, side = compute_square_window(
        corpus.SIZE / 2, corpus.SIZE / 2, augment.SIZE * augment.UM_PER_PX / corpus.UM_PER_PX
    )
    for start in range(0, len(rows), BATCH_SIZE):
        batch_rows = rows[start : start + BATCH_SIZE]
        pixels = np.stack([extract_crop(Photo(cells.pixels[row]), left, top, side, augment.SIZE) for row in batch_rows])
        probabilities = net(torch.from_numpy(pixels))[1].sigmoid().permute(0, 2, 3, 1).numpy()
        for row, probability in zip(batch_rows, probabilities, strict=True):
            cell = probability[..., 0] > 0.5
            uncertain_px = np.count_nonzero(np.abs(probability[..., 0] - 0.5) < 0.3)
            if cell.sum() > cell[1:-1, 1:-1].sum() + 12 or uncertain_px > 2.2 * np.sqrt(4 * np.pi * cell.sum()):
                continue
            large = cv2.resize(probability, (side, side)) > 0.5
            masks[row, top : top + side, left : left + side] = large[..., 0] * (1 + large[..., 1])
    return masks


def segment_cutouts(masks: np.ndarray, cells: corpus.Corpus, data_directory: Path) -> np.ndarray:
    """Give every marrow crop an outline in `masks`: the coarse one, where the classifier's disagrees with it."""
    table = cells.table
    for row, cell in table[table.dataset.isin(cutouts.DATASETS) & (table.split == "train")].iterrows():
        _, coarse = cutouts.load_crop(data_directory, cell, corpus.SIZE, corpus.UM_PER_PX)
        predicted = masks[row] > 0
        if cell.dataset == "cnmc" or (predicted & coarse).sum() < MIN_CUTOUT_IOU * (predicted | coarse).sum():
            masks[row] = coarse * (1 + (masks[row] == 2))
    return masks
