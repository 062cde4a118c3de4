"""The differential and its flags. tests/test_count_blasts.py has the blast alert."""

from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bloodfilm.domain.cells import Cells, WhiteCells
from bloodfilm.domain.confidence_intervals import compute_confidence_limits
from bloodfilm.domain.counts import Differential, GradeRule, ReferenceInterval
from bloodfilm.domain.details import Details
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.vocabulary import PARENTS, TYPES, WHITE
from bloodfilm.services.review.lab_settings import build_default_rules_text
from bloodfilm.white_cells.conclusion import CountingConfig, compute_differential, compute_manual_differential
from bloodfilm.white_cells.rules import RuleError, apply_rule_tables, apply_rules_file, apply_rules_text

RULE = {"text": "Mine", "count": ["blast"], "above": 1}
OLD_RULES = Path(__file__).parent / "fixtures" / "format-1" / "flags.toml"
NORMAL = {"neutrophil": 60, "lymphocyte": 30, "monocyte": 6, "eosinophil": 3, "basophil": 1}
NO_DETAILS = Details()
CHILD = Details(birth_date="2020-01-01", collected="2022-01-01")


def build_reviewed_rows(**numbers):
    """Cells whose type or subtype a person has given."""
    return [
        ({"cell_type": PARENTS.get(name, name), "subtype": name * (name in PARENTS), "reviewed": True}, {})
        for name, number in numbers.items()
        for _ in range(number)
    ]


def build_uncertain_rows(number, reason="doubtful", **probabilities):
    guess = max(probabilities, key=probabilities.get)
    row = {"cell_type": "unidentified", "best_guess": guess, "confidence": probabilities[guess], "reason": reason}
    return [(row | {"blast_probability": probabilities.get("blast", 0)}, probabilities)] * number


def build_film(cells):
    probabilities = np.array(
        [[custom.get(name, 0) if custom else np.nan for name in TYPES] for _, custom in cells], float
    )
    table = Cells.from_rows(row for row, _ in cells)
    return WhiteCells(table, TYPES, probabilities.reshape(-1, len(TYPES)), np.full((len(cells), 4), np.nan))


def count_rows(cells, details=NO_DETAILS, **counting):
    return compute_differential("s", build_film(cells), details, CountingConfig(**counting))


def list_flag_codes(result):
    return [flag.code for flag in result.flags]


def parse_rules(text, tmp_path):
    (tmp_path / "f.toml").write_text(text)
    return apply_rules_file(CountingConfig(), tmp_path / "f.toml")


@pytest.mark.parametrize(
    ("hits", "total", "expected"), [(0, 100, (0, 3.6)), (5, 100, (1.6, 11.3)), (100, 200, (42.9, 57.1))]
)
def test_exact_limits(hits, total, expected):
    assert tuple(round(100 * limit, 1) for limit in compute_confidence_limits(hits, total)) == expected


def test_only_white_cells_are_in_the_denominator():
    result = count_rows(
        build_reviewed_rows(neutrophil=80, blast=20, erythroblast=8, smudge_cell=30, platelet=5, unidentified=7)
    )
    assert (result.white_cells, result.unidentified, result.doubtful) == (100, 7, 0)
    assert (result["blast"].value, result["erythroblast"].value) == (20, 8)
    assert result["erythroblast"].high == pytest.approx(
        100 * compute_confidence_limits(8, 108)[1] / (1 - compute_confidence_limits(8, 108)[1])
    )
    assert result.flags[0].text == "20 blasts"
    assert "smudge_cells" in list_flag_codes(result)


def test_uncertain_cells_keep_shares_and_widen_limits():
    sure = count_rows(build_reviewed_rows(neutrophil=70, lymphocyte=30))["lymphocyte"]
    result = count_rows(
        build_reviewed_rows(neutrophil=70, lymphocyte=15) + build_uncertain_rows(15, lymphocyte=0.48, smudge_cell=0.4)
    )
    line = result["lymphocyte"]
    assert (result.white_cells, result.doubtful, line.count) == (100, 15, 15)
    assert line.value == pytest.approx(30, abs=0.1)
    assert line.low < sure.low - 5 and line.high == sure.high


def test_uncertain_cell_uses_film_counts_as_prior():
    result = count_rows(
        build_reviewed_rows(neutrophil=20, lymphocyte=60) + build_uncertain_rows(20, lymphocyte=0.49, monocyte=0.49)
    )
    assert result["lymphocyte"].value > 79
    assert result["monocyte"].high > 20


@pytest.mark.parametrize(("films", "code"), [(1, "erythroblasts"), (10, "undecided")])
def test_few_low_confidence_cells_raise_no_alert(films, code):
    unsure = [({"cell_type": "erythroblast", "confidence": 0.86}, {})] * 4
    assert list_flag_codes(count_rows(build_reviewed_rows(**NORMAL) * films + unsure)) == [code]


