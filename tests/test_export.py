"""Exports for research, read back by their users' libraries, and the rule for replacing an export."""

import io
import json
import os
import shutil
import subprocess
import uuid
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
import yaml
from conftest import read_csv, run_cli, save_image
from exchange import (
    copy_two_film_analysis,
    correct_cell,
    draw_film,
    export_format,
    get_conclusion,
    list_cells,
    load_json,
    open_amendment,
    read_files,
    sign_specimen,
    use_time_zone,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image
from pycocotools.coco import COCO

from bloodfilm import BloodfilmError
from bloodfilm.domain.details import Details
from bloodfilm.domain.geometry import Outline
from bloodfilm.domain.observation import ImageRecord
from bloodfilm.evaluation.labels import reader
from bloodfilm.interchange.annotations import photos
from bloodfilm.interchange.annotations.geojson import build_geometries
from bloodfilm.interchange.annotations.labelled_images import assign_stems
from bloodfilm.interchange.annotations.masks import paint_outline
from bloodfilm.interchange.formats import FORMATS
from bloodfilm.services.delivery.exporting import export
from bloodfilm.services.delivery.importing import import_corrections
from bloodfilm.services.review import editing
from bloodfilm.services.specimens import arranging
from bloodfilm.store.store import Store


@pytest.fixture
def store(tmp_path_factory):
    with Store(copy_two_film_analysis(tmp_path_factory)) as store:
        yield store


def analyze_directory(directory):
    run_cli("analyze", directory, "-o", directory.parent / "out")
    return Store(directory.parent / "out")


def test_masks_cover_the_cells(store):
    mask = np.asarray(Image.open(export_format(store, "masks") / "p1" / "IMG_1.png"))
    assert (mask.shape, np.unique(mask).tolist()) == (draw_film(1).pixels.shape[:2], [0, 1, 2])
    outlines = COCO(export_format(store, "coco", keep_names=True) / "coco.json")
    covered = np.any([outlines.annToMask(annotation) for annotation in outlines.imgToAnns[1]], axis=0)
    assert (covered & (mask > 0)).sum() / (covered | (mask > 0)).sum() > 0.98


@given(st.integers(0, 1000))
def test_mask_samples_pixel_centres(seed):
    rng = np.random.default_rng(seed)
    angles = np.arange(12) * np.pi / 6
    ring = np.column_stack([np.cos(angles), np.sin(angles)]) * rng.uniform(10, 20, (12, 1))
    cell, lobe, hole = (ring * size + 14.3 for size in (1, 0.7, 0.3))
    paint_outline(labels := np.zeros((30, 26), np.uint8), Outline(cell, [[lobe, hole]]), (2, 1))
    y, x = np.indices(labels.shape) + 0.5
    inside = [shapely.contains_xy(shapely.Polygon(*part), x + 2, y + 1) for part in ((cell,), (lobe, [hole]))]
    assert np.array_equal(labels, np.sum(inside, axis=0))


def test_geojson_meets_qupath_requirements(store):
    features = load_json(export_format(store, "geojson") / "p1" / "IMG_1.geojson")["features"]
    assert len(features) == 4
    for feature, cell in zip(features, list_cells(store), strict=True):
        outline, nucleus = (shapely.geometry.shape(feature[name]) for name in ("geometry", "nucleusGeometry"))
        assert outline.is_valid and nucleus.is_valid and outline.buffer(3).contains(nucleus)
        assert shapely.box(*cell.corners).contains(outline.centroid)
        assert str(uuid.UUID(feature["id"])) == feature["id"]
        properties = feature["properties"]
        assert (properties["objectType"], len(properties["classification"]["color"])) == ("cell", 3)
        assert all(isinstance(value, float) for value in properties["measurements"].values())


@given(st.lists(st.lists(st.tuples(st.floats(0, 3), st.floats(0, 3)), min_size=1, max_size=6), max_size=3))
def test_any_outline_becomes_a_valid_polygon(rings):
    parts = [[np.array(ring)] for ring in rings]
    for geometry in filter(None, build_geometries([parts, [], [[np.array(ring) for ring in rings]] if rings else []])):
        assert shapely.geometry.shape(geometry).is_valid


def test_rotated_photo_has_stored_coordinates_and_upright_copy(tmp_path):
    upright = draw_film(1).pixels
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = 6
    save_image(np.rot90(upright), tmp_path / "in" / "a.jpg", quality=95, exif=tags)
    with analyze_directory(tmp_path / "in") as store:
        features = load_json(export_format(store, "geojson") / "a.geojson")["features"]
        stored = np.asarray(Image.open(tmp_path / "in" / "a.jpg").convert("L"))
        assert len(features) == 4
        for feature in features:
            point = shapely.geometry.shape(feature["nucleusGeometry"]).representative_point()
            assert stored[int(point.y), int(point.x)] < np.percentile(stored, 15)
        copy = Image.open(export_format(store, "yolo", keep_names=True) / "images" / "a.jpg")
        assert not copy.getexif() and np.abs(np.asarray(copy, int) - upright).mean() < 4


def test_coco_matches_cell_table(store):
    directory = export_format(store, "coco", keep_names=True)
    coco = COCO(directory / "annotations" / "instances_default.json")
    assert [image["file_name"] for image in coco.imgs.values()] == ["p1/IMG_1.jpg", "p2/IMG_1.jpg"]
    for image in coco.imgs.values():
        assert Image.open(directory / "images" / "default" / image["file_name"]).size == (
            image["width"],
            image["height"],
        )
    for annotation, row in zip(coco.anns.values(), read_csv(store.directory / "cells.csv"), strict=True):
        assert coco.cats[annotation["category_id"]]["name"] == row["cell_type"]
        assert annotation["attributes"]["nucleus_shape"] == row["nucleus_shape"]
        assert coco.annToMask(annotation).sum() == pytest.approx(annotation["area"], rel=0.03)
    declared = {attribute["name"] for attribute in load_json(directory / "cvat-labels.txt")[0]["attributes"]}
    assert {"cell_id", "exported", "nucleus_shape"} <= declared


DATUMARO_SCRIPT = """
import json, sys, datumaro
dataset = datumaro.Dataset.import_from(sys.argv[1], "coco")
dataset.export(sys.argv[2], "coco_instances", save_media=True, reindex=True)
print(json.dumps({item.id: item.media.data.shape for item in dataset}))
"""


@pytest.mark.skipif("DATUMARO_PYTHON" not in os.environ, reason="set DATUMARO_PYTHON to a Python that has Datumaro")
def test_datumaro_round_trip_changes_nothing(store, tmp_path):
    """Datumaro pins older NumPy, OpenCV and pandas releases, so it runs in its own environment."""
    command = [
        os.environ["DATUMARO_PYTHON"],
        "-I",
        "-c",
        DATUMARO_SCRIPT,
        export_format(store, "coco", keep_names=True),
        tmp_path / "task",
    ]
    shapes = json.loads(subprocess.check_output(command).splitlines()[-1])
    assert shapes == {key: list(draw_film(1).pixels.shape) for key in ("p1/IMG_1", "p2/IMG_1")}
    imported = import_corrections(store, [Path(shutil.make_archive(tmp_path / "task", "zip", tmp_path / "task"))])
    assert (imported.annotation_count, imported.applied, imported.problems) == (8, [], [])


def test_exports_of_signed_specimen_change_only_when_amendment_is_signed(store, tmp_path):
    specimen_id = get_conclusion(store).specimen.id

    def export_all():
        for name in FORMATS:
            export(store, name, tmp_path / name, [specimen_id])
        return read_files(tmp_path)

    sign_specimen(store)
    expected = export_all()
    correct_cell(store, list_cells(store, "p2")[0], cell_type="blast")
    store.lab.set_counting(replace(store.lab.get_counting(), rules=()))
    store.lab.set_profile(replace(store.lab.get_profile(), name="Another lab"))
    with use_time_zone("PST8"):
        assert export_all() == expected
    open_amendment(store)
    correct_cell(store, list_cells(store)[0], cell_type="blast")
    editing.set_details(store, specimen_id, Details("MRN-9"))
    assert export_all() == expected
    sign_specimen(store)
    changed_formats = {path.split("/")[0] for path, content in export_all().items() if content != expected.get(path)}
    assert changed_formats == FORMATS.keys() - {"masks", "objects", "key"}


def test_yolo_label_paths_match_ultralytics_convention(tmp_path):
    save_image(draw_film(1).pixels, tmp_path / "in" / "pt" / "images" / "x.jpg", quality=95)
    with analyze_directory(tmp_path / "in") as store:
        directory = export_format(store, "yolo", keep_names=True)
    (image,) = directory.rglob("*.jpg")
    label = "/labels/".join(image.as_posix().rsplit("/images/", 1)).replace(".jpg", ".txt")
    kind, x, _, width, _ = np.loadtxt(label)[0]
    row = read_csv(tmp_path / "out" / "cells.csv")[0]
    assert yaml.safe_load((directory / "data.yaml").read_text())["names"][int(kind)] == row["cell_type"]
    assert (x - width / 2) * Image.open(image).width == pytest.approx(int(row["x"]), abs=0.01)


def test_crops_reflect_corrections_and_label_sources(store):
    export_format(store, "crops")
    first, second, *_ = list_cells(store)
    correct_cell(store, first, cell_type="basophil")
    correct_cell(store, second, cell_type="dropped")
    sign_specimen(store, "p2")
    directory = export_format(store, "crops")
    counted_cells = [cell for name in ("p1", "p2") for cell in list_cells(store, name) if cell.cell_type != "dropped"]
    assert sorted(example.cell_type for example in reader.read_examples(directory)) == sorted(
        cell.cell_type for cell in counted_cells
    )
    person_labels = sorted(example.cell_type for example in reader.read_examples(directory / "labels.csv"))
    assert person_labels == sorted(example.cell_type for example in reader.read_reviewed_examples(store))
    assert person_labels == sorted(
        ["basophil", *(cell.cell_type for cell in list_cells(store, "p2") if not cell.reason)]
    )
    window_um = store.models.list_cards()[0].window_um
    crop = Image.open(next(directory.rglob("*.png")))
    assert 25400 / crop.info["dpi"][0] * crop.width == pytest.approx(window_um, rel=0.02)


def test_objects_and_features_match_report_counts(store):
    report = get_conclusion(store).report
    objects = pd.read_csv(export_format(store, "objects") / "objects.csv").query("specimen == 'p1'")
    assert (objects.kind == "red_cell").sum() == report.red.red_cells > 0
    assert (objects.finding == "echinocyte").sum() == report.red["echinocyte"].count
    features = pd.read_csv(export_format(store, "features") / "cell_features.csv").query("specimen == 'p1'")
    assert all((features.cell_type == line.cell_type).sum() == line.count for line in report.differential.lines)


@pytest.mark.parametrize("options", [{"format": "JPEG"}, {"format": "JPEG", "progressive": True}, {"format": "PNG"}])
def test_stripping_metadata_preserves_pixels(options):
    Image.fromarray(draw_film(1).pixels).save(content := io.BytesIO(), **options)
    strip = photos.strip_png_metadata if options["format"] == "PNG" else photos.strip_jpeg_metadata
    assert np.array_equal(Image.open(io.BytesIO(strip(content.getvalue()))), Image.open(content))
    assert all(strip(content.getvalue()[:end]) is None for end in (2, 10, 30, 700, -3))


def test_missing_image_is_exported_with_labels_only(tmp_path):
    photo = save_image(draw_film(1).pixels, tmp_path / "in" / "a.jpg")
    with analyze_directory(tmp_path / "in") as store:
        save_image(draw_film(2).pixels, photo)
        assert "without a picture: 1 image" in export(store, "yolo", tmp_path / "yolo", keep_names=True).notes[0]
    assert sorted(read_files(tmp_path / "yolo")) == ["data.yaml", "labels/a.txt"]


NAMES = st.lists(st.sampled_from(["a", "A", ".jpg", ".png", "/", "..", "con", "images", ":", "-1"]), min_size=1)


@given(st.lists(st.tuples(st.sampled_from(["p", "P", "p/a"]), NAMES.map("".join)), max_size=8))
def test_stems_are_unique_and_contained(names):
    stems = assign_stems([ImageRecord(specimen, image) for specimen, image in names])
    assert len({stem.casefold() for stem in stems}) == len(names)
    assert not any(part[:1] in ("", ".") or ":" in part for stem in stems for part in stem.split("/"))


@pytest.mark.parametrize("name", FORMATS)
def test_export_replaces_only_unmodified_exported_files(name, store, tmp_path):
    written = read_files(export_format(store, name))
    assert read_files(export_format(store, name)) == written
    for directory in (store.directory.parent / name, tmp_path):
        (user_file := directory / max(written)).parent.mkdir(parents=True, exist_ok=True)
        user_file.write_text("mine")
        before = read_files(directory)
        with pytest.raises(BloodfilmError, match="choose another folder"):
            export(store, name, directory)
        assert read_files(directory) == before


def test_user_file_is_not_replaced_by_second_format(store):
    directory = export_format(store, "fhir")
    for name, user_file in (("crops", "labels.csv"), ("yolo", "data.yaml")):
        (directory / user_file).write_text("mine")
        assert "not known to be bloodfilm's" in run_cli(
            "export", store.directory, "--format", name, "-o", directory, code=2
        )
        assert (directory / user_file).read_text() == "mine"


def test_foreign_or_legacy_export_directory_raises_error(store, tmp_path):
    directory = export_format(store, "crops")
    before = read_files(directory)
    save_image(draw_film(2).pixels, tmp_path / "in" / "a.jpg")
    with analyze_directory(tmp_path / "in") as other:
        for name in ("crops", "fhir"):
            with pytest.raises(BloodfilmError, match="another analysis"):
                export(other, name, directory)
        with pytest.raises(BloodfilmError, match="could replace"):
            export(other, "masks", tmp_path)
    assert read_files(directory) == before
    (tmp_path / ".bloodfilm-output-fhir").touch()
    with pytest.raises(BloodfilmError, match="earlier release"):
        export(store, "fhir", tmp_path)


@pytest.mark.parametrize("name", ["fhir", "hl7"])
def test_export_removes_stale_messages(name, store):
    before = set(read_files(export_format(store, name)))
    arranging.create_specimen(store, "a new first", None)
    assert before < set(read_files(export_format(store, name)))
    arranging.rename_specimen(store, get_conclusion(store).specimen.id, "renamed")
    arranging.remove_specimen(store, get_conclusion(store, "p2").specimen.id)
    assert sorted(path.split("-")[0] for path in read_files(export_format(store, name))) == ["a new first", "renamed"]


def test_corrupt_crop_raises_error(store, tmp_path):
    store.database.execute("UPDATE crops SET jpeg = x'00'")
    with pytest.raises(BloodfilmError, match="the analysis is damaged"):
        export(store, "crops", tmp_path / "crops")
    assert not list(tmp_path.rglob("*.png"))
