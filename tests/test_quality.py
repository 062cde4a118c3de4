import cv2
import numpy as np
import pytest
from synthetic_images import draw_tissue

from bloodfilm import synthetic
from bloodfilm.detection import quality, tiles
from bloodfilm.detection.scale import estimate_scale
from bloodfilm.domain.observation import QualityHint
from bloodfilm.io.images import photo
from bloodfilm.io.images.slide import Photo


def assess_pixels(pixels, model, um_per_px=None):
    """The hints, and whether it is tissue."""
    field = Photo(np.ascontiguousarray(pixels))
    scale = estimate_scale(field, model.detector, um_per_px)
    tile = next(tiles.iter_tiles(field, model.detector, scale))
    view = tiles.compute_view(field, model.detector, scale, tile)
    return quality.assess_quality(field, scale, view, tiles.detect_cells(field, view, scale, tile)), quality.is_tissue(
        view, field
    )


@pytest.fixture(scope="module")
def good():
    return synthetic.generate_film((140, 110), 0.2, ["neutrophil"], seed=2).pixels


def add_rim(pixels):
    framed = cv2.copyMakeBorder(pixels, 60, 60, 60, 60, cv2.BORDER_CONSTANT)
    return framed * cv2.circle(np.zeros_like(framed), (410, 335), 270, (1, 1, 1), -1)


def stack_layers(pixels):
    glass = np.percentile(pixels, 95, axis=(0, 1))
    layers = [pixels, pixels[::-1], pixels[:, ::-1], pixels[::-1, ::-1]]
    return (np.prod([layer / glass for layer in layers], axis=0) * glass).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("change", [np.copy, lambda pixels: pixels // 2, add_rim])
def test_good_field_has_no_hint(change, good, model):
    assert assess_pixels(change(good), model) == ((), False)


@pytest.mark.parametrize(
    ("change", "hint"),
    [
        (lambda pixels: cv2.GaussianBlur(pixels, (0, 0), 5), QualityHint.OUT_OF_FOCUS),
        (lambda pixels: cv2.resize(pixels, None, fx=0.3, fy=0.3, interpolation=cv2.INTER_AREA), QualityHint.LOW_POWER),
        (stack_layers, QualityHint.TOO_THICK),
        (lambda pixels: np.full_like(pixels, (240, 230, 220)), QualityHint.NO_BLOOD),
    ],
)
def test_poor_field_has_expected_hint_and_is_not_tissue(change, hint, good, model):
    assert assess_pixels(change(good), model) == ((hint,), False)


@pytest.mark.parametrize(("cover", "hints"), [(0.02, (QualityHint.TOO_THIN,)), (0.12, ())])
def test_the_tail_of_a_film_is_too_thin_and_anaemia_is_not(cover, hints, model):
    film = synthetic.generate_film((160, 120), 0.2, ["neutrophil"], spread=synthetic.CellDistribution(red_cover=cover))
    assert assess_pixels(film.pixels, model) == (hints, False)


@pytest.mark.parametrize("cell_type", ["basophil", "eosinophil", "blast"])
@pytest.mark.parametrize(("side_um", "um_per_px"), [(17, 0.03), (100, 0.2)])
def test_isolated_white_cell_is_not_tissue(cell_type, side_um, um_per_px, model):
    film = synthetic.generate_film((side_um, side_um), 0.1, [cell_type], red_cell_um=None)
    assert not assess_pixels(cv2.resize(film.pixels, None, fx=0.1 / um_per_px, fy=0.1 / um_per_px), model)[1]


@pytest.mark.parametrize("um_per_px", [None, 0.02, 0.4])
def test_tissue_is_detected_at_any_scale(um_per_px, model):
    assert assess_pixels(draw_tissue(), model, um_per_px) == ((QualityHint.NO_BLOOD,), True)


def test_real_fields_have_no_hints(sample, model):
    paths = sorted((sample / "bcisc/original-images").rglob("*.jpg"))[:4] + sorted(sample.glob("bccd/JPEG*/*"))[:4]
    assert {assess_pixels(photo.read_photo(path).pixels, model) for path in paths} == {((), False)}
