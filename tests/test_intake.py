"""New photos join a specimen only on evidence, and no run alters a signed one."""

import shutil
from pathlib import Path

import pytest
from conftest import read_csv, run_cli, save_image
from PIL import ExifTags, Image
from reviewer import draw_small_field, load_conclusion, read_summary, save_photos, sign

import bloodfilm
from bloodfilm.io.images.discovery import discover_sources
from bloodfilm.services.analysis.placement import add_digest
from bloodfilm.services.review import signing
from bloodfilm.services.specimens import arranging
from bloodfilm.store.files import FileState
from bloodfilm.store.store import Store

OUT = Path("out")
CARD = Path("card")


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def analyze(*arguments, code=0):
    return run_cli("analyze", *arguments, "-o", OUT, code=code)


def write_sheet(*rows, header="specimen,patient_id,patient_name,collected,wbc"):
    Path("sheet.csv").write_text("\n".join([header, *rows]), encoding="utf-8")
    return "--details", "sheet.csv"


def get_columns(*columns):
    return {name: tuple(row[column] for column in columns) for name, row in read_summary(OUT).items()}


def save_timed_photo(seed, capture_time):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = f"2024:03:25 {capture_time}:00"
    save_image(draw_small_field(seed), CARD / f"IMG_{seed}.jpg", quality=92, exif=exif)


def list_obstacle_codes(name):
    with Store(OUT) as store:
        return {obstacle.code for obstacle in signing.list_obstacles(store, load_conclusion(OUT, name))}


@pytest.mark.parametrize("is_signed", [False, True], ids=["unsigned", "signed"])
@pytest.mark.parametrize(
    ("first_row", "second_row"),
    [
        ("card,,,,5", "card,2,,,"),
        ("card,,Ann,,", "card,2,,,"),
        ("card,2,,2024-03-01,", "card,2,,2024-03-08,"),
        ("card,2,,,5", "card,2,,,6"),
    ],
    ids=["only a count", "only a name", "later date", "other count"],
)
def test_photos_with_other_details_are_a_new_specimen(first_row, second_row, is_signed):
    analyze(save_photos(CARD, [1]), *write_sheet(first_row))
    if is_signed:
        sign(OUT, "card")
    before = read_summary(OUT)["card"]
    for _ in range(2):
        analyze(save_photos(CARD, [2, 3], first_number=2), *write_sheet(second_row))
        assert read_summary(OUT)["card"] == before
        assert get_columns("white_cells", "patient_id")["card (2)"] == ("2", "2")


def test_photos_with_another_white_count_are_a_new_specimen():
    analyze(save_photos(CARD, [1]), "--wbc", 5, "--wbc-corrected")
    analyze(save_photos(CARD, [2], first_number=2), "--wbc", 6, "--wbc-corrected")
    assert get_columns("white_cells", "wbc") == {"card": ("1", "5"), "card (2)": ("1", "6")}


def test_photos_with_the_same_details_extend_a_specimen():
    analyze(save_photos(CARD, [1]), *write_sheet("card,1,,,"))
    analyze(save_photos(CARD, [2], first_number=2), *write_sheet("card,1,Ann,,5"))
    assert get_columns("white_cells", "wbc") == {"card": ("2", "5")}


def test_signed_specimen_takes_photos_only_with_amend():
    analyze(save_photos(CARD, [1]))
    sign(OUT, "card")
    analyze(save_photos(CARD, [2], first_number=2), "--amend", "one more field")
    draft = load_conclusion(OUT, "card")
    assert (draft.amendment.reason, draft.report.differential.white_cells) == ("one more field", 2)
    assert get_columns("white_cells") == {"card": ("1",)}
    sign(OUT, "card")
    assert "card is signed" in analyze(save_photos(CARD, [3], first_number=3))
    assert get_columns("white_cells", "status") == {"card": ("2", "signed"), "card (2)": ("1", "waiting")}


