"""Model format 3: a card holds its networks' parameters, and earlier cards get those of release 0.4."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import bloodfilm
from bloodfilm import synthetic
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.inference.card import ModelCard, read_card
from bloodfilm.inference.model import BUNDLED_DIRECTORY, Model, compute_identity
from bloodfilm.inference.parameters import BlastConfig
from bloodfilm.io.images.slide import Photo
from bloodfilm.red_cells.extraction import Candidates, RedCellTile, crop_tiles
from bloodfilm.store.database import from_json
from bloodfilm.synthetic.red_cells import RedCellForm

FIXTURES = Path(__file__).with_name("fixtures")
CARDS = FIXTURES / "cards"  # the bundled card of release 0.4.0, in each format


def replace_shapes(model, **changes):
    red_cells = model.card.red_cells
    return model.copy_with({}, red_cells=replace(red_cells, shapes=replace(red_cells.shapes, **changes)))


def test_earlier_card_gets_the_parameters_of_release_0_4():
    expected = json.loads((CARDS / "format-3" / "card.json").read_text()) | {"format": 2, "uncounted_types": []}
    assert json.loads(read_card(CARDS / "format-2").to_json()) == expected
    assert json.loads(from_json((CARDS / "format-2" / "card.json").read_text(), ModelCard).to_json()) == expected


def test_models_keep_the_identity_that_stores_refer_to():
    assert {compute_identity(read_card(directory)) for directory in CARDS.iterdir()} == {"91781f77344d7641"}
    assert Model.load(FIXTURES / "format-2" / "model").identity == "4ef32ced0aa4b5b8"
    assert compute_identity(read_card(FIXTURES / "card-with-mixture")) == "f7e002545a4ac5b0"


def test_changed_parameter_changes_the_identity_and_survives_saving(model, tmp_path):
    changed = replace_shapes(model, ring_discount=0.25)
    changed.save(tmp_path)
    assert Model.load(tmp_path).card == changed.card
    assert Model.load(tmp_path).identity == changed.identity != model.identity


def test_bundled_card_lists_every_parameter():
    assert json.loads((BUNDLED_DIRECTORY / "card.json").read_text()) == json.loads(
        read_card(BUNDLED_DIRECTORY).to_json()
    )


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"calibration": {"blasts": {"min_alert_wieght": 1}}}, "unknown key 'min_alert_wieght'"),
        ({"calibration": {"blasts": {"training_odds": 0}}}, "training_odds"),
        ({"calibration": {"blasts": {"weight_by_log_odds": [[0, 1], [0]]}}}, "weight_by_log_odds"),
        ({"calibration": {"type_offsets": {"blast": float("nan")}}}, "type_offsets"),
        ({"red_cells": {"shapes": {"labels": ["normal", "star"]}}}, "shapes.labels"),
        ({"red_cells": {"shapes": {"labels": ["normal"]}}}, "one value per label"),
    ],
)
def test_invalid_parameter_raises_error(section, message, tmp_path):
    (tmp_path / "card.json").write_text(json.dumps(json.loads((BUNDLED_DIRECTORY / "card.json").read_text()) | section))
    with pytest.raises(BloodfilmError, match=message):
        read_card(tmp_path)


def test_blast_alert_follows_the_card(model):
    pixels = synthetic.generate_film((70, 60), types=["blast"] * 3).pixels
    models = (
        model,
        model.copy_with({}, calibration=replace(model.card.calibration, blasts=BlastConfig(min_alert_weight=50))),
    )
    alerts = [bloodfilm.analyze(pixels, model=each).differential["image"].blast_alert for each in models]
    assert alerts == [True, False]


def test_shape_outputs_are_mapped_by_the_labels_in_the_card(model):
    pixels = synthetic.generate_film(
        (100, 80), 0.2, ["neutrophil"], spread=synthetic.CellDistribution(forms={RedCellForm.TEARDROP: 0.15})
    ).pixels
    swaps = {"teardrop": "acanthocyte", "acanthocyte": "teardrop"}
    swapped = replace_shapes(model, labels=tuple(swaps.get(name, name) for name in model.card.red_cells.shapes.labels))
    before, after = (bloodfilm.analyze(pixels, model=each).reports["image"].red for each in (model, swapped))
    assert before["teardrop"].count > before["acanthocyte"].count + 3
    assert np.array_equal([before[name].count for name in swaps], [after[name].count for name in swaps.values()])


def test_labels_that_do_not_fit_the_graph_raise_error(model):
    with pytest.raises(BloodfilmError, match="but 1 labels"):
        _ = replace_shapes(model, labels=("normal",), training_shares=(1.0,)).red_shapes


def test_red_crop_size_follows_the_card(model):
    red_cells = model.card.red_cells
    config = replace(red_cells.crops, size_px=96, um_per_px=0.15)
    film = synthetic.generate_film((60, 60), 0.2, [])
    boxes = np.array([[100.0, 100, 140, 140]])
    tile = RedCellTile(Photo(film.pixels), 0.2, (0, 0, 300, 300), Candidates(boxes, np.array([1])))
    (tile_crops,) = crop_tiles([tile], config)
    assert tile_crops.pixels.shape[1:] == (96, 96, 3)
    assert tile_crops.area.zoom == pytest.approx(0.2 / 0.15, abs=0.01)
    assert model.copy_with({}, red_cells=replace(red_cells, crops=config)).identity != model.identity
