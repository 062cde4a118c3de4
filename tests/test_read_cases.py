"""Whatever a microscope gives, from the file to the command's results."""

import base64
import os
import re
import sqlite3
from contextlib import closing

import cv2
import numpy as np
import pytest
import tifffile
from conftest import read_csv, run_cli, save_image
from PIL import Image
from synthetic_images import draw_label, draw_tissue, write_dicom, write_pyramid

from bloodfilm import synthetic
from bloodfilm.io.images import jpeg

TYPES = ["neutrophil", "lymphocyte", "monocyte"]
SCALE = 0.15


@pytest.fixture(scope="module")
def fields():
    """Each has one white cell, of another type."""
    return [synthetic.generate_film((66, 54), SCALE, [name], seed=seed).pixels for seed, name in enumerate(TYPES)]


def analyze_files(tmp_path, *paths, code=0):
    """What was printed, and the rows of images.csv and cells.csv."""
    printed = run_cli("analyze", *paths, "-o", tmp_path / "out", code=code)
    return printed, read_csv(tmp_path / "out" / "images.csv"), read_csv(tmp_path / "out" / "cells.csv")


def write_pages(path, images, **options):
    with tifffile.TiffWriter(path) as writer:
        for pixels in images:
            writer.write(pixels, **options)


def write_scans(path, images, compression="jpeg", **metadata):
    with tifffile.TiffWriter(path) as writer:
        for pixels in images:
            write_pyramid(writer, pixels, compression, **metadata)


def write_thumbnail_first(path, pixels):
    with tifffile.TiffWriter(path) as writer:
        writer.write(pixels[::6, ::6], subfiletype=1, metadata=None)
        writer.write(pixels, metadata=None)


def write_with_hot_pixel(path, pixels):
    deep = pixels.astype(np.uint16) * 16
    deep[5, 5] = 65535
    tifffile.imwrite(path, deep, photometric="rgb")


def write_bgr(path, pixels):
    tables = [np.outer(np.eye(3)[channel], np.arange(256)).astype(np.uint8) for channel in (2, 1, 0)]
    metadata = {"axes": "CYX", "mode": "composite", "LUTs": tables}
    tifffile.imwrite(path, np.moveaxis(pixels, 2, 0)[::-1], imagej=True, metadata=metadata)


def write_heif(path, pixels):
    pytest.importorskip("pillow_heif").from_pillow(Image.fromarray(pixels)).save(path, quality=90)


WRITERS = {
    "thumbnail_first.tif": write_thumbnail_first,
    "stack.ome.tif": lambda path, rgb: write_scans(
        path, [np.stack([cv2.GaussianBlur(rgb, (0, 0), 12), rgb])], axes="ZYXS"
    ),
    "aperio.ome.tif": lambda path, rgb: write_scans(path, [rgb], 33003),
    "j2k.ome.tif": lambda path, rgb: write_scans(path, [rgb], "jpeg2000"),
    "webp.ome.tif": lambda path, rgb: write_scans(path, [rgb], "webp"),
    "a.avif": lambda path, rgb: save_image(rgb, path, quality=90, speed=10),
    "a.HIF": write_heif,
    "a.jp2": lambda path, rgb: save_image(rgb, path),
    "a.qptiff": lambda path, rgb: tifffile.imwrite(path, rgb, tile=(256, 256)),
    "flat.tif": lambda path, rgb: tifffile.imwrite(path, np.float32(rgb / rgb.max(axis=(0, 1)) * 1.05), photometric=2),
    "hot.tif": write_with_hot_pixel,
    "bgr.tif": write_bgr,
    "oblong.ome.tif": lambda path, rgb: tifffile.imwrite(
        path, rgb[::2], metadata={"PhysicalSizeX": SCALE, "PhysicalSizeY": 2 * SCALE}
    ),
}


@pytest.fixture(scope="module")
def clean_cell(fields, tmp_path_factory):
    directory = tmp_path_factory.mktemp("clean")
    return analyze_files(directory, save_image(fields[0], directory / "in" / "a.png"))[2][0]


def assert_same_cell(cell, clean_cell, zoom=1):
    assert cell["cell_type"] == clean_cell["cell_type"] == "neutrophil"
    for column in ("x", "y", "width", "height"):
        assert float(cell[column]) / zoom == pytest.approx(float(clean_cell[column]), abs=8)


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_matches_reference_result(name, fields, clean_cell, tmp_path):
    (tmp_path / "in").mkdir()
    WRITERS[name](tmp_path / "in" / name, fields[0])
    _, (_,), (cell,) = analyze_files(tmp_path, tmp_path / "in")
    assert_same_cell(cell, clean_cell)


@pytest.mark.filterwarnings("error")
def test_jpeg_over_pillow_limit_matches_reference_result(fields, clean_cell, tmp_path, monkeypatch):
    path = save_image(cv2.resize(fields[0], None, fx=3, fy=3), tmp_path / "in" / "a.jpg", quality=90)
    for limit in ("LARGE_PIXELS", "VERY_LARGE_PIXELS"):
        monkeypatch.setattr(jpeg, limit, 100_000)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 500_000)
    _, _, (cell,) = analyze_files(tmp_path, path)
    assert_same_cell(cell, clean_cell, zoom=3)


@pytest.mark.parametrize("write", [write_pages, write_scans])
def test_every_scene_is_counted_in_one_specimen(write, fields, tmp_path):
    write(tmp_path / "a.ome.tif", fields)
    _, images, cells = analyze_files(tmp_path, tmp_path / "a.ome.tif")
    assert [image["image"] for image in images] == ["a.ome.tif#1", "a.ome.tif#2", "a.ome.tif#3"]
    assert len({image["specimen"] for image in images}) == 1
    assert [cell["cell_type"] for cell in cells] == TYPES


