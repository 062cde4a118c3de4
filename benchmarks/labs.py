"""Each lab's labelled cells as `bloodfilm analyze` stores them, from which films of any make-up can be put together."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from common import run_bloodfilm

from bloodfilm.domain.cells import Cells, WhiteCells
from bloodfilm.domain.counts import Differential
from bloodfilm.domain.details import Details
from bloodfilm.domain.observation import ImageRecord
from bloodfilm.services.conclusion.specimen import conclude_all
from bloodfilm.services.conclusion.white_cells import classify_detections
from bloodfilm.store.images import StoredCells
from bloodfilm.store.store import Store
from bloodfilm.white_cells.blasts import apply_film_context
from bloodfilm.white_cells.conclusion import CountingConfig, compute_differential

PHONE_TYPES = (
    *("neutrophil", "basophil", "blast", "eosinophil", "lymphocyte", "monocyte", "neutrophil"),
    *["immature_granulocyte"] * 3,
)


@dataclass(frozen=True)
class LabelledLab:
    """The arrays and tables have a row per labelled cell that was found."""

    store: Store
    images: list[ImageRecord]
    stored: StoredCells
    reported: Cells  # as in cells.csv
    types: np.ndarray
    subtypes: np.ndarray

    def count_film(self, rows: np.ndarray) -> Differential:
        """The count of a specimen of these cells. A cell that is drawn twice counts twice."""
        cells, outputs = classify_detections(
            self.stored.take(rows), self.images, self.store.models, np.ones(len(rows), bool), {}
        )
        calibration = self.store.models.get_card(self.stored.models[0]).calibration
        cells = apply_film_context(cells, calibration.blasts)
        film = WhiteCells(cells, outputs.types, outputs.probabilities, outputs.embeddings)
        return compute_differential("", film, Details(), CountingConfig(), calibration=calibration)

    def find_rows(self, name: str) -> np.ndarray:
        """Of a type or subtype. Reactive lymphocytes are not among the lymphocytes."""
        return np.flatnonzero(((self.types == name) & (self.subtypes != "reactive")) | (self.subtypes == name))


def _load_or_analyze(source: Path, out: Path, *options: object) -> tuple[Store, list[ImageRecord], Cells]:
    """An analysis that `out` already holds is used again."""
    if not (out / "cells.csv").exists():
        run_bloodfilm("analyze", source, "-o", out, *options)
    store = Store(out)
    analysis = conclude_all(store)
    return store, analysis.images, analysis.cells


def _build_lab(
    store: Store, images: list[ImageRecord], cells: Cells, types: list[str], subtypes: list[str]
) -> LabelledLab:
    parts = [vars(store.images.load_cells(specimen.id)) for specimen in store.specimens.list_all()]
    stored = StoredCells(**{name: np.concatenate([part[name] for part in parts]) for name in parts[0]})
    stored = stored.take(pd.Index(stored.cell_ids).get_indexer(cells["cell_id"]))
    return LabelledLab(store, images, stored, cells, np.array(types, object), np.array(subtypes, object))


def load_crop_lab(table: pd.DataFrame, work_directory: Path, *options: object) -> LabelledLab:
    """Rows of `common.cells`, with a specimen per patient."""
    names = [f"{number:05}{Path(path).suffix}" for number, path in enumerate(table.path)]
    if not (work_directory / "crops").exists():
        for path, patient, name in zip(table.path, table.group, names, strict=True):
            (directory := work_directory / "crops" / (patient if patient.startswith("Patient") else "all")).mkdir(
                0o777, True, True
            )
            shutil.copyfile(path, directory / name)
    store, images, cells = _load_or_analyze(work_directory / "crops", work_directory / "out", "--single-cell", *options)
    labels = table.set_axis(names).loc[[Path(image).name for image in cells["image"]]]
    return _build_lab(store, images, cells, list(labels.cell_type), list(labels.subtype))


def load_phone_lab(data_directory: Path, work_directory: Path, *options: object) -> LabelledLab:
    """All its fields as one specimen. A cell has the label of the box that it fills best."""
    store, images, cells = _load_or_analyze(data_directory / "phone" / "images", work_directory / "out", *options)
    types = {}
    for image in images:
        rows = np.flatnonzero(cells["image"] == image.image)
        centres = cells.boxes[rows].reshape(-1, 2, 2).mean(axis=1) / (image.width, image.height)
        for label, *box in np.loadtxt(data_directory / "phone" / "labels" / f"{Path(image.image).stem}.txt", ndmin=2):
            away = (np.abs(centres - box[:2]) / box[2:]).max(axis=1)  # in widths of the box
            if away.min(initial=1) < 0.3:
                types[rows[away.argmin()]] = PHONE_TYPES[int(label)]
    return _build_lab(store, images, cells.take(list(types)), list(types.values()), [""] * len(types))
