"""End-to-end tests on drawn films of known geometry. None measures accuracy."""

import json
import pickle
import shutil
import subprocess
import sys
from itertools import islice

import cv2
import numpy as np
import pytest
from conftest import COMMAND, draw_crop, read_csv, run_cli, save_image
from PIL import Image
from reviewer import draw_small_field, read_summary

import bloodfilm
from bloodfilm import synthetic
from bloodfilm.app import demo
from bloodfilm.detection.scale import ScaleEstimate, estimate_scale
from bloodfilm.domain.cells import COLUMNS
from bloodfilm.inference.model import BUNDLED_DIRECTORY
from bloodfilm.synthetic.patients import generate_photos


def compute_centres(result):
    return np.array([(cell["x"] + cell["width"] / 2, cell["y"] + cell["height"] / 2) for cell in result.cells])


def test_detected_cells_match_drawn_positions_and_diameters(field):
    result = bloodfilm.analyze(field.pixels)
    assert len(result.cells) == len(field.white_cells)
    for cell in field.white_cells:
        distances = np.hypot(*(compute_centres(result) - (cell.x, cell.y)).T)
        assert distances.min() < 10
        assert result.cells["diameter_um"][distances.argmin()] == pytest.approx(cell.diameter_um, rel=0.12)
    assert result.images[0].red_cells == pytest.approx(field.red_cells, rel=0.1)


@pytest.mark.parametrize("um_per_px", [0.012, 0.05, 0.17, 0.4, 0.75])
def test_scale_is_estimated_from_red_cells(um_per_px):
    image = bloodfilm.analyze(synthetic.generate_film((45, 45), um_per_px, ["neutrophil"]).pixels).images[0]
    assert (image.scale_source, image.um_per_px) == ("red cells", pytest.approx(um_per_px, rel=0.13))


@pytest.mark.parametrize("red_cell_um", [6.2, 9.2])
@pytest.mark.parametrize("name", ["lymphocyte", "neutrophil"])
def test_red_cell_size_does_not_change_a_type(name, red_cell_um):
    result = bloodfilm.analyze(draw_crop(name, red_cell_um=red_cell_um).pixels, single_cell=True)
    assert result.cells["best_guess"].tolist() == [name]


def test_without_red_cells_microns_stay_blank():
    result = bloodfilm.analyze(draw_crop("neutrophil", red_cell_um=None).pixels, single_cell=True)
    (cell,) = result.cells
    assert (cell["best_guess"], result.images[0].scale_source, result.images[0].um_per_px) == (
        "neutrophil",
        "white cell",
        None,
    )
    assert np.isnan(cell["diameter_um"])
    assert 0 < cell["nc_ratio"] < 1


@pytest.mark.parametrize(
    ("stored", "given", "source"), [(0.1, None, "metadata"), (0.012, None, "red cells"), (0.1, 0.105, "user")]
)
def test_metadata_scale_requires_agreement_with_cells(stored, given, source, field, tmp_path):
    image = bloodfilm.analyze(
        save_image(field.pixels, tmp_path / "a.png", dpi=(25400 / stored,) * 2), um_per_px=given
    ).images[0]
    assert (image.scale_source, image.um_per_px) == (source, pytest.approx(0.1, rel=0.12))
    assert ("disagrees" in image.note) == (source == "red cells")


def test_vignetted_photo_detects_all_cells(field):
    pixels = cv2.copyMakeBorder(field.pixels, 400, 400, 700, 700, cv2.BORDER_CONSTANT, value=(246, 232, 220))
    y, x = np.indices(pixels.shape[:2])
    radius = np.hypot(x - pixels.shape[1] / 2, y - len(pixels) / 2) / 640
    light = np.clip((1 - radius) * 25, 0, 1) * (1 - 0.45 * radius**2)
    assert len(bloodfilm.analyze((pixels * light[..., None] * (0.8, 1, 0.9)).astype(np.uint8)).cells) == len(
        field.white_cells
    )


def test_cut_and_blurred_cells_are_unidentified():
    pixels = draw_crop("neutrophil").pixels
    assert bloodfilm.analyze(pixels[:, :185]).cells["reason"].tolist() == ["cut by the edge"]
    blurred = bloodfilm.analyze(cv2.GaussianBlur(pixels, (0, 0), 11), single_cell=True, um_per_px=0.1)
    assert blurred.cells["reason"].tolist() == ["blurred"]