def test_signed_specimen_takes_details_only_with_amend():
    analyze(save_photos(CARD, [1]), *write_sheet("card,1,,,5"))
    sign(OUT, "card")
    before = read_summary(OUT)
    assert "--amend" in analyze(CARD, *write_sheet("card,1,,,6"))
    assert "--amend" in analyze(CARD, "--wbc", 6, "--wbc-corrected")
    assert "Patient ID 1 (not 2)" in analyze(CARD, *write_sheet("card,2,,,6"), "--amend", "wrong ID")
    shutil.copy(CARD / "IMG_0001.jpg", CARD / "copy.jpg")
    analyze(CARD)
    assert read_summary(OUT) == before
    assert load_conclusion(OUT, "card").amendment is None
    analyze(CARD, *write_sheet("card,1,,,6"), "--amend", "rerun")
    assert load_conclusion(OUT, "card").report.details.wbc == 6


def test_old_photos_copied_beside_new_ones_are_not_pooled():
    analyze(save_photos(CARD, [1, 2]))
    sign(OUT, "card")
    shutil.copytree(CARD, "next")
    for _ in range(2):
        analyze(save_photos(Path("next"), [3], first_number=3), *write_sheet("next,2,,,"))
        assert get_columns("white_cells", "patient_id") == {"card": ("2", ""), "next": ("1", "2")}
    assert read_summary(OUT)["card"]["status"] == "signed"


def test_capture_times_separate_sittings():
    save_timed_photo(1, "09:00")
    analyze(CARD)
    save_timed_photo(2, "09:20")
    analyze(CARD)
    save_timed_photo(3, "11:00")
    assert "another sitting" in analyze(CARD)
    assert get_columns("white_cells") == {"card": ("2",), "card (2)": ("1",)}
    assert "taken in 2 sittings" in bloodfilm.analyze(CARD).notices[0]


@pytest.mark.parametrize("transfer", [shutil.move, shutil.copy], ids=["moved", "copied"])
def test_misfiled_photo_flags_both_specimens_until_it_is_assigned(transfer):
    save_photos(Path("all/p1"), [1, 2])
    save_photos(Path("all/p2"), [3], first_number=3)
    analyze("all")
    transfer("all/p1/IMG_0002.jpg", "all/p2")
    for _ in range(2):
        assert "a likely mix-up" in analyze("all")
        assert all("another specimen" in flags for (flags,) in get_columns("flags").values())
    assert "shared_photo" in list_obstacle_codes("p1") & list_obstacle_codes("p2")
    with Store(OUT) as store:
        p2_id = store.specimens.find_by_name("p2").id
        (photo,) = arranging.list_shared_photos(store, p2_id)
        arranging.assign_photos(store, [photo.file_id], p2_id)
    for _ in range(2):
        assert "mix-up" not in analyze("all")
        assert get_columns("white_cells") == {"p1": ("1",), "p2": ("2",)}


def test_photo_misfiled_under_a_signed_specimen_blocks_its_owner():
    save_photos(Path("all/p1"), [1, 2])
    save_photos(Path("all/p2"), [3], first_number=3)
    analyze("all")
    sign(OUT, "p2")
    before = read_summary(OUT)["p2"]
    shutil.move("all/p1/IMG_0002.jpg", "all/p2")
    assert "a likely mix-up" in analyze("all")
    assert read_summary(OUT)["p2"] == before
    assert "shared_photo" in list_obstacle_codes("p1")


def test_single_moved_photo_does_not_pull_in_another_directory():
    analyze(save_photos(Path("p1"), [1]))
    shutil.move("p1/IMG_0001.jpg", save_photos(Path("p2"), [2, 3], first_number=2))
    analyze("p2")
    assert get_columns("white_cells") == {"p1": ("1",), "p2": ("2",)}


