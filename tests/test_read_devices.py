"""Variants of microscopes' and hospitals' file formats."""

import builtins
import io
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import imagecodecs
import numpy as np
import pytest
from synthetic_images import write_dicom

from bloodfilm.io.images.kinds import classify_file
from bloodfilm.io.images.scenes import iter_scenes, open_scene

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 48, 3), np.uint8)


@pytest.mark.parametrize("syntax", ["JPEGLossless", "JPEGLosslessSV1", "JPEGLSLossless"])
def test_lossless_jpeg_dicom_is_decoded_exactly(syntax, tmp_path):
    pydicom = pytest.importorskip("pydicom")
    path = write_dicom(tmp_path / "a.dcm", PIXELS, series=1)
    dataset = pydicom.dcmread(path)
    is_jpeg_ls = syntax == "JPEGLSLossless"
    frame = imagecodecs.jpegls_encode(PIXELS) if is_jpeg_ls else imagecodecs.jpeg8_encode(PIXELS, lossless=True)
    dataset.PixelData = pydicom.encaps.encapsulate([bytes(frame)])
    dataset.file_meta.TransferSyntaxUID = getattr(pydicom.uid, syntax)
    dataset.save_as(path)
    assert np.array_equal(open_scene(path).pixels, PIXELS)


@pytest.mark.parametrize("is_scan", [False, True])
def test_czi_file_is_closed_while_its_scenes_are_alive(is_scan, monkeypatch):
    pytest.importorskip("czifile")
    monkeypatch.setattr("bloodfilm.io.images.zeiss.SLIDE_PIXELS", 1 if is_scan else 1e9)
    path = Path(__file__).parent / "fixtures" / "zeiss" / "two-scenes.czi"
    files = []

    def record_open(*arguments, open_file=open, **options):
        files.append(open_file(*arguments, **options))
        return files[-1]

    for module in (builtins, io):
        monkeypatch.setattr(module, "open", record_open)
    classify_file(path)
    slides = [scene.slide for scene in iter_scenes(path)]
    assert all(slide.read_region(0, 0, 16, 16, (16, 16)).any() for slide in slides)
    assert {file.closed for file in files} == {True}


@pytest.mark.parametrize("is_legacy", [False, True])
def test_only_modern_nd2_samples_are_bgr(is_legacy, monkeypatch, tmp_path):
    """No library writes ND2, so the reader is a mock."""
    file = MagicMock(is_rgb=True, is_legacy=is_legacy, sizes={"Y": 40, "X": 48, "S": 3})
    file.__enter__.return_value = file
    file.attributes.bitsPerComponentSignificant = 8
    file.voxel_size.return_value = SimpleNamespace(x=0.1, y=0.1)
    file.read_frame.return_value = PIXELS if is_legacy else PIXELS[..., ::-1]
    monkeypatch.setattr(pytest.importorskip("nd2"), "ND2File", lambda path: file)
    (tmp_path / "a.nd2").write_bytes(b"nd2")
    assert np.array_equal(open_scene(tmp_path / "a.nd2").pixels, PIXELS)