def test_type_without_a_cell_has_no_share_or_absolute_count():
    cells = build_reviewed_rows(neutrophil=60, lymphocyte=30) + build_uncertain_rows(9, lymphocyte=0.5, blast=0.1)
    result = count_rows(cells + build_uncertain_rows(1, basophil=0.45, neutrophil=0.4), Details(wbc=20))
    assert (result["blast"].value, result["blast"].absolute, result["blast"].value_text) == (0, 0, "")
    assert (result["basophil"].value, result["basophil"].absolute, result["basophil"].value_text) == (
        None,
        None,
        "0–1%",
    )


def test_share_is_a_range_until_cells_are_decided():
    cells = build_reviewed_rows(neutrophil=5) + build_uncertain_rows(95, lymphocyte=0.6, monocyte=0.4)
    result = count_rows(cells, Details(wbc=4))
    assert [result[name].value_text for name in ("neutrophil", "lymphocyte", "monocyte")] == ["5.0%", "0–95%", "0–95%"]
    assert "severe_neutropenia" in list_flag_codes(result)
    cells = build_reviewed_rows(neutrophil=20, lymphocyte=30) + build_uncertain_rows(50, lymphocyte=0.6, monocyte=0.4)
    result = count_rows(cells, Details(wbc=4))
    assert [result[name].absolute_text for name in ("neutrophil", "lymphocyte", "monocyte")] == ["0.80", "1.2–3.2", ""]


@pytest.mark.parametrize(("cell_count", "expected"), [(6, None), (49, None), (50, 0.3)])
def test_absolute_count_needs_enough_cells_but_severe_neutropenia_does_not(cell_count, expected):
    result = count_rows(build_reviewed_rows(neutrophil=cell_count), Details(wbc=0.3))
    assert result["neutrophil"].absolute == pytest.approx(expected)
    (flag,) = (flag for flag in result.flags if flag.code == "severe_neutropenia")
    assert ("0.30" in flag.text) == bool(expected)


def test_a_migrated_cell_without_probabilities_counts_as_its_best_guess():
    cells = [(row, {}) for row, _ in build_uncertain_rows(30, lymphocyte=0.45)]
    assert count_rows(build_reviewed_rows(neutrophil=70) + cells)["lymphocyte"].doubtful == pytest.approx(30, abs=0.1)


def test_cut_cells_and_uncertain_artefacts_are_not_counted():
    outside = build_uncertain_rows(5, "cut by the edge", lymphocyte=0.9) + build_uncertain_rows(
        5, artefact=0.45, lymphocyte=0.3
    )
    result = count_rows(build_reviewed_rows(**NORMAL) + outside)
    assert (result.white_cells, result.unidentified, result["lymphocyte"].value) == (100, 10, 30)


@given(st.lists(st.sampled_from([*TYPES, *PARENTS, "hairy", "unidentified", "dropped"])), st.integers(0, 30))
def test_shares_add_up_and_lie_within_their_limits(names, uncertain_rows):
    cells = [cell for name in names for cell in build_reviewed_rows(**{name: 1})]
    result = count_rows(
        cells + build_uncertain_rows(uncertain_rows, lymphocyte=0.49, monocyte=0.47, basophil=0.04), Details(wbc=5)
    )
    assert sum(line.count for line in result.lines) == len(names) + uncertain_rows
    assert msgspec.json.decode(msgspec.json.encode(result), type=Differential) == result
    if result.white_cells:
        lines = [line for line in result.lines if line.cell_type in (*WHITE, "hairy")]
        shares = [100 * line.doubtful / result.white_cells if line.value is None else line.value for line in lines]
        assert sum(shares) == pytest.approx(100)
        assert all(line.low <= share <= line.high <= 100 for line, share in zip(lines, shares, strict=True))
        assert not any(line.value or line.absolute for line in lines if not line.count)


@pytest.mark.parametrize(("corrected", "expected"), [(False, 16.111), (True, 17.4)])
def test_absolute_counts(corrected, expected):
    result = count_rows(build_reviewed_rows(neutrophil=100, erythroblast=8), Details(wbc=17.4, wbc_corrected=corrected))
    assert round(result["neutrophil"].absolute, 3) == expected


def test_split_bands_and_custom_classes_follow_config():
    result = count_rows(
        build_reviewed_rows(band=1, segmented=1, hairy=2, parasite=3), split_bands=True, classes={"parasite": False}
    )
    assert [result[name].value for name in ("neutrophil", "band", "hairy", "parasite")] == [50, 25, 50, None]