def test_unsupported_file_error_includes_advice(fields, tmp_path):
    save_image(fields[0], tmp_path / "in" / "a.jpg")
    stack = np.stack([cv2.GaussianBlur(fields[0][..., 1], (0, 0), sigma) for sigma in (4, 0.3, 3)])
    tifffile.imwrite(tmp_path / "in" / "grey.tif", stack, imagej=True, metadata={"axes": "ZYX"})
    advice = {"b.dng": "save it as JPEG", "c.vsi": "QuPath", "d.wmv": "MP4", "e.czi": "", "f.nd2": "", "g.lif": ""}
    for name in [*advice, "notes.txt"]:
        (tmp_path / "in" / name).write_text(name * 99)
    printed, _, cells = analyze_files(tmp_path, tmp_path / "in", code=1)
    assert len(cells) == 1
    for name, words in (advice | {"grey.tif": "greyscale"}).items():
        assert re.search(f"{name}: .*{words}", printed)
    assert "notes.txt" not in printed


def write_dicom_series(directory, pixels, names="{}.dcm"):
    directory.mkdir()
    levels = [
        ("LABEL", draw_label()),
        ("OVERVIEW", draw_label()),
        ("VOLUME", pixels[::2, ::2].copy()),
        ("VOLUME", pixels),
    ]
    return [write_dicom(directory / names.format(at), rgb, 1, role) for at, (role, rgb) in enumerate(levels)]


@pytest.mark.parametrize("names", ["{}.dcm", "IM00000{}"])
@pytest.mark.parametrize("as_files", [False, True])
def test_dicom_series_is_one_specimen(as_files, names, fields, clean_cell, tmp_path):
    paths = write_dicom_series(tmp_path / "in", fields[0], names)
    _, (_,), (cell,) = analyze_files(tmp_path, *(paths if as_files else [tmp_path / "in"]))
    assert_same_cell(cell, clean_cell)


def read_contents(directory):
    """The bytes of each file, of each value in a store, and of each picture that a page embeds."""
    for path in filter(os.path.isfile, directory.rglob("*")):
        yield (data := path.read_bytes())
        yield from map(base64.b64decode, re.findall(rb";base64,([\w+/=]+)", data))
        if data.startswith(b"SQLite"):
            with closing(sqlite3.connect(path)) as store:
                for (name,) in store.execute("select name from sqlite_master where type = 'table'").fetchall():
                    rows = store.execute(f"select * from {name}")
                    yield from (value for row in rows for value in row if isinstance(value, bytes) and value)


def assert_no_label_in(directory):
    images = 0
    for data in read_contents(directory):
        assert b"SECRET" not in data
        if data.startswith((b"\xff\xd8", b"\x89PNG", b"RIFF")):
            images += 1
            red, green, blue = cv2.split(cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB))
            assert not ((green > 240) & (red < 15) & (blue < 15)).sum() > 20
    assert images


def test_label_is_absent_from_store_and_outputs(fields, tmp_path):
    directory = tmp_path / "in"
    save_image(draw_label(), directory / "photos" / "IMG_0001.jpg")
    write_dicom_series(directory / "dicom", fields[0])
    with tifffile.TiffWriter(directory / "named.ome.tif") as writer:
        writer.write(draw_label(), metadata={"Name": "label"})
        write_pyramid(writer, fields[1], Name="SECRET NAME")
        writer.write(draw_label(), metadata={"Name": "macro image"})
    with tifffile.TiffWriter(directory / "aperio.svs") as writer:
        writer.write(fields[2], tile=(64, 64), description="Aperio Image Library\n|ID = SECRET", metadata=None)
        writer.write(draw_label(), description="Aperio Image Library\nlabel 600x400", subfiletype=1, metadata=None)
    write_pages(directory / "photos" / "unnamed.tif", [draw_label(), fields[0][::-1]], metadata=None)
    _, _, cells = analyze_files(tmp_path, directory)
    assert len(cells) == 4
    for kind in ("crops", "yolo", "coco"):
        run_cli("export", tmp_path / "out", "--format", kind, "-o", tmp_path / "out" / kind)
    assert_no_label_in(tmp_path / "out")


def test_overview_excludes_label_in_scanned_area(fields, tmp_path):
    glass = np.full((400, 4000, 3), 240, np.uint8)
    film = cv2.resize(fields[0], None, fx=SCALE / 0.3, fy=SCALE / 0.3, interpolation=cv2.INTER_AREA)
    glass[:, :600] = draw_label()
    glass[100 : 100 + len(film), 1900 : 1900 + film.shape[1]] = film
    write_scans(tmp_path / "a.ome.tif", [glass], PhysicalSizeX=0.3)
    assert len(analyze_files(tmp_path, tmp_path / "a.ome.tif")[2]) == 1
    assert_no_label_in(tmp_path / "out")


def test_tissue_gives_no_cells_and_no_flag(tmp_path):
    save_image(draw_tissue(), tmp_path / "in" / "photos" / "a.jpg")
    write_scans(tmp_path / "in" / "b.ome.tif", [draw_tissue(1400, 600)], PhysicalSizeX=0.4)
    _, images, cells = analyze_files(tmp_path, tmp_path / "in")
    assert not cells
    assert [image["note"].startswith("no blood film") for image in images] == [True, True]
    for row in read_csv(tmp_path / "out" / "summary.csv"):
        assert (row["flags"], row["blast_alert"]) == ("No white cells counted", "false")


def test_excessive_directory_depth_raises_error(tmp_path):
    tmp_path.joinpath(*"d" * 120).mkdir(parents=True)
    assert "nested over" in run_cli("analyze", tmp_path / "d", "-o", tmp_path / "out", code=2)
