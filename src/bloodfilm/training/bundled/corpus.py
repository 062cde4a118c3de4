"""The public single-cell sets, decoded once into an array at one physical scale."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from bloodfilm.domain.vocabulary import ATTRIBUTES, TYPE_HEAD
from bloodfilm.evaluation.labels.examples import Example
from bloodfilm.io.images.slide import Photo, compute_square_window, estimate_background_color, extract_crop
from bloodfilm.training.bundled import cutouts
from bloodfilm.training.files import read_rgb

# The sets that the bundled weights may learn from, and their µm per pixel.
SCALES = {
    "pbc": 0.10,
    "jhu": 0.10,
    "raabin": 0.055,
    "munich": 0.071,
    "mll_marrow": 0.11,
    "bcisc": 0.12,
    "bccd": 0.07,
}
# BCISC's crops are its fields at half size. Both of its scales, and Chula's, are measured from red cells.
FIELD_SCALES = {"bcisc": 0.06, "bccd": 0.07, "chula": 0.18}
UM_PER_PX = 0.125
SIZE = 240
# Cells kept per dataset, split, type and subtype.
MAX_CLASS_SIZE = 2200
MAX_CUTOUT_CLASS_SIZE = 800


@dataclass(frozen=True)
class Corpus:
    """Train and val cells. Test cells never enter it."""

    table: pd.DataFrame
    pixels: np.ndarray  # (n, SIZE, SIZE, 3) uint8, memory-mapped
    stains: np.ndarray  # (n, 3, 3): glass RGB, then optical densities of nucleus and red cells


def find_mislabelled(cells: Corpus) -> pd.Series:
    """JHU's small classes are half debris or bare red cells, and so are its erythroblasts without a dark nucleus."""
    table = cells.table
    pale = cells.stains[:, 1] @ [1, 1, -1] < 1.7
    small = table.cell_type.isin(["platelet", "basophil", "eosinophil"])
    return (table.dataset == "jhu") & (small | (pale & (table.cell_type == "erythroblast")))


def is_outlined(masks: np.ndarray) -> np.ndarray:
    """Which of the (cells, SIZE, SIZE) masks hold an outline."""
    return masks[:, ::4, ::4].any(axis=(1, 2))


def list_examples(table: pd.DataFrame, data_directory: Path) -> list[Example]:
    """Return the rows of a corpus `table` as labelled examples."""
    names = (TYPE_HEAD, "subtype", *ATTRIBUTES)
    return [
        Example(row["path"], {name: row[name] for name in names if row[name]}, data_directory / row["path"])
        for _, row in table.iterrows()
    ]


def read_table(data_directory: Path) -> pd.DataFrame:
    """Train and val rows of cells.csv and of the marrow datasets, with WBCAtt's attributes where it has them."""
    table = pd.read_csv(data_directory / "cells.csv", dtype=str)
    table = table[table.dataset.isin(SCALES) & (table.split != "test")]
    labels = pd.concat(
        pd.read_csv(data_directory / "wbcatt" / f"pbc_attr_v1_{split}.csv") for split in ("train", "val")
    )
    labels["path"] = labels.path.str.replace("PBC_dataset_normal_DIB", "pbc")
    table = _relabel_jhu(table.merge(labels[["path", *ATTRIBUTES]], on="path", how="left").fillna(""), data_directory)
    table.loc[(table.dataset == "munich") & (table.cell_type == "blast"), "subtype"] = "myeloblast"
    marrow = cutouts.read_table(data_directory).query("split != 'test'")
    table = pd.concat([table, marrow.assign(**dict.fromkeys(ATTRIBUTES, ""))], ignore_index=True)
    ranks = table.sample(frac=1, random_state=0).groupby(["dataset", "split", "cell_type", "subtype"]).cumcount()
    is_capped_cutout = table.dataset.isin(cutouts.DATASETS) & (
        (table.dataset != "erlangen") | (table.cell_type != "blast")
    )
    return table[ranks.sort_index() < np.where(is_capped_cutout, MAX_CUTOUT_CLASS_SIZE, MAX_CLASS_SIZE)].reset_index(
        drop=True
    )


