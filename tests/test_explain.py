"""`explain`."""

from types import SimpleNamespace

import numpy as np
import pytest
from conftest import draw_crop, run_cli, save_image

from bloodfilm.explanation import attribution
from bloodfilm.explanation.api import explain
from bloodfilm.inference.card import ModelCard


@pytest.fixture(scope="module")
def explanation():
    return explain(draw_crop("neutrophil").pixels)


def test_each_prediction_has_map_of_crop_size(explanation):
    assert explanation.evidence["cell_type"].value == explanation.cell.best_guess == "neutrophil"
    assert len(explanation.evidence) == 12
    assert {evidence.support.shape for evidence in explanation.evidence.values()} == {explanation.pixels.shape[:2]}


@pytest.mark.parametrize("options", [{}, {"fade": (1, 1, 8, 8)}])
def test_map_peaks_at_region_that_model_reads(options):
    """The stub model reads one region, in the second row and the sixth column of eight."""

    class StubClassifier:
        def __call__(self, pixels, fade=None):
            kept = 1 if fade is None else 1 - fade[0, 0, 1, 5]
            return {"logits": np.array([0, kept * pixels[8:16, 40:48].mean() / 50])}

    StubClassifier.options = options
    card = ModelCard("test", "test", 64, 0.3, {"spot": ["no", "yes"]})
    model = SimpleNamespace(card=card, classifier=StubClassifier(), compute_logits=lambda outputs: outputs["logits"])
    pixels = np.zeros((64, 64, 3), np.uint8)
    pixels[8:16, 40:48] = 255
    support = attribution.compute_attributions(model, pixels, {"spot": "yes"})["spot"]
    assert support[:24, 32:56].sum() > 0.9 * support.sum() > 0


def test_figure_overwrites_only_earlier_explanation(explanation, tmp_path):
    explanation.save(tmp_path / "why.svg")
    assert ">Nucleus shape<" in (tmp_path / "why.svg").read_text()
    photo = save_image(draw_crop("monocyte").pixels, tmp_path / "cell.jpg")
    before = photo.read_bytes()
    assert "would be replaced" in run_cli("explain", photo, "-o", photo, code=2)
    assert photo.read_bytes() == before
    assert ".svg" in run_cli("explain", photo, "-o", tmp_path / "why.doc", code=2)
    assert "Runner-up: " in run_cli("explain", photo, "-o", tmp_path / "why.svg")
    assert "For monocyte over " in (tmp_path / "why.svg").read_text()
    assert ">Monocyte" in (tmp_path / "why.svg").read_text()