@pytest.mark.parametrize("name", ["blank", "noise", "astronaut", "coffee", "chelsea", "immunohistochemistry"])
def test_non_blood_image_gets_note(name):
    images = {
        "blank": np.full((300, 400, 3), 240, np.uint8),
        "noise": np.random.default_rng(0).integers(256, size=(300, 400, 3), dtype=np.uint8),
    }
    pixels = images[name] if name in images else getattr(pytest.importorskip("skimage.data"), name)()
    result = bloodfilm.analyze(pixels)
    assert (len(result.cells), result.images[0].error) == (0, "")
    assert "no blood film" in result.images[0].note
    assert bloodfilm.analyze(pixels, single_cell=True).cells["cell_type"].tolist() == ["unidentified"]


def test_label_image_is_not_stored_as_crop():
    label = np.full((480, 640, 3), (250, 240, 200), np.uint8)
    for row, text in enumerate(["EXAMPLE, Pat", "00123456", "14.03.1961"]):
        cv2.putText(label, text, (130, 190 + 60 * row), cv2.FONT_HERSHEY_SIMPLEX, 1.5, (0, 0, 0), 3)
    result = bloodfilm.analyze([label, draw_crop("lymphocyte").pixels], single_cell=True)
    assert [result.crop(cell_id).std() > 1 for cell_id in result.cells["cell_id"]] == [False, True]


def test_results_are_equal_across_batches_and_entry_points(photos, out, tmp_path):
    single_result = bloodfilm.analyze(photos / "a.jpg")
    single_result.save(tmp_path / "saved")
    batch_rows = [row for row in read_csv(out / "cells.csv") if row["image"] == "a.jpg"]
    for saved_row, other in zip(read_csv(tmp_path / "saved" / "cells.csv"), batch_rows, strict=True):
        film_level_columns = {name: other[name] for name in ("confidence", "blast_probability")}
        assert saved_row | film_level_columns == other
    bloodfilm.analyze(photos).save(tmp_path / "whole")
    assert read_csv(tmp_path / "whole" / "cells.csv") == read_csv(out / "cells.csv")
    assert (
        bloodfilm.analyze(Image.open(photos / "a.jpg")).cells["confidence"].tolist()
        == single_result.cells["confidence"].tolist()
    )
    assert list(single_result.to_pandas().columns) == list(COLUMNS)
    assert (
        bloodfilm.load(out).differential["photos"].white_cells
        == 2 * single_result.differential["photos"].white_cells
        > 0
    )


def test_result_arrays_align_with_cells_and_pickle():
    steps = []
    crops = [draw_small_field(1), Image.fromarray(draw_small_field(2, "lymphocyte"))]
    result = bloodfilm.analyze(crops, single_cell=True, progress=lambda done, total: steps.append((done, total)))
    assert (steps[0], steps[-1]) == ((0, 2), (2, 2))
    assert result.cells["image"].tolist() == ["image-0", "image-1"]
    assert [result.types[column] for column in result.probabilities.argmax(axis=1)] == ["neutrophil", "lymphocyte"]
    assert result.probabilities.sum(axis=1) == pytest.approx(1)
    assert result.probabilities.max(axis=1) == pytest.approx(result.cells["confidence"], abs=1e-4)
    restored = pickle.loads(pickle.dumps(result))
    assert len(restored.embeddings) == 2
    assert np.array_equal(restored.embeddings, result.embeddings)
    assert restored.crop(result.cells["cell_id"][0]).shape[2] == 3
    assert "<td>50.0%</td>" in restored._repr_html_()


def test_scale_outlier_uses_specimen_scale(monkeypatch):
    def estimate_wrong_scale(slide, finder, given, expected):
        is_odd = np.array_equal(slide.pixels, draw_small_field(3)) and not expected
        return ScaleEstimate(0.5, "white cell") if is_odd else estimate_scale(slide, finder, given, expected)

    monkeypatch.setattr("bloodfilm.services.observation.images.estimate_scale", estimate_wrong_scale)
    result = bloodfilm.analyze([draw_small_field(seed) for seed in range(4)])
    assert [image.scale_source for image in result.images] == ["red cells"] * 3 + ["specimen"]
    assert result.cells["best_guess"].tolist() == ["neutrophil"] * 4


def test_verbose_logs_each_file(photos, tmp_path):
    output = subprocess.run(
        [*COMMAND, "analyze", photos, "-o", tmp_path / "o", "--verbose"], capture_output=True, text=True
    )
    assert "a.jpg: observed" in output.stderr


