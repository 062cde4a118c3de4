"""The card's `results`, which depend on the classifier's weights: the annotation qualification and attribute table."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd

from bloodfilm.annotation import qualification
from bloodfilm.domain.vocabulary import ATTRIBUTES, MATURE, TYPE_HEAD, WHITE
from bloodfilm.evaluation.api import predict_on_threads
from bloodfilm.evaluation.labels import reader
from bloodfilm.evaluation.labels.examples import Example
from bloodfilm.evaluation.predictions import Prediction, PredictionOptions
from bloodfilm.inference.model import Model
from bloodfilm.training.bundled import corpus
from bloodfilm.white_cells import reasoning

BASIS = "WBCAtt's val split, with its second reading as the bar"
# WBCAtt labels the attributes of the mature types only. For these types, the classifier's predictions stand in.
MODEL_LABELLED_TYPES = (*(name for name in WHITE if name not in MATURE), "erythroblast")
MIN_CELLS_PER_TYPE = 20
MAX_CELLS_PER_LAB = 150  # of each type that PBC lacks


def _compute_bars(data_directory: Path, training_examples: list[Example]) -> dict[str, float]:
    """Return the agreement between WBCAtt's two readings, per attribute."""
    directory = data_directory / "wbcatt"
    first = [*training_examples, *reader.read_examples(directory / "pbc_attr_v1_val.csv")]
    second = reader.read_examples(directory / "re-annotation" / "pbc_attr_reannotations.csv", data_directory)
    return qualification.compute_agreement_bars(first, second) | {TYPE_HEAD: qualification.MAX_BAR}


def _qualify_heads(cells: list[Prediction], bars: dict[str, float]) -> qualification.QualificationTrial:
    heads = {}
    for head, bar in sorted(bars.items()):
        labelled = [cell for cell in cells if head in cell.example.labels]
        labels = [cell.example.labels[head] for cell in labelled]
        confidence = np.array([max(cell.probabilities[head].values()) for cell in labelled])
        is_correct = np.array([cell.get_top_value(head) for cell in labelled]) == labels
        heads[head] = qualification.qualify_head(confidence, is_correct, bar, labels)
    return qualification.QualificationTrial.from_cells(BASIS, heads, cells)


def _fit_frequencies(training_examples: list[Example], cells: list[Prediction]) -> reasoning.FrequencyTable:
    rows = [(example.cell_type, example.labels) for example in training_examples]
    counts = Counter(cell.example.cell_type for cell in cells)
    rows += [
        (cell_type, {name: cell.get_top_value(name) for name in ATTRIBUTES})
        for cell in cells
        if (cell_type := cell.example.cell_type) in MODEL_LABELLED_TYPES and counts[cell_type] >= MIN_CELLS_PER_TYPE
    ]
    return reasoning.fit_frequencies(rows)


def qualify_model(model: Model, data_directory: Path) -> Model:
    """Return `model` with both results fitted on the val split. Its identity does not change."""
    table = corpus.read_table(data_directory).query("split == 'val'").sample(frac=1, random_state=0)
    pbc = table[table.dataset == "pbc"]
    others = table[table.dataset.isin(corpus.SCALES) & table.cell_type.isin({*MODEL_LABELLED_TYPES} - {*pbc.cell_type})]
    others = others.groupby(["dataset", "cell_type"]).head(MAX_CELLS_PER_LAB)

    def predict_rows(rows: pd.DataFrame, thorough: bool) -> list[Prediction]:
        examples = corpus.list_examples(rows, data_directory)
        return predict_on_threads(examples, model, PredictionOptions(thorough=thorough))[0]

    pbc_cells = predict_rows(pbc, thorough=True)  # as `annotate` predicts
    training_examples = reader.read_examples(data_directory / "wbcatt" / "pbc_attr_v1_train.csv")
    results = {
        qualification.CARD_KEY: asdict(_qualify_heads(pbc_cells, _compute_bars(data_directory, training_examples))),
        reasoning.CARD_KEY: _fit_frequencies(training_examples, pbc_cells + predict_rows(others, thorough=False)),
    }
    return model.copy_with({}, results=model.card.results | results)
