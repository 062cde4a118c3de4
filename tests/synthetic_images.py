"""Synthetic images that are not blood films, and writers of scanner formats."""

import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

TILED = {"photometric": "rgb", "tile": (64, 64)}
LABEL_GREEN = (0, 255, 0)  # which no film has


def draw_tissue(width=800, height=600):
    """A section: pink fibres, with dark nuclei of a white cell's size at 0.4 µm per pixel."""
    rng = np.random.default_rng(0)
    fibres = cv2.GaussianBlur(rng.standard_normal((height, width), np.float32), (0, 0), sigmaX=9, sigmaY=2.5)
    density = np.clip(1 + 0.6 * fibres / fibres.std(), 0, 2)[..., None] * (0.2, 0.8, 0.4)
    for x, y, turn in rng.integers(0, (width, height, 180), (width * height // 2500, 3)).tolist():
        cv2.ellipse(density, (x, y), (rng.integers(8, 16), rng.integers(5, 10)), turn, 0, 360, (1.1, 1.8, 0.7), -1)
    grain = cv2.GaussianBlur(rng.normal(1, 0.5, (height, width)), (0, 0), 1)[..., None]
    return (245 * np.exp(-density * grain)).clip(0, 255).astype(np.uint8)


def draw_label():
    image = Image.new("RGB", (600, 400), LABEL_GREEN)
    ImageDraw.Draw(image).text((30, 100), "SECRET, NAME\n1970-01-01", fill="navy", font=ImageFont.load_default(64))
    return np.asarray(image)


def write_pyramid(writer, pixels, compression=None, **metadata):
    writer.write(pixels, subifds=1, compression=compression, metadata=metadata, **TILED)
    writer.write(pixels[..., ::4, ::4, :], subfiletype=1, compression=compression, **TILED)


def write_dicom(path, pixels, series, role=None, number=1):
    """A level or the label of a scan, or without a role a single field."""
    pydicom = pytest.importorskip("pydicom")
    pytest.importorskip("openslide")
    file = pydicom.Dataset()
    file.set_pixel_data(pixels, "RGB", 8)
    file.SOPClassUID = pydicom.uid.VLWholeSlideMicroscopyImageStorage if role else pydicom.uid.VLMicroscopicImageStorage
    file.SeriesInstanceUID = f"1.2.3.{series}"
    file.InstanceNumber = number
    file.PatientName = "SECRET^NAME"
    if role:
        file.ImageType = ["ORIGINAL", "PRIMARY", role, "NONE"]
        file.TotalPixelMatrixRows, file.TotalPixelMatrixColumns = pixels.shape[:2]
        file.DimensionOrganizationType = "TILED_FULL"
        file.NumberOfFrames = 1
    file.save_as(path, enforce_file_format=True)
    return path