def _read_jhu_diagnoses(data_directory: Path) -> pd.Series:
    """Return "APL" or "AML" by JHU patient id."""
    return pd.read_csv(data_directory / "jhu_diagnoses" / "master.csv", index_col="Patient_ID").Diagnosis


def _relabel_jhu(table: pd.DataFrame, data_directory: Path) -> pd.DataFrame:
    """Apply the rule that abnormal promyelocytes and promonocytes count as blasts, and derive blast subtypes."""
    is_jhu = table.dataset == "jhu"
    has_apl = is_jhu & (table.group.map(_read_jhu_diagnoses(data_directory)) == "APL")
    is_blast = is_jhu & ((table.cell_type == "blast") | (table.subtype == "promonocyte"))
    table.loc[is_blast, ["cell_type", "subtype"]] = "blast", "myeloblast"
    is_abnormal = has_apl & (is_blast | (table.subtype == "promyelocyte"))
    table.loc[is_abnormal, ["cell_type", "subtype"]] = "blast", "abnormal_promyelocyte"
    table.loc[table.subtype == "plasma_cell", ["cell_type", "subtype"]] = "plasma_cell", ""
    return table


def crop_centre(pixels: np.ndarray, um_per_px: float) -> np.ndarray:
    return extract_crop(
        Photo(pixels),
        *compute_square_window(pixels.shape[1] / 2, pixels.shape[0] / 2, SIZE * UM_PER_PX / um_per_px),
        SIZE,
    )


def to_optical_density(pixels: np.ndarray, glass: np.ndarray) -> np.ndarray:
    """Optical density against bare glass, softened near black, where noise would dominate."""
    return np.log((glass.astype(np.float32) + 8) / (pixels.astype(np.float32) + 8))


def estimate_stain(pixels: np.ndarray) -> np.ndarray:
    """Glass colour and the densities of the central nucleus and of the red cells around it."""
    glass = np.array(estimate_background_color(pixels), np.float32)
    small = to_optical_density(cv2.resize(pixels, (48, 48), interpolation=cv2.INTER_AREA), glass)
    radius = np.hypot(*(np.indices((48, 48)) - 23.5))
    inner = small[radius < 9]
    outer = small[radius > 16]
    nucleus = inner[inner[:, 1] >= np.quantile(inner[:, 1], 0.7)].mean(axis=0)
    low, high = np.quantile(outer[:, 1], [0.6, 0.85])
    return np.stack([glass, nucleus, outer[(outer[:, 1] >= low) & (outer[:, 1] <= high)].mean(axis=0)])


def load_pixels(data_directory: Path, cell: pd.Series) -> np.ndarray:
    """Return the (SIZE, SIZE, 3) crop of the table row `cell`."""
    if cell.dataset in cutouts.DATASETS:
        return cutouts.load_crop(data_directory, cell, SIZE, UM_PER_PX)[0]
    return crop_centre(read_rgb(data_directory / cell.path), SCALES[cell.dataset])


def load_corpus(data_directory: Path, work_directory: Path) -> Corpus:
    """Load the corpus, decoding it into `work_directory` on first use."""
    table = read_table(data_directory)
    if not (work_directory / "stains.npy").exists():
        work_directory.mkdir(parents=True, exist_ok=True)
        pixels = np.lib.format.open_memmap(work_directory / "pixels.npy", "w+", np.uint8, (len(table), SIZE, SIZE, 3))
        for row, (_, cell) in enumerate(table.iterrows()):
            pixels[row] = load_pixels(data_directory, cell)
        pixels.flush()
        np.save(work_directory / "stains.npy", [estimate_stain(image) for image in pixels])
    return Corpus(table, np.load(work_directory / "pixels.npy", mmap_mode="r"), np.load(work_directory / "stains.npy"))
