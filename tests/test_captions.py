"""Captions and scale bars that a camera has burnt into a photo."""

import cv2
import numpy as np
import pytest
from conftest import draw_crop, run_cli, save_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont

from bloodfilm import synthetic
from bloodfilm.detection.captions import find_captions, mask_captions
from bloodfilm.domain.specimen import Settings
from bloodfilm.io.images import photo
from bloodfilm.io.images.scenes import Scene
from bloodfilm.io.images.slide import Photo
from bloodfilm.services.observation.images import observe_photos
from bloodfilm.services.review.originals import open_original
from bloodfilm.store.store import Store

GREEN = (0, 255, 0)  # which no film has


@pytest.fixture(scope="module")
def film():
    return synthetic.generate_film((128, 96), 0.16, ["neutrophil", "lymphocyte"], seed=1).pixels


def draw_caption(pixels, color, size=24, position=(20, 20), panel=None, has_bar=True):
    """Return the captioned image after JPEG compression, and the mask of its ink."""
    image, ink = Image.fromarray(pixels), Image.new("1", pixels.shape[1::-1])
    font = ImageFont.load_default(size)
    for draw, fill, panel_fill in ((ImageDraw.Draw(image), color, panel), (ImageDraw.Draw(ink), 1, 1)):
        if panel:
            draw.rectangle(
                np.add(draw.textbbox(position, "Stone, Bob 4471", font), (-9, -9, 9, 9)).tolist(), panel_fill
            )
        draw.text(position, "Stone, Bob 4471", fill, font)
        if has_bar:
            draw.rectangle((620, 560, 745, 565), fill)
            draw.text((660, 530), "5 um", fill, ImageFont.load_default(20))
    return photo.from_jpeg(photo.to_jpeg(np.asarray(image), 90)), np.asarray(ink)


def rasterize_boxes(boxes, shape):
    mask = np.zeros(shape, bool)
    for x, y, width, height in boxes:
        mask[y : y + height, x : x + width] = True
    return mask


def count_green_pixels(rgb):
    return np.count_nonzero(rgb[..., 1] > rgb[..., ::2].max(axis=2).astype(int) + 30)


@pytest.mark.parametrize("color", ["black", "white", "red", "blue", "yellow", "lime"])
@pytest.mark.parametrize(("size", "position"), [(16, (4, 4)), (28, (300, 200)), (64, (40, 400))])
def test_text_of_any_color_size_and_position_is_found(film, color, size, position):
    pixels, ink = draw_caption(film, color, size, position, has_bar=False)
    covered = rasterize_boxes(find_captions(pixels), ink.shape)
    assert covered[ink].all()
    assert covered.sum() < 3 * np.prod(np.add(cv2.boundingRect(ink.astype(np.uint8))[2:], 10))


@pytest.mark.parametrize(("color", "panel"), [("white", "black"), ("black", "white"), ("red", None)])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_panel_bar_and_label_are_found_in_any_orientation(film, color, panel, quarter_turns):
    pixels, ink = (np.rot90(array, quarter_turns).copy() for array in draw_caption(film, color, panel=panel))
    assert rasterize_boxes(find_captions(pixels), ink.shape)[ink].all()


def test_masking_changes_only_the_boxes(film):
    pixels, ink = draw_caption(film, GREEN)
    boxes = find_captions(pixels)
    masked = mask_captions(pixels, boxes)
    assert count_green_pixels(masked) == 0 < count_green_pixels(pixels)
    assert not (masked != pixels)[~rasterize_boxes(boxes, ink.shape)].any()


@given(st.integers(1, 80), st.integers(1, 80), st.sampled_from([1, 255]), st.integers(0, 2**32))
def test_any_small_image_can_be_searched_and_masked(height, width, step, seed):
    pixels = np.random.default_rng(seed).integers(0, 255 // step + 1, (height, width, 3), np.uint8) * np.uint8(step)
    assert mask_captions(pixels, [*find_captions(pixels), (0, 0, width, height)]).shape == pixels.shape


@pytest.mark.parametrize("um_per_px", [0.1, 0.25, 0.5])
def test_film_inside_an_eyepiece_rim_has_no_caption(um_per_px):
    pixels = synthetic.generate_film((100, 100), um_per_px, ["eosinophil", "basophil"], seed=2).pixels
    radius = len(pixels) // 2
    assert find_captions(pixels) == ()
    assert find_captions(pixels * cv2.circle(np.zeros_like(pixels), (radius, radius), radius - 9, (1, 1, 1), -1)) == ()


@pytest.mark.parametrize("color", ["black", "blue", "red"])
def test_caption_adds_no_cells(film, model, color):
    images = photo.from_jpeg(photo.to_jpeg(film, 90)), draw_caption(film, color)[0]
    clean, captioned = observe_photos(model, [Scene("", Photo(pixels)) for pixels in images], Settings())
    assert clean.record.captions == () != captioned.record.captions
    assert len(captioned.detections) == len(clean.detections) == 2
    assert captioned.record.red_cells == pytest.approx(clean.record.red_cells, abs=2)
    assert clean.record.platelets - 2 <= captioned.record.platelets <= clean.record.platelets


def test_stored_crop_of_a_single_cell_is_masked(model):
    pixels = cv2.resize(draw_crop("neutrophil").pixels, (360, 360), interpolation=cv2.INTER_CUBIC)
    pixels, _ = draw_caption(pixels, GREEN, 18, (110, 100), has_bar=False)
    (observation,) = observe_photos(model, [Scene("", Photo(pixels))], Settings(single_cell=True))
    assert count_green_pixels(photo.from_jpeg(observation.detections[0].crop.jpeg)) == 0


@pytest.mark.parametrize("zoom", [1, 4])
def test_stored_overview_and_reopened_original_are_masked(film, zoom, tmp_path):
    """At 4 times the size, the JPEG is searched without being decoded in full."""
    pixels = cv2.resize(film, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC)
    save_image(draw_caption(pixels, GREEN, 24 * zoom)[0], tmp_path / "film" / "a.jpg", quality=92)
    run_cli("analyze", tmp_path / "film", "-o", tmp_path / "out")
    with Store(tmp_path / "out") as store:
        assert len(store.images.get(1).record.captions) >= 2
        assert count_green_pixels(photo.from_jpeg(store.images.load_overview(1))) == 0
        assert count_green_pixels(open_original(store, 1).pixels) == 0


def test_long_line_masks_no_cell_beside_it(film):
    pixels = film.copy()
    pixels[299:302, 100:700] = 0
    for center in ((200, 120), (330, 230), (450, 400), (600, 480)):  # as sharp as deposit or a nucleus
        cv2.circle(pixels, center, 12, (40, 0, 60), -1)
    covered = rasterize_boxes(find_captions(pixels), pixels.shape[:2])
    assert covered[300, 100:700].all()
    assert not covered[:280].any()
    assert not covered[320:].any()


@pytest.mark.parametrize("size", [20, 36, 48])
def test_caption_is_found_in_a_12_megapixel_jpeg(film, size):
    image = Image.fromarray(cv2.resize(film, (4032, 3024), interpolation=cv2.INTER_CUBIC))
    ImageDraw.Draw(image).text((100, 100), "Stone, Bob 4471902 2026-03-25", "black", ImageFont.load_default(size))
    (decoded,) = photo.decode_frames(photo.to_jpeg(np.asarray(image)))
    assert len(find_captions(decoded)) == 1
