"""Each bundled network against its committed outputs on drawn images, and each graph against its weights.

After a deliberate change to a network or its preprocessing, run this file as a script to rewrite the outputs.
"""

import functools
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from bloodfilm import synthetic
from bloodfilm.detection import maps, scale
from bloodfilm.domain import geometry
from bloodfilm.inference.caption_model import compute_features, load_caption_model
from bloodfilm.inference.model import Model
from bloodfilm.inference.parameters import RedCropConfig
from bloodfilm.io.images.slide import Photo, resize
from bloodfilm.red_cells import crops, observation
from bloodfilm.synthetic.red_cells import RedCellForm
from bloodfilm.training.bundled import describer, finder
from bloodfilm.training.captions.network import CaptionNet
from bloodfilm.training.files import load_weights
from bloodfilm.training.red_cells import networks, screening
from bloodfilm.white_cells.observation import CellRegion, analyze_cells

REFERENCE_PATH = Path(__file__).with_name("fixtures") / "reference_outputs.json"
WEIGHTS = Path(__file__).parents[1] / "weights"
UM_PER_PX = 0.1
# Mean absolute errors that allow for the int8 kernels of other processors.
TOLERANCES = {
    "detector_maps": 0.08,
    "white_logits": 0.05,
    "white_nc_ratios": 0.01,
    "red_contents": 0.002,
    "red_shapes": 0.002,
    "red_diameters_um": 0.04,
}

CROP = RedCropConfig()


@functools.cache
def draw_field():
    forms = {form: 0.1 for form in RedCellForm if form is not RedCellForm.NORMAL}
    return synthetic.generate_film(
        (96, 64), UM_PER_PX, ["neutrophil", "lymphocyte", "blast"], spread=synthetic.CellDistribution(forms=forms)
    )


def crop_red_cells(config=CROP):
    """Return crops on a grid, so that some are centred on no cell."""
    centres = np.mgrid[60:900:70, 60:600:70].reshape(2, -1).T
    return crops.read_area(Photo(draw_field().pixels), UM_PER_PX, (0, 0, 960, 640), config).extract_crops(centres)


def normalize_red_cells():
    pixels = crop_red_cells()
    glass = crops.estimate_glass(crops.pool_crops(pixels, CROP))
    return crops.normalize_crops(pixels, glass, crops.USUAL_RED_CELL, CROP)


def compute_outputs(model):
    photo = Photo(draw_field().pixels)
    centres = [(cell.x, cell.y) for cell in draw_field().white_cells]
    regions = [CellRegion(photo, (x - 80, y - 80, x + 80, y + 80), UM_PER_PX, True) for x, y in centres]
    white_cells = [result.detection for result in analyze_cells(model, regions)]
    red_cells = observation.infer_records(model, crop_red_cells(model.card.red_cells.crops), crops.USUAL_RED_CELL)
    return {
        "detector_maps": scale.run_detector(photo, model.detector, (0, 0, 960, 640), UM_PER_PX).maps[2::7, 2::7],
        "white_logits": [cell.logits for cell in white_cells],
        "white_nc_ratios": [cell.measurements["nc_ratio"] for cell in white_cells],
        "red_contents": red_cells["contents"],
        "red_shapes": red_cells["shapes"],
        "red_diameters_um": red_cells["diameter_um"],
    }


def compute_errors(model):
    expected = json.loads(REFERENCE_PATH.read_text())
    return {name: np.abs(np.ravel(values) - expected[name]).mean() for name, values in compute_outputs(model).items()}


def test_networks_give_their_reference_outputs(model):
    assert {name: error for name, error in compute_errors(model).items() if not error <= TOLERANCES[name]} == {}


def test_changed_preprocessing_exceeds_the_tolerances(model, monkeypatch):
    red_cells = replace(model.card.red_cells, crops=replace(CROP, um_per_px=1.05 * CROP.um_per_px))
    changed = model.copy_with({}, um_per_px=1.05 * model.card.um_per_px, red_cells=red_cells)
    monkeypatch.setattr(maps, maps.pad_input.__name__, lambda pixels: np.ascontiguousarray(pixels[..., ::-1]))
    errors = compute_errors(changed)
    assert all(errors[name] > TOLERANCES[name] for name in TOLERANCES.keys() - {"white_nc_ratios"}), errors


def test_white_cell_graph_matches_its_weights(model):
    network = describer.WhiteCellClassifier().eval()
    load_weights(network, WEIGHTS / "describer.safetensors")
    pixels = resize(synthetic.generate_film((22, 22), types=["neutrophil"]).pixels, 128, 128)
    outputs = model.classifier(pixels)
    with torch.no_grad():
        logits, masks, _ = (output[0].numpy() for output in network(torch.from_numpy(pixels)[None]))
    assert outputs["logits"] == pytest.approx(logits, abs=0.1)
    assert np.mean((outputs["masks"] > 0) == (masks > 0)) > 0.995


def test_detector_graph_matches_its_weights(model):
    network = finder.DetectorNet()
    load_weights(network, WEIGHTS / "finder.safetensors")
    pixels = resize(synthetic.generate_film((64, 64), types=["neutrophil"]).pixels, 160, 160)
    expected = maps.decode_boxes(network.predict_maps(pixels), 0.5)
    actual = maps.decode_boxes(model.detector(pixels)["maps"], 0.4)
    assert len(expected.boxes) > 10
    assert geometry.compute_iou(expected.boxes, actual.boxes).max(axis=1).min() > 0.8


@pytest.mark.parametrize(
    ("name", "network_class"), [("red_shapes", networks.ShapeNet), ("red_stain", networks.StainNet)]
)
def test_red_cell_graph_matches_its_weights(model, name, network_class):
    network = network_class().eval()
    load_weights(network, WEIGHTS / f"{name}.safetensors")
    normalised = normalize_red_cells()
    with torch.no_grad():
        logits, log_sizes, *_ = network(torch.from_numpy(normalised))
    outputs = getattr(model, name)(normalised.reshape(-1, CROP.size_px, 3))
    probabilities, sizes_um, *_ = (outputs[output] for output in network.names)
    assert np.abs(probabilities - logits.softmax(dim=1).numpy()).mean() < 0.015  # int8 error: 0.008
    assert np.abs(np.log(sizes_um[:, 0] / network.usual_um) - log_sizes.numpy()).mean() < 0.04


def test_screening_graph_matches_its_weights(model):
    network = screening.ScreeningNet().eval()
    load_weights(network, WEIGHTS / "red_screening.safetensors")
    normalised = normalize_red_cells()
    with torch.no_grad():
        content_logits, shape_logits, _ = network(torch.from_numpy(normalised))
    outputs = model.red_screening(normalised.reshape(-1, CROP.size_px, 3))
    for name, logits in (("contents", content_logits), ("shapes", shape_logits)):
        assert np.abs(outputs[name] - logits.softmax(dim=1).numpy()).mean() < 0.015


def test_caption_graph_matches_its_weights():
    network = CaptionNet().eval()
    load_weights(network, WEIGHTS / "captions.safetensors")
    pixels = resize(draw_field().pixels, 160, 1280)  # higher than one strip
    with torch.no_grad():
        expected = network(torch.from_numpy(compute_features(pixels))[None])[0].numpy()
    assert load_caption_model().predict_logits(pixels) == pytest.approx(expected, abs=0.01)


if __name__ == "__main__":
    outputs = compute_outputs(Model.load())
    rounded = {name: np.ravel(values).astype(float).round(3).tolist() for name, values in outputs.items()}
    REFERENCE_PATH.write_text(json.dumps(rounded, separators=(",", ":")) + "\n")
