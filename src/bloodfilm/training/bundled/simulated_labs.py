"""Val patients' cells, each patient as published and as simulated labs would show all of that patient's cells."""

from collections.abc import Iterator

import cv2
import numpy as np
import pandas as pd
from numpy.random import Generator

from bloodfilm.domain.vocabulary import WHITE
from bloodfilm.inference.model import Model
from bloodfilm.training.bundled import augment, corpus, stain

# Simulated labs per patient. PBC, Raabin, Munich and MLL name no patients, so each of them counts as one.
LAB_COUNTS = {"jhu": 3, "erlangen": 1, "mll_marrow": 6, "munich": 3, "pbc": 8, "raabin": 8}
MAX_CELLS_PER_TYPE = {"blast": 30, "lymphocyte": 30, "neutrophil": 12}
DEFAULT_MAX_CELLS = 6
MIN_PATIENT_CELL_COUNT = 15
LOG_ZOOM_SD = 0.1  # the error of a scale that is estimated from red cells


def _simulate_lab(cells: corpus.Corpus, rows: np.ndarray, rng: Generator) -> Iterator[np.ndarray]:
    """Yield the classifier's inputs for `rows`, all with one random spreading, stain and camera."""
    is_thick = rng.random() < augment.THICK_AREA_PROBABILITY
    zoom = rng.uniform(*augment.THICK_AREA_ZOOM) if is_thick else np.exp(rng.normal(0, LOG_ZOOM_SD))
    hosts = np.flatnonzero(cells.table.dataset.isin(corpus.SCALES))
    target = stain.perturb_stain(cells.stains[rng.choice(hosts), 1:], rng)
    target *= rng.uniform(*augment.THICK_AREA_DENSITY_GAIN) if is_thick else 1
    matrix = stain.compute_transfer_matrix(np.median(cells.stains[rows, 1:], axis=0), target)
    camera_seed = rng.integers(2**32)
    for row in rows:
        pixels = augment.warp_image(cells.pixels[row], augment.sample_affine_matrix(augment.CENTRE, zoom, rng))
        density = cv2.transform(corpus.to_optical_density(pixels, cells.stains[row, 0]), matrix)
        camera_rng = np.random.default_rng(camera_seed)
        yield stain.simulate_camera(stain.render_densities(density, camera_rng), camera_rng)


def _observe_crop(model: Model, pixels: np.ndarray) -> dict[str, object]:
    outputs = model.classifier(pixels)
    cell_share, nucleus_share = (outputs["masks"] > 0).mean(axis=(1, 2))
    return {
        "logits": outputs["logits"],
        "nucleus_area_um2": nucleus_share * model.card.window_um**2 or np.nan,
        "nc_ratio": min(1.0, nucleus_share / cell_share) if cell_share else np.nan,
    }


def observe_val_films(model: Model, cells: corpus.Corpus) -> pd.DataFrame:
    """Return a row per white cell and film, with the classifier's outputs.

    Each film is a sample of one patient's cells. `weight` is the number of the patient's cells that a row stands for.
    """
    table = cells.table
    table = table[(table.split == "val") & table.dataset.isin(LAB_COUNTS) & table.cell_type.isin(WHITE)]
    table = table[~corpus.find_mislabelled(cells)[table.index]]
    table = table.assign(patient=table.group.where(table.dataset.isin(["jhu", "erlangen"]), table.dataset))
    rng = np.random.default_rng(0)
    films = []
    for _, patient in table.groupby(["dataset", "patient"]):
        for index in range(1 + LAB_COUNTS[patient.dataset.iloc[0]] if len(patient) >= MIN_PATIENT_CELL_COUNT else 0):
            shuffled = patient.sample(frac=1, random_state=index)
            limits = shuffled.cell_type.map(MAX_CELLS_PER_TYPE).fillna(DEFAULT_MAX_CELLS)
            by_type = shuffled.groupby("cell_type")
            film = shuffled.assign(weight=np.maximum(1, by_type.path.transform("size") / limits))
            film = film.loc[by_type.cumcount() < limits, ["dataset", "patient", "cell_type", "weight"]]
            rows = film.index.to_numpy()
            published = (
                augment.warp_image(cells.pixels[row], augment.sample_affine_matrix(augment.CENTRE, 1, rng))
                for row in rows
            )
            crops = _simulate_lab(cells, rows, rng) if index else published
            outputs = pd.DataFrame([_observe_crop(model, crop) for crop in crops], index=rows)
            films.append(film.join(outputs).assign(film=len(films), is_simulated=bool(index)))
    return pd.concat(films, ignore_index=True)
