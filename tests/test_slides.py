import cv2
import numpy as np
import pytest
import tifffile
from conftest import read_csv, run_cli

from bloodfilm import synthetic
from bloodfilm.domain.specimen import Settings
from bloodfilm.io.images import photo
from bloodfilm.io.images.scenes import Scene
from bloodfilm.io.images.slide import Photo
from bloodfilm.services.observation.images import observe_photos
from bloodfilm.store.store import Store

pytest.importorskip("openslide")
SCALE = 0.2


@pytest.fixture(scope="module")
def film():
    """Two by eight copies of a field, then a thick area, then bare glass."""
    one = synthetic.generate_film((100, 100), SCALE, ["neutrophil", "lymphocyte", "monocyte"])
    counted = np.tile(one.pixels, (2, 8, 1))
    layers = [np.roll(counted[:, :1500], 61 * at + 7 * at**2, (0, 1)) / np.float32([246, 232, 220]) for at in range(7)]
    thick = (np.prod(layers, axis=0) * (246, 232, 220)).astype(np.uint8)
    positions = [(cell.x + 500 * x, cell.y + 500 * y) for cell in one.white_cells for x in range(8) for y in range(2)]
    return np.hstack([counted, thick, np.full((1000, 4000, 3), (246, 232, 220), np.uint8)]), np.array(positions)


def write_slide(path, pixels):
    options = {"tile": (256, 256), "compression": "jpeg", "metadata": None}
    levels = [cv2.resize(pixels, None, fx=1 / by, fy=1 / by, interpolation=cv2.INTER_AREA) for by in (2, 8)]
    with tifffile.TiffWriter(path) as file:
        if path.suffix == ".svs":
            file.write(pixels, description=f"Aperio Image Library\n|MPP = {SCALE}|Filename = SECRET NAME", **options)
        else:
            file.write(pixels, description="SECRET NAME", resolution=(72, 72), **options)
        for level in levels:
            file.write(level, subfiletype=1, **options)
        if path.suffix == ".svs":
            file.write(
                pixels[:400, :400], description="Aperio Image Library\nlabel 400x400", subfiletype=1, metadata=None
            )
    return path


def count_matches(rows, positions):
    results = np.array(
        [(float(row["x"]) + float(row["width"]) / 2, float(row["y"]) + float(row["height"]) / 2) for row in rows]
    )
    return (np.linalg.norm(positions[:, None] - results, axis=2) < 15).sum(axis=1).tolist()


@pytest.mark.parametrize(("name", "source"), [("s.svs", "metadata"), ("s.tif", "red cells")])
def test_slide_counts_each_cell_once_and_leaks_no_header(name, source, film, tmp_path):
    run_cli("analyze", write_slide(tmp_path / name, film[0]), "-o", tmp_path / "out")
    rows, (image,) = read_csv(tmp_path / "out" / "cells.csv"), read_csv(tmp_path / "out" / "images.csv")
    assert count_matches(rows, film[1]) == [1] * 48
    assert not [row for row in rows if 4200 < int(row["x"]) < 5300]
    assert (image["specimen"], image["kind"], image["scale_source"]) == (name, "slide", source)
    assert not any(b"SECRET" in path.read_bytes() for path in (tmp_path / "out").rglob("*.*"))
    with Store(tmp_path / "out") as store:
        overview = photo.from_jpeg(store.thumbnails.load_overview(1)).astype(int)
    assert overview[80, 800, 0] - overview[80, 800, 2] > 100  # orange


@pytest.mark.parametrize("shift", [250, 1251])
def test_detections_are_invariant_to_tile_grid(shift, film, model):
    """The first cell of each copy lies at its centre, so these shifts put seams through cells."""
    (observed,) = observe_photos(model, [Scene("", Photo(film[0][:, :4000]))], Settings(tile_shift=shift))
    corners = [cell.corners for cell in observed.detections]
    rows = [{"x": x, "y": y, "width": right - x, "height": bottom - y} for x, y, right, bottom in corners]
    assert (count_matches(rows, film[1]), len(rows)) == ([1] * 48, 48)


def test_stop_at_and_masks_per_cell(film, tmp_path):
    run_cli("analyze", write_slide(tmp_path / "s.svs", film[0]), "-o", tmp_path / "out", "--stop-at", 5)
    rows = read_csv(tmp_path / "out" / "cells.csv")
    assert 5 <= len(rows) < 48
    assert "stopped at" in read_csv(tmp_path / "out" / "images.csv")[0]["note"]
    run_cli("export", tmp_path / "out", "--format", "masks", "-o", tmp_path / "m")
    assert {path.stem for path in (tmp_path / "m" / "s").iterdir()} == {row["cell_id"] for row in rows}


def test_corrupt_slide_is_reported(tmp_path):
    (tmp_path / "s.ndpi").write_text("junk")
    assert "unsupported slide" in run_cli("analyze", tmp_path / "s.ndpi", "-o", tmp_path / "out", code=2)