@pytest.mark.parametrize(
    ("numbers", "details", "expected"),
    [
        (NORMAL, NO_DETAILS, []),
        (NORMAL, Details(wbc=7), []),
        (NORMAL, Details(wbc=2), ["neutropenia", "lymphopenia"]),
        (NORMAL, Details(wbc=0.6), ["severe_neutropenia", "neutropenia", "lymphopenia"]),
        (NORMAL, Details(wbc=7000), ["white_count_unit"]),
        (NORMAL, replace(CHILD, wbc=0.6), ["severe_neutropenia", "child"]),
        (
            {"neutrophil": 25, "lymphocyte": 75},
            NO_DETAILS,
            ["abnormal_population", "neutrophil_low", "lymphocyte_high"],
        ),
        (
            {"neutrophil": 25, "lymphocyte": 75},
            Details(wbc=12),
            ["abnormal_population", "possible_lymphoid_neoplasm", "lymphocytosis"],
        ),
        ({"neutrophil": 25, "lymphocyte": 75}, CHILD, ["child"]),
        ({"neutrophil": 20, "lymphocyte": 79}, NO_DETAILS, ["abnormal_population", "few_cells"]),
        ({"neutrophil": 9, "lymphocyte": 9}, Details(wbc=1.2), ["neutropenia", "few_cells"]),
        (
            {"neutrophil": 1, "lymphocyte": 49},
            Details(wbc=4),
            ["abnormal_population", "undecided", "undecided", "few_cells"],
        ),
        ({}, Details(wbc=0.3), ["severe_neutropenia", "neutropenia", "lymphopenia", "few_cells"]),
        ({"neutrophil": 60, "lymphocyte": 32, "eosinophil": 8}, NO_DETAILS, []),
        ({"neutrophil": 600, "lymphocyte": 320, "eosinophil": 80}, NO_DETAILS, ["eosinophil_high"]),
        ({"segmented": 45, "band": 25, "lymphocyte": 30}, NO_DETAILS, ["left_shift"]),
        ({"neutrophil": 66, "metamyelocyte": 4, "lymphocyte": 30}, NO_DETAILS, ["undecided"]),
        ({"neutrophil": 63, "metamyelocyte": 7, "lymphocyte": 30}, NO_DETAILS, ["immature_granulocytes"]),
        (
            {"neutrophil": 9, "myelocyte": 1, "erythroblast": 1},
            NO_DETAILS,
            ["myelocytes", "erythroblasts", "undecided"],
        ),
        (NORMAL | {"blast": 1}, NO_DETAILS, ["blasts"]),
    ],
)
def test_flags_of_a_reviewed_film_and_of_a_manual_count(numbers, details, expected):
    result = count_rows(build_reviewed_rows(**numbers), details)
    assert list_flag_codes(result)[: len(expected) or None] == expected
    assert set(list_flag_codes(result)[len(expected) :]) <= {"few_cells"}
    assert compute_manual_differential("s", numbers, details, CountingConfig()) == result


def test_lines_have_applicable_reference_interval():
    shares, absolute = (
        count_rows(build_reviewed_rows(**NORMAL)),
        count_rows(build_reviewed_rows(**NORMAL), Details(wbc=2)),
    )
    assert (shares["neutrophil"].reference, shares["neutrophil"].interpretation) == (
        ReferenceInterval(45, 79, "percent"),
        "N",
    )
    assert shares["monocyte"].interpretation == "IND"
    assert absolute["neutrophil"].reference == ReferenceInterval(1.5, 7.5, "10^9/L")
    assert absolute["neutrophil"].interpretation == "L"
    assert count_rows(build_reviewed_rows(**NORMAL), CHILD)["lymphocyte"].reference is None


def test_critical_limit_is_not_a_reference_interval():
    line = count_rows(build_reviewed_rows(neutrophil=100), replace(CHILD, wbc=0.8))["neutrophil"]
    assert (line.reference, line.interpretation) == (None, None)


@pytest.mark.parametrize(("level", "is_raised"), [("alert", True), ("note", False)])
def test_absolute_rule_supersedes_only_percentage_notes(level, is_raised, tmp_path):
    share = f'[[flag]]\ntext = "Mine"\ncount = "eosinophil"\nabove = 10\nlevel = "{level}"\n'
    absolute = '[[flag]]\ntext = "Usual"\ncount = "eosinophil"\nabove = 9\nabsolute = true\n'
    rules = parse_rules(share + absolute, tmp_path).rules
    flags = count_rows(build_reviewed_rows(eosinophil=30, neutrophil=70), Details(wbc=5), rules=rules).flags
    assert any(flag.text.startswith("Mine") for flag in flags) is is_raised