def test_exit_status_and_errors(photos, tmp_path):
    (photos / "empty.jpg").touch()
    assert "empty.jpg: empty file" in run_cli("analyze", photos, tmp_path / "absent.png", "-o", tmp_path / "o", code=1)
    errors = {row["image"]: row["error"] for row in read_csv(tmp_path / "o" / "images.csv")}
    assert errors == {
        "a.jpg": "",
        "b.jpg": "",
        "empty.jpg": "empty file",
        str(tmp_path / "absent.png"): "no such file or folder",
    }
    run_cli("analyze", photos / "empty.jpg", "-o", tmp_path / "p", code=2)
    assert "out of range" in run_cli("analyze", photos, "-o", tmp_path / "q", "--um-per-px", "nan", code=2)
    assert "--wbc-corrected" in run_cli("analyze", photos, "-o", tmp_path / "q", "--wbc", "7", code=2)
    assert "no provider" in run_cli("analyze", photos, "-o", tmp_path / "q", "--provider", "abacus", code=2)


def test_user_text_is_escaped(field, tmp_path):
    save_image(field.pixels, tmp_path / "<b>[red]" / "=1+1.jpg")
    assert "<b>[red]" in run_cli("analyze", tmp_path / "<b>[red]", "-o", tmp_path / "o")
    assert read_csv(tmp_path / "o" / "cells.csv")[0]["image"] == "'=1+1.jpg"
    assert "<b>[red]" not in (tmp_path / "o" / "report.html").read_text()


def test_many_specimens_give_a_summary_and_an_index(tmp_path):
    for number in range(13):
        save_image(draw_small_field(number, "lymphocyte"), tmp_path / "all" / f"{'pP'[number % 2]}{number}" / "1.jpg")
    run_cli("analyze", tmp_path / "all", "-o", tmp_path / "o")
    assert [row["lymphocyte_percent"] for row in read_csv(tmp_path / "o" / "summary.csv")] == ["100"] * 13
    assert [int(row["specimen"][1:]) for row in read_csv(tmp_path / "o" / "summary.csv")] == list(range(13))
    page = f"specimens/{read_summary(tmp_path / 'o')['p12']['specimen_id']}.html"
    assert f'href="{page}"' in (tmp_path / "o" / "report.html").read_text()
    assert "p12" in (tmp_path / "o" / page).read_text()


def test_the_demo_is_labelled_as_drawn(tmp_path, monkeypatch):
    """Two fields of each film. test_browser.py analyses the whole demo."""
    monkeypatch.setattr(demo, "generate_photos", lambda patient: islice(generate_photos(patient), 2))
    assert "drawn" in run_cli("demo", "-o", tmp_path)
    pages = [path.read_text() for path in (tmp_path / "specimens").iterdir()]
    assert ["This film is drawn" in page for page in pages] == [True, True]
    alerts = {name: row["blast_alert"] for name, row in read_summary(tmp_path).items()}
    assert alerts == {"demo-leukaemia": "true", "demo-normal": "false"}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("describer.onnx", "junk", "hash differs"),
        ("card.json", "{", "damaged"),
        ("card.json", {"format": 99}, "upgrade"),
        ("card.json", {"sha256": {"../x": ""}}, "damaged"),
        ("card.json", {"crop_px": 64}, "does not fit"),
    ],
)
def test_invalid_model_raises_error(name, content, cause, photos, tmp_path):
    path = shutil.copytree(BUNDLED_DIRECTORY, tmp_path / "m") / name
    path.write_text(content if isinstance(content, str) else json.dumps(json.loads(path.read_text()) | content))
    assert cause in run_cli("analyze", photos, "-o", tmp_path / "o", "--model", tmp_path / "m", code=2)


def test_the_core_needs_no_network_and_no_pytorch(classes, tmp_path):
    crops = shutil.copytree(classes, tmp_path / "crops", ignore=shutil.ignore_patterns("*[3-9].jpg", "labels.csv"))
    script = f"""
import sys
def refuse(event, values):
    assert event not in ("socket.connect", "socket.getaddrinfo", "socket.sendto"), event
sys.addaudithook(refuse)
from bloodfilm.cli import group
for words in (
    "analyze L -o o", "export o --format geojson -o g", "evaluate L", "adapt L -o m", "annotate L -o a --queue 1",
    "explain L/monocyte/monocyte0.jpg -o e.png",
):
    try:
        group([word.replace("L", {str(crops)!r}) for word in words.split()])
    except SystemExit as end:
        assert end.code == 0, words
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)
    assert Image.open(tmp_path / "e.png").width > 800
