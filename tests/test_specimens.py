"""Assigning photos to specimens: specimens are never pooled, and a review survives moving its photos."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from conftest import read_csv, run_cli, save_image
from reviewer import draw_small_field, load_conclusion, read_summary, save_photos, set_cell_type, sign

import bloodfilm

WBC = ("--wbc", 55, "--wbc-corrected")


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def analyze(*arguments, code=0):
    return run_cli("analyze", *arguments, "-o", "out", code=code)


def get_columns(out, *columns):
    return {name: tuple(row[column] for column in columns) for name, row in read_summary(out).items()}


@pytest.mark.parametrize("first", [1, 4], ids=["the same names", "new names"])
@pytest.mark.parametrize("review", ["corrected", "signed"])
def test_replaced_photos_create_new_specimen(first, review, out, tmp_path):
    analyze(save_photos(tmp_path / "card", [1, 2, 3]), *WBC)
    set_cell_type(out, "card", "blast", slice(3)) if review == "corrected" else sign(out, "card")
    before = read_summary(out)["card"]
    shutil.rmtree("card")
    assert "new specimen card (2)" in analyze(save_photos(tmp_path / "card", [4, 5], first))
    assert read_summary(out)["card"] == before
    assert get_columns(out, "white_cells", "blast_alert", "wbc", "status")["card (2)"] == ("2", "false", "", "waiting")
    assert "new specimen" not in analyze("card")
    assert len(read_summary(out)) == 2


def test_more_photos_extend_only_an_unsigned_specimen(out, tmp_path):
    analyze(save_photos(tmp_path / "card", [1, 2]))
    sign(out, "card")
    analyze(save_photos(tmp_path / "card", [3], first_number=3))
    analyze(save_photos(tmp_path / "card", [4], first_number=4))
    analyze(save_photos(tmp_path / "card", [5], first_number=5) / "IMG_0005.jpg")
    assert get_columns(out, "white_cells", "status") == {"card": ("2", "signed"), "card (2)": ("3", "waiting")}


def test_new_photos_beside_some_of_the_old_ones_stay_apart_until_a_person_merges_them(out, tmp_path):
    analyze(save_photos(tmp_path / "card", [1, 2, 3]))
    assert "kept apart as card (2)" in analyze(save_photos(tmp_path / "card", [4, 5]))
    analyze("card")
    assert get_columns(out, "white_cells") == {"card": ("3",), "card (2)": ("2",)}
    run_cli("specimens", "merge", out, "card", "card (2)")
    analyze("card")
    assert get_columns(out, "white_cells") == {"card": ("5",)}
    assert len({row["image"] for row in read_csv(out / "images.csv")}) == 5


@pytest.mark.parametrize(
    ("change", "given", "name"),
    [
        (lambda: None, "archive", "day1/p1"),
        (lambda: shutil.move("archive/day1/p1", "archive/day1/smith"), "archive/day1", "smith"),
        (lambda: shutil.move("archive", "elsewhere"), "elsewhere/day1", "p1"),
        (lambda: shutil.copytree("archive/day1/p1", "backup"), "backup", "p1"),
    ],
    ids=["from the parent", "renamed", "moved", "copied"],
)
def test_review_survives_moving_photos(change, given, name, out, tmp_path):
    analyze(save_photos(tmp_path / "archive" / "day1" / "p1", [1, 2]).parent)
    set_cell_type(out, "p1", "blast")
    sign(out, "p1")
    change()
    analyze(given)
    assert get_columns(out, "white_cells", "blast_alert", "status") == {name: ("2", "true", "signed")}


def test_renaming_photos_changes_only_their_names(out, tmp_path):
    analyze(save_photos(tmp_path / "p1", [1, 2, 3]))
    set_cell_type(out, "p1", "basophil")
    before = read_summary(out)
    for old, new in (("IMG_0001", "z"), ("IMG_0002", "IMG_0001"), ("IMG_0003", "IMG_0002")):
        shutil.move(f"p1/{old}.jpg", f"p1/{new}.jpg")
    analyze("p1")
    assert read_summary(out) == before
    types = {row["image"]: row["cell_type"] for row in read_csv(out / "cells.csv")}
    assert types == {"IMG_0001.jpg": "neutrophil", "IMG_0002.jpg": "neutrophil", "z.jpg": "basophil"}


@pytest.mark.parametrize("shared_kind", ["blank", "empty"])
def test_blank_or_empty_file_does_not_link_specimens(shared_kind, out, tmp_path):
    for day, seeds in (("day1", [1, 2]), ("day2", [3])):
        path = save_image(np.full((200, 200, 3), 240, np.uint8), save_photos(tmp_path / day / "p1", seeds) / "a.jpg")
        if shared_kind == "empty":
            path.write_bytes(b"")
        analyze(day, code=int(shared_kind == "empty"))
    assert get_columns(out, "white_cells") == {"p1": ("2",), "day2/p1": ("1",)}
    assert "mix-up" not in analyze("day1", "day2", code=int(shared_kind == "empty"))


def test_partial_copy_with_unmounted_originals_removes_nothing(out, tmp_path):
    analyze(save_photos(tmp_path / "drive" / "p1", range(6)))
    sign(out, "p1")
    save_photos(tmp_path / "desk" / "p1", range(2))
    shutil.move("drive", "unplugged")
    analyze("desk/p1")
    assert get_columns(out, "images", "status") == {"p1": ("6", "signed")}
    shutil.move("unplugged", "drive")
    analyze("drive/p1")
    assert get_columns(out, "images", "status") == {"p1": ("6", "signed")}


def test_misfiled_photo_is_flagged_and_counted_once(out, tmp_path):
    analyze(save_photos(tmp_path / "p1", [1]))
    assert "a likely mix-up" in analyze(save_photos(tmp_path / "p2", [1, 2, 3]))
    analyze("p1", "p2")
    assert get_columns(out, "white_cells") == {"p1": ("1",), "p2": ("2",)}
    assert all("another specimen" in row["flags"] for row in read_summary(out).values())
    run_cli("specimens", "remove", out, "p1")
    assert "another specimen" not in read_summary(out)["p2"]["flags"]


def test_a_specimen_keeps_its_model_and_settings(model, out, tmp_path):
    model.copy_with({}, name="ours", calibration=replace(model.card.calibration, doubtful=0.6)).save(tmp_path / "m")
    analyze(save_photos(tmp_path / "p1", [1, 2]), "--model", "m", "--single-cell")
    before = read_csv(out / "cells.csv")
    shutil.rmtree("m")
    analyze("p1", "--split-bands")
    assert read_csv(out / "cells.csv") == before
    analyze(save_photos(tmp_path / "p1", [3], first_number=3))
    assert {(row["kind"], row["model"].split()[0]) for row in read_csv(out / "images.csv")} == {("crop", "ours")}


def test_a_signed_specimen_is_redone_only_when_asked(out, tmp_path):
    analyze(save_photos(tmp_path / "p1", [1, 2]))
    set_cell_type(out, "p1", "blast")
    sign(out, "p1")
    for options in (["--um-per-px", 0.17], ["--um-per-px", 0.17, "--redo"]):
        assert "--amend" in analyze("p1", *options)
        assert {row["scale_source"] for row in read_csv(out / "images.csv")} == {"red cells"}
        assert read_summary(out)["p1"]["status"] == "signed"
    analyze("p1", "--um-per-px", 0.17, "--redo", "--amend", "wrong scale")
    sign(out, "p1")
    assert {row["scale_source"] for row in read_csv(out / "images.csv")} == {"user"}
    assert [row["cell_type"] for row in read_csv(out / "cells.csv")] == ["blast", "neutrophil"]


def test_a_white_count_belongs_to_one_specimen(out, tmp_path):
    save_photos(tmp_path / "all" / "p1", [1])
    save_photos(tmp_path / "all" / "p2", [2])
    assert "several" in analyze("all", *WBC, code=2)
    assert not out.exists()
    analyze("all/p1", *WBC)
    analyze("all")
    assert get_columns(out, "wbc") == {"p1": ("55",), "p2": ("",)}


def test_top_grouping_merges_subdirectories(out, tmp_path):
    for seed, directory in enumerate(["p1/a", "p1/b/c", "p1", "p2/a"]):
        save_photos(tmp_path / "cohort" / directory, [seed])
    analyze("cohort")
    assert len(read_summary(out)) == 4
    set_cell_type(out, "p1/a", "blast")
    analyze("cohort", "--specimens", "top")
    assert get_columns(out, "white_cells", "blast_alert") == {"p1": ("3", "true"), "p2": ("1", "false")}
    analyze("cohort")
    assert sorted(get_columns(out, "white_cells").values()) == [("1",), ("3",)]
    assert list(bloodfilm.analyze("cohort", specimens="top").differential) == ["p1", "p2"]


def test_missing_paths_and_exports_make_no_specimen(out, tmp_path):
    save_photos(tmp_path / "all" / "p1", [1])
    assert "no such file" in analyze("all", "absent", "p9/a.jpg", code=1)
    assert list(read_summary(out)) == ["p1"]
    run_cli("export", out, "--format", "crops", "-o", "all/crops")
    run_cli("export", out, "--format", "masks", "-o", "all/p1/masks")
    analyze("all")
    assert [(row["specimen"], row["image"]) for row in read_csv(out / "images.csv")] == [("p1", "p1/IMG_0001.jpg")]


def test_a_file_that_turns_unreadable_keeps_its_cells_and_makes_no_specimen(out, tmp_path):
    analyze(save_photos(tmp_path / "p1", [1, 2]))
    before = read_csv(out / "cells.csv")
    (tmp_path / "p1" / "IMG_0001.jpg").write_bytes(b"")
    assert "kept apart" not in analyze("p1", code=1)
    assert read_csv(out / "cells.csv") == before
    assert list(read_summary(out)) == ["p1"]
    assert "1 image could not be read" in read_summary(out)["p1"]["flags"]
    analyze(save_photos(tmp_path / "p1", [1]))
    assert "could not be read" not in read_summary(out)["p1"]["flags"]


def test_an_exact_copy_of_a_file_counts_once(out, tmp_path):
    analyze(save_photos(tmp_path / "p1", [1, 1, 2]))
    assert get_columns(out, "images", "white_cells", "duplicates") == {"p1": ("3", "2", "1")}


def test_excessive_directory_depth_raises_error(tmp_path):
    tmp_path.joinpath(*"d" * 120).mkdir(parents=True)
    assert "nested" in analyze("d", code=2)


class TestDetails:
    def write_sheet(self, tmp_path, *rows):
        (tmp_path / "sheet.csv").write_text("\n".join(["Specimen;Patient ID;WBC", *rows]))
        return "--details", "sheet.csv"

    @pytest.mark.usefixtures("absolute_counts_from_few_cells")
    def test_rows_go_to_their_specimens_and_the_rest_are_named(self, out, tmp_path):
        save_photos(tmp_path / "all" / "day1" / "p1", [1])
        save_photos(tmp_path / "all" / "day1" / "p2", [2])
        save_photos(tmp_path / "all" / "day2" / "p2", [3])
        output = analyze("all", *self.write_sheet(tmp_path, "P1;0042;7,5", "p2;7;1", "day2/p2;8;2", "p3;9;3"))
        assert get_columns(out, "patient_id", "wbc") == {
            "day1/p1": ("0042", "7.5"),
            "day1/p2": ("", ""),
            "day2/p2": ("8", "2"),
        }
        assert "could mean any of day1/p2, day2/p2" in output
        assert "match no specimen: 'p3'" in output
        assert "have no row: day1/p2" in output
        assert load_conclusion(out, "day1/p1").report.differential["neutrophil"].absolute == 7.5

    def test_the_next_patient_gets_the_new_row_and_never_the_last_patients(self, out, tmp_path):
        analyze(save_photos(tmp_path / "card", [1]), *self.write_sheet(tmp_path, "card;1;55"))
        assert "were not used" in analyze(save_photos(tmp_path / "card", [2]), "--details", "sheet.csv")
        assert get_columns(out, "patient_id", "wbc") == {"card": ("1", "55"), "card (2)": ("", "")}
        for _ in range(2):
            analyze("card", *self.write_sheet(tmp_path, "card;2;6"))
            assert get_columns(out, "patient_id", "wbc") == {"card": ("1", "55"), "card (2)": ("2", "6")}

    def test_photos_added_under_another_patients_name_are_another_specimen(self, out, tmp_path):
        analyze(save_photos(tmp_path / "card", [1]), *self.write_sheet(tmp_path, "card;1;55"))
        save_photos(tmp_path / "card", [2, 3], first_number=2)
        for _ in range(2):
            analyze("card", *self.write_sheet(tmp_path, "card;2;6"))
            assert get_columns(out, "patient_id", "white_cells") == {"card": ("1", "1"), "card (2)": ("2", "2")}


class TestArranging:
    @pytest.fixture(autouse=True)
    def create_two_specimens(self, in_tmp_path, out, tmp_path):
        save_photos(tmp_path / "all" / "p1", [1, 2, 3])
        save_photos(tmp_path / "all" / "p2", [4])
        analyze("all")
        set_cell_type(out, "p1", "blast")

    @pytest.mark.parametrize(
        ("step", "after"),
        [
            (["merge", "p2", "p1"], {"p2": ("4", "true", "started")}),
            (
                ["split", "p1", "p3", "IMG_0001.jpg"],
                {"p1": ("2", "false", "started"), "p2": ("1", "false", "waiting"), "p3": ("1", "true", "started")},
            ),
            (["rename", "p1", "=x"], {"'=x": ("3", "true", "started"), "p2": ("1", "false", "waiting")}),
            (["remove", "p1"], {"p2": ("1", "false", "waiting")}),
        ],
        ids=["merge", "split", "rename", "remove"],
    )
    def test_each_step_outlasts_a_run_and_can_be_undone(self, step, after, out):
        before = read_csv(out / "cells.csv")
        run_cli("specimens", step[0], out, *step[1:])
        analyze("all")
        assert get_columns(out, "white_cells", "blast_alert", "status") == after
        run_cli("specimens", "undo", out)
        assert read_csv(out / "cells.csv") == before
        assert "nothing to undo" in run_cli("specimens", "undo", out, code=2)

    def test_a_removed_specimen_is_listed_and_restored(self, out):
        run_cli("specimens", "remove", out, "p1")
        assert "removed" in run_cli("specimens", "list", out)
        assert "specimens restore" in analyze("all")
        run_cli("specimens", "restore", out, "p1")
        assert read_summary(out)["p1"]["blast_alert"] == "true"

    def test_two_patients_are_not_merged_and_names_stay_unique(self, out, tmp_path):
        (tmp_path / "sheet.csv").write_text("specimen,patient_id\np1,1\np2,2")
        analyze("all", "--details", "sheet.csv")
        assert "differ in their" in run_cli("specimens", "merge", out, "p1", "p2", code=2)
        assert "another specimen" in run_cli("specimens", "rename", out, "p1", "p2", code=2)
        assert "but not all" in run_cli("specimens", "split", out, "p1", "p3", "*", code=2)


def test_saving_from_python_never_pools_and_keeps_the_review(out):
    bloodfilm.analyze(draw_small_field(1)).save(out)
    set_cell_type(out, "image", "blast")
    sign(out, "image")
    bloodfilm.analyze(draw_small_field(1)).save(out)
    bloodfilm.analyze(draw_small_field(2)).save(out)
    expected = {"image": ("1", "true", "signed"), "image (2)": ("1", "false", "waiting")}
    assert get_columns(out, "white_cells", "blast_alert", "status") == expected
    other = out.with_name("other")
    bloodfilm.analyze([draw_small_field(3), draw_small_field(4)]).save(other)
    bloodfilm.load(out).save(other)
    assert sorted(get_columns(other, "white_cells", "blast_alert", "status").values()) == sorted(
        [*expected.values(), ("2", "false", "waiting")]
    )


def test_emptied_directory_does_not_extend_earlier_specimen(out, tmp_path):
    analyze(save_photos(tmp_path / "card", [1, 2]))
    for number in (1, 2):
        (tmp_path / f"part{number}").mkdir()
        shutil.move(f"card/IMG_000{number}.jpg", f"part{number}")
        analyze(f"part{number}")
    analyze(save_photos(tmp_path / "card", [3]))
    assert get_columns(out, "white_cells") == {"card": ("2",), "card (2)": ("1",)}


def test_other_patients_row_is_refused_for_known_photos(out, tmp_path):
    for row in ("1,A1", "2,A2"):
        (tmp_path / "sheet.csv").write_text(f"specimen,patient_id,accession\ncard,{row}")
        output = analyze(save_photos(tmp_path / "card", [1]), "--details", "sheet.csv")
    assert "another patient's" in output
    assert get_columns(out, "patient_id", "accession") == {"card": ("1", "A1")}