def test_edited_rules_and_grades_are_used(tmp_path):
    flag = '[[flag]]\ntext = "Mine"\ncount = "Eosinophils"\nabove = 10\nunder_age = 6\n'
    counting = parse_rules(flag + '[[grade]]\nfinding = "Target cell"\nmoderate = 3', tmp_path)
    assert msgspec.json.decode(msgspec.json.encode(counting), type=CountingConfig) == counting
    assert counting.grades == (GradeRule("target_cell", moderate=3),)
    cells = build_reviewed_rows(eosinophil=20, neutrophil=80)
    flags = count_rows(cells, CHILD, rules=counting.rules).flags
    assert [flag.text for flag in flags if flag.code != "child"] == ["Mine: 20.0%, above 10"]
    assert not count_rows(cells, rules=counting.rules).flags


def test_rules_file_of_release_0_3_keeps_its_flags_and_gains_the_absolute_alerts():
    rules = apply_rules_file(CountingConfig(), OLD_RULES).rules
    cells = build_reviewed_rows(neutrophil=25, lymphocyte=75)
    assert list_flag_codes(count_rows(cells, Details(wbc=9), rules=rules)) == [
        "abnormal_population",
        "neutrophil_low",
        "lymphocyte_high",
    ]
    assert list_flag_codes(count_rows(cells, CHILD, rules=rules)) == ["child"]
    assert "severe_neutropenia" in list_flag_codes(count_rows(cells, Details(wbc=0.3), rules=rules))
    assert "smudge_cell_high" in list_flag_codes(
        count_rows(build_reviewed_rows(lymphocyte=30, smudge_cell=30), rules=rules)
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ('text = "Mine"', {"severe_neutropenia", "neutropenia"}),
        ('text = "Neutropenia"\nfrom_age = 1\nunder_age = 4', {"severe_neutropenia", "neutropenia"}),
        ('text = "neutropenia"', {"severe_neutropenia"}),
        ('text = "Off"\ncode = "severe_neutropenia"\nenabled = false', {"neutropenia"}),
    ],
)
def test_default_alert_applies_unless_the_rules_file_overrides_it(settings, expected, tmp_path):
    rules = parse_rules(f'[[flag]]\ncount = "neutrophil"\nabsolute = true\nbelow = 0.1\n{settings}', tmp_path).rules
    result = count_rows(build_reviewed_rows(**NORMAL, erythroblast=5), Details(wbc=0.4), rules=rules)
    assert set(list_flag_codes(result)) == {"erythroblasts", *expected}


def test_rule_on_the_same_types_overrides_a_default_alert(tmp_path):
    rules = parse_rules('[[flag]]\ntext = "Mine"\ncount = "erythroblast"\nabove = 20', tmp_path).rules
    assert not count_rows(build_reviewed_rows(**NORMAL, erythroblast=5), rules=rules).flags


@pytest.mark.parametrize("details", [Details(wbc_without_unit=800), Details(wbc=7400)])
def test_white_count_of_unknown_unit_gives_no_absolute_count(details):
    result = count_rows(build_reviewed_rows(**NORMAL), details)
    assert {result.wbc, *(line.absolute for line in result.lines)} == {None}
    assert list_flag_codes(result) == ["white_count_unit"]


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ({"flag": [RULE, RULE | {"least_white": 1.5}]}, ("flag", 1, "least_white", "must be a whole number from 0 up")),
        ({"flag": [RULE | {"under_age": -1}]}, ("flag", 0, "under_age", "must be a number from 0 up")),
        ({"flag": [RULE | {"below": 2}]}, ("flag", 0, "below", "must not exceed the upper limit")),
        ({"flag": [RULE | {"text": None}]}, ("flag", 0, "text", "is missing")),
        ({"film": {"low_platelets": 500}}, ("film", None, "low_platelets", "must not exceed the upper limit")),
        ({"film": {"suspect_from": float("nan")}}, ("film", None, "suspect_from", "must be a number from 0 up")),
    ],
)
def test_rule_error_identifies_the_setting(document, expected):
    with pytest.raises(RuleError) as error:
        apply_rule_tables(CountingConfig(), document)
    assert (error.value.table, error.value.index, error.value.setting, error.value.reason) == expected


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('count = ["blasst"]\nabove = 1', "must name"),
        ('count = ["blast"]\nabove = "1"', r"flag 1 \(t\): above must be a number"),
        ('count = ["blast"]\nabove = 1\nabsolute = "yes"', "absolute"),
        ('count = ["blast"]', "above is needed"),
        (
            'count = ["blast"]\nabove = 1\n[[grade]]\nfinding = "teardrop"\nmoderate = 9\nmany = 2',
            r"grade 1 \(teardrop\): many",
        ),
        ("abve = 1", "abve"),
        ("= 1", "line 3"),
    ],
)
def test_invalid_rule_raises_error_with_cause(body, cause, tmp_path):
    with pytest.raises(BloodfilmError, match=cause):
        parse_rules(f'[[flag]]\ntext = "t"\n{body}', tmp_path)


def test_default_rules_file_parses_to_defaults():
    assert apply_rules_text(CountingConfig(), build_default_rules_text()).rules is None
