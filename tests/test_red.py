"""Red cells, platelets and parasites, from pixels to tables. Drawn films show that the parts fit, and no accuracy."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from conftest import read_csv, run_cli, save_image

import bloodfilm
from bloodfilm import synthetic
from bloodfilm.domain import geometry
from bloodfilm.domain.edits import Topic
from bloodfilm.domain.objects import OBJECT_DTYPE, DetectionOrigin, ObservedObjects
from bloodfilm.domain.red_cell_report import Finding
from bloodfilm.domain.specimen import Settings
from bloodfilm.inference.card import RED_SHAPES, RED_STAIN
from bloodfilm.inference.model import Model
from bloodfilm.inference.parameters import RedCellConfig, RedCropConfig
from bloodfilm.io.images.scenes import Scene
from bloodfilm.io.images.slide import Photo
from bloodfilm.red_cells import crops, extraction, observation
from bloodfilm.red_cells.extraction import Candidates, RedCellTile
from bloodfilm.services.conclusion.specimen import conclude
from bloodfilm.services.observation.images import observe_photos
from bloodfilm.services.review import editing
from bloodfilm.store.store import Store
from bloodfilm.synthetic.red_cells import RedCellForm

SCALE = 0.2
ABNORMAL_FORMS = {
    RedCellForm.SCHISTOCYTE: 0.08,
    RedCellForm.TEARDROP: 0.08,
    RedCellForm.TARGET_CELL: 0.08,
    RedCellForm.ELLIPTOCYTE: 0.08,
    RedCellForm.INFECTED: 0.03,
}

CROP = RedCropConfig()


@pytest.fixture(scope="module")
def abnormal_film():
    return synthetic.generate_film(
        (200, 160), SCALE, ["neutrophil"], spread=synthetic.CellDistribution(forms=ABNORMAL_FORMS)
    )


def test_normal_film_has_no_grade_or_suspect(model):
    film = synthetic.generate_film((240, 200), SCALE, ["neutrophil"])
    red = bloodfilm.analyze(film.pixels, model=model).reports["image"].red
    assert red.red_cells == pytest.approx(film.red_cells, rel=0.05)
    assert red.platelets.count == pytest.approx(film.platelets, abs=1)
    assert red.assessed > 0.8 * red.red_cells
    assert (red.graded, red.parasites.suspects) == ([], 0)


def test_findings_reach_the_tables_and_follow_a_review(abnormal_film, tmp_path):
    out = tmp_path / "out"
    run_cli("analyze", save_image(abnormal_film.pixels, tmp_path / "p1" / "a.png").parent, "-o", out)
    percents = {row["finding"]: float(row["percent"]) for row in read_csv(out / "findings.csv")}
    # Each form has 8% of the attempted cover. Normal cells are drawn last and do not all fit, which makes that 8.7%.
    expected = dict.fromkeys(("schistocyte", "teardrop", "target_cell", "elliptocyte"), 8.7)
    assert {name: percents[name] for name in expected} == pytest.approx(expected, abs=1.2)
    (tmp_path / "p1" / "a.png").unlink()
    store = Store(out)
    (specimen,) = store.specimens.list_all()
    before = conclude(store, specimen.id)
    suspect, *_ = before.objects.records(before.objects.suspects())
    fragment, *_ = before.objects.records(before.objects.list_gallery_rows(Finding.SCHISTOCYTE))
    assert store.thumbnails.load_object_thumbnail(suspect.object_id).startswith(b"\xff\xd8")
    editing.record_decisions(store, specimen.id, Topic.PARASITE, {suspect.object_id: "confirmed"})
    editing.record_decisions(store, specimen.id, Topic.OBJECT, {fragment.object_id: "normal"})
    red = bloodfilm.load(out).reports["p1"].red
    assert (red.parasites.confirmed, red["schistocyte"].count) == (1, before.report.red["schistocyte"].count - 1)


def test_thumbnail_at_the_image_edge_is_padded_with_glass(model):
    pixels = np.full((200, 200, 3), 230, np.uint8)
    cv2.circle(pixels, (10, 100), 6, (130, 70, 150), -1)
    platelet = Candidates(np.array([[4.0, 94, 16, 106]]), np.array([DetectionOrigin.PLATELET]))
    (observed,) = observation.observe_tiles(
        model, [RedCellTile(Photo(pixels), CROP.um_per_px, (0, 0, 200, 200), platelet)]
    )
    (jpeg,) = observed.thumbnails.values()
    is_stained = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_GRAYSCALE) < 160
    assert cv2.connectedComponents(is_stained.view(np.uint8))[0] - 1 == 1


def test_single_cell_mode_does_not_load_red_networks(field):
    model = Model.load()
    result = bloodfilm.analyze(field.pixels, single_cell=True, model=model)
    assert result.reports["image"].red is None
    assert not {"red_shapes", "red_stain"} & set(vars(model))


def test_output_is_independent_of_batch(model, abnormal_film):
    area = crops.ScaledArea(abnormal_film.pixels, np.zeros(2), np.ones(2), CROP)
    pixels = area.extract_crops(np.random.default_rng(0).uniform(0, 800, (21, 2)))
    together = observation.infer_records(model, pixels, crops.USUAL_RED_CELL)
    assert observation.infer_records(model, pixels[7:8], crops.USUAL_RED_CELL).tobytes() == together[7:8].tobytes()


def test_a_model_of_format_1_uses_the_bundled_networks(model, abnormal_film):
    old = Model.load(Path(__file__).parent / "fixtures" / "format-1" / "model")
    assert (old.card.detector, old.card.red_cells) == (model.card.detector, model.card.red_cells)
    assert {RED_SHAPES, RED_STAIN} <= model.card.sha256.keys() - old.card.sha256.keys()
    pixels = crops.ScaledArea(abnormal_film.pixels, np.zeros(2), np.ones(2), CROP).extract_crops(np.array([[300, 300]]))
    outputs = [observation.infer_records(actual, pixels, crops.USUAL_RED_CELL).tobytes() for actual in (old, model)]
    assert outputs[0] == outputs[1]


def _build_candidate_grid(tile, step):
    x, y = np.meshgrid(np.arange(tile[0], tile[2], step), np.arange(tile[1], tile[3], step))
    corners = np.column_stack([x.ravel(), y.ravel()])
    return Candidates(np.hstack([corners, corners + 30.0]), np.full(len(corners), DetectionOrigin.RED_CELL))


def test_a_slides_sample_is_spread_bounded_and_readable():
    side = 1440
    size = (60 * side, 40 * side)
    tiles = [(x, y, x + side, y + side) for y in range(0, size[1], side) for x in range(0, size[0], side)]
    chosen = [extraction.select_window(tile, _build_candidate_grid(tile, 90), size, 0.25) for tile in tiles]
    windows = np.array([window for window in chosen if window])
    assert geometry.compute_areas(windows).sum() * 0.25**2 == pytest.approx(extraction.SAMPLE_UM2, rel=0.1)
    assert np.histogram2d(*geometry.compute_centers(windows).T, bins=4)[0].min() > len(windows) / 24
    assert (
        extraction.select_window((0, 0, 400, 400), _build_candidate_grid((0, 0, 400, 400), 15), (400, 400), 0.25)
        is None
    )


def test_merged_tiles_are_bounded_and_keep_matching_thumbnails():
    records = np.zeros(1000, OBJECT_DTYPE)
    records["pictured"][3] = True
    tiles = [replace(ObservedObjects(records.copy()), thumbnails={3: bytes([number])}) for number in range(100)]
    for number, tile in enumerate(tiles):
        tile.records["box"] = number
    joined = observation.merge_tiles(tiles, RedCellConfig())
    assert len(joined.records) == observation.MAX_OBJECTS
    assert all(joined.records["box"][row, 0] == jpeg[0] for row, jpeg in joined.thumbnails.items())
    assert {0, 99} <= set(joined.records["box"][:, 0])


def test_real_normal_fields_raise_no_alarm(sample, model):
    paths = sorted(sample.glob("bcisc/original-images/*/*.jpg"))[:8]
    for report in bloodfilm.analyze(paths, model=model).reports.values():
        assert not [flag for flag in report.red.flags if flag.level == "alert" and flag.code != "platelets_low"]
        assert report.red.assessed


def test_batched_images_match_individual_results(model):
    films = [synthetic.generate_film((40 + 8 * seed, 40), seed=seed).pixels for seed in range(3)]
    images = [films[0], np.full((200, 200, 3), (240, 230, 235), np.uint8), films[1] // 4 * 3, films[2]]
    scenes = [Scene("", Photo(pixels)) for pixels in images]
    together = [actual.objects for actual in observe_photos(model, scenes, Settings())]
    alone = [observe_photos(model, [scene], Settings())[0].objects for scene in scenes]
    assert together.pop(1) is alone.pop(1) is None
    for actual, expected in zip(together, alone, strict=True):
        assert len(actual.records) > 5
        assert (actual.records.tobytes(), actual.thumbnails) == (expected.records.tobytes(), expected.thumbnails)
