"""Calibration of the bundled model, fitted on the val split."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from bloodfilm.adaptation import calibration
from bloodfilm.evaluation.api import predict_on_threads
from bloodfilm.evaluation.labels.examples import Example
from bloodfilm.evaluation.predictions import PredictionOptions
from bloodfilm.inference.model import Model, build_adapter_input
from bloodfilm.inference.parameters import BlastConfig, Calibration, MixtureConfig, WhiteCellConfig
from bloodfilm.training.bundled import corpus, film_model, qualifying, simulated_labs
from bloodfilm.training.bundled.labelled import SupervisedTask

# Chosen on val, and on labs that no model learns from; docs/training.md gives the reasons.
CALIBRATION = Calibration(
    type_offsets={"artefact": -0.5, "neutrophil": 0.4, "lymphocyte": 0.2, "blast": 0.3},
    possible_blast=0.06,
    doubtful=0.5,
    unfamiliar=0.5,
    second_look=0.7,
    # `film_model.fit_film_model` fits the scores' distributions, the size terms and the alert's margin.
    blasts=BlastConfig(
        unsized_types=("immature_granulocyte", "monocyte"),  # their nuclei are normally as large as a blast's
        marking_factors={},
        training_odds=0.6,
        false_per_reactive=0.2,
        dominant_probability=0.15,
        dominant_marking_probability=0.01,
        min_apl_count=3,
        min_apl_share=0.45,
    ),
    mixture=MixtureConfig(
        min_separation=1.25,
        blast_film_prior=0.3,
        lymphocytosis_prior=0.025,
        max_effective_cells=40,
        score_by_median_nucleus_um2=((29.0, 44.0), (1.6, 0.0)),
        log_odds_by_monocyte_share=((0.15, 0.3), (0.0, 2.0)),
    ),
    white_cells=WhiteCellConfig(detector_weight=1.0),
)
NUCLEATED_SCORE = 0.5  # the detector scores small, dark lymphoblasts far lower
VAL_CELLS_PER_LAB = 1200
SAMPLES_PER_TYPE = 250


def _list_val_examples(cells: corpus.Corpus, data_directory: Path) -> list[Example]:
    table = cells.table[(cells.table.split == "val") & cells.table.dataset.isin(corpus.SCALES)].sample(
        frac=1, random_state=0
    )
    table = table[(table.groupby("dataset").cumcount() < VAL_CELLS_PER_LAB) | (table.granularity != "")]
    return corpus.list_examples(table, data_directory)


def _add_prototypes(model: Model, task: SupervisedTask) -> Model:
    """Compute prototypes from restained samples, since adaptation applies them to other labs."""
    rng = np.random.default_rng(0)
    rows = []
    types = task.targets[task.rows, 0]
    for index in np.unique(types):
        weights = task.probabilities[types == index]
        count = min(SAMPLES_PER_TYPE, 10 * len(weights))
        rows += rng.choice(task.rows[types == index], count, p=weights / weights.sum()).tolist()
    features = [build_adapter_input(model.classifier(task.augmenter.sample_restained(row, rng).pixels)) for row in rows]
    return calibration.add_prototypes(model, np.array(features), task.targets[rows, 0])


def add_film_model(model: Model, films: pd.DataFrame) -> Model:
    """Return `model` with its film-level model fitted to `films`, and that model's validation among its results."""
    results = model.card.results | {
        "film_model_with_each_lab_left_out": film_model.validate_film_model(model.card, films)
    }
    return model.copy_with({}, calibration=film_model.fit_film_model(model.card, films).calibration, results=results)


def calibrate_model(model: Model, task: SupervisedTask, cells: corpus.Corpus, data_directory: Path) -> Model:
    """The model with its temperatures, thresholds, film-level model, prototypes and qualification."""
    model = model.copy_with({}, detector=replace(model.card.detector, nucleated_score=NUCLEATED_SCORE))
    examples = _list_val_examples(cells, data_directory)
    predictions, _ = predict_on_threads(examples, model, PredictionOptions())
    temperatures = calibration.calibrate_temperatures(model, predictions).card.calibration.temperatures
    model = _add_prototypes(model, task).copy_with({}, calibration=replace(CALIBRATION, temperatures=temperatures))
    model = add_film_model(model, simulated_labs.observe_val_films(model, cells))
    return qualifying.qualify_model(model, data_directory)
