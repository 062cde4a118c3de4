"""The blast alert is a verdict on the film, and a mark is a request to look at a cell."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bloodfilm.domain.cells import Cells, WhiteCells
from bloodfilm.domain.details import Details
from bloodfilm.inference.parameters import BlastConfig
from bloodfilm.white_cells.blasts import apply_film_context
from bloodfilm.white_cells.conclusion import CountingConfig, compute_differential


def build_rows(number, cell_type, blast=0.001, nucleus_um2=60, **columns):
    """Cells as the machine reports them."""
    is_marked = blast >= 0.06
    is_unidentified = is_marked and cell_type != "blast"
    row = {
        "best_guess": cell_type,
        "cell_type": "unidentified" if is_unidentified else cell_type,
        "reason": "possible blast" if is_unidentified else "",
        "possible_blast": is_marked,
        "blast_probability": blast,
        "confidence": max(blast, 1 - blast),
        "nucleus_area_um2": nucleus_um2,
    }
    return [row | columns] * number


def count_rows(rows, knows_blasts=True):
    table = apply_film_context(Cells.from_rows(rows), BlastConfig())
    unknown = np.zeros((len(table), 0))
    return compute_differential("s", WhiteCells(table, (), unknown, unknown, knows_blasts), Details(), CountingConfig())


NORMAL = (
    build_rows(64, "neutrophil", nucleus_um2=52)
    + build_rows(30, "lymphocyte")
    + build_rows(6, "monocyte", nucleus_um2=100)
)
LYMPHOCYTOSIS = build_rows(17, "neutrophil", nucleus_um2=52) + build_rows(83, "lymphocyte")
CONFIDENT_BLAST = {"blast": 0.97, "nucleus_um2": 120}


@pytest.mark.parametrize(
    ("rows", "alert", "to_check"),
    [
        (NORMAL, False, 0),
        (NORMAL + build_rows(12, "lymphocyte", 0.2), False, 12),
        (NORMAL + build_rows(1, "blast", **CONFIDENT_BLAST), False, 1),
        (NORMAL + build_rows(2, "blast", **CONFIDENT_BLAST), True, 2),
        (NORMAL * 20 + build_rows(4, "blast", **CONFIDENT_BLAST), False, 4),
        (NORMAL * 20 + build_rows(20, "blast", **CONFIDENT_BLAST), True, 20),
        (LYMPHOCYTOSIS + build_rows(3, "blast", **CONFIDENT_BLAST), False, 3),
        (LYMPHOCYTOSIS + build_rows(4, "blast", **CONFIDENT_BLAST), True, 4),
        (build_rows(1, "blast", **CONFIDENT_BLAST), True, 1),
        (NORMAL + build_rows(3, "blast", 0.75, nucleus_um2=110), True, 3),
        (NORMAL + build_rows(3, "blast", 0.75, nucleus_um2=62), False, 3),
        (
            NORMAL + build_rows(30, "lymphocyte", subtype="reactive") + build_rows(3, "blast", **CONFIDENT_BLAST),
            False,
            3,
        ),
        (
            NORMAL + build_rows(30, "lymphocyte", subtype="reactive") + build_rows(15, "blast", **CONFIDENT_BLAST),
            True,
            15,
        ),
        (build_rows(30, "lymphocyte", 0.3) + build_rows(60, "blast", 0.6), True, 90),
    ],
)
def test_alert_depends_on_suspect_count_confidence_size_and_context(rows, alert, to_check):
    result = count_rows(rows)
    assert (result.blast_alert, result.cells_to_check) == (alert, to_check)
    assert any(flag.level == "blast" for flag in result.flags) == alert


def test_low_probability_cell_is_marked_only_if_blasts_dominate():
    faint = build_rows(4, "lymphocyte", 0.03)
    assert count_rows(NORMAL + faint + build_rows(5, "blast", **CONFIDENT_BLAST)).cells_to_check == 5
    assert count_rows(NORMAL + faint + build_rows(90, "blast", **CONFIDENT_BLAST)).cells_to_check == 94


def test_alert_is_scale_invariant():
    film = NORMAL + build_rows(3, "blast", 0.75, nucleus_um2=62)
    assert not count_rows([row | {"nucleus_area_um2": 2 * row["nucleus_area_um2"]} for row in film]).blast_alert


@given(st.integers(0, 30), st.floats(0, 1))
def test_confirmed_blast_raises_alert(films, probability):
    confirmed = build_rows(1, "lymphocyte", probability)[0] | {"cell_type": "blast", "reason": "", "reviewed": True}
    result = count_rows([*NORMAL * films, confirmed])
    assert result.blast_alert
    assert result.flags[0].text == "1 blast"


def test_retyping_suspects_clears_alert():
    cleared = build_rows(5, "blast", **CONFIDENT_BLAST)[0] | {"cell_type": "monocyte", "reviewed": True}
    result = count_rows(NORMAL + [cleared] * 5)
    assert (result.blast_alert, result.cells_to_check, result.flags) == (False, 0, [])


def test_suspect_marked_unidentified_stays_undecided():
    left_open = build_rows(1, "blast", **CONFIDENT_BLAST)[0] | {"cell_type": "unidentified", "reviewed": True}
    result = count_rows(NORMAL + [left_open] * 5)
    assert (result.blast_alert, result.cells_to_check) == (True, 5)


def test_film_without_alert_notes_undecided_cells_and_counts_no_blasts():
    result = count_rows(NORMAL + build_rows(3, "blast", 0.6))
    assert [flag.text for flag in result.flags] == ["3 cells to check before blasts can be ruled out"]
    assert result["blast"].count == 0
    assert result["lymphocyte"].value == pytest.approx(100 * 33 / 103, abs=0.5)
    assert result["blast"].high > 100 * 3 / 103


def test_model_without_blast_type_raises_flag():
    assert count_rows(NORMAL, knows_blasts=False).flags[0].code == "no_blast_type"