@pytest.mark.parametrize("parent", ["archive", "archive/day1"])
def test_rows_go_to_new_specimens_of_an_archive(parent):
    save_photos(Path(parent, "7"), [1])
    save_photos(Path(parent, "8"), [2])
    analyze("archive", *write_sheet("7,1,,,5", "8,,,,6"))
    sign(OUT, next(iter(read_summary(OUT))))
    before = read_summary(OUT)
    save_photos(Path("archive/day2/7"), [3])
    save_photos(Path("archive/day2/8"), [4])
    for _ in range(2):
        analyze("archive", *write_sheet("7,3,,,7", "8,4,,,8"))
        assert before.items() <= read_summary(OUT).items()
        assert [get_columns("patient_id")[name] for name in ("day2/7", "day2/8")] == [("3",), ("4",)]


def test_white_count_option_requires_a_unit_if_ambiguous():
    assert "needs its unit" in analyze(save_photos(CARD, [1]), "--wbc", 800, "--wbc-corrected", code=2)
    analyze(CARD, "--wbc", "800/uL", "--wbc-corrected")
    assert get_columns("wbc") == {"card": ("0.8",)}


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (["card,1,,,800"], "Put the unit in the heading"),
        (["card,1,,2162-01-01,"], "row 2: collected: 2162-01-01 is in the future"),
        (["card,1,,,5", "card,1,,,6"], "row 3 gives other details"),
    ],
)
def test_invalid_row_of_a_specimen_fails_the_run(rows, expected):
    assert expected in analyze(save_photos(CARD, [1]), *write_sheet(*rows), code=2)
    with pytest.raises(bloodfilm.BloodfilmError, match=expected):
        bloodfilm.analyze(CARD, details="sheet.csv")
    analyze(CARD, *write_sheet("card,1,,,5"))
    assert get_columns("patient_id") == {"card": ("1",)}


def test_python_details_are_validated():
    with pytest.raises(bloodfilm.BloodfilmError, match=r"details\['image'\].wbc: 7400"):
        bloodfilm.analyze(draw_small_field(1), details={"image": bloodfilm.Details(wbc=7400)})


def test_raw_file_beside_its_photo_is_skipped():
    save_photos(CARD, [1])
    (CARD / "img_0001.DNG").write_bytes(b"raw")
    assert len(discover_sources(sorted(CARD.iterdir())).sources) == 1
    analyze(CARD)
    assert [row["image"] for row in read_csv(OUT / "images.csv")] == ["IMG_0001.jpg"]
    (CARD / "IMG_0002.NEF").write_bytes(b"other raw")
    assert "raw file is not read" in analyze(CARD, code=1)
    analyze(save_photos(CARD, [2], first_number=2))
    assert "could not be read" not in read_summary(OUT)["card"]["flags"]


@pytest.fixture
def uploaded_card():
    """The id of a specimen uploaded from a card that still had the two photos of `first`."""
    analyze(save_photos(Path("first"), [1, 2]))
    (group,) = discover_sources([save_photos(CARD, [1, 2, 3])]).groups
    with Store(OUT) as store:
        specimen = arranging.create_specimen(store, "card")
        for source in group.sources:
            file_id = store.files.add(specimen.id, add_digest(store, source))
            store.files.set_state(file_id, FileState.OBSERVED, shows_blood=True)
        return specimen.id


def test_moved_directory_stays_with_its_own_film_despite_copies_on_a_later_card(uploaded_card):
    Path("archive").mkdir()
    analyze(save_photos(Path("first").rename("archive/card"), [4], first_number=4))
    with Store(OUT) as store:
        file_counts = [len(store.files.list_for_specimen(specimen.id)) for specimen in store.specimens.list_all()]
    assert file_counts == [3, 3]


def test_all_shared_photos_are_assigned_and_restored_in_one_step(uploaded_card):
    with Store(OUT) as store:
        photos = arranging.list_shared_photos(store, uploaded_card)
        description = arranging.assign_photos(store, [photo.file_id for photo in photos], photos[0].other_specimen_id)
        assert description == "Placed 2 photos in first"
        assert arranging.list_shared_photos(store, uploaded_card) == []
        arranging.undo_arrangement(store)
        assert arranging.list_shared_photos(store, uploaded_card) == photos
