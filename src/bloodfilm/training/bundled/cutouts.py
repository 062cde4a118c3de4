"""Marrow datasets whose crops have little or no background: Erlangen, PCMMD and C-NMC.

Training always pastes these cells onto another lab's blood film, so that the background does not identify the dataset.
"""

from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from bloodfilm.io.images.slide import estimate_background_color
from bloodfilm.training.datasets.splits import get_red_cell_split
from bloodfilm.training.files import read_rgb

DATASETS = ("erlangen", "pcmmd", "cnmc")
ERLANGEN_UM_PER_PX = 0.11
ERLANGEN_CROP_RATIO = 1.2  # the square crop's side over the bounding box's longer side
# Estimated from typical cell diameters: these two datasets state no scale.
CNMC_UM_PER_PX = 0.058
PCMMD_CROP_UM = (13.0, 18.0)
BACKGROUND_RGB = (236, 236, 240)
MIN_BACKGROUND_LEVEL = 170
# Erlangen's class names as "type" or "type/subtype". Classes that are absent from blood or ambiguous are omitted.
ERLANGEN_LABELS = {
    "lymphocytic_blast": "blast/lymphoblast",
    "myelocytic_blast": "blast/myeloblast",
    "monocytic_blast": "blast/myeloblast",
    "promonocyte": "blast/myeloblast",
    "unknown_blast": "blast",
    "lymphocyte": "lymphocyte",
    "lymphoidocyte": "lymphocyte",
    "plasma_cell": "plasma_cell",
    "monocyte": "monocyte",
    "segmented_neutrophil": "neutrophil/segmented",
    "neutrophilic_band": "neutrophil",
    "neutrophilic_metamyelocyte": "immature_granulocyte/metamyelocyte",
    "neutrophilic_myelocyte": "immature_granulocyte/myelocyte",
    "degranulated_neutrophilic_myelocyte": "immature_granulocyte/myelocyte",
    "promyelocyte": "immature_granulocyte/promyelocyte",
    "segmented_eosinophil": "eosinophil",
    "eosinophilic_band": "eosinophil",
    "segmented_basophil": "basophil",
    "proerythroblast": "erythroblast/proerythroblast",
    "basophilic_erythroblast": "erythroblast/basophilic",
    "polychromatic_erythroblast": "erythroblast/polychromatic",
    "orthochromatic_erythroblast": "erythroblast/orthochromatic",
    "giant_platelet": "platelet",
    "thrombocyte_aggregate": "platelet",
    "erythrocyte": "artefact",
}
COLUMNS = ["dataset", "path", "split", "cell_type", "subtype", "group", "width_um", "height_um"]


def read_erlangen(data_directory: Path) -> pd.DataFrame:
    """Return the labelled Erlangen crops of every split, with each bounding box's size times ERLANGEN_CROP_RATIO."""
    table = pd.read_csv(data_directory / "erlangen" / "cell_metadata.csv", low_memory=False)
    table = table[(table.extraction_status == "valid") & table.original_cell_label.isin(ERLANGEN_LABELS)]
    labels = table.original_cell_label.map(ERLANGEN_LABELS).str.partition("/")
    stems = table.cell_id.str.extract(r"^(\w+?_\d{5})_")[0]
    um_per_box_px = ERLANGEN_CROP_RATIO * ERLANGEN_UM_PER_PX
    return table.assign(
        dataset="erlangen",
        path="erlangen/" + table.original_cell_label + "/" + stems + ".png",
        cell_type=labels[0],
        subtype=labels[2],
        group=table.patient_id,
        width_um=table.width * um_per_box_px,
        height_um=table.height * um_per_box_px,
    )[COLUMNS]


def _read_pcmmd(data_directory: Path) -> pd.DataFrame:
    paths = sorted(data_directory.glob("pcmmd/segmentation/plasma cells/images/*.jpg"))
    sides_um = np.random.default_rng(0).uniform(*PCMMD_CROP_UM, len(paths))
    rows = []
    for path, side_um in zip(paths, sides_um, strict=True):
        photo = path.stem.rpartition("_p_")[0]
        relative_path = path.relative_to(data_directory).as_posix()
        rows.append(("pcmmd", relative_path, get_red_cell_split(photo), "plasma_cell", "", photo, side_um, np.nan))
    return pd.DataFrame(rows, columns=COLUMNS)


def _read_cnmc(data_directory: Path) -> pd.DataFrame:
    rows = []
    for path in sorted(data_directory.glob("cnmc/train/*/*/*.bmp")):
        labels = ("blast", "lymphoblast") if path.parent.name == "all" else ("lymphocyte", "")
        relative_path = path.relative_to(data_directory).as_posix()
        rows.append(("cnmc", relative_path, "train", *labels, path.name.split("_")[1], 450 * CNMC_UM_PER_PX, np.nan))
    return pd.DataFrame(rows, columns=COLUMNS)


def read_table(data_directory: Path) -> pd.DataFrame:
    """Return one row of COLUMNS per crop. `height_um` is NaN where the dataset has no bounding boxes."""
    return pd.concat([read(data_directory) for read in (read_erlangen, _read_pcmmd, _read_cnmc)], ignore_index=True)


def load_crop(data_directory: Path, cell: pd.Series, size: int, um_per_px: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the crop at `um_per_px`, padded to (size, size, 3), and a coarse (size, size) boolean mask of its cell."""
    pixels = read_rgb(data_directory / cell.path)
    if cell.dataset == "erlangen":
        sides_um = np.full(2, max(cell.width_um, cell.height_um))
        radii = np.array([cell.height_um, cell.width_um]) / sides_um / (2 * ERLANGEN_CROP_RATIO)
    else:
        sides_um = cell.width_um * np.array([len(pixels) / pixels.shape[1], 1])
        radii = np.full(2, 0.48)
    height, width = (min(size, round(side_um / um_per_px)) for side_um in sides_um)
    background = np.array(BACKGROUND_RGB, np.uint8)
    if cell.dataset == "cnmc":  # segmented onto black
        foreground = pixels.any(axis=2)
        pixels[~foreground] = background
    else:
        rows, columns = np.indices(pixels.shape[:2]) / np.reshape(pixels.shape[:2], (2, 1, 1)) - 0.5
        foreground = np.hypot(rows / radii[0], columns / radii[1]) < 1
        if (
            min(brightest := estimate_background_color(pixels)) > MIN_BACKGROUND_LEVEL
        ):  # packed marrow shows no background
            background = np.array(brightest, np.uint8)
    top, left = (size - height) // 2, (size - width) // 2
    window = np.s_[top : top + height, left : left + width]
    padded = np.full((size, size, 3), background)
    padded[window] = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
    mask = np.zeros((size, size), bool)
    mask[window] = cv2.resize(foreground.astype(np.float32), (width, height), interpolation=cv2.INTER_AREA) > 0.5
    return padded, mask
