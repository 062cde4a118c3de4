import builtins
import importlib.util
import os
import sys

import numpy as np
import pytest
from conftest import save_image
from synthetic_images import write_dicom

from bloodfilm.domain.errors import UnreadableImageError
from bloodfilm.io.images.kinds import (
    FileKind,
    classify_file,
    is_companion_directory,
    list_companion_files,
    select_slide_files,
)
from bloodfilm.io.images.scenes import iter_scenes, open_scene


@pytest.fixture(scope="module")
def rgb(field):
    return np.ascontiguousarray(field.pixels[200:392, 300:556])


@pytest.mark.parametrize(
    ("names", "kind"),
    [
        ("a.JPG a.png a.avif a.HIF a.jp2", FileKind.PHOTO),
        ("a.svs a.NDPI a.dcm a.mrxs", FileKind.SLIDE),
        ("a.MOV a.mp4 a.avi a.webm", FileKind.VIDEO),
        ("a.dng a.CR3 a.vsi a.kfb a.psd", FileKind.UNSUPPORTED),
        ("notes.txt Thumbs.db a.jpg.xmp a.pdf", FileKind.OTHER),
    ],
)
def test_known_suffix_is_classified_without_io(names, kind, monkeypatch):
    monkeypatch.setattr(builtins, "open", None)
    kinds = {classify_file(name) for name in names.split()}
    monkeypatch.undo()
    assert kinds == {kind}


def test_files_without_suffix_are_classified_by_content(rgb, tmp_path):
    for name, kind in {"a": "JPEG", "scan 2024.05.01": "PNG", "c": "TIFF"}.items():
        path = save_image(rgb, tmp_path / name, format=kind)
        assert (classify_file(path), open_scene(path).width) == (FileKind.PHOTO, 256)
    (tmp_path / "README").write_text("BM aspirates")
    assert classify_file(tmp_path / "README") is classify_file(tmp_path / "absent") is FileKind.OTHER


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("a.dng", "save it as JPEG"),
        ("a.vsi", "QuPath"),
        ("a.czi", r"bloodfilm\[microscopes\], or in ZEN"),
        ("a.nd2", "NIS-Elements"),
        ("a.lif", "LAS X"),
        ("a.ndpi", r"bloodfilm\[slides\]"),
    ],
)
def test_unsupported_format_error_includes_advice(name, advice, tmp_path, monkeypatch):
    (tmp_path / name).write_bytes(b"content")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UnreadableImageError, match=advice):
        list(iter_scenes(tmp_path / name))


@pytest.mark.parametrize("suffix", ["czi", "nd2", "lif", "dcm", "svs", "mrxs", "tif", "avif", "jp2"])
@pytest.mark.parametrize("content", [b"", b"junk" * 99])
def test_corrupt_file_of_any_format_raises_error(suffix, content, tmp_path):
    path = tmp_path / f"a.{suffix}"
    path.write_bytes(content)
    assert classify_file(path) is not FileKind.OTHER
    assert select_slide_files([path]) == [path]
    with pytest.raises(UnreadableImageError):
        list(iter_scenes(path))


@pytest.mark.skipif(sys.platform != "linux", reason="needs pipes and sparse files")
@pytest.mark.parametrize(("start", "cause"), [(None, "ordinary"), (b"junk", "not an image"), (b"\xff\xd8", "2 GB")])
def test_pipes_and_huge_files_are_rejected_unread(start, cause, tmp_path):
    path = tmp_path / "a.jpg"
    if start:
        path.write_bytes(start)
        os.truncate(path, 3 << 30)
    else:
        os.mkfifo(path)
    with pytest.raises(UnreadableImageError, match=cause):
        list(iter_scenes(path))
    path.unlink()


def test_slide_companion_files_are_detected(tmp_path):
    (tmp_path / "a.vms").write_text(
        "[Virtual Microscope Specimen]\nImageFile=a.jpg\nMacroImage=a_macro.jpg\nNoLayers=1"
    )
    (tmp_path / "b.vsi").touch()
    assert list_companion_files(tmp_path / "a.vms") == {"a.jpg", "a_macro.jpg"}
    assert is_companion_directory(tmp_path / "_b_", ["stack1"])
    assert is_companion_directory(tmp_path / "c", ["Slidedat.ini", "Data0000.dat"])
    assert not is_companion_directory(tmp_path / "_d_", ["a.jpg"])


@pytest.mark.parametrize("names", ["{}.dcm", "IM00{}", "1.2.840.{}"])
def test_dicom_series_is_one_slide_without_label(names, rgb, tmp_path):
    paths = [tmp_path / names.format(number) for number in range(5)]
    write_dicom(paths[0], np.zeros((300, 300, 3), np.uint8), 1, "LABEL")
    write_dicom(paths[1], rgb[::4, ::4].copy(), 1, "VOLUME")
    write_dicom(paths[2], rgb, 1, "VOLUME")
    write_dicom(paths[3], rgb[::-1].copy(), 2, "VOLUME")
    write_dicom(paths[4], np.zeros((300, 300, 3), np.uint8), 3, "OVERVIEW")
    assert {classify_file(path) for path in paths} == {FileKind.SLIDE}
    assert select_slide_files(paths) == paths[2:4]
    for path in paths[:3]:
        assert (open_scene(path).read_region(0, 0, 256, 192, (256, 192)) == rgb).all()
    with pytest.raises(UnreadableImageError, match="overview"):
        open_scene(*select_slide_files(paths[4:]))


def test_dicom_field_series_excludes_other_series(rgb, tmp_path):
    paths = [
        write_dicom(tmp_path / "a.dcm", rgb[::-1].copy(), 1, number=2),
        write_dicom(tmp_path / "b.dcm", rgb, 1),
        write_dicom(tmp_path / "c.dcm", rgb[:, ::-1].copy(), 2),
    ]
    assert select_slide_files(paths) == paths[1:]
    assert np.array_equal([scene.slide.pixels for scene in iter_scenes(paths[1])], [rgb, rgb[::-1]])
