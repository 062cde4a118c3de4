"""Groups of similar white cells, and suggestions that follow a reviewer's decisions."""

import csv

import numpy as np
import pytest

from bloodfilm.domain.cells import Cells, ClassifierOutputs
from bloodfilm.white_cells.grouping import (
    add_group_columns,
    compute_features,
    compute_group_ids,
    compute_outlier_scores,
    find_smaller_cluster,
    suggest_types,
)

pytest_plugins = ["app_fixtures"]
TYPES = ("neutrophil", "lymphocyte", "blast")


def create_embeddings(sizes, seed=0):
    """Return noisy points around one axis per population, and each point's population."""
    populations = np.repeat(np.arange(len(sizes)), sizes)
    noise = np.random.default_rng(seed).normal(0, 0.05, (len(populations), 16))
    return (np.eye(16)[populations] + noise).astype(np.float32), populations


def create_film(decisions):
    """Three populations of 20 cells. The classifier calls the first neutrophils, and both others lymphocytes."""
    embeddings, populations = create_embeddings([20, 20, 20])
    probabilities = np.array([[0.9, 0.07, 0.03], [0.02, 0.8, 0.18], [0.02, 0.8, 0.18]])[populations]
    rows = [
        {"cell_id": str(row), "best_guess": name, "cell_type": decisions.get(row, name), "reviewed": row in decisions}
        for row, name in enumerate(TYPES[index] for index in probabilities.argmax(axis=1))
    ]
    return Cells.from_rows(rows), ClassifierOutputs(TYPES, probabilities, embeddings)


@pytest.mark.parametrize(("seed", "sizes"), list(enumerate([(20, 8, 4), (90, 30, 5, 3), (12_000, 7000, 1000)])))
def test_no_group_mixes_populations_and_groups_are_numbered_by_size(seed, sizes):
    embeddings, populations = create_embeddings(sizes, seed)
    group_ids = compute_group_ids(embeddings, np.zeros(len(embeddings), bool))
    assert len(set(zip(group_ids, populations, strict=True))) == group_ids.max() <= 8
    assert np.all(np.diff(np.bincount(group_ids)[1:]) <= 0)


@pytest.mark.parametrize("embeddings", [np.ones((50, 4)), np.full((50, 4), np.nan), np.ones((50, 0)), np.ones((0, 4))])
def test_equal_or_missing_embeddings_form_one_group(embeddings):
    cells = Cells.from_columns({}, len(embeddings))
    features = compute_features(cells, ClassifierOutputs((), np.ones((len(cells), 0)), embeddings))
    group_ids = compute_group_ids(features, cells["possible_blast"])
    assert group_ids.tolist() == [1] * len(embeddings)
    assert not find_smaller_cluster(features).any()
    assert compute_outlier_scores(embeddings, group_ids) == pytest.approx(0, abs=1e-6)


def test_nuclear_area_separates_equal_embeddings_and_possible_blasts_come_first():
    is_blast = np.arange(30) >= 20
    cells = Cells.from_columns({"nucleus_area_um2": np.where(is_blast, 130.0, 55.0), "possible_blast": is_blast}, 30)
    features = compute_features(cells, ClassifierOutputs((), np.ones((30, 0)), np.ones((30, 4))))
    assert compute_group_ids(features, is_blast).tolist() == [2] * 20 + [1] * 10


def test_outliers_score_highest_and_are_split_off():
    embeddings, populations = create_embeddings([30, 3])
    assert set(np.argsort(-compute_outlier_scores(embeddings, np.ones(33, int)))[:3]) == {30, 31, 32}
    assert find_smaller_cluster(embeddings).tolist() == (populations == 1).tolist()


def test_duplicate_shares_group_of_counted_row_and_runner_up_is_second_likeliest():
    cells, outputs = create_film({})
    outputs.probabilities[1] = np.nan
    grouped = add_group_columns(cells, outputs, np.array([*range(59), 0]))
    assert grouped["group_id"][59] == grouped["group_id"][0] != grouped["group_id"][58]
    assert grouped["runner_up"][[0, 1, 30]].tolist() == ["lymphocyte", "", "blast"]


@pytest.mark.parametrize("cell_type", ["blast", "hairy_cell"])
def test_decisions_change_suggestions_of_similar_cells_only(cell_type):
    suggestions = suggest_types(*create_film({40: cell_type, 41: cell_type}))
    assert suggestions.tolist() == ["neutrophil"] * 20 + ["lymphocyte"] * 20 + [cell_type] * 20


@pytest.mark.parametrize("state", ["dropped", "unidentified"])
def test_dropped_and_unidentified_cells_change_no_suggestion(state):
    cells, outputs = create_film(dict.fromkeys(range(40, 50), state))
    assert set(suggest_types(cells, outputs)[50:]) == {"lymphocyte"}


def test_cells_csv_has_groups_and_runners_up(two_patients):
    with (two_patients / "cells.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert {row["group_id"] for row in rows} == {"1"}  # films this small have one group
    assert all(row["runner_up"] not in ("", row["best_guess"]) for row in rows)
