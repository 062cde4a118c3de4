"""End-to-end deduplication, from photos and videos to the report."""

import os
import shutil

import cv2
import numpy as np
import pytest
from conftest import draw_crop, read_csv, run_cli, save_image
from videos import write_video

from bloodfilm import synthetic
from bloodfilm.domain.edits import SEPARATE, EditContext, Topic
from bloodfilm.services.conclusion.specimen import conclude
from bloodfilm.services.review import editing
from bloodfilm.services.review.originals import open_original
from bloodfilm.store.store import Store

TYPES = ["neutrophil", "lymphocyte", "monocyte", "neutrophil", "eosinophil", "neutrophil"]


@pytest.fixture(scope="module")
def film():
    """1100 by 400 pixels, with a white cell at its centre."""
    return synthetic.generate_film(
        (220, 80), 0.2, TYPES, spread=synthetic.CellDistribution(platelet_cover=0.012), seed=2
    ).pixels


def analyze_directory(directory, *options, code=0):
    """The conclusion of each specimen in the folder, whose output lies beside it."""
    run_cli("analyze", directory, "-o", directory.parent / "out", *options, code=code)
    with Store(directory.parent / "out") as store:
        return [conclude(store, specimen.id) for specimen in store.specimens.list_all()]


def read_object_counts(directory):
    (row,) = read_csv(directory.parent / "out" / "summary.csv")
    return int(row["red_cells"]), int(row["red_cells"]) * float(row["platelets_per_1000_red"]) / 1000


@pytest.fixture(scope="module")
def whole_film(tmp_path_factory, film):
    directory = save_image(film, tmp_path_factory.mktemp("whole") / "film" / "a.png").parent
    analyze_directory(directory)
    return read_object_counts(directory)


@pytest.fixture
def halves(tmp_path, film):
    save_image(film[:, :700], tmp_path / "film" / "left.jpg", quality=92)
    save_image(cv2.resize(np.rot90(film[:, 400:]), None, fx=1.3, fy=1.3), tmp_path / "film" / "right.jpg", quality=92)
    return tmp_path / "film"


def assert_counted_once(conclusion, directory, whole_film):
    red_cells, platelets = read_object_counts(directory)
    assert len(conclusion.cells.counted) == len(TYPES)
    assert red_cells > 100
    assert red_cells == pytest.approx(whole_film[0], rel=0.03)
    assert platelets == pytest.approx(whole_film[1], rel=0.15)


def is_mixed_up(conclusion):
    return any("another specimen" in flag.text for flag in conclusion.report.flags)


def test_overlapping_photos_count_each_cell_once(halves, whole_film):
    (conclusion,) = analyze_directory(halves)
    assert_counted_once(conclusion, halves, whole_film)
    rows = {row["cell_id"]: row for row in read_csv(halves.parent / "out" / "cells.csv")}
    duplicates = [row for row in rows.values() if row["duplicate_of"]]
    assert conclusion.report.duplicates == len(duplicates) > 0
    for row in duplicates:
        assert rows[row["duplicate_of"]]["duplicate_of"] == ""
        assert rows[row["duplicate_of"]]["image"] != row["image"]


def test_added_photo_is_matched_with_existing_ones(halves, whole_film, tmp_path):
    later = (halves / "right.jpg").rename(tmp_path / "right.jpg")
    analyze_directory(halves)
    later.rename(halves / "right.jpg")
    assert_counted_once(analyze_directory(halves)[0], halves, whole_film)


def test_exact_copy_changes_no_count(halves):
    (before,) = analyze_directory(halves)
    objects_before = read_object_counts(halves)
    shutil.copy(halves / "left.jpg", halves / "left - Copy.jpg")
    (after,) = analyze_directory(halves)
    assert len(after.cells) > len(before.cells)
    assert after.report.differential == before.report.differential
    assert read_object_counts(halves) == objects_before


def test_mirrored_photos_count_each_cell_once(halves, film, whole_film):
    save_image(film[:, 699::-1], halves / "left mirrored.jpg", quality=92)
    save_image(film[::-1, 200:900], halves / "middle flipped.jpg", quality=92)
    assert_counted_once(analyze_directory(halves)[0], halves, whole_film)


