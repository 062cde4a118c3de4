"""A sheet's rows go to the specimens of one batch, and never replace an identifier."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bloodfilm.domain.details import Details
from bloodfilm.domain.specimen import Settings
from bloodfilm.io.tables.sheet import Sheet, read_sheet
from bloodfilm.services.review import editing
from bloodfilm.services.specimens import patients
from bloodfilm.services.specimens.sheets import apply_sheet, preview_sheet
from bloodfilm.store.store import Store

ANN = Details("1", "Ann Example", "A1", birth_date="1900-01-01", rbc=4.5)
BOB = Details("2", "Bob Stone", "A2", birth_date="1900-01-01")


@pytest.fixture
def store():
    with Store(None) as temporary_store:
        yield temporary_store


@pytest.fixture
def parse_sheet(tmp_path):
    def parse(*lines):
        (tmp_path / "sheet.csv").write_text("\n".join(lines), encoding="utf-8")
        return read_sheet(tmp_path / "sheet.csv")

    return parse


def add_specimen(store, label, details=None, created=""):
    name = store.specimens.choose_unique_name([label])
    specimen_id = store.specimens.create(name, name, label, "", Settings(), "model", created).id
    editing.set_details(store, specimen_id, details or Details())
    return specimen_id


def get_details(store):
    return {specimen.name: store.edits.get_details(specimen.id) for specimen in store.specimens.list_all()}


def list_outcomes(preview):
    return [row.outcome for row in preview.rows]


@pytest.mark.parametrize("earlier", [ANN, Details(wbc=5), Details(patient_name="Ann Example")])
def test_reused_name_means_the_newest_specimen(earlier, store):
    add_specimen(store, "7", earlier)
    add_specimen(store, "7")
    sheet = Sheet.from_mapping({"7": BOB})
    assert preview_sheet(store, sheet).rows[0].specimen_name == "7 (2)"
    assert get_details(store)["7 (2)"] == Details()
    assert [list_outcomes(apply_sheet(store, sheet)) for _ in range(2)] == [["set"], ["unchanged"]]
    assert get_details(store) == {"7": earlier, "7 (2)": BOB}


def test_earlier_sheet_does_not_reach_new_specimen(store):
    add_specimen(store, "7", ANN)
    new_id = add_specimen(store, "7")
    (row,) = apply_sheet(store, Sheet.from_mapping({"7": ANN}), [new_id]).rows
    assert "earlier film 7" in row.message
    assert get_details(store) == {"7": ANN, "7 (2)": Details()}


def test_default_batch_excludes_earlier_days(store):
    add_specimen(store, "9", created="2024-03-24T10:00:00+00:00")
    add_specimen(store, "7", created="2024-03-25T10:00:00+00:00")
    assert list_outcomes(apply_sheet(store, Sheet.from_mapping({"7": ANN, "9": BOB}))) == ["set", "unmatched"]


def test_row_without_a_new_film_does_not_reach_an_earlier_day(store):
    specimen_ids = [
        add_specimen(store, "day1/8", created="2024-03-24T10:00:00+00:00"),
        add_specimen(store, "9", Details(wbc=5), created="2024-03-24T10:00:00+00:00"),
        add_specimen(store, "day2/7", created="2024-03-25T10:00:00+00:00"),
    ]
    sheet = Sheet.from_mapping({"7": ANN, "8": BOB, "9": Details("3", wbc=6)})
    assert list_outcomes(apply_sheet(store, sheet, specimen_ids)) == ["set", "refused", "refused"]
    assert list_outcomes(apply_sheet(store, Sheet.from_mapping({"8": BOB}), specimen_ids)) == ["set"]


def test_ambiguous_name_needs_an_assignment(store):
    first_id, _ = add_specimen(store, "100x"), add_specimen(store, "100x")
    sheet = Sheet.from_mapping({"100x": ANN})
    assert "any of 100x, 100x (2)" in apply_sheet(store, sheet).rows[0].message
    apply_sheet(store, sheet, assignments={1: first_id})
    assert get_details(store) == {"100x": ANN, "100x (2)": Details()}


@pytest.mark.parametrize(
    "row",
    [BOB, Details("2", "Ann Example", "A1"), Details(birth_date="1980-04-03", wbc=5), Details("1", accession="A9")],
    ids=["same placeholder birth date", "other ID", "other birth date", "other accession"],
)
def test_identifier_is_never_replaced(row, store):
    add_specimen(store, "7", ANN)
    assert list_outcomes(apply_sheet(store, Sheet.from_mapping({"7": row}))) == ["refused"]
    assert get_details(store) == {"7": ANN}


def test_swapped_rows_are_refused(store):
    add_specimen(store, "7", ANN)
    add_specimen(store, "8", BOB)
    preview = apply_sheet(store, Sheet.from_mapping({"7": Details("2"), "8": Details("1")}))
    assert "7 has Patient ID 1 (not 2)" in preview.rows[0].message
    assert get_details(store) == {"7": ANN, "8": BOB}


def test_row_adds_fields_and_reports_replaced_count(store):
    add_specimen(store, "7", ANN)
    (row,) = apply_sheet(store, Sheet.from_mapping({"7": Details(patient_name="EXAMPLE, ANN", rbc=4.1, hb=120)})).rows
    assert "Red count 4.5 (not 4.1)" in row.message
    assert get_details(store)["7"] == ANN.merge(Details(rbc=4.1, hb=120))


def test_sheet_keyed_by_accession(store, parse_sheet):
    add_specimen(store, "7", ANN)
    add_specimen(store, "A2")
    preview = apply_sheet(store, parse_sheet("Accession,WBC,Notes", "a1,7.4,", "A2,5,"))
    assert get_details(store) == {"7": ANN.merge(Details(wbc=7.4)), "A2": Details(accession="A2", wbc=5)}
    assert preview.unread_columns == ["Notes"]


@pytest.mark.parametrize(
    "odd_rows",
    [["38,----"], ["39,5.10", "39,5.20"], ["BLANK,0.00"], [",3.3"]],
    ids=["masked", "rerun", "blank", "no key"],
)
def test_odd_rows_without_a_specimen_are_only_listed(odd_rows, store, parse_sheet):
    add_specimen(store, "00037")
    preview = apply_sheet(store, parse_sheet("Sample No.,WBC(10^3/uL)", "     00037,7.40", *odd_rows))
    assert list_outcomes(preview) == ["set", *["unmatched"] * len(odd_rows)]
    assert get_details(store) == {"00037": Details(wbc=7.4)}


def test_summary_is_true_and_names_everything(store, parse_sheet):
    for label in "abcde":
        add_specimen(store, label, Details(f"id-{label}"))
    rows = ["a,id-a,7", "b,other,7", "c,id-c,800", "d,id-d,5", "d,id-d,6", *(f"x{index},," for index in range(14))]
    preview = apply_sheet(store, parse_sheet("specimen,patient_id,WBC", *rows))
    assert preview.summary == (
        "New details for 1 specimen; 4 rows could not be used; 14 rows matched no specimen; 1 specimen had no row."
    )
    assert preview.films_without_row == ["e"]
    assert [question.heading for question in preview.unit_questions] == ["WBC"]
    assert all(f"'x{index}'" in "".join(preview.list_notices()) for index in range(14))
    assert [details.wbc for details in get_details(store).values()] == [7, None, None, None, None]


@pytest.mark.parametrize(
    ("details", "expected"),
    [
        (Details("2", accession="a1"), ["Accession a1 is also on 7, with Patient ID 1 (not 2)"]),
        (Details("1", "Bob Stone"), ["Patient ID 1 is also on 7, with Patient name Ann Example (not Bob Stone)"]),
        (
            Details("1", birth_date="1980-04-03"),
            ["Patient ID 1 is also on 7, with Date of birth 1900-01-01 (not 1980-04-03)"],
        ),
        (Details("1", "Example, Ann", "A1"), []),
    ],
)
def test_conflicts_between_specimens_are_named(details, expected, store):
    add_specimen(store, "7", ANN)
    add_specimen(store, "8")
    assert patients.find_conflicts(store, "", details) == expected
    assert list(apply_sheet(store, Sheet.from_mapping({"8": details})).rows[0].conflicts) == expected


def test_other_films_include_same_day_and_conflicting_ones(store):
    film_id = add_specimen(store, "a", Details("1", collected="2024-03-25", birth_date="1980-04-03"))
    same_day_id = add_specimen(store, "b", Details("1", collected="2024-03-25T08:00:00"))
    conflicting_id = add_specimen(store, "c", Details("1", collected="2024-03-01", birth_date="1980-03-04"))
    add_specimen(store, "d", BOB)
    films = [(film.specimen_id, film.conflicts) for film in patients.list_other_films(store, film_id)]
    assert films == [(same_day_id, []), (conflicting_id, ["Date of birth"])]


PEOPLE = st.integers(1, 3).map(lambda number: Details(str(number), f"Name {number}", f"A{number}", wbc=number))
LABELS = st.sampled_from(["7", "8", "A1"])


@given(st.lists(LABELS | st.dictionaries(LABELS, PEOPLE), max_size=10))
def test_no_sequence_of_sheets_changes_a_specimens_patient(steps):
    with Store(None) as store:
        for step in steps:
            before = {name: details for name, details in get_details(store).items() if details != Details()}
            if isinstance(step, str):
                add_specimen(store, step)
            else:
                assert preview_sheet(store, Sheet.from_mapping(step)) == apply_sheet(store, Sheet.from_mapping(step))
            assert before.items() <= get_details(store).items()
