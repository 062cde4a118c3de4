"""Restoring the marrow datasets' crops to their scale."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageDraw

from bloodfilm.training.bundled import cutouts


def measure_extent(mask):
    return mask.any(axis=0).sum(), mask.any(axis=1).sum()


def test_erlangen_crop_of_an_elongated_box_keeps_a_round_nucleus_round(tmp_path):
    image = Image.new("RGB", (224, 224), "white")
    ImageDraw.Draw(image).circle((112, 112), 28, "black")
    image.save(tmp_path / "cell.png")
    cell = pd.Series({"dataset": "erlangen", "path": "cell.png", "width_um": 12.0, "height_um": 6.0})
    pixels, mask = cutouts.load_crop(tmp_path, cell, 160, 0.1)
    assert measure_extent(np.all(pixels < 128, axis=2)) == pytest.approx((30, 30), abs=1)
    assert measure_extent(mask) == pytest.approx((100, 50), abs=1)