def test_mirrored_field_in_two_specimens_flags_both(tmp_path, film):
    save_image(film[:, :500], tmp_path / "day" / "p1" / "a.jpg")
    save_image(film[:, 499::-1], tmp_path / "day" / "p2" / "b.jpg")
    assert [conclusion.mixed_with for conclusion in analyze_directory(tmp_path / "day")] == [("p2",), ("p1",)]


def test_copy_of_isolated_crop_counts_once(tmp_path):
    for seed in range(2):
        path = save_image(draw_crop("lymphocyte", seed, red_cell_um=None).pixels, tmp_path / "crops" / f"{seed}.png")
    shutil.copy(path, path.with_name("copy.png"))
    (conclusion,) = analyze_directory(path.parent, "--single-cell")
    assert (len(conclusion.cells), len(conclusion.cells.counted)) == (3, 2)


def test_correction_applies_to_all_detections_and_match_is_reversible(halves):
    (conclusion,) = analyze_directory(halves)
    duplicate = next(cell for cell in conclusion.cells.records() if cell.duplicate_of)
    specimen = conclusion.specimen.id
    with Store(halves.parent / "out") as store:
        editing.correct_cells(store, specimen, {duplicate.cell_id: {"cell_type": "basophil"}})
        cells = conclude(store, specimen).cells
        assert set(cells["cell_id"][cells["cell_type"] == "basophil"]) == {duplicate.cell_id, duplicate.duplicate_of}

        editing.record_decisions(
            store, specimen, Topic.MATCH, {duplicate.cell_id: SEPARATE}, EditContext("not the same")
        )
        counted = conclude(store, specimen).cells.counted
        assert len(counted) == len(TYPES) + 1
        assert counted["cell_id"][counted["cell_type"] == "basophil"].tolist() == [duplicate.cell_id]

        editing.undo_edit(store, specimen, "not the same")
        assert len(conclude(store, specimen).cells.counted) == len(TYPES)


def test_same_field_in_two_specimens_flags_both(tmp_path, film):
    save_image(film[:, :500], tmp_path / "day" / "p1" / "a.jpg")
    save_image(np.rot90(film[:, 150:600]), tmp_path / "day" / "p2" / "b.jpg")
    save_image(film[:, 650:], tmp_path / "day" / "p3" / "c.jpg")
    conclusions = analyze_directory(tmp_path / "day")
    assert [is_mixed_up(entry) for entry in conclusions] == [True, True, False]
    assert [entry.mixed_with for entry in conclusions] == [("p2",), ("p1",), ()]
    assert [entry.report.duplicates for entry in conclusions] == [0, 0, 0]


def create_pan_frames(film):
    """Refocusing, a pan to the end, a blurred jump back, and part of the strip again."""

    def crop_frame(left, blur=(1, 1)):
        return cv2.blur(film[:, left : left + 500], blur)

    refocusing = [crop_frame(0, (side, side)) for side in (15, 11, 7, 3, 1, 1)]
    jump = [crop_frame(left, (61, 1)) for left in (450, 250)]
    return (
        refocusing
        + [crop_frame(left) for left in range(0, 601, 30)]
        + jump
        + [crop_frame(left) for left in range(100, 400, 30)]
    )


def test_video_and_photos_count_each_cell_once(tmp_path, film, whole_film):
    directory = write_video(tmp_path / "film" / "pan.mp4", create_pan_frames(film), rotation=90).parent
    # The still shows the end of the pan, whose last 30 px are selected or not, depending on the encoder's noise.
    save_image(film[:, 600:], directory / "still.jpg")
    (conclusion,) = analyze_directory(directory)
    assert_counted_once(conclusion, directory, whole_film)
    frames = [image for image in conclusion.images if image.image.startswith("pan.mp4#")]
    assert 3 <= len(frames) <= 7
    with Store(tmp_path / "out") as store:
        assert open_original(store, frames[-1].id).pixels.shape == (500, 400, 3)
    assert analyze_directory(directory)[0].report == conclusion.report


def test_truncated_video_is_reported_and_decoded_frames_are_kept(tmp_path, film):
    path = write_video(tmp_path / "film" / "pan.avi", create_pan_frames(film), "mjpeg")
    os.truncate(path, path.stat().st_size // 2)
    (conclusion,) = analyze_directory(path.parent, code=1)
    assert len(conclusion.cells.counted) > 0
    assert [image.error[:15] for image in conclusion.images if image.error] == ["truncated video"]
