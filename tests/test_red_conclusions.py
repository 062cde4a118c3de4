"""Counts, grades, flags and decisions, on sightings whose answers are given."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bloodfilm.domain.counts import Differential, FlagLevel, GradeRule
from bloodfilm.domain.details import Details
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.objects import (
    OBJECT_DTYPE,
    OUTLINE_FIELDS,
    ContentClass,
    DetectionOrigin,
    ObjectDetections,
    format_object_id,
    parse_object_id,
)
from bloodfilm.domain.red_cell_report import MALARIA_DISCLAIMER, RED_CELL_FINDINGS, SHAPES, FilmRules, Finding
from bloodfilm.domain.report import Report
from bloodfilm.inference.parameters import RedCellConfig, RedShapeConfig, RedStainConfig
from bloodfilm.red_cells import classification, decisions, observation
from bloodfilm.red_cells.conclusion import conclude_red_cells
from bloodfilm.red_cells.counts import estimate_red_count
from bloodfilm.reporting.tables import get_summary_values, iter_finding_rows, iter_object_rows


def build_red_cells(count, finding="normal", infected=0.0, diameter_um=7.5, pallor=0.5, density=1.0, cut=False):
    records = np.zeros(count, OBJECT_DTYPE)
    records["origin"] = DetectionOrigin.RED_CELL
    records["contents"][:, :2] = 1 - infected, infected
    records["shapes"][:, RED_CELL_FINDINGS.index(finding)] = 1
    records["diameter_um"] = diameter_um
    records["pallor"] = pallor
    records["density"] = density
    records["cut"] = cut
    return records


def build_platelets(count, content=ContentClass.PLATELET, diameter_um=2.5):
    records = np.zeros(count, OBJECT_DTYPE)
    records["origin"] = DetectionOrigin.PLATELET
    records["contents"][:, content] = 1
    records["diameter_um"] = diameter_um
    return records


def build_detections(*parts, fields=1):
    records = np.concatenate(parts)
    records["box"] = np.arange(len(records))[:, None] * 10 + (0, 0, 8, 8)
    return ObjectDetections.from_images({f"field{number}": records[number::fields] for number in range(fields)})


def get_object_id(detections, row):
    return format_object_id(detections.keys[detections.images[row]], detections.boxes[row].tolist())


def list_flag_codes(report):
    return {flag.code for flag in report.flags}


@pytest.mark.parametrize(
    ("finding", "count", "grade"),
    [
        *[("schistocyte", *case) for case in ((0, ""), (9, "few"), (10, "moderate"), (20, "moderate"), (21, "many"))],
        *[("teardrop", *case) for case in ((49, ""), (50, "moderate"), (200, "moderate"), (201, "many"))],
        *[("hypochromic", *case) for case in ((109, ""), (110, "moderate"))],
        ("sickle_cell", 21, "many"),
    ],
)
def test_grades_follow_the_table(finding, count, grade):
    report, _ = conclude_red_cells(
        build_detections(
            build_red_cells(count, finding),
            build_red_cells(1000 - count),
            build_red_cells(300, "unreadable"),
            build_red_cells(50, finding, cut=True),
        )
    )
    assert (report[finding].count, report[finding].assessed, report[finding].grade) == (count, 1000, grade)
    assert report.red_cells == 1350


def list_alert_codes(report):
    return {flag.code for flag in report.flags if flag.level is FlagLevel.ALERT}


def add_outlines(records, area_um2, length_um, width_um, solidity):
    records[list(OUTLINE_FIELDS)] = area_um2, length_um, width_um, solidity
    return records


@pytest.mark.parametrize(
    ("fragment_count", "teardrop_count", "platelet_count", "expected"),
    [
        (11, 0, 10, {"possible_microangiopathy"}),
        (11, 40, 10, {"possible_microangiopathy"}),  # the teardrops reach no grade
        (60, 80, 10, {"possible_microangiopathy"}),
        (10, 0, 10, {"fragments_to_review"}),
        (6, 0, 10, {"fragments_to_review"}),
        (5, 0, 10, set()),
        (10, 0, 60, set()),
        (11, 0, 60, {"fragments_to_review"}),
        (21, 0, 60, {"possible_microangiopathy"}),
        (50, 150, 60, set()),
        (50, 150, 10, {"fragments_to_review"}),
    ],
)
def test_fragment_alert_depends_on_dominance_and_platelets(fragment_count, teardrop_count, platelet_count, expected):
    report, _ = conclude_red_cells(
        build_detections(
            build_red_cells(fragment_count, "schistocyte"),
            build_red_cells(teardrop_count, "teardrop"),
            build_red_cells(1000 - fragment_count - teardrop_count),
            build_platelets(platelet_count),
        )
    )
    assert list_alert_codes(report) - {"platelets_low"} == expected
    assert report["schistocyte"].grade


def test_fragments_are_urgent_when_clumps_void_the_platelet_estimate():
    report, _ = conclude_red_cells(
        build_detections(
            build_red_cells(11, "schistocyte"), build_red_cells(989), build_platelets(1, ContentClass.CLUMP)
        )
    )
    assert list_alert_codes(report) == {"possible_microangiopathy", "platelets_low"}


@pytest.mark.parametrize(
    ("network_finding", "outline", "expected"),
    [
        ("schistocyte", (15, 6, 4, 0.85), "schistocyte"),
        ("schistocyte", (0, 0, 0, 0), "schistocyte"),  # as in an analysis of release 0.4.0
        ("schistocyte", (26, 6.5, 5, 0.98), "unreadable"),
        ("schistocyte", (45, 9, 7, 0.85), "unreadable"),
        ("sickle_cell", (30, 13, 3.5, 0.85), "sickle_cell"),
        ("sickle_cell", (38, 7.5, 6.5, 0.97), "unreadable"),
        ("elliptocyte", (32, 13, 3.8, 0.95), "sickle_cell"),
        ("elliptocyte", (41, 13, 3.8, 0.98), "elliptocyte"),
    ],
)
def test_outline_overrides_a_shape_that_it_contradicts(network_finding, outline, expected):
    cell = add_outlines(build_red_cells(1, network_finding), *outline)
    _, objects = conclude_red_cells(build_detections(cell, build_red_cells(200)))
    assert next(objects.records()).finding == expected


@pytest.mark.parametrize(
    ("sickle_count", "elliptocyte_count", "expected"),
    [(2, 0, set()), (9, 0, {"possible_sickle_cells"}), (9, 800, set()), (10, 0, {"graded_sickle_cell"})],
)
def test_sickle_cells_below_a_grade_raise_an_alert(sickle_count, elliptocyte_count, expected):
    report, _ = conclude_red_cells(
        build_detections(
            build_red_cells(sickle_count, "sickle_cell"),
            build_red_cells(elliptocyte_count, "elliptocyte"),
            build_red_cells(1000 - sickle_count - elliptocyte_count),
            build_platelets(60),
        )
    )
    assert list_alert_codes(report) == expected


@pytest.mark.parametrize(
    ("parts", "remedy", "level"),
    [
        ([build_red_cells(900, "unreadable"), build_red_cells(200)], "barely touch", FlagLevel.NOTE),
        ([build_red_cells(1100, "spherocyte", pallor=0.05)], "further from the tail", FlagLevel.NOTE),
        ([build_red_cells(500, "echinocyte"), build_red_cells(500)], "dry it quickly", FlagLevel.ALERT),
        ([build_red_cells(1000), build_platelets(300, ContentClass.DIRT)], "filter the stain", FlagLevel.ALERT),
    ],
)
def test_poor_film_is_flagged_with_its_remedy_and_no_finding(parts, remedy, level):
    report, _ = conclude_red_cells(build_detections(*parts))
    (flag,) = (flag for flag in report.flags if not flag.code.startswith("platelets_"))
    assert (flag.code, flag.level, remedy in flag.text) == ("poor_film", level, True)


def test_normal_film_raises_no_flag():
    detections = build_detections(build_red_cells(1000), build_red_cells(300, "unreadable"), build_platelets(70))
    assert conclude_red_cells(detections)[0].flags == ()


def test_object_rows_give_the_outline_or_blanks():
    outlined = add_outlines(build_red_cells(1), 44, 8, 7, 0.97)
    _, objects = conclude_red_cells(build_detections(outlined, build_red_cells(1), build_platelets(1)))
    assert [row[-5:] for row in iter_object_rows("p1", objects, {"field0": "a.jpg"})] == [
        (7.5, 44, 8, 7, 0.97),
        (7.5, None, None, None, None),
        (2.5, None, None, None, None),
    ]


def test_too_few_cells_give_no_grade_and_a_field_estimate():
    report, _ = conclude_red_cells(build_detections(build_red_cells(50, "teardrop"), build_red_cells(50), fields=2))
    assert not report.graded
    assert (report.cells_needed, report.fields_needed) == (900, 18)
    assert (report["teardrop"].percent.low, report["teardrop"].percent.high) == pytest.approx((39.8, 60.2), abs=0.05)


def test_custom_rules_override_defaults():
    detections = build_detections(build_red_cells(6, "teardrop"), build_red_cells(194))
    report, _ = conclude_red_cells(
        detections, grades=[GradeRule("teardrop", many=2)], film=FilmRules(red_cells_to_grade=200)
    )
    assert report["teardrop"].grade == "many"


def test_spherocytes_are_smaller_and_denser_than_their_neighbours():
    true, _ = conclude_red_cells(
        build_detections(
            build_red_cells(500, "spherocyte", diameter_um=6.6, pallor=0, density=1.2), build_red_cells(500)
        )
    )
    flattened, _ = conclude_red_cells(
        build_detections(build_red_cells(500, "spherocyte", pallor=0), build_red_cells(500))
    )
    assert (true["spherocyte"].grade, flattened["spherocyte"].count) == ("many", 0)


def test_a_thin_tail_is_not_assessed():
    report, _ = conclude_red_cells(
        build_detections(build_red_cells(1100, "spherocyte", pallor=0.05), build_red_cells(100, pallor=0.1), fields=6)
    )
    assert (report.red_cells, report.assessed, report.graded) == (1200, 0, [])


def test_uncertain_shape_uses_film_prior():
    uncertain = build_red_cells(1)
    uncertain["shapes"][0, [RED_CELL_FINDINGS.index("teardrop"), RED_CELL_FINDINGS.index("normal")]] = 0.6, 0.4
    alone, _ = conclude_red_cells(build_detections(uncertain, build_red_cells(500)))
    among_others, _ = conclude_red_cells(
        build_detections(uncertain, build_red_cells(150, "teardrop"), build_red_cells(350))
    )
    assert (alone["teardrop"].count, among_others["teardrop"].count) == (0, 151)


def test_anisocytosis_compares_cells_within_a_field():
    mixed, _ = conclude_red_cells(
        build_detections(
            build_red_cells(150, diameter_um=5.5), build_red_cells(700), build_red_cells(150, diameter_um=9.5)
        )
    )
    two_zooms, _ = conclude_red_cells(
        ObjectDetections.from_images(
            {"near": build_red_cells(500, diameter_um=9.5), "far": build_red_cells(500, diameter_um=5.5)}
        )
    )
    assert (mixed.anisocytosis.grade, two_zooms.anisocytosis.count) == ("many", 0)


@pytest.mark.parametrize(("count", "level"), [(10, "low"), (70, "normal"), (150, "high")])
def test_platelets_are_estimated_from_the_red_count(count, level):
    detections = build_detections(
        build_red_cells(1000), build_platelets(count), build_platelets(200, ContentClass.DIRT)
    )
    with_count, without = (
        conclude_red_cells(detections, rbc=4.5)[0].platelets,
        conclude_red_cells(detections)[0].platelets,
    )
    assert (with_count.per_1000_red.value, with_count.estimate.value, with_count.level) == (count, 4.5 * count, level)
    assert (without.estimate, without.level) == (None, level)


def test_a_clump_voids_the_estimate():
    report, _ = conclude_red_cells(
        build_detections(
            build_red_cells(1000),
            build_platelets(5),
            build_platelets(1, ContentClass.CLUMP),
            build_platelets(2, diameter_um=7.5),
        ),
        rbc=4.5,
    )
    assert (report.platelets.estimate, report.platelets.level, report.platelets.giant) == (None, "", 2)
    assert list_flag_codes(report) == {"platelet_clumps", "platelets_low"}


@pytest.mark.parametrize(
    ("platelet_count", "topic", "value", "expected"),
    [
        (5, "", "", {"platelet_clumps", "platelets_low"}),
        (70, "", "", {"platelet_clumps"}),
        (5, "grade", "few", {"platelet_clumps"}),
        (5, "object", "platelet_clump", {"platelet_clumps"}),
        (5, "grade", "none", {"platelets_low"}),
    ],
)
def test_only_a_confirmed_clump_removes_the_low_platelet_alert(platelet_count, topic, value, expected):
    detections = build_detections(
        build_platelets(1, ContentClass.CLUMP), build_red_cells(1000), build_platelets(platelet_count)
    )
    target = get_object_id(detections, 0) if topic == "object" else "platelet_clump"
    report, _ = conclude_red_cells(detections, decisions=[(topic, target, value)])
    assert list_flag_codes(report) == expected


@pytest.mark.parametrize(
    ("counts", "expected_level", "needs_red_count"),
    [
        ({}, "", True),
        ({"plt": 90}, "", True),
        ({"plt": 220}, "normal", False),
        ({"rbc": estimate_red_count(140, None)}, "normal", False),
        ({"rbc": estimate_red_count(70, None)}, "low", False),
        ({"rbc": estimate_red_count(70, 55)}, "normal", False),
        ({"decisions": [("film", "platelet_level", "normal")]}, "normal", False),
    ],
)
def test_platelets_are_not_normal_where_anaemia_would_make_them_low(counts, expected_level, needs_red_count):
    report, _ = conclude_red_cells(build_detections(build_red_cells(1000), build_platelets(45)), **counts)
    assert (report.platelets.level, report.platelets.needs_red_count) == (expected_level, needs_red_count)
    assert ("unless the patient is anaemic" in report.platelet_text) == needs_red_count


def test_parasitaemia_comes_from_confirmed_cells_alone():
    detections = build_detections(build_red_cells(4, infected=0.999), build_red_cells(996))
    waiting, _ = conclude_red_cells(detections)
    assert (waiting.parasites.suspects, waiting.parasites.parasitaemia_percent) == (4, None)
    edits = [("parasite", get_object_id(detections, row), value) for row, value in enumerate(["confirmed", "rejected"])]
    report, _ = conclude_red_cells(detections, decisions=edits)
    assert (report.parasites.suspects, report.parasites.parasitaemia_percent.value) == (2, 0.1)
    assert "at least" in report.parasite_text


@pytest.mark.parametrize(
    ("rule", "card_threshold", "expected"), [(None, 0.9, 0), (None, 0.6, 4), (0.9, 0.6, 0), (0.5, 0.9, 4)]
)
def test_suspect_threshold_is_the_labs_rule_or_else_the_cards(rule, card_threshold, expected):
    report, _ = conclude_red_cells(
        build_detections(build_red_cells(4, infected=0.7), build_red_cells(96)),
        film=FilmRules(suspect_from=rule),
        config=RedCellConfig(stain=RedStainConfig(suspect_probability=card_threshold)),
    )
    assert report.parasites.suspects == expected


def test_no_film_is_called_negative():
    report, _ = conclude_red_cells(build_detections(build_red_cells(5000)))
    assert MALARIA_DISCLAIMER in str(report)
    assert "negative" not in str(report)


def test_decisions_apply_and_can_be_withdrawn():
    detections = build_detections(build_red_cells(11, "schistocyte"), build_red_cells(989), build_platelets(50))
    retyped = ("object", get_object_id(detections, 0), "artefact")
    assert conclude_red_cells(detections, decisions=[retyped])[0]["schistocyte"].count == 10
    assert conclude_red_cells(detections, decisions=[retyped, (*retyped[:2], "")])[0]["schistocyte"].count == 11
    report, _ = conclude_red_cells(detections, decisions=[("grade", "schistocyte", "few")])
    assert (report["schistocyte"].grade, report["schistocyte"].suggested, list_flag_codes(report)) == (
        "few",
        "moderate",
        set(),
    )


@pytest.mark.parametrize(
    "decision",
    [
        ("object", "field0.0_0_8_8", "anisocytosis"),
        ("object", "other.0_0_8_8", "normal"),
        ("grade", "normal", "few"),
        ("parasite", "field0.0_0_8_8", "negative"),
        ("comment", "", "text"),
    ],
)
def test_invalid_decision_raises_error(decision):
    with pytest.raises(BloodfilmError):
        decisions.validate_decision(decision, build_detections(build_red_cells(1)))


def test_unassessed_summary_values_are_blank():
    assert get_summary_values(None) == (None, None, None)
    assert get_summary_values(conclude_red_cells(build_detections(build_red_cells(0)))[0]) == (0, None, None)


@given(st.text())
def test_parse_object_id_round_trips_or_returns_none(text):
    parsed = parse_object_id(text)
    assert parsed is None or format_object_id(*parsed) == text


@given(st.integers(0, 2**32), st.integers(0, 300))
def test_tables_agree_and_a_repeated_field_changes_nothing(seed, count):
    rng = np.random.default_rng(seed)
    records = build_red_cells(
        count, diameter_um=rng.uniform(2, 9, count), pallor=rng.random(count), cut=rng.random(count) < 0.1
    )
    records["contents"] = rng.dirichlet([2, 0.2, 0.2, 0.01, 0.1, 0.1], count)
    records["shapes"] = rng.dirichlet([0.1] * len(RED_CELL_FINDINGS), count)
    once = build_detections(records)
    twice = ObjectDetections.from_images({"field0": once.records, "copy": once.records})
    report, objects = conclude_red_cells(twice, twice.images == 0)
    assert report.findings == conclude_red_cells(once)[0].findings
    rows = list(iter_object_rows("p1", objects, {"field0": "a.jpg"}))
    assert sum(row[6] == "red_cell" for row in rows) == report.red_cells
    for _, finding, number, *_ in list(
        iter_finding_rows("p1", Report(Details(), Differential("p1", 0, [], [], 0), [], report))
    )[: len(SHAPES)]:
        assert sum(row[7] == finding for row in rows) == number


def test_suspects_and_schistocytes_have_thumbnail_priority():
    records = np.concatenate(
        [
            build_red_cells(60, infected=0.99),
            build_red_cells(40, Finding.SCHISTOCYTE),
            build_red_cells(3000),
            build_red_cells(900, "teardrop"),
        ]
    )
    rows = observation.select_thumbnail_rows(
        records,
        classification.classify_without_context(records, RedCellConfig())[0],
        observation.PER_TILE,
        RedCellConfig().stain,
    )
    assert set(range(100)) <= set(rows)
    assert len(rows) < 150


def test_12_giant_platelets_of_15_are_too_few_to_grade():
    report, _ = conclude_red_cells(
        build_detections(build_red_cells(1200), build_platelets(3), build_platelets(12, diameter_um=7))
    )
    row = report["giant_platelet"]
    assert (row.count, row.assessed, row.grade) == (12, 15, "")
    assert report.has_too_few_cells(row)
    assert not report.has_too_few_cells(report["teardrop"])
    assert "12 giant of 15, too few to grade" in report.platelet_text


def test_one_confirmed_parasite_in_25000_cells_is_above_zero():
    detections = build_detections(build_red_cells(1, infected=0.99), build_red_cells(24_999))
    report, _ = conclude_red_cells(detections, decisions=[("parasite", get_object_id(detections, 0), "confirmed")])
    assert "parasitaemia at least 0.004% (0.0001–0.02)" in report.parasite_text
    assert report.flags[0].text == "Parasites confirmed in 1 of 25,000 red cells (at least 0.004%)"


@pytest.mark.parametrize(("mcv", "expected"), [(None, []), (90, []), (50, ["microcytes"]), (150, ["macrocytes"])])
def test_mcv_gives_red_cells_their_size(mcv, expected):
    report, _ = conclude_red_cells(build_detections(build_red_cells(1200)), mcv=mcv)
    assert [row.finding for row in report.graded] == expected


def test_shape_that_the_network_lacks_has_no_row():
    config = RedCellConfig(RedShapeConfig(("teardrop", "normal", "unreadable"), (0.3, 0.4, 0.3)))
    report, _ = conclude_red_cells(build_detections(build_red_cells(1200)), config=config)
    assert "sickle_cell" not in {row.finding for row in report.findings}
