"""Sealed specimens, amendments, stale edits, undo, and merging, splitting and removing specimens."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from conftest import read_csv, run_cli, save_image
from reviewer import clear_film_obstacles, draw_small_field, read_exports, read_summary, save_photos, view_and_sign

import bloodfilm
from bloodfilm.domain.details import Details
from bloodfilm.domain.edits import EditContext, Topic
from bloodfilm.domain.errors import BloodfilmError, SealedSpecimenError, StaleEditError
from bloodfilm.io.images.sources import Source
from bloodfilm.services.conclusion.specimen import conclude, conclude_result
from bloodfilm.services.delivery.publishing import get_page_name, list_summaries, publish
from bloodfilm.services.review import editing, lab_settings, signing
from bloodfilm.services.specimens import arranging
from bloodfilm.store.store import Store


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """An analysis of the films `a`, with three photos, and `b`, with one. Each photo shows one neutrophil."""
    root = tmp_path_factory.mktemp("sealing")
    run_cli("analyze", save_photos(root / "a", [1, 2, 3]), save_photos(root / "b", [4]), "-o", root / "out")
    return root


@pytest.fixture
def store(template, tmp_path):
    with Store(shutil.copytree(template / "out", tmp_path / "out")) as opened:
        yield opened


@pytest.fixture
def film(store):
    return store.specimens.find_by_name("a").id


@pytest.fixture
def other(store):
    return store.specimens.find_by_name("b").id


@pytest.fixture
def signature(store, film):
    editing.set_details(store, film, Details(patient_id="1", accession="A1", wbc=7))
    set_type(store, film, 0, lab_settings.add_class(store, "Hairy cell", True))
    signed = view_and_sign(store, film)
    publish(store)
    return signed


def set_type(store, specimen_id, rows, cell_type, **context):
    cell_ids = np.atleast_1d(conclude(store, specimen_id).cells["cell_id"][rows])
    changes = {cell_id: {"cell_type": cell_type} for cell_id in cell_ids}
    return editing.correct_cells(store, specimen_id, changes, EditContext(**context))


def get_types(store, specimen_id):
    return conclude(store, specimen_id).cells["cell_type"].tolist()


def get_revision(store, specimen_id):
    return store.specimens.get(specimen_id).revision


def split_off(store, specimen_id, index=0):
    arranging.split_specimen(store, specimen_id, [store.files.list_for_specimen(specimen_id)[index].id], "part")
    return store.specimens.find_by_name("part").id


def read_tables(store, name="a"):
    publish(store)
    names = ("cells.csv", "images.csv", "differential.csv", "findings.csv", "summary.csv")
    rows = [row for file in names for row in read_csv(store.directory / file) if row["specimen"] == name]
    return [{column: value for column, value in row.items() if value} for row in rows]


WRITES = {
    "cell": lambda store, film: set_type(store, film, 1, "basophil"),
    "grade": lambda store, film: editing.record_decisions(store, film, Topic.GRADE, {"teardrop": "many"}),
    "details": lambda store, film: editing.set_details(store, film, Details(patient_id="2", wbc=9)),
    "comment": lambda store, film: editing.set_comment(store, film, "Seen again"),
    "split": split_off,
    "merge": lambda store, film: arranging.merge_specimens(store, film, [store.specimens.find_by_name("b").id]),
    "remove": arranging.remove_specimen,
    "file": lambda store, film: store.files.add(film, Source("new.jpg", "", digest="0" * 64)),
    "upload": lambda store, film: store.files.expect_files(film, ["new.jpg"]),
    "observation": lambda store, film: store.observations.begin(store.files.list_for_specimen(film)[0]),
    "model": lambda store, film: store.specimens.save(replace(store.specimens.get(film), model="other")),
}


@pytest.mark.parametrize("write", WRITES)
def test_write_to_sealed_specimen_raises_error(write, signature, store, film):
    before = store.database.to_bytes()
    with pytest.raises(SealedSpecimenError, match="a is signed; open an amendment"):
        WRITES[write](store, film)
    assert store.database.to_bytes() == before


def test_snapshot_equals_signed_draft(store, film):
    clear_film_obstacles(store, film)
    draft = conclude(store, film)
    view_and_sign(store, film)
    signed = conclude(store, film)
    assert (signed.report, signed.images) == (draft.report, draft.images)
    np.testing.assert_equal(dict(signed.cells.columns), dict(draft.cells.columns))
    np.testing.assert_equal(vars(signed.outputs), vars(draft.outputs))
    assert list(signed.objects.records()) == list(draft.objects.records())


def test_rule_and_class_changes_leave_film_signed(signature, store, film, other, tmp_path):
    before = read_tables(store), read_exports(store, film, tmp_path / "before")
    counting = store.lab.get_counting()
    store.lab.set_counting(replace(counting, rules=counting.active_rules[1:], split_bands=True))
    lab_settings.add_class(store, "Hairy cell", is_white=False)
    lab_settings.rename_class(store, "hairy_cell", "Villous")
    set_type(store, other, 0, "monocyte")
    assert (read_tables(store), read_exports(store, film, tmp_path / "after")) == before
    assert read_summary(store.directory)["a"]["status"] == "signed"
    assert conclude(store, other).report.differential["band"].part_of == "neutrophil"


@pytest.mark.parametrize("write", ["cell", "grade", "details", "split", "merge"])
def test_signed_version_stays_result_until_amendment_is_signed(write, signature, store, film, tmp_path):
    before = read_tables(store), read_exports(store, film, tmp_path / "before")
    page = (store.directory / get_page_name(film)).read_text()
    signing.open_amendment(store, film, "Second review", "Ann")
    WRITES[write](store, film)
    assert (read_tables(store), read_exports(store, film, tmp_path / "after")) == before
    assert (store.directory / get_page_name(film)).read_text() == page
    assert (list_summaries(store, [film])[0].status, conclude(store, film).amendment.author) == ("changed", "Ann")
    second = view_and_sign(store, film)
    assert (second.version, second.reason, conclude(store, film).signatures) == (
        2,
        "Second review",
        [signature, second],
    )
    assert read_tables(store) != before[0]
    assert (store.directory / get_page_name(film, 1)).read_text() == page


def test_discard_reverts_edits_and_new_observations(signature, store, film, template, tmp_path):
    before = read_tables(store), read_exports(store, film, tmp_path / "before")
    signing.open_amendment(store, film, "Wrong scale")
    for write in ("cell", "grade", "details", "comment"):
        WRITES[write](store, film)
    run_cli("analyze", template / "a", "-o", store.directory, "--redo", "--um-per-px", 0.17)
    assert conclude(store, film).images[0].um_per_px == 0.17
    assert (read_tables(store), read_exports(store, film, tmp_path / "amending")) == before
    run_cli("specimens", "amend", store.directory, "a", "--discard")
    assert store.signatures.is_sealed(film)
    signing.open_amendment(store, film, "Second review")
    assert conclude(store, film).report == signature.report
    assert conclude(store, film).images == conclude_result(store, film).images


def test_discard_refuses_to_drop_added_photos(signature, store, film, other):
    signing.open_amendment(store, film, "More photos")
    arranging.merge_specimens(store, film, [other])
    with pytest.raises(BloodfilmError, match="gained or lost photos"):
        signing.discard_amendment(store, film)
    arranging.undo_arrangement(store)
    signing.discard_amendment(store, film)
    assert conclude(store, film).signature == signature


def test_signing_again_needs_amendment_with_reason(signature, store, film):
    assert view_and_sign(store, film) == signature
    with pytest.raises(SealedSpecimenError):
        view_and_sign(store, film, "Second reviewer")
    assert "needs a reason" in run_cli("specimens", "amend", store.directory, "a", "--reason", " ", code=2)
    assert "has not been signed" in run_cli("specimens", "amend", store.directory, "b", "--reason", "x", code=2)
    run_cli("specimens", "amend", store.directory, "a", "--reason", "Second opinion")
    assert view_and_sign(store, film, "Second reviewer").reason == "Second opinion"


def test_failed_command_opens_no_amendment(signature, store, film):
    run_cli("specimens", "split", store.directory, "a", "part", "none.jpg", "--amend", "Mixed up", code=2)
    assert store.signatures.is_sealed(film)
    run_cli("specimens", "split", store.directory, "a", "part", "IMG_0001.jpg", "--amend", "Mixed up")
    assert store.signatures.get_amendment(film).reason == "Mixed up"


def test_saving_into_another_analysis_keeps_film_sealed(signature, store, tmp_path):
    run_cli("analyze", save_photos(tmp_path / "c", [5]), "-o", tmp_path / "archive", "--split-bands")
    bloodfilm.load(store.directory).save(tmp_path / "archive")
    with Store(tmp_path / "archive") as archive:
        assert read_tables(archive) == read_tables(store)


def test_missing_photos_block_signing(store, film):
    store.files.expect_files(film, ["4.jpg", "5.jpg"])
    with pytest.raises(BloodfilmError, match="2 photos never arrived"):
        view_and_sign(store, film)
    store.files.dismiss_missing(film, ["4.jpg", "5.jpg"])
    assert view_and_sign(store, film).version == 1


def test_stale_edit_is_refused_and_names_current_value(store, film):
    base = get_revision(store, film)
    set_type(store, film, 0, "blast", base_revision=base, client_id="second")
    with pytest.raises(StaleEditError, match="cell type is now “blast”"):
        set_type(store, film, 0, "lymphocyte", base_revision=base, client_id="first")
    set_type(store, film, 1, "monocyte", base_revision=base, client_id="first")
    set_type(store, film, 1, "basophil", base_revision=base, client_id="first")
    assert get_types(store, film) == ["blast", "basophil", "neutrophil"]


def test_stale_edit_to_another_detection_of_same_cell_is_refused(tmp_path):
    for name in ("1.png", "2.png"):
        save_image(draw_small_field(1), tmp_path / "film" / name)
    run_cli("analyze", tmp_path / "film", "-o", tmp_path / "out")
    with Store(tmp_path / "out") as store:
        (specimen,) = store.specimens.list_all()
        set_type(store, specimen.id, 0, "blast", client_id="second")
        with pytest.raises(StaleEditError):
            set_type(store, specimen.id, 1, "monocyte", base_revision=specimen.revision, client_id="first")


@pytest.mark.parametrize(
    ("edit", "values", "message"),
    [
        (editing.set_details, (Details(wbc=5), Details(wbc=6)), "White count is now “5"),
        (editing.set_comment, ("One", "Two"), "comment is now “One”"),
        (
            lambda store, film, grade, context: editing.record_decisions(
                store, film, Topic.GRADE, {"teardrop": grade}, context
            ),
            ("few", "many"),
            "grade of teardrop is now “few”",
        ),
    ],
)
def test_stale_film_level_edit_is_refused(edit, values, message, store, film):
    base = get_revision(store, film)
    edit(store, film, values[0], EditContext("1", base, "first"))
    with pytest.raises(StaleEditError, match=message):
        edit(store, film, values[1], EditContext("2", base, "second"))
    edit(store, film, values[1], EditContext("3", get_revision(store, film), "second"))


def test_stale_rules_are_refused(store):
    counting, base = store.lab.get_counting(), store.lab.get_rules_revision()
    store.lab.set_counting(replace(counting, split_bands=True), base)
    with pytest.raises(StaleEditError):
        store.lab.set_counting(replace(counting, rules=()), base)
    assert store.lab.get_counting().split_bands


def test_undo_survives_reopening_and_is_idempotent(store, film, other):
    set_type(store, film, 0, "monocyte")
    set_type(store, film, slice(2), "basophil")
    set_type(store, other, 0, "blast")
    with Store(store.directory) as reopened:
        assert editing.get_undoable_edit(reopened, film).description == "cell type “basophil” (2 cells)"
        for _ in range(2):
            editing.undo_latest(reopened, film, EditContext("undo"))
    assert (get_types(store, film), get_types(store, other)) == (["monocyte", "neutrophil", "neutrophil"], ["blast"])


def test_undo_does_not_revert_later_edit_of_another_client(store, film):
    set_type(store, film, 0, "monocyte", client_id="first")
    base = get_revision(store, film)
    set_type(store, film, 1, "blast", client_id="second")
    with pytest.raises(StaleEditError):
        editing.undo_latest(store, film, EditContext("undo", base, "first"))


def test_undo_leaves_split_off_film_untouched(store, film):
    set_type(store, film, slice(2), "monocyte")
    part = split_off(store, film)
    signed = view_and_sign(store, part)
    editing.undo_latest(store, film)
    assert (get_types(store, film), editing.get_undoable_edit(store, film)) == (["neutrophil"] * 2, None)
    assert conclude(store, part).signature == signed
    signing.open_amendment(store, part, "Second review")
    assert (get_types(store, part), editing.get_undoable_edit(store, part)) == (["monocyte"], None)


def test_bulk_edit_spares_confirmed_blasts_and_dropped_cells(store, film):
    set_type(store, film, 0, "blast")
    set_type(store, film, 1, "dropped")
    result = set_type(store, film, slice(None), "lymphocyte", client_id="tab")
    assert get_types(store, film) == ["blast", "dropped", "lymphocyte"]
    assert result.message == "Left unchanged: 1 confirmed blast and 1 dropped cell."
    set_type(store, film, 1, "blast", client_id="tab")
    assert not set_type(store, film, slice(2), "monocyte", client_id="tab").message
    assert get_types(store, film) == ["monocyte", "monocyte", "lymphocyte"]


def test_client_edit_does_not_mark_cells_as_viewed(store, film):
    set_type(store, film, slice(None), "lymphocyte", client_id="tab")
    assert [obstacle.code for obstacle in signing.list_obstacles(store, conclude(store, film))] == [
        "unseen_cells",
        "no_patient",
    ]


def test_chosen_cells_have_one_limit(store, film, monkeypatch):
    monkeypatch.setattr(editing, "MAX_CHOSEN_CELLS", 2)
    with pytest.raises(BloodfilmError, match="up to 2 chosen cells"):
        editing.choose_report_cells(store, film, conclude(store, film).cells["cell_id"].tolist())


def test_undoing_merge_returns_name_and_keeps_later_count(store, film, other):
    editing.set_details(store, other, Details(patient_name="Ann Lee"))
    arranging.merge_specimens(store, film, [other])
    editing.set_details(store, film, replace(store.edits.get_details(film), rbc=4.5))
    arranging.undo_arrangement(store)
    assert (store.edits.get_details(film), store.edits.get_details(other)) == (
        Details(rbc=4.5),
        Details(patient_name="Ann Lee"),
    )


def test_signed_film_is_never_merged_away(signature, store, film, other):
    signing.open_amendment(store, film, "Same film")
    with pytest.raises(BloodfilmError, match="a has been signed"):
        arranging.merge_specimens(store, other, [film])


@pytest.mark.parametrize("is_signed", [True, False])
def test_split_is_not_undone_once_part_is_signed_or_another_patients(is_signed, store, film):
    editing.set_details(store, film, Details(patient_id="1"))
    part = split_off(store, film)
    view_and_sign(store, part) if is_signed else editing.set_details(store, part, Details(patient_id="2"))
    with pytest.raises(BloodfilmError, match="has been signed" if is_signed else "Patient ID"):
        arranging.undo_arrangement(store)
    assert len(store.files.list_for_specimen(part)) == 1


def test_removed_specimen_without_photos_is_listed_and_restored(store, film, other):
    empty = arranging.create_specimen(store, "empty").id
    arranging.remove_specimen(store, empty)
    arranging.merge_specimens(store, film, [other])
    assert [specimen.id for specimen in arranging.list_removed(store)] == [empty]
    arranging.restore_specimen(store, empty)
    assert arranging.list_removed(store) == []


@pytest.mark.parametrize("owner", ["a", "b"])
@pytest.mark.parametrize("is_reencoded", [False, True])
def test_shared_photo_blocks_signing_until_assigned(owner, is_reencoded, tmp_path):
    directories = save_photos(tmp_path / "a", [1, 2, 3]), save_photos(tmp_path / "b", [4, 5, 6])
    run_cli("analyze", *directories, "-o", tmp_path / "out")
    if is_reencoded:
        save_image(draw_small_field(1), tmp_path / "b" / "stray.jpg", quality=80)
    else:
        shutil.copy(tmp_path / "a" / "IMG_0001.jpg", tmp_path / "b" / "stray.jpg")
    run_cli("analyze", *directories, "-o", tmp_path / "out")
    with Store(tmp_path / "out") as store:
        ids = {name: store.specimens.find_by_name(name).id for name in "ab"}
        for _ in range(2):
            for specimen_id in ids.values():
                with pytest.raises(BloodfilmError, match="also under"):
                    view_and_sign(store, specimen_id)
            (photo,) = arranging.list_shared_photos(store, ids[owner])
            run_cli("specimens", "place", store.directory, owner, photo.name)
            run_cli("analyze", *directories, "-o", store.directory)
            counts = {name: len(conclude(store, specimen_id).cells) for name, specimen_id in ids.items()}
            assert counts == ({"a": 3, "b": 3} if owner == "a" else {"a": 2, "b": 4})
            assert not any(conclude(store, specimen_id).mixed_with for specimen_id in ids.values())
            arranging.undo_arrangement(store)
        arranging.assign_photos(store, [photo.file_id], ids[owner])
        assert [view_and_sign(store, specimen_id).version for specimen_id in ids.values()] == [1, 1]
