"""A film's priority, and the order of the lists that use it."""

from dataclasses import replace

import pytest
from conftest import read_csv, run_cli
from hypothesis import given
from hypothesis import strategies as st
from reviewer import read_summary, save_photos, set_cell_type

from bloodfilm.app.worklist_index import build_row, sort_open_rows
from bloodfilm.cli.summary import print_summaries
from bloodfilm.domain.conclusion import Summary
from bloodfilm.domain.counts import Differential, DifferentialLine, Flag, FlagLevel
from bloodfilm.domain.details import Details
from bloodfilm.domain.priority import URGENT_CODES, Priority, get_flag_priority, sort_flags
from bloodfilm.domain.report import Report
from bloodfilm.domain.specimen import Status
from bloodfilm.reporting.report import render_index
from bloodfilm.reporting.tables import write_summary

LEVELS = {"blasts": FlagLevel.BLAST, "possible_apl": FlagLevel.BLAST, "few_cells": FlagLevel.NOTE}


def create_flags(*codes):
    return [Flag(LEVELS.get(code, FlagLevel.ALERT), f"Text of {code}", code) for code in codes]


def create_report(flags, white_count=100):
    return Report(Details(), Differential("", white_count, [DifferentialLine("unidentified", 0)], [], 0), flags)


def create_summary(name, *codes, status=Status.WAITING):
    report = create_report(create_flags(*codes))
    return Summary(name, name, "2026-01-01T00:00:00+00:00", False, status, report, "", "", 0)


SUMMARIES = [
    create_summary("film-normal", "few_cells"),
    create_summary("film-reactive", "reactive_lymphocytes"),
    create_summary("film-cll", "smudge_cells", "possible_lymphoid_neoplasm"),
    create_summary("film-aml", "blasts", "erythroblasts", "few_cells"),
    create_summary("film-apl", "blasts", "possible_apl"),
]
EXPECTED_ORDER = [summary.name for summary in reversed(SUMMARIES)]


@pytest.mark.parametrize(
    ("codes", "priority", "reason"),
    [
        ((), "routine", ""),
        (("few_cells",), "routine", ""),
        (("poor_film",), "review", "Text of poor_film"),
        (("reactive_lymphocytes", "abnormal_population"), "review", "Text of abnormal_population"),
        (("abnormal_population", "possible_microangiopathy"), "urgent", "Text of possible_microangiopathy"),
        (("blasts", "possible_apl"), "urgent", "Text of possible_apl"),
    ],
)
def test_most_urgent_flag_sets_priority_and_reason(codes, priority, reason):
    report = create_report(create_flags(*codes))
    assert (report.priority, report.priority_reason) == (priority, reason)


def test_note_with_urgent_code_is_routine():
    assert create_report([Flag(FlagLevel.NOTE, "1 suspect", "parasites_suspected")]).priority is Priority.ROUTINE


def test_film_without_cells_is_not_routine():
    report = create_report(create_flags("few_cells"), white_count=0)
    assert (report.priority, report.priority_reason) == ("review", "No cells were assessed")


@pytest.mark.parametrize(
    ("marked_count", "white_count", "priority"), [(9, 18, "review"), (15, 100, "routine"), (2, 3, "routine")]
)
def test_film_of_mostly_possible_blasts_is_not_routine(marked_count, white_count, priority):
    report = create_report([], white_count)
    assert replace(report, differential=replace(report.differential, cells_to_check=marked_count)).priority == priority


@given(st.lists(st.builds(Flag, st.sampled_from(FlagLevel), st.just(""), st.sampled_from([*URGENT_CODES, "", "x"]))))
def test_sorting_keeps_every_flag_and_leads_with_film_priority(flags):
    ordered = sort_flags(flags)
    assert sorted(map(repr, ordered)) == sorted(map(repr, flags))
    assert create_report(flags).priority is (get_flag_priority(ordered[0]) if flags else Priority.ROUTINE)


def test_index_and_terminal_rank_films_and_account_for_every_flag(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    print_summaries(SUMMARIES)
    printed, page = capsys.readouterr().out, render_index(SUMMARIES)
    for text in (printed, page):
        assert sorted(EXPECTED_ORDER, key=text.index) == EXPECTED_ORDER
    assert "Text of blasts (+2 more)" in printed
    assert page.count("Text of") == sum(len(summary.report.flags) for summary in SUMMARIES)


def test_worklist_ranks_open_films_by_urgency():
    signed = create_summary("signed", "possible_apl", status=Status.SIGNED)
    mixed = replace(signed, name="mixed", mixed_with=("other",), report=create_report([]))
    rows = sort_open_rows(map(build_row, [mixed, *SUMMARIES]))
    assert [row.name for row in rows] == [*EXPECTED_ORDER[:2], "mixed", *EXPECTED_ORDER[2:]]
    assert [row.urgent for row in rows] == [True] * 3 + [False] * 3
    assert build_row(signed).is_finished and not any(row.is_finished for row in rows)


def test_summary_table_joins_flag_codes(tmp_path):
    write_summary(tmp_path / "summary.csv", SUMMARIES)
    rows = read_csv(tmp_path / "summary.csv")
    assert [row["priority"] for row in rows] == ["routine", "review", "review", "urgent", "urgent"]
    assert rows[3]["flag_codes"] == "blasts;erythroblasts;few_cells"


def test_confirmed_blast_makes_routine_film_urgent(tmp_path):
    run_cli("analyze", save_photos(tmp_path / "film", [1]), "-o", tmp_path / "out")
    assert read_summary(tmp_path / "out")["film"]["priority"] == "routine"
    set_cell_type(tmp_path / "out", "film", "blast")
    row = read_summary(tmp_path / "out")["film"]
    assert (row["priority"], row["priority_reason"], row["flag_codes"].split(";")[0]) == ("urgent", "1 blast", "blasts")


@pytest.mark.parametrize(("blast_count", "expected"), [(1, Priority.ROUTINE), (2, Priority.REVIEW)])
def test_film_that_lists_two_blasts_is_not_routine_without_the_alert(blast_count, expected):
    differential = Differential("", 100, [DifferentialLine("blast", blast_count)], [], 0)
    assert Report(Details(), differential, []).priority is expected
